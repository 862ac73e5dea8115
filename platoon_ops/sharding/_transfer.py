"""Exchanges while a graph is being partitioned, and the last pass, which merges them into lists.

The partitioner puts a ``Transfer`` wherever data must travel. ``build_exchanges`` then goes through
the graph as it will run. Whenever no local work is left, it takes the transfer that has the longest
chain of others waiting for it, together with all like it that are ready. Gradients, for which
nothing waits, so collect until the end and travel as one list.
"""

import functools
import heapq
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.op import Op
from pytensor.graph.traversal import graph_inputs, toposort
from pytensor.tensor.type import DenseTensorType

from channel.extend import Exchange, Kind
from platoon_ops.ops.consume import Consume, tie_both_ways
from platoon_ops.ops.gather_scatter import AllGather, ReduceScatter
from platoon_ops.ops.markers import Replicate
from platoon_ops.ops.perform_op import is_float
from platoon_ops.ops.redistribute import Redistribute, redistribution_table
from platoon_ops.ops.reductions import AllReduce
from platoon_ops.ops.shape_kernels import eval_or_apply
from platoon_ops.schedule.graphs import copy_node
from platoon_ops.sharding import _extents
from platoon_ops.sharding._cuts import Cut
from platoon_ops.sharding._spec import Grid, MeshAxes

StaticShape = tuple[int | None, ...]

_OPS: dict[Kind, Any] = {
    Kind.ALL_REDUCE: AllReduce,
    Kind.ALL_GATHER: AllGather,
    Kind.REDUCE_SCATTER: ReduceScatter,
    Kind.REPLICATE: Replicate,
}
_numbers = itertools.count()


@dataclass(eq=False)
class Transfer(Op):
    """Stands for an exchange of one array. It is never compiled.

    An all-gather or a reduce-scatter along an ``axis`` has the blocks' lengths as a second input. A
    redistribution has the extents of the source's leading axes, and then those of the target's.
    """

    kind: Kind
    mesh_axes: MeshAxes
    where: str
    shape: StaticShape  #: Of the result.
    op: str = "sum"
    replicated: bool = False
    axis: int | None = None
    #: Of a redistribution: the mesh axes that split each of those axes, on either side.
    places: tuple[MeshAxes, ...] = ()
    #: Transfers may travel together if they have the same company, unless that is None.
    company: Hashable = None
    number: int = field(default_factory=lambda: next(_numbers))

    def make_node(self, x: Variable, *others: Any) -> Apply:
        inputs = [x, *map(pt.as_tensor_variable, others)]
        return Apply(self, inputs, [pt.tensor(dtype=x.dtype, shape=self.shape)])

    def perform(self, *args: object) -> None:
        raise NotImplementedError("The partitioner replaces this op.")

    @property
    def list_key(self) -> Hashable:
        company = self.number if self.company is None else ("with", self.company)
        return self.kind, self.mesh_axes, self.op, self.replicated, self.axis is None, company


@dataclass(frozen=True)
class Sent:
    """One exchange of the finished graph, for ``explain``."""

    kind: Kind
    mesh_axes: MeshAxes
    #: For each array its dtype, the shape of its whole side, and the user's line.
    arrays: list[tuple[str, StaticShape, str]]
    is_halo: bool = False
    loops: int = 0  #: The number of scans around it.


def build_exchanges(
    outputs: Sequence[Variable], grid: Grid, sent_within: dict[Op, list[Sent]], pinned: bool = False
) -> tuple[list[Variable], list[Sent]]:
    """Replace the transfers by exchanges. ``sent_within`` lists those of each scan.

    ``pinned`` is for a graph that will be rewritten before it is differentiated or compiled.
    """
    if pinned:
        outputs = _pinned(outputs, sent_within)
    nodes = list(toposort(outputs))
    followers: defaultdict[Apply, list[Apply]] = defaultdict(list)
    missing = {}
    for node in nodes:
        owners = dict.fromkeys(x.owner for x in node.inputs if x.owner)
        missing[node] = len(owners)
        for owner in owners:
            followers[owner].append(node)
    chain: dict[Apply, int] = {}
    for node in reversed(nodes):
        longest = max((chain[each] for each in followers[node]), default=0)
        chain[node] = longest + (isinstance(node.op, Transfer) or bool(sent_within.get(node.op)))

    new: dict[Variable, Variable] = {}
    sent: list[Sent] = []
    ready = [node for node in nodes if not missing[node]]
    waiting: defaultdict[Hashable, list[Apply]] = defaultdict(list)
    urgent: list[tuple[int, int, Apply]] = []

    def finish(node: Apply, results: Iterable[Variable]) -> None:
        new.update(zip(node.outputs, results, strict=True))
        for follower in followers[node]:
            missing[follower] -= 1
            if not missing[follower]:
                ready.append(follower)

    while ready or urgent:
        if ready:
            node = ready.pop()
            if isinstance(node.op, Transfer):
                waiting[node.op.list_key].append(node)
                heapq.heappush(urgent, (-chain[node], node.op.number, node))
            else:
                sent += [replace(x, loops=x.loops + 1) for x in sent_within.get(node.op, ())]
                finish(node, copy_node(node, [new.get(x, x) for x in node.inputs]))
            continue
        first = heapq.heappop(urgent)[2]
        if first.outputs[0] in new:
            continue
        # All ranks make their transfers in one order, while their local nodes may differ.
        together = sorted(waiting.pop(first.op.list_key), key=lambda each: each.op.number)
        inputs = [[new.get(x, x) for x in each.inputs] for each in together]
        build = _redistribution if first.op.kind == Kind.REDISTRIBUTE else _collective
        results = build([each.op for each in together], inputs, grid)
        for each, result in zip(together, results, strict=True):
            finish(each, [with_static_shape(result, each.op.shape)])
        sent.append(_record(together))
    return [new.get(x, x) for x in outputs], sent


