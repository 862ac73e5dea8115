"""``send``, ``recv`` and both at once: envelopes, matching, and messages that come early."""

import ctypes

from channel._native.blocks import layout_of, member, part_of
from channel._native.fragments import (
    INWARD,
    OUTWARD,
    cell_room,
    empty_cell,
    fetch,
    link_to,
    move,
    peek,
    pull,
    push,
    spill,
)
from channel._native.language import (
    address,
    as_state,
    as_team,
    copy,
    external,
    free,
    helper,
    load,
    malloc,
    relax,
    routine,
    stack,
    state_address,
    view,
    zero,
)
from channel._native.waiting import now, pause, reap_spills
from channel._records import (
    ANYONE,
    NOBODY,
    SCRATCH_BYTES,
    WORD,
    Call,
    Cursor,
    Early,
    Envelope,
    Lane,
    Site,
    Status,
)

_ENVELOPE_BYTES = ctypes.sizeof(Envelope)
_EARLY_BYTES = ctypes.sizeof(Early)
_ABSENT = -1

#: A send with a full ring waits for room about as long as a copy of the rest would take.
_PATIENCE_NS = 20_000
_PATIENCE_BYTES_PER_NS = 4

_as_envelope = view(Envelope)
_as_early = view(Early)
_as_cursor = view(Cursor)
_new_cursor = stack(ctypes.sizeof(Cursor))
_memcmp = external("memcmp")


@helper
def _head_bytes(envelope: Envelope) -> int:
    return _ENVELOPE_BYTES + envelope.words * WORD + envelope.name_bytes


@helper
def _aim(cursor: Cursor, head: int, head_bytes: int, call: Call, data_bytes: int) -> None:
    cursor.head = head
    cursor.head_left = head_bytes
    cursor.part = address(part_of(call, 0))
    cursor.offset = 0
    cursor.left = head_bytes + data_bytes


@routine
def expected(envelope: Envelope, site: Site, call: Call, probing: int) -> int:
    """Whether a message is what the call asks for. A probe takes any dimensions."""
    if envelope.words != call.words or envelope.name_bytes != site.name_bytes:
        return 0
    layout = address(envelope) + _ENVELOPE_BYTES
    at = 0
    while at < call.words * WORD:
        size = (2 + load(layout_of(call) + at + WORD)) * WORD
        for word in range(at, at + (2 * WORD if probing else size), WORD):
            if load(layout + word) != load(layout_of(call) + word):
                return 0
        at += size
    if site.name_bytes and _memcmp(layout + at, site.name, site.name_bytes) & 0xFFFFFFFF:
        return 0
    return envelope.reference == call.received


@routine
def keep_early(sender: int, size: int) -> int:
    """Make room for a whole message at the end of the list, and return its address."""
    state = as_state(state_address())
    early = _as_early(malloc(_EARLY_BYTES + size))
    if not address(early):
        return 0
    early.next = 0
    early.sender = sender
    if state.early:
        _as_early(state.last_early).next = address(early)
    else:
        state.early = address(early)
    state.last_early = address(early)
    return address(early) + _EARLY_BYTES


@routine
def take_early(site: Site, call: Call, probing: int) -> int:
    """Deliver the oldest matching message of the list, if there is one.

    After a mismatch, ``call.sent`` points to the message, which Python frees.
    """
    state = as_state(state_address())
    team = as_team(site.team)
    before = 0
    early = _as_early(state.early)
    while address(early):
        envelope = _as_envelope(address(early) + _EARLY_BYTES)
        if envelope.context == site.context and (
            call.source == ANYONE or early.sender == member(team, call.source)
        ):
            break
        before = address(early)
        early = _as_early(early.next)
    if not address(early):
        return _ABSENT
    envelope = _as_envelope(address(early) + _EARLY_BYTES)
    for rank in range(team.size):
        if member(team, rank) == early.sender:
            call.source = rank
    fits = expected(envelope, site, call, probing)
    if fits and probing:
        copy(layout_of(call), address(envelope) + _ENVELOPE_BYTES, call.words * WORD)
        return Status.OK.value
    if before:
        _as_early(before).next = early.next
    else:
        state.early = early.next
    if not early.next:
        state.last_early = before
    link_to(early.sender).received += 1
    if not fits:
        call.sent = address(early)
        return Status.MISMATCH.value
    cursor = _as_cursor(_new_cursor())
    _aim(cursor, 0, 0, call, envelope.bytes)
    move(cursor, address(envelope) + _head_bytes(envelope), envelope.bytes, INWARD)
    call.received = envelope.number
    free(early)
    return Status.OK.value


