"""The life of a trace: all ranks begin it together, and rank 0 collects their records at its end.

Records travel as control messages, which still work when exchanges do not. After a failure on one
rank the others may be anywhere, so a thread acts for each rank. The rank that fails hands in its
record, rank 0 asks all others for theirs, and tells them when it has written the file. Each of
these waits has a short limit. At a normal end, the ranks all hand in their records unasked.
"""

import base64
import contextlib
import ctypes
import functools
import itertools
import math
import os
import threading
import time
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import numpy as np

from channel._core.environment import Settings
from channel._core.errors import PlatoonError
from channel._core.exchange import Exchange
from channel._core.kinds import Kind
from channel._diagnostics.trace_analysis import RankRecord, Timeline
from channel._diagnostics.trace_clock import on_common_clock, read_clocks
from channel._diagnostics.trace_file import write_timeline
from channel._diagnostics.trace_ring import Ring, now, ring_of
from channel._diagnostics.trace_summary import summary
from channel._runtime.abort import BEFORE_ABORT, report
from channel._runtime.callsites import COUNTERS, CallSite
from channel._runtime.dispatch import run_collective
from channel._runtime.runtime import Runtime, get_runtime, in_child

_IDLE_POLL_SECONDS = 0.1
_BUSY_POLL_SECONDS = 0.001
_ANSWER_SECONDS = 3  #: After a failure: how long a rank has to answer.
_WRITE_SECONDS = 30  #: After a failure: how long rank 0 has to write the file, once it answers.
_FEWEST_SPANS = 100  #: What each rank keeps, however many there are.
_TIME_FIELDS = ("began", "ended", "background_began", "background_ended")

_numbers = itertools.count(1)
_open_traces: list["Trace"] = []


@contextlib.contextmanager
def trace_block(path: str | os.PathLike[str]) -> Iterator[None]:
    """Trace a block that all ranks enter and leave together."""
    runtime = get_runtime()
    _meet("the start of a trace")
    trace = Trace(runtime, path)
    try:
        try:
            yield
        except SystemExit as request:
            if not request.code:
                _end_block(trace)
            raise
        _end_block(trace)
    except BaseException as error:
        trace.fail(f"{type(error).__name__}: {error}")
        raise


def _end_block(trace: "Trace") -> None:
    if not in_child():
        _meet(f"the end of trace {trace.number}")
        trace.finish()


def _meet(name: str) -> None:
    """A barrier. With its checks passed, all ranks are here, and plain MPI calls cannot hang."""
    run_collective(CallSite(Exchange.checked(Kind.BARRIER, name=name)), [])


def trace_job(runtime: Runtime) -> None:
    """If the job was started with a file for it, trace from now until all ranks have ended."""
    if not runtime.trace_path:
        return
    trace = Trace(runtime, runtime.trace_path)

    def finish() -> None:
        try:
            trace.finish()
        except PlatoonError as error:  # The script is over, so there is nothing to raise it in.
            report(f"platoon-ops: {error}")

    runtime.at_end.append(finish)


@functools.cache
def _communicator(runtime: Runtime) -> Any:
    """One for comparing clocks, where nothing else takes messages. None in a world of one."""
    return runtime.mpi and runtime.topology.comms.control.Dup()


