"""Writing one row of an array into another, for the local work of a stencil."""

from channel._core.kinds import ReduceOp
from channel._native.support.intrinsics import copy, routine
from channel._native.support.reduce_kernels import combine


@routine
def write_row(
    dtype: int,
    itemsize: int,
    adds: int,
    count: int,
    dst: int,
    dst_stride: int,
    src: int,
    src_stride: int,
) -> int:
    """Copy ``count`` entries from ``src`` to ``dst``, or add them. The strides are in bytes."""
    size = count * itemsize
    if count and dst_stride == itemsize and src_stride == 0 and not adds:
        # One value fills the row, of which each copy doubles the finished part.
        copy(dst, src, itemsize)
        filled = itemsize
        while filled < size:
            copy(dst + filled, dst, min(filled, size - filled))
            filled *= 2
        return 0
    if dst_stride == itemsize and src_stride == itemsize:
        runs, run = 1, size
    else:
        runs, run = count, itemsize
    for _ in range(runs):
        if adds:
            combine(dtype, ReduceOp.SUM, dst, dst, src, run)
        else:
            copy(dst, src, run)
        dst += dst_stride
        src += src_stride
    return 0
