"""The entry point of the transports, for eager calls and compiled graphs alike."""

from channel._core.abi import PROGRAM_CACHE, CallSite, Counter, Event, Frame, Phase, Status
from channel._core.kinds import Kind
from channel._native.collectives import collective
from channel._native.nonblocking import finish, serve, start
from channel._native.p2p.matching import message
from channel._native.redistribute import bytes_sent
from channel._native.support.buffers import buffer_of
from channel._native.support.intrinsics import (
    address,
    address_of,
    as_context,
    as_state,
    as_team,
    helper,
    release,
    routine,
    size_of,
    state_address,
    swap_word,
    view,
)
from channel._native.support.progress import ask_python, progress_sends
from channel._native.support.spans import as_ring, as_span, close_span, open_span

__all__ = ["find_program", "progress_sends", "run", "serve"]


class _ProgramEntry:
    """An entry of ``State.programs``, a direct-mapped cache that Python fills."""

    identity: int
    first_site: int


_PROGRAM_ENTRY_BYTES = size_of(_ProgramEntry)

_as_program_entry = view(_ProgramEntry)
_as_counter = view(Counter)


@helper
def _tell(event: int, site: CallSite, frame: Frame) -> int:
    """Let Python handle an event of this call."""
    return ask_python(event, address(site), address(frame))


@helper
def _bytes_counted(site: CallSite, frame: Frame) -> int:
    """The size of a call's inputs, or of the part that a redistribution sends."""
    total = 0
    counted = frame.n_buffers if site.size > 1 else 0  # Nothing travels in a group of one.
    for index in range(counted):
        buffer = buffer_of(frame, index)
        if site.kind == Kind.REDISTRIBUTE:
            total += bytes_sent(as_team(site.team), buffer, site.side)
        elif buffer.length >= 0:
            total += buffer.bytes * buffer.length
        else:
            total += buffer.bytes
    return total


@routine
def run(site: CallSite, frame: Frame, phase: int) -> int:
    """Perform one phase of an exchange. Any result but 0 means that a Python exception is set."""
    state = as_state(state_address())
    if site.kind == Kind.REPLICATE:  # It sends nothing, once its values have been compared.
        return Status.OK.value if site.compared else _tell(Event.COMPARE, site, frame)
    prepared = state.ready and site.team
    if not prepared and _tell(Event.PREPARE, site, frame):
        return Status.RAISED.value
    # The lock guards the foreground context and the queues. A second thread gets an error and
    # does not wait, since the order of two threads' exchanges could differ between the ranks.
    if swap_word(address_of(state, "busy"), 1):
        return _tell(Event.BUSY, site, frame)
    ctx = as_context(state.foreground)
    ring = state.trace  # Read once, since another thread may end the trace.
    ctx.span = open_span(as_ring(ring), site, frame, phase) if ring else 0
    if site.kind == Kind.MESSAGE:
        status = message(ctx, site, frame, phase if phase >= Phase.PROBE else 0)
    elif phase == Phase.WHOLE:
        status = collective(ctx, site, frame)
    elif phase == Phase.START:
        status = start(ctx, site, frame)
    else:
        status = finish(ctx, site, frame)
    counter = _as_counter(site.counter)
    counter.span = ctx.span
    size = 0
    if status:
        # A mismatch leaves the ranks in step, so they can go on. No other failure does.
        state.ready = 1 if status == Status.MISMATCH else 0
        state.failure = status
    elif phase == Phase.WHOLE or phase == Phase.WAIT:
        size = _bytes_counted(site, frame)
        counter.calls += 1
        counter.bytes += size
    if ring:
        close_span(as_span(ctx.span), frame, status, ctx.waited, size)
    counter.waited += ctx.waited
    ctx.waited = 0
    release(address_of(state, "busy"), 0)
    if status and status != Status.RAISED:
        return _tell(Event.FAILED, site, frame)
    return status


@routine
def find_program(identity: int) -> int:
    """Return the address of a compiled function's first call site, or 0 with an exception set."""
    index = identity & (PROGRAM_CACHE - 1)
    entry = _as_program_entry(as_state(state_address()).programs + index * _PROGRAM_ENTRY_BYTES)
    if entry.identity != identity and ask_python(Event.LOOK_UP, identity, address(entry)):
        return 0
    return entry.first_site
