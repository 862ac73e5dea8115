"""Numba kernels for the sparsifying and the quantising compressors.

The two encoders, :func:`sparsify` and :func:`quantise`, take a gradient, its error-feedback
residual (which may be empty) and a key for their random numbers. They return a packet of bytes and
the new residual. :func:`mean_of_packets` decodes and averages the packets of all ranks.

A packet is a 32-bit count, then some values in the gradient's dtype, and then some integer codes,
packed into as few bits as they need:

========= ===== ================== =====================================================
kind      count values             codes
========= ===== ================== =====================================================
sparse    k     the k kept entries their k indices
quantised 0     the step size      for each entry, its signed level plus ``levels``
dense     -1    all entries        none; sent where the other kinds would save nothing
========= ===== ================== =====================================================

Random numbers are counter-based: each is a function of a key and an index, so there is no
generator state to keep. A NaN or an infinity in a gradient always reaches the mean, which is why
several comparisons here are negated: ``not x < limit`` is true for NaN, and ``x >= limit`` is not.
"""

import numpy as np

from platoon_ops.ops.numba_op import kernel

Array = np.ndarray

#: The module that has the JAX form of each public kernel, under the same name.
JAX_FORMS = "platoon_ops.training._compression.jax_packed"

#: The ways in which :func:`sparsify` can choose entries.
TOP, RANDOM, RANDOM_SCALED, THRESHOLD, ADAPTIVE = range(5)
HEADER = 4  #: The bytes of a packet's count.
DENSE = -1  #: The count of a dense packet.
_SAMPLES = 4096  #: About how many entries top-k samples to estimate its threshold.


@kernel
def _mix(word: np.uint64) -> np.uint64:
    """Scramble the bits of a word, with the finaliser of SplitMix64."""
    word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return word ^ (word >> np.uint64(31))


@kernel
def _uniform(stream: np.uint64, index: int) -> float:
    """Return the number at ``index`` in a random stream, uniform in [0, 1)."""
    word = _mix(stream + np.uint64(index) * np.uint64(0x9E3779B97F4A7C15))
    return np.int64(word >> np.uint64(11)) * 2.0**-53


@kernel
def _stream_of_key(key: Array) -> np.uint64:
    """Hash four integers into the seed of a random stream. A fifth is the fourth's high 32 bits."""
    stream = np.uint64(1)
    for index in range(4):
        part = np.int64(key[index])
        if index == 3 and key.size > 4:
            part += np.int64(key[4]) << 32
        stream = _mix(stream + np.uint64(part) + np.uint64(0x9E3779B97F4A7C15))
    return stream


@kernel
def uniform(like: Array, key: Array) -> Array:
    """Return the first ``like.size`` numbers of the key's random stream, uniform in [0, 1)."""
    stream = _stream_of_key(key)
    result = np.empty(like.size, np.float64)
    for index in range(like.size):
        result[index] = _uniform(stream, index)
    return result


@kernel
def _bits_needed(count: int) -> int:
    """Return how many bits it takes to store any integer from 0 to ``count - 1``."""
    bits = 0
    while (1 << bits) < count:
        bits += 1
    return bits


