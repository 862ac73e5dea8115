"""The one door to the transports, for eager calls and compiled graphs alike."""

from channel._native.background import finish, serve, start
from channel._native.blocks import part_of
from channel._native.collectives import collective
from channel._native.language import (
    address,
    as_lane,
    as_state,
    helper,
    load,
    release,
    routine,
    state_address,
    swap_word,
    view,
)
from channel._native.messages import message
from channel._native.waiting import ask_python, reap_spills
from channel._records import PROGRAM_CACHE, WORD, Call, Counter, Event, Kind, Phase, Site, Status

__all__ = ["find_program", "reap_spills", "run", "serve"]

_as_counter = view(Counter)


@helper
def _tell(event: int, site: Site, call: Call) -> int:
    return ask_python(event, address(site), address(call))


@routine
def run(site: Site, call: Call, phase: int) -> int:
    """Perform an exchange. Anything but 0 means that a Python exception is set."""
    state = as_state(state_address())
    if site.kind == Kind.REPLICATE:
        return 0 if site.compared else _tell(Event.COMPARE, site, call)
    if not (state.ready and site.team) and _tell(Event.PREPARE, site, call):
        return Status.RAISED.value
    if swap_word(state, 1):
        return _tell(Event.BUSY, site, call)
    lane = as_lane(state.lane)
    if site.kind == Kind.MESSAGE:
        status = message(lane, site, call, phase == Phase.PROBE)
    elif phase == Phase.WHOLE:
        status = collective(lane, site, call)
    elif phase == Phase.START:
        status = start(lane, site, call)
    else:
        status = finish(lane, site, call)
    counter = _as_counter(site.counter)
    counter.waited += lane.waited
    lane.waited = 0
    if status:
        state.ready = status == Status.MISMATCH  # After any other, the ranks are out of step.
        state.failure = status
    elif phase == Phase.WHOLE or phase == Phase.WAIT:
        counter.calls += 1
        for index in range(call.parts):
            part = part_of(call, index)
            counter.bytes += part.bytes * (part.length if part.length >= 0 else 1)
    release(state, 0)
    if status and status != Status.RAISED:
        return _tell(Event.FAILED, site, call)
    return status


@routine
def find_program(identity: int) -> int:
    """The address of a compiled function's first site, or 0 with an exception set."""
    entry = as_state(state_address()).programs + (identity & (PROGRAM_CACHE - 1)) * 2 * WORD
    if load(entry) != identity and ask_python(Event.LOOK_UP, identity, entry):
        return 0
    return load(entry + WORD)
