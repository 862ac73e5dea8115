"""The JAX form of a redistribution within one rank, which crops, pads or wraps its block."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from pytensor.graph.basic import Apply
from pytensor.link.jax.dispatch import jax_funcify

from channel import PlatoonError
from channel.extend import PERIODS, Span, box_word, meeting_shifts, members, rank_and_size, read_box
from platoon_ops.link.jax.tracing import concrete_integers, typed_arrays
from platoon_ops.ops.base import ExchangeOp
from platoon_ops.ops.redistribute import Redistribute


def _copy_box(
    x: jax.Array, source: Sequence[Span], target: Sequence[Span], periods: Sequence[int]
) -> jax.Array:
    """Return the box ``target`` of a tensor that is ``x`` in the box ``source``, and else zero."""
    for axis, ((low, high), (start, stop)) in enumerate(zip(source, target, strict=True)):
        pieces = []
        for shift in meeting_shifts((low, high), (start, stop), periods[axis]):
            widths = [(0, 0, 0)] * x.ndim
            widths[axis] = (low + shift - start, stop - high - shift, 0)  # Negative ones crop.
            pieces.append(lax.pad(x, np.zeros((), x.dtype), widths))
        if pieces:
            x = functools.reduce(jnp.add, pieces)
        else:
            x = jnp.zeros_like(x, shape=(*x.shape[:axis], stop - start, *x.shape[axis + 1 :]))
    return x


@jax_funcify.register(Redistribute)
def _link_redistribute(op: Redistribute, node: Apply, **kwargs: Any) -> Callable[..., Any]:
    if len(members(op.exchange)) > 1:
        return jax_funcify.dispatch(ExchangeOp)(op, node=node, **kwargs)

    def copy_block(block: Any, table: Any, token: Any, position: Any) -> tuple[jax.Array, Any]:
        (x,) = typed_arrays([block], node.inputs[:1])
        table = concrete_integers(getattr(node.inputs[1], "data", table), op.exchange).tolist()
        side = op.exchange.side
        source, target = (read_box(table, op.ndim, 1, each, 0) for each in (side, 1 - side))
        expected = tuple(stop - start for start, stop in source)
        if x.shape[: op.ndim] != expected:
            raise PlatoonError(
                f"{op.exchange}: rank {rank_and_size()[0]} has a block of shape {x.shape}, "
                f"where its place in the tensor has {expected}."
            )
        y = _copy_box(x, source, target, table[PERIODS : PERIODS + op.ndim])
        groups = [table[box_word(op.ndim, 1, each, 0)] for each in (0, 1)]
        return (y if groups[0] == groups[1] else jnp.zeros_like(y)), token

    return copy_block
