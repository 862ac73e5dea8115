"""JAX's derivatives of an exchange, by the conventions of the Ops' own.

JAX needs two rules. The first gives the tangents, as local work and one linear exchange. The second
transposes a linear exchange, from which JAX makes the backward pass. Tokens keep both in order::

    original         a -> b              forward mode     a -> a' -> b -> b'
                                         reverse mode     a -> b -> transposed b' -> transposed a'
"""

import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from channel import PlatoonError
from channel.extend import CallSite, Exchange, Kind, Phase, ReduceOp, rank_and_size
from platoon_ops.link.jax.primitive import NO_TOKEN, Call, exchange, exchange_p
from platoon_ops.ops.redistribute import own_table
from platoon_ops.ops.shape_kernels import eval_or_apply

_PREFIXES = (Kind.PREFIX, Kind.EXCLUSIVE_PREFIX)

#: The call sites of each site's derivatives. One rank may trace a function more often than another,
#: and a new site of ``replicate`` would then repeat its first call's check alone.
_DERIVED: "weakref.WeakKeyDictionary[CallSite, dict[Exchange, CallSite]]" = (
    weakref.WeakKeyDictionary()
)


def _related(call: Call, order: int, **fields: Any) -> Call:
    """A blocking exchange for a derivative of ``call``, which sums if it reduces.

    ``order`` is added to its ``derivative_order``, and ``fields`` replace other fields.
    """
    old = call.site.exchange
    fields = {"reduce_op": ReduceOp.SUM, "started": False} | fields
    new = replace(old, derivative_order=old.derivative_order + order, **fields)
    sites = _DERIVED.setdefault(call.site, {})
    if new not in sites:
        sites[new] = call.site.stand_in(new)
    return Call(sites[new])


# Tangents


def _holds(x: Any, extreme: Any) -> Any:
    """Whether ``x`` is the extreme. A NaN wins every comparison."""
    return (x == extreme) | jnp.isnan(x)


def _times_slope(call: Call, terms: Any, tangent: Any) -> Any:
    """Multiply by the derivative of a reduction of the ranks' ``terms`` by this rank's term."""
    reduce_op, rank = call.site.exchange.reduce_op, call.site.rank
    if rank >= len(terms):
        return jnp.zeros_like(tangent)
    if reduce_op == ReduceOp.PROD:
        return tangent * terms.at[rank].set(1).prod(axis=0)
    extreme = terms.max(axis=0) if reduce_op == ReduceOp.MAX else terms.min(axis=0)
    wins = _holds(terms, extreme)
    return jnp.where(wins[rank], tangent / wins.sum(axis=0).astype(tangent.dtype), 0)


