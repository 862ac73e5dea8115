"""Rules for indexing with arrays of integers and with masks.

With integers there are three ways to split. The indices can be split, and each rank looks up its
own in the whole table. The table can be, and each rank gives the rows that it has and zeros for the
rest. And in ``x[arange(n), y]`` both can be, since row ``i`` of the result comes from row ``i`` of
``x``. Both can be too if a constant index is sorted, as the subjects of data in long format are:
each rank then takes the run of indices that point into its own block of the table.
"""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import ARange
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.shape import Reshape
from pytensor.tensor.subtensor import (
    AdvancedIncSubtensor,
    AdvancedSubtensor,
    indices_from_subtensor,
)

from platoon_ops.ops.consume import after
from platoon_ops.ops.shape_kernels import eval_or_apply
from platoon_ops.sharding import _extents
from platoon_ops.sharding._analysis import Analysis
from platoon_ops.sharding._cuts import Cut
from platoon_ops.sharding._lengths import Length
from platoon_ops.sharding._lowering import Lowering, padded
from platoon_ops.sharding._prepare import constant_data
from platoon_ops.sharding._rules.slicing import full_index, ranges_of
from platoon_ops.sharding._signature import (
    Label,
    Labels,
    Signature,
    broadcast_labels,
    no_split,
    rule,
)
from platoon_ops.sharding._spec import MeshAxes

_IN_BOUNDS = CheckAndRaise(IndexError, "An index is out of bounds for the axis that is split.")


@rule.register(AdvancedSubtensor)
@rule.register(AdvancedIncSubtensor)
def _advanced(op: Op, node: Apply, graph: Analysis) -> Signature:
    first = 2 if isinstance(op, AdvancedIncSubtensor) else 1
    if any(getattr(x.type, "dtype", None) == "bool" for x in node.inputs[first:]):
        return _masked(node, first, graph)
    return _ByIntegers(node, first, graph).signature()


def _counted_axis(index: Variable, graph: Analysis) -> int | None:
    """If an index is ``arange(n)``, perhaps with axes added, the axis along which it counts."""
    if (fixed := constant_data(index)) is not None:  # The range may have been folded.
        counts = np.array_equal(fixed.ravel(), np.arange(fixed.size))
        long_axes = [k for k, n in enumerate(index.type.shape) if n != 1]
        return long_axes[0] if counts and len(long_axes) == 1 else None
    axis = 0
    if index.owner and isinstance(index.owner.op, DimShuffle) and index.owner.inputs[0].ndim == 1:
        if 0 not in index.owner.op.new_order:
            return None
        axis, index = index.owner.op.new_order.index(0), index.owner.inputs[0]
    elif index.owner and isinstance(index.owner.op, Reshape):  # As in ``take_along_axis``.
        long_axes = [k for k, n in enumerate(index.type.shape) if n != 1]
        if len(long_axes) != 1:
            return None
        axis, index = long_axes[0], index.owner.inputs[0]
    if not (index.owner and isinstance(index.owner.op, ARange)):
        return None
    start, _, step = index.owner.inputs
    if not all("int" in x.dtype for x in index.owner.inputs):
        return None
    return axis if (graph.scalar(start).known, graph.scalar(step).known) == (0, 1) else None


