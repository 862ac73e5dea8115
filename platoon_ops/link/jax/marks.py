"""Keeping in a compiled graph what JAX needs in order to differentiate or batch it.

PyTensor differentiates a graph before it is compiled, and the schedule then removes the marks that
only gradients need. JAX differentiates what is left.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.link.jax.dispatch import jax_funcify
from pytensor.scan.op import Scan
from pytensor.tensor.type import DenseTensorType

from platoon_ops.ops.consume import Consume
from platoon_ops.ops.markers import Replicate
from platoon_ops.schedule.graphs import inner_nodes, open_graph, rebuild, remake_scan
from platoon_ops.schedule.tokens import Begin


class KeptReplicate(Replicate):
    """A ``replicate`` whose users stay connected to its results, and not to its inputs."""

    passes_through = False


def _is_mark(node: Apply) -> bool:
    op = node.op
    return type(op) is Replicate or (isinstance(op, Consume) and op.exchanges_gradient)


def _with_marks_kept(outputs: list[Variable]) -> list[Variable]:
    def keep(node: Apply, inputs: list[Variable]) -> list[Variable] | None:
        op = node.op
        if type(op) is Replicate:
            kept = KeptReplicate.of(op.exchange).changed(**vars(op))
            return kept.make_node(*inputs).outputs
        if _is_mark(node):
            return [op.through_replicate(KeptReplicate, *inputs)]
        if not any(map(_is_mark, inner_nodes(op))):
            return None
        if isinstance(op, OpFromGraph):
            return _with_marks_kept(open_graph(op, inputs)[1])
        if isinstance(op, Scan):
            inner_inputs, inner_outputs = open_graph(op)
            loop = remake_scan(op, inner_inputs, _with_marks_kept(inner_outputs), op.info)
            return loop.make_node(*inputs).outputs
        return None  # Any other op with a graph of its own has that rewritten apart.

    return rebuild(outputs, visit=keep)


def keep_marks(fgraph: FunctionGraph) -> None:
    """Before the schedule, turn each mark whose gradient is an exchange into a node that stays."""
    for index, output in enumerate(_with_marks_kept(list(fgraph.outputs))):
        old = fgraph.outputs[index]
        if output is not old:
            client = fgraph.get_output_client(index)
            fgraph.change_node_input(*client, old.type.filter_variable(output), reason="keep_marks")


class _FromInputs(Consume):
    """Returns the first token, which JAX then takes to depend on all of the function's inputs."""


@jax_funcify.register(_FromInputs)
def _link_from_inputs(op: _FromInputs, **kwargs: Any) -> Callable[..., Any]:
    def from_inputs(token: Any, *inputs: Any) -> Any:
        # XLA removes a sum of no entries, but JAX's transformations follow it.
        return token + sum(jnp.ravel(x)[:0].real.astype(token.dtype).sum() for x in inputs)

    return from_inputs


def tie_token_to_inputs(fgraph: FunctionGraph) -> None:
    """Make JAX differentiate or batch all of a function's exchanges, if it does so for any input.

    A rank that only receives, or that brings a constant, would otherwise skip its part.
    """
    inputs = [x for x in fgraph.inputs if isinstance(x.type, DenseTensorType)]
    for node in [node for node in fgraph.apply_nodes if isinstance(node.op, Begin)]:
        (token,) = node.outputs
        clients = list(fgraph.clients[token])
        tied = _FromInputs()(token, *inputs)
        for client in clients:
            fgraph.change_node_input(*client, tied, reason="tie_token_to_inputs")
