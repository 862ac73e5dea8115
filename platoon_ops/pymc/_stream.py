"""When the draws of running chains are written to disk."""

import contextlib
import time
import warnings
from collections.abc import Iterator, Sequence

from platoon_ops._compat.supervisor import DrawsFrom
from platoon_ops.pymc._store import BlockWriter, ChainWriter, Store

_SHORTEST_PAUSE_SECONDS = 1
#: A pause is this many times as long as the write before it, which bounds what writing costs.
_PAUSE_PER_WRITE = 20


class _Pace:
    """Spaces out a kind of write. After a failure it warns, and no other is due."""

    def __init__(self) -> None:
        self._next = 0.0
        self._is_first = True
        self.has_failed = False

    def is_due(self) -> bool:
        return not self.has_failed and time.monotonic() > self._next

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        except Exception as error:  # A full disk must not cost the draws in memory.
            self.has_failed = True
            warnings.warn(f"Sampling goes on, but streaming has failed: {error!r}", stacklevel=1)
        # The first write creates the arrays, and says nothing of what the next will take.
        seconds = 0 if self._is_first else time.monotonic() - started
        self._is_first = False
        self._next = time.monotonic() + max(_SHORTEST_PAUSE_SECONDS, _PAUSE_PER_WRITE * seconds)


class ChainStream:
    """Writes the variables in ``names``, and the statistics, of one chain."""

    def __init__(self, store: Store, chain: int, draws: int, names: Sequence[str]) -> None:
        self._writer = ChainWriter(store, chain, draws, names)
        self._pace = _Pace()

    @property
    def length(self) -> int:
        """The number of draws that are on disk."""
        return self._writer.length

    def write(self, draws_from: DrawsFrom, has_ended: bool) -> None:
        if self._pace.is_due() or (has_ended and not self._pace.has_failed):
            with self._pace.writing():
                if (tree := draws_from(self.length)) is not None:
                    self._writer.append(tree)


class BlockStream:
    """On rank 0, follows the chains' stores with the top level."""

    def __init__(self, store: Store, side_by_side: int, draws: int) -> None:
        self._writer = BlockWriter(store, side_by_side, draws)
        self._pace = _Pace()

    def write(self, stored: Sequence[int]) -> None:
        if self._pace.is_due() and self._writer.is_behind(stored):
            with self._pace.writing():
                self._writer.update(stored)
