"""Keeping the ranks in step, also when one of them fails."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from channel import PlatoonError, Worker
from channel.extend import CallSite, Exchange, Kind

EXCHANGE_NAME = "checkpoint"


class Failures:
    """Holds back this rank's first error until all ranks can raise it.

    A rank that raised at once would leave the others waiting in the next collective.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self.error: Exception | None = None

    @contextlib.contextmanager
    def held_back(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.error = self.error or error

    def _describe(self, error: Exception) -> str:
        if isinstance(error, PlatoonError):
            return str(error)
        rank = Worker().global_rank
        if isinstance(error, MemoryError):
            cause = f"rank {rank} ran out of memory (MemoryError: {error})"
        elif isinstance(error, ValueError):
            cause = f"{error} (on rank {rank})"
        else:
            cause = f"{type(error).__name__} on rank {rank}: {error}"
        return f"The checkpoint {self._path} cannot be used: {cause}."

    def raise_on_all(self) -> None:
        """Raise the lowest failing rank's error, if there is one. All ranks call this."""
        worker = Worker()
        failed = worker.all_gather(self.error is not None, name=EXCHANGE_NAME)
        if failed.any():
            text = self.error and self._describe(self.error)
            raise PlatoonError(broadcast_json(text, root=int(failed.argmax()))) from self.error


@contextlib.contextmanager
def together(path: Path) -> Iterator[None]:
    """Run a block that does not communicate. If it fails on any rank, all raise."""
    failures = Failures(path)
    with failures.held_back():
        yield
    failures.raise_on_all()


def broadcast_json(value: Any, root: int = 0) -> Any:
    """Return the root's value, as JSON gives it back."""
    text = json.dumps(value if Worker().global_rank == root else None)
    data = np.frombuffer(text.encode(), np.uint8)
    data = Worker().broadcast(data, root, dynamic_shape=True, name=EXCHANGE_NAME)
    return json.loads(data.tobytes())


def all_gather_each(rows: list[list[int]]) -> list[np.ndarray]:
    """All-gather several lists of integers in one exchange. Each gives a row for each rank."""
    flat = np.array([number for row in rows for number in row], np.int64)
    table = Worker().all_gather(flat, name=EXCHANGE_NAME)
    return np.hsplit(table, np.cumsum([len(row) for row in rows], dtype=int))[:-1]


def call_site(kind: Kind) -> CallSite:
    """Return a call site with the root 0, for ``run_collective``.

    That writes into a buffer of the caller's. The Worker's methods allocate their results, which
    one rank alone could fail to do.
    """
    return CallSite(Exchange.checked(kind, name=EXCHANGE_NAME, root=0))
