"""Exchanges of arrays on GPUs: by NCCL, by a CUDA-aware MPI, or staged through the host.

A *lowering* turns an exchange into one that NCCL has, with local work before and after it. A *plan*
holds that, the header and the NCCL calls, for one call site and one set of shapes. The *handler*,
in ``cxx``, runs plans for XLA and for eager calls. It asks Python for all that is slow or rare.
"""
