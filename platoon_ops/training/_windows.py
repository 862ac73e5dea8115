"""The native code of convolution and pooling, for any number of dimensions.

A convolution is a matrix product with the unfolded windows. They are unfolded a sample at
a time, so that they stay in the cache. A table says which stretch of the input each
stretch of the unfolded matrix is, so only the table knows about dimensions.
"""

import numpy as np
from numba.cpython.unsafe.tuple import tuple_setitem

from platoon_ops.ops.kernel import kernel

Array = np.ndarray
Ints = tuple[int, ...]

_OUTPUT, _INPUT, _WEIGHTS = range(3)
_UNSIGNED = np.uint64  # Indices that cannot be negative let the loops be vectorised.


@kernel
def _result_shape(
    shape: Ints, channels: int, window: Ints, stride: Ints, padding: Ints, dilation: Ints
) -> Ints:
    result = tuple_setitem(shape, 1, channels)
    for axis in range(len(window)):
        reach = dilation[axis] * (window[axis] - 1) + 1
        length = (shape[axis + 2] + 2 * padding[axis] - reach) // stride[axis] + 1
        if length < 1:
            raise ValueError("The window is larger than the padded input.")
        result = tuple_setitem(result, axis + 2, length)
    return result


@kernel
def _stretches(
    inputs: Ints, outputs: Ints, window: Ints, stride: Ints, padding: Ints, dilation: Ints
) -> tuple[Array, int, int]:
    """Rows of (tap, first output, first input, length); and the numbers of taps and outputs."""
    last, taps, points = len(window) - 1, 1, 1
    for axis in range(len(window)):
        taps, points = taps * window[axis], points * outputs[axis]
    table, count = np.empty((taps * points // outputs[last], 4), np.int64), 0
    for tap in range(taps):
        shift = tap % window[last] * dilation[last] - padding[last]
        low = max(0, -(shift // stride[last]))
        high = min(outputs[last], (inputs[last] - 1 - shift) // stride[last] + 1)
        for line in range(points // outputs[last]):
            source, step, inside = low * stride[last] + shift, inputs[last], low < high
            tap_rest, line_rest = tap // window[last], line
            for axis in range(last - 1, -1, -1):
                at = line_rest % outputs[axis] * stride[axis] - padding[axis]
                at += tap_rest % window[axis] * dilation[axis]
                inside &= 0 <= at < inputs[axis]
                source, step = source + at * step, step * inputs[axis]
                tap_rest, line_rest = tap_rest // window[axis], line_rest // outputs[axis]
            if inside:
                table[count, 0], table[count, 1] = tap, line * outputs[last] + low
                table[count, 2], table[count, 3] = source, high - low
                count += 1
    return table[:count], taps, points


@kernel
def _multiply(
    target: int, x: Array, w: Array, y: Array, table: Array, taps: int, stride: int
) -> None:
    """Compute one of x (batch, channels, inputs), w (filters, channels · taps) and y."""
    channels, points = x.shape[1], y.shape[2]
    columns = np.zeros((channels * taps, points), x.dtype)
    flat, product = columns.reshape(-1), np.empty_like(w)
    for sample in range(len(x)):
        image = x[sample].reshape(-1)
        if target == _INPUT:
            np.dot(w.T, y[sample], columns)
        for channel in range(channels):
            for row in range(len(table)):
                to = _UNSIGNED((channel * taps + table[row, 0]) * points + table[row, 1])
                at = _UNSIGNED(channel * x.shape[2] + table[row, 2])
                length = _UNSIGNED(table[row, 3])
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
            np.dot(w, columns, y[sample])
        elif target == _WEIGHTS:
            np.dot(y[sample], columns.T, product)
            for row in range(len(w)):
                for k in range(w.shape[1]):
                    w[row, k] += product[row, k]


@kernel
def _convolve(
    target: int, x: Array, w: Array, y: Array, stride: Ints, padding: Ints, dilation: Ints
) -> None:
    if x.shape[1] != w.shape[1]:
        raise ValueError("The input and the filters differ in their number of channels.")
    if x.size and w.size:
        table, taps, points = _stretches(
            x.shape[2:], y.shape[2:], w.shape[2:], stride, padding, dilation
        )
        x3, w2 = x.reshape(len(x), x.shape[1], -1), w.reshape(len(w), -1)
        _multiply(target, x3, w2, y.reshape(len(y), len(w), points), table, taps, stride[-1])
    elif target == _OUTPUT:
        y.reshape(y.size)[:] = 0


@kernel
def convolve(x: Array, w: Array, stride: Ints, padding: Ints, dilation: Ints) -> Array:
    y = np.empty(_result_shape(x.shape, len(w), w.shape[2:], stride, padding, dilation), x.dtype)
    _convolve(_OUTPUT, x, w, y, stride, padding, dilation)
    return y


@kernel
def convolve_to_input(
    like: Array, w: Array, y: Array, stride: Ints, padding: Ints, dilation: Ints
) -> Array:
    x = np.zeros(like.shape, like.dtype)
    _convolve(_INPUT, x, w, y, stride, padding, dilation)
    return x


@kernel
def convolve_to_weights(
    x: Array, like: Array, y: Array, stride: Ints, padding: Ints, dilation: Ints
) -> Array:
    w = np.zeros(like.shape, like.dtype)
    _convolve(_WEIGHTS, x, w, y, stride, padding, dilation)
    return w


@kernel
def find_maxima(x: Array, window: Ints, stride: Ints, padding: Ints, dilation: Ints) -> Array:
    """Where in its channel each window's first maximum lies. A NaN counts as one."""
    shape = _result_shape(x.shape, x.shape[1], window, stride, padding, dilation)
    table, taps, points = _stretches(x.shape[2:], shape[2:], window, stride, padding, dilation)
    sources = np.full((taps, points), -1, np.int32)
    for row in range(len(table)):
        for k in range(table[row, 3]):
            sources[table[row, 0], table[row, 1] + k] = table[row, 2] + k * stride[-1]
    for point in range(points):  # A tap in the padding repeats one that is not.
        inside = -1
        for tap in range(taps - 1, -1, -1):
            inside = sources[tap, point] if sources[tap, point] >= 0 else inside
        if inside < 0:
            raise ValueError("A pooling window lies wholly in the padding.")
        for tap in range(taps):
            sources[tap, point] = sources[tap, point] if sources[tap, point] >= 0 else inside
    planes = len(x) * x.shape[1]
    places, best = np.empty((planes, points), np.int32), np.empty(points, x.dtype)
    images = x.reshape(planes, x.size // max(planes, 1))
    for plane in range(planes):
        image, found = images[plane], places[plane]
        for tap in range(taps):
            for point in range(points):
                at = sources[tap, point]
                value, old = image[_UNSIGNED(at)], best[point]
                wins = (tap == 0) | (value > old) | (value != value)
                best[point] = value if wins else old
                found[point] = at if wins else found[point]
    return places.reshape(shape)


@kernel
def take(x: Array, places: Array) -> Array:
    planes = max(len(x) * x.shape[1], 1)
    images, found = (
        x.reshape(planes, x.size // planes),
        places.reshape(planes, places.size // planes),
    )
    result = np.empty(found.shape, x.dtype)
    for plane in range(planes):
        for point in range(found.shape[1]):
            result[plane, point] = images[plane, _UNSIGNED(found[plane, point])]
    return result.reshape(places.shape)


@kernel
def put(y: Array, places: Array, like: Array) -> Array:
    planes = max(len(y) * y.shape[1], 1)
    values, found = y.reshape(planes, y.size // planes), places.reshape(planes, y.size // planes)
    result = np.zeros((planes, like.size // planes), y.dtype)
    for plane in range(planes):
        for point in range(found.shape[1]):
            result[plane, _UNSIGNED(found[plane, point])] += values[plane, point]
    return result.reshape(like.shape)
