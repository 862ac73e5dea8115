"""Rules for slices, for writing to them, and for joining tensors. Only edges travel."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.basic import ExtractDiag, Join
from pytensor.tensor.subtensor import IncSubtensor, Subtensor, indices_from_subtensor

from platoon_ops.ops.shape_kernels import eval_or_apply
from platoon_ops.sharding import _extents
from platoon_ops.sharding._analysis import Analysis
from platoon_ops.sharding._cuts import Cut
from platoon_ops.sharding._lengths import ONE, Length, range_length, where
from platoon_ops.sharding._lowering import Lowering
from platoon_ops.sharding._prepare import constant_axis
from platoon_ops.sharding._signature import Label, Signature, broadcast_labels, no_split, rule
from platoon_ops.sharding._spec import MeshAxes

ZERO = Length(0)


def full_index(node: Apply, index_inputs: Sequence[Variable]) -> list[Any]:
    """A node's index, with full slices up to as many entries as its first input has axes."""
    index = list(indices_from_subtensor(index_inputs, node.op.idx_list))
    return index + [slice(None)] * (node.inputs[0].ndim - len(index))


def _bound(index: int, length: int) -> int:
    index = where(index < 0, index + length, index)
    return where(index < 0, 0, where(index > length, length, index))


def _backward_count(
    first: Length | None, last: Length | None, step: int | None, length: Length
) -> Length | None:
    if step == -1 and first is None and last is None:
        return length
    if not step or any(n is not None and n.known is None for n in (first, last, length)):
        return None
    start, stop = (None if n is None else n.factor for n in (first, last))
    return Length(len(range(length.factor)[start:stop:step]))


@dataclass(frozen=True)
class Range:
    """A slice with its bounds worked out. With a negative step, only ``count`` holds."""

    axis: int
    start: Length
    count: Length | None
    step: int
    is_full: bool = False
    #: It leaves out only a fixed number of entries at each end.
    is_near_full: bool = False
    is_reversal: bool = False  #: It is ``[::-1]``, as in the gradient of ``cumsum``.

    @classmethod
    def of(cls, part: slice, axis: int, length: Length, graph: Analysis) -> "Range":
        computed = graph.equalities.computed
        first, last = (None if x is None else graph.scalar(x) for x in (part.start, part.stop))
        step = 1 if part.step is None else graph.scalar(part.step).known
        if step is None or step <= 0:
            count = _backward_count(first, last, step, length)
            is_reversal = step == -1 and first is None and last is None
            return cls(axis, ZERO, count, -1, is_reversal=is_reversal)
        if last is not None and graph.equalities.same(last, length):
            last = None
        start = ZERO if first is None or first == ZERO else computed(_bound, first, length)
        stop = length if last is None else computed(_bound, last, length)
        count = (
            stop
            if start == ZERO and step == 1
            else computed(range_length, start, stop, Length(step))
        )
        starts_near = first is None or (first.known is not None and first.known >= 0)
        stops_near = last is None or (last.known is not None and last.known < 0)
        return cls(
            axis, start, count, step, count == length and step == 1, starts_near and stops_near
        )

    def kept(self, here: Lowering, cut: Cut) -> Cut:
        assert self.count is not None
        return here.cuts.sliced(cut, self.start, self.count, self.step)

    def under(self, here: Lowering, wanted: Cut, held: Cut) -> Cut:
        assert self.count is not None
        return here.cuts.under(wanted, held, self.start, self.count, self.step)

    def result_cut(self, here: Lowering, mesh_axes: MeshAxes) -> tuple[Cut, bool]:
        held = here.cut_of(0, self.axis, mesh_axes)[0]
        return held if self.is_reversal else self.kept(here, held), True


def ranges_of(node: Apply, index: Sequence[Any], graph: Analysis) -> dict[int, Range]:
    shape = graph.shape(node.inputs[0])
    return {
        k: Range.of(part, k, shape[k], graph)
        for k, part in enumerate(index)
        if isinstance(part, slice)
    }


def _one_entry(here: Lowering, cut: Cut, length: Length, at: Variable, graph: Analysis) -> slice:
    """The slice of this rank's block that holds the entry ``at``. On other ranks it is empty."""
    index = here.length(graph.scalar(at))
    return cut.slice_of(
        cut.derived(eval_or_apply(_extents.at_index, cut.extents, here.length(length), index))
    )


