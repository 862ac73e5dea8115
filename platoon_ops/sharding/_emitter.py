"""The third pass: building this rank's graph from the plan.

The plan says which axes are split, and this pass decides where they are cut. A node takes its cuts
from its inputs. If none of them has a firm one, as with zeros, ranges and slices, the node is
*free*: it is built only when a reader asks for it, with the cut that the reader wants. In ``u[1:] -
u[:-1]`` both slices are so made at the same cut, each from its own block of ``u`` and a neighbour's
edge.

Every decision here depends on all ranks' blocks and never on this rank's, so all ranks build the
same exchanges in the same order.
"""

import contextlib
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.op import Op
from pytensor.tensor.elemwise import DimShuffle

from platoon_ops.ops.shape_kernels import StaticOrSymbolic
from platoon_ops.schedule.graphs import copy_node
from platoon_ops.sharding._cuts import Cut, Cuts
from platoon_ops.sharding._lengths import AxisOf, Computed, Length, Unknown, ValueOf
from platoon_ops.sharding._lines import line_of
from platoon_ops.sharding._loop_emitter import emit_loop
from platoon_ops.sharding._lowering import Lowering
from platoon_ops.sharding._plan import ON_TERMS, Plan
from platoon_ops.sharding._prepare import Constrain, is_dense
from platoon_ops.sharding._reshard import Resharder, Spread
from platoon_ops.sharding._signature import Label
from platoon_ops.sharding._spec import REPLICATE, MeshAxes, Shard, Sharding
from platoon_ops.sharding._transfer import Sent, with_static_shape

#: Building a free node builds those before it, by recursion. A longer chain is cut short.
_LONGEST_FREE_CHAIN = 40


@dataclass(frozen=True)
class _Placed:
    """How a variable is spread as it is computed."""

    spread: Spread
    free: frozenset[int] = frozenset()  #: The axes on which it can be made with any other cut.
    chain: int = 0  #: The number of free nodes that lead up to it.
    cuts: Mapping[Label, Cut] = field(default_factory=dict)  #: Those of its node.


