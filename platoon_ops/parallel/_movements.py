"""Data movement between distributed tensors. Each is linear, and differentiable to any order."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable

from channel.extend import integer
from platoon_ops.ops.consume import after
from platoon_ops.ops.reductions import all_reduce
from platoon_ops.ops.shape_kernels import eval_or_apply
from platoon_ops.parallel._tensor import DistributedTensor, as_distributed
from platoon_ops.sharding import _extents
from platoon_ops.sharding._layout import (
    Axis,
    Layout,
    lengths_of,
    redistribute,
    redistribute_locally,
)
from platoon_ops.sharding._partition import Partition, as_partition


def repartition(d: DistributedTensor, partition: Partition) -> DistributedTensor:
    """Return the same tensor in balanced blocks on another partition.

    Entries that stay on their rank are not sent.

    Examples
    --------
    >>> from platoon_ops import parallel as par
    >>> rows = par.split(np.array([[1, 2], [3, 4]]), par.Partition((2, 1)))
    >>> columns = par.repartition(rows, par.Partition((1, 2)))
    >>> columns.local.eval()
    array([[1],
           [3]])
    """
    target = Layout.even(as_partition(partition), as_distributed(d, "repartition")._layout.lengths)
    return DistributedTensor(redistribute(d.local, d._layout, target, "repartition"), target)


def _paired_axes(
    small: Partition, large: Partition, transpose_small: bool, transpose_large: bool, role: str
) -> dict[int, int]:
    """Line up two grids from the right, as NumPy lines up shapes for broadcasting.

    The result maps each axis of the small grid that has several ranks to its axis in the large
    grid. For the grids (3,) and (2, 3) it is ``{0: 1}``. For (3,) and (3, 2), with the large one
    transposed, it is ``{0: 0}``.
    """
    small_axes = list(range(len(small.shape)))
    large_axes = list(range(len(large.shape)))
    if transpose_small:
        small_axes.reverse()
    if transpose_large:
        large_axes.reverse()
    partners = dict(zip(reversed(small_axes), reversed(large_axes), strict=False))
    paired = {}
    for axis in small_axes:
        if small.shape[axis] == 1:
            continue
        if axis not in partners or small.shape[axis] != large.shape[partners[axis]]:
            raise ValueError(
                f"{role}: each extent of the grid {tuple(small.shape[k] for k in small_axes)} "
                f"must be 1 or that of {tuple(large.shape[k] for k in large_axes)}, "
                "counted from the right."
            )
        paired[axis] = partners[axis]
    return paired


def _regridded(layout: Layout, partition: Partition, mesh_axes: dict[int, int]) -> Layout:
    """Put the same blocks on another grid. ``mesh_axes`` maps the old grid's axes to the new."""
    old = map(layout.mesh_axis, range(len(layout.axes)))
    return Layout.of(partition, layout.axes, [None if m is None else mesh_axes[m] for m in old])


def _as_partial_sums(d: DistributedTensor, grid_axes: Sequence[int]) -> tuple[Variable, Layout]:
    """Reinterpret the blocks along these axes of the grid as partial sums of one smaller tensor.

    A vector of length 6 in two blocks becomes two partial sums of length 3. The blocks must be
    equally long. Return this rank's block, and the smaller tensor's layout.
    """
    axes: list[int | Axis] = list(range(d.ndim))
    checks = []
    for k, axis in enumerate(d._layout.axes):
        if d._layout.mesh_axis(k) in grid_axes:
            length = eval_or_apply(_extents.common_length, axis.extents, settings=(k,))
            axes[k] = Axis.even(length)
            if not axis.is_static:
                checks.append(length)
    block = after(d.local, *checks) if checks else d.local
    return block, d._layout.rearranged(axes)


def broadcast(
    d: DistributedTensor,
    partition: Partition,
    *,
    transpose_source: bool = False,
    transpose_destination: bool = False,
) -> DistributedTensor:
    """Copy each block to several ranks of a larger grid. The adjoint is :func:`sum_reduce`.

    The two grids line up from the right, as NumPy's shapes do. On each axis the source grid has
    either as many ranks as the destination, or one rank, whose block is then copied along that
    axis. The whole tensor keeps its shape and values.

    Parameters
    ----------
    d : distributed tensor
    partition : Partition
        The destination grid.
    transpose_source, transpose_destination : bool
        Reverse that grid's axes before lining the grids up. The data is never transposed.

    Examples
    --------
    >>> from platoon_ops import parallel as par
    >>> on_rank_1 = par.split(np.array([5, 6]), par.Partition(1, ranks=[1]))
    >>> on_rank_1.local.eval()
    array([], dtype=int64)
    >>> par.broadcast(on_rank_1, par.Partition(2)).local.eval()
    array([5, 6])
    """
    d = as_distributed(d, "broadcast")
    axes = _paired_axes(
        d.partition, as_partition(partition), transpose_source, transpose_destination, "broadcast"
    )
    target = _regridded(d._layout, partition, axes)
    block = redistribute(d.local, d._layout, target, "broadcast", matched=list(axes.items()))
    return DistributedTensor(block, target)


