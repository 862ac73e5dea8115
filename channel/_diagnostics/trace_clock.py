"""Comparing each host's clock with rank 0's, by Cristian's algorithm."""

import os
import time
from typing import Any, NamedTuple

import numpy as np

from channel._diagnostics.trace_ring import now
from channel._runtime.topology import Topology

_ROUND_TRIPS = 30
_SLEEP_SECONDS = 0.0005


class Reading(NamedTuple):
    """A comparison of this host's clock with rank 0's, in nanoseconds."""

    moment: int  #: When it was made, by this host's clock.
    ahead: int = 0  #: How far this host's clock was ahead.
    error: int = 0  #: The most by which ``ahead`` can be wrong: half of the round trip.


def read_clocks(comm: Any, topology: Topology) -> Reading:
    """All ranks call this together. Those of one host read the same clock, so one speaks for it."""
    speakers = sorted(set(topology.first_of_host) - {0})
    if not speakers:
        return Reading(now())
    readings = None
    if topology.rank == 0:
        readings = {0: Reading(now())} | {rank: _ask(comm, rank) for rank in speakers}
    elif topology.rank in speakers:
        _answer(comm)
    barrier = comm.Ibarrier()
    while not barrier.Test():  # To spin would take a core from the two that are measuring.
        time.sleep(_SLEEP_SECONDS)
    return Reading(*comm.bcast(readings)[topology.first_of_host[topology.rank]])


def _ask(comm: Any, rank: int) -> Reading:
    """The other clock is read at some time within a round trip, so the shortest one says most."""
    readings = []
    moment = np.zeros(1, np.int64)
    for _ in range(_ROUND_TRIPS):
        asked = now()
        comm.Send(moment, rank)
        _receive(comm, moment, rank)
        half = (now() - asked + 1) // 2
        readings.append(Reading(int(moment[0]), int(moment[0]) - asked - half, half))
    return min(readings, key=lambda reading: reading.error)


def _answer(comm: Any) -> None:
    moment = np.zeros(1, np.int64)
    for _ in range(_ROUND_TRIPS):
        _receive(comm, moment, 0)
        moment[0] = now()
        comm.Send(moment, 0)


def _receive(comm: Any, buffer: np.ndarray, source: int) -> None:
    request = comm.Irecv(buffer, source)
    while not request.Test():
        os.sched_yield()


def on_common_clock(times: np.ndarray, first: Reading, last: Reading) -> np.ndarray:
    """Convert this host's times to rank 0's. The drift between two readings is taken as steady."""
    drift = (last.ahead - first.ahead) / max(last.moment - first.moment, 1)
    return times - first.ahead - np.rint(drift * (times - first.moment)).astype(np.int64)
