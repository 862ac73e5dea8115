"""Working out the sizes of blocks while JAX traces, so that the results have static shapes.

JAX knows all shapes by then, but it would trace any arithmetic on them, and a traced number cannot
be a length. So that arithmetic is taken out of its hands and done in NumPy.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.link.jax.dispatch import jax_funcify
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar import ScalarOp
from pytensor.tensor.basic import ARange, Join, MakeVector, ScalarFromTensor, TensorFromScalar
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
from pytensor.tensor.subtensor import Subtensor

from channel.extend import Kind, Purpose
from platoon_ops.link.jax.tracing import as_constant
from platoon_ops.ops.base import ExchangeOp
from platoon_ops.ops.gather_scatter import AllGather
from platoon_ops.ops.shape_kernels import ShapeKernel
from platoon_ops.ops.shapes import EvenSizes, GroupInfo
from platoon_ops.schedule.tokens import ScheduleError

_ARITHMETIC = (
    *(Elemwise, ScalarOp, CAReduce, CumOp, ARange, CheckAndRaise),
    *(Subtensor, DimShuffle, Reshape, SpecifyShape, MakeVector, Join),
    *(ScalarFromTensor, TensorFromScalar),
)


class WhileTracing(Op):
    """Applies another op, in NumPy, to inputs that are known while JAX traces."""

    __props__ = ("op", "output_type")

    def __init__(self, op: Op, output_type: Any) -> None:
        self.op = op
        self.output_type = output_type

    def make_node(self, *inputs: Variable) -> Apply:
        return Apply(self, inputs, [self.output_type()])

    def perform(self, node: Apply, inputs: Sequence[Any], storage: list[list[Any]]) -> None:
        inner = Apply(self.op, [x.type() for x in node.inputs], [self.output_type()])
        values = [
            x.type.filter(np.asarray(value, x.type.dtype)[()])
            for x, value in zip(node.inputs, inputs, strict=True)
        ]
        self.op.prepare_node(inner, None, None, "py")
        self.op.perform(inner, values, storage)


@jax_funcify.register(WhileTracing)
def _link_while_tracing(op: WhileTracing, node: Apply, **kwargs: Any) -> Callable[..., Any]:
    def evaluate(*inputs: Any) -> Any:
        storage: list[list[Any]] = [[None]]
        op.perform(node, inputs, storage)
        return as_constant(storage[0][0])

    return evaluate


def _sizes_of(node: Apply) -> list[Variable]:
    """The inputs of an exchange of blocks that JAX needs the values of while it traces."""
    op = node.op
    if not isinstance(op, ExchangeOp) or op.kind in (Kind.MESSAGE, Kind.REDISTRIBUTE):
        return []
    arrays, aux_inputs = op.split_inputs(node.inputs)
    needed = arrays if op.exchange.purpose == Purpose.LENGTHS else aux_inputs
    return [x for x in needed if not isinstance(x, Constant)]


def _static_variables(nodes: Sequence[Apply]) -> set[Variable]:
    """The results that follow from shapes and constants alone. ``nodes`` are in order."""
    static: set[Variable] = set()
    for node in nodes:
        op = node.op
        if isinstance(op, Shape | Shape_i | GroupInfo):
            static.update(node.outputs)
        elif _exchanges_lengths(node):
            static.update(node.outputs[:-1])
        elif isinstance(op, (*_ARITHMETIC, EvenSizes, ShapeKernel, WhileTracing)) and all(
            x in static or isinstance(x, Constant) for x in node.inputs
        ):
            static.update(node.outputs)
    return static


def _exchanges_lengths(node: Apply) -> bool:
    return isinstance(node.op, ExchangeOp) and node.op.exchange.purpose == Purpose.LENGTHS


def _mark_gathered_counts(fgraph: FunctionGraph) -> None:
    """Treat a gather of constants as an exchange of lengths, if a shape is computed from it.

    That is how ranks learn how many rows each other's blocks of a constant mask pick.
    """
    for_shapes: set[Variable] = set()
    for node in reversed(fgraph.toposort()):
        op = node.op
        is_needed = not for_shapes.isdisjoint(node.outputs)
        if isinstance(op, ShapeKernel) or (is_needed and isinstance(op, _ARITHMETIC)):
            for_shapes.update(node.inputs)
        elif is_needed and isinstance(op, AllGather) and op.exchange.purpose == Purpose.USER:
            counts, *others = node.inputs[:-2]
            if isinstance(counts, Constant) and counts.dtype == "int64" and not others:
                label = f"{op.exchange.title} [lengths]"
                marked = replace(op.exchange, purpose=Purpose.LENGTHS, label=label)
                new = op.changed(exchange=marked).make_node(*node.inputs)
                pairs = zip(node.outputs, new.outputs, strict=True)
                fgraph.replace_all(list(pairs), reason="platoon_static_sizes")


def make_sizes_static(fgraph: FunctionGraph) -> None:
    """If an exchange's sizes are computed, move all arithmetic on shapes to the time of tracing.

    Raises if a size depends on the values of an input.
    """
    _mark_gathered_counts(fgraph)
    nodes = fgraph.toposort()
    if not any(_sizes_of(node) or _exchanges_lengths(node) for node in nodes):
        return
    static = _static_variables(nodes)
    for node in nodes:
        if not static.issuperset(_sizes_of(node)):
            raise ScheduleError(
                f"{node.op.exchange} needs a dynamic shape, and JAX has none. Its sizes must "
                "follow from constants and shapes. A scan's non-sequences need static shapes for "
                "that, as from pt.specify_shape. Otherwise use the Numba linker."
            )
    for node in nodes:
        if isinstance(node.op, _ARITHMETIC) and node.outputs[0] in static:
            (old,) = node.outputs
            new = WhileTracing(node.op, old.type)(*node.inputs)
            fgraph.replace(old, new, reason="platoon_static_sizes")
