"""Collectives between nodes, on MPI's non-blocking sends and receives.

MPI's own collectives cannot say whom they wait for, cannot carry a header, drop NaN
from a maximum and need a communicator for every group. These use the same
algorithms: recursive doubling for little data, halving and doubling for much, and
binomial trees for a root.
"""

from channel._native.blocks import (
    aligned,
    block_bytes,
    block_start,
    gives,
    joins,
    member,
    part_of,
    splits,
    takes,
)
from channel._native.folds import combine
from channel._native.language import (
    as_state,
    call_pointer,
    copy,
    helper,
    load,
    routine,
    stack,
    state_address,
    store,
)
from channel._native.shared import merge_header
from channel._native.waiting import mpi_test, pause
from channel._records import CARRY_BYTES, SCRATCH_BYTES, WORD, Call, Kind, Lane, Part, Status, Team

_HEADER_BYTES = 2 * WORD
_OVERWRITE = -1
_PIECE_BYTES = 8 << 20

_two_requests = stack(2 * WORD)
_ranges = stack(64 * 2 * WORD)


@routine
def swap(lane: Lane, to: int, src: int, n_out: int, source: int, dst: int, n_in: int) -> int:
    """Send to one world rank and receive from another. A size of 0 leaves that half out."""
    state = as_state(state_address())
    requests = _two_requests()
    error = 0
    if n_in:
        error = call_pointer(
            state.mpi_irecv, dst, n_in, state.mpi_byte, source, 0, lane.comm, requests
        )
    if n_out and not error:
        error = call_pointer(
            state.mpi_isend, src, n_out, state.mpi_byte, to, 0, lane.comm, requests + WORD
        )
    if error:
        state.mpi_error = error
        return Status.MPI_FAILED.value
    for sending in range(2):
        tries = 0
        while n_out if sending else n_in:
            done = mpi_test(requests + sending * WORD)
            if done > 0:
                break
            if done:
                return Status.MPI_FAILED.value
            status = pause(lane, to if sending else source, tries)
            if status:
                return status
            tries += 8  # A test takes far longer than a look at memory.
    return Status.OK.value


@routine
def stream(
    lane: Lane,
    to: int,
    src: int,
    n_out: int,
    source: int,
    dst: int,
    n_in: int,
    dtype: int,
    fold: int,
) -> int:
    """Swap any number of bytes, in pieces, and fold what comes in into ``dst``."""
    piece = _PIECE_BYTES if fold == _OVERWRITE else SCRATCH_BYTES
    for at in range(0, max(n_out, n_in), piece):
        going = max(0, min(piece, n_out - at))
        coming = max(0, min(piece, n_in - at))
        into = dst + at if fold == _OVERWRITE else lane.scratch
        status = swap(lane, to, src + at, going, source, into, coming)
        if status:
            return status
        if fold != _OVERWRITE:
            combine(dtype, fold, dst + at, dst + at, into, coming)
    return Status.OK.value


@helper
def _power_of_two(size: int) -> int:
    power = 1
    while 2 * power <= size:
        power *= 2
    return power


@routine
def agree(lane: Lane, team: Team, call: Call, fold: int, carried: int) -> int:
    """Compare all headers, and all-reduce the first ``carried`` parts' results with them.

    Ranks past the largest power of two hand their message to a partner, and get the
    outcome back. Every receive has room for the longest message, so ranks that
    disagree still stay in step.
    """
    room = _HEADER_BYTES + CARRY_BYTES
    mine = lane.scratch
    theirs = mine + room
    size = _HEADER_BYTES
    for index in range(carried):
        part = part_of(call, index)
        copy(mine + size, part.dst, part.bytes)
        size += aligned(part.bytes)
    me = team.rank
    power = _power_of_two(team.size)
    bit = 0  # 0 is the hand-over, and ``power`` the return.
    while bit <= power:
        edge = bit == 0 or bit == power
        other = me ^ (power if edge else bit)
        if other < team.size and (edge or me < power):
            sending = not edge or (me >= power) == (bit == 0)
            receiving = not edge or not sending
            store(mine, lane.check)
            store(mine + WORD, lane.schedule)
            peer = member(team, other)
            status = swap(lane, peer, mine, size * sending, peer, theirs, room * receiving)
            if status:
                return status
            if receiving:
                merge_header(lane, load(theirs), load(theirs + WORD))
            if receiving and bit == power:
                copy(mine, theirs, size)
            elif receiving and lane.schedule >= 0:
                low, high = (mine, theirs) if me < other else (theirs, mine)
                at = _HEADER_BYTES
                for index in range(carried):
                    part = part_of(call, index)
                    combine(part.dtype, fold, mine + at, low + at, high + at, part.bytes)
                    at += aligned(part.bytes)
        bit = max(1, 2 * bit)
    if lane.schedule < 0:
        return Status.MISMATCH.value
    at = _HEADER_BYTES
    for index in range(carried):
        part = part_of(call, index)
        copy(part.dst, mine + at, part.bytes)
        at += aligned(part.bytes)
    return Status.OK.value


