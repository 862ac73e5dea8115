"""Ops that send nothing, but serve those that do."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType, disconnected_type
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.replace import _vectorize_node

from channel._calls import even_sizes
from channel._sites import place
from platoon_ops.ops.python_op import PythonOp, is_float


def connected(derivative: Variable) -> bool:
    return not isinstance(derivative.type, DisconnectedType)


class Consume(PythonOp):
    """The Op behind :func:`consume`.

    With ``scaffold`` it only shows the schedule which exchanges belong to the graph,
    and is dropped once they are ordered. With ``silent`` the others get no gradient.
    """

    __props__ = ("seed", "scaffold", "silent")
    view_map = {0: [0]}

    def __init__(self, seed: bool = False, *, scaffold: bool = False, silent: bool = False) -> None:
        self.seed, self.scaffold, self.silent = bool(seed), scaffold, silent

    def __str__(self) -> str:
        return "Consume{seed}" if self.seed else "Consume"

    def make_node(self, *inputs: Any) -> Apply:
        variables = [x if isinstance(x, Variable) else pt.as_tensor_variable(x) for x in inputs]
        return Apply(self, variables, [variables[0].type()])

    def perform(self, node: Apply, inputs: Sequence[Any], storage: list[list[Any]]) -> None:
        storage[0][0] = inputs[0]

    def output_shapes(self, node: Apply, shapes: Sequence[Any]) -> list[Any]:
        return [shapes[0]]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[True]] + [[is_float(other) and not self.silent] for other in node.inputs[1:]]

    def pullback(
        self, inputs: Sequence[Variable], outputs: Any, cotangents: Sequence[Variable]
    ) -> list[Variable]:
        (g,), others = cotangents, inputs[1:]
        fill = pt.ones_like if self.seed else pt.zeros_like
        return [tie(g, *others)] + [
            tie_both_ways(fill(other), g)
            if is_float(other) and not self.silent
            else disconnected_type()
            for other in others
        ]

    def grad(self, inputs: Sequence[Variable], output_grads: Sequence[Variable]) -> list[Variable]:
        return self.pullback(inputs, None, output_grads)

    def pushforward(
        self, inputs: Sequence[Variable], outputs: Any, tangents: Sequence[Variable]
    ) -> list[Variable]:
        own = tangents[0] if connected(tangents[0]) else pt.zeros_like(inputs[0])
        return [tie(own, *filter(connected, tangents[1:]), *inputs[1:])]


def tie(x: Variable, *others: Variable) -> Variable:
    """``x``, with the exchanges behind ``others`` kept in the graph."""
    return Consume(scaffold=True, silent=True)(x, *others) if others else x


def tie_both_ways(x: Variable, *others: Variable) -> Variable:
    """Like :func:`tie`, and their backward exchanges too."""
    return Consume(scaffold=True)(x, *others)


def after(x: Variable, *others: Variable) -> Variable:
    """``x``, computed only once ``others`` are."""
    return Consume(silent=True)(x, *others)


def consume(x: Any, *others: Any, seed: bool = False) -> Any:
    """Return ``x``, with ``others`` tied into its graph, forward and backward.

    An exchange whose result a rank does not use would drop out of that rank's function.

    Parameters
    ----------
    x : tensor or list of tensors
    *others : tensors or lists of tensors
    seed : bool
        The gradient of ``others`` is zeros, or with ``seed`` ones: their sum then counts
        towards the objective, though not towards the value of ``x``.
    """
    flat = [
        item for other in others for item in (other if isinstance(other, list | tuple) else [other])
    ]
    if isinstance(x, list | tuple):
        return [Consume(seed and not index)(item, *flat) for index, item in enumerate(x)]
    return Consume(seed)(x, *flat)


class Fit(PythonOp):
    """``x`` where it has the shape of ``like``, and otherwise zeros of that shape.

    It gives ranks off the root, whose arrays do not count, the shape that is needed.
    """

    __props__ = ()
    view_map = {0: [0]}

    def make_node(self, x: Variable, like: Variable) -> Apply:
        return Apply(self, [x, like], [like.type.clone(dtype=x.dtype)()])

    def perform(self, node: Apply, inputs: Sequence[Any], storage: list[list[Any]]) -> None:
        x, like = inputs
        storage[0][0] = x if x.shape == like.shape else np.zeros(like.shape, x.dtype)

    def output_shapes(self, node: Apply, shapes: Sequence[Any]) -> list[Any]:
        return [shapes[1]]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[True], [False]]

    def pullback(
        self, inputs: Sequence[Variable], outputs: Any, cotangents: Sequence[Variable]
    ) -> list[Variable]:
        return [self(cotangents[0], inputs[0]), disconnected_type()]

    def pushforward(
        self, inputs: Sequence[Variable], outputs: Any, tangents: Sequence[Variable]
    ) -> list[Variable]:
        return [self(tangents[0], inputs[1]) if connected(tangents[0]) else disconnected_type()]


fit = Fit()


class Place(PythonOp):
    """A group's size, or this rank's position in it, in whichever process runs the graph."""

    __props__ = ("ranks", "what")

    def __init__(self, ranks: tuple[int, ...] | None, what: str) -> None:
        self.ranks, self.what = ranks, what

    def __str__(self) -> str:
        return f"Group{self.what.title()}"

    def value(self) -> int:
        me, size = place()
        ranks = self.ranks or range(size)
        if self.what == "size":
            return len(ranks)
        return ranks.index(me) if me in ranks else -1

    def make_node(self) -> Apply:
        return Apply(self, [], [pt.lscalar()])

    def perform(self, node: Apply, inputs: Sequence[Any], storage: list[list[Any]]) -> None:
        storage[0][0] = np.array(self.value(), np.int64)

    def output_shapes(self, node: Apply, shapes: Sequence[Any]) -> list[Any]:
        return [()]

    def pushforward(
        self, inputs: Any, outputs: Sequence[Variable], tangents: Any
    ) -> list[Variable]:
        return [pt.zeros(())]


class EvenSizes(PythonOp):
    """The lengths that ``numpy.array_split`` gives the ranks of a group, or this rank's ``own``."""

    __props__ = ("ranks", "own")

    def __init__(self, ranks: tuple[int, ...] | None, *, own: bool = False) -> None:
        self.ranks, self.own = ranks, own

    def place(self) -> tuple[int, int]:
        return Place(self.ranks, "size").value(), Place(self.ranks, "rank").value()

    def make_node(self, length: Variable) -> Apply:
        return Apply(self, [pt.cast(length, "int64")], [pt.lscalar() if self.own else pt.lvector()])

    def perform(self, node: Apply, inputs: Sequence[Any], storage: list[list[Any]]) -> None:
        size, rank = self.place()
        sizes = even_sizes(int(inputs[0]), size)
        storage[0][0] = np.array(sizes[rank]) if self.own else sizes

    def output_shapes(self, node: Apply, shapes: Sequence[Any]) -> list[Any]:
        return [() if self.own else (Place(self.ranks, "size")(),)]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[False]]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
        return [disconnected_type()]

    def pushforward(
        self, inputs: Any, outputs: Sequence[Variable], tangents: Any
    ) -> list[Variable]:
        return [pt.zeros_like(outputs[0])]


