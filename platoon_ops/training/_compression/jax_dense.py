"""The JAX forms of the kernels in ``numba_dense``, which describes them.

Each has the name, the arguments and the results of its kernel. Sizes are known while JAX traces, so
a branch on one is plain Python.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from platoon_ops.training._compression import jax_state  # noqa: F401 (sizes the state)


def _float16_bits(values: Array) -> Array:
    """Round to float32 and then to float16, and return the bits of that."""
    bits = lax.bitcast_convert_type(values.astype(np.float32).astype(np.float16), np.uint16)
    # XLA may drop a conversion to a narrower type and back, and the rounding error with it.
    return lax.optimization_barrier(bits)


def _float16_values(bits: Array) -> Array:
    """Return the float32 values that the bits of float16 values stand for."""
    return lax.bitcast_convert_type(bits, np.float16).astype(np.float32)


def _matmul(left: Array, right: Array) -> Array:
    """Multiply in the operands' own precision. By default a GPU keeps only 11 bits of a float32."""
    return jnp.matmul(left, right, precision=lax.Precision.HIGHEST)


def _length(vectors: Array) -> Array:
    return jnp.sqrt(jnp.sum(vectors * vectors, axis=-1, keepdims=True))


def plus_residual(gradient: Array, residual: Array) -> Array:
    if not residual.size:
        return gradient.ravel()
    if residual.size != gradient.size:
        raise ValueError("A gradient has changed its size, so its residual no longer fits.")
    return gradient.ravel() + residual


def finite_part(residual: Array) -> Array:
    return jnp.where(jnp.isfinite(residual), residual, 0)


def nan_if_any(flags: Array, vector: Array) -> Array:
    return jnp.where(flags.any(), np.nan, vector)


def extract_tensor(vector: Array, start: Array, like: Array) -> Array:
    return lax.dynamic_slice_in_dim(vector, start, like.size).reshape(like.shape)


def to_float16(gradient: Array, residual: Array, divisor: Array) -> tuple[Array, Array]:
    corrected = plus_residual(gradient, residual)
    count = divisor.astype(np.float32)
    bits = _float16_bits(corrected / count)
    return bits, finite_part(corrected - count * _float16_values(bits))


def from_float16(bits: Array, like: Array, factor: Array | None = None) -> Array:
    values = _float16_values(bits)
    if factor is not None:
        product = values * factor.astype(np.float32)
        rounded = _float16_values(_float16_bits(product))
        values = jnp.where(jnp.isfinite(rounded), rounded, product)
    return values.astype(like.dtype).reshape(like.shape)


def project(
    gradient: Array, residual: Array, basis: Array, rank: int
) -> tuple[Array, Array, Array]:
    rows = gradient.shape[0]
    columns = gradient.size // max(rows, 1)
    matrix = plus_residual(gradient, residual).reshape(rows, columns)
    if rank * (rows + columns) >= matrix.size:
        return matrix, matrix, jnp.zeros((0, columns), matrix.dtype)
    # NumPy computes the first Q, because the formula needs float64.
    noise = (np.arange(rank * columns) * 0.7548776662) ** 2 % 1 - 0.5
    start = jnp.asarray(noise.reshape(rank, columns), matrix.dtype)
    if basis.size:
        start = jnp.where(basis.any(), basis, start)
    return matrix, _matmul(start, matrix.T), start


def back_project(matrix: Array, image: Array, basis: Array) -> tuple[Array, Array]:
    if not basis.size:
        return image, basis
    factor = image[:0]
    for row in image:
        before = _length(row)
        for _ in range(2):
            overlaps = jnp.sum(factor * row, axis=1, keepdims=True)
            row = row - jnp.sum(overlaps * factor, axis=0)
        length = _length(row)
        is_dependent = jnp.isfinite(before) & (length <= 1e-6 * before)
        factor = jnp.vstack([factor, row * jnp.where(is_dependent, 0, 1 / length)])
    return factor, _matmul(factor, matrix)


def expand(
    like: Array, matrix: Array, factor: Array, new: Array, old: Array
) -> tuple[Array, Array, Array]:
    if not old.size:
        return factor.reshape(like.shape), jnp.zeros(like.size, like.dtype), old
    # All ranks must get the same bits. Each would choose its own algorithm for a matrix product on
    # a GPU, by timing several, so the few outer products are added one by one.
    mean = sum((jnp.outer(p, q) for p, q in zip(factor, new, strict=True)), jnp.zeros_like(matrix))
    lengths = _length(new)
    basis = jnp.where((lengths > 0) & (lengths < np.inf), new / lengths, old)
    return mean.reshape(like.shape), finite_part(matrix - mean).ravel(), basis