@rule.register
def _subtensor(op: Subtensor, node: Apply, graph: Analysis) -> Signature:
    """A single index on a split axis gives a sum, whose terms are zero on all ranks but one."""
    shape, serial = graph.shape(node.inputs[0]), full_index(node, node.inputs[1:])
    ranges = ranges_of(node, serial, graph)
    cut_short = {axis: each for axis, each in ranges.items() if not each.is_full}

    def lower(here: Lowering) -> list[Variable]:
        index, windows, summed = full_index(node, here.inputs(1)), {}, []
        for axis, cut in sorted(here.split.items()):
            if axis in ranges and ranges[axis].is_reversal:
                windows[axis] = cut.derived(here.length(shape[axis]) - cut.extents[:, ::-1])
            elif axis in cut_short:
                windows[axis] = cut_short[axis].under(
                    here, cut, here.cut_of(0, axis, cut.mesh_axes)[0]
                )
                index[axis] = slice(None, None, cut_short[axis].step)
            elif axis in ranges:
                index[axis] = slice(None)
            else:
                index[axis] = _one_entry(here, cut, shape[axis], serial[axis], graph)
                summed.append(sum(isinstance(part, slice) for part in index[:axis]))
        x = here.window(0, windows, is_halo=all(cut_short[axis].is_near_full for axis in windows))
        return [x[tuple(index)].sum(summed, dtype=x.dtype) if summed else x[tuple(index)]]

    whole = {axis for axis, each in ranges.items() if each.step < 0 and not each.is_reversal}
    if node.inputs[0].dtype == "bool":
        whole |= set(range(len(shape))) - set(ranges)
    return Signature(
        [range(len(shape)), *[[]] * len(node.inputs[1:])],
        [list(ranges)],
        whole=set(whole),
        resized={axis: each.result_cut for axis, each in cut_short.items()},
        lengths={axis: each.count for axis, each in cut_short.items() if each.count is not None},
        summands=(0,),
        is_view=True,
        lower=lower,
    )


@rule.register
def _inc_subtensor(op: IncSubtensor, node: Apply, graph: Analysis) -> Signature:
    """The tensor stays where it is, and each rank gets the part of the update that falls in it."""
    x, y = node.inputs[:2]
    shape, serial = graph.shape(x), full_index(node, node.inputs[2:])
    ranges = ranges_of(node, serial, graph)
    cut_short = {axis: each for axis, each in ranges.items() if not each.is_full}
    y_labels = broadcast_labels(y, list(ranges))
    for label, length in zip(y_labels, graph.shape(y), strict=True):
        count = cut_short[label].count if label in cut_short else None
        if count is not None and not graph.demand_equal(node, count, length):
            return no_split(node, "its shapes do not fit")

    def lower(here: Lowering) -> list[Variable]:
        index, y_cuts, added = full_index(node, here.inputs(2)), {}, []
        for axis, cut in sorted(here.split.items()):
            if axis in cut_short:
                kept = cut_short[axis].kept(here, cut)
                own = cut.slice_of(cut_short[axis].under(here, kept, cut))
                index[axis] = slice(
                    0 if own.start is None else own.start, own.stop, cut_short[axis].step
                )
                if axis in y_labels:
                    y_cuts[y_labels.index(axis)] = kept
            elif axis in ranges:
                index[axis] = slice(0, None)
            else:
                index[axis] = _one_entry(here, cut, shape[axis], serial[axis], graph)
                added.append(sum(isinstance(part, slice) for part in index[:axis]))
        update = here.input(1, y_cuts)
        if added:
            update = pt.expand_dims(pt.atleast_Nd(update, n=len(ranges)), added)
        part = here.input(0)[tuple(index)]
        return [pt.inc_subtensor(part, update, set_instead_of_inc=op.set_instead_of_inc)]

    def as_first_input(axis: int) -> Any:
        return lambda here, mesh_axes: here.cut_of(0, axis, mesh_axes)

    labels = range(len(shape))
    return Signature(
        [labels, y_labels, *[[]] * len(node.inputs[2:])],
        [labels],
        whole={axis for axis, each in ranges.items() if each.step < 0},
        resized={axis: as_first_input(axis) for axis in cut_short},
        lengths=dict(enumerate(shape)),
        summands=(0, 1),
        lower=lower,
    )


@rule.register
def _diagonal(op: ExtractDiag, node: Apply, graph: Analysis) -> Signature:
    labels = range(node.inputs[0].ndim)
    others = [axis for axis in labels if axis not in (op.axis1, op.axis2)]
    return Signature([labels], [[*others, None]], whole={op.axis1, op.axis2})


@rule.register
def _join(op: Join, node: Apply, graph: Analysis) -> Signature:
    if (axis := constant_axis(node, 0)) is None:
        return no_split(node, "its axis is not constant")
    parts = [k for k, x in enumerate(node.inputs) if x.ndim]
    counts = [graph.shape(node.inputs[k])[axis] for k in parts]
    starts = [ZERO]
    for count in counts:
        starts.append(
            count
            if starts[-1] == ZERO
            else graph.equalities.computed(operator.add, starts[-1], count)
        )
    total = starts.pop()

    def lower(here: Lowering) -> list[Variable]:
        if axis not in here.split:
            return [pt.concatenate([here.input(k) for k in parts], axis)]
        pieces = [
            here.input(k, {axis: here.cuts.sliced(here.split[axis], start, count)})
            for k, start, count in zip(parts, starts, counts, strict=True)
        ]
        return [pt.concatenate(pieces, axis)]

    labels: list[Label | None] = list(range(node.outputs[0].ndim))
    return Signature(
        [labels if x.ndim else [] for x in node.inputs],
        [labels],
        # Stacking single entries makes no axis that is worth splitting.
        whole={axis} if all(count == ONE for count in counts) else set(),
        resized={axis: lambda here, mesh_axes: (here.cuts.usual(total, mesh_axes), True)},
        lengths={axis: total},
        summands=tuple(parts),
        lower=lower,
    )