@routine
def open_message(
    lane: Lane, site: Site, call: Call, probing: int, rank: int, fragment: int, cursor: Cursor
) -> int:
    """Take a first fragment, and aim the cursor at the call's arrays or at the list.

    The cursor's ``head`` stays 0 in the first case.
    """
    peer = member(as_team(site.team), rank)
    in_ring = fragment != 1
    if not in_ring:
        fragment = lane.scratch + SCRATCH_BYTES // 2
        status = fetch(lane, peer, fragment, cell_room())
        if status:
            return status
    envelope = _as_envelope(fragment)
    head = _head_bytes(envelope)
    size = min(head + envelope.bytes, cell_room())
    wanted = envelope.context == site.context and head <= size and not probing
    if wanted and expected(envelope, site, call, 0):
        call.source = rank
        call.received = envelope.number
        link_to(peer).received += 1
        _aim(cursor, 0, 0, call, envelope.bytes)
        move(cursor, fragment + head, size - head, INWARD)
    else:
        memory = keep_early(peer, head + envelope.bytes)
        if not memory:
            return Status.NO_MEMORY.value
        _aim(cursor, memory, head + envelope.bytes, call, 0)
        move(cursor, fragment, size, INWARD)
    if in_ring:
        empty_cell(link_to(peer))
    return Status.OK.value


@helper
def _address_message(lane: Lane, site: Site, call: Call, peer: int, cursor: Cursor) -> None:
    link = link_to(peer)
    link.sent += 1
    envelope = _as_envelope(lane.scratch)
    envelope.context = site.context
    envelope.number = link.sent
    envelope.reference = call.sent
    envelope.words = call.words
    envelope.name_bytes = site.name_bytes
    envelope.bytes = 0
    for index in range(call.parts):
        envelope.bytes += part_of(call, index).bytes
    copy(lane.scratch + _ENVELOPE_BYTES, layout_of(call), call.words * WORD)
    copy(lane.scratch + _ENVELOPE_BYTES + call.words * WORD, site.name, site.name_bytes)
    _aim(cursor, lane.scratch, _head_bytes(envelope), call, envelope.bytes)
    call.sent = link.sent


@routine
def message(lane: Lane, site: Site, call: Call, probing: int) -> int:
    """Send to ``call.dest`` and receive from ``call.source``. Either may be nobody.

    A probe sends as usual, but of the incoming message it only reports the layout.
    """
    state = as_state(state_address())
    team = as_team(site.team)
    lane.site = address(site)
    lane.call = address(call)
    if state.spills and reap_spills():
        return Status.MPI_FAILED.value
    out, incoming = _as_cursor(_new_cursor()), _as_cursor(_new_cursor())
    out.left = incoming.left = 0
    to = sender = NOBODY
    status = Status.OK.value
    if call.dest != NOBODY:
        to = member(team, call.dest)
        _address_message(lane, site, call, to, out)
        if to == state.rank:
            memory = keep_early(to, out.left)
            status = move(out, memory, out.left, OUTWARD) if memory else Status.NO_MEMORY.value
        elif not (link_to(to).out_ring and push(link_to(to), out)):
            status = spill(to, out, 1)
    outcome = Status.OK.value
    if call.source != NOBODY:
        outcome = take_early(site, call, probing) if state.early else _ABSENT
    elif not probing:
        for index in range(call.parts):
            part = part_of(call, index)
            if part.dst:
                zero(part.dst, part.bytes)
    tries = 0
    deadline = 0
    while not status and (out.left or outcome == _ABSENT):
        moved = out.left > 0 and push(link_to(to), out)
        if outcome == _ABSENT:
            fragment = 0
            if incoming.left:
                fragment = peek(sender)
                if fragment:
                    status = pull(lane, sender, fragment, incoming)
            else:
                anyone = call.source == ANYONE
                state.fairness += anyone
                for turn in range(team.size if anyone else 1):
                    rank = (state.fairness + turn) % team.size if anyone else call.source
                    sender = member(team, rank)
                    fragment = peek(sender) if rank != team.rank else 0
                    if fragment:
                        status = open_message(lane, site, call, probing, rank, fragment, incoming)
                        break
            if fragment and not status and not incoming.left:
                outcome = take_early(site, call, probing) if incoming.head else Status.OK.value
            moved |= fragment != 0
        if moved:
            tries = deadline = 0
        elif outcome == _ABSENT:
            lane.flowing = incoming.left > 0
            peer = ANYONE if call.source == ANYONE and not incoming.left else sender
            status = pause(lane, peer, tries)
            tries += 1
        elif not deadline:
            deadline = now() + _PATIENCE_NS + out.left // _PATIENCE_BYTES_PER_NS
        elif now() < deadline:
            relax()
        else:
            status = spill(to, out, 0)
    return status or outcome