def sum_reduce(
    d: DistributedTensor,
    partition: Partition,
    *,
    transpose_source: bool = False,
    transpose_destination: bool = False,
) -> DistributedTensor:
    """Add up blocks onto a smaller grid. This is the adjoint of :func:`broadcast`.

    The grids line up as they do there. Along each axis on which the destination has one rank, the
    source's blocks are added elementwise, so they must have the same shape.

    Examples
    --------
    >>> from platoon_ops import parallel as par
    >>> d = par.split(np.array([1, 2, 10, 20]), par.Partition(2))
    >>> par.sum_reduce(d, par.Partition(1)).local.eval()
    array([11, 22])
    """
    partition = as_partition(partition)
    d = as_distributed(d, "sum_reduce")
    to_source = _paired_axes(
        partition, d.partition, transpose_destination, transpose_source, "sum_reduce"
    )
    kept = {source_axis: target_axis for target_axis, source_axis in to_source.items()}
    summed = [k for k in range(len(d.partition.shape)) if k not in kept]
    block, source = _as_partial_sums(d, summed)
    target = _regridded(source, partition, kept)
    total = redistribute(block, source, target, "sum_reduce", matched=list(kept.items()))
    return DistributedTensor(total, target)


def all_sum_reduce(d: DistributedTensor, axes: Any) -> DistributedTensor:
    """Add up the blocks along these axes of the grid, and give each of their ranks the sum.

    Examples
    --------
    >>> from platoon_ops import parallel as par
    >>> d = par.split(np.array([1, 2, 10, 20]), par.Partition(2))
    >>> par.all_sum_reduce(d, 0).local.eval()  # the same on rank 1
    array([11, 22])
    """
    partition = as_distributed(d, "all_sum_reduce").partition
    axes = [partition._axis(axis) for axis in (axes if np.iterable(axes) else [axes])]
    block, layout = _as_partial_sums(d, axes)
    group = partition.along(*axes)
    if group is not None and group.size > 1:
        block = all_reduce(block, group=group)
    return DistributedTensor(block, layout)


def for_each_axis(value: Any, ndim: int, role: str) -> list[Any]:
    """Return the argument named ``role`` as a list with a value for each axis."""
    values = list(value) if np.iterable(value) else [value] * ndim
    if len(values) != ndim:
        raise ValueError(f"{role} needs one value, or one for each of {ndim} axes, not {value!r}.")
    return values


def widths_of(width: Any, ndim: int) -> list[tuple[int, ...]]:
    """Return a ``width`` argument as a pair (before, after) for each axis."""
    pairs: list[Any] = [
        w if np.iterable(w) else (w, w) for w in for_each_axis(width, ndim, "width")
    ]
    if any(len(pair) != 2 for pair in pairs):
        raise ValueError(f"An axis's width is a number or (before, after), unlike in {width!r}.")
    return [tuple(integer(w, "a width") for w in pair) for pair in pairs]


def pad(d: DistributedTensor, width: Any) -> DistributedTensor:
    """Put zeros around the whole tensor. Only the blocks at its edges grow, and nothing is sent.

    Parameters
    ----------
    d : distributed tensor
    width : int, or for each axis an int or (before, after)
        A negative width crops the tensor.

    Examples
    --------
    >>> from platoon_ops import parallel as par
    >>> d = par.split(np.array([1, 2, 3, 4]), par.Partition(2))
    >>> par.assemble(par.pad(d, [(2, -1)])).eval()
    array([0, 0, 1, 2, 3])
    """
    widths = widths_of(width, as_distributed(d, "pad").ndim)
    # The sharding rules would balance the padded blocks, which takes an exchange.
    # Both lists describe the new blocks: in the padded tensor's indices, and in those of d.
    new = list(d._layout.axes)
    shifted = list(d._layout.axes)
    for k, (axis, pair) in enumerate(zip(d._layout.axes, widths, strict=True)):
        if any(pair):
            length, extents, in_old_indices = eval_or_apply(
                _extents.padded, axis.extents, settings=pair
            )
            new[k] = Axis(length, extents)
            shifted[k] = Axis(axis.length, in_old_indices)
    block = redistribute_locally(d.local, d._layout, d._layout.with_axes(shifted), "pad")
    # An inner block stays as it is. A gradient must be able to tell it from that of d.
    return DistributedTensor(block.copy(), d._layout.with_axes(new))


def flatten(d: DistributedTensor) -> DistributedTensor:
    """Reshape to (batch, features), by joining all axes but the first.

    The ranks over which those axes were split then split the features.

    Examples
    --------
    >>> from platoon_ops import parallel as par
    >>> d = par.split(np.arange(8).reshape(1, 2, 4), par.Partition((1, 1, 2)))
    >>> flat = par.flatten(d)
    >>> flat.shape, flat.partition.shape
    ((1, 8), (1, 2))
    >>> flat.local.eval()
    array([[0, 1, 2, 3]])
    """
    if as_distributed(d, "flatten").ndim < 2:
        raise ValueError(f"flatten needs two axes or more, unlike {d}.")
    d = d._first_copy()
    rows = d.partition.shape[0]
    columns = d.partition.size // rows
    grid = d.partition.grid((rows, columns))

    # Split only the batch and the channels, so that each block is a contiguous range of features.
    # The sharding rules would make the ranks that split space split the batch instead.
    batch, old_channels, *space = d._layout.axes
    channels = Axis.even(old_channels.length, columns)
    target = Layout.of(grid, [batch, channels, *(Axis.even(axis.length) for axis in space)], [0, 1])
    block = redistribute(d.local, d._layout, target, "flatten")
    first, *others = lengths_of(block)
    block = block.reshape((first, math.prod(others)))

    per_channel = 1
    for length in d.shape[2:]:
        per_channel = eval_or_apply(_extents.times, per_channel, length)
    features = Axis(
        eval_or_apply(_extents.times, channels.length, per_channel),
        eval_or_apply(_extents.scaled, channels.extents, per_channel),
    )
    return DistributedTensor(block, Layout.of(grid, [batch, features]))
