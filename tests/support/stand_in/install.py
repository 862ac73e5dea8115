"""Making this process take the paths of a GPU, with the stand-in for CUDA, NCCL and CuPy."""

import ctypes
import functools
import sys
from types import SimpleNamespace

import numpy as np

from channel._gpu import libraries
from stand_in import cupy, library


@functools.cache
def install(jax=True):
    """Call it before the first exchange. With ``jax``, all of JAX's exchanges use the handler."""
    loaded = ctypes.CDLL(str(library()))
    libraries.driver = libraries.nccl = lambda: loaded
    sys.modules["cupy"] = cupy
    sys.modules["cupyx"] = SimpleNamespace(empty_pinned=np.empty)
    if jax:
        from channel._link import xla_gpu

        xla_gpu.is_on_gpu = lambda: True
