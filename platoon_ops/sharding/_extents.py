"""Index arithmetic for one axis of a distributed tensor.

The *extents* of an axis are a matrix with a row ``(start, stop)`` for each block along it. An axis
of length 7 in three blocks has the extents ``[[0, 3], [3, 5], [5, 7]]``. A rank's *position* is
its row in that matrix, or -1 if it holds no block.

Call these kernels through ``eval_or_apply``, so that they work on symbolic lengths too. Arguments
annotated as ``Scalar``, ``Vector`` or ``Matrix`` may be symbolic; the others are fixed settings.
"""

import numpy as np
from numba.extending import register_jitable

from platoon_ops.nn.windows import count_windows
from platoon_ops.ops.numba_op import kernel
from platoon_ops.ops.shape_kernels import Matrix, Reals, Scalar, ShapeMismatch, Vector

#: The interpolation rules of ``upsample``. ALIGNED is linear with ``align_corners=True``.
NEAREST, LINEAR, ALIGNED = range(3)


@kernel
def balanced(length: Scalar, count: int) -> Matrix:
    """Return the extents of ``count`` near-equal blocks, the longer ones first."""
    size, remainder = divmod(length.item(), count)
    extents = np.empty((count, 2), np.int64)
    for index in range(count):
        extents[index, 0] = index * size + min(index, remainder)
        extents[index, 1] = (index + 1) * size + min(index + 1, remainder)
    return extents


@kernel
def same_length(first: Scalar, second: Scalar, template: str) -> Scalar:
    """Return the length if both are equal, or else raise the error message ``template``."""
    if first.item() != second.item():
        raise ShapeMismatch(template, first.item(), second.item())
    return np.array(first.item())


@kernel
def times(first: Scalar, second: Scalar) -> Scalar:
    """Return the product of two lengths."""
    return np.array(first.item() * second.item())