class _ByIntegers:
    """The table's axes are labelled by their numbers, and the indices' by ``("i", k)``."""

    def __init__(self, node: Apply, first: int, graph: Analysis) -> None:
        self.node, self.first, self.graph = node, first, graph
        self.shape = graph.shape(node.inputs[0])
        self.serial = full_index(node, node.inputs[first:])
        self.ranges = ranges_of(node, self.serial, graph)
        self.indexed = [axis for axis in range(len(self.shape)) if axis not in self.ranges]
        self.index_labels = [
            ("i", k) for k in range(max(self.serial[axis].ndim for axis in self.indexed))
        ]
        self.table: list[Label | None] = list(range(len(self.shape)))
        #: The axes of the table that an ``arange`` indexes, with the axis along which that counts.
        self.counted: dict[int, int] = {}
        for axis in self.indexed:
            index = self.serial[axis]
            along = _counted_axis(index, graph)
            if along is None:
                continue
            label = broadcast_labels(index, self.index_labels)[along]
            if (
                label
                and label not in self.table
                and graph.guess_equal(self.shape[axis], graph.shape(index)[along])
            ):
                self.table[axis], self.counted[axis] = label, along

        # As in NumPy, the indices' axes replace the indexed ones if those are adjacent, or else
        # lead.
        is_adjacent = self.indexed[-1] - self.indexed[0] + 1 == len(self.indexed)
        self.leading = self.indexed[0] if is_adjacent else 0
        sliced: list[Label | None] = [
            axis if each.is_full else None for axis, each in self.ranges.items()
        ]
        self.picked = [*sliced[: self.leading], *self.index_labels, *sliced[self.leading :]]

    def signature(self) -> Signature:
        node, op = self.node, self.node.op
        indices: list[Labels] = [
            broadcast_labels(x, self.index_labels) for x in node.inputs[self.first :]
        ]
        whole: set[Label] = {axis for axis, each in self.ranges.items() if not each.is_full}
        if self.first == 1 and (axis := self._sorted_axis()) is not None:
            return self._by_runs(axis, indices, whole)
        if self.first == 1:
            if node.outputs[0].dtype == "bool":
                whole.update(self.indexed)
            return Signature(
                [self.table, *indices], [self.picked], whole=whole, summands=(0,), lower=self._take
            )
        dtype = node.outputs[0].dtype
        rounds = dtype == "bool" or ("int" in dtype and "int" not in node.inputs[1].dtype)
        if op.set_instead_of_inc or op.ignore_duplicates or rounds:
            whole.update(
                set(self.index_labels) - set(self.table)
            )  # The last of equal indices wins.
        inputs = [self.table, broadcast_labels(node.inputs[1], self.picked), *indices]
        return Signature(
            inputs, [self.table], whole=whole, addends=(0,), summands=(0, 1), lower=self._put
        )

    def _sorted_axis(self) -> int | None:
        """An axis of the table that is worth splitting, and whose index is constant and sorted."""
        shapes = {self.serial[axis].type.shape for axis in self.indexed}
        if self.counted or len(shapes) > 1 or len(self.index_labels) != 1:
            return None
        # A small table is better read whole, with the indices in even blocks.
        if 2 * self.graph.size(self.node.inputs[0]) < self.graph.size(self.node.outputs[0]):
            return None
        for axis in self.indexed:
            index, length = constant_data(self.serial[axis]), self.shape[axis].known
            if index is None or length is None or (index[1:] < index[:-1]).any():
                continue
            if len(index) and 0 <= index[0] < index[-1] < length:
                return axis
        return None

    def _by_runs(self, axis: int, indices: list[Labels], whole: set[Label]) -> Signature:
        (label,) = self.index_labels
        self.table[axis] = label
        fixed = constant_data(self.serial[axis]).astype("int64")

        def runs(here: Lowering, mesh_axes: MeshAxes) -> tuple[Cut, bool]:
            held, is_free = here.cut_of(0, axis, mesh_axes)
            extents = eval_or_apply(_extents.of_sorted_index, held.extents, fixed)
            return held.derived(extents), is_free

        def lower(here: Lowering) -> list[Variable]:
            if label not in here.split:
                return self._take(here)
            cut = here.split[label]
            window = cut.derived(eval_or_apply(_extents.under_sorted_index, cut.extents, fixed))
            x = here.window(0, {axis: window}, is_halo=False)
            x, index, is_own = self._own_index(here, x, discards=False)
            if cut.is_static:
                index[axis] = pt.constant(fixed[cut.start : cut.start + cut.size] - window.start)
            else:
                index[axis] = index[axis] - window.start
            return [_own_or_zero(x[tuple(index)], is_own)]

        if self.node.outputs[0].dtype == "bool":
            whole.update(self.indexed)
        return Signature(
            [self.table, *indices],
            [self.picked],
            whole=whole,
            resized={label: runs},
            lengths={label: Length(len(fixed))},
            summands=(0,),
            lower=lower,
        )

    def _own_index(
        self, here: Lowering, x: Variable, discards: bool
    ) -> tuple[Variable, list[Any], Variable | None]:
        """The table's block, the index into it, and where that index is this rank's at all.

        Other ranks' indices point to entry 0, or with ``discards`` to a spare entry at the end.
        """
        index = full_index(self.node, here.inputs(self.first))
        is_own = None
        split = [axis for axis in self.indexed if axis in here.split]
        for axis in split:
            cut, length = here.split[axis], here.length(self.shape[axis])
            at = index[axis].astype("int64")
            at = _IN_BOUNDS(at, ((-length <= at) & (at < length)).all())
            index[axis] = pt.switch(at < 0, at + length, at) - cut.start
            inside = (index[axis] >= 0) & (index[axis] < cut.size)
            is_own = inside if is_own is None else is_own & inside
            if discards or cut.may_be_empty:
                x = padded(x, axis, 0)
        for axis in split:
            index[axis] = pt.switch(is_own, index[axis], here.split[axis].size if discards else 0)
        for axis, along in self.counted.items():
            if self.table[axis] in here.split:
                cut = here.split[self.table[axis]]
                others = [k for k in range(index[axis].ndim) if k != along]
                index[axis] = pt.expand_dims(pt.arange(cut.size, dtype="int64"), others)
        for axis in self.ranges.keys() & here.split.keys():
            index[axis] = slice(None)
        if is_own is not None:
            trailing = len(self.picked) - self.leading - len(self.index_labels)
            is_own = pt.shape_padright(is_own, trailing) if trailing else is_own
        return x, index, is_own

    def _take(self, here: Lowering) -> list[Variable]:
        x, index, is_own = self._own_index(here, here.input(0), discards=False)
        return [_own_or_zero(x[tuple(index)], is_own)]

    def _put(self, here: Lowering) -> list[Variable]:
        op, y = self.node.op, here.input(1)
        discards = op.set_instead_of_inc or op.ignore_duplicates
        block = here.input(0)
        x, index, is_own = self._own_index(here, block, discards)
        if is_own is not None and not discards:
            y = pt.switch(is_own, y, np.zeros((), y.dtype))
        result = pt.inc_subtensor(
            x[tuple(index)],
            y,
            set_instead_of_inc=op.set_instead_of_inc,
            ignore_duplicates=op.ignore_duplicates,
        )
        if x is block:
            return [result]
        sizes = [here.split[axis].size if axis in here.split else None for axis in range(x.ndim)]
        return [result[tuple(map(slice, sizes))]]


