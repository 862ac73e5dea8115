"""Rules for convolution and pooling. Where they are split in space, they exchange halos.

The batch and the channels have the same labels on all sides. A spatial axis is labelled by its
number, and is resized: the images have one length on it, and their windows another.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.graph.basic import Apply, Variable
from pytensor.raise_op import CheckAndRaise

from platoon_ops.nn import kernels
from platoon_ops.nn.conv import Convolve
from platoon_ops.nn.pool import FindMaxima, Pick
from platoon_ops.nn.windows import Ints
from platoon_ops.ops.shape_kernels import StaticOrSymbolic, eval_or_apply
from platoon_ops.sharding import _extents
from platoon_ops.sharding._analysis import Analysis
from platoon_ops.sharding._cuts import Cut
from platoon_ops.sharding._lengths import Length
from platoon_ops.sharding._lowering import Lowering
from platoon_ops.sharding._signature import Label, Labels, Resize, Signature, no_split, rule
from platoon_ops.sharding._spec import MeshAxes

_X, _W, _Y = range(3)
_IN_THE_IMAGE = CheckAndRaise(ValueError, "A pooling window lies wholly in the padding.")

#: A cut for each spatial axis that is split.
_Cuts = Mapping[int, Cut]


def _window_count(length: StaticOrSymbolic, window: StaticOrSymbolic, *steps: int) -> Any:
    count = eval_or_apply(_extents.window_count, length, window, settings=steps)
    return count if isinstance(count, Variable) else int(count)


class _Windows:
    """The windows that slide over images of one shape. ``sizes`` has one for each spatial axis."""

    def __init__(
        self,
        shape: Sequence[Length],
        sizes: Sequence[Length],
        geometry: Sequence[Ints],
        graph: Analysis,
    ) -> None:
        self.shape, self._geometry = shape, geometry
        self.space = range(2, len(shape))
        self.sizes = dict(zip(self.space, sizes, strict=True))
        self.counts: dict[Label, Length] = {
            axis: graph.equalities.computed(
                _window_count, shape[axis], self.sizes[axis], *map(Length, self.steps(axis))
            )
            for axis in self.space
        }

    def steps(self, axis: int) -> Ints:
        """The stride, the padding and the dilation along an axis."""
        return tuple(each[axis - 2] for each in self._geometry)

    def cut_evenly(self) -> dict[Label, Resize]:
        """For a node that gives each rank its share of the windows."""

        def cut(axis: int, here: Lowering, mesh_axes: MeshAxes) -> tuple[Cut, bool]:
            return here.cuts.usual(self.counts[axis], mesh_axes), False

        return {axis: functools.partial(cut, axis) for axis in self.space}

    def cut_like(self, index: int) -> dict[Label, Resize]:
        """For a node that keeps the cuts of one of its inputs."""

        def cut(axis: int, here: Lowering, mesh_axes: MeshAxes) -> tuple[Cut, bool]:
            return here.cut_of(index, axis, mesh_axes)[0], False

        return {axis: functools.partial(cut, axis) for axis in self.space}

    def split(self, here: Lowering) -> _Cuts:
        return {axis: here.split[axis] for axis in self.space if axis in here.split}

    def block_geometry(self, here: Lowering) -> tuple[Ints, ...]:
        """The geometry on a block with its halo, which has the padding in it."""
        strides, paddings, dilations = self._geometry
        paddings = tuple(0 if axis in here.split else paddings[axis - 2] for axis in self.space)
        return strides, paddings, dilations

    def read_by(self, here: Lowering, windows: _Cuts) -> _Cuts:
        """The parts of the images that these blocks of windows read."""
        read = {}
        for axis, cut in windows.items():
            size = here.length(self.sizes[axis])
            read[axis] = cut.derived(
                eval_or_apply(_extents.under_windows, cut.extents, size, settings=self.steps(axis))
            )
        return read

    def touching(self, here: Lowering, blocks: _Cuts) -> _Cuts:
        """The windows that read any of these blocks of the images."""
        found = {}
        for axis, cut in blocks.items():
            numbers = here.length(self.counts[axis]), here.length(self.sizes[axis])
            extents = eval_or_apply(
                _extents.touching_windows, cut.extents, *numbers, settings=self.steps(axis)
            )
            found[axis] = cut.derived(extents)
        return found


def _empty_part(here: Lowering, read: _Cuts, dtype: str) -> Variable:
    """A tensor with the shape of the part ``read`` of the node's result."""
    shape = here.result_shape()
    return pt.empty([read[k].size if k in read else n for k, n in enumerate(shape)], dtype)


