"""The JAX form of every exchange."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from pytensor.graph.basic import Apply
from pytensor.graph.fg import FunctionGraph
from pytensor.link.jax.dispatch import jax_funcify

from channel.extend import Kind, Phase, Purpose, run_collective
from platoon_ops._compat.jax import patch_jit
from platoon_ops.link.jax.primitive import NO_ROUTE, NO_TOKEN, Call, exchange, xla
from platoon_ops.link.jax.tracing import as_constant, concrete_integers, typed_arrays
from platoon_ops.ops.base import ExchangeOp
from platoon_ops.ops.messages import MessageOp, Recv
from platoon_ops.schedule.tokens import Begin


@jax_funcify.register(ExchangeOp)
def _link_exchange(op: ExchangeOp, node: Apply, **kwargs: Any) -> Callable[..., Any]:
    assert op.step is not None
    if op.exchange.purpose == Purpose.LENGTHS:
        return _link_lengths(op)
    call = Call(
        op.step.site,
        op.step.phase,
        replicated=op.replicated,
        reads=not isinstance(op, Recv),
        returns=op.result_count > 0,
    )
    variables, aux_variables = op.split_inputs(node.inputs)

    def run_exchange(*inputs: Any) -> Any:
        arrays, aux_inputs = op.split_inputs(inputs)
        arrays = [] if op.kind == Kind.BARRIER else typed_arrays(arrays, variables)
        route, sizes = NO_ROUTE, None
        if isinstance(op, MessageOp) and aux_inputs:
            route = aux_inputs[0].astype(NO_ROUTE.dtype)
        elif aux_inputs:
            sizes = [
                concrete_integers(getattr(variable, "data", value), op.exchange)
                for variable, value in zip(aux_variables, aux_inputs, strict=True)
            ]
        token, route, results = exchange(replace(call, sizes=sizes), inputs[-2], arrays, route)
        if isinstance(op, MessageOp):
            results.append(route.astype(int))
        return (*results, token) if results else token

    return run_exchange


def _link_lengths(op: ExchangeOp) -> Callable[..., Any]:
    """Exchange the lengths of blocks while JAX traces, because it must know the result's shape.

    The compiled function then has no such exchange. Its header still compares the ranks' sizes, so
    lengths that have gone out of date give an error.
    """
    assert op.step is not None
    label = f"{op.exchange.label} (a new shape, which under JAX all ranks must get together)"
    site = op.step.site.stand_in(replace(op.exchange, started=False, label=label))
    # One rank alone may trace again, for a new shape of some other input.
    known: dict[bytes, np.ndarray] = {}

    def exchange_lengths(lengths: Any, token: Any, position: Any) -> Any:
        if op.step and op.step.phase == Phase.START:
            return token
        own = concrete_integers(lengths, op.exchange)
        if own.tobytes() not in known:
            jax.effects_barrier()  # An earlier function's exchanges may still be running.
            (known[own.tobytes()],) = run_collective(site, [own])
        return as_constant(known[own.tobytes()]), token

    return exchange_lengths


@jax_funcify.register(Begin)
def _link_begin(op: Begin, **kwargs: Any) -> Callable[..., Any]:
    return lambda: jnp.asarray(NO_TOKEN)


def _raise_our_errors(fgraph: FunctionGraph, jitted: Callable[..., Any]) -> Callable[..., Any]:
    """XLA would report the failure of an exchange as an error of its own."""
    has_exchanges = any(isinstance(node.op, Begin) for node in fgraph.apply_nodes)
    return xla.raising_our_errors(jitted) if has_exchanges else jitted


patch_jit(_raise_our_errors)
