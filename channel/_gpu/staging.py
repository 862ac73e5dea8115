"""Copies between a GPU and pinned host memory, for exchanges that go through the host."""

import importlib
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from channel._devices.arrays import cupy


def synchronize() -> None:
    """Wait for all work on CuPy's current stream."""
    cupy().cuda.get_current_stream().synchronize()


def borrow_stream(handle: int) -> Any:
    """Wrap another library's CUDA stream for CuPy. CuPy 14 deprecates ``ExternalStream``."""
    streams = cupy().cuda
    if hasattr(streams.Stream, "from_external"):
        return streams.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, handle)))
    return streams.ExternalStream(handle)


def pinned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Return an uninitialised host array in pinned memory, which CuPy takes from its pool."""
    if 0 in shape:
        return np.empty(shape, dtype)
    return importlib.import_module("cupyx").empty_pinned(shape, dtype)


def to_host(arrays: Sequence[Any], *, with_data: bool = True) -> list[np.ndarray]:
    """Copy device arrays to pinned memory. Without ``with_data``, only allocate the host arrays."""
    hosts = [pinned(x.shape, x.dtype) for x in arrays]
    for x, host in zip(arrays, hosts, strict=True):
        if with_data and x.size:
            cupy().asarray(x, order="C").get(out=host)
    return hosts


def to_device(hosts: Sequence[np.ndarray]) -> list[Any]:
    """Copy host arrays to the GPU, and wait until the copies are complete."""
    # CuPy does not copy a 0-d array but fills one, which loses the sign of a zero.
    results = [cupy().asarray(host.reshape(-1)).reshape(host.shape) for host in hosts]
    synchronize()  # The copies must end before the pinned memory returns to the pool.
    return results
