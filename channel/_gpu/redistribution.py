"""The lowering of a redistribution: an uneven all-to-all of the pieces in which boxes meet.

:mod:`channel._core.boxes` describes the table of boxes.
"""

import itertools
import math
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import numpy as np

from channel._core.boxes import OVERLAPS, PERIODS, Span, box_word, meeting_shifts, read_box
from channel._core.kinds import Kind
from channel._gpu.lowering import Array, ArrayType, Lowering, Sizes
from channel._runtime.callsites import CallSite


class _Piece(NamedTuple):
    """Where two boxes meet, as an index into the sender's array and one into the receiver's."""

    source: tuple[slice, ...]
    target: tuple[slice, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(each.stop - each.start for each in self.source)


def _meetings(source: Span, target: Span, period: int) -> list[tuple[slice, slice]]:
    """Where two spans of one axis meet. On a periodic axis they may do so several times."""
    (low, high), (start, stop) = source, target
    meetings = []
    for shift in meeting_shifts(source, target, period):
        begin, end = max(low + shift, start), min(high + shift, stop)
        in_source = slice(begin - shift - low, end - shift - low)
        meetings.append((in_source, slice(begin - start, end - start)))
    return meetings


def _written(array: Array, index: tuple[slice, ...], value: Array) -> Array:
    if hasattr(array, "at"):  # JAX's arrays are immutable.
        return array.at[index].set(value)
    array[index] = value
    return array


class Redistribution(Lowering):
    """One flat operand holds the pieces for all other ranks. A rank's own pieces do not travel."""

    def __init__(self, site: CallSite, inputs: Sequence[ArrayType], sizes: Sequence[Sizes]) -> None:
        super().__init__(site, inputs, sizes)
        (x,), (table,) = inputs, sizes
        assert table is not None
        self._table = table.tolist()
        self._whole_axes = x.shape[self._table[0] :]
        self._others = [rank for rank in range(site.size) if rank != site.rank]
        entries = np.zeros((site.size, site.size), np.int64)
        for sender, receiver in itertools.permutations(range(site.size), 2):
            entries[sender, receiver] = sum(map(self._entries, self._pieces(sender, receiver)))
        self.kind = Kind.ALL_TO_ALL
        self.operands = [ArrayType((int(entries[site.rank].sum()),), x.dtype)]
        self.sizes = [entries.ravel()]

    def _pieces(self, sender: int, receiver: int) -> list[_Piece]:
        table, size, side = self._table, self._site.size, self._site.exchange.side
        ndim = table[0]
        source, target = (ndim, size, side, sender), (ndim, size, 1 - side, receiver)
        if table[box_word(*source)] != table[box_word(*target)]:  # Their replica groups.
            return []
        periods = table[PERIODS : PERIODS + ndim]
        axes = map(_meetings, read_box(table, *source), read_box(table, *target), periods)
        return [
            _Piece(tuple(each for each, _ in meetings), tuple(each for _, each in meetings))
            for meetings in itertools.product(*axes)
        ]

    def _entries(self, piece: _Piece) -> int:
        return math.prod(piece.shape + self._whole_axes)

    def pack(self, xp: ModuleType, inputs: Sequence[Array]) -> list[Array]:
        (x,) = inputs
        parts = [
            x[piece.source].reshape(-1)
            for rank in self._others
            for piece in self._pieces(self._site.rank, rank)
        ]
        return [xp.concatenate(parts) if parts else xp.zeros(0, x.dtype)]

    def unpack(
        self, xp: ModuleType, results: Sequence[Array], inputs: Sequence[Array]
    ) -> list[Array]:
        (x,), (flat,), me = inputs, results, self._site.rank
        arrivals = [(piece, x[piece.source]) for piece in self._pieces(me, me)]
        at = 0
        for rank in self._others:
            for piece in self._pieces(rank, me):
                part = flat[at : at + self._entries(piece)]
                arrivals.append((piece, part.reshape(piece.shape + self._whole_axes)))
                at += self._entries(piece)
        senders_overlap = self._table[OVERLAPS + self._site.exchange.side]
        (result,) = self._zeros(xp)
        for piece, part in arrivals:
            if senders_overlap:
                part = result[piece.target] + part
            result = _written(result, piece.target, part)
        return [result]
