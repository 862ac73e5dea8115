"""Divide a host's cores among its ranks' thread pools."""

import os
from collections.abc import Mapping

_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMBA_NUM_THREADS",
)


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def thread_settings(local_size: int, environ: Mapping[str, str]) -> dict[str, str]:
    """The variables to add to `environ` for one of `local_size` ranks on this host."""
    if environ.get("OMP_NUM_THREADS"):
        # BLAS libraries fall back on it, so setting their own variables would overrule the user.
        return {}
    share = str(max(1, usable_cores() // local_size))
    return {name: share for name in _VARIABLES if not environ.get(name)}