def _own_block(here: Lowering, gradient: Variable, read: _Cuts) -> Variable:
    """This rank's block of a gradient that it has on the part ``read``, and is zero elsewhere."""
    if not read:
        return gradient
    axes, own = range(gradient.ndim), here.split
    source = tuple(read[k].slice_of(own[k]) if k in read else slice(None) for k in axes)
    target = tuple(own[k].slice_of(read[k]) if k in read else slice(0, None) for k in axes)
    return pt.zeros(here.result_shape(), gradient.dtype)[target].set(gradient[source])


@rule.register
def _convolve(op: Convolve, node: Apply, graph: Analysis) -> Signature:
    """``y = conv(x, w)`` or a gradient of it."""
    geometry, groups = op.settings
    x_shape, w_shape = map(graph.shape, node.inputs[:2])
    windows, dtype = _Windows(x_shape, w_shape[2:], geometry, graph), node.outputs[0].dtype

    def lower(here: Lowering) -> list[Variable]:
        on_blocks = Convolve(op.sought, windows.block_geometry(here), groups)
        if op.sought == _X:
            touching = windows.touching(here, windows.split(here))
            read = windows.read_by(here, touching)
            y = here.window(_Y, touching, is_halo=True)
            gradient = on_blocks(_empty_part(here, read, dtype), here.input(_W), y)
            return [_own_block(here, gradient, read)]
        x = here.window(_X, windows.read_by(here, windows.split(here)), is_halo=True, pads=True)
        if op.sought == _Y:
            return [on_blocks(x, here.input(_W))]
        return [on_blocks(x, pt.empty(here.result_shape(), dtype), here.input(_Y))]

    taps = [("tap", axis) for axis in windows.space]
    group = "channel" if groups == 1 else "channel of a group"
    sides: list[Labels] = [
        ["batch", "channel", *windows.space],
        ["filter", group, *taps],
        ["batch", "filter", *windows.space],
    ]
    inputs: list[Labels | None] = list(sides[: len(node.inputs)])
    signature = Signature(inputs, [sides[op.sought]], whole=set(taps), lower=lower)
    if groups > 1:
        signature.whole |= {"channel", "filter", group}
    if op.sought == _Y:
        signature.resized, signature.lengths = windows.cut_evenly(), dict(windows.counts)
    else:
        inputs[op.sought] = None
        signature.resized = windows.cut_like(_X if op.sought == _X else _Y)
        lengths = graph.shape(node.inputs[op.sought])
        signature.lengths = dict(zip(sides[op.sought], lengths, strict=True))
    return signature


