"""Inferring whether a variable has the same value on all ranks of a group."""

from pytensor.graph.basic import Variable
from pytensor.graph.op import Op
from pytensor.raise_op import CheckAndRaise

from channel.extend import Kind
from platoon_ops._checks.conventions import (
    ALIKE_RESULTS,
    Ranks,
    covers,
    is_local,
    overlap,
    ranks_of,
)
from platoon_ops._checks.dataflow import Dataflow, walk
from platoon_ops.ops.base import ExchangeOp
from platoon_ops.ops.consume import Consume
from platoon_ops.ops.shapes import GroupInfo


def _gives_alike(op: Op, group: Ranks) -> bool:
    if not isinstance(op, ExchangeOp) or not covers(ranks_of(op), group):
        return False
    return op.replicated or op.kind in (*ALIKE_RESULTS, Kind.REPLICATE)


def _gives_different(op: Op, group: Ranks) -> bool:
    if isinstance(op, GroupInfo) and op.what == "rank":
        return overlap(op.ranks or group, group)
    return not is_local(op, group) and not _gives_alike(op, group)


def leaves_after_reduction(flow: Dataflow, x: Variable, group: Ranks) -> list[Variable] | None:
    """Return the inputs and constants on which it depends whether a reduced value is alike.

    If all of them are the same on a group's ranks, so is ``x``. The answer is None if ``x`` can
    differ anyway, or does not come from a collective with a result that is alike.
    """

    def sources(y: Variable) -> list[Variable]:
        if y in flow.links:
            return [edge.source for edge in flow.links[y]]
        if y.owner is None or not is_local(y.owner.op, group):
            return []
        if isinstance(y.owner.op, Consume | CheckAndRaise):
            return y.owner.inputs[:1]
        if isinstance(y.owner.op, ExchangeOp) and y.index < y.owner.op.count:
            return [y.owner.inputs[y.index]]
        return y.owner.inputs

    if not any(op.kind != Kind.REPLICATE and _gives_alike(op, group) for op in flow.exchanges):
        return None
    found = [y for y in walk([x], sources) if y not in flow.links]
    if any(_gives_different(y.owner.op, group) for y in found if y.owner):
        return None
    return [y for y in found if y.owner is None]