@kernel
def per_group(length: Scalar, groups: int) -> Scalar:
    """Return the number of filters in each group of a grouped convolution."""
    if length.item() % groups:
        raise ShapeMismatch("{} filters do not fall into {} groups.", length.item(), groups)
    return np.array(length.item() // groups)


@kernel
def scaled(extents: Matrix, factor: Scalar) -> Matrix:
    """Return the extents after each entry of the axis has become ``factor`` entries."""
    return extents * factor.item()


@kernel
def of_blocks(shapes: Matrix, ranks_at: Matrix, axis: int) -> tuple[Scalar, Matrix]:
    """Return an axis's length and extents, given the shape of each rank's block.

    ``ranks_at[i]`` lists the ranks at position ``i``, whose blocks must be equally long on this
    axis. On a 2 x 2 grid, ``ranks_at`` is ``[[0, 1], [2, 3]]`` for axis 0. If those ranks have
    4, 4, 1 and 1 rows, the length is 5 and the extents are ``[[0, 4], [4, 5]]``.
    """
    extents = np.empty((len(ranks_at), 2), np.int64)
    total = 0
    for index in range(len(ranks_at)):
        first = ranks_at[index, 0]
        length = shapes[first, axis]
        for rank in ranks_at[index]:
            if shapes[rank, axis] != length:
                raise ShapeMismatch(
                    "Blocks at one position of the grid must agree on the length of axis {}, but "
                    "rank {} has length {} and rank {} has length {}.",
                    axis, first, length, rank, shapes[rank, axis],
                )  # fmt: skip
        extents[index, 0] = total
        total += length
        extents[index, 1] = total
    return np.array(total), extents


@kernel
def with_empty_blocks(extents: Matrix, count: int) -> Matrix:
    """Return the extents with ``count`` more blocks after the last, which are empty."""
    result = np.full((len(extents) + count, 2), extents[-1, 1])
    for index in range(len(extents)):
        result[index, 0], result[index, 1] = extents[index, 0], extents[index, 1]
    return result


@kernel
def common_length(extents: Matrix, axis: int) -> Scalar:
    """Return the length that all blocks have, or raise an error if they differ."""
    length = extents[0, 1] - extents[0, 0]
    for index in range(len(extents)):
        if extents[index, 1] - extents[index, 0] != length:
            raise ShapeMismatch(
                "Blocks of lengths {} and {} on axis {} cannot be summed.",
                length, extents[index, 1] - extents[index, 0], axis,
            )  # fmt: skip
    return np.array(length)


@kernel
def check_block(length: Scalar, extents: Matrix, position: Scalar, axis: int) -> Scalar:
    """Raise an error unless this rank's block has the length that the extents give it."""
    at = position.item()
    wanted = extents[at, 1] - extents[at, 0] if at >= 0 else 0
    if length.item() != wanted:
        raise ShapeMismatch(
            "This rank's block has length {} on axis {}, where its place in the tensor has {}.",
            length.item(), axis, wanted,
        )  # fmt: skip
    return np.array(wanted)


@kernel
def widened(extents: Matrix, before: int, after: int) -> Matrix:
    """Return the extents with a halo added to each block. Negative widths crop the blocks.

    With a halo of 1 on both sides, ``[[0, 3], [3, 5]]`` becomes ``[[-1, 4], [2, 6]]``.
    """
    result = np.empty_like(extents)
    for index in range(len(extents)):
        result[index, 0] = extents[index, 0] - before
        result[index, 1] = max(extents[index, 1] + after, result[index, 0])
    return result


@kernel
def padded(extents: Matrix, before: int, after: int) -> tuple[Scalar, Matrix, Matrix]:
    """Pad the whole axis, by growing its first and last blocks. Negative widths crop it.

    Return the new length, the new extents, and the same extents in the indices of the unpadded
    axis. Padding ``[[0, 3], [3, 5]]`` by 1 on both sides gives the length 7, ``[[0, 4], [4, 7]]``
    and ``[[-1, 3], [3, 6]]``.
    """
    length = extents[-1, 1] + before + after
    if length < 0:
        raise ShapeMismatch(
            "pad: {} and {} leave less than nothing of {}.", before, after, extents[-1, 1]
        )
    result = np.empty_like(extents)
    for index in range(len(extents)):
        for edge in range(2):
            result[index, edge] = min(max(extents[index, edge] + before, 0), length)
    result[0, 0] = 0
    result[-1, 1] = length
    return np.array(length), result, result - before


@kernel
def window_count(
    length: Scalar, window: Scalar, stride: int, padding: int, dilation: int
) -> Scalar:
    """Return the output length of a convolution or pooling: the number of windows that fit."""
    count = count_windows(length.item(), window.item(), stride, padding, dilation)
    if count < 1:
        raise ShapeMismatch(
            "A window that reaches over {} is larger than the padded input, of length {}.",
            dilation * (window.item() - 1) + 1, length.item() + 2 * padding,
        )  # fmt: skip
    return np.array(count)


@kernel
def under_windows(
    extents: Matrix, window: Scalar, stride: int, padding: int, dilation: int
) -> Matrix:
    """Return the range of inputs that each block of outputs reads: its receptive field.

    With a window of 3, a stride of 1 and a padding of 1, the outputs ``[[0, 2], [2, 4]]`` read the
    inputs ``[[-1, 3], [1, 5]]``. Indices beyond the ends are padding. An empty block reads nothing.
    """
    result = np.zeros_like(extents)
    for index in range(len(extents)):
        if extents[index, 0] < extents[index, 1]:
            result[index, 0] = extents[index, 0] * stride - padding
            last = (extents[index, 1] - 1) * stride - padding
            result[index, 1] = last + dilation * (window.item() - 1) + 1
    return result


@kernel
def indices(extents: Matrix, position: Scalar) -> Vector:
    """Return the indices of the whole axis that the block at ``position`` covers."""
    at = position.item()
    return np.arange(extents[at, 0], extents[at, 1]) if at >= 0 else np.arange(0, 0)


@kernel
def owner(ranks: Vector, extents: Matrix, point: Scalar, axis: int) -> Vector:
    """Keep those ranks of a grid whose block on its first axis contains the index ``point``.

    ``ranks`` is the grid flattened in row-major order, and so is the result, which has one axis
    less. For the 2 x 2 grid ``[0, 1, 2, 3]`` with the extents ``[[0, 3], [3, 5]]``, the point 4
    leaves ``[2, 3]``. Applying this to each axis in turn leaves one rank.
    """
    length = extents[-1, 1]
    size = len(ranks) // len(extents)
    if not -length <= point.item() < length:
        raise ShapeMismatch("Axis {} has length {}, so no index {}.", axis, length, point.item())
    at = 0
    while extents[at, 1] <= point.item() % length:
        at += 1
    return ranks[at * size : (at + 1) * size].copy()


@kernel
def upsampled_length(length: Scalar, scale: float) -> Scalar:
    """Return the length times the scale factor, rounded down."""
    return np.array(int(length.item() * scale))


@register_jitable
def _sources(at: int, old: int, new: int, rule: int, scale: float) -> tuple[int, int, float]:
    """Return the two inputs between which output ``at`` lies, and the second one's weight.

    The axis is resampled from length ``old`` to ``new``. ``scale`` is the user's scale factor, or 0
    if they gave a size.
    """
    if not old:
        raise ShapeMismatch("An axis of length 0 cannot be upsampled to {}.", new)
    if rule == NEAREST:
        return at * old // new, at * old // new, 0.0
    if rule == ALIGNED:
        place = at * (old - 1) / max(new - 1, 1)
    else:
        place = max(0.0, (at + 0.5) * (1 / scale if scale else old / new) - 0.5)
    low = min(int(place), old - 1)
    return low, min(low + 1, old - 1), place - low


@kernel
def samples(
    extents: Matrix, length: Scalar, position: Scalar, rule: int, scale: float
) -> tuple[Matrix, Vector, Vector, Reals]:
    """Work out which inputs an upsampled axis reads, given its extents and the input's length.

    Return the range of inputs that each block of outputs reads, and three vectors with an entry for
    each of this rank's outputs: the lower input, the upper input, and the upper one's weight. Those
    two indices count from the start of this rank's range.

    Linear upsampling from length 2 to the extents ``[[0, 2], [2, 4]]`` gives, at position 0, the
    ranges ``[[0, 2], [0, 2]]``, lower ``[0, 0]``, upper ``[1, 1]`` and weights ``[0, 0.25]``.
    """
    old, new = length.item(), extents[-1, 1]
    needs = np.zeros_like(extents)
    for index in range(len(extents)):
        if extents[index, 0] < extents[index, 1]:
            needs[index, 0] = _sources(extents[index, 0], old, new, rule, scale)[0]
            needs[index, 1] = _sources(extents[index, 1] - 1, old, new, rule, scale)[1] + 1

    at = position.item()
    count = extents[at, 1] - extents[at, 0] if at >= 0 else 0
    lower = np.empty(count, np.int64)
    upper = np.empty(count, np.int64)
    weights = np.empty(count)
    for index in range(count):
        low, high, weights[index] = _sources(extents[at, 0] + index, old, new, rule, scale)
        lower[index] = low - needs[at, 0]
        upper[index] = high - needs[at, 0]
    return needs, lower, upper, weights


@kernel
def sliced(extents: Matrix, start: Scalar, count: Scalar, step: Scalar) -> Matrix:
    """Return the extents of the ``count`` entries ``x[start::step]``, where each one stays put.

    For ``x[1:-1]``, the extents ``[[0, 3], [3, 5]]`` become ``[[0, 2], [2, 3]]``.
    """
    result = np.empty_like(extents)
    for index in range(len(extents)):
        for edge in range(2):
            taken_before = -((start.item() - extents[index, edge]) // step.item())
            result[index, edge] = min(max(taken_before, 0), count.item())
    return result


@kernel
def under_slice(extents: Matrix, start: Scalar, step: Scalar) -> Matrix:
    """Return the range of ``x`` that each block of ``x[start::step]`` reads."""
    result = np.zeros_like(extents)
    for index in range(len(extents)):
        if extents[index, 0] < extents[index, 1]:
            result[index, 0] = start.item() + extents[index, 0] * step.item()
            result[index, 1] = start.item() + (extents[index, 1] - 1) * step.item() + 1
    return result


@kernel
def overlap(outer: Matrix, inner: Matrix, position: Scalar) -> Vector:
    """Return the start and stop of what two blocks share, counted within the outer one."""
    low, high = outer[position.item(), 0], outer[position.item(), 1]
    result = np.empty(2, np.int64)
    for edge in range(2):
        result[edge] = min(max(inner[position.item(), edge], low), high) - low
    return result


@kernel
def hull(first: Matrix, second: Matrix) -> Matrix:
    """Return the smallest blocks that contain those of both. An empty block needs no room."""
    result = first.copy()
    for index in range(len(first)):
        start, stop = second[index, 0], second[index, 1]
        if start < stop:
            if first[index, 0] < first[index, 1]:
                start, stop = min(start, first[index, 0]), max(stop, first[index, 1])
            result[index, 0], result[index, 1] = start, stop
    return result


@kernel
def of_sizes(sizes: Vector) -> Matrix:
    """Return the extents of consecutive blocks of these lengths."""
    extents = np.empty((len(sizes), 2), np.int64)
    total = 0
    for index in range(len(sizes)):
        extents[index, 0] = total
        total += sizes[index]
        extents[index, 1] = total
    return extents


@kernel
def at_index(extents: Matrix, length: Scalar, index: Scalar) -> Matrix:
    """Return the window of the one entry ``x[index]``, for every block."""
    at, n = index.item(), length.item()
    if not -n <= at < n:
        raise IndexError("An index is out of bounds for the axis that is split.")
    result = np.empty_like(extents)
    for row in range(len(extents)):
        result[row, 0], result[row, 1] = at % n, at % n + 1
    return result


@kernel
def same_lengths(pairs: Vector) -> Scalar:
    """Raise an error unless the first length equals the second, the third the fourth, and so on."""
    for index in range(0, len(pairs), 2):
        if pairs[index] != pairs[index + 1]:
            raise ShapeMismatch(
                "Two operands do not fit: one has the length {} where the other has {}.",
                pairs[index], pairs[index + 1],
            )  # fmt: skip
    return np.array(0)


@kernel
def touching_windows(
    extents: Matrix, count: Scalar, window: Scalar, stride: int, padding: int, dilation: int
) -> Matrix:
    """Return, for each block of inputs, the range of the ``count`` outputs that read any of it."""
    reach = dilation * (window.item() - 1) + 1
    result = np.zeros_like(extents)
    for index in range(len(extents)):
        first = max(0, -((reach - 1 - padding - extents[index, 0]) // stride))
        stop = min(count.item(), (extents[index, 1] - 1 + padding) // stride + 1)
        if extents[index, 0] < extents[index, 1] and first < stop:
            result[index, 0], result[index, 1] = first, stop
    return result


@kernel
def of_sorted_index(extents: Matrix, index: Vector) -> Matrix:
    """Return the extents of the runs of a sorted index that point into each block."""
    return np.searchsorted(index, extents.copy().ravel()).reshape(extents.shape)


@kernel
def under_sorted_index(extents: Matrix, index: Vector) -> Matrix:
    """Return the window of a table into which each block of a sorted index points."""
    windows = np.zeros(extents.shape, np.int64)
    for row in range(len(extents)):
        if extents[row, 0] < extents[row, 1]:
            windows[row, 0] = index[extents[row, 0]]
            windows[row, 1] = index[extents[row, 1] - 1] + 1
    return windows
