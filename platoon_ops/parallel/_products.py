"""Distributed convolution and linear layers, which are the same contraction over channels.

The multiplications are divided over a *work grid* with the axes (batch, filters, channels, space…).
Each rank fetches the blocks of the input and of the weights that its coordinates call for, and
multiplies them. That gives partial sums, which are added up along the channels' axis. The ranks on
that axis each keep some of the filters, as in a reduce-scatter.

For example, ``y = x @ w.T`` with 4 inputs and 6 outputs, on the work grid (1, 1, 2)::

             multiplies                    and after the sum holds
    rank 0   x[:, 0:2] @ w[:, 0:2].T       y[:, 0:3]
    rank 1   x[:, 2:4] @ w[:, 2:4].T       y[:, 3:6]

The exchanges are placed here and not by the sharding rules. Those split only what an operand has
split already, on one mesh of all ranks. A work grid may be any ranks, and a third grid beside those
of the input and the weights, from each of which one exchange fetches the blocks with their halos.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from platoon_ops.nn import conv as local_conv
from platoon_ops.nn import windows
from platoon_ops.ops.shape_kernels import eval_or_apply
from platoon_ops.parallel._tensor import (
    DistributedTensor,
    as_distributed,
    as_operand,
    lengths,
    reshard,
)
from platoon_ops.sharding import _extents
from platoon_ops.sharding._layout import Axis, Layout, known, redistribute
from platoon_ops.sharding._partition import Partition, as_partition

# The axes of the work grid. The spatial ones begin at _SPACE.
_BATCH, _FILTERS, _CHANNELS, _SPACE = range(4)


def _work_grid(d: DistributedTensor, w: Any, groups: int, work: Partition | None) -> Partition:
    """Choose the work grid, by the rules that :func:`conv` gives for ``work``."""
    batch, channels, *space = d.partition.shape
    filters = 1
    if work is not None:
        if len(as_partition(work).shape) != d.ndim + 1:
            raise ValueError(
                f"work needs {d.ndim + 1} axes, for the batch, the outputs, the inputs and space, "
                f"not {work.shape}."
            )
        batch, filters, channels, *space = work.shape
    elif isinstance(w, DistributedTensor):
        wanted = w._first_copy().partition.shape[:2]
        if math.prod([batch, *wanted, *space]) <= d.partition.group.size:
            filters, channels = wanted
    if groups > 1:  # Ranks take whole groups, so there is nothing to sum.
        filters, channels = filters * channels, 1
    shape = batch, filters, channels, *space
    # Prefer ranks that the user named, and then ranks that already hold the weights or the input.
    for choice in (work, getattr(w, "partition", None), d.partition):
        if choice is not None and choice.size == math.prod(shape):
            return choice.grid(shape)
    return Partition(shape, group=d.partition.group)


def _on_work_grid(d: DistributedTensor, axis: int, work: Partition, mesh_axis: int) -> Axis:
    """Split an axis of ``d`` over an axis of the work grid.

    It keeps its extents if the number of blocks stays the same, and is balanced otherwise.
    """
    old = d._layout.axes[axis]
    count = work.shape[mesh_axis]
    return old if d._layout.count(axis) == count > 1 else Axis.even(old.length, count)


def window_axes(
    d: DistributedTensor, grid: Partition, window: Sequence[Any], geometry: Sequence[Sequence[int]]
) -> tuple[list[Axis], list[Axis]]:
    """Split the spatial axes of a convolution or a pooling over the last axes of ``grid``.

    The output is split into balanced blocks, and each rank needs the inputs that its windows cover.
    Return the input's spatial axes and the output's. For a length of 6 on two ranks, with a window
    of 3 and a padding of 1::

        output extents   [[0, 3], [3, 6]]
        input extents    [[-1, 4], [2, 7]]

    Redistributing to these input extents fetches the halos and fills in the padding, so the local
    operation that follows uses no padding.
    """
    input_axes, output_axes = [], []
    for k, (length, size, *rest) in enumerate(zip(d.shape[2:], window, *geometry, strict=True)):
        settings = tuple(rest)  # This axis's stride, padding and dilation.
        mesh_axis = len(grid.shape) - len(window) + k
        count = eval_or_apply(_extents.window_count, length, size, settings=settings)
        output = Axis.even(count, grid.shape[mesh_axis])
        needed = eval_or_apply(_extents.under_windows, output.extents, size, settings=settings)
        input_axes.append(Axis(length, needed))
        output_axes.append(output)
    return input_axes, output_axes


def _contract(
    d: DistributedTensor,
    w: Any,
    bias: Any,
    work: Partition,
    space: tuple[Sequence[Axis], Sequence[Axis]],
    multiply: Callable[[Variable, Variable], Variable],
    role: str,
    groups: int = 1,
) -> DistributedTensor:
    """Fetch each rank's operands, multiply them, add up the partial sums, and add the bias.

    ``space`` has the spatial axes of the input and of the output, on the work grid.
    ``multiply(x, weights)`` is the operation on one rank's blocks.
    """
    input_space, output_space = space
    filter_count, channels_per_group, *window = lengths(w)
    batch = _on_work_grid(d, 0, work, _BATCH)
    if groups == 1:
        filters = Axis.even(filter_count, work.shape[_FILTERS])
        channels = weight_channels = _on_work_grid(d, 1, work, _CHANNELS)
        channels_on = _CHANNELS
    else:
        # Split the groups over the ranks, and give each rank its groups' filters and channels.
        by_group = Axis.even(groups, work.shape[_FILTERS])
        filters_per_group = eval_or_apply(_extents.per_group, filter_count, settings=(groups,))
        filters = Axis(
            filter_count, eval_or_apply(_extents.scaled, by_group.extents, filters_per_group)
        )
        channels = Axis(
            eval_or_apply(_extents.times, channels_per_group, groups),
            eval_or_apply(_extents.scaled, by_group.extents, channels_per_group),
        )
        channels_on = _FILTERS
        weight_channels = Axis.even(channels_per_group)  # The work grid has one rank for them.
    space_on = range(_SPACE, len(work.shape))
    input_layout = Layout.of(
        work, [batch, channels, *input_space], [_BATCH, channels_on, *space_on]
    )
    weight_layout = Layout.of(
        work, [filters, weight_channels, *map(Axis.even, window)], [_FILTERS, _CHANNELS]
    )
    partial_layout = Layout.of(work, [batch, filters, *output_space], [_BATCH, _FILTERS, *space_on])
    x = reshard(d, input_layout, role)
    weights = reshard(w, weight_layout, f"{role} [weights]")
    partial_sums = partial_layout.with_static_shape(multiply(x, weights))

    # The result's grid joins the work grid's axes for the filters and the channels into one.
    parts = work.shape[_FILTERS] * work.shape[_CHANNELS]
    result = Layout.of(
        work.grid((work.shape[_BATCH], parts, *work.shape[_SPACE:])),
        [batch, Axis.even(filter_count, parts), *output_space],
    )
    y = redistribute(partial_sums, partial_layout, result, f"{role} [sum]", matched=[])
    if bias is not None:
        shift = reshard(as_operand(bias), result.rearranged([1]), f"{role} [bias]")
        y = y + shift.dimshuffle("x", 0, *["x"] * (y.ndim - 2))
    return DistributedTensor(y, result)


def as_distributed_images(d: Any, caller: str) -> DistributedTensor:
    """Check that ``d`` is real and has a spatial axis, and return it without further copies."""
    windows.as_images(as_distributed(d, caller).local)
    return d._first_copy()


def conv(
    d: DistributedTensor,
    w: Any,
    bias: Any = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    work: Partition | None = None,
) -> DistributedTensor:
    """Convolve a distributed tensor with the filters ``w``, in any number of dimensions.

    As is usual in neural networks, the filters are not flipped: this is a cross-correlation.

    Parameters
    ----------
    d : distributed tensor of (batch, channels, space…)
        Any of its axes may be split.
    w : tensor of (filters, channels / groups, window…), distributed or replicated
    bias : tensor of (filters,), distributed or replicated, optional
    stride, padding, dilation : int, or one for each spatial axis
        The padding is zeros, on both sides.
    groups : int
        Channels and filters are divided into this many groups, and each filter sees only the
        channels of its own group.
    work : Partition of (batch, filters, channels, space…), optional
        How the multiplications are divided among the ranks. By default the batch and space are
        split as in ``d``, and the filters and channels as in ``w``. If ``w`` is not distributed, or
        there are too few ranks for that, the channels are split as in ``d`` and the filters not at
        all.

    Returns
    -------
    distributed tensor of (batch, filters, space…)
        It is on the ranks of ``work``. Its filters are split over all the ranks that ``work`` has
        for filters and channels.

    Examples
    --------
    >>> from platoon_ops import parallel as par
    >>> d = par.split(np.array([[[1.0, 2.0, 4.0, 8.0]]]), par.Partition((1, 1, 2)))
    >>> difference = np.array([[[-1.0, 1.0]]])
    >>> par.assemble(par.conv(d, difference)).eval()  # the middle window lies on both ranks
    array([[[1., 2., 4.]]])
    """
    d = as_distributed_images(d, "conv")
    w = as_operand(w)
    local_conv.check_filters(d._static_shape, tuple(map(known, lengths(w))), groups)
    stride, padding, dilation = windows.window_geometry(d, stride, padding, dilation)
    work = _work_grid(d, w, groups, work)
    own_groups = work.block((1, groups, *work.shape[_CHANNELS:]))[_FILTERS]

    def multiply(x: Variable, weights: Variable) -> Variable:
        count = max(own_groups.stop - own_groups.start, 1)  # With no group, the blocks are empty.
        return local_conv.conv(x, weights, stride=stride, dilation=dilation, groups=count)

    space = window_axes(d, work, lengths(w)[2:], (stride, padding, dilation))
    return _contract(d, w, bias, work, space, multiply, "conv", groups)


def linear(
    d: DistributedTensor, w: Any, bias: Any = None, *, work: Partition | None = None
) -> DistributedTensor:
    """Return ``d @ w.T + bias`` as a distributed tensor.

    Parameters
    ----------
    d : distributed tensor of (batch, …, inputs)
    w : tensor of (outputs, inputs), distributed or replicated
    bias : tensor of (outputs,), distributed or replicated, optional
    work : Partition of (batch, outputs, inputs, …), optional
        How the multiplications are divided among the ranks, as for :func:`conv`.

    Examples
    --------
    >>> from platoon_ops import parallel as par
    >>> d = par.split(np.array([[1.0, 2.0]]), par.Partition((1, 2)))  # one input on each rank
    >>> w = np.array([[1.0, 1.0], [10.0, 100.0]])
    >>> par.assemble(par.linear(d, w)).eval()
    array([[  3., 210.]])
    """
    w = as_operand(w)
    if as_distributed(d, "linear").ndim < 2 or w.ndim != 2:
        raise ValueError(f"linear needs 2 axes or more in d and 2 in w, not {d.ndim} and {w.ndim}.")
    # Put the inputs on axis 1, as a convolution's channels are. The middle axes then act as space.
    middle = range(2, d.ndim)
    d = d.transpose(0, -1, *range(1, d.ndim - 1))._first_copy()
    work = _work_grid(d, w, 1, work)
    space = [_on_work_grid(d, k, work, k + 1) for k in middle]

    def multiply(x: Variable, weights: Variable) -> Variable:
        return pt.moveaxis(pt.dot(pt.moveaxis(x, 1, -1), weights.T), -1, 1)

    y = _contract(d, w, bias, work, (space, space), multiply, "linear")
    return y.transpose(0, *middle, 1)
