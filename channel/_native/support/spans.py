"""Recording calls of the transports for a timeline."""

from channel._core.abi import NOBODY, CallSite, Frame, Phase, Request, Span, SpanRing
from channel._core.kinds import Kind
from channel._native.support.intrinsics import (
    address,
    address_of,
    as_team,
    release,
    routine,
    size_of,
    view,
    zero,
)
from channel._native.support.progress import now

_SPAN_BYTES = size_of(Span)

as_ring = view(SpanRing)
as_span = view(Span)
_as_request = view(Request)


@routine
def open_span(ring: SpanRing, site: CallSite, frame: Frame, phase: int) -> int:
    """Add the span of a call that is about to run, and return its address.

    It is visible at once, so that the timeline of a failed job shows where each rank was.
    """
    span = as_span(ring.spans + ring.count % ring.slots * _SPAN_BYTES)
    team = as_team(site.team)
    zero(span, _SPAN_BYTES)
    span.counter = site.counter
    span.team = team.identity
    span.phase = phase
    span.dest = span.source = NOBODY
    if site.kind == Kind.MESSAGE:
        span.dest = frame.dest
        span.source = frame.source
    elif phase == Phase.WHOLE:
        team.traced_blocking += 1
        span.turn = team.traced_blocking
    elif phase == Phase.START:
        team.traced_started += 1
        span.turn = team.traced_started
    else:
        span.turn = _as_request(site.request).turn
    span.began = now()
    release(address_of(ring, "count"), ring.count + 1)
    return address(span)


@routine
def close_span(span: Span, frame: Frame, status: int, waited: int, size: int) -> int:
    """Complete the span of a call that has run."""
    span.status = status
    span.waited = waited
    span.bytes = size
    if span.dest != NOBODY and not status:
        span.sent = frame.sent
    if span.source != NOBODY and not status:
        span.source = frame.source
        if span.phase < Phase.PROBE:  # A probe leaves the message where it is.
            span.received = frame.received
    release(address_of(span, "ended"), now())
    return 0