@routine
def halve_and_double(lane: Lane, team: Team, part: Part, fold: int) -> int:
    """All-reduce a part's result in place. Each element is reduced on one rank only."""
    me = team.rank
    power = _power_of_two(team.size)
    data, size = part.dst, part.bytes
    partner = member(team, me ^ power) if (me ^ power) < team.size else -1
    status = Status.OK.value
    if me >= power:
        status = stream(lane, partner, data, size, 0, 0, 0, part.dtype, fold)
        return status or stream(lane, 0, 0, 0, partner, data, size, 0, _OVERWRITE)
    if partner >= 0:
        status = stream(lane, 0, 0, 0, partner, data, size, part.dtype, fold)
    given = _ranges()
    bit = 1
    while bit < power and not status:
        half = (size // 2) & -16
        out, n_out = (data, half) if me & bit else (data + half, size - half)
        data, size = (data + half, size - half) if me & bit else (data, half)
        store(given, out)
        store(given + WORD, n_out)
        given += 2 * WORD
        peer = member(team, me ^ bit)
        status = stream(lane, peer, out, n_out, peer, data, size, part.dtype, fold)
        bit *= 2
    while bit > 1 and not status:
        bit //= 2
        given -= 2 * WORD
        back, n_back = load(given), load(given + WORD)
        peer = member(team, me ^ bit)
        status = stream(lane, peer, data, size, peer, back, n_back, 0, _OVERWRITE)
        data, size = min(data, back), size + n_back
    if partner >= 0 and not status:
        status = stream(lane, partner, data, size, 0, 0, 0, 0, _OVERWRITE)
    return status


@routine
def along_tree(lane: Lane, team: Team, part: Part, kind: int, fold: int, root: int) -> int:
    """Broadcast down, or reduce up, a binomial tree."""
    down = kind == Kind.BROADCAST
    if part.dst != part.src and gives(kind, root, team.rank):
        copy(part.dst, part.src, part.bytes)
    me = (team.rank - root) % team.size
    bit = _power_of_two(team.size) if down else 1
    while 0 < bit <= team.size:
        other = me ^ bit
        if me & (bit - 1) == 0 and other < team.size:
            peer = member(team, (other + root) % team.size)
            n_out = part.bytes if (me < other) == down else 0
            n_in = part.bytes - n_out
            how = _OVERWRITE if down else fold
            status = stream(lane, peer, part.dst, n_out, peer, part.dst, n_in, part.dtype, how)
            if status:
                return status
        bit = bit // 2 if down else bit * 2
    return Status.OK.value


@routine
def pairwise(lane: Lane, team: Team, part: Part, kind: int, fold: int, root: int) -> int:
    """Move blocks straight to the ranks that take them, one shift at a time."""
    me = team.rank
    how = fold if kind == Kind.REDUCE_SCATTER else _OVERWRITE
    for shift in range(team.size):
        to = (me + shift) % team.size
        source = (me - shift) % team.size
        src = part.src + (block_start(part, to) if splits(kind) else 0)
        dst = part.dst + (block_start(part, source) if joins(kind) else 0)
        n_out = n_in = 0
        if gives(kind, root, me) and takes(kind, root, to):
            n_out = block_bytes(part, to if splits(kind) else me)
        if gives(kind, root, source) and takes(kind, root, me):
            n_in = block_bytes(part, source if joins(kind) else me)
        if shift == 0:
            copy(dst, src, n_in)
            continue
        status = stream(
            lane, member(team, to), src, n_out, member(team, source), dst, n_in, part.dtype, how
        )
        if status:
            return status
    return Status.OK.value
