"""Applying a serial graph to distributed tensors, with the exchanges that the partitioner places.

The partitioner works on one mesh of all the group's ranks, so the operands are first put on such a
mesh. Ranks that are not on an operand's grid join it with empty blocks, which sends nothing.

Copies mean something else to the partitioner. The cotangents of a layout's copies are terms of a
sum, while the partitioner gives all copies the whole cotangent. So an operand enters without
copies, and the copies of a result leave through ``replicate``.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np
from pytensor.graph.basic import Variable

from platoon_ops.ops.markers import replicate
from platoon_ops.ops.shape_kernels import StaticOrSymbolic, eval_or_apply
from platoon_ops.parallel._serial_graph import Blocks, SerialGraph
from platoon_ops.schedule.graphs import rebuild
from platoon_ops.sharding import _extents
from platoon_ops.sharding._analysis import Analysis
from platoon_ops.sharding._cuts import Cut
from platoon_ops.sharding._emitter import Emitter
from platoon_ops.sharding._explain import Report, repeated_work
from platoon_ops.sharding._layout import (
    Axis,
    Layout,
    empty_slice,
    known,
    redistribute,
    redistribute_locally,
)
from platoon_ops.sharding._lengths import Length
from platoon_ops.sharding._partition import Partition
from platoon_ops.sharding._partitioner import finish_graph, prepared
from platoon_ops.sharding._plan import Plan
from platoon_ops.sharding._reshard import Spread
from platoon_ops.sharding._spec import REPLICATE, Shard, Sharding


def apply_serial(
    serial: SerialGraph, replicated: bool = False, like: Variable | None = None
) -> Blocks | Variable:
    """Return the result of a serial graph.

    It is an ordinary tensor if ``replicated`` is set or if it is a scalar. Its type thus does not
    depend on the number of ranks. If it is known to have the shape of the placeholder ``like``, the
    plan aims at that operand's sharding.
    """
    # The partitioner must not look at how the variables from outside were computed.
    stand_ins = {x: x.type() for x in serial.captured}
    outputs = rebuild([serial.result, *serial.updates.values()], stand_ins)
    result, *updates = outputs = prepared(outputs, {}, {}, differentiable=True)
    replicated = replicated or result.ndim == 0

    operands = _Operands(serial.split, Analysis(outputs, {}, differentiable=True))
    grid = operands.grid
    goal = grid.replicated if replicated else operands.sharding_like(like, result)
    goals = [(result, goal), *((x, grid.replicated) for x in updates)]
    plan = Plan(operands.graph, grid, operands.shardings, goals)
    emitter = Emitter(plan, differentiable=True)
    operands.give_to(emitter)
    for x, value in (serial.ordinary | {new: old for old, new in stand_ins.items()}).items():
        emitter.give(x, value, emitter.replicated)
    emitter.emit(operands.graph.nodes)

    spread = emitter.nearest(result, goal or plan.reduced(result))
    # The extents are built with the block, since they may take an exchange too, as after a mask.
    symbolic = [cut.extents for cut in spread.cuts.values() if not cut.is_static]
    others = [*map(emitter.whole, updates), *symbolic]
    (block, *built), sent = finish_graph(emitter, [emitter.block(result, spread)], others)
    Report(grid, {}, sent, repeated_work(plan)).warn()
    for generator, update in zip(serial.updates, built, strict=False):
        generator.default_update = update
    if replicated:
        return block
    return operands.leaving(result, block, spread, dict(zip(others, built, strict=True)))


class _Operands:
    """The distributed operands of a graph, on one mesh, and the way back for its result."""

    def __init__(self, split: dict[Variable, Blocks], graph: Analysis) -> None:
        self.graph = graph
        self._given = {x: _held_once(blocks) for x, blocks in split.items()}
        covering = {x: _covering(blocks) for x, blocks in self._given.items()}
        self._mesh = _mesh_for(list(self._given.values()), list(covering.values()))
        self.grid = self._mesh._as_mesh()

        self.shardings: dict[Variable, Sharding] = {}
        self._entering: dict[Variable, Blocks] = {}
        #: For the operands that have stayed in place: the layout without the ranks that joined.
        self._in_place: dict[Variable, Layout] = {}
        for x, blocks in covering.items():
            if blocks and blocks.layout.partition == self._mesh and not _is_everywhere(split[x]):
                self._entering[x], self.shardings[x] = blocks, blocks.layout.sharding
                self._in_place[x] = self._given[x].layout
            else:
                self._entering[x], self.shardings[x] = _moved(split[x], self._mesh)
        #: By a cut's mesh axes and key: the operand's axis that has it, and its number of blocks.
        self._axes: dict[Hashable, tuple[Axis, int]] = {}

    def sharding_like(self, operand: Variable | None, result: Variable) -> Sharding | None:
        """Return an operand's sharding if the result is known to have its shape, and else None."""
        if operand is None or operand.broadcastable != result.broadcastable:
            return None
        is_same = map(self.graph.equalities.same, *map(self.graph.shape, (operand, result)))
        return self.shardings[operand] if all(is_same) else None

    def give_to(self, emitter: Emitter) -> None:
        """Tell the emitter each operand's block, and where the blocks are cut."""
        for x, blocks in self._entering.items():
            layout, cuts = blocks.layout, {}
            own = self._in_place.get(x, layout)
            for k, mesh_axes in self.shardings[x].split_axes.items():
                length, key = self.graph.shape(x)[k], None
                if own.axes[k].balanced:
                    key = "balanced", own.count(k), self.graph.equalities.key(length)
                cuts[k] = Cut.of(self.grid, mesh_axes, layout.axes[k].extents, key)
                emitter.cuts.prefer(length, cuts[k])
                self._axes.setdefault((mesh_axes, cuts[k].key), (own.axes[k], own.count(k)))
            block = layout.checked(blocks.local, blocks.local)
            emitter.give(x, block, Spread(self.shardings[x], cuts))

    def leaving(
        self, result: Variable, block: Variable, spread: Spread, built: dict[Variable, Variable]
    ) -> Blocks:
        """Return a result with its layout. ``built`` has the finished form of symbolic extents."""
        axes = []
        kept = [slice(None)] * len(self._mesh.shape)
        for k, length in enumerate(self.graph.shape(result)):
            cut = spread.cuts.get(k)
            if cut is None:
                axis = Axis.even(self._length(length, block.shape[k]))
            elif (cut.mesh_axes, cut.key) in self._axes:
                axis, count = self._axes[cut.mesh_axes, cut.key]
                if count < self.grid.count(cut.mesh_axes):  # The ranks that joined are idle again.
                    kept[cut.mesh_axes[0]] = slice(count)
            else:
                axis = _axis_with(cut.extents if cut.is_static else built[cut.extents])
            axes.append(replace(axis, length=self._length(length, axis.length)))

        copies = spread.sharding.where(REPLICATE)
        if self.grid.count(copies) > 1:
            block = replicate(block, group=self.grid.group(copies))
        layout = Layout.regrouped(self._mesh[tuple(kept)], spread.sharding, axes)
        # On some ranks the block may be an operand's own, from which a gradient must tell it.
        return Blocks(block.copy() if layout.partition.active else empty_slice(block), layout)

    def _length(self, length: Length, otherwise: StaticOrSymbolic) -> StaticOrSymbolic:
        """Return a length as a number, or else as the very variable that an operand has for it."""
        equalities = self.graph.equalities
        if (static := equalities.key(length).known) is not None:
            return static
        for x, blocks in self._given.items():
            for other, value in zip(self.graph.shape(x), blocks.layout.lengths, strict=True):
                if equalities.same(length, other):
                    return value
        return otherwise