def own_rows(sizes: Variable, ranks: tuple[int, ...] | None) -> Variable:
    """``sizes[rank]``, in a form that JAX can evaluate while it traces."""
    if sizes.owner is not None and isinstance(sizes.owner.op, EvenSizes):
        return EvenSizes(ranks, own=True)(*sizes.owner.inputs)
    return sizes[Place(ranks, "rank")()]


def all_rows(sizes: Variable) -> Variable:
    """``sizes.sum()``, likewise."""
    is_even = sizes.owner is not None and isinstance(sizes.owner.op, EvenSizes)
    return sizes.owner.inputs[0] if is_even else sizes.sum()


@_vectorize_node.register(Consume)
def _vectorize_consume(op: Consume, node: Apply, *inputs: Variable) -> Apply:
    return op.make_node(*inputs)


@_vectorize_node.register(Fit)
def _vectorize_fit(op: Fit, node: Apply, x: Variable, like: Variable) -> Apply:
    core = node.outputs[0].ndim
    batch = pt.broadcast_shape(
        *(tuple(v.shape)[: v.ndim - core] for v in (x, like)), arrays_are_shapes=True
    )
    return op.make_node(
        *(pt.broadcast_to(v, (*batch, *tuple(v.shape)[v.ndim - core :])) for v in (x, like))
    )
