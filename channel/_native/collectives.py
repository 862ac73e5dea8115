"""Every collective, put together from the transports within and between nodes."""

from channel._native.blocks import aligned, block_bytes, gives, layout_of, part_of, splits
from channel._native.folds import combine
from channel._native.language import address, as_team, helper, load, routine, zero
from channel._native.network import agree, along_tree, halve_and_double, pairwise
from channel._native.shared import on_node
from channel._records import CARRY_BYTES, WORD, Call, Fold, Kind, Lane, Site, Status, Team

#: From here on, three or more ranks each reduce one slice, which keeps the traffic flat.
_SLICE_BYTES = 32 << 10


@helper
def _mix(digest: int, word: int) -> int:
    digest = (digest ^ word) * 0x2545F4914F6CDD1D
    return digest ^ ((digest >> 32) & 0xFFFFFFFF)


@routine
def write_header(lane: Lane, site: Site, call: Call) -> int:
    """Hash what the ranks must agree on, and veto arrays that do not fit the group."""
    lane.site = address(site)
    lane.call = address(call)
    lane.flowing = 0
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
    lane.check = check
    lane.schedule = site.schedule if fits else -1
    return fits


@helper
def _total_bytes(call: Call) -> int:
    total = 0
    for index in range(call.parts):
        total += aligned(part_of(call, index).bytes)
    return total


@routine
def across_nodes(lane: Lane, team: Team, call: Call, kind: int, fold: int, root: int) -> int:
    """Meet on each node, then between the nodes' leaders, then on each node again.

    All kinds compare their headers this way, so that ranks in different collectives
    still meet. An all-reduce moves its data along the same path.
    """
    node = as_team(team.node)
    reducing = kind == Kind.ALL_REDUCE
    status = on_node(lane, node, call, Kind.REDUCE if reducing else Kind.BARRIER, fold, 0, 0)
    if team.leaders and (status == Status.OK or status == Status.MISMATCH):
        leaders = as_team(team.leaders)
        small = _total_bytes(call) <= CARRY_BYTES
        status = agree(lane, leaders, call, fold, call.parts if reducing and small else 0)
        lane.flowing = 1
        for index in range(call.parts if reducing and not small else 0):
            status = status or halve_and_double(lane, leaders, part_of(call, index), fold)
    if status != Status.OK and status != Status.MISMATCH:
        return status
    if reducing:
        for index in range(call.parts):
            part = part_of(call, index)
            part.src = part.dst
    status = on_node(lane, node, call, Kind.BROADCAST if reducing else Kind.BARRIER, fold, 0, 0)
    lane.flowing = 1
    for index in range(0 if reducing or kind == Kind.BARRIER else call.parts):
        if kind == Kind.BROADCAST or kind == Kind.REDUCE:
            status = status or along_tree(lane, team, part_of(call, index), kind, fold, root)
        else:
            status = status or pairwise(lane, team, part_of(call, index), kind, fold, root)
    return status


@routine
def collective(lane: Lane, site: Site, call: Call) -> int:
    """Run one collective on a lane."""
    write_header(lane, site, call)
    team = as_team(site.team)
    kind, root = site.kind, site.root
    fold = Fold.SUM.value if site.fold == Fold.MEAN else site.fold
    if team.node:
        status = across_nodes(lane, team, call, kind, fold, root)
    elif kind == Kind.ALL_REDUCE and team.size > 2 and _total_bytes(call) >= _SLICE_BYTES:
        status = on_node(lane, team, call, Kind.REDUCE_SCATTER, fold, 0, team.size)
        status = status or on_node(lane, team, call, Kind.ALL_GATHER, fold, 0, team.size)
    else:
        status = on_node(lane, team, call, kind, fold, root, 0)
    if status == Status.OK and (kind == Kind.REDUCE or site.fold == Fold.MEAN):
        for index in range(call.parts):
            part = part_of(call, index)
            size = block_bytes(part, team.rank)
            if kind == Kind.REDUCE and team.rank != root:
                zero(part.dst, size)
            elif site.fold == Fold.MEAN:
                combine(part.dtype, Fold.MEAN, part.dst, part.dst, team.size, size)
    return status
