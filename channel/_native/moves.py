"""Moves: each rank takes its box of a tensor from the ranks that hold the parts.

Data goes from the arrays straight into the window and out of it, whatever its strides.
"""

from channel._boxes import OVERLAPS
from channel._native.blocks import member
from channel._native.boxes import (
    ADD,
    ALL,
    PACK,
    UNPACK,
    UNWRAPPED,
    WRAPPED,
    box_bytes,
    box_of,
    carry,
    clear_around,
)
from channel._native.language import helper, load, routine, store
from channel._native.network import swap
from channel._native.shared import await_offers, claim_slots, leave, next_slot, offer, pair_of
from channel._records import SCRATCH_BYTES, SLOT_BYTES, WORD, Lane, Part, Status, Team

#: Before the data for a rank: the sender's bytes a step, and its number of steps.
_HEAD_BYTES = 64


@routine
def between(
    team: Team,
    part: Part,
    side: int,
    giver: int,
    taker: int,
    way: int,
    at: int,
    buffer: int,
    n: int,
) -> int:
    """``carry``, from one rank's box to another's."""
    source, target = box_of(part, team.size, side, giver), box_of(part, team.size, 1 - side, taker)
    return carry(part, source, target, way, buffer, at, n)


@helper
def _shared_bytes(team: Team, part: Part, side: int, giver: int, taker: int) -> int:
    return between(team, part, side, giver, taker, 0, 0, 0, 0)


@helper
def _adding(part: Part, side: int) -> int:
    return ADD if load(part.sizes + (OVERLAPS + side) * WORD) else 0


@routine
def keep_own(team: Team, part: Part, side: int) -> int:
    """Begin the result with this rank's own data, and zeros where the others may bring none."""
    me, covered = team.rank, 0
    target = box_of(part, team.size, 1 - side, me)
    for rank in range(team.size):
        covered += _shared_bytes(team, part, side, rank, me)
    if _adding(part, side) or covered != box_bytes(part, target):
        clear_around(part, box_of(part, team.size, side, me), target)
    between(team, part, side, me, me, UNWRAPPED, 0, 0, ALL)
    between(team, part, side, me, me, WRAPPED | _adding(part, side), 0, 0, ALL)
    return 0


@routine
def elements_sent(team: Team, part: Part, side: int) -> int:
    total = 0
    for rank in range(team.size):
        if rank != team.rank:
            total += _shared_bytes(team, part, side, team.rank, rank)
    return total // max(part.bytes, 1)


@routine
def move_on_node(lane: Lane, team: Team, part: Part, side: int) -> int:
    """A slot is divided among the ranks that get data, and all step until the last has ended."""
    status = claim_slots(lane, team)
    me, takers, longest = team.rank, 0, 0
    for rank in range(team.size if lane.schedule >= 0 else 0):
        size = _shared_bytes(team, part, side, me, rank) if rank != me else 0
        takers, longest = takers + (size > 0), max(longest, size)
    room = ((SLOT_BYTES - _HEAD_BYTES) // max(takers, 1) & -64) - _HEAD_BYTES
    step, steps = 0, max(1, -(-longest // room))
    while step < steps and not status:
        nothing = next_slot(lane)
        lane.turn += team.size > 1
        head = nothing + _HEAD_BYTES
        for rank in range(team.size):
            if rank != me:
                to, data = nothing, head + _HEAD_BYTES
                if takers and between(team, part, side, me, rank, PACK, step * room, data, room):
                    to, head = head, data + room
                store(to, room)
                store(to + WORD, steps)
                offer(lane, team, rank, to, SLOT_BYTES)
        status = await_offers(lane, team)
        if status or lane.schedule < 0:
            break
        if not step:
            keep_own(team, part, side)
        for rank in range(team.size):
            if rank != me:
                head, way = pair_of(lane, team, rank).data, UNPACK | _adding(part, side)
                size, steps = load(head), max(steps, load(head + WORD))
                between(team, part, side, rank, me, way, step * size, head + _HEAD_BYTES, size)
        step += 1
    return status or leave(lane, team)


@routine
def move_across_nodes(lane: Lane, team: Team, part: Part, side: int) -> int:
    """One shift at a time, once the headers agree. Ranks that share nothing send nothing."""
    keep_own(team, part, side)
    me, room, way = team.rank, SCRATCH_BYTES // 2, UNPACK | _adding(part, side)
    out, into = lane.scratch, lane.scratch + room
    for shift in range(1, team.size):
        to, source = (me + shift) % team.size, (me - shift) % team.size
        n_out = _shared_bytes(team, part, side, me, to)
        n_in = _shared_bytes(team, part, side, source, me)
        for at in range(0, max(n_out, n_in), room):
            between(team, part, side, me, to, PACK, at, out, room)
            going, coming = max(0, min(room, n_out - at)), max(0, min(room, n_in - at))
            status = swap(lane, member(team, to), out, going, member(team, source), into, coming)
            if status:
                return status
            between(team, part, side, source, me, way, at, into, room)
    return Status.OK.value
