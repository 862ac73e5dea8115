"""Which variables are one value that a group's ranks share, and which are each rank's own.

A gradient is right only if the marks agree on that. Local work keeps a variable's role, and each
exchange fixes the roles on its two sides::

    replicate           shared -> own
    replicated=True     own -> shared
    any other           own -> own

So the variables that local work connects must all have one role. Only those between ``wrt`` and the
cost count. On a mesh, each axis is looked at by itself.
"""

import enum
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import pytensor.scalar as ps
from pytensor.graph.basic import Variable
from pytensor.graph.op import Op
from pytensor.tensor.basic import Join, MakeVector
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Sum

from channel.extend import Kind, members, rank_and_size
from platoon_ops._checks.dataflow import Edge, reached
from platoon_ops.ops.base import ExchangeOp
from platoon_ops.ops.consume import Consume
from platoon_ops.ops.messages import Recv, Send
from platoon_ops.schedule.graphs import communicates

Ranks = tuple[int, ...]  #: A group's world ranks, in ascending order.

#: The collectives that give all ranks the same result, and so take ``replicated=True``.
ALIKE_RESULTS = Kind.ALL_REDUCE, Kind.ALL_GATHER, Kind.BROADCAST


class Role(enum.Enum):
    SHARED = enum.auto()
    OWN = enum.auto()


def ranks_of(op: ExchangeOp) -> Ranks:
    return tuple(sorted(members(op.exchange)))


def is_mark(op: Op | None) -> bool:
    return isinstance(op, ExchangeOp) and (op.replicated or op.kind == Kind.REPLICATE)


def overlap(a: Ranks, b: Ranks) -> bool:
    """Whether two groups have more than this rank in common."""
    return len(set(a) & set(b)) > 1


def covers(outer: Ranks, inner: Ranks) -> bool:
    return set(outer) >= set(inner)


def groups_of(ops: Iterable[ExchangeOp]) -> list[Ranks]:
    """The groups in which this rank meets others, in the order of the program."""
    groups = dict.fromkeys(
        map(ranks_of, sorted(ops, key=lambda op: op.sequence.key if op.sequence else ()))
    )
    return [group for group in groups if len(group) > 1 and rank_and_size()[0] in group]


def smallest(groups: Sequence[Ranks]) -> list[Ranks]:
    """The groups that hold no other. On a mesh they are its axes."""
    return [a for a in groups if not any(a != b and covers(a, b) for b in groups)]


def is_local(op: Op | None, group: Ranks) -> bool:
    """Whether an op moves no data among a group's ranks."""
    if isinstance(op, ExchangeOp):
        return op.kind == Kind.BARRIER or not overlap(ranks_of(op), group)
    return not communicates(op) and not (isinstance(op, Consume) and op.exchanges_gradient)


def roles_around(op: Op | None, group: Ranks) -> tuple[Role, Role] | None:
    """The roles of the input and the result of an op that is not local, if they are certain."""
    if not isinstance(op, ExchangeOp) or isinstance(op, Send | Recv):
        return None
    if is_mark(op):
        if not covers(ranks_of(op), group):
            return None
        return (Role.OWN, Role.SHARED) if op.replicated else (Role.SHARED, Role.OWN)
    if op.kind in (Kind.MESSAGE, Kind.REDISTRIBUTE) and not covers(group, ranks_of(op)):
        return None  # Its data may travel along another axis of the mesh only.
    return Role.OWN, Role.OWN


class Reason(NamedTuple):
    """The exchange that fixes a variable's role."""

    op: ExchangeOp
    is_result: bool

    def __str__(self) -> str:
        return f"the {'result' if self.is_result else 'input'} of {self.op.exchange}"


class Roles:
    """The roles along one group. ``terms`` are the variables that the cost is a weighted sum of.

    Each term may have a role of its own. For example, a penalty on shared weights can be added to
    a rank's own loss, and then counts once.
    """

    def __init__(self, edges: Sequence[Edge], group: Ranks, cost: Variable | None) -> None:
        summing, self.terms = _final_sum(edges, cost)
        self._reasons: dict[Role, dict[Variable, Reason]] = {role: {} for role in Role}
        steps = []
        for edge in edges:
            if edge.target in summing:
                continue
            if is_local(edge.op, group):
                steps += [(edge.source, edge.target), (edge.target, edge.source)]
            elif roles := roles_around(edge.op, group):
                assert isinstance(edge.op, ExchangeOp)
                self._reasons[roles[0]].setdefault(edge.source, Reason(edge.op, is_result=False))
                self._reasons[roles[1]][edge.target] = Reason(edge.op, is_result=True)
        self._nearest = {role: reached(self._reasons[role], steps) for role in Role}

    def reason(self, x: Variable, role: Role) -> Reason | None:
        """Why a variable has a role, or None if nothing gives it that one."""
        nearest = self._nearest[role].get(x)
        return None if nearest is None else self._reasons[role][nearest]

    def conflict(self) -> tuple[Reason, Reason] | None:
        """Why some variable is shared, and why it is a rank's own as well."""
        for x in self._nearest[Role.SHARED]:
            if x in self._reasons[Role.OWN]:
                shared = self.reason(x, Role.SHARED)
                assert shared is not None
                return shared, self._reasons[Role.OWN][x]
        return None


def _is_weighted_sum(edges: Sequence[Edge]) -> bool:
    """Whether the op of these edges, which have one target, is linear in their sources together."""
    op, use = edges[0].op, edges[0].use
    scalar_op = getattr(op, "scalar_op", None)
    if isinstance(op, Sum | Consume | DimShuffle | MakeVector | Join):
        return True
    if edges[0].target.type.ndim or use is None:
        return False
    if isinstance(scalar_op, ps.Mul | ps.TrueDiv):
        return len(edges) == 1 and (isinstance(scalar_op, ps.Mul) or use[1] == 0)
    return isinstance(scalar_op, ps.Add | ps.Sub | ps.Neg | ps.Cast | ps.Identity)


def _final_sum(
    edges: Sequence[Edge], cost: Variable | None
) -> tuple[set[Variable], list[Variable]]:
    """The variables that only serve to add up the cost's terms, and those terms."""
    into: defaultdict[Variable, list[Edge]] = defaultdict(list)
    other_uses: defaultdict[Variable, int] = defaultdict(int)
    for edge in edges:
        into[edge.target].append(edge)
        other_uses[edge.source] += 1
    summing = set()
    found = [] if cost is None else [cost]
    for x in found:
        if x not in summing and not other_uses[x] and into[x] and _is_weighted_sum(into[x]):
            summing.add(x)
            for edge in into[x]:
                other_uses[edge.source] -= 1
                found.append(edge.source)
    return summing, [x for x in dict.fromkeys(found) if x not in summing]
