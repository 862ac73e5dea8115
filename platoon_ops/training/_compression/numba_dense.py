"""Numba kernels for gradients that go through a plain all-reduce: buckets, float16 and PowerSGD.

An argument called ``like`` only gives the result its shape and dtype. Numba has no float16, so
such values are held as their bits, in uint16.

One step of PowerSGD (Vogels et al., 2019) approximates the mean of the ranks' matrices M by P Qᵀ,
starting from the Q of the step before:

1. :func:`project` computes this rank's M Q, and an all-reduce averages it to give P.
2. :func:`back_project` makes P orthonormal and computes Mᵀ P, whose average is the new Q.
3. :func:`expand` computes P Qᵀ and the residual.

P and Q are stored transposed, so that each of their vectors is a contiguous row. A matrix whose
factors would be no smaller than itself is averaged whole in step 1, which an empty Q signals.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from platoon_ops.ops.numba_op import kernel

Array = np.ndarray

#: The module that has the JAX form of each kernel, under the same name.
JAX_FORMS = "platoon_ops.training._compression.jax_dense"


@intrinsic
def _float16_bits(_: Any, value: Any) -> Any:
    """Round a float32 to float16, and return the bits of that."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(builder.fptrunc(values[0], ir.HalfType()), ir.IntType(16))

    return types.uint16(types.float32), codegen


@intrinsic
def _float16_value(_: Any, bits: Any) -> Any:
    """Return the float32 that the bits of a float16 stand for."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.fpext(builder.bitcast(values[0], ir.HalfType()), ir.FloatType())

    return types.float32(types.uint16), codegen


@kernel
def plus_residual(gradient: Array, residual: Array) -> Array:
    """Return the flattened gradient plus the residual. An empty residual counts as zeros."""
    total = gradient.ravel().copy()
    if residual.size and residual.size != total.size:
        raise ValueError("A gradient has changed its size, so its residual no longer fits.")
    for index in range(residual.size):
        total[index] += residual[index]
    return total


@kernel
def finite_part(residual: Array) -> Array:
    """Return a copy with zeros for NaN and infinities, which would spoil every later step."""
    result = residual.copy()
    for index in range(result.size):
        if not np.isfinite(result[index]):
            result[index] = 0
    return result


@kernel
def nan_if_any(flags: Array, vector: Array) -> Array:
    """Return a copy of ``vector``, or NaN throughout if any of the flags is set."""
    return np.full_like(vector, np.nan) if flags.any() else vector.copy()


@kernel
def extract_tensor(vector: Array, start: Array, like: Array) -> Array:
    """Copy the entries of ``vector`` from ``start`` on into a new array shaped as ``like``."""
    result = np.empty(like.shape, like.dtype)
    values = result.ravel()
    source = vector[start.item() :]
    for index in range(values.size):
        values[index] = source[index]
    return result


@kernel
def to_float16(gradient: Array, residual: Array, divisor: Array) -> tuple[Array, Array]:
    """Return the bits of ``(gradient + residual) / divisor`` in float16, and the new residual."""
    corrected = plus_residual(gradient, residual)
    count = np.float32(divisor.item())
    bits = np.empty(corrected.size, np.uint16)
    for index in range(corrected.size):
        bits[index] = _float16_bits(np.float32(corrected[index] / count))
        error = corrected[index] - count * _float16_value(bits[index])
        # The array becomes the residual. A NaN or an infinity in it would spoil every later step.
        corrected[index] = error if np.isfinite(error) else 0
    return bits, corrected


@kernel
def from_float16(bits: Array, like: Array, factor: Array | None = None) -> Array:
    """Convert the bits of float16 values to an array with the shape and dtype of ``like``.

    With a ``factor``, they are multiplied by it and rounded again, unless that would overflow.
    """
    result = np.empty(like.shape, like.dtype)
    values = result.ravel()
    for index in range(like.size):
        values[index] = _float16_value(bits[index])
    if factor is not None and factor.item() != 1:
        scale = np.float32(factor.item())
        for index in range(like.size):
            product = np.float32(values[index]) * scale
            rounded = _float16_value(_float16_bits(product))
            values[index] = rounded if np.isfinite(rounded) else product
    return result


@kernel
def project(
    gradient: Array, residual: Array, basis: Array, rank: int
) -> tuple[Array, Array, Array]:
    """Step 1 of PowerSGD: return M, this rank's term of P, and the Q that was used.

    M is the gradient plus the residual, as a matrix. ``basis`` is the Q of the step before, and is
    empty or zero at first. If factors of this ``rank`` save nothing, the results are M, M and an
    empty Q.
    """
    rows = gradient.shape[0]
    columns = gradient.size // max(rows, 1)
    matrix = plus_residual(gradient, residual).reshape(rows, columns)
    if rank * (rows + columns) >= matrix.size:
        return matrix, matrix.copy(), np.empty((0, columns), matrix.dtype)
    start = basis.copy()
    if not basis.any():
        # Any Q of full rank will do, if it is the same on all ranks. This one looks like noise.
        start = np.empty((rank, columns), matrix.dtype)
        for index in range(start.size):
            start[index // columns, index % columns] = (index * 0.7548776662) ** 2 % 1 - 0.5
    return matrix, np.dot(start, matrix.T), start


@kernel
def back_project(matrix: Array, image: Array, basis: Array) -> tuple[Array, Array]:
    """Step 2 of PowerSGD: return P made orthonormal, and this rank's term of the new Q.

    ``image`` is P, averaged over the ranks. If ``basis`` (Q) is empty, both pass through unchanged.
    """
    if not basis.size:
        return image.copy(), basis.copy()
    factor = image.copy()
    for row in range(len(factor)):
        before = np.sqrt(np.dot(factor[row], factor[row]))
        for _ in range(2):  # Gram-Schmidt. The second pass removes the first one's rounding error.
            for other in range(row):
                overlap = np.dot(factor[row], factor[other])
                for index in range(factor.shape[1]):
                    factor[row, index] -= overlap * factor[other, index]
        length = np.sqrt(np.dot(factor[row], factor[row]))
        # Of a row that depends on the earlier ones only rounding error is left, so it is zeroed.
        is_dependent = np.isfinite(before) and length <= 1e-6 * before
        scale = 0 if is_dependent else 1 / length
        for index in range(factor.shape[1]):
            factor[row, index] *= scale
    return factor, np.dot(factor, matrix)


@kernel
def expand(
    like: Array, matrix: Array, factor: Array, new: Array, old: Array
) -> tuple[Array, Array, Array]:
    """Step 3 of PowerSGD: return the approximate mean, this rank's residual, and the next Q.

    ``factor`` is P, ``new`` is the new Q averaged over the ranks, and ``old`` is the Q of step 1.
    If that is empty, ``factor`` is the exact mean already.
    """
    if not old.size:
        return factor.copy().reshape(like.shape), np.zeros(like.size, like.dtype), old.copy()
    mean = np.dot(factor.T, new)
    flat = mean.ravel()
    residual = matrix.ravel().copy()
    for index in range(residual.size):
        error = residual[index] - flat[index]
        residual[index] = error if np.isfinite(error) else 0
    # Normalise the new Q. A row that is zero or not finite would stay so in every later step, so
    # the old row takes its place.
    basis = new.copy()
    for row in range(len(basis)):
        length = np.sqrt(np.dot(new[row], new[row]))
        for index in range(basis.shape[1]):
            basis[row, index] = new[row, index] / length if 0 < length < np.inf else old[row, index]
    return mean.reshape(like.shape), residual, basis
