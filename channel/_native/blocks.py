"""Where each rank's block lies in the arrays of a call."""

import ctypes

from channel._native.language import address, as_part, helper, load
from channel._records import WORD, Call, Kind, Part, Team

CALL_BYTES = ctypes.sizeof(Call)
PART_BYTES = ctypes.sizeof(Part)


@helper
def part_of(call: Call, index: int) -> Part:
    return as_part(address(call) + CALL_BYTES + index * PART_BYTES)


@helper
def layout_of(call: Call) -> int:
    return address(part_of(call, call.parts))


@helper
def member(team: Team, rank: int) -> int:
    """The world rank of a team's rank."""
    return load(team.members + rank * WORD)


@helper
def aligned(size: int) -> int:
    """Round up so that what follows begins on an element of any dtype."""
    return (size + 15) & -16


@helper
def block_bytes(part: Part, rank: int) -> int:
    return part.bytes * load(part.sizes + rank * WORD) if part.sizes else part.bytes


@helper
def block_start(part: Part, rank: int) -> int:
    if not part.sizes:
        return rank * part.bytes
    rows = 0
    for before in range(rank):
        rows += load(part.sizes + before * WORD)
    return rows * part.bytes


@helper
def splits(kind: int) -> bool:
    """Whether an input holds a block for each rank."""
    return kind == Kind.SCATTER or kind == Kind.REDUCE_SCATTER or kind == Kind.ALL_TO_ALL


@helper
def joins(kind: int) -> bool:
    """Whether a result holds a block from each rank."""
    return kind == Kind.GATHER or kind == Kind.ALL_GATHER or kind == Kind.ALL_TO_ALL


@helper
def gives(kind: int, root: int, rank: int) -> bool:
    """Whether a rank's input is read."""
    return rank == root or not (kind == Kind.BROADCAST or kind == Kind.SCATTER)


@helper
def takes(kind: int, root: int, rank: int) -> bool:
    """Whether a rank receives data."""
    return rank == root or not (kind == Kind.REDUCE or kind == Kind.GATHER)


@helper
def input_bytes(kind: int, root: int, team: Team, part: Part) -> int:
    if not gives(kind, root, team.rank):
        return 0
    return block_start(part, team.size) if splits(kind) else block_bytes(part, team.rank)


@helper
def output_bytes(kind: int, root: int, team: Team, part: Part) -> int:
    if not takes(kind, root, team.rank):
        return 0
    return block_start(part, team.size) if joins(kind) else block_bytes(part, team.rank)