def _is_everywhere(blocks: Blocks) -> bool:
    """Whether there are several ranks, and each of them holds the whole tensor."""
    partition = blocks.layout.partition
    return blocks.layout.sharding.is_replicated and 1 < partition.size == partition.group.size


def _held_once(blocks: Blocks) -> Blocks:
    """Drop the ranks that hold a further copy, and the axes of the grid that have one rank."""
    local, layout = blocks.local, blocks.layout
    if layout.replicated_axes:
        local, layout = layout.first_copy(local)
    return Blocks(local, layout.squeezed())


def _covering(blocks: Blocks) -> Blocks | None:
    """Return the same blocks on a grid of all ranks, where the idle ones have empty blocks.

    One axis of the grid grows, so a 2 x 2 grid among 6 ranks becomes 3 x 2. The result is None if
    there is no such grid, as among 5 ranks, or if it would split an axis that broadcasts.
    """
    layout = blocks.layout
    partition, sharding = layout.partition, layout.sharding
    splittable = [k for k, n in enumerate(layout.lengths) if known(n) != 1]
    if any(k not in splittable for k in sharding.split_axes):
        return None
    idle = [rank for rank in range(partition.group.size) if rank not in partition.ranks]
    if not idle:
        return blocks
    if partition.size == 1 and splittable:
        sharding = Sharding((Shard(splittable[0]),))
    for k, (m,) in sharding.split_axes.items():
        count, left_over = divmod(len(idle), partition.size // partition.shape[m])
        if left_over:
            continue
        added = np.reshape(idle, (*partition.shape[:m], count, *partition.shape[m + 1 :]))
        axes = list(layout.axes)
        extents = eval_or_apply(_extents.with_empty_blocks, axes[k].extents, settings=(count,))
        axes[k] = Axis(axes[k].length, extents)
        mesh = partition._on(np.concatenate([partition._grid, added], m))
        larger = Layout(mesh, sharding, tuple(axes))
        if partition.active:
            return Blocks(blocks.local, larger)
        # An idle rank's block is empty on every axis, and must now be so on this one only.
        return Blocks(redistribute_locally(blocks.local, layout, larger, "repartition"), larger)
    return None


def _mesh_for(given: Sequence[Blocks], covering: Sequence[Blocks | None]) -> Partition:
    """Return the mesh of the operand that uses most ranks, or else all ranks in a line."""
    pairs = zip(given, covering, strict=True)
    sizes = [(own.layout.partition.size, all_.layout.partition) for own, all_ in pairs if all_]
    if sizes:
        return max(sizes, key=lambda pair: pair[0])[1]
    group = given[0].layout.partition.group
    return Partition(group.size, group=group)


def _moved(blocks: Blocks, mesh: Partition) -> tuple[Blocks, Sharding]:
    """Bring an operand onto a mesh that is not its own, where all ranks share one of its axes.

    A layout has one mesh axis for that, so the sharding on all of them is returned too.
    """
    layout = blocks.layout
    candidates = [k for k, n in enumerate(layout.lengths) if known(n) != 1]
    if not candidates or mesh.size == 1:
        whole = Layout.of(mesh, list(map(Axis.even, layout.lengths)), [])
        local, source = layout.first_copy(blocks.local)
        local = redistribute(local, source, whole, "assemble", replicated=True)
        return Blocks(local, whole), whole.sharding
    # Take the axis that is split most already, or else the longest.
    k = max(candidates, key=lambda k: (layout.count(k), known(layout.lengths[k]) or math.inf))
    shape = [mesh.size if each == k else 1 for each in range(len(layout.axes))]
    target = Layout.even(mesh.grid(shape), layout.lengths)
    if _is_everywhere(blocks):
        local = redistribute_locally(blocks.local, layout, target, "repartition")
    else:
        local = redistribute(blocks.local, layout, target, "repartition")
    return Blocks(local, target), Sharding((Shard(k),) * len(mesh.shape))


def _axis_with(extents: StaticOrSymbolic) -> Axis:
    """Return the axis that has these extents."""
    if isinstance(extents, Variable):
        return Axis(extents[-1, 1], extents)
    length = int(extents[-1, 1])
    return Axis(length, extents, np.array_equal(extents, Axis.even(length, len(extents)).extents))