def _shares(
    call: Call, token: Any, inputs: list[Any], outputs: list[Any], tangents: list[Any]
) -> tuple[Any, list[Any]]:
    """What this rank adds to the tangents of a product, a maximum or a minimum, and the token.

    For a prefix, the shares have a row for each rank's result.
    """
    if call.kind == Kind.ALL_REDUCE and call.site.exchange.reduce_op != ReduceOp.PROD:
        wins = list(map(_holds, inputs, outputs))
        token, _, ties = exchange(_related(call, 2), token, [x.astype(np.int32) for x in wins])
        return token, [
            jnp.where(won, tangent / count.astype(tangent.dtype), 0)
            for won, tangent, count in zip(wins, tangents, ties, strict=True)
        ]
    token, _, stacks = exchange(_related(call, 2, kind=Kind.ALL_GATHER), token, inputs)
    pairs = list(zip(stacks, tangents, strict=True))
    if call.kind not in _PREFIXES:
        return token, [_times_slope(call, terms, tangent) for terms, tangent in pairs]
    stops = np.arange(call.site.size) + (call.kind == Kind.PREFIX)
    return token, [
        jnp.stack([_times_slope(call, terms[:stop], tangent) for stop in stops])
        for terms, tangent in pairs
    ]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call: Call) -> tuple[Any, Any]:
    """Exchange the tangents of all float arrays, even zeros: another rank's may not be."""
    token, after, route, *inputs = primals
    token, route_taken, outputs = exchange(call, token, inputs, route, after)
    picked = [i for i, x in enumerate(inputs) if jnp.issubdtype(x.dtype, jnp.inexact)]
    if call.phase == Phase.START:
        picked = []  # The whole derivative runs at the wait.
    sizes = [call.sizes[i] for i in picked] if call.sizes else None
    moving = [ad.instantiate_zeros(tangents[3 + i]) for i in picked]

    reduce_op = call.site.exchange.reduce_op
    linear = replace(call, phase=Phase.WHOLE, sizes=sizes, is_tangent=True)
    if not picked:
        linear = replace(linear, returns=False, is_silent=True)
    elif reduce_op in (ReduceOp.SUM, ReduceOp.MEAN):
        linear = replace(linear, site=_related(call, 2, reduce_op=reduce_op).site)
    else:
        floats = [inputs[i] for i in picked], [outputs[i] for i in picked]
        token, moving = _shares(call, token, *floats, moving)
        kind = Kind.REDUCE_SCATTER if call.kind in _PREFIXES else call.kind
        linear = replace(linear, site=_related(call, 2, kind=kind).site)

    earlier = [t for t in tangents[:2] if not isinstance(t, ad.Zero)] or [NO_TOKEN]
    route = route if route.size else route_taken
    next_token, _, moved = exchange(linear, sum(earlier[1:], earlier[0]), moving, route, token)
    found = dict(zip(picked, moved, strict=False))  # A send has no results.
    results = [found[i] if i in found else _no_tangent(y) for i, y in enumerate(outputs)]
    token = _after_tangents_p.bind(token, next_token)
    return [token, route_taken, *outputs], [next_token, _no_tangent(route_taken), *results]


def _no_tangent(x: Any) -> ad.Zero:
    return ad.Zero(jax.typeof(x).to_tangent_aval())


# Transposes


def _own_part(call: Call, token: Any, whole: list[Any], order: int) -> tuple[Any, list[Any]]:
    """The cotangents of this rank's inputs, from those of a replicated result, which it has."""
    site = call.site
    if call.kind == Kind.BROADCAST and site.rank != site.exchange.root:
        return token, list(map(jnp.zeros_like, whole))
    if call.kind == Kind.ALL_GATHER and not call.sizes:
        return token, [g[site.rank] for g in whole]
    if call.kind == Kind.ALL_GATHER and call.sizes:
        return token, [
            g[sizes[: site.rank].sum() : sizes[: site.rank + 1].sum()]
            for g, sizes in zip(whole, call.sizes, strict=True)
        ]
    if call.kind == Kind.REDISTRIBUTE and call.sizes:
        alone = _related(call, order, side=1 - site.exchange.side, ranks=(rank_and_size()[0],))
        table = eval_or_apply(own_table, call.sizes[0], settings=(site.size, site.rank))
        token, _, whole = exchange(replace(alone, sizes=[table]), token, whole)
    return token, whole


def _adjoint(call: Call, order: int) -> Call:
    """The exchange that is the transpose of a sum, or of one that only moves its arrays."""
    old, size = call.site.exchange, call.site.size
    if call.kind == Kind.MESSAGE:
        back = _related(call, order, dest=old.source, source=old.dest)
        return replace(back, reads=call.returns, returns=call.reads)
    if call.kind == Kind.REDISTRIBUTE:
        return replace(_related(call, order, side=1 - old.side), sizes=call.sizes)
    sizes = call.sizes
    if call.kind == Kind.ALL_TO_ALL and sizes:
        sizes = [each.reshape(size, size).T.ravel() for each in sizes]
    adjoint = _related(call, order, kind=old.collective.adjoint)
    return replace(adjoint, sizes=sizes, replicated=call.kind == Kind.REPLICATE)


def _count_terms(call: Call) -> int:
    """The number of ranks that this rank's result of a mean is the mean of."""
    if call.kind in _PREFIXES:
        return max(1, call.site.rank + (call.kind == Kind.PREFIX))
    return call.site.size


