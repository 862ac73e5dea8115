"""Boxes of an array, and cutting an array into pieces that bound the memory in use."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

Box = tuple[slice, ...]  #: A start and a stop on each axis.

#: The most that is read, written or sent at a time. A piece should stay in the processor's cache
#: from one of those steps to the next.
PIECE_BYTES = 2 << 20


def whole_box(shape: Sequence[int]) -> Box:
    return tuple(slice(0, length) for length in shape)


def to_edges(box: Box) -> list[list[int]]:
    """Return a box in a form that JSON and arrays can hold."""
    return [[part.start, part.stop] for part in box]


def from_edges(edges: Sequence[Sequence[int]]) -> Box:
    return tuple(slice(start, stop) for start, stop in edges)


def from_table(table: np.ndarray) -> list[Box]:
    """Return a box for each row of start, stop, start, stop, and so on."""
    return [from_edges(row.reshape(-1, 2).tolist()) for row in table]


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in box)


def size_of(box: Box) -> int:
    return math.prod(shape_of(box))


def overlap(first: Box, second: Box) -> Box | None:
    """Return the box that lies in both, or None if it is empty."""
    common = tuple(
        slice(max(a.start, b.start), min(a.stop, b.stop))
        for a, b in zip(first, second, strict=True)
    )
    return common if all(part.start < part.stop for part in common) else None


def relative(box: Box, outer: Box) -> Box:
    """Return ``box`` in the coordinates of an array that holds just the box ``outer``."""
    return tuple(
        slice(a.start - b.start, a.stop - b.start) for a, b in zip(box, outer, strict=True)
    )


def absolute(box: Box, outer: Box) -> Box:
    """Undo :func:`relative`."""
    return tuple(
        slice(a.start + b.start, a.stop + b.start) for a, b in zip(box, outer, strict=True)
    )


def view(array: np.ndarray, box: Box) -> np.ndarray:
    """Return ``array[box]``. It is a view even if the array has no axes."""
    return array[box] if box else array


def shaped(buffer: np.ndarray, box: Box, dtype: np.dtype) -> np.ndarray:
    """Return the start of a buffer of bytes as an array of the box's shape."""
    return buffer[: size_of(box) * dtype.itemsize].view(dtype).reshape(shape_of(box))


def first_index(shape: Sequence[int], box: Box) -> int:
    """Return the flat index, in C order, of a box's first entry."""
    index = 0
    for part, length in zip(box, shape, strict=True):
        index = index * length + part.start
    return index


def runs(shape: Sequence[int], box: Box) -> tuple[Iterator[int], int]:
    """Return the flat indices at which a box's contiguous runs start, and their common length.

    In an array of shape (5, 4), the box ``[1:3, 1:4]`` has runs of 3 entries, from 5 and from 9.
    """
    if not size_of(box):
        return iter([]), 0
    if not shape:
        return iter([0]), 1
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    # A run goes along the last axis of which the box has only a part, and over all later axes.
    last = max((k for k, length in enumerate(shape_of(box)) if length < shape[k]), default=0)
    steps = [
        range(part.start * stride, part.stop * stride, stride)
        for part, stride in zip(box[:last], strides, strict=False)
    ]

    # This is lazy, since ``product`` makes tuples of its arguments at once.
    def starts() -> Iterator[int]:
        yield from map(sum, itertools.product(*steps, [box[last].start * strides[last]]))

    return starts(), size_of(box[last:])


def pieces(shape: Sequence[int], dtype: np.dtype, box: Box | None = None) -> Iterator[Box]:
    """Yield, in C order, the contiguous pieces of an array that cover ``box``, or all of it.

    If a piece had room for 8 entries::

        shape     box          pieces
        (5, 4)    all          [0:2, 0:4]  [2:4, 0:4]  [4:5, 0:4]
        (5, 4)    [1:4, 2:3]   [1:3, 0:4]  [3:4, 0:4]
        (2, 20)   [0:2, 5:15]  [0:1, 5:13]  [0:1, 13:15]  [1:2, 5:13]  [1:2, 13:15]
    """
    box = whole_box(shape) if box is None else box
    if not size_of(box):
        return
    if not shape:
        yield ()
        return
    rows = box[0]
    rows_in_piece = PIECE_BYTES // (math.prod(shape[1:]) * dtype.itemsize)
    if rows_in_piece:
        for start in range(rows.start, rows.stop, rows_in_piece):
            yield slice(start, min(start + rows_in_piece, rows.stop)), *whole_box(shape[1:])
    else:
        for row in range(rows.start, rows.stop):
            for rest in pieces(shape[1:], dtype, box[1:]):
                yield slice(row, row + 1), *rest
