"""Finding terms in which a rank's rows meet, so that its shards do not add up to the whole."""

from collections.abc import Iterator
from dataclasses import dataclass

import pytensor.scalar as ps
from pytensor.compile.ops import ViewOp
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import special
from pytensor.tensor.basic import MakeVector
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import All, Any, Sum
from pytensor.tensor.shape import Shape, Shape_i, SpecifyShape
from pytensor.tensor.sort import ArgSortOp, SortOp
from pytensor.tensor.subtensor import (
    AdvancedIncSubtensor,
    AdvancedSubtensor,
    IncSubtensor,
    Subtensor,
    indices_from_subtensor,
)

from platoon_ops.pymc._row_graph import RowGraph, is_product

_INDEXING = Subtensor | IncSubtensor | AdvancedSubtensor | AdvancedIncSubtensor
_PASSING = DimShuffle | Sum | ViewOp | SpecifyShape | CheckAndRaise | MakeVector


@dataclass(frozen=True)
class Mixing:
    """One place where rows meet."""

    how: str
    operand: Variable  #: What has the rows that meet.


def _is_shift(part: object) -> bool:
    """Whether an index is ``1:`` or ``:-1``, with which each row is paired with the next."""
    if not isinstance(part, slice):
        return False
    ends = [(part.start, 1), (part.stop, -1)]
    return any(isinstance(end, Constant) and end.data == value for end, value in ends)


def _along_rows(graph: RowGraph, node: Apply) -> Mixing | None:
    """Recognise a node that gives each row something of the other rows."""
    op = node.op
    if node in graph.analysis.loops:
        streams = [each for each in graph.analysis.loops[node].streams if each.is_stacked]
        for state in (each for each in streams if each.inputs and each.outputs):
            if 0 in graph.own_axes(result := node.outputs[state.outer_output]):
                return Mixing("a scan", result)
        return None
    if not node.inputs or not (own := graph.own_axes(x := node.inputs[0])):
        return None
    if isinstance(op, CumOp) and op.axis in (None, *own):
        return Mixing("a running sum or product", x)
    if isinstance(op, special.Softmax | special.LogSoftmax):
        axes = own if op.axis is None else [op.axis] if isinstance(op.axis, int) else op.axis
        if any(axis % x.ndim in own for axis in axes):
            return Mixing("a softmax", x)
    if isinstance(op, SortOp | ArgSortOp) and graph.analysis.signatures[node].whole & set(own):
        return Mixing("sorting", x)
    if isinstance(op, Subtensor):
        index = indices_from_subtensor(node.inputs[1:], op.idx_list)
        if any(_is_shift(part) for axis, part in enumerate(index) if axis in own):
            return Mixing("a lag", x)
    return None


def _as_matrix(graph: RowGraph, node: Apply) -> Mixing | None:
    """Recognise a factorisation, a solve or a product whose matrix has rows on both axes."""
    if is_product(node):
        for x, labels in zip(node.inputs, graph.analysis.signatures[node].inputs, strict=True):
            classes = [graph.class_of(x, axis) for axis in graph.own_axes(x) if labels]
            if len(set(classes)) < len(classes):
                return Mixing("a matrix product", node.outputs[0])
    elif isinstance(node.op, Blockwise) and not isinstance(node.op.core_op, _INDEXING):
        for x in node.inputs:
            if any(axis >= node.op.batch_ndim(node) for axis in graph.own_axes(x)):
                return Mixing(type(node.op.core_op).__name__, x)
    return None


def _reduction(graph: RowGraph, node: Apply) -> Mixing | None:
    """Recognise a node that reduces over the rows."""
    signature = graph.analysis.signatures.get(node)
    # Checks of parameters reduce booleans, and the ranks' checks together are the whole one.
    if signature is None or isinstance(node.op, _INDEXING | All | Any):
        return None
    if is_product(node) and any(
        graph.is_data(x) and len(graph.own_axes(x)) > 1 for x in node.inputs
    ):
        return None  # A design matrix takes a rank's people to its rows.
    for x, labels in zip(node.inputs, signature.inputs, strict=True):
        for axis in graph.own_axes(x) if labels else ():
            if labels and labels[axis] is not None and signature.is_reduced(labels[axis]):
                is_sum = isinstance(node.op, Sum) or is_product(node)
                return Mixing("a sum or mean" if is_sum else str(node.op).split("{")[0], x)
    return None


def _is_linear(node: Apply, sums: list[Variable]) -> bool:
    """Whether the node's results on all ranks add up to its result for the total of ``sums``."""
    scalar_op = getattr(node.op, "scalar_op", None)
    if isinstance(node.op, _PASSING) or isinstance(scalar_op, ps.Add | ps.Sub | ps.Neg | ps.Cast):
        return True
    if isinstance(scalar_op, ps.TrueDiv):
        divisor = node.inputs[1]
        ops = [x.owner.op for x in ancestors([divisor]) if x.owner]
        is_mean = any(isinstance(op, Shape | Shape_i) for op in ops)
        return divisor not in sums and not is_mean
    if isinstance(scalar_op, ps.Switch):
        return node.inputs[0] not in sums
    return len(sums) == 1 and (isinstance(scalar_op, ps.Mul) or is_product(node))


def mixings(graph: RowGraph, term: str) -> Iterator[Mixing]:
    """Yield the places in a term where a row's log-probability depends on the rank's other rows.

    A sum over the rows is harmless as long as it only goes into the term's total.
    """
    sums: dict[Variable, Mixing] = {}
    for node in toposort([graph.logps[term]]):
        if mixing := _along_rows(graph, node) or _as_matrix(graph, node):
            yield mixing
            continue
        signature = graph.analysis.signatures.get(node)
        read = [
            x for k, x in enumerate(node.inputs) if not signature or signature.inputs[k] is not None
        ]
        if isinstance(node.op, CheckAndRaise | All | Any):
            read = read[:1] if isinstance(node.op, CheckAndRaise) else []
        if summed := [x for x in read if x in sums]:
            if _is_linear(node, summed) and not any(map(graph.own_axes, node.outputs)):
                sums.update(dict.fromkeys(node.outputs, sums[summed[0]]))
            else:
                yield sums[summed[0]]
        elif reduction := _reduction(graph, node):
            if isinstance(node.op, Sum) or is_product(node):
                sums.update(dict.fromkeys(node.outputs, reduction))
            else:
                yield reduction


def mixed_rows(graph: RowGraph) -> list[str]:
    """Describe each term that mixes rows. All ranks call this together, and get the same answer."""
    own = {}
    for term in graph.logps:
        if mixing := next(mixings(graph, term), None):
            names = [x.name for x in ancestors([mixing.operand]) if x.name and x.owner is None]
            own[term] = mixing.how + (f" of {', '.join(dict.fromkeys(names))}" if names else "")
    first, *others = graph.from_ranks_with_rows(own) or [{}]
    return [
        f"{term} mixes a rank's rows, by {how}. That sees one shard only, so the posterior is not "
        "that of the model of all rows. Centre and scale data beforehand with platoon_ops.pymc's "
        "mean and std, or pass the model of all rows to sample."
        for term, how in first.items()
        if all(term in other for other in others)
    ]
