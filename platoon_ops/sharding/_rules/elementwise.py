"""Rules for ops whose result has the axes of their operands."""

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.ops import DeepCopyOp, ViewOp
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.op import Op
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import special
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.extra_ops import SearchsortedOp
from pytensor.tensor.shape import Shape, Shape_i, SpecifyShape
from pytensor.tensor.type_other import NoneTypeT

from platoon_ops._compat.pytensor import if_else_class
from platoon_ops.sharding._analysis import Analysis
from platoon_ops.sharding._lowering import Lowering
from platoon_ops.sharding._prepare import Constrain, is_dense
from platoon_ops.sharding._signature import (
    Signature,
    broadcast_labels,
    ndim_of,
    no_split,
    rule,
    unlabelled,
)


def _is_finite_number(x: Variable) -> bool:
    while x.owner and isinstance(x.owner.op, DimShuffle):
        x = x.owner.inputs[0]
    return isinstance(x, Constant) and bool(np.isfinite(x.data).all() and np.all(x.data))


@rule.register
def _elemwise(op: Elemwise, node: Apply, graph: Analysis) -> Signature:
    labels = broadcast_labels(node.outputs[0], range(node.outputs[0].ndim))
    inputs = [broadcast_labels(x, labels) for x in node.inputs]
    signature = Signature(inputs, [labels] * len(node.outputs))
    everything = tuple(range(len(inputs)))
    if isinstance(op.scalar_op, ps.Second):
        return _fill(node, graph, signature)
    if isinstance(op.scalar_op, ps.Add | ps.Sub | ps.Neg | ps.Identity):
        signature.summands = everything
    elif isinstance(op.scalar_op, ps.Mul | ps.TrueDiv):
        # An infinite factor would turn a term of zero into NaN. Only where that spares an exchange
        # in each step of a scan is a factor that may be infinite applied to the terms.
        signature.factors = tuple(
            index
            for index in (everything if isinstance(op.scalar_op, ps.Mul) else (0,))
            if graph.in_loop
            or all(_is_finite_number(node.inputs[k]) for k in everything if k != index)
        )
    return signature


def _entrywise(op: Op, node: Apply, graph: Analysis) -> Signature:
    """These have inner graphs, which must stay hidden from rewrites that mishandle infinities."""
    labels = broadcast_labels(node.outputs[0], range(node.outputs[0].ndim))
    inputs = [broadcast_labels(x, labels) for x in node.inputs]
    return Signature(inputs, [labels], lower=lambda here: [op(*here.inputs())])


for _name in ("LogAddExp", "XLogY", "XLog1PY"):
    if hasattr(special, _name):  # An early PyTensor has no ops for them.
        rule.register(getattr(special, _name), _entrywise)


def _fill(node: Apply, graph: Analysis, signature: Signature) -> Signature:
    """``zeros_like(x)`` and its kind need the shape of ``x``, but none of its entries."""
    model, value = signature.inputs
    assert model is not None
    lengths = {
        label: n
        for label, n in zip(model, graph.shape(node.inputs[0]), strict=True)
        if label is not None
    }

    def lower(here: Lowering) -> list[Variable]:
        x = here.input(1)
        return [pt.alloc(x, *here.result_shape()) if x.ndim else x]

    return Signature(
        [None, value], signature.outputs, lengths=lengths, like=(0, model), lower=lower
    )


@rule.register
def _dimshuffle(op: DimShuffle, node: Apply, graph: Analysis) -> Signature:
    inputs = [axis if axis in op.new_order else None for axis in range(node.inputs[0].ndim)]
    outputs = [None if axis == "x" else axis for axis in op.new_order]
    return Signature([inputs], [outputs], summands=(0,))


@rule.register
def _search_sorted(op: SearchsortedOp, node: Apply, graph: Analysis) -> Signature:
    """Each rank looks up its own values in the whole table."""
    table, values, *sorter = map(unlabelled, node.inputs)
    labels = range(len(values))
    return Signature([table, labels, *sorter], [labels])


@rule.register(ViewOp)
@rule.register(DeepCopyOp)
@rule.register(CheckAndRaise)
def _passing_through(op: Op, node: Apply, graph: Analysis) -> Signature:
    if not is_dense(node.inputs[0]):
        return no_split(node, "it is not on a dense tensor")
    labels = range(node.inputs[0].ndim)
    return Signature([labels, *map(unlabelled, node.inputs[1:])], [labels])


@rule.register
def _constrain(op: Constrain, node: Apply, graph: Analysis) -> Signature:
    labels = range(ndim_of(node.inputs[0]))
    return Signature([labels], [labels], is_built_once=True, lower=lambda here: here.inputs())


@rule.register
def _specify_shape(op: SpecifyShape, node: Apply, graph: Analysis) -> Signature:
    """The lengths are checked with all others that the graph demands."""
    labels = range(node.inputs[0].ndim)
    given = enumerate(node.inputs[1:])
    lengths = {axis: graph.scalar(n) for axis, n in given if not isinstance(n.type, NoneTypeT)}
    inputs = [labels, *[None] * len(labels)]
    # An axis that begins to broadcast here must be whole.
    whole = {axis for axis in labels if node.outputs[0].type.shape[axis] == 1}
    return Signature(
        inputs,
        [labels],
        whole=set(whole),
        lengths=dict(lengths),
        summands=(0,),
        lower=lambda here: [here.input(0)],
    )


@rule.register(Shape)
@rule.register(Shape_i)
def _shape(op: Op, node: Apply, graph: Analysis) -> Signature:
    """A shape is always the whole tensor's."""

    def lower(here: Lowering) -> list[Variable]:
        lengths = [pt.as_tensor(here.length(n), dtype="int64") for n in graph.shape(node.inputs[0])]
        return [lengths[op.i] if isinstance(op, Shape_i) else pt.as_tensor(lengths, dtype="int64")]

    return Signature([None], [unlabelled(node.outputs[0])], lower=lower)


@rule.register(if_else_class())
def _if_else(op: Op, node: Apply, graph: Analysis) -> Signature:
    if not is_dense(node.outputs[0]):
        return no_split(node, "it is not on dense tensors")
    pairs = enumerate(zip(*map(graph.shape, node.inputs[1:]), strict=True))
    labels = [axis if graph.guess_equal(*pair) else None for axis, pair in pairs]

    def lower(here: Lowering) -> list[Variable]:
        return [op(*here.inputs())]

    return Signature(
        [[], labels, labels],
        [labels],
        summands=(1, 2),  # With the sum put off, a branch needs no exchange and can stay lazy.
        lower=lower,
        reason="its branches may differ in shape",
    )
