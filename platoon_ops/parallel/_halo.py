"""Halo exchanges: each rank's block with the ghost cells around it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from numba.extending import register_jitable

from platoon_ops.ops.numba_op import kernel
from platoon_ops.ops.shape_kernels import Matrix, Scalar, ShapeMismatch, Vector, eval_or_apply
from platoon_ops.parallel._movements import for_each_axis, widths_of
from platoon_ops.parallel._tensor import (
    DistributedTensor,
    as_distributed,
    from_stack,
    reshard,
    stack_of,
)
from platoon_ops.sharding import _extents
from platoon_ops.sharding._layout import Axis, redistribute


@register_jitable
def _mirrored(index: int, length: int) -> int:
    """Return the entry that an index stands for, if the axis is reflected at both of its ends."""
    if not length:
        raise ShapeMismatch("halo: an axis of length {} cannot be reflected.", length)
    period = max(2 * (length - 1), 1)
    return min(index % period, -index % period)


@kernel
def mirrored_extents(extents: Matrix, length: Scalar) -> Matrix:
    """Return the range of entries that each block with its halo reads, on a reflected axis.

    For a length of 4, ``[[-2, 2], [0, 4]]`` becomes ``[[0, 3], [0, 4]]``.
    """
    result = np.zeros_like(extents)
    for row in range(len(extents)):
        if extents[row, 0] < extents[row, 1]:
            result[row, 0] = length.item()
        for index in range(extents[row, 0], extents[row, 1]):
            entry = _mirrored(index, length.item())
            result[row, 0] = min(result[row, 0], entry)
            result[row, 1] = max(result[row, 1], entry + 1)
    return result


@kernel
def mirrored_indices(extents: Matrix, fetched: Matrix, length: Scalar, position: Scalar) -> Vector:
    """Return where each entry of this rank's widened block is in the range that it fetched."""
    row = position.item()
    result = np.empty(extents[row, 1] - extents[row, 0], np.int64)
    for k in range(len(result)):
        result[k] = _mirrored(extents[row, 0] + k, length.item()) - fetched[row, 0]
    return result


def halo(d: Any, width: Any, *, periodic: Any = False, mode: str = "constant") -> Any:
    """Exchange halos: return this rank's block with the ghost cells around it, corners included.

    The result is an ordinary tensor that differs from rank to rank. Apply a stencil to it, and pass
    the outcome to ``d.like``. The gradient of a ghost cell is added to the entry that it is a copy
    of.

    Parameters
    ----------
    d : distributed tensor, or list of them
        A list gives a list. Tensors that have the same dtype and are split alike share one
        exchange. Their lengths must then be equal where they are not static.
    width : int, or for each axis an int or (before, after)
        It may be larger than the neighbour's block. A negative width crops the block.
    periodic : bool, or one for each axis
        Whether the tensor wraps around.
    mode : "constant" or "reflect"
        What lies beyond the ends of the axes that are not periodic: zeros, or the tensor mirrored
        at its first and last entries, as in ``numpy.pad``.

    Examples
    --------
    >>> from platoon_ops import parallel as par
    >>> d = par.split(np.array([1, 2, 3, 4]), par.Partition(2))
    >>> par.halo(d, 1).eval()
    array([0, 1, 2, 3])
    >>> u = par.halo(d, 1, periodic=True)
    >>> par.assemble(d.like(u[:-2] + u[2:])).eval()  # the sum of each entry's neighbours
    array([6, 4, 6, 4])
    >>> u, v = par.halo([d, 10 * d], 1, mode="reflect")
    >>> v.eval()
    array([20, 10, 20, 30])
    """
    if mode not in ("constant", "reflect"):
        raise ValueError(f'halo: mode must be "constant" or "reflect", not {mode!r}.')
    is_list = isinstance(d, list | tuple)
    tensors = [as_distributed(each, "halo") for each in (d if is_list else [d])]
    results = {}
    for first, *others in _split_alike(tensors):
        widths = widths_of(width, first.ndim)
        wraps = list(map(bool, for_each_axis(periodic, first.ndim, "periodic")))
        if not others:
            results[first] = _with_halo(first, widths, wraps, mode).local
            continue
        blocks = [first.local, *(reshard(each, first._layout, "halo") for each in others)]
        packed = from_stack(pt.stack(blocks), first._layout, len(blocks))
        wide = stack_of(_with_halo(packed, [(0, 0), *widths], [False, *wraps], mode))
        results.update({each: wide[k] for k, each in enumerate([first, *others])})
    return [results[each] for each in tensors] if is_list else results[d]


def _split_alike(tensors: Sequence[DistributedTensor]) -> list[list[DistributedTensor]]:
    """Sort tensors into groups whose blocks can be stacked."""
    groups: list[list[DistributedTensor]] = []
    for d in dict.fromkeys(tensors):
        for group in groups:
            if _can_stack(group[0], d):
                group.append(d)
                break
        else:
            groups.append([d])
    return groups


def _can_stack(a: DistributedTensor, b: DistributedTensor) -> bool:
    if (a.dtype, a.partition, a._static_shape) != (b.dtype, b.partition, b._static_shape):
        return False
    pairs = zip(a._layout.axes, b._layout.axes, strict=True)
    return a._layout.sharding == b._layout.sharding and all(x.is_split_like(y) for x, y in pairs)


def _with_halo(
    d: DistributedTensor, widths: Sequence[tuple[int, ...]], wraps: Sequence[bool], mode: str
) -> DistributedTensor:
    """Return the tensor in blocks that overlap by their halos.

    On a reflected axis each rank fetches the entries that its ghost cells mirror, and then puts
    them in their places.
    """
    wanted, fetched = list(d._layout.axes), list(d._layout.axes)
    reflected = []
    for k, (axis, pair) in enumerate(zip(d._layout.axes, widths, strict=True)):
        if not any(pair):
            continue
        extents = eval_or_apply(_extents.widened, axis.extents, settings=pair)
        wanted[k] = fetched[k] = Axis(axis.length, extents)
        if mode == "reflect" and not wraps[k]:
            fetched[k] = Axis(axis.length, eval_or_apply(mirrored_extents, extents, axis.length))
            reflected.append(k)
    target = d._layout.with_axes(fetched)
    block = redistribute(d.local, d._layout, target, "halo", periodic=wraps)
    for k in reflected if d.partition.active else ():
        indices = eval_or_apply(
            mirrored_indices, wanted[k].extents, fetched[k].extents, d.shape[k], target.position(k)
        )
        block = pt.take(block, indices, axis=k)
    return DistributedTensor(block, d._layout.with_axes(wanted))
