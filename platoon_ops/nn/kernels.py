"""The Numba kernels of convolution and pooling, for any number of dimensions.

Convolution uses im2col: the windows of the input are copied into the columns of a matrix, which is
then multiplied by the filters. The gradient for the input does the reverse (col2im). The matrix is
built for a chunk of the outputs at a time, so that it stays in the cache. A table lists the runs of
entries to copy, and only the function that builds that table deals with dimensions.

A *tap* is one position within the window, and a *point* is one position within an output channel.
Both are numbered in row-major order. A *geometry* is ``(stride, padding, dilation)``.
"""

import numpy as np

from platoon_ops._compat.numba import tuple_setitem
from platoon_ops.ops.numba_op import kernel

Array = np.ndarray
Ints = tuple[int, ...]

# Which array a convolution kernel computes. These are NumPy integers because Numba would compile
# the kernel again for each Python integer constant that it is called with.
_OUTPUT, _INPUT, _WEIGHTS = np.arange(3)
_IM2COL_BYTES = 1 << 19  # The size to aim at for one chunk of the im2col matrix.
_FEWEST_POINTS = 256  # The least number of columns in a chunk, however large that makes it.
_UNSIGNED = np.uint64  # Indices that cannot be negative let the loops be vectorised.


@kernel
def _result_shape(shape: Ints, channels: int, window: Ints, geometry: tuple[Ints, ...]) -> Ints:
    """Return the output's shape. This is ``windows.output_lengths`` at run time."""
    stride, padding, dilation = geometry
    result = tuple_setitem(shape, 1, channels)
    for axis in range(len(window)):
        reach = dilation[axis] * (window[axis] - 1) + 1
        length = (shape[axis + 2] + 2 * padding[axis] - reach) // stride[axis] + 1
        if shape[axis + 2] == 0 and padding[axis] == 0:  # A rank's block may be empty.
            length = 0
        elif length < 1:
            raise ValueError("The window is larger than the padded input.")
        result = tuple_setitem(result, axis + 2, length)
    return result


@kernel
def _product(lengths: Ints) -> int:
    total = 1
    for length in lengths:
        total *= length
    return total


