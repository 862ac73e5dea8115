"""The Python side of the native transports: all that is slow, rare or an error."""

import ctypes

import numpy as np

from channel import _records
from channel._environment import PlatoonError
from channel._exits import abort_if_uncatchable
from channel._explain import account, explain_message, explain_mismatch, read_call
from channel._records import STATE, Event, Kind, Status
from channel._replicas import compare_replicas
from channel._runtime import LIBC, get_runtime
from channel._sites import Program, Site

#: The exception of an exchange inside XLA, which cannot pass one on.
LAST_ERROR: list[BaseException] = []


def handle_event(event: int, subject: int, detail: int) -> None:
    """Called by native code, with the GIL. An exception reaches the exchange's caller."""
    try:
        _handle(event, subject, detail)
    except BaseException as error:
        LAST_ERROR[:] = [error]
        abort_if_uncatchable(error)
        raise


def _handle(event: int, subject: int, detail: int) -> None:
    if event == Event.STALLED:
        _stalled(_records.Lane.from_address(subject), detail / 1e9)
    elif event == Event.LOOK_UP:
        (ctypes.c_int64 * 2).from_address(detail)[:] = [subject, Program.named(subject).address]
    elif event == Event.PREPARE:
        get_runtime().prepare(Site.at(subject))
    elif event == Event.COMPARE:
        _compare(Site.at(subject), detail)
    elif event == Event.BUSY:
        raise PlatoonError(
            f"{Site.at(subject).exchange}: rank {STATE.rank} is already in an exchange on another "
            "thread. Two threads at once would match in a different order on each rank. "
            "A sampler needs cores=1."
        )
    else:
        _failed(Site.at(subject), detail)


def _stalled(lane: _records.Lane, elapsed: float) -> None:
    runtime = get_runtime()
    try:
        runtime.watch.stalled(lane, elapsed)
    except BaseException as error:
        runtime.close(str(error) or type(error).__name__)
        raise


def _compare(site: Site, call: int) -> None:
    arrays = [
        np.frombuffer((ctypes.c_char * part.bytes).from_address(part.src), dtype).reshape(shape)
        for part, dtype, shape in read_call(call)
    ]
    compare_replicas(site, arrays)
    site.record.compared = 1


def _failed(site: Site, call: int) -> None:
    runtime = get_runtime()
    me = runtime.topology.rank
    in_step = STATE.failure == Status.MISMATCH
    if in_step and site.exchange.kind == Kind.MESSAGE:
        early = _records.Call.from_address(call).sent
        text = explain_message(site, call, early, me)
        LIBC.free(ctypes.c_void_p(early))
    elif in_step:
        accounts = runtime.watch.compare_accounts(site.ranks, account(site, call))
        text = explain_mismatch(site, accounts)
        in_step = all(note["ranks"] == list(site.ranks) for note in accounts.values())
    elif STATE.failure == Status.NO_MEMORY:
        text = f"{site.exchange}: rank {me} has no memory for a copy of the data."
    else:
        reason = runtime.mpi.Get_error_string(STATE.mpi_error)
        text = f"{site.exchange}: MPI failed on rank {me}: {reason}"
    runtime.last_error = text
    if not in_step:
        runtime.close(text)
    raise PlatoonError(text)