@kernel
def _make_packet(count: int, values: Array, codes: Array, bits: int) -> Array:
    """Lay out a packet, with ``bits`` bits for each code. The lowest bits come first."""
    raw = values.view(np.uint8)
    position = HEADER + raw.size
    packet = np.empty(position + (codes.size * bits + 7) // 8, np.uint8)
    for index in range(HEADER):
        packet[index] = (count >> 8 * index) & 255
    for index in range(raw.size):
        packet[HEADER + index] = raw[index]
    buffer = 0
    buffered_bits = 0
    for code in codes:
        buffer |= (int(code) & 0xFFFFFFFF) << buffered_bits
        buffered_bits += bits
        while buffered_bits >= 8:
            packet[position] = buffer & 255
            position += 1
            buffer >>= 8
            buffered_bits -= 8
    if buffered_bits:
        packet[position] = buffer
    return packet


@kernel
def _with_error_feedback(gradient: Array, residual: Array) -> Array:
    """Return the flattened gradient plus the residual. An empty residual counts as zeros.

    This repeats ``numba_dense.plus_residual``, because a kernel's cache key covers one module only.
    """
    total = gradient.ravel().copy()
    if residual.size and residual.size != total.size:
        raise ValueError("A gradient has changed its size, so its residual no longer fits.")
    for index in range(residual.size):
        total[index] += residual[index]
    return total


@kernel
def _clear_not_finite(residual: Array) -> None:
    """Set NaN and infinities to zero. They would otherwise spoil later steps."""
    for index in range(residual.size):
        if not np.isfinite(residual[index]):
            residual[index] = 0


@kernel
def _indices_at_least(values: Array, limit: float) -> Array:
    """Return the indices of the entries whose magnitude is at least ``limit``, or is NaN."""
    found = np.empty(values.size, np.int32)
    count = 0
    for index in range(values.size):
        if not abs(values[index]) < limit:
            found[count] = index
            count += 1
    return found[:count]


@kernel
def _kth_largest(values: Array, indices: Array, k: int) -> float:
    """Return the k-th largest magnitude in ``values[indices]``, counting NaN as infinity."""
    pool = np.empty(indices.size, np.float64)
    for index in range(indices.size):
        magnitude = abs(values[indices[index]])
        pool[index] = np.inf if np.isnan(magnitude) else magnitude
    # Quickselect: partition in descending order, and go on with the side that holds the target.
    target = k - 1
    low = 0
    high = pool.size - 1
    while low < high:
        pivot = pool[target]
        left = low
        right = high
        while left <= right:
            while pool[left] > pivot:
                left += 1
            while pool[right] < pivot:
                right -= 1
            if left <= right:
                pool[left], pool[right] = pool[right], pool[left]
                left += 1
                right -= 1
        if right < target:
            low = left
        if target < left:
            high = right
    return pool[target]


@kernel
def _top_k(values: Array, k: int) -> Array:
    """Return the indices of the k entries of largest magnitude. Of equal ones, the first win."""
    # Ranking all entries is slow. So a sample gives a threshold that about 2k entries reach, and
    # only those are ranked. An odd stride avoids sampling the same few columns of a matrix.
    stride = (values.size // _SAMPLES) | 1
    sample = np.arange(0, values.size, stride).astype(np.int32)
    k_in_sample = 2 * k * sample.size // values.size + 8
    estimate = _kth_largest(values, sample, k_in_sample) if k_in_sample < sample.size else 0.0
    candidates = _indices_at_least(values, estimate)
    if candidates.size < k:  # The estimate was too high.
        candidates = _indices_at_least(values, 0.0)
    limit = _kth_largest(values, candidates, k)
    chosen = np.empty(k, np.int32)
    count = 0
    for index in candidates:
        if count < k and not abs(values[index]) <= limit:
            chosen[count] = index
            count += 1
    for index in candidates:  # Entries that tie with the k-th fill the remaining places.
        if count < k and abs(values[index]) == limit:
            chosen[count] = index
            count += 1
    return chosen


@kernel
def _random_k(values: Array, k: int, key: Array) -> Array:
    """Return k different indices at random, by Floyd's algorithm.

    If an entry is NaN or infinite, the first such entry is always among them.
    """
    stream = _stream_of_key(key)
    taken = np.zeros(values.size, np.bool_)
    chosen = np.empty(k, np.int32)
    for count in range(k):
        last = values.size - k + count
        index = int(_uniform(stream, count) * (last + 1))
        chosen[count] = last if taken[index] else index
        taken[chosen[count]] = True
    not_finite = _indices_at_least(values, np.inf)
    if not_finite.size and not taken[not_finite[0]]:
        chosen[0] = not_finite[0]
    return chosen


@kernel
def _max_magnitude(values: Array) -> float:
    """Return the largest magnitude, or NaN if any entry is NaN."""
    largest = 0.0
    for value in values:
        if np.isnan(value):
            return np.nan
        largest = max(largest, abs(value))
    return largest


@kernel
def sparsify(
    gradient: Array, residual: Array, key: Array, method: int, setting: float, capacity: float = 0.0
) -> tuple[Array, Array]:
    """Keep some entries of ``gradient + residual``. Return their packet and the new residual.

    ``setting`` is the threshold for the method ``THRESHOLD``, is unused for ``ADAPTIVE``, and is
    the fraction of entries to keep for the others.

    A ``capacity`` gives the packets of those two methods a fixed length. That fraction of the
    entries is chosen as by top-k, and those among them that are below the threshold go as zeros.
    """
    corrected = _with_error_feedback(gradient, residual)
    size = corrected.size
    # The small margin keeps a product such as 0.29 * 100 from being rounded down to 28.
    k = max(1, int((capacity if capacity else setting) * size * (1 + 1e-12)))
    if size >= 2**31:
        raise ValueError("A sparse packet has 31-bit indices: compress layer-wise.")
    threshold = 0.0
    if method == THRESHOLD:
        threshold = setting
    elif method == ADAPTIVE:
        largest = _max_magnitude(corrected)
        # An infinite threshold keeps only NaN and infinities, and so nothing of a zero gradient.
        threshold = largest / 2 if 0 < largest < np.inf else np.inf

    if size == 0 or (method in (THRESHOLD, ADAPTIVE) and not capacity):
        chosen = _indices_at_least(corrected, threshold)
    elif method in (RANDOM, RANDOM_SCALED):
        chosen = _random_k(corrected, k, key)
    else:
        chosen = _top_k(corrected, k)

    scale = size / k if method == RANDOM_SCALED else 1.0
    values = np.empty(chosen.size, corrected.dtype)
    new_residual = corrected  # Changed in place, to save a copy.
    all_finite = True
    for count, index in enumerate(chosen):
        values[count] = 0 if abs(corrected[index]) < threshold else corrected[index] * scale
        new_residual[index] -= values[count]
        all_finite &= np.isfinite(values[count])
    if not all_finite:  # If any entry is not finite, one such is chosen, but there may be more.
        _clear_not_finite(new_residual)

    bits = _bits_needed(size)
    # A sparse packet is strictly shorter than a dense one, so that its length tells its kind.
    if values.nbytes + (chosen.size * bits + 7) // 8 < corrected.nbytes:
        return _make_packet(chosen.size, values, chosen, bits), new_residual
    dense = np.zeros(size, corrected.dtype)
    for count, index in enumerate(chosen):
        dense[index] = values[count]
    return _make_packet(DENSE, dense, chosen[:0], 0), new_residual


@kernel
def quantise(
    gradient: Array, residual: Array, key: Array, by_max: bool, levels: int
) -> tuple[Array, Array]:
    """Round ``gradient + residual`` stochastically. Return the packet and the new residual.

    Each entry becomes a multiple of ``norm / levels``. The norm is the largest magnitude with
    ``by_max`` (TernGrad), and the 2-norm without (QSGD).
    """
    corrected = _with_error_feedback(gradient, residual)
    size = corrected.size
    if by_max:
        norm = _max_magnitude(corrected)
    else:
        squares = 0.0
        for value in corrected:
            squares += np.float64(value) ** 2
        norm = np.sqrt(squares)
    step = np.empty(1, corrected.dtype)  # An array, which rounds it as the packet will hold it.
    step[0] = norm / levels
    inverse = 1 / np.float64(step[0]) if 0 < step[0] < np.inf else 0.0

    stream = _stream_of_key(key)
    codes = np.empty(size, np.int32)
    for index in range(size):
        # Adding uniform noise and then truncating rounds up or down without bias.
        noisy = abs(corrected[index]) * inverse + _uniform(stream, index)
        level = int(noisy) if noisy < levels else levels
        signed_level = level if corrected[index] > 0 else -level
        codes[index] = levels + signed_level
    new_residual = corrected  # Changed in place, to save a copy.
    for index in range(size):
        new_residual[index] -= step[0] * (codes[index] - levels)
    if not np.isfinite(step[0]):
        _clear_not_finite(new_residual)

    bits = _bits_needed(2 * levels + 1)
    if step.nbytes + (size * bits + 7) // 8 <= corrected.nbytes:
        return _make_packet(0, step, codes, bits), new_residual
    dense = np.empty(size, corrected.dtype)
    for index in range(size):
        dense[index] = step[0] * (codes[index] - levels)
    return _make_packet(DENSE, dense, codes[:0], 0), new_residual


@kernel
def mean_of_packets(packets: Array, like: Array, levels: int) -> Array:
    """Decode the packets of all ranks, which lie end to end, and return their mean.

    The result has the shape and dtype of ``like``. ``levels`` is what :func:`quantise` was given,
    or 0 for the packets of :func:`sparsify`.
    """
    mean = np.zeros(like.shape, like.dtype)
    total = mean.ravel()
    data = packets.ravel()
    is_quantised = levels != 0
    bits = _bits_needed(2 * levels + 1 if is_quantised else like.size)
    position = 0
    ranks = 0
    while position + HEADER <= data.size:
        count = data[position : position + HEADER].copy().view(np.int32)[0]
        if count == DENSE:
            value_count, code_count = like.size, 0
        elif is_quantised:
            value_count, code_count = 1, like.size
        else:
            value_count, code_count = count, count
        values_start = position + HEADER
        position = values_start + like.itemsize * value_count
        if position + (code_count * bits + 7) // 8 > data.size:
            raise ValueError("A packet is cut short: the ranks' gradients or compressors differ.")
        values = data[values_start:position].copy().view(like.dtype)
        ranks += 1
        if count == DENSE:
            for index in range(values.size):
                total[index] += values[index]
            continue
        buffer = 0
        buffered_bits = 0
        for index in range(code_count):
            while buffered_bits < bits:
                buffer |= (int(data[position]) & 255) << buffered_bits
                position += 1
                buffered_bits += 8
            code = buffer & ((1 << bits) - 1)
            buffer >>= bits
            buffered_bits -= bits
            if is_quantised:
                total[index] += values[0] * (code - levels)
            else:
                total[code] += values[index]
    divisor = np.empty(1, like.dtype)  # An array, so that the division is in the gradient's dtype.
    divisor[0] = ranks
    for index in range(total.size):
        total[index] /= divisor[0]
    return mean
