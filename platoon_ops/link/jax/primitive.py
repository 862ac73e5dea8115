"""An exchange as a primitive of JAX, with its lowering and its batching rule.

The primitive's operands are ``token, after, route, *arrays``, and its results are ``token, route,
*arrays``. A route is empty unless it is a message's. The tokens are floats whose values mean
nothing. As floats they have tangents, so JAX chains the exchanges of a derivative as it does the
original ones, and turns that chain round for a backward pass. ``after`` is a second token to wait
for, which is not turned round. :mod:`platoon_ops.link.jax.derivatives` has those rules.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from channel.extend import CallSite, Kind, Phase, Route, xla_entry_points

xla = xla_entry_points()

NO_TOKEN = np.zeros((), np.float32)
NO_ROUTE = np.zeros(0, np.int32)


@dataclass(frozen=True, eq=False)
class Call:
    """All that is known of an exchange while JAX traces, apart from its arrays' types."""

    site: CallSite
    phase: Phase = Phase.WHOLE
    sizes: Sequence[np.ndarray] | None = None
    replicated: bool = False
    reads: bool = True  #: False for a receive, whose inputs give only the shapes.
    returns: bool = True  #: False for a send, a barrier and a start.
    is_tangent: bool = False
    #: Whether it only hands the token on. That is the derivative of an exchange with no floats.
    is_silent: bool = False

    @property
    def kind(self) -> Kind:
        return self.site.exchange.kind

    def __repr__(self) -> str:
        return str(self.site.exchange)


class Outputs(NamedTuple):
    token: Any
    route: Any
    arrays: list[Any]


exchange_p = Primitive("platoon_exchange")
exchange_p.multiple_results = True


def exchange(
    call: Call, token: Any, arrays: Sequence[Any], route: Any = NO_ROUTE, after: Any = NO_TOKEN
) -> Outputs:
    """Run an exchange. ``route`` is for a message's derivative, and is the forward message's."""
    token, route, *results = exchange_p.bind(token, after, route, *arrays, call=call)
    return Outputs(token, route, results)


def _run(token: Any, after: Any, route: Any, *arrays: Any, call: Call) -> list[Any]:
    """Write the primitive out as a call of the runtime, whose tokens are integers."""
    token = token + after
    if call.is_silent:
        return [token, NO_ROUTE]
    if route.size and call.site.exchange.derivative_order % 2 == 1:
        route = route[np.array(Route(0, 1, 2, 3).reversed())]
    is_mark = call.kind == Kind.REPLICATE
    token, results, taken = xla.exchange(
        call.site,
        call.phase,
        lax.bitcast_convert_type(token, np.int32),
        arrays,
        returns=call.returns and not is_mark,
        sizes=call.sizes,
        route=route if route.size else None,
    )
    route = NO_ROUTE if taken is None else taken
    results = arrays if is_mark and call.returns else results
    return [lax.bitcast_convert_type(token, np.float32), route, *results]


@functools.cache
def _side_effects() -> Any:
    """The effects of a custom call, which keep JAX from dropping one whose results are unused."""
    return jax.make_jaxpr(jax.ffi.ffi_call("any", [], has_side_effect=True))().effects


@exchange_p.def_effectful_abstract_eval
def _result_types(token: Any, after: Any, route: Any, *arrays: Any, call: Call) -> tuple[Any, Any]:
    has_route = call.kind == Kind.MESSAGE and not call.is_silent
    types = [((), NO_TOKEN.dtype), ((len(Route._fields) * has_route,), NO_ROUTE.dtype)]
    if call.returns:
        for index, x in enumerate(arrays):
            sizes = call.sizes[index] if call.sizes else None
            types.append((call.site.result_shape(x.shape, sizes), x.dtype))
    return [jax.core.ShapedArray(shape, dtype) for shape, dtype in types], _side_effects()


@exchange_p.def_impl
def _run_at_once(*operands: Any, call: Call) -> list[Any]:
    """Outside ``jax.jit``, an exchange has finished when it returns, as an eager call has."""
    run = xla.raising_our_errors(functools.partial(_run, call=call))
    return [jnp.asarray(result) for result in run(*map(jnp.asarray, operands))]


def _lower(context: Any, *operands: Any, call: Call) -> Any:
    context.module_context.add_keepalive(call)  # The compiled code has its call site's address.
    return mlir.lower_fun(_run)(context, *operands, call=call)


def _batch(
    operands: Sequence[Any], axes: Sequence[int | None], *, call: Call
) -> tuple[list[Any], list[int | None]]:
    """Send the whole batch in one exchange, as a last axis, which no collective splits or joins.

    All arrays get that axis, since another rank may have a batch where this one has a constant.
    """
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    # The elements of a batch have one token and one route.
    token, after, route = (
        x if axis is None else lax.index_in_dim(x, 0, axis, keepdims=False)
        for x, axis in zip(operands[:3], axes[:3], strict=True)
    )
    arrays = [
        jnp.broadcast_to(jnp.expand_dims(x, -1), (*jnp.shape(x), size))
        if axis is None
        else jnp.moveaxis(x, axis, -1)
        for x, axis in zip(operands[3:], axes[3:], strict=True)
    ]
    token, route, results = exchange(call, token, arrays, route, after)
    # A batched token makes batches of all later exchanges too, on all ranks alike.
    outputs = [jnp.broadcast_to(token, size), route, *results]
    return outputs, [0, None, *(x.ndim - 1 for x in results)]


mlir.register_lowering(exchange_p, _lower)
batching.primitive_batchers[exchange_p] = _batch