class _Pooling(_Windows):
    """The windows of a ``FindMaxima`` node.

    Its indices count within a whole flattened channel, on every rank. The kernels count within the
    part of a channel that a rank has. If that is rows 2 to 4 of 6 columns, the index 15 (row 2,
    column 3) is their 3.
    """

    def __init__(self, node: Apply, graph: Analysis) -> None:
        sizes, geometry = node.op.settings
        super().__init__(graph.shape(node.inputs[0]), list(map(Length, sizes)), geometry, graph)
        self.labels = range(len(self.shape))
        #: The axes on which the padding can hold a whole window, which the op itself must refuse.
        self.unfit: set[Label] = set()
        for axis, size in zip(self.space, sizes, strict=True):
            _, padding, dilation = self.steps(axis)
            if padding > dilation * (size - 1):
                self.unfit.add(axis)

    def _lengths(self, here: Lowering, read: _Cuts) -> dict[int, StaticOrSymbolic]:
        return {k: read[k].size if k in read else here.length(self.shape[k]) for k in self.space}

    def with_padding(self, here: Lowering, x: Variable, read: _Cuts) -> Variable:
        """Put minus infinity where the part ``read`` passes the images' ends."""
        for axis, cut in read.items():
            if self.steps(axis)[1]:
                at = pt.arange(cut.size, dtype="int64") + cut.start
                inside = (at >= 0) & (at < here.length(self.shape[axis]))
                inside = pt.expand_dims(inside, [k for k in self.labels if k != axis])
                x = pt.switch(inside, x, np.array(-np.inf, x.dtype))
        return x

    def in_whole(self, here: Lowering, indices: Variable, read: _Cuts) -> Variable:
        """Turn indices within the part ``read`` into those within a whole channel."""
        point, lengths = _unravelled(indices, self._lengths(here, read)), self._lengths(here, {})
        for axis, cut in read.items():
            _, padding, dilation = self.steps(axis)
            at = point[axis] + cut.start
            if padding:
                # The padding wins where all entries are minus infinity. Take the first of those.
                at = pt.switch(at < 0, at % dilation, at)
            if padding and dilation > 1:  # A window's entries may then straddle a short image.
                at = _IN_THE_IMAGE(at, (at < lengths[axis]).all())
            point[axis] = at
        return _ravelled(point, lengths)

    def in_part(self, here: Lowering, indices: Variable, read: _Cuts) -> Variable:
        """The inverse of ``in_whole``."""
        if not read:
            return indices
        point = _unravelled(indices, self._lengths(here, {}))
        for axis, cut in read.items():
            point[axis] = point[axis] - cut.start
        return _ravelled(point, self._lengths(here, read))


def _unravelled(indices: Variable, lengths: Mapping[int, StaticOrSymbolic]) -> dict[int, Variable]:
    """``numpy.unravel_index`` in elementwise ops, which fuse and take empty blocks."""
    first, *others = lengths
    point = {}
    for axis in reversed(others):
        indices, point[axis] = indices // lengths[axis], indices % lengths[axis]
    return {first: indices, **point}


def _ravelled(point: Mapping[int, Variable], lengths: Mapping[int, StaticOrSymbolic]) -> Variable:
    first, *others = lengths
    indices = point[first]
    for axis in others:
        indices = indices * lengths[axis] + point[axis]
    return indices.astype("int32")


@rule.register
def _find_maxima(op: FindMaxima, node: Apply, graph: Analysis) -> Signature:
    windows = _Pooling(node, graph)

    def lower(here: Lowering) -> list[Variable]:
        read = windows.read_by(here, windows.split(here))
        if not read:
            return [op(here.input(0))]
        x = disconnected_grad(here.window(0, read, is_halo=True, pads=True))
        on_blocks = FindMaxima(kernels.find_maxima, (op.settings[0], windows.block_geometry(here)))
        return [windows.in_whole(here, on_blocks(windows.with_padding(here, x, read)), read)]

    return Signature(
        [windows.labels],
        [windows.labels],
        whole=windows.unfit,
        resized=windows.cut_evenly(),
        lengths=dict(windows.counts),
        lower=lower,
    )


@rule.register
def _pick(op: Pick, node: Apply, graph: Analysis) -> Signature:
    """Each index lies within its window, so the halos are those of the node that found it."""
    finder = node.inputs[1].owner
    if not (finder and isinstance(finder.op, FindMaxima)):
        return no_split(node, "its indices are not those of max_pool")
    windows = _Pooling(finder, graph)

    def take(here: Lowering) -> list[Variable]:
        read = windows.read_by(here, windows.split(here))
        x = here.window(0, read, is_halo=True, pads=True)
        return [op(x, windows.in_part(here, here.input(1), read))]

    def put(here: Lowering) -> list[Variable]:
        touching = windows.touching(here, windows.split(here))
        read = windows.read_by(here, touching)
        y, indices = (here.window(k, touching, is_halo=True) for k in (0, 1))
        gradient = op(y, windows.in_part(here, indices, read), _empty_part(here, read, y.dtype))
        return [_own_block(here, gradient, read)]

    # The last input has the result's shape: it is the indices, or what the gradient is for.
    last, labels = len(node.inputs) - 1, windows.labels
    return Signature(
        [labels, labels, None][: last + 1],
        [labels],
        whole=windows.unfit,
        resized=windows.cut_like(last),
        lengths=dict(enumerate(graph.shape(node.inputs[last]))),
        lower=take if last == 1 else put,
    )
