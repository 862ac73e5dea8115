"""The table that describes a redistribution: which box of a tensor each rank sends, and receives.

A box is a start and a stop on each axis, and belongs to a replica group. Data flows wherever a
sender's box meets a receiver's box of the same replica group. Where several senders' boxes meet
it, their data adds up, and where none does, the result is zero. Further axes of the array, after
those of the boxes, travel whole.

The table is a vector of integers::

    ndim
    for each of the two sides: whether its boxes overlap each other
    for each axis: its period if it wraps around, or 0
    for each side, for each rank: replica group, start 0, stop 0, start 1, stop 1, ...

The exchange's ``side`` says which side sends, so its adjoint uses the same table.

For example, two ranks hold entries 0-2 and 3-5 of a vector, and each wants a halo of one::

    [1,  0, 1,  0,   0, 0, 3,  0, 3, 6,   0, -1, 4,  0, 2, 7]
"""

from typing import Any

OVERLAPS, PERIODS = 1, 3  #: Where those entries begin.

Span = tuple[int, int]  #: A box's start and stop on one axis.


def box_word(ndim: int, size: int, side: int, rank: int) -> int:
    """Where a rank's box begins in the table."""
    return PERIODS + ndim + (side * size + rank) * (1 + 2 * ndim)


def read_box(table: Any, ndim: int, size: int, side: int, rank: int) -> list[tuple[Any, Any]]:
    """A box's start and stop on each axis. The table and the numbers may be symbolic."""
    first = box_word(ndim, size, side, rank) + 1
    return [(table[first + 2 * axis], table[first + 2 * axis + 1]) for axis in range(ndim)]


def box_shape(table: Any, ndim: int, size: int, side: int, rank: int) -> tuple[Any, ...]:
    return tuple(stop - start for start, stop in read_box(table, ndim, size, side, rank))


def meeting_shifts(source: Span, target: Span, period: int) -> list[int]:
    """The shifts along an axis, in whole periods, after which one span meets another.

    On an axis that is not periodic, the only candidate is 0.
    """
    (low, high), (start, stop) = source, target
    candidates = [0]
    if period:
        first = ((start - high) // period + 1) * period
        candidates = list(range(first, stop - low, period))
    return [shift for shift in candidates if max(low + shift, start) < min(high + shift, stop)]
