"""Turning the native record of spans on and off, and reading it."""

import ctypes
import functools
import time

import numpy as np

from channel._core import abi
from channel._core.abi import STATE
from channel._runtime.topology import Topology

SPAN = np.dtype([(name, np.int64) for name in abi.Span.__annotations__])


def now() -> int:
    """The clock that native code reads, in nanoseconds."""
    return time.clock_gettime_ns(time.CLOCK_MONOTONIC)


class Ring:
    """The latest ``capacity`` spans. Traces that are on at the same time share it."""

    def __init__(self, topology: Topology, capacity: int) -> None:
        self._topology = topology
        # One slot more, for the span that is being written while another thread reads.
        self._spans = np.empty(capacity + 1, SPAN)
        self._spans.view(np.int64).fill(0)  # So that no exchange pays for a page fault.
        self._record = abi.SpanRing(self._spans.ctypes.data, len(self._spans))
        self._users = 0

    def acquire(self) -> int:
        """Begin to record, together with all other ranks. Returns the number of the next span."""
        if not self._users:
            for team in self._topology.hold_teams():
                team.record.traced_blocking = team.record.traced_started = 0
            STATE.trace = ctypes.addressof(self._record)
        self._users += 1
        return self._record.count

    def release(self) -> None:
        self._users -= 1
        if not self._users:
            STATE.trace = 0
            self._topology.held_teams = None

    def since(self, first: int) -> tuple[np.ndarray, int]:
        """A copy of the spans from number ``first`` on, and how many of them are lost."""
        slots, stop = len(self._spans), self._record.count
        start = max(first, stop - slots)
        spans = self._spans[np.arange(start, stop) % slots]
        # Another thread may have gone on meanwhile, over the oldest spans.
        oldest_intact = max(start, self._record.count + 1 - slots)
        return spans[oldest_intact - start :], oldest_intact - first


@functools.cache
def ring_of(topology: Topology, capacity: int) -> Ring:
    """A ring is never freed: when a trace ends, another thread may be inside an exchange."""
    return Ring(topology, capacity)
