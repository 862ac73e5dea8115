"""Rules for reductions, and for the ops that are built around one."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import special
from pytensor.tensor.elemwise import CAReduce
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import All, Argmax
from pytensor.tensor.math import Any as AnyOp
from pytensor.tensor.sort import ArgSortOp, SortOp

from platoon_ops.sharding._analysis import Analysis
from platoon_ops.sharding._lengths import product
from platoon_ops.sharding._lowering import Lowering, padded
from platoon_ops.sharding._prepare import constant_axis
from platoon_ops.sharding._signature import Signature, no_split, rule, unlabelled

_REDUCTIONS = {ps.Add: "sum", ps.Mul: "prod", ps.Maximum: "max", ps.Minimum: "min"}
_HAS_ENTRIES = CheckAndRaise(ValueError, "An empty axis has no maximum and no minimum.")


def _axes(op: Any, node: Apply) -> tuple[int, ...]:
    ndim = node.inputs[0].ndim
    return (
        tuple(range(ndim))
        if op.axis is None
        else tuple(sorted(int(k) % ndim for k in np.ravel(op.axis)))
    )


def _kept(node: Apply, axes: Iterable[int]) -> list[int]:
    return [axis for axis in range(node.inputs[0].ndim) if axis not in axes]


def _extreme(dtype: str, reduction: str) -> Any:
    """The value that never wins."""
    if dtype == "bool":
        return reduction == "min"
    if "int" in dtype:
        return np.iinfo(dtype).max if reduction == "min" else np.iinfo(dtype).min
    return np.inf if reduction == "min" else -np.inf


def _own_extreme(here: Lowering, x: Variable, axes: tuple[int, ...], reduction: str) -> Variable:
    """The maximum or minimum of a block that may be empty, with the reduced axes kept."""
    risky = [axis for axis in axes if axis in here.split and here.split[axis].may_be_empty]
    if safe := tuple(axis for axis in axes if axis not in risky):
        x = getattr(x, reduction)(axis=safe, keepdims=True)
    for axis in risky:
        x = getattr(padded(x, axis, _extreme(x.dtype, reduction)), reduction)(axis, keepdims=True)
    return x


def _with_entries(here: Lowering, graph: Analysis, node: Apply, result: Variable) -> Variable:
    """Fail as the serial op does, if no rank has anything to reduce."""
    shape = graph.shape(node.inputs[0])
    count = here.length(product(shape[axis] for axis in _axes(node.op, node)))
    return result if isinstance(count, int) and count else _HAS_ENTRIES(result, pt.gt(count, 0))


@rule.register
def _reduce(op: CAReduce, node: Apply, graph: Analysis) -> Signature:
    axes, labels = _axes(op, node), range(node.inputs[0].ndim)
    signature = Signature([labels], [_kept(node, axes)])
    if isinstance(op, All | AnyOp):
        signature.reduction = "min" if isinstance(op, All) else "max"
        return signature
    signature.reduction = reduction = _REDUCTIONS.get(type(op.scalar_op))
    dtype = node.outputs[0].dtype
    rounds = dtype == "bool" or ("int" in dtype and node.inputs[0].dtype.startswith("float"))
    if reduction is None or (rounds and reduction in ("sum", "prod")):
        signature.whole = set(axes)
    elif reduction == "sum":
        signature.summands = (0,)
    elif reduction != "prod":

        def lower(here: Lowering) -> list[Variable]:
            result = _own_extreme(here, here.input(0), axes, reduction).squeeze(axes)
            return [_with_entries(here, graph, node, result)]

        signature.lower = lower
    return signature


@rule.register
def _argmax(op: Argmax, node: Apply, graph: Analysis) -> Signature:
    """Of the ranks that have the maximum, the one with the lowest index wins."""
    axes, shape = _axes(op, node), graph.shape(node.inputs[0])

    def lower(here: Lowering) -> list[Variable]:
        x = here.input(0)
        if not axes or axes[0] not in here.split:
            return [op(x)]
        cut, rest = here.split[axes[0]], here.length(product(shape[axis] for axis in axes[1:]))
        x = disconnected_grad(x)
        if cut.may_be_empty:
            x = padded(x, axes[0], _extreme(x.dtype, "max"))
        own, index = x.max(axes), op(x)
        best = here.resharder.all_reduce(own, cut.mesh_axes, "max", here.where)
        wins = (pt.eq(own, best) | pt.isnan(own)) & (index < cut.size * rest)
        result = pt.switch(wins, cut.start * rest + index, np.iinfo("int64").max)
        return [_with_entries(here, graph, node, result)]

    return Signature(
        [range(len(shape))], [_kept(node, axes)], whole=set(axes[1:]), reduction="min", lower=lower
    )


def _shifted(here: Lowering, x: Variable, axes: tuple[int, ...]) -> tuple[Variable, Variable]:
    """``x`` less its maximum over all ranks, against overflow, and that maximum."""
    own = _own_extreme(here, disconnected_grad(x), axes, "max")
    largest = disconnected_grad(
        here.resharder.all_reduce(own, here.mesh_axes(axes), "max", here.where)
    )
    largest = pt.switch(pt.isinf(largest), np.zeros((), x.dtype), largest)
    return x - largest, largest


def _normalising(
    plain: Callable[..., Variable], finish: Callable[[Variable, Variable], Variable]
) -> Any:
    """The rule of a softmax. ``finish`` makes it of the shifted input and its exponentials' sum."""

    def normalising_rule(op: Op, node: Apply, graph: Analysis) -> Signature:
        axes, labels = _axes(op, node), range(node.inputs[0].ndim)

        def lower(here: Lowering) -> list[Variable]:
            x = here.input(0)
            if not here.mesh_axes(axes):
                return [plain(x, axis=op.axis)]
            z, _ = _shifted(here, x, axes)
            own = pt.exp(z).sum(axes, keepdims=True)
            return [
                finish(
                    z,
                    here.resharder.all_reduce(
                        own, here.mesh_axes(axes), "sum", here.where, replicated=False
                    ),
                )
            ]

        return Signature([labels], [labels], lower=lower, is_built_once=True)

    return normalising_rule


