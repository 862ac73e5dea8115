"""Exponentials and logarithms of float64 that the compiler can vectorise.

Numba calls the C library for each entry, which takes most of the time of a likelihood. These forms
are plain arithmetic without branches. They are within about 1 ulp of the exact value, and treat
infinities, NaN and subnormal numbers as the library does.
"""

import math

import numba
import numpy as np

from platoon_ops.ops.numba_op import kernel

# Only fused multiply-adds are allowed: to reassociate would undo the splitting of log(2).
_inlined = numba.njit(fastmath={"contract"}, forceinline=True, error_model="numpy")

# log(2) as a sum. The first part has 32 bits, so its product with an exponent is exact.
_LOG_2_HIGH = math.ldexp(math.floor(math.ldexp(math.log(2), 32)), -32)
_LOG_2_LOW = 1.9082149292705877e-10
#: To add this rounds a number to an integer, which is then in the low bits of the sum.
_ROUNDER = 1.5 * 2.0**52
#: The Taylor series of (exp(r) - 1 - r) / r**2, and of (2 atanh(s) - 2 s) / s**3 in s**2.
_EXP_SERIES = tuple(1 / math.factorial(k) for k in range(2, 14))
_ATANH_SERIES = tuple(2 / k for k in range(3, 23, 2))
_BITS_OF_SQRT_HALF = int(np.float64(math.sqrt(0.5)).view(np.int64))
_SMALLEST_NORMAL = float(np.finfo(np.float64).smallest_normal)


@_inlined
def _power_of_two(exponent: int) -> float:
    return np.int64((exponent + 1023) << 52).view(np.float64)


@_inlined
def _exp(x: float) -> float:
    """With ``x = k log(2) + r`` and ``|r| <= log(2) / 2``, it is ``2**k exp(r)``."""
    x = -750.0 if x < -750.0 else x  # Beyond these it is 0 or infinity. NaN passes.
    x = 750.0 if x > 750.0 else x
    shifted = x * (1 / math.log(2)) + _ROUNDER
    k = shifted - _ROUNDER
    r = x - k * _LOG_2_HIGH - k * _LOG_2_LOW
    c, r2 = _EXP_SERIES, r * r
    # The even and the odd terms apart, so that the processor works on both at once.
    even = c[0] + r2 * (c[2] + r2 * (c[4] + r2 * (c[6] + r2 * (c[8] + r2 * c[10]))))
    odd = c[1] + r2 * (c[3] + r2 * (c[5] + r2 * (c[7] + r2 * (c[9] + r2 * c[11]))))
    exponent = np.float64(shifted).view(np.int64) - np.float64(_ROUNDER).view(np.int64)
    # In two factors, since 2**k itself may be out of range where the result is not.
    half = exponent >> 1
    return (
        (1.0 + (r + r2 * (even + r * odd))) * _power_of_two(half) * _power_of_two(exponent - half)
    )


@_inlined
def _log_of_sum(x: float, relative: float) -> float:
    """``log(x) + relative``, for a correction that is far below 1.

    With ``x = 2**k (1 + f)`` and ``s = f / (2 + f)``, it is ``k log(2) + 2 atanh(s)``.
    """
    is_tiny = x < _SMALLEST_NORMAL
    bits = np.float64(x * 2.0**54 if is_tiny else x).view(np.int64)
    exponent = (bits - _BITS_OF_SQRT_HALF) >> 52
    f = np.int64(bits - (exponent << 52)).view(np.float64) - 1.0
    k = np.float64(np.int32(exponent)) - (54.0 if is_tiny else 0.0)
    s = f / (2.0 + f)
    c, z = _ATANH_SERIES, s * s
    w = z * z
    even = c[0] + w * (c[2] + w * (c[4] + w * (c[6] + w * c[8])))
    odd = c[1] + w * (c[3] + w * (c[5] + w * (c[7] + w * c[9])))
    # 2 s equals f - s f, whose large term has no rounding error.
    small = s * (z * (even + z * odd) - f) + (k * _LOG_2_LOW + relative)
    result: float = k * _LOG_2_HIGH + (f + small)
    result = result if x < np.inf else x
    result = -np.inf if x == 0.0 else result
    return np.nan if x < 0.0 else result


@kernel
def exp(x: np.ndarray) -> np.ndarray:
    entries, results = x.reshape(x.size), np.empty(x.size)
    for index in range(x.size):
        results[index] = _exp(entries[index])
    return results.reshape(x.shape)


@kernel
def log(x: np.ndarray) -> np.ndarray:
    entries, results = x.reshape(x.size), np.empty(x.size)
    for index in range(x.size):
        results[index] = _log_of_sum(entries[index], 0.0)
    return results.reshape(x.shape)


@kernel
def log1p(x: np.ndarray) -> np.ndarray:
    entries, results = x.reshape(x.size), np.empty(x.size)
    for index in range(x.size):
        total = 1.0 + entries[index]
        rounded_away = entries[index] - (total - 1.0)
        results[index] = _log_of_sum(total, rounded_away / total)
    return results.reshape(x.shape)
