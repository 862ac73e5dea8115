"""Estimating the time that a graph takes, whole and under a plan.

The unit is one addition of two entries. The estimates are rough, and serve only to compare plans
and to tell the user where the work lies.
"""

import math
from collections.abc import Collection, Iterable, Iterator

import numpy as np
import pytensor.scalar as ps
from pytensor.compile.ops import FromFunctionOp
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.graph.traversal import toposort
from pytensor.scan.op import Scan
from pytensor.tensor.basic import AllocEmpty
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.linalg import SolveTriangular
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.subtensor import AdvancedSubtensor

from platoon_ops.sharding._analysis import Analysis
from platoon_ops.sharding._emitter import Emitter
from platoon_ops.sharding._lengths import Length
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
_OPAQUE_CALL, _OPAQUE_ENTRY = 20_000.0, 100.0  #: A guess for code that cannot be looked into.
_STEP = 100.0  #: Going through one step of a scan.
_EXCHANGE = 3000.0  #: Starting an exchange, and waiting for the slowest rank.
_TRAVEL = 2.0  #: Each entry that is exchanged.


#: The modules whose ops do about what their sizes suggest, and the exceptions among them.
_TRANSPARENT = ("pytensor.", "pymc.", "platoon_ops.")
_SOLVERS = ("pytensor.tensor.optimize", "pytensor.link.jax", "pymc.ode")


def is_opaque(op: Op) -> bool:
    """Whether an op may take any time, as a solver or the user's own Python code does."""
    core = op.core_op if isinstance(op, Blockwise) else op
    module = type(core).perform.__module__
    if not module.startswith(_TRANSPARENT) or type(core).__module__.startswith(_SOLVERS):
        return True
    inner = toposort(getattr(core, "inner_outputs", []))
    return isinstance(core, FromFunctionOp | Scan) or any(is_opaque(node.op) for node in inner)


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
    if node in graph.steps:
        count = graph.equalities.estimate([graph.scalar(node.inputs[0])])
        return count * (_STEP + sum(work_by_node(graph.steps[node]).values()))
    if graph.is_zero(node.outputs[0]) or (isinstance(op, Sum) and graph.is_zero(node.inputs[0])):
        return 0  # Rewrites remove it, as they do a flat prior.
    core = op.core_op if isinstance(op, Blockwise) else op
    written = max(map(graph.size, node.outputs))
    if is_opaque(op):
        batch = graph.shape(node.outputs[0])[: op.batch_ndim(node)] if op is not core else ()
        return _OPAQUE_CALL * graph.equalities.estimate(batch) + _OPAQUE_ENTRY * written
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


def split_length(plan: Plan, node: Apply) -> Length | None:
    """The length of the axis on which a node is split, if it is."""
    graph, label = plan.graph, split_label(plan, node)
    if label is None:
        return None
    signature = graph.signatures[node]
    sides = zip((*node.outputs, *node.inputs), (*signature.outputs, *signature.inputs), strict=True)
    x, labels = next((x, labels) for x, labels in sides if labels and label in labels)
    return graph.equalities.key(graph.shape(x)[labels.index(label)])


def largest_share(plan: Plan, node: Apply) -> float:
    """The part of a node's work that the rank with the longest block does."""
    axis = split_length(plan, node)
    length = 0 if axis is None else plan.graph.equalities.estimate([axis])
    if not length:
        return 1
    signature, label = plan.graph.signatures[node], split_label(plan, node)
    if isinstance(node.op, AdvancedSubtensor) and signature.is_reduced(label):
        return 1  # With the table split, each rank still goes through all indices.
    return math.ceil(length / plan.grid.shape[0]) / length


def shares_by_rank(emitter: Emitter, node: Apply) -> np.ndarray:
    """Each rank's part of a node's work. A slice or a mask leaves the rows where they were."""
    (count,) = emitter.grid.shape
    if split_label(emitter.plan, node) is None:
        return np.ones(count)
    spreads = map(emitter.spread, (*node.outputs, *node.inputs))
    cut = next((cut for spread in spreads for cut in spread.cuts.values()), None)
    if cut is None or not cut.is_static:
        return np.full(count, 1 / count)
    sizes: np.ndarray = np.diff(cut.extents).ravel()
    return sizes / (sizes.sum() or 1)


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
