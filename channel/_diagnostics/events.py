"""The Python side of the native transports, which call it for all that is slow, rare or wrong."""

import contextlib
import ctypes
from collections.abc import Iterator

import numpy as np

from channel._core import abi
from channel._core.abi import STATE, Event, Status
from channel._core.errors import PlatoonError
from channel._core.frames import read_frame
from channel._core.kinds import Kind
from channel._diagnostics.backlog import check_backlog
from channel._diagnostics.labels import LabelsDifferHarmlessly, label_error
from channel._diagnostics.mismatch import explain_message, mismatch_error, report_call
from channel._diagnostics.rejection import announce_rejection
from channel._diagnostics.replica_check import compare_replicas
from channel._diagnostics.trace import trace_job
from channel._diagnostics.watchdog import get_watchdog
from channel._runtime.abort import abort_if_uncatchable
from channel._runtime.callsites import CallSite, Program
from channel._runtime.mpi import rank_and_size
from channel._runtime.runtime import AT_START, LIBC, get_runtime

#: The exception of an exchange inside XLA, which cannot pass one on.
LAST_ERROR: list[BaseException] = []

AT_START.append(trace_job)


def install_event_handler() -> None:
    """Each door to the runtime calls this before it lets native code run."""
    STATE.hook = id(handle_event)


def handle_event(event: int, subject: int, detail: int) -> None:
    """Called by native code, with the GIL. An exception reaches the exchange's caller."""
    try:
        _handle(event, subject, detail)
    except LabelsDifferHarmlessly:
        raise  # It is no failure, and its catcher is waiting.
    except BaseException as error:
        LAST_ERROR[:] = [error]
        abort_if_uncatchable(error)
        raise


def _handle(event: int, subject: int, detail: int) -> None:
    if event == Event.STALLED:
        with closing_on_error():
            get_watchdog().stalled(abi.CommContext.from_address(subject), seconds=detail / 1e9)
    elif event == Event.BACKLOG:
        with closing_on_error():
            check_backlog(get_runtime(), CallSite.at(subject))
    elif event == Event.LOOK_UP:
        entry = (ctypes.c_int64 * 2).from_address(detail)
        entry[:] = [subject, Program.named(subject).address]
    elif event == Event.PREPARE:
        _check_plan(CallSite.at(subject))
        get_runtime().prepare(CallSite.at(subject))
    elif event == Event.COMPARE:
        _compare(CallSite.at(subject), frame=detail)
    elif event == Event.BUSY:
        raise PlatoonError(
            f"{CallSite.at(subject).exchange}: rank {STATE.rank} is already in an exchange on "
            "another thread. Two threads at once would match in a different order on each rank. "
            "A sampler needs cores=1."
        )
    else:
        _failed(CallSite.at(subject), frame=detail)


@contextlib.contextmanager
def closing_on_error() -> Iterator[None]:
    """For a block whose failure leaves the ranks out of step, so that this one cannot go on."""
    try:
        yield
    except BaseException as error:  # An interrupt too leaves the ranks out of step.
        get_runtime().close(str(error) or type(error).__name__)
        raise


def _check_plan(site: CallSite) -> None:
    """Raise on the whole group if this rank runs a graph that holds another rank's blocks."""
    exchange = site.exchange
    me, size = rank_and_size()
    if exchange.planned_for is None or exchange.planned_for[0] == me:
        return
    rank, planned_size = exchange.planned_for
    error = PlatoonError(
        f"{exchange} was planned for rank {rank} of {planned_size}, and runs on rank {me} of "
        f"{size}. A graph of distributed tensors holds one rank's blocks: build it on each rank."
    )
    if site.rank >= 0:
        announce_rejection(exchange.ranks, exchange.started, error)
    raise error


def _compare(site: CallSite, frame: int) -> None:
    arrays = []
    for buffer, dtype, shape in read_frame(frame):
        memory = (ctypes.c_char * buffer.bytes).from_address(buffer.src)
        arrays.append(np.frombuffer(memory, dtype).reshape(shape))
    compare_replicas(site, arrays)
    site.record.compared = 1


def _failed(site: CallSite, frame: int) -> None:
    """Raise the error of a failed exchange. Only after a mismatch can the ranks go on."""
    runtime = get_runtime()
    me = runtime.topology.rank
    in_step = STATE.failure == Status.MISMATCH
    error = None
    if in_step and site.exchange.kind == Kind.MESSAGE:
        message = abi.Frame.from_address(frame).sent  # Native code hands it over there.
        text = explain_message(site, frame, message, me)
        LIBC.free(ctypes.c_void_p(message))
    elif in_step:
        reports = get_watchdog().collect_reports(site, report_call(site, frame))
        in_step = all(report.ranks == list(site.ranks) for report in reports.values())
        error = label_error(site, reports) if in_step else None
        if isinstance(error, LabelsDifferHarmlessly):
            raise error
        error = error or mismatch_error(site, reports)
        text = str(error)
    elif STATE.failure == Status.NO_MEMORY:
        text = f"{site.exchange}: rank {me} has no memory for a copy of the data."
    else:
        reason = runtime.mpi.Get_error_string(STATE.mpi_error)
        text = f"{site.exchange}: MPI failed on rank {me}: {reason}"
    runtime.last_error = text
    if not in_step:
        runtime.close(text)
    raise error or PlatoonError(text)
