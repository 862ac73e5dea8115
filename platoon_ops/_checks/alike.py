"""Inferring whether a variable has the same value on all ranks of a group."""

from collections.abc import Container, Iterable, Mapping

from pytensor.graph.basic import Variable
from pytensor.graph.op import Op
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.type_other import NoneTypeT

from channel.extend import Kind
from platoon_ops._checks.conventions import (
    ALIKE_RESULTS,
    Ranks,
    covers,
    is_local,
    overlap,
    ranks_of,
)
from platoon_ops._checks.dataflow import Dataflow, Edge, walk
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


def is_reduced(flow: Dataflow, group: Ranks) -> bool:
    """Whether a graph has a collective that gives all of a group's ranks the same result."""
    return any(op.kind != Kind.REPLICATE and _gives_alike(op, group) for op in flow.exchanges)


def deciding_leaves(
    variables: Iterable[Variable],
    group: Ranks,
    links: Mapping[Variable, list[Edge]] | None = None,
    ignored: Container[Variable] = (),
) -> list[Variable] | None:
    """Return the inputs and constants on which it depends whether some variables are alike.

    If all of those are the same on a group's ranks, so are the variables, as far as they do not
    depend on the ``ignored``. The answer is None if they can differ anyway, or if a leaf is of a
    type that cannot be compared. ``links`` are those of a ``Dataflow``.
    """
    links = links or {}

    def sources(x: Variable) -> list[Variable]:
        if x in links:
            return [edge.source for edge in links[x]]
        if x in ignored or x.owner is None or not is_local(x.owner.op, group):
            return []
        if isinstance(x.owner.op, Consume | CheckAndRaise):
            return x.owner.inputs[:1]
        if isinstance(x.owner.op, ExchangeOp) and x.index < x.owner.op.count:
            return [x.owner.inputs[x.index]]
        return x.owner.inputs

    found = [x for x in walk(variables, sources) if x not in links and x not in ignored]
    if any(_gives_different(x.owner.op, group) for x in found if x.owner):
        return None
    leaves = [x for x in found if x.owner is None and not isinstance(x.type, NoneTypeT)]
    if all(hasattr(x.type, "dtype") or isinstance(x.type, RandomType) for x in leaves):
        return leaves
    return None