def _pinned(outputs: Sequence[Variable], sent_within: dict[Op, list[Sent]]) -> list[Variable]:
    """Tie each transfer to the leaves that it is computed from, and the outputs to all transfers.

    On a rank whose piece of a slice is empty, rewrites may find that an exchange's result is not
    used, or that its input is constant. That rank must still run the exchange and its gradient.
    """
    new: dict[Variable, Variable] = {}
    results = []
    for node in toposort(outputs):
        inputs = [new.get(x, x) for x in node.inputs]
        exchanges = isinstance(node.op, Transfer) or sent_within.get(node.op)
        for index, x in enumerate(inputs if exchanges else ()):
            leaves = [
                each
                for each in graph_inputs([x])
                if is_float(each) and not isinstance(each, Constant)
            ]
            if is_float(x) and x.owner and leaves:
                inputs[index] = tie_both_ways(x, *leaves)
        new.update(zip(node.outputs, copy_node(node, inputs), strict=True))
        if exchanges:
            results += [new[x] for x in node.outputs if isinstance(x.type, DenseTensorType)]
    outputs = [new.get(x, x) for x in outputs]
    return [tie_both_ways(x, *results) if results and is_float(x) else x for x in outputs]


def with_static_shape(x: Variable, shape: Sequence[int | None]) -> Variable:
    """Add to a variable's type the lengths that it lacks."""
    lacking = any(n is not None and own is None for n, own in zip(shape, x.type.shape, strict=True))
    return pt.specify_shape(x, tuple(shape)) if lacking else x


def in_place_of(old: Variable, new: Variable) -> Variable:
    """Give the new value of a state the type that the state has.

    PyTensor wants the same axes to broadcast in both, and a block may have one entry by chance.
    """
    if not isinstance(new.type, DenseTensorType):
        return new
    new = with_static_shape(new, old.type.shape)
    if new.type.broadcastable == old.type.broadcastable:
        return new
    return Apply(Consume(silent=True), [new], [old.type()]).outputs[0]


def _record(nodes: Sequence[Apply]) -> Sent:
    op = nodes[0].op
    is_halo = op.kind == Kind.REDISTRIBUTE and op.company is not None
    arrays = []
    for node in nodes[:1] if is_halo else nodes:
        x = node.outputs[0] if op.kind == Kind.ALL_GATHER else node.inputs[0]
        arrays.append((x.dtype, x.type.shape, node.op.where))
    return Sent(op.kind, op.mesh_axes, arrays, is_halo)


def _exchange(transfer: Transfer, grid: Grid) -> Exchange:
    exchange = Exchange.checked(transfer.kind, op=transfer.op, group=grid.group(transfer.mesh_axes))
    return replace(exchange, where=transfer.where)


def _collective(ops: list[Transfer], inputs: list[list[Variable]], grid: Grid) -> list[Variable]:
    exchange = _OPS[ops[0].kind].of(_exchange(ops[0], grid), replicated=ops[0].replicated)
    if ops[0].axis is None:
        return exchange.apply([x for (x,) in inputs])
    arrays = [pt.moveaxis(x, op.axis, 0) for op, (x, _) in zip(ops, inputs, strict=True)]
    results = exchange.apply(arrays, [sizes for _, sizes in inputs])
    return [pt.moveaxis(y, 0, op.axis) for op, y in zip(ops, results, strict=True)]


def _redistribution(
    ops: list[Transfer], inputs: list[list[Variable]], grid: Grid
) -> list[Variable]:
    """Several are windows of one array, so their hull travels and each is a slice of that."""
    first, ndim = ops[0], len(ops[0].places) // 2
    extents = [[x.data if isinstance(x, Constant) else x for x in each[1:]] for each in inputs]
    source, windows = extents[0][:ndim], [each[ndim:] for each in extents]
    merge = functools.partial(eval_or_apply, _extents.hull)
    target = [functools.reduce(merge, each) for each in zip(*windows, strict=True)]

    exchange = _exchange(first, grid)
    rank_table = [
        [0, *(grid.position(mesh_axes, rank) for mesh_axes in side)]
        for side in (first.places[:ndim], first.places[ndim:])
        for rank in grid.group(first.mesh_axes).ranks
    ]
    flags = [False, True] + [False] * ndim  # Only the target's blocks may overlap.
    table = eval_or_apply(redistribution_table, np.array(rank_table), flags, *source, *target)
    op = Redistribute.of(exchange, ndim=ndim)
    (result,) = op.apply([inputs[0][0]], [pt.as_tensor_variable(table)])
    if len(ops) == 1:
        return [result]

    def part(window: Sequence[Any]) -> Variable:
        index = [
            Cut.of(grid, axes, outer).slice_of(Cut.of(grid, axes, inner)) if axes else slice(None)
            for axes, outer, inner in zip(first.places[ndim:], target, window, strict=True)
        ]
        return result[tuple(index)]

    return list(map(part, windows))
