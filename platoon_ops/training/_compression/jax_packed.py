"""The JAX forms of the kernels in ``numba_packed``, which describes them and their packets.

Each has the name, the arguments and the results of its kernel. It chooses the same entries and
levels, but works on whole arrays. The packets have the same format, though top-k lists its entries
in another order.

The random numbers, and the arithmetic that decides a level or a threshold, need 64 bits. They are
traced under ``jax.enable_x64``, so that nothing depends on JAX's 64-bit mode. Keep such a block to
arithmetic, sums and maxima. JAX traces operations such as ``argmax`` again when it lowers them,
which is outside the block.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from platoon_ops.training._compression.jax_dense import finite_part, plus_residual
from platoon_ops.training._compression.numba_packed import (
    ADAPTIVE,
    DENSE,
    HEADER,
    RANDOM,
    RANDOM_SCALED,
    THRESHOLD,
    TOP,
)

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)  #: The increment of SplitMix64.
_UNROLLED_RANKS = 4  #: How many ranks' packets one turn of the decoding loop adds.


def _mix(words: Array) -> Array:
    words = (words ^ (words >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> 27)) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> 31)


def _uniform(key: Array, count: int) -> Array:
    """Return the start of the key's random stream, in float64. Call it under ``enable_x64``."""
    parts = list(key.astype(np.int64).astype(np.uint64))
    if len(parts) > 4:
        parts[3] += parts.pop() << 32
    stream = jnp.uint64(1)
    for part in parts:
        stream = _mix(stream + part + _GOLDEN_RATIO)
    # Without the barrier, XLA may hash the key again for every entry.
    stream = lax.optimization_barrier(stream)
    words = _mix(stream + lax.iota(np.uint64, count) * _GOLDEN_RATIO)
    return (words >> 11).astype(np.float64) * 2.0**-53


def uniform(like: Array, key: Array) -> Array:
    dtype = jnp.result_type(float)
    with jax.enable_x64(True):
        numbers = _uniform(key, like.size).astype(dtype)
    return jnp.minimum(numbers, 1 - jnp.finfo(dtype).epsneg)  # Rounding to float32 can give 1.


def _bits_needed(count: int) -> int:
    return max(count - 1, 0).bit_length()


def _regroup_bits(words: Array, old_width: int, new_width: int, count: int) -> Array:
    """Read the words as one string of bits, lowest first, and cut ``count`` words from it.

    With a ``new_width`` of 8 this packs codes into bytes, and with an ``old_width`` of 8 it unpacks
    them. The pattern repeats: eight 9-bit codes fill nine bytes, for example. So the words are laid
    out with one period in each row, and each new column is a few old columns, shifted and joined.
    """
    if not old_width or not new_width or not count:
        return jnp.zeros(count, np.uint32)
    period = math.lcm(old_width, new_width)
    old_columns, new_columns = period // old_width, period // new_width
    rows = math.ceil(words.size / old_columns)
    padding = 0, rows * old_columns - words.size
    table = jnp.pad(words.astype(np.uint32), padding).reshape(rows, old_columns)

    first_bits = np.arange(new_columns) * new_width
    first_columns = first_bits // old_width
    last_columns = (first_bits + new_width - 1) // old_width
    result = jnp.zeros((rows, new_columns), np.uint32)
    for step in range(max(last_columns - first_columns) + 1):
        # A new word that spans fewer old ones takes its last again, which changes nothing.
        columns = np.minimum(first_columns + step, last_columns)
        shifts = columns * old_width - first_bits
        left, right = (np.maximum(each, 0).astype(np.uint32) for each in (shifts, -shifts))
        result |= (table[:, columns] >> right) << left
    result &= np.uint32((1 << new_width) - 1)
    return result.ravel()[:count]


