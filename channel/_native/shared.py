"""Collectives within a node, through the shared window.

A collective is a series of steps. In each, a rank packs the next stretch of its
arrays into one of its two slots, stamps a cell for every other member, awaits theirs
and unpacks. The counts are kept per pair of ranks, so a group needs no memory of its
own. Two slots are enough: whoever has stamped step s + 1 has read step s.
"""

import ctypes

from channel._native.blocks import (
    aligned,
    block_bytes,
    gives,
    joins,
    member,
    part_of,
    splits,
    takes,
)
from channel._native.folds import combine
from channel._native.language import address, as_team, copy, helper, release, routine, view
from channel._native.publishing import deliver, publish
from channel._native.waiting import await_count
from channel._records import LINE, SLOT_BYTES, Call, Cell, Kind, Lane, Pair, Part, Status, Team

_CELL_BYTES = ctypes.sizeof(Cell)
_PAIR_BYTES = ctypes.sizeof(Pair)
_INLINE_BYTES = 64 - _CELL_BYTES
_FINISHED = 2 * LINE

_as_cell = view(Cell)
_as_pair = view(Pair)


@helper
def pair_of(lane: Lane, team: Team, rank: int) -> Pair:
    return _as_pair(lane.pairs + member(team, rank) * _PAIR_BYTES)


@helper
def merge_header(lane: Lane, check: int, schedule: int) -> None:
    """Take in another rank's header. An eager call agrees with any schedule."""
    if check != lane.check or (schedule and lane.schedule and schedule != lane.schedule):
        lane.schedule = -1
    elif schedule:
        lane.schedule = schedule


@helper
def claim_slots(lane: Lane, team: Team) -> int:
    """On a change of team, wait until the last one has stopped reading."""
    if team.size == 1 or lane.last_team == team.identity:
        return Status.OK.value
    node = as_team(lane.neighbours)
    for rank in range(node.size):
        if rank != node.rank:
            pair = pair_of(lane, node, rank)
            status = await_count(lane, member(node, rank), pair.incoming + _FINISHED, pair.count)
            if status:
                return status
    lane.last_team = team.identity
    return Status.OK.value


@helper
def next_slot(lane: Lane) -> int:
    return lane.slots + (lane.turn & 1) * SLOT_BYTES


@helper
def offer(lane: Lane, team: Team, rank: int, data: int, used: int) -> None:
    pair = pair_of(lane, team, rank)
    pair.count += 1
    cell = _as_cell(pair.outgoing + (pair.count & 1) * LINE)
    if used <= _INLINE_BYTES:
        copy(address(cell) + _CELL_BYTES, data, _INLINE_BYTES)
        data = address(cell) + _CELL_BYTES
    cell.check = lane.check
    cell.schedule = lane.schedule
    cell.offset = data - address(cell)
    release(cell, pair.count)


@helper
def await_offers(lane: Lane, team: Team) -> int:
    for rank in range(team.size):
        if rank != team.rank:
            pair = pair_of(lane, team, rank)
            cell = _as_cell(pair.incoming + (pair.count & 1) * LINE)
            status = await_count(lane, member(team, rank), address(cell), pair.count)
            if status:
                return status
            merge_header(lane, cell.check, cell.schedule)
            pair.data = address(cell) + cell.offset
    return Status.OK.value


@helper
def leave(lane: Lane, team: Team) -> int:
    """Tell the others that their slots have been read."""
    for rank in range(team.size):
        if rank != team.rank:
            pair = pair_of(lane, team, rank)
            release(pair.outgoing + _FINISHED, pair.count)
    return Status.MISMATCH.value if lane.schedule < 0 else Status.OK.value


@helper
def _meet(lane: Lane, team: Team, slot: int, stride: int, used: int) -> int:
    """Offer each member its part of the slot, and wait for theirs."""
    for rank in range(team.size):
        if rank == team.rank:
            pair_of(lane, team, rank).data = slot + rank * stride
        else:
            offer(lane, team, rank, slot + rank * stride, used)
    return await_offers(lane, team)


