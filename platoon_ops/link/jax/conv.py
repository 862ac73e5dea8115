"""The JAX form of convolution, and of its gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.link.jax.dispatch import jax_funcify

from platoon_ops.link.jax.tracing import typed_arrays
from platoon_ops.nn.conv import Convolve
from platoon_ops.nn.windows import Ints, result_shape


def _precision() -> lax.Precision | None:
    """Full precision, unless the user has chosen one. A GPU's default keeps only three digits."""
    return None if jax.config.jax_default_matmul_precision else lax.Precision.HIGHEST


def _convolve(x: jax.Array, w: jax.Array, geometry: Sequence[Ints], groups: int) -> jax.Array:
    strides, paddings, dilations = geometry
    return lax.conv_general_dilated(
        x,
        w,
        strides,
        [(padding, padding) for padding in paddings],
        rhs_dilation=dilations,
        feature_group_count=groups,
        precision=_precision(),
    )


def _sum_windows(x: jax.Array, window: Ints, geometry: Sequence[Ints]) -> jax.Array:
    strides, paddings, dilations = geometry
    return lax.reduce_window(
        x,
        0.0,
        lax.add,
        (1, 1, *window),
        (1, 1, *strides),
        [(padding, padding) for padding in (0, 0, *paddings)],
        window_dilation=(1, 1, *dilations),
    )


def _uniform_weight(w: Variable) -> float | None:
    """The weight of all taps, if ``w`` is one filter for one channel as ``average_pool`` makes."""
    if isinstance(w, Constant) and w.data.shape[:2] == (1, 1) and len(np.unique(w.data)) == 1:
        return float(w.data.flat[0])
    return None


@jax_funcify.register(Convolve)
def _link_convolve(op: Convolve, node: Apply, **kwargs: Any) -> Callable[..., jax.Array]:
    geometry, groups = op.settings
    is_forward = len(node.inputs) == 2
    is_for_input = op.sought == 0
    # A convolution of one channel would leave most of a GPU idle.
    weight = _uniform_weight(node.inputs[1]) if is_forward or is_for_input else None

    def forward(x: jax.Array, w: jax.Array) -> jax.Array:
        if weight is not None:
            return _sum_windows(x, w.shape[2:], geometry) * weight
        return _convolve(x, w, geometry, groups)

    def convolve(*inputs: Any) -> jax.Array:
        arrays = typed_arrays(inputs, node.inputs)
        x, w = arrays[:2]
        if len(w) and (x.shape[1] != w.shape[1] * groups or len(w) % groups):
            raise ValueError("The input, the filters and the groups do not fit in their channels.")
        if is_forward:
            shape = result_shape(x.shape, len(w), w.shape[2:], geometry)
            return forward(x, w) if x.size and w.size else jnp.zeros(shape, x.dtype)

        y = arrays[2]
        if not (x.size and w.size and y.size):  # A rank's block may be empty.
            return jnp.zeros_like(arrays[op.sought])
        # The convolution is linear in each operand, so its gradient is its transpose.
        if is_for_input:
            return jax.linear_transpose(lambda x: forward(x, w), x)(y)[0]
        return jax.linear_transpose(lambda w: forward(x, w), w)(y)[0]

    return convolve
