"""A large all-reduce between two ranks of a node, each of which reduces half.

A rank writes its result over the term that it has just read from the other's slot. So
every cache line carries data both ways, and none is fetched only to be overwritten. That
also beats streaming stores between cores that share no cache.
"""

from channel._native.blocks import part_of
from channel._native.folds import combine
from channel._native.language import copy, helper, routine
from channel._native.shared import await_offers, claim_slots, leave, next_slot, offer, pair_of
from channel._records import SLOT_BYTES, Call, Fold, Lane, Part, Team

_LEND, _REDUCE, _COLLECT = range(3)
_BLOCK_BYTES = 8 << 10  #: A result is copied while the first-level cache still holds it.


@helper
def _reduce(part: Part, fold: int, rank: int, start: int, size: int, term: int) -> None:
    for at in range(0, size, _BLOCK_BYTES):
        n = min(_BLOCK_BYTES, size - at)
        own, dst, other = part.src + start + at, part.dst + start + at, term + at
        first, second = (other, own) if rank else (own, other)
        combine(part.dtype, Fold.SUM.value if fold == Fold.MEAN else fold, dst, first, second, n)
        if fold == Fold.MEAN:
            combine(part.dtype, fold, dst, dst, 2, n)
        copy(other, dst, n)


@helper
def _walk(
    call: Call, fold: int, rank: int, stage: int, slot: int, index: int, at: int
) -> tuple[int, int]:
    """Do one stage for what fills a slot, from byte ``at`` of a part. Returns where that ends."""
    end = slot + SLOT_BYTES
    while index < call.parts and slot < end:
        part = part_of(call, index)
        size = min(part.bytes - at, 2 * (end - slot))
        room = (size + 127) // 128 * 64
        lower = min(room, size)
        owner = rank if stage == _REDUCE else 1 - rank
        start, n = (at + lower, size - lower) if owner else (at, lower)
        if stage == _LEND:
            copy(slot, part.src + start, n)
        elif stage == _REDUCE:
            _reduce(part, fold, rank, start, n, slot)
        else:
            copy(part.dst + start, slot, n)
        slot += room
        index, at = (index, at + size) if at + size < part.bytes else (index + 1, 0)
    return index, at


@routine
def reduce_in_halves(lane: Lane, team: Team, call: Call, fold: int) -> int:
    """Run an all-reduce whose header has no veto, and which has data.

    One slot serves all steps: the other rank has left it before its results are collected.
    """
    status = claim_slots(lane, team)
    own, other = next_slot(lane), 1 - team.rank
    stage, index, at = _LEND, 0, 0
    while index < call.parts and not status and lane.schedule >= 0:
        slot = pair_of(lane, team, other).data if stage == _REDUCE else own
        following = _walk(call, fold, team.rank, stage, slot, index, at)
        if stage == _COLLECT:
            stage, (index, at) = _LEND, following
        else:
            offer(lane, team, other, own, SLOT_BYTES)
            stage, status = stage + 1, await_offers(lane, team)
    return status or leave(lane, team)