@helper
def _block(part: Part, rank: int, slices: int) -> int:
    """A rank's bytes. With ``slices``, that many ranks share the one array."""
    if not slices:
        return block_bytes(part, rank)
    each = aligned(part.bytes // slices + 1)
    return max(0, min(each, part.bytes - rank * each))


@helper
def _own_start(team: Team, part: Part, slices: int) -> int:
    start = 0
    for rank in range(team.rank):
        start += _block(part, rank, slices)
    return start


@helper
def _pack(
    team: Team, kind: int, part: Part, slices: int, to: int, stride: int, at: int, size: int
) -> None:
    if not stride:
        src = part.dst + _own_start(team, part, slices) if slices else part.src
        publish(to, src + at, max(0, min(size, _block(part, team.rank, slices) - at)))
        return
    src = part.src + at
    for rank in range(team.size):
        block = _block(part, rank, slices)
        if rank != team.rank or (kind == Kind.REDUCE_SCATTER and rank > 1):
            publish(to + rank * stride, src, max(0, min(size, block - at)))
        src += block


@helper
def _unpack(
    lane: Lane,
    team: Team,
    kind: int,
    fold: int,
    root: int,
    part: Part,
    slices: int,
    used: int,
    at: int,
    size: int,
) -> None:
    me = team.rank
    start = _own_start(team, part, slices) if slices or splits(kind) else 0
    own = part.src + start + at
    dst = part.dst + at
    if joins(kind):
        for rank in range(team.size):
            block = _block(part, rank, slices)
            if rank != me or not slices:
                src = own if rank == me else pair_of(lane, team, rank).data + used
                deliver(dst, src, max(0, min(size, block - at)), 0 if slices else block * team.size)
            dst += block
        return
    size = min(size, _block(part, me, slices) - at)
    if size <= 0:
        return
    if slices:
        dst += start
    if kind == Kind.BROADCAST or kind == Kind.SCATTER or team.size == 1:
        src = own if me == root or team.size == 1 else pair_of(lane, team, root).data + used
        if src != dst:
            deliver(dst, src, size, _block(part, me, slices))
        return
    # In rank order, so that all get the same bits. The first fold may overwrite this
    # rank's input, which from the third rank on is therefore read from the slot.
    total = own if me == 0 else pair_of(lane, team, 0).data + used
    for rank in range(1, team.size):
        term = own if rank == me == 1 else pair_of(lane, team, rank).data + used
        combine(part.dtype, fold, dst, total, term, size)
        total = dst


@routine
def on_node(
    lane: Lane, team: Team, call: Call, kind: int, fold: int, root: int, slices: int
) -> int:
    """Run a collective among ranks of one node. No result is written unless all agree."""
    status = claim_slots(lane, team)
    if status:
        return status
    parts = 0 if kind == Kind.BARRIER or lane.schedule < 0 else call.parts
    stride = (SLOT_BYTES // team.size) & -64 if splits(kind) else 0
    capacity = stride or SLOT_BYTES
    taking = takes(kind, root, team.rank)
    packing = team.size > 1 and gives(kind, root, team.rank)
    if team.rank == root and (kind == Kind.GATHER or (kind == Kind.REDUCE and root < 2)):
        packing = False
    first = 0
    first_at = 0
    while True:
        slot = next_slot(lane)
        index = first
        at = first_at
        for unpacking in range(2):
            index = first
            at = first_at
            used = 0
            while index < parts:
                part = part_of(call, index)
                longest = _block(part, 0, slices)
                for rank in range(1, part.n_sizes):
                    longest = max(longest, block_bytes(part, rank))
                size = min(longest - at, capacity - used)
                if unpacking:
                    if taking:
                        _unpack(lane, team, kind, fold, root, part, slices, used, at, size)
                elif packing:
                    _pack(team, kind, part, slices, slot + used, stride, at, size)
                used += aligned(size)
                at += size
                if at < longest:
                    break
                index += 1
                at = 0
            if not unpacking and team.size > 1:
                lane.turn += 1
                status = _meet(lane, team, slot, stride, used if packing else 0)
                if status:
                    return status
                if lane.schedule < 0:
                    parts = 0
        first = index
        first_at = at
        if first >= parts:
            break
    return leave(lane, team)