def _transpose(
    cotangents: Sequence[Any], token: Any, after: Any, route: Any, *inputs: Any, call: Call
) -> list[Any]:
    old = call.site.exchange
    is_linear = old.reduce_op in (ReduceOp.SUM, ReduceOp.MEAN) and call.phase == Phase.WHOLE
    if not call.is_silent and not (is_linear and (call.kind != Kind.MESSAGE or route.size)):
        raise PlatoonError(f"{old} has no transpose of its own. Use jax.vjp.")
    order = -1 if call.is_tangent else 1  # So the transposed tangent is the first "backward".
    types = [x.aval if ad.is_undefined_primal(x) else jax.typeof(x) for x in inputs]
    if call.returns:
        arrays = [ad.instantiate_zeros(g) for g in cotangents[2:]]
    else:
        arrays = [jnp.zeros(x.shape, x.dtype) for x in types]
    if old.reduce_op == ReduceOp.MEAN:
        arrays = [g / _count_terms(call) for g in arrays]

    is_replicated = call.replicated and not call.is_silent
    if call.is_silent:
        back = call
    elif is_replicated:  # Every rank has the whole cotangent, so it only needs to be checked.
        back = _related(call, order, kind=Kind.REPLICATE, label="", side=0)
    else:
        back = _adjoint(call, order)
    waits_for = NO_TOKEN if ad.is_undefined_primal(after) else after
    next_token, _, arrays = exchange(
        back, ad.instantiate_zeros(cotangents[0]), arrays, route, waits_for
    )
    if is_replicated:
        next_token, arrays = _own_part(call, next_token, arrays, order)

    # What was not read has no gradient: a receive's inputs, and a scatter's off the root.
    is_read = call.reads and (call.kind != Kind.SCATTER or call.site.rank == old.root)
    found = [next_token, next_token, None, *(arrays if is_read else [None] * len(inputs))]
    operands = [token, after, route, *inputs]
    return [g if ad.is_undefined_primal(x) else None for x, g in zip(operands, found, strict=True)]


ad.primitive_jvps[exchange_p] = _jvp
ad.primitive_transposes[exchange_p] = _transpose


# The order in forward mode

#: Takes a token and its tangent, and returns the former once both are there. Without it, XLA might
#: run the next exchange at the same time as this one's tangent.
_after_tangents_p = Primitive("platoon_after_tangents")


def _split_from_tangents(trace: Any, token: Any, tangent: Any) -> Any:
    """In reverse mode JAX puts the tangents off until later, so the token cannot wait for them."""
    if token.is_known() and not tangent.is_known():
        return token
    return trace.default_process_primitive(_after_tangents_p, [token, tangent], {})


def _jvp_after_tangents(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    first, *second = (t for t in tangents if not isinstance(t, ad.Zero))
    tangent = _after_tangents_p.bind(first, *second) if second else first
    return _after_tangents_p.bind(*primals), tangent


def _transpose_after_tangents(cotangent: Any, *tokens: Any) -> list[Any]:
    return [cotangent if ad.is_undefined_primal(token) else None for token in tokens]


def _batch_after_tangents(tokens: Sequence[Any], axes: Sequence[int | None]) -> tuple[Any, Any]:
    """A batch of tangents, as in ``jax.jacfwd``, must not make a batch of the values."""
    token, tangent = (
        x if axis is None else x.sum(axis) for x, axis in zip(tokens, axes, strict=True)
    )
    joined = _after_tangents_p.bind(token, tangent)
    return jnp.broadcast_to(joined, jnp.shape(tokens[0])), axes[0]


_after_tangents_p.def_impl(lax.add)
_after_tangents_p.def_abstract_eval(lambda token, tangent: token)
mlir.register_lowering(_after_tangents_p, mlir.lower_fun(lax.add, multiple_results=False))
partial_eval.custom_partial_eval_rules[_after_tangents_p] = _split_from_tangents
ad.primitive_jvps[_after_tangents_p] = _jvp_after_tangents
ad.primitive_transposes[_after_tangents_p] = _transpose_after_tangents
batching.primitive_batchers[_after_tangents_p] = _batch_after_tangents