rule.register(special.Softmax, _normalising(special.softmax, lambda z, total: pt.exp(z) / total))
rule.register(
    special.LogSoftmax, _normalising(special.log_softmax, lambda z, total: z - pt.log(total))
)


def _log_sum_exp(op: Op, node: Apply, graph: Analysis) -> Signature:
    axes = _axes(op, node)

    def lower(here: Lowering) -> list[Variable]:
        x = here.input(0)
        if not here.mesh_axes(axes):
            return [pt.logsumexp(x, axis=axes)]
        z, largest = _shifted(here, x, axes)
        total = here.resharder.all_reduce(
            pt.exp(z).sum(axes), here.mesh_axes(axes), "sum", here.where
        )
        return [pt.log(total) + largest.squeeze(axes)]

    return Signature([range(node.inputs[0].ndim)], [_kept(node, axes)], reduction=None, lower=lower)


if hasattr(special, "LogSumExp"):  # An early PyTensor has no op for it.
    rule.register(special.LogSumExp, _log_sum_exp)


def _product_of_first(rows: Variable, count: int) -> Variable:
    """``rows[:count].prod(0)`` by multiplying pairs, since ``prod`` has one derivative only."""
    length = 1 << (rows.type.shape[0] - 1).bit_length()  # The next power of two.
    rows = padded(rows, 0, 1, length - rows.type.shape[0])
    # A rank that needs none of the rows must still take part in their gradient's exchange.
    counts = pt.shape_padright(np.arange(length) < count, rows.ndim - 1)
    rows = pt.switch(counts, rows, np.ones((), rows.dtype))
    while length > 1:
        length //= 2
        rows = rows[:length] * rows[length:]
    return rows[0]


@rule.register
def _cumulative(op: CumOp, node: Apply, graph: Analysis) -> Signature:
    """Each rank goes on from the total of the blocks before its own."""
    labels, axis = range(node.inputs[0].ndim), op.axis

    def lower(here: Lowering) -> list[Variable]:
        x = here.input(0)
        if axis not in here.split:
            return [op(x)]
        cut, running = here.split[axis], op(x)
        if op.mode == "add":
            own = x.sum(axis)
        else:  # The last running product, or 1 if the block is empty.
            leading = [slice(None)] * axis
            own = padded(running[(*leading, slice(-1, None))], axis, 1)[(*leading, 0)]
        totals = here.resharder.stacked(own, cut.mesh_axes, here.where, replicated=False)
        if op.mode == "add":
            return [running + pt.expand_dims(totals[: cut.position].sum(0), axis)]
        return [running * pt.expand_dims(_product_of_first(totals, cut.position), axis)]

    whole = {axis} if node.outputs[0].dtype == "bool" else set()
    return Signature([labels], [labels], whole=whole, lower=lower, is_built_once=True)


@rule.register(SortOp)
@rule.register(ArgSortOp)
def _sort(op: Op, node: Apply, graph: Analysis) -> Signature:
    if (axis := constant_axis(node, 1)) is None:
        return no_split(node, "its axis is not constant")
    labels = range(node.inputs[0].ndim)
    return Signature([labels, *map(unlabelled, node.inputs[1:])], [labels], whole={axis})