def _make_packet(count: int, values: Array, codes: Array, bits: int) -> Array:
    header = np.array([count], np.int32).view(np.uint8)
    raw = lax.bitcast_convert_type(values, np.uint8).ravel()
    packed = _regroup_bits(codes, bits, 8, (codes.size * bits + 7) // 8)
    return jnp.concatenate([header, raw, packed.astype(np.uint8)])


def _dense_packet(values: Array) -> Array:
    return _make_packet(DENSE, values, jnp.zeros(0, np.int32), 0)


def _read_packet(
    packet: Array, dtype: np.dtype, value_count: int, code_count: int, bits: int
) -> tuple[Array, Array]:
    """Return the values and the codes of a packet."""
    codes_start = HEADER + value_count * dtype.itemsize
    raw = packet[HEADER:codes_start].reshape(value_count, dtype.itemsize)
    codes = _regroup_bits(packet[codes_start:], 8, bits, code_count)
    return lax.bitcast_convert_type(raw, dtype), codes.astype(np.int32)


def _top_k(values: Array, k: int) -> Array:
    # NaN ranks above infinity, so every other magnitude moves down by one float to make room.
    ranking = jnp.where(jnp.isnan(values), np.inf, jnp.nextafter(abs(values), 0))
    return lax.top_k(ranking, k)[1]  # Of equal entries, the first win.


def _random_k(values: Array, k: int, key: Array) -> Array:
    """Return the indices that Floyd's algorithm chooses, without its k steps in sequence.

    Step c draws an index up to ``lasts[c]``, and takes ``lasts[c]`` instead if the draw is taken.
    That happens in two ways. Either an earlier step drew the same, or the draw is the ``lasts`` of
    an earlier step whose own draw was taken. The second way links a step to an earlier one, and
    the step at the end of such a chain decides for all of it.
    """
    steps = lax.iota(np.int32, k)
    lasts = values.size - k + steps
    with jax.enable_x64(True):
        draws = (_uniform(key, k) * (lasts + 1).astype(np.float64)).astype(np.int32)
    first_to_draw = jnp.full(values.size, k, np.int32).at[draws].min(steps)
    is_repeat = first_to_draw[draws] < steps
    earlier = draws - (values.size - k)
    links = jnp.where(is_repeat | (earlier < 0), steps, earlier)
    # Pointer jumping: each round doubles the stretch of its chain that a link spans.
    ends = lax.fori_loop(0, _bits_needed(k), lambda _, links: links[links], links)
    chosen = jnp.where(is_repeat[ends], lasts, draws)

    not_finite = ~jnp.isfinite(values)
    first = jnp.argmax(not_finite).astype(np.int32)
    is_missed = not_finite[first] & (chosen != first).all()
    return jnp.where(is_missed & (steps == 0), first, chosen)


def _max_magnitude(values: Array) -> Array:
    return jnp.where(jnp.isnan(values).any(), np.nan, jnp.max(abs(values)))


def _values_to_send(picked: Array, size: int, method: int, setting: float) -> Array:
    """Return what a packet holds for the entries that were picked out of ``size``."""
    if method in (TOP, RANDOM):
        return picked
    with jax.enable_x64(True):
        wide = picked.astype(np.float64)
        if method == RANDOM_SCALED:
            return (wide * (size / picked.size)).astype(picked.dtype)
        threshold = jnp.float64(setting)
        if method == ADAPTIVE:
            largest = _max_magnitude(wide)  # The largest of all is among those picked.
            threshold = jnp.where((largest > 0) & (largest < np.inf), largest / 2, np.inf)
        return jnp.where(abs(wide) < threshold, 0, picked)


def sparsify(
    gradient: Array, residual: Array, key: Array, method: int, setting: float, capacity: float = 0.0
) -> tuple[Array, Array]:
    if method in (THRESHOLD, ADAPTIVE) and not capacity:
        raise ValueError("Under JAX, a threshold needs a capacity.")
    corrected = plus_residual(gradient, residual)
    size = corrected.size
    if size >= 2**31:
        raise ValueError("A sparse packet has 31-bit indices: compress layer-wise.")
    if not size:
        return _dense_packet(corrected), corrected
    k = max(1, int((capacity or setting) * size * (1 + 1e-12)))
    is_random = method in (RANDOM, RANDOM_SCALED)
    chosen = _random_k(corrected, k, key) if is_random else _top_k(corrected, k)
    picked = corrected[chosen]
    values = _values_to_send(picked, size, method, setting)
    # XLA may fuse the scaling and the subtraction, which would hide an overflow from finite_part.
    unsent = jnp.where(jnp.isfinite(values), picked - values, 0)
    new_residual = finite_part(corrected.at[chosen].set(unsent, unique_indices=True))

    bits = _bits_needed(size)
    if values.nbytes + (k * bits + 7) // 8 < corrected.nbytes:
        return _make_packet(k, values, chosen, bits), new_residual
    dense = jnp.zeros_like(corrected).at[chosen].set(values, unique_indices=True)
    return _dense_packet(dense), new_residual


def _quantising_saves(like: Array, bits: int) -> bool:
    """Whether :func:`quantise` sends levels, and not a dense packet."""
    return like.dtype.itemsize + (like.size * bits + 7) // 8 <= like.nbytes


def quantise(
    gradient: Array, residual: Array, key: Array, by_max: bool, levels: int
) -> tuple[Array, Array]:
    corrected = plus_residual(gradient, residual)
    if not corrected.size:
        return _dense_packet(corrected), corrected
    dtype = corrected.dtype
    with jax.enable_x64(True):
        wide = corrected.astype(np.float64)
        norm = _max_magnitude(wide) if by_max else jnp.sqrt(jnp.sum(wide * wide))
        # The barrier makes XLA round the step, as the packet will hold it.
        step = lax.optimization_barrier((norm / levels).astype(dtype))
        wide_step = step.astype(np.float64)
        # The reciprocal of the largest steps is subnormal, which XLA would flush to zero.
        eighth = wide_step / 8
        inverse = jnp.where((eighth > 0) & (eighth < np.inf), 1 / eighth, 0)
        noisy = abs(wide) / 8 * inverse + _uniform(key, corrected.size)
        level = jnp.where(noisy < levels, noisy, levels).astype(np.int32)
        signed_level = jnp.where(corrected > 0, level, -level)
        sent = wide_step * signed_level.astype(np.float64)
        dense, unsent = sent.astype(dtype), (wide - sent).astype(dtype)

    bits = _bits_needed(2 * levels + 1)
    if _quantising_saves(corrected, bits):
        return _make_packet(0, step[None], levels + signed_level, bits), finite_part(unsent)
    return _dense_packet(dense), finite_part(unsent)


def mean_of_packets(packets: Array, like: Array, levels: int) -> Array:
    """``packets`` has a row for each rank. Their length tells their kind and their count.

    The ranks' terms are added one after another. A GPU would do the additions of one scatter of
    them all in any order, and the ranks would not get the same bits.
    """
    size, dtype = like.size, like.dtype
    bits = _bits_needed(2 * levels + 1 if levels else size)
    body = packets.shape[1] - HEADER
    is_quantised = levels != 0 and _quantising_saves(like, bits)
    is_sparse = levels == 0 and body < like.nbytes
    if is_quantised:
        value_count, code_count = 1, size
    elif is_sparse:
        value_count = code_count = 8 * body // (8 * dtype.itemsize + bits)
    else:
        value_count, code_count = size, 0

    def add(total: Array, packet: Array) -> tuple[Array, None]:
        values, codes = _read_packet(packet, dtype, value_count, code_count, bits)
        if is_quantised:
            return total + values * (codes - levels).astype(dtype), None
        if is_sparse:
            return total.at[codes].add(values, unique_indices=True), None
        return total + values, None

    # A loop, so that neither the time to compile nor the decoded codes grow with the ranks.
    total, _ = lax.scan(add, jnp.zeros(size, dtype), packets, unroll=_UNROLLED_RANKS)
    return (total / len(packets)).reshape(like.shape)