@kernel
def _im2col_table(
    inputs: Ints, outputs: Ints, window: Ints, geometry: tuple[Ints, ...], first: int, count: int
) -> Array:
    """List the copies that fill one channel's im2col matrix, for ``count`` points from ``first``.

    ``inputs`` and ``outputs`` are the spatial shapes. Each row of the result describes a run along
    the last axis, as (tap, first column, first index into the flattened input, length). Columns
    count from ``first``, and a run reads the input in steps of the last axis's stride. Entries that
    come from the padding are in no run.

    For the input ``[a, b, c, d]``, a window of 3 and a padding of 1::

        im2col matrix        table
        tap 0:  0 a b c      (0, 1, 0, 3)
        tap 1:  a b c d      (1, 0, 0, 4)
        tap 2:  b c d 0      (2, 0, 1, 3)
    """
    stride, padding, dilation = geometry
    last = len(window) - 1
    taps = _product(window)
    # A line is the set of outputs that differ only on the last axis.
    lines = range(first // outputs[last], (first + count - 1) // outputs[last] + 1)
    table = np.empty((taps * len(lines), 4), np.int64)
    rows = 0
    for tap in range(taps):
        # On the last axis, this tap of output k reads input k * stride + shift.
        shift = tap % window[last] * dilation[last] - padding[last]
        for line in lines:
            # Keep the outputs low..high of the line, which are in the chunk and read no padding.
            begin = line * outputs[last] - first
            low = max(0, -(shift // stride[last]), -begin)
            high = min(outputs[last], (inputs[last] - 1 - shift) // stride[last] + 1, count - begin)
            inside = low < high
            source = low * stride[last] + shift

            # Add the offsets of the other axes, by unravelling the tap's and the line's numbers.
            step = inputs[last]
            tap_rest = tap // window[last]
            line_rest = line
            for axis in range(last - 1, -1, -1):
                at = line_rest % outputs[axis] * stride[axis] - padding[axis]
                at += tap_rest % window[axis] * dilation[axis]
                inside &= 0 <= at < inputs[axis]
                source += at * step
                step *= inputs[axis]
                tap_rest //= window[axis]
                line_rest //= outputs[axis]
            if inside:
                table[rows, 0] = tap
                table[rows, 1] = begin + low
                table[rows, 2] = source
                table[rows, 3] = high - low
                rows += 1
    return table[:rows]


@kernel
def _copy(to: Array, at: int, data: Array, start: int, count: int) -> None:
    """Do ``to[:, at : at + count] = data[:, start : start + count]``."""
    for row in range(len(to)):
        for k in range(_UNSIGNED(count)):
            to[row, _UNSIGNED(at) + k] = data[row, _UNSIGNED(start) + k]


@kernel
def _multiply(
    target: int, x: Array, w: Array, y: Array, table: Array, stride: int, first: int, points: int
) -> None:
    """Do the matrix products for one chunk: the ``points`` outputs from ``first`` on.

    ``x`` is (samples, channels, inputs), ``w`` is (groups, filters, channels · taps), and ``y`` is
    (samples, filters, outputs). Each group of a sample counts as a sample. ``target`` says which of
    the three is written::

        _OUTPUT    y  = w @ im2col(x)
        _INPUT     x += col2im(w.T @ y)
        _WEIGHTS   w += y @ im2col(x).T
    """
    channels = x.shape[1]
    taps = w.shape[2] // channels
    whole = points == y.shape[2]  # With only one chunk, y is used in place.
    columns = np.zeros((channels * taps, points), x.dtype)  # The padding's entries stay zero.
    flat = columns.reshape(-1)
    product = np.empty_like(w[0])
    piece = np.empty((y.shape[1], points), x.dtype)
    for sample in range(len(x)):
        image = x[sample].reshape(-1)
        filters = w[sample % len(w)]
        if whole:
            piece = y[sample]
        elif target != _OUTPUT:
            _copy(piece, 0, y[sample], first, points)
        if target == _INPUT:
            np.dot(filters.T, piece, columns)
        for channel in range(channels):
            for row in range(len(table)):
                to = _UNSIGNED((channel * taps + table[row, 0]) * points + table[row, 1])
                at = _UNSIGNED(channel * x.shape[2] + table[row, 2])
                length = _UNSIGNED(table[row, 3])
                # A stride of 1 has loops of its own, so that they can be vectorised.
                if target == _INPUT and stride == 1:
                    for k in range(length):
                        image[at + k] += flat[to + k]
                elif target == _INPUT:
                    for k in range(length):
                        image[at + k * _UNSIGNED(stride)] += flat[to + k]
                elif stride == 1:
                    for k in range(length):
                        flat[to + k] = image[at + k]
                else:
                    for k in range(length):
                        flat[to + k] = image[at + k * _UNSIGNED(stride)]
        if target == _OUTPUT:
            np.dot(filters, columns, piece)
            if not whole:
                _copy(y[sample], first, piece, 0, points)
        elif target == _WEIGHTS:
            np.dot(piece, columns.T, product)
            for row in range(len(filters)):
                for k in range(filters.shape[1]):
                    filters[row, k] += product[row, k]


@kernel
def _convolve(
    target: int, x: Array, w: Array, y: Array, geometry: tuple[Ints, ...], groups: int
) -> None:
    """Compute the array that ``target`` names from the other two, chunk by chunk."""
    if len(w) and (x.shape[1] != w.shape[1] * groups or len(w) % groups):
        raise ValueError("The input, the filters and the groups do not fit in their channels.")
    if x.size and w.size:
        points = _product(y.shape[2:])
        samples = len(x) * groups
        x3 = x.reshape(samples, w.shape[1], -1)
        y3 = y.reshape(samples, -1, points)
        w3 = w.reshape(groups, len(w) // groups, -1)
        step = max(_FEWEST_POINTS, _IM2COL_BYTES // (w3.shape[2] * x.itemsize))
        for first in range(0, points, step):
            count = min(step, points - first)
            table = _im2col_table(x.shape[2:], y.shape[2:], w.shape[2:], geometry, first, count)
            _multiply(target, x3, w3, y3, table, geometry[0][-1], first, count)
    elif target == _OUTPUT:
        y.reshape(y.size)[:] = 0


@kernel
def convolve(x: Array, w: Array, geometry: tuple[Ints, ...], groups: int) -> Array:
    """Return the convolution of ``x`` with the filters ``w``."""
    y = np.empty(_result_shape(x.shape, len(w), w.shape[2:], geometry), x.dtype)
    _convolve(_OUTPUT, x, w, y, geometry, groups)
    return y


@kernel
def convolve_to_input(
    like: Array, w: Array, y: Array, geometry: tuple[Ints, ...], groups: int
) -> Array:
    """Return the gradient for an input shaped as ``like``, given the output's gradient ``y``."""
    x = np.zeros(like.shape, like.dtype)
    _convolve(_INPUT, x, w, y, geometry, groups)
    return x


@kernel
def convolve_to_weights(
    x: Array, like: Array, y: Array, geometry: tuple[Ints, ...], groups: int
) -> Array:
    """Return the gradient for filters shaped as ``like``, given the output's gradient ``y``."""
    w = np.zeros(like.shape, like.dtype)
    _convolve(_WEIGHTS, x, w, y, geometry, groups)
    return w


@kernel
def find_maxima(x: Array, window: Ints, geometry: tuple[Ints, ...]) -> Array:
    """Return the index of each window's first maximum in its flattened channel.

    A NaN beats every number. For ``[1, 3, 2, 2]`` in windows of 2, the result is ``[1, 2]``.
    """
    shape = _result_shape(x.shape, x.shape[1], window, geometry)
    stride = geometry[0]
    taps = _product(window)
    points = _product(shape[2:])
    if not points:
        return np.empty(shape, np.int32)

    # sources[tap, point] is the index of the input that the tap reads, or -1 in the padding.
    table = _im2col_table(x.shape[2:], shape[2:], window, geometry, 0, points)
    sources = np.full((taps, points), -1, np.int32)
    for row in range(len(table)):
        for k in range(table[row, 3]):
            sources[table[row, 0], table[row, 1] + k] = table[row, 2] + k * stride[-1]

    # Let a tap in the padding read its window's first real entry, which cannot change the result.
    for point in range(points):
        inside = -1
        for tap in range(taps - 1, -1, -1):
            if sources[tap, point] >= 0:
                inside = sources[tap, point]
        if inside < 0:
            raise ValueError("A pooling window lies wholly in the padding.")
        for tap in range(taps):
            if sources[tap, point] < 0:
                sources[tap, point] = inside

    planes = len(x) * x.shape[1]
    indices = np.empty((planes, points), np.int32)
    best, values = np.empty(points, x.dtype), np.empty(points, x.dtype)
    images = x.reshape(planes, x.size // max(planes, 1))
    for plane in range(planes):
        image, found = images[plane], indices[plane]
        for point in range(points):
            found[point] = sources[0, point]
            best[point] = image[_UNSIGNED(sources[0, point])]
        for tap in range(1, taps):
            places = sources[tap]
            for point in range(points):
                values[point] = image[_UNSIGNED(places[point])]
            # With the gather apart, and all four reads before the choice, this loop is vectorised.
            # Otherwise it has branches, which the data makes unpredictable.
            for point in range(points):
                value, place = values[point], places[point]
                old_value, old_place = best[point], found[point]
                wins = (value > old_value) | ((value != value) & (old_value == old_value))
                best[point] = value if wins else old_value
                found[point] = place if wins else old_place
    return indices.reshape(shape)


@kernel
def take(x: Array, indices: Array) -> Array:
    """Return the entries of each flattened channel of ``x`` at that channel's ``indices``."""
    planes = max(len(x) * x.shape[1], 1)
    images = x.reshape(planes, x.size // planes)
    found = indices.reshape(planes, indices.size // planes)
    result = np.empty(found.shape, x.dtype)
    for plane in range(planes):
        for point in range(found.shape[1]):
            result[plane, point] = images[plane, _UNSIGNED(found[plane, point])]
    return result.reshape(indices.shape)


@kernel
def put(y: Array, indices: Array, like: Array) -> Array:
    """Add ``y`` at ``indices`` into zeros shaped as ``like``. This is the adjoint of ``take``."""
    planes = max(len(y) * y.shape[1], 1)
    values = y.reshape(planes, y.size // planes)
    found = indices.reshape(planes, y.size // planes)
    result = np.zeros((planes, like.size // planes), y.dtype)
    for plane in range(planes):
        for point in range(found.shape[1]):
            result[plane, _UNSIGNED(found[plane, point])] += values[plane, point]
    return result.reshape(like.shape)
