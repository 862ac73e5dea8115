"""A graph as plain edges between variables, with the steps of its communicating scans opened."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from pytensor.gradient import ZeroGrad
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.graph.traversal import toposort
from pytensor.scan.op import Scan

from platoon_ops._compat.observers import connection_pattern
from platoon_ops._compat.pytensor import is_lazy
from platoon_ops.ops.base import ExchangeOp
from platoon_ops.ops.consume import Consume
from platoon_ops.ops.perform_op import is_float
from platoon_ops.schedule.graphs import communicates, open_graph


class Edge(NamedTuple):
    source: Variable
    target: Variable
    op: Op | None = None  #: None where a value enters or leaves a scan's step.
    use: tuple[Apply, int] | None = None  #: The node that reads the source, and as which input.


class Dataflow:
    """The graph that computes some variables.

    ``nodes`` leaves out the scans that communicate, and has the nodes of their steps instead.
    ``links`` says for the inputs of those steps, and for the scans' results, where they come from.
    """

    def __init__(self, outputs: Sequence[Variable]) -> None:
        self.outputs = outputs
        self.nodes: list[Apply] = []
        self.links: defaultdict[Variable, list[Edge]] = defaultdict(list)
        #: The inputs and the outputs of each opened step.
        self.steps: dict[Apply, tuple[list[Variable], list[Variable]]] = {}
        self._in_steps: set[Apply] = set()
        self._add(outputs, in_step=False)

    @property
    def exchanges(self) -> list[ExchangeOp]:
        return [node.op for node in self.nodes if isinstance(node.op, ExchangeOp)]

    def _add(self, outputs: Sequence[Variable], in_step: bool) -> None:
        for node in toposort(outputs):
            if isinstance(node.op, Scan) and communicates(node.op):
                self._open(node)
                continue
            self.nodes.append(node)
            if in_step:
                self._in_steps.add(node)

    def _open(self, node: Apply) -> None:
        inputs, outputs = self.steps[node] = open_graph(node.op)
        self._add(outputs, in_step=True)
        places = node.op.get_oinp_iinp_iout_oout_mappings()
        for inner, x in enumerate(inputs):
            outer = places["outer_inp_from_inner_inp"][inner]
            self.links[x].append(Edge(node.inputs[outer], x, use=(node, outer)))
            self.links[x] += [
                Edge(outputs[k], x) for k in places["inner_out_from_inner_inp"][inner]
            ]
        for outer, y in enumerate(node.outputs):
            self.links[y] += [
                Edge(outputs[k], y) for k in places["inner_out_from_outer_out"][outer]
            ]

    def gradient_edges(self, wrt: Sequence[Variable], nodes: Collection[Apply]) -> list[Edge]:
        """The edges on the paths along which a gradient passes from the outputs to ``wrt``.

        Outside the scans, only the given ``nodes`` pass one.
        """
        edges = [edge for links in self.links.values() for edge in links]
        for node in self.nodes:
            if node in nodes or node in self._in_steps:
                edges += [
                    Edge(node.inputs[i], node.outputs[o], node.op, (node, i))
                    for i, o in _connections(node)
                ]
        edges = [edge for edge in edges if is_float(edge.source) and is_float(edge.target)]
        below = reached(wrt, ((edge.source, edge.target) for edge in edges))
        above = reached(self.outputs, ((edge.target, edge.source) for edge in edges))
        return [edge for edge in edges if edge.source in below and edge.target in above]


def _connections(node: Apply) -> Iterator[tuple[int, int]]:
    """The pairs of an input and an output between which a gradient other than zeros can pass."""
    op, count = node.op, len(node.outputs)
    if isinstance(op, Consume):
        yield 0, 0
    elif isinstance(op, ExchangeOp):
        yield from ((k, k) for k in range(op.count))
    elif is_lazy(op):  # The inputs are the condition, one branch's values, and the other's.
        yield from ((1 + k, k % count) for k in range(2 * count))
    elif not isinstance(op, ZeroGrad):
        for i, row in enumerate(connection_pattern(node)):
            yield from ((i, o) for o in range(count) if row[o])


def walk(
    starts: Iterable[Variable], following: Callable[[Variable], Iterable[Variable]]
) -> dict[Variable, Variable]:
    """Search breadth first. Return all that is reached, nearest first, each with its start."""
    origins = {x: x for x in starts}
    queue = list(origins)
    for x in queue:
        for other in following(x):
            if other not in origins:
                origins[other] = origins[x]
                queue.append(other)
    return origins


def reached(
    starts: Iterable[Variable], steps: Iterable[tuple[Variable, Variable]]
) -> dict[Variable, Variable]:
    """:func:`walk`, where each pair of ``steps`` leads from its first variable to its second."""
    following: defaultdict[Variable, list[Variable]] = defaultdict(list)
    for origin, destination in steps:
        following[origin].append(destination)
    return walk(starts, following.__getitem__)
