"""Every collective, put together from the transports within and between nodes."""

from channel._native.blocks import aligned, block_bytes, gives, layout_of, part_of, splits
from channel._native.boxes import box_length, box_of
from channel._native.folds import combine
from channel._native.halves import reduce_in_halves
from channel._native.language import address, as_team, copy, helper, load, routine, zero
from channel._native.moves import elements_sent, move_across_nodes, move_on_node
from channel._native.network import agree, along_tree, halve_and_double, pairwise
from channel._native.shared import on_node
from channel._records import (
    CARRY_BYTES,
    SCRATCH_BYTES,
    WORD,
    Call,
    Fold,
    Kind,
    Lane,
    Site,
    Status,
    Team,
)

#: From here on, the ranks each reduce one slice, which keeps the traffic flat.
_SLICE_BYTES = 32 << 10


@helper
def _mix(digest: int, word: int) -> int:
    digest = (digest ^ word) * 0x2545F4914F6CDD1D
    return digest ^ ((digest >> 32) & 0xFFFFFFFF)


@helper
def _move_header(site: Site, call: Call) -> tuple[int, bool]:
    """The table stands for the lengths of the boxes' axes, which differ between ranks."""
    part = part_of(call, 0)
    box, check, fits = box_of(part, site.size, site.root, site.rank), site.signature, True
    for index in range(part.n_sizes):
        check = _mix(check, load(part.sizes + index * WORD))
    for index in range(call.words):
        word = load(layout_of(call) + index * WORD)
        if 0 <= index - 2 < load(part.sizes):
            fits &= word == box_length(box, index - 2)
        else:
            check = _mix(check, word)
    return check, fits


@helper
def _block_header(site: Site, call: Call) -> tuple[int, bool]:
    check = site.signature
    for index in range(call.words):
        check = _mix(check, load(layout_of(call) + index * WORD))
    fits = True
    for index in range(call.parts):
        part = part_of(call, index)
        rows = site.size
        if part.sizes:
            fits &= part.n_sizes == site.size
            rows = 0
            for rank in range(part.n_sizes):
                size = load(part.sizes + rank * WORD)
                check = _mix(check, size)
                fits &= size >= 0
                if splits(site.kind) or rank == site.rank:
                    rows += size
        if part.length >= 0 and gives(site.kind, site.root, site.rank):
            fits &= part.length == rows
    return check, fits


@routine
def write_header(lane: Lane, site: Site, call: Call) -> int:
    """Hash what the ranks must agree on, and veto arrays that do not fit the group."""
    lane.site = address(site)
    lane.call = address(call)
    lane.flowing = 0
    check, fits = _move_header(site, call) if site.kind == Kind.MOVE else _block_header(site, call)
    lane.check = check
    lane.schedule = site.schedule if fits else -1
    return fits


@helper
def _total_bytes(call: Call) -> int:
    total = 0
    for index in range(call.parts):
        total += aligned(part_of(call, index).bytes)
    return total


@helper
def _keep_inputs(lane: Lane, call: Call, restore: bool) -> None:
    """Save, or put back, the small inputs that a result overwrites."""
    at = lane.scratch + SCRATCH_BYTES // 2
    for index in range(call.parts):
        part = part_of(call, index)
        if part.src == part.dst:
            copy(part.dst if restore else at, at if restore else part.dst, part.bytes)
        at += aligned(part.bytes)


@helper
def _share_results(lane: Lane, node: Team, call: Call) -> int:
    for index in range(call.parts):
        part = part_of(call, index)
        part.src = part.dst
    return on_node(lane, node, call, Kind.BROADCAST, 0, 0, 0)


@routine
def meet_across_nodes(lane: Lane, team: Team, call: Call, fold: int, carrying: int) -> int:
    """Meet on each node, then between the nodes' leaders, then on each node again.

    All kinds compare their headers this way, so that ranks in different collectives
    still meet. A small all-reduce is carried along.
    """
    node = as_team(team.node)
    if carrying and team.leaders:
        _keep_inputs(lane, call, False)
    status = on_node(lane, node, call, Kind.REDUCE if carrying else Kind.BARRIER, fold, 0, 0)
    if team.leaders and (status == Status.OK or status == Status.MISMATCH):
        status = agree(lane, as_team(team.leaders), call, fold, call.parts * carrying)
        if status and carrying:
            _keep_inputs(lane, call, True)
    if status != Status.OK and status != Status.MISMATCH:
        return status
    if carrying:
        return _share_results(lane, node, call)
    return on_node(lane, node, call, Kind.BARRIER, 0, 0, 0)


@routine
def across_nodes(lane: Lane, team: Team, call: Call, kind: int, fold: int, root: int) -> int:
    carrying = kind == Kind.ALL_REDUCE and _total_bytes(call) <= CARRY_BYTES
    status = meet_across_nodes(lane, team, call, fold, carrying)
    if status or carrying or kind == Kind.BARRIER:
        return status
    lane.flowing = 1
    if kind == Kind.MOVE:
        return move_across_nodes(lane, team, part_of(call, 0), root)
    node = as_team(team.node)
    if kind == Kind.ALL_REDUCE:
        status = on_node(lane, node, call, Kind.REDUCE, fold, 0, 0)
        for index in range(call.parts if team.leaders else 0):
            part = part_of(call, index)
            status = status or halve_and_double(lane, as_team(team.leaders), part, fold)
        return status or _share_results(lane, node, call)
    for index in range(call.parts):
        if kind == Kind.BROADCAST or kind == Kind.REDUCE:
            status = status or along_tree(lane, team, part_of(call, index), kind, fold, root)
        else:
            status = status or pairwise(lane, team, part_of(call, index), kind, fold, root)
    return status


@routine
def collective(lane: Lane, site: Site, call: Call) -> int:
    """Run one collective on a lane."""
    fits = write_header(lane, site, call)
    team = as_team(site.team)
    kind, root = site.kind, site.root
    fold = Fold.SUM.value if site.fold == Fold.MEAN else site.fold
    if team.node:
        status = across_nodes(lane, team, call, kind, fold, root)
    elif kind == Kind.MOVE:
        status = move_on_node(lane, team, part_of(call, 0), root)
    elif fits and kind == Kind.ALL_REDUCE and team.size > 1 and _total_bytes(call) >= _SLICE_BYTES:
        if team.size == 2:
            return reduce_in_halves(lane, team, call, site.fold)
        status = on_node(lane, team, call, Kind.REDUCE_SCATTER, fold, 0, team.size)
        status = status or on_node(lane, team, call, Kind.ALL_GATHER, fold, 0, team.size)
    else:
        status = on_node(lane, team, call, kind, fold, root, 0)
    if status == Status.OK and kind == Kind.MOVE:
        part_of(call, 0).length = elements_sent(team, part_of(call, 0), root)
    if status == Status.OK and (kind == Kind.REDUCE or site.fold == Fold.MEAN):
        for index in range(call.parts):
            part = part_of(call, index)
            size = block_bytes(part, team.rank)
            if kind == Kind.REDUCE and team.rank != root:
                zero(part.dst, size)
            elif site.fold == Fold.MEAN:
                combine(part.dtype, Fold.MEAN, part.dst, part.dst, team.size, size)
    return status
