"""Gradients that run the backward pass of every exchange, even where this rank needs none."""

from collections.abc import Sequence
from typing import Any

import pytensor
import pytensor.tensor as pt
from pytensor.gradient import NullType, NullTypeGradError
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import toposort

from platoon_ops._checks.gradients import note_gradients
from platoon_ops._compat.observers import GradCall, differentiated_nodes, unobserved
from platoon_ops.ops.consume import tie, tie_both_ways
from platoon_ops.ops.perform_op import is_float
from platoon_ops.schedule.graphs import communicates, handle_of


def value_and_grad(
    cost: Any, wrt: Variable | Sequence[Variable], **options: Any
) -> tuple[Variable, Any]:
    """Return the cost and its gradients, as :func:`grad` computes them.

    A function that computes either of them runs all backward exchanges. So a rank with nothing in
    ``wrt`` takes part in the backward pass by compiling the returned cost.

    Parameters
    ----------
    cost : scalar tensor or None
        This rank's share of the objective. It may be None if ``known_grads`` is given.
    wrt : tensor or list of tensors
        The variables to differentiate by. The list may be empty.
    **options
        As for ``pytensor.grad``.

    Returns
    -------
    cost : scalar tensor
    gradients : tensor or list of tensors
        They have the form of ``wrt``.

    Examples
    --------
    Rank 0 has no parameters, but sends a gradient back to rank 1:

    >>> from channel import Worker
    >>> from platoon_ops import consume, recv, send, value_and_grad
    >>> if Worker().global_rank == 0:
    ...     cost, gradients = value_and_grad(recv(pt.zeros(()), source=1) ** 2, [])
    ... else:
    ...     w = pytensor.shared(3.0)
    ...     cost, gradients = value_and_grad(consume(0.0, send(w, dest=0)), [w])
    >>> pytensor.function([], [cost, *gradients])()  # Rank 1 gets 0 and 6.
    [array(9.)]
    """
    known = dict(options.pop("known_grads", None) or {})
    if cost is None and not known:
        raise ValueError("cost and known_grads cannot both be None.")
    cost = pt.as_tensor_variable(0.0 if cost is None else cost)
    variables = list(wrt) if isinstance(wrt, list | tuple) else [wrt]
    constants = options.get("consider_constant") or ()
    # Tie every exchange to the objective, and differentiate by its float inputs too. Then each lies
    # on a path that ``pytensor.grad`` follows, so it builds all backward exchanges.
    nodes = [node for node in toposort([cost, *known], constants) if communicates(node.op)]
    exchange_inputs = list(
        dict.fromkeys(x for node in nodes for x in filter(is_float, node.inputs))
    )
    objective = tie_both_ways(
        cost if is_float(cost) else cost.astype("float64"), *map(handle_of, nodes)
    )
    strict = options.pop("null_gradients", "raise") == "raise"
    options = {"disconnected_inputs": "ignore", "known_grads": known, **options}
    with unobserved():  # The checks are told of the user's own cost and variables below.
        found = pytensor.grad(
            objective, variables + exchange_inputs, null_gradients="return", **options
        )
    gradients = found[: len(variables)]
    for gradient in gradients:
        if strict and gradient is not None and isinstance(gradient.type, NullType):
            raise NullTypeGradError(gradient.type.why_null)
    # Those extra gradients are tied to all results, which keeps their exchanges in the function.
    backward = [g for g in found[len(variables) :] if g is not None and is_float(g)]
    tied = [tie_both_ways(g, *backward) if g is not None and is_float(g) else g for g in gradients]
    roots = [cost, *known]
    note_gradients(
        GradCall(roots, variables, tied, differentiated_nodes(roots, variables, constants))
    )
    if not isinstance(wrt, list | tuple):
        return tie(cost, *backward), tied[0]
    return tie(cost, *backward), type(wrt)(tied)


def grad(cost: Any, wrt: Variable | Sequence[Variable], **options: Any) -> Any:
    """Like ``pytensor.grad``, for programs whose ranks build different graphs.

    ``pytensor.grad`` follows only the paths from ``wrt`` to the cost, so a rank that
    merely receives skips its half of the backward exchange. This function builds all backward
    exchanges, and a compiled function that computes any one of the gradients runs them all.

    Parameters
    ----------
    cost : scalar tensor
        This rank's share of the objective.
    wrt : tensor or list of tensors
        The variables to differentiate by. If there are none, use :func:`value_and_grad`.
    **options
        As for ``pytensor.grad``. A variable that the cost does not depend on gets zeros.

    Examples
    --------
    Rank 0 has the parameter, and rank 1 has the cost:

    >>> from channel import Worker
    >>> from platoon_ops import consume, grad, recv, send
    >>> w = pt.dscalar()
    >>> if Worker().global_rank == 0:
    ...     cost = consume(0.0, send(w, dest=1))
    ... else:
    ...     cost = recv(pt.zeros(()), source=0) ** 2 + w
    >>> grad(cost, w).eval({w: 3.0})
    array(6.)
    """
    return value_and_grad(cost, wrt, **options)[1]
