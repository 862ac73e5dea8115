"""Gradient compression: the compressors, and their kernels for Numba and for JAX."""