class Emitter:
    def __init__(self, plan: Plan, differentiable: bool, summed: bool = False) -> None:
        self.plan, self.graph, self.grid = plan, plan.graph, plan.grid
        self.cuts = Cuts(self.grid, self.graph.equalities, self.length)
        self.resharder = Resharder(self.grid, differentiable, summed)
        self.replicated = Spread(self.grid.replicated)
        self.sent_within: dict[Op, list[Sent]] = {}
        self._placed: dict[Variable, _Placed] = {}
        self._blocks: dict[tuple[Variable, Hashable], Variable] = {}
        self._values: dict[Length, StaticOrSymbolic] = {}

    def give(self, x: Variable, block: Variable, spread: Spread) -> None:
        """Say which variable holds this rank's part of a serial one."""
        self._placed[x] = _Placed(spread)
        self._blocks[x, spread.key] = block

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Forget what is built within a scan's step, since it may depend on the step's inputs."""
        caches: list[dict[Any, Any]] = [self._blocks, self._values, self.cuts.usual_cuts]
        sizes = list(map(len, caches))
        yield
        for cache, size in zip(caches, sizes, strict=True):
            while len(cache) > size:
                cache.popitem()

    # Lengths

    def length(self, length: Length) -> StaticOrSymbolic:
        known = self.graph.equalities.key(length).known
        return self.computed_length(length) if known is None else known

    def computed_length(self, length: Length) -> StaticOrSymbolic:
        """A length as the graph computes it, with no use made of what it is demanded to equal."""
        if length not in self._values:
            if length.factor == 1 and len(length.unknowns) == 1:
                self._values[length] = self._unknown(length.unknowns[0])
            else:
                factors = [self.computed_length(Length.of(each)) for each in length.unknowns]
                self._values[length] = math.prod(factors, start=length.factor)
        return self._values[length]

    def _unknown(self, unknown: Unknown) -> StaticOrSymbolic:
        if isinstance(unknown, Computed):
            return unknown.function(*map(self.computed_length, unknown.arguments))
        if isinstance(unknown, ValueOf):
            value = pt.as_tensor(self.whole(unknown.variable)).astype("int64")
            return value if unknown.index is None else value[unknown.index]
        assert isinstance(unknown, AxisOf)
        spread = self.spread(unknown.variable)
        if cut := spread.cuts.get(unknown.axis):
            return int(cut.extents[-1, 1]) if cut.is_static else cut.extents[-1, 1]
        return self.block(unknown.variable, spread).shape[unknown.axis]

    def lengths(self, x: Variable) -> list[StaticOrSymbolic]:
        return list(map(self.length, self.graph.shape(x)))

    # Choosing cuts

    def spread(self, x: Variable) -> Spread:
        return self._placed[x].spread if x in self._placed else self.replicated

    def cut_of(self, x: Variable, axis: int, mesh_axes: MeshAxes) -> tuple[Cut, bool]:
        """The cut in which an axis is had most cheaply, and whether any other is as cheap."""
        cut = self.spread(x).cuts.get(axis)
        if cut is None or cut.mesh_axes != mesh_axes:
            return self.cuts.usual(self.graph.shape(x)[axis], mesh_axes), True
        return cut, axis in self._placed[x].free

    def nearest(self, x: Variable, sharding: Sharding) -> Spread:
        """The spread with this sharding that is had most cheaply."""
        split = sharding.split_axes.items()
        return Spread(sharding, {axis: self.cut_of(x, axis, on)[0] for axis, on in split})

    def usual(self, x: Variable, sharding: Sharding) -> Spread:
        """The spread with this sharding that the user can predict."""
        shape, split = self.graph.shape(x), sharding.split_axes.items()
        return Spread(sharding, {axis: self.cuts.usual(shape[axis], on) for axis, on in split})

    def emit(self, nodes: Sequence[Apply]) -> None:
        for node in nodes:
            if node in self.graph.loops:
                emit_loop(self, node)
            else:
                self._place(node)

    def _place(self, node: Apply) -> None:
        signature, choices = self.graph.signatures[node], self.plan.choices[node]
        cuts: dict[Label, Cut] = {}
        free = set()
        for label in dict.fromkeys(choices):
            if label is None or label == ON_TERMS:
                continue
            mesh_axes = tuple(m for m, choice in enumerate(choices) if choice == label)
            if label in signature.resized:
                cuts[label], is_free = signature.resized[label](Lowering(self, node, {}), mesh_axes)
            else:
                cuts[label], is_free = self._common_cut(node, label, mesh_axes)
            if is_free and not signature.is_built_once and not signature.is_reduced(label):
                free.add(label)
        chain = 1 + max(
            (self._placed[x].chain for x in node.inputs if x in self._placed), default=0
        )
        if not free or chain > _LONGEST_FREE_CHAIN:
            free, chain = set(), 0
        for out, labels in zip(node.outputs, signature.outputs, strict=True):
            sharding = self.plan.sharding(out)
            spread = Spread(sharding, {axis: cuts[labels[axis]] for axis in sharding.split_axes})
            axes = frozenset(axis for axis in spread.cuts if labels[axis] in free)
            self._placed[out] = _Placed(spread, axes, chain, cuts)
        if not free and all(is_dense(out) or not cuts for out in node.outputs[-1:]):
            self._build(node, cuts)

    def _common_cut(self, node: Apply, label: Label, mesh_axes: MeshAxes) -> tuple[Cut, bool]:
        signature = self.graph.signatures[node]
        offers = [
            self.cut_of(x, labels.index(label), mesh_axes)
            for x, labels in zip(node.inputs, signature.inputs, strict=True)
            if labels and label in labels
        ]
        if signature.like and label in (labels := signature.like[1]):
            model = node.inputs[signature.like[0]]
            offers.append((self.cut_of(model, labels.index(label), mesh_axes)[0], True))
        for cut, is_free in offers:
            if not is_free:
                return cut, False
        usual = self.cuts.usual(self.graph.label_lengths[node][label], mesh_axes)
        # An unusual cut is that of a slice, which can be had with no exchange.
        return next((cut for cut, _ in offers if cut.key != usual.key), usual), True

    # Building

    def _build(self, node: Apply, cuts: Mapping[Label, Cut]) -> None:
        signature = self.graph.signatures[node]
        for out, labels, block in zip(
            node.outputs, signature.outputs, self._lower(node, cuts), strict=True
        ):
            sharding = self.plan.sharding(out)
            spread = Spread(sharding, {axis: cuts[labels[axis]] for axis in sharding.split_axes})
            self._blocks[out, spread.key] = self._conformed(out, block, spread)

    def _lower(self, node: Apply, cuts: Mapping[Label, Cut]) -> Sequence[Variable]:
        signature, lowering = self.graph.signatures[node], Lowering(self, node, cuts)
        is_untouched = all(
            self._blocks.get((x, self.replicated.key), x) is x
            and self.spread(x).sharding.is_replicated
            for x in node.inputs
        )
        is_split = any(choice is not None for choice in self.plan.choices[node])
        value = self.graph.constant_value(node.outputs[0])
        if value is not None and not is_split and is_dense(node.outputs[0]):
            return [pt.constant(value)]
        if is_untouched and not is_split and not isinstance(node.op, Constrain):
            return node.outputs
        if signature.lower and (cuts or None in signature.inputs or isinstance(node.op, Constrain)):
            return signature.lower(lowering)
        if is_split:
            return node.op.make_node(*lowering.inputs()).outputs
        return copy_node(node, lowering.inputs())

    def _conformed(self, x: Variable, block: Variable, spread: Spread) -> Variable:
        """Give a block the static lengths of the serial variable's whole axes, for broadcasting."""
        if block is x or not is_dense(x):
            return block
        shape = [None if axis in spread.cuts else n for axis, n in enumerate(x.type.shape)]
        return with_static_shape(block.astype(x.dtype), shape)

    def whole(self, x: Variable) -> Variable:
        return self.block(x, self.replicated)

    def whole_source(self, x: Variable) -> Variable | None:
        """The replicated variable that has this one's value, if there is one."""
        while (
            x.owner
            and isinstance(x.owner.op, Constrain)
            and not self.spread(x).sharding.is_replicated
        ):
            x = x.owner.inputs[0]
        return x if self.spread(x).sharding.is_replicated else None

    def block(self, x: Variable, spread: Spread) -> Variable:
        """This rank's part of a serial variable, in any spread."""
        if x not in self._placed and spread.sharding.is_replicated:
            return x
        if (x, spread.key) not in self._blocks:
            self._blocks[x, spread.key] = self._conformed(x, self._obtain(x, spread), spread)
        return self._blocks[x, spread.key]

    def _obtain(self, x: Variable, target: Spread) -> Variable:
        if not is_dense(x):
            return self._sparse_block(x, target)
        if self.graph.is_zero(x):
            return pt.zeros(target.block_shape(self.lengths(x)), x.dtype)
        if (source := self.whole_source(x)) is not None and source is not x:
            return self.block(source, target)
        placed = self._placed.get(x) or _Placed(self.replicated)
        own, where = placed.spread.sharding, line_of(x)
        if (
            x.owner
            and isinstance(x.owner.op, DimShuffle)
            and self._is_gathered(own, target.sharding)
        ):
            return self._shuffled_after(x.owner, target)

        wanted = {
            axis: target.cuts[axis]
            for axis in placed.free
            if axis in target.cuts
            and target.cuts[axis].mesh_axes == placed.spread.cuts[axis].mesh_axes
        }
        born = placed.spread.with_cuts(wanted)
        if born.key == target.key:
            labels = self.graph.signatures[x.owner].outputs[x.index]
            self._build(
                x.owner, {**placed.cuts, **{labels[axis]: cut for axis, cut in born.cuts.items()}}
            )
            return self._blocks[x, born.key]
        if all(own[m] == target.sharding[m] for m in own.partial_axes):
            return self.resharder.reshard(self.block(x, born), born, target, self.lengths(x), where)

        # All readers share one reduction, which the plan has chosen.
        reduced = self._reduced(x, born, target)
        if reduced.key == target.key:
            return self.resharder.reduce(self.block(x, born), born, reduced, where)
        return self.resharder.reshard(
            self.block(x, reduced), reduced, target, self.lengths(x), where
        )

    def _reduced(self, x: Variable, born: Spread, target: Spread) -> Spread:
        sharding = self.plan.reduced(x)
        for m in born.sharding.partial_axes:
            if born.sharding[m] == target.sharding[m]:
                sharding = sharding.replace([m], born.sharding[m])
        cuts = {**self.nearest(x, sharding).cuts, **born.cuts}
        for axis, cut in cuts.items():
            wanted = target.cuts.get(axis)
            if axis not in born.cuts and wanted and wanted.mesh_axes == cut.mesh_axes:
                cuts[axis] = wanted
        return Spread(sharding, cuts)

    @staticmethod
    def _is_gathered(own: Sharding, target: Sharding) -> bool:
        has_terms = own.partial_axes or target.partial_axes
        pairs = zip(own.placements, target.placements, strict=True)
        return not has_terms and any(isinstance(a, Shard) and b == REPLICATE for a, b in pairs)

    def _shuffled_after(self, node: Apply, target: Spread) -> Variable:
        """Gather before a transposition, so that ``w`` and ``w.T`` share the exchange."""
        order = node.op.new_order
        kept = {order[axis]: cut for axis, cut in target.cuts.items() if order[axis] != "x"}
        block = node.op(self.block(node.inputs[0], self.replicated.with_cuts(kept)))
        added = {axis: cut for axis, cut in target.cuts.items() if order[axis] == "x"}
        return self.resharder.sliced(block, added, line_of(node.outputs[0]))

    def _sparse_block(self, x: Variable, target: Spread) -> Variable:
        """A sparse matrix never travels. Each rank slices its block from the whole one."""
        if not target.cuts:
            inputs = list(map(self.whole, x.owner.inputs))
            return (
                inputs[0]
                if isinstance(x.owner.op, Constrain)
                else copy_node(x.owner, inputs)[x.index]
            )
        index = [slice(None)] * 2
        for axis, cut in target.cuts.items():
            index[axis] = slice(cut.start, cut.start + cut.size)
        whole = self.whole(x)
        if isinstance(whole, Constant) and all(cut.is_static for cut in target.cuts.values()):
            block = whole.data[tuple(index)]
            return whole.type.clone(shape=block.shape).make_constant(block)
        return whole[tuple(index)]
