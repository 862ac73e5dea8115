"""The JAX forms of the steps of max pooling.

XLA's ``reduce_window`` gives a window's maximum, but not its place, which the derivatives and the
sharding rules need. So the windows are searched one axis at a time, in elementwise ops that fuse.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from pytensor.graph.basic import Apply
from pytensor.link.jax.dispatch import jax_funcify

from platoon_ops.link.jax.tracing import typed_arrays
from platoon_ops.nn.pool import FindMaxima, Pick
from platoon_ops.nn.windows import Ints, result_shape

_PADDING = -1  #: The index of an entry of the padding.


def _taps(
    x: jax.Array, fill: float, axis: int, count: int, size: int, steps: Sequence[int]
) -> list[jax.Array]:
    """For each position within a window, the entries there of all ``count`` windows on an axis."""
    stride, padding, dilation = steps
    widths = [(padding, padding, 0) if k == axis else (0, 0, 0) for k in range(x.ndim)]
    padded = lax.pad(x, np.array(fill, x.dtype), widths)
    span = (count - 1) * stride + 1
    return [
        lax.slice_in_dim(padded, tap * dilation, tap * dilation + span, stride, axis)
        for tap in range(size)
    ]


def _first_maximum(
    values: Sequence[jax.Array], indices: Sequence[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    best, found = values[0], indices[0]
    for value, index in zip(values[1:], indices[1:], strict=True):
        # A NaN beats every number. Anything beats the padding, even minus infinity.
        wins = (~(value <= best) & ~jnp.isnan(best)) | (found == _PADDING)
        best, found = jnp.where(wins, value, best), jnp.where(wins, index, found)
    return best, found


def _check_reaches_input(length: int, count: int, size: int, steps: Sequence[int]) -> None:
    stride, padding, dilation = steps
    places = np.add.outer(np.arange(count) * stride - padding, np.arange(size) * dilation)
    if not ((places >= 0) & (places < length)).any(axis=1).all():
        raise ValueError("A pooling window lies wholly in the padding.")


def _entry_indices(space: Ints) -> jax.Array:
    """Each entry's index in the flattened channel."""
    return jnp.arange(math.prod(space), dtype=np.int32).reshape(space)


def _search(x: jax.Array, window: Ints, geometry: Sequence[Ints]) -> tuple[jax.Array, jax.Array]:
    """Return each window's first maximum, and its index in the flattened channel."""
    shape = result_shape(x.shape, x.shape[1], window, geometry)
    if not math.prod(shape[2:]):
        return jnp.zeros(shape, x.dtype), jnp.zeros(shape, np.int32)
    best, found = x, jnp.broadcast_to(_entry_indices(x.shape[2:]), x.shape)
    # With the last axis first, a tie goes to the first entry in row-major order.
    for axis in reversed(range(2, x.ndim)):
        steps = [each[axis - 2] for each in geometry]
        windows = shape[axis], window[axis - 2], steps
        _check_reaches_input(x.shape[axis], *windows)
        best, found = _first_maximum(
            _taps(best, -np.inf, axis, *windows), _taps(found, _PADDING, axis, *windows)
        )
    return best, found


@jax_funcify.register(FindMaxima)
def _link_find_maxima(op: FindMaxima, **kwargs: Any) -> Callable[..., jax.Array]:
    return lambda x: _search(x, *op.settings)[1]


def _take(x: jax.Array, indices: jax.Array) -> jax.Array:
    planes = x.reshape(*x.shape[:2], -1)
    found = indices.reshape(*indices.shape[:2], -1)
    taken = jnp.take_along_axis(
        planes, found, axis=2, mode="promise_in_bounds", wrap_negative_indices=False
    )
    return taken.reshape(indices.shape)


def _tiles(window: Ints, geometry: Sequence[Ints]) -> bool:
    """Whether the windows lie side by side from the first entry on, as they usually do."""
    strides, paddings, dilations = geometry
    return strides == window and not any(paddings) and max(dilations) == 1


def _put_into_tiles(y: jax.Array, indices: jax.Array, shape: Ints, window: Ints) -> jax.Array:
    """Each entry lies in at most one window, and so can look its value up. That saves a scatter."""

    def spread(per_window: jax.Array) -> jax.Array:
        for axis, size in enumerate(window, 2):
            per_window = jnp.repeat(per_window, size, axis)
        left_over = [(0, n - covered) for n, covered in zip(shape, per_window.shape, strict=True)]
        return jnp.pad(per_window, left_over)

    return jnp.where(spread(indices) == _entry_indices(shape[2:]), spread(y), 0)


@jax_funcify.register(Pick)
def _link_pick(op: Pick, node: Apply, **kwargs: Any) -> Callable[..., jax.Array]:
    is_take = len(node.inputs) == 2
    # The indices come straight from a search unless the tensor is split in space.
    finder = node.inputs[1].owner
    is_found = finder is not None and isinstance(finder.op, FindMaxima)

    def pick(*inputs: Any) -> jax.Array:
        arrays = typed_arrays(inputs, node.inputs)
        data, indices = arrays[:2]
        result = jax.ShapeDtypeStruct(arrays[-1].shape, data.dtype)
        if not (data.size and result.size):  # A rank's block may be empty.
            return jnp.zeros_like(result)
        if is_take and is_found and finder.inputs[0] is node.inputs[0]:
            return _search(data, *finder.op.settings)[0]  # XLA merges the two searches.
        if is_take:
            return _take(data, indices)
        if is_found and _tiles(*finder.op.settings):
            return _put_into_tiles(data, indices, result.shape, finder.op.settings[0])
        return jax.linear_transpose(lambda x: _take(x, indices), result)(data)[0]

    return pick
