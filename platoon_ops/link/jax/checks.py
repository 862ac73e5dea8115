"""The JAX form of a check, which leaves the device only to raise its error."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from pytensor.graph.basic import Apply
from pytensor.link.jax.dispatch import jax_funcify

from platoon_ops.link.jax.tracing import typed_arrays
from platoon_ops.ops.check_op import CheckOp


@jax_funcify.register(CheckOp)
def _link_check(op: CheckOp, node: Apply, **kwargs: Any) -> Callable[..., Any]:
    fails = functools.partial(op.fails, jnp)

    @jax.custom_batching.custom_vmap
    def one_that_fails(*inputs: Any) -> Any:
        """A batched ``cond`` would run both branches, so one element stands for a whole batch."""
        return inputs

    @one_that_fails.def_vmap
    def pick(size: int, are_batched: Sequence[bool], *inputs: Any) -> Any:
        axes = tuple(0 if is_batched else None for is_batched in are_batched)
        index = jnp.argmax(jax.vmap(fails, axes)(*inputs))
        picked = [x if axis is None else x[index] for x, axis in zip(inputs, axes, strict=True)]
        return one_that_fails(*picked), (False,) * len(inputs)

    def report(*inputs: Any) -> None:
        jax.debug.callback(op.compute, *inputs)

    def check(*inputs: Any) -> bool:
        arrays = one_that_fails(*lax.stop_gradient(typed_arrays(inputs, node.inputs)))
        lax.cond(fails(*arrays), report, lambda *arrays: None, *arrays)
        return True

    return check
