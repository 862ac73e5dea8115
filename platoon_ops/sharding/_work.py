"""Estimating the time that a graph takes, whole and under a plan.

The unit is one addition of two entries. The estimates are rough, and serve only to compare plans
and to tell the user where the work lies.
"""

import math
from collections.abc import Collection, Iterable, Iterator

import pytensor.scalar as ps
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.basic import AllocEmpty
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.linalg import SolveTriangular
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.subtensor import AdvancedSubtensor

from platoon_ops.sharding._analysis import Analysis
from platoon_ops.sharding._plan import ON_TERMS, Plan
from platoon_ops.sharding._prepare import Constrain, constant_data
from platoon_ops.sharding._signature import Label

_ARITHMETIC = (
    *(ps.Add, ps.Sub, ps.Mul, ps.TrueDiv, ps.Neg, ps.Abs, ps.Sqr, ps.Maximum, ps.Minimum),
    *(ps.LogicalComparison, ps.FixedLogicalComparison, ps.BinaryBitOp, ps.UnaryBitOp),
    *(ps.Switch, ps.Clip, ps.Cast, ps.Identity, ps.Second),
)
_FUNCTION = 10.0  #: An exponential, a logarithm or the like.
_MULTIPLY_ADD = 0.5  #: Within a matrix product or a factorisation.
_EXCHANGE = 3000.0  #: Starting an exchange, and waiting for the slowest rank.
_TRAVEL = 2.0  #: Each entry that is exchanged.


def work_by_node(graph: Analysis) -> dict[Apply, float]:
    """The serial work of each node. A scan has none, and its step's nodes count for all steps."""
    return {node: runs * _work(graph, node) for node, runs in runs_by_node(graph, graph.nodes)}


def runs_by_node(
    graph: Analysis, nodes: Iterable[Apply], runs: float = 1
) -> Iterator[tuple[Apply, float]]:
    """Each node, also within scans, and how often it runs."""
    for node in nodes:
        yield node, runs
        if node in graph.loops:
            steps = graph.equalities.estimate([graph.scalar(node.inputs[0])])
            yield from runs_by_node(graph, graph.loops[node].nodes, runs * steps)


def _work(graph: Analysis, node: Apply) -> float:
    op = node.op
    is_view = getattr(op, "view_map", None) or isinstance(op, Constrain)
    if node in graph.loops or is_view or isinstance(op, Shape | Shape_i | AllocEmpty):
        return 0
    core = op.core_op if isinstance(op, Blockwise) else op
    written = max(map(graph.size, node.outputs))
    for matrix in node.inputs:
        if hasattr(matrix.type, "format"):  # In a product, each entry meets one row of the other.
            others = graph.equalities.estimate(graph.label_lengths[node].values())
            return max(written, others * _stored_entries(graph, matrix) / graph.size(matrix))
    if isinstance(core, Dot):
        return _MULTIPLY_ADD * graph.equalities.estimate(graph.label_lengths[node].values())
    if isinstance(op, Blockwise) and len(op.inputs_sig[0]) == 2:  # Linear algebra.
        order = graph.equalities.estimate(graph.shape(node.inputs[0])[-1:])
        if isinstance(core, SolveTriangular):
            return _MULTIPLY_ADD * written * order
        return _MULTIPLY_ADD * max(written, graph.size(node.inputs[0])) * order
    if len(node.inputs) > 1 and not hasattr(op, "scalar_op") and not hasattr(op, "inner_outputs"):
        return written  # Indexing and the like read no more than they write.
    entries = max([written, *map(graph.size, node.inputs)])
    is_function = hasattr(op, "inner_outputs") or not isinstance(
        getattr(op, "scalar_op", ps.identity), _ARITHMETIC
    )
    return entries * (_FUNCTION if is_function else 1)


def _stored_entries(graph: Analysis, matrix: Variable) -> float:
    data = constant_data(matrix)
    return graph.size(matrix) if data is None else data.nnz


def split_label(plan: Plan, node: Apply) -> Label | None:
    """The label on which a node is split, on a mesh with one axis."""
    (choice,) = plan.choices.get(node, [None])
    return None if choice == ON_TERMS else choice


def split_length(plan: Plan, node: Apply) -> float | None:
    """The length of the axis on which a node is split, if it is."""
    graph, label = plan.graph, split_label(plan, node)
    if label is None:
        return None
    signature = graph.signatures[node]
    sides = zip((*node.outputs, *node.inputs), (*signature.outputs, *signature.inputs), strict=True)
    x, labels = next((x, labels) for x, labels in sides if labels and label in labels)
    return graph.equalities.estimate([graph.shape(x)[labels.index(label)]])


def largest_share(plan: Plan, node: Apply) -> float:
    """The part of a node's work that the rank with the longest block does."""
    length = split_length(plan, node)
    if not length:
        return 1
    signature, label = plan.graph.signatures[node], split_label(plan, node)
    if isinstance(node.op, AdvancedSubtensor) and signature.is_reduced(label):
        return 1  # With the table split, each rank still goes through all indices.
    return math.ceil(length / plan.grid.shape[0]) / length


def time_of_exchanges(plan: Plan, free: Collection[Variable]) -> float:
    """The time of a plan's exchanges. Every rank has the variables in ``free`` whole too."""
    graph = plan.graph
    runs = dict(runs_by_node(graph, graph.nodes))
    time = 0.0
    for x, readers in graph.readers.items():
        own = plan.sharding(x)
        if own.is_replicated or x in free or graph.is_zero(x):
            continue
        others = [node for node, index in readers if index < 0 or plan.needs[node][index] != own]
        if any(wanted != own for wanted in plan.wants(x)) and others:
            # A value of one step travels in each step, and any other value once.
            count = runs[x.owner] if x.owner else max(runs[node] for node in others)
            time += count * (_EXCHANGE + _TRAVEL * graph.size(x))
    return time
