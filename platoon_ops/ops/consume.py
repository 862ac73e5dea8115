"""Adding dependencies to a graph, so that exchanges with unused results stay in it."""

from collections.abc import Sequence
from typing import Any

import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType, disconnected_type
from pytensor.graph.basic import Apply, Variable

from platoon_ops._compat.pytensor import register_vectorize
from platoon_ops.ops.perform_op import PerformOp, is_float


def connected(derivative: Variable) -> bool:
    """Whether a cotangent or a tangent is a real value, and not PyTensor's disconnected marker."""
    return not isinstance(derivative.type, DisconnectedType)


class Consume(PerformOp):
    """The Op behind :func:`consume`. It returns its first input, and depends on the others.

    Parameters
    ----------
    seed : bool
        Whether the gradient of the other inputs is ones instead of zeros.
    scaffold : bool
        Whether the node only tells the schedule which exchanges belong to the graph. It is then
        removed as soon as they are in order, and delays no computation.
    silent : bool
        Whether the other inputs are disconnected, so that they get no gradient at all.

    Examples
    --------
    >>> from platoon_ops import Consume, all_reduce
    >>> Consume()(pt.constant([1.0]), all_reduce(pt.ones(3))).eval()
    array([1.])
    """

    __props__ = ("seed", "scaffold", "silent")
    view_map = {0: [0]}
    #: Whether a subclass's gradient is an exchange, so that the node is more than local work.
    #: Such a class has a method ``through_replicate``, which gives a form that JAX differentiates.
    exchanges_gradient = False

    def __init__(self, seed: bool = False, *, scaffold: bool = False, silent: bool = False) -> None:
        self.seed = bool(seed)
        self.scaffold = scaffold
        self.silent = silent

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
        (cotangent,) = cotangents
        others = inputs[1:]
        fill = pt.ones_like if self.seed else pt.zeros_like
        gradients = [tie(cotangent, *others)]
        for other in others:
            if is_float(other) and not self.silent:
                gradients.append(tie_both_ways(fill(other), cotangent))
            else:
                gradients.append(disconnected_type())
        return gradients

    def grad(self, inputs: Sequence[Variable], output_grads: Sequence[Variable]) -> list[Variable]:
        return self.pullback(inputs, None, output_grads)

    def pushforward(
        self, inputs: Sequence[Variable], outputs: Any, tangents: Sequence[Variable]
    ) -> list[Variable]:
        own = tangents[0] if connected(tangents[0]) else pt.zeros_like(inputs[0])
        return [tie(own, *filter(connected, tangents[1:]), *inputs[1:])]


def tie(x: Variable, *others: Variable) -> Variable:
    """Return ``x``, and keep the exchanges that compute ``others`` in any function that uses it."""
    return Consume(scaffold=True, silent=True)(x, *others) if others else x


def tie_both_ways(x: Variable, *others: Variable) -> Variable:
    """Like :func:`tie`, but a gradient of the result also runs their backward exchanges."""
    return Consume(scaffold=True)(x, *others)


def after(x: Variable, *others: Variable) -> Variable:
    """Return ``x``, but only once ``others`` are computed. This holds in compiled code too."""
    return Consume(silent=True)(x, *others)


def consume(x: Any, *others: Any, seed: bool = False) -> Any:
    """Return ``x``, and make it depend on ``others``, in the forward and the backward pass.

    PyTensor compiles only what the outputs depend on. An exchange whose result one rank does not
    use would drop out of that rank's function, while the other ranks still expect it.

    Parameters
    ----------
    x : tensor or list of tensors
        The value to return.
    *others : tensors or lists of tensors
        Results of exchanges that must run.
    seed : bool
        The gradient of ``others`` is zeros, or with ``seed`` ones. Their sum then counts towards
        the objective, though not towards the value of ``x``.

    Examples
    --------
    Rank 0 has no use for the result of its ``send``:

    >>> from channel import Worker
    >>> from platoon_ops import consume, recv, send
    >>> if Worker().global_rank == 0:
    ...     y = consume(pt.zeros(2), send(pt.ones(2), dest=1))
    ... else:
    ...     y = recv(pt.zeros(2), source=0)
    >>> Worker().all_gather(y.eval())
    array([[0., 0.],
           [1., 1.]])
    """
    flat: list[Any] = []
    for other in others:
        if isinstance(other, list | tuple):
            flat.extend(other)
        else:
            flat.append(other)
    if isinstance(x, list | tuple):
        # Only the first item seeds, or ``others`` would count once for each item.
        return [Consume(seed and index == 0)(item, *flat) for index, item in enumerate(x)]
    return Consume(seed)(x, *flat)


@register_vectorize(Consume)
def _vectorize_consume(op: Consume, node: Apply, *inputs: Variable) -> Apply:
    return op.make_node(*inputs)
