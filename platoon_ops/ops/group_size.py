"""Local work whose graph depends on the number of ranks, such as a loop over a gather's rows.

A graph may be pickled and then run on any number of ranks. So it holds only a placeholder, and the
loop is written out when a function is compiled. See :mod:`platoon_ops.schedule.recompile`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import pytensor
import pytensor.tensor as pt
from pytensor.gradient import disconnected_type, pushforward
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.replace import vectorize_graph
from pytensor.tensor.exceptions import ShapeError
from pytensor.tensor.type import TensorType

from channel.extend import rank_and_size
from platoon_ops._compat.pytensor import register_vectorize
from platoon_ops.ops.consume import connected
from platoon_ops.ops.perform_op import PerformOp, is_float

#: Called as ``build(count, *inputs)``, it returns the result for ``count`` ranks. It gets pickled.
Builder = Callable[..., Variable]


class ForWorldSize(PerformOp):
    """Stands for ``build(count, *inputs)``, where ``count`` is the size of the world that runs it.

    Its derivatives and batched forms are placeholders too.
    """

    def __init__(self, build: Builder, output_type: TensorType) -> None:
        self.build = build
        self.output_type = output_type

    def __str__(self) -> str:
        return "ForWorldSize"

    def make_node(self, *inputs: Variable) -> Apply:
        return Apply(self, list(inputs), [self.output_type()])

    def written_out(self, like: Sequence[Variable]) -> tuple[list[Variable], Variable]:
        """Return the inputs and the output of its graph for this world, typed as ``like``."""
        inputs = [x.type() for x in like]
        return inputs, self.output_type.filter_variable(self.build(rank_and_size()[1], *inputs))

    def perform(self, node: Apply, inputs: Sequence[Any], storage: list[list[Any]]) -> None:
        # Only a mode that has no schedule gets here.
        function = pytensor.function(
            *self.written_out(node.inputs), mode="FAST_COMPILE", on_unused_input="ignore"
        )
        storage[0][0] = function(*inputs)

    def output_shapes(self, node: Apply, shapes: Sequence[Any]) -> list[Any]:
        raise ShapeError("Only its graph tells.")

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[is_float(x)] for x in node.inputs]

    def pullback(
        self, inputs: Sequence[Variable], outputs: Any, cotangents: Sequence[Variable]
    ) -> list[Variable]:
        gradients = [disconnected_type() for _ in inputs]
        for index, x in enumerate(inputs):
            if is_float(x):
                op = ForWorldSize(functools.partial(_pullback, self.build, index), x.type)
                gradients[index] = op(*cotangents, *inputs)
        return gradients

    def pushforward(
        self, inputs: Sequence[Variable], outputs: Sequence[Variable], tangents: Sequence[Variable]
    ) -> list[Variable]:
        total = pt.zeros_like(outputs[0])
        for index, (x, tangent) in enumerate(zip(inputs, tangents, strict=True)):
            if is_float(x) and connected(tangent):
                build = functools.partial(_pushforward, self.build, index)
                total += ForWorldSize(build, self.output_type)(tangent, *inputs)
        return [total]


def _pullback(
    build: Builder, index: int, count: int, cotangent: Variable, *inputs: Variable
) -> Variable:
    known = {build(count, *inputs): cotangent}
    gradient = pytensor.grad(None, inputs[index], known_grads=known, disconnected_inputs="ignore")
    return gradient.astype(inputs[index].dtype)


def _pushforward(
    build: Builder, index: int, count: int, tangent: Variable, *inputs: Variable
) -> Variable:
    output = build(count, *inputs)
    result = pushforward(output, inputs[index], tangent, disconnected_outputs="ignore")
    return result.astype(output.dtype)


def _batched(build: Builder, types: Sequence[Any], count: int, *inputs: Variable) -> Variable:
    cores = [kind() for kind in types]
    return vectorize_graph(build(count, *cores), dict(zip(cores, inputs, strict=True)))


@register_vectorize(ForWorldSize)
def _vectorize_for_world_size(op: ForWorldSize, node: Apply, *inputs: Variable) -> Apply:
    build = functools.partial(_batched, op.build, [x.type for x in node.inputs])
    shape = build(rank_and_size()[1], *inputs).type.shape
    batch = shape[: len(shape) - op.output_type.ndim]
    output_type = op.output_type.clone(shape=(*batch, *op.output_type.shape))
    return ForWorldSize(build, output_type).make_node(*inputs)


def for_group_size(
    build: Builder, ranks: tuple[int, ...] | None, output_type: TensorType, *inputs: Variable
) -> Variable:
    """Return ``build(count, *inputs)`` for the size of a group. None is the whole world."""
    if ranks is not None:
        return build(len(ranks), *inputs)
    return ForWorldSize(build, output_type)(*inputs)