def _own_or_zero(rows: Variable, is_own: Variable | None) -> Variable:
    return rows if is_own is None else pt.switch(is_own, rows, np.zeros((), rows.dtype))


def _masked(node: Apply, first: int, graph: Analysis) -> Signature:
    """Each rank keeps the entries of its block that the mask picks, however many those are."""
    *before, mask = indices_from_subtensor(node.inputs[first:], node.op.idx_list) or [None]
    if len(node.inputs) > first + 1 or isinstance(mask, slice) or not mask.ndim:
        return no_split(node, "it mixes a mask with other indices")
    axis, table = len(before), list(range(node.inputs[0].ndim))
    covered = table[axis : axis + mask.ndim]
    picked = [*table[: axis + 1], *table[axis + mask.ndim :]]
    if not graph.demand_equal(node, graph.shape(node.inputs[0])[axis], graph.shape(mask)[0]):
        return no_split(node, "its shapes do not fit")

    fixed = constant_data(mask)

    def held(here: Lowering, mesh_axes: MeshAxes) -> Cut:
        return here.cut_of(first, 0, mesh_axes)[0]

    def counted(here: Lowering, mesh_axes: MeshAxes) -> Cut:
        cut = held(here, mesh_axes)
        if fixed is not None and cut.is_static:  # All ranks can count for all.
            counts = np.array([fixed[start:stop].sum() for start, stop in cut.extents])
            return cut.derived(eval_or_apply(_extents.of_sizes, counts))
        own = here.block_of(first, {0: cut})
        if (own, mesh_axes) not in here.cuts.of_masks:
            counts = here.resharder.stacked(own.sum(dtype="int64"), mesh_axes, here.where, True)
            extents = eval_or_apply(_extents.of_sizes, counts)
            here.cuts.of_masks[own, mesh_axes] = cut.derived(extents)
        return here.cuts.of_masks[own, mesh_axes]

    def lower(here: Lowering) -> list[Variable]:
        if axis not in here.split:
            return node.op.make_node(*here.inputs()).outputs
        mesh_axes = here.split[axis].mesh_axes
        inputs = [here.input(0, {axis: held(here, mesh_axes)})]
        if first == 2:
            cuts = {y.index(axis): counted(here, mesh_axes)} if axis in y else {}
            inputs.append(here.input(1, cuts))
            for k, cut in cuts.items():
                lengths = [cut.extents[-1, 1], here.length(graph.shape(node.inputs[1])[k])]
                inputs[0] = after(
                    inputs[0], eval_or_apply(_extents.same_lengths, pt.stack(lengths))
                )
        return node.op.make_node(*inputs, here.input(first, {0: held(here, mesh_axes)})).outputs

    signature = Signature([table, covered], [picked], whole=set(covered[1:]), lower=lower)
    signature.resized = {axis: lambda here, mesh_axes: (counted(here, mesh_axes), False)}
    signature.is_view = True  # It is no view, but splitting a whole one would take an exchange.
    if fixed is not None:
        signature.lengths = {axis: Length(int(fixed.sum()))}
    if first == 2:
        y = broadcast_labels(node.inputs[1], picked)
        signature.inputs, signature.outputs = [table, y, covered], [table]
        signature.resized = {axis: lambda here, mesh_axes: (held(here, mesh_axes), False)}
        signature.lengths = {axis: graph.shape(node.inputs[0])[axis]}
    return signature