class Trace:
    """One rank's side of a trace. All ranks create it together."""

    def __init__(self, runtime: Runtime, path: str | os.PathLike[str]) -> None:
        self.number = next(_numbers)
        self._runtime = runtime
        self._rank, self._size = runtime.topology.rank, runtime.topology.size
        self._comm = _communicator(runtime)
        self._pid = os.getpid()
        self._prepare(path)
        self._first_reading = self._last_reading = read_clocks(self._comm, runtime.topology)
        self._cause = ""  #: Why this rank has failed.
        self._ended = 0
        self._has_handed_in = False
        self._records: dict[int, RankRecord] = {}  #: On rank 0: those that have come.
        self._deadline = math.inf  #: On rank 0: until when it waits for the others.
        self._problem = ""  #: Why the file could not be written.
        self._asked, self._done, self._stopped = (threading.Event() for _ in range(3))
        self._began = now()
        self._first_span = self._ring.acquire()
        self._thread = None
        if self._size > 1 and runtime.has_threads:
            self._thread = threading.Thread(target=self._serve, name="platoon-trace", daemon=True)
            self._thread.start()
        _open_traces.append(self)
        BEFORE_ABORT.append(self.fail)
        runtime.at_end.append(self._stop_thread)  # It must not outlive MPI.

    def _prepare(self, path: str | os.PathLike[str]) -> None:
        """Get the memory and create the file. If any rank cannot, all raise."""
        problem = ""
        try:
            capacity = max(Settings.read().trace_limit // self._size, _FEWEST_SPANS)
            self._ring: Ring = (
                _open_traces[0]._ring if _open_traces else ring_of(self._runtime.topology, capacity)
            )
            self._path = os.path.abspath(os.fsdecode(path))
            if self._rank == 0:
                open(self._path, "w").close()
        except (OSError, TypeError, ValueError, MemoryError, PlatoonError) as error:
            problem = f"Rank {self._rank} cannot begin the trace: {error}"
        problems = self._comm.allgather(problem) if self._comm else [problem]
        if any(problems):
            raise PlatoonError(next(filter(None, problems)))

    def finish(self) -> None:
        """End the trace together with all other ranks. On return, the file is complete."""
        self._ended = self._runtime.left_at or now()
        self._stop_thread()
        if self._done.is_set():
            return
        self._last_reading = read_clocks(self._comm, self._runtime.topology)
        self._hand_in()
        timeout = self._runtime.settings.timeout
        limit = time.monotonic() + timeout
        while not self._step():
            if time.monotonic() > limit:
                self._runtime.timed_out = True
                raise PlatoonError(
                    f"rank {self._rank} has waited {timeout:g} s for the timeline to be written. "
                    "That is past the timeout, which PLATOON_TIMEOUT sets."
                )
            time.sleep(_BUSY_POLL_SECONDS)
        self._runtime.at_end.remove(self._stop_thread)
        if self._problem:
            raise PlatoonError(self._problem)

    def fail(self, cause: str) -> None:
        """End the trace from this rank alone, and give rank 0 a little time to write the file."""
        if self._done.is_set() or self._cause or os.getpid() != self._pid:
            return
        self._ended = now()
        self._cause = cause.partition("\n")[0].rstrip(": ") or "unknown"  # The thread looks at it.
        if self._size == 1:
            self._step()
        elif self._thread is None or self._stopped.is_set():
            self._problem = "MPI has ended, or lacks MPI_THREAD_MULTIPLE."
        elif not (self._asked.wait(_ANSWER_SECONDS) and self._done.wait(_WRITE_SECONDS)):
            self._problem = "rank 0 does not answer."
        self._stopped.set()
        self._close()
        if self._problem:
            report(
                f"platoon-ops: rank {self._rank} got no timeline of its failure: {self._problem}"
            )

    def _serve(self) -> None:
        while not self._step():
            if self._stopped.wait(
                _BUSY_POLL_SECONDS if self._has_handed_in else _IDLE_POLL_SECONDS
            ):
                return

    def _stop_thread(self) -> None:
        self._stopped.set()
        if self._thread is not None:
            self._thread.join()

    def _send(self, ranks: range | list[int], topic: str, content: dict[str, Any]) -> None:
        self._runtime.control.send(ranks, f"trace {self.number}: {topic}", content)

    def _take(self, topic: str) -> list[tuple[int, dict[str, Any]]]:
        return self._runtime.control.take(f"trace {self.number}: {topic}")

    def _step(self) -> bool:
        """Do what is due, without waiting. Return whether the trace is over."""
        if self._take("ask"):
            self._asked.set()
        if self._cause or self._asked.is_set():
            self._hand_in()
        if self._rank == 0:
            self._collect()
        for _, content in self._take("written"):
            self._problem = content["problem"]
            self._close()
        return self._done.is_set()

    def _collect(self) -> None:
        """Rank 0's part of a step."""
        others = range(1, self._size)
        for rank, content in self._take("record"):
            self._records[rank] = RankRecord(**content)
            self._deadline = max(self._deadline, time.monotonic() + _ANSWER_SECONDS)
        if not self._asked.is_set() and any(each.failure for each in self._records.values()):
            self._asked.set()
            self._send(others, "ask", {})
            self._hand_in()
            self._deadline = time.monotonic() + _ANSWER_SECONDS
        if len(self._records) < self._size and time.monotonic() < self._deadline:
            return
        timeline = Timeline(list(self._records.values()), self._size)
        self._records.clear()
        try:
            write_timeline(timeline, self._path)
        except OSError as error:
            self._problem = f"Rank 0 cannot write the timeline {self._path}: {error}"
        else:
            report(summary(timeline, self._path))
        self._send(others, "written", {"problem": self._problem})
        self._close()

    def _hand_in(self) -> None:
        if self._has_handed_in:
            return
        self._has_handed_in = True
        if self._rank == 0:
            self._records[0] = self._record()
        else:
            self._send([0], "record", asdict(self._record()))

    def _record(self) -> RankRecord:
        topology = self._runtime.topology
        readings = self._first_reading, self._last_reading
        spans, dropped = self._ring.since(self._first_span)
        extent = np.array([self._began, self._ended or self._runtime.left_at or now()])
        began, ended = on_common_clock(extent, *readings).tolist()
        for field in _TIME_FIELDS:  # A time that is not set stays 0.
            spans[field] = np.where(spans[field], on_common_clock(spans[field], *readings), 0)
        used = set(spans["counter"].tolist())
        ops = [(ctypes.addressof(counter), *op) for op, counter in list(COUNTERS.items())]
        return RankRecord(
            rank=self._rank,
            host=topology.hosts[self._rank],
            began=began,
            ended=ended,
            clock_error=max(reading.error for reading in readings),
            failure=self._cause,
            dropped=dropped,
            ops=[op for op in ops if op[0] in used],
            teams=[(team.record.identity, team.ranks) for team in list(topology.held_teams or ())],
            encoded_spans=base64.b64encode(spans.tobytes()).decode(),
        )

    def _close(self) -> None:
        """Stop recording. Only the first call counts, of whichever thread."""
        try:
            _open_traces.remove(self)
        except ValueError:
            return
        BEFORE_ABORT.remove(self.fail)
        self._ring.release()
        self._done.set()
