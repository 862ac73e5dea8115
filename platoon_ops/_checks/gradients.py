"""What each gradient means under the two conventions, and the checks that follow from it."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pytensor.scalar as ps
from pytensor.compile.ops import ViewOp
from pytensor.graph.basic import Variable
from pytensor.graph.op import Op
from pytensor.tensor.basic import Join, MakeVector
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.reshape import JoinDims
from pytensor.tensor.shape import Reshape, SpecifyShape

from channel import Group
from channel.extend import Kind, known_place, rank_and_size, source_line
from platoon_ops._checks.alike import deciding_leaves, is_reduced
from platoon_ops._checks.conventions import (
    ALIKE_RESULTS,
    Ranks,
    Reason,
    Role,
    Roles,
    covers,
    groups_of,
    is_mark,
    smallest,
)
from platoon_ops._checks.dataflow import Dataflow, walk
from platoon_ops._checks.warning import warn
from platoon_ops._compat.observers import GradCall
from platoon_ops.ops.base import ExchangeOp
from platoon_ops.ops.consume import Consume
from platoon_ops.schedule.graphs import communicates
from platoon_ops.sharding._lines import name_of

#: The inputs and shared variables that something has been differentiated by.
PARAMETERS: "weakref.WeakSet[Variable]" = weakref.WeakSet()


BLOCK_ADVICE = "If it is a block, pass as group= only the ranks that hold the same block"


class SuspectCost(NamedTuple):
    """A cost that is marked as each rank's own, but is one value if its leaves are alike."""

    group: Ranks
    leaves: tuple[Variable, ...]
    reason: Reason
    where: str


@dataclass(eq=False)
class Gradient:
    """What is known of a gradient. The sets hold groups of ranks."""

    parameter: Variable
    where: str  #: The line of the call of ``grad``.
    shared_in: set[Ranks] = field(default_factory=set)  #: It is summed over these already.
    own_in: set[Ranks] = field(default_factory=set)
    counts_once_in: set[Ranks] = field(default_factory=set)  #: The cost is one value in these.
    #: The cost has no marks along these, but is the same on all ranks if the given leaves are.
    reduced_costs: dict[Ranks, list[Variable]] = field(default_factory=dict)
    checked_in: set[Ranks] = field(default_factory=set)  #: It went into ``average_gradients``.
    averaged_in: set[Ranks] = field(default_factory=set)  #: It came out of that.
    suspect_costs: list[SuspectCost] = field(default_factory=list)


class _Records(tuple[Gradient, ...]):
    """The tag of a gradient. It is true of this job only, so a pickle has an empty one."""

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()


def records_of(x: Variable) -> Sequence[Gradient]:
    """One variable can be the gradient of several, as for ``a + b``."""
    return getattr(x.tag, "platoon_gradients", ())


def add_records(x: Variable, records: Iterable[Gradient]) -> None:
    x.tag.platoon_gradients = _Records([*records_of(x), *records])


def rearranges(op: Op) -> bool:
    """Whether an op only moves entries, or changes their type or sign."""
    if isinstance(op, Elemwise):
        return isinstance(op.scalar_op, ps.Cast | ps.Identity | ps.Neg)
    return isinstance(
        op, Consume | DimShuffle | Join | JoinDims | MakeVector | Reshape | SpecifyShape | ViewOp
    )


def rescales(op: Op) -> bool:
    """Whether an op does no more than one does to a gradient before reducing it."""
    scalar_op = op.scalar_op if isinstance(op, Elemwise) else None
    return rearranges(op) or isinstance(
        scalar_op, ps.Add | ps.Sub | ps.Mul | ps.TrueDiv | ps.Clip | ps.Switch
    )


def origins(x: Variable, through: Callable[[Op], bool]) -> list[Variable]:
    """The variables that ``x`` is made from by ops of a kind. The search ends at gradients."""

    def sources(y: Variable) -> list[Variable]:
        if records_of(y) or y.owner is None or not through(y.owner.op):
            return []
        if isinstance(y.owner.op, ExchangeOp):
            return [y.owner.inputs[y.index]]
        return y.owner.inputs[:1] if isinstance(y.owner.op, Consume) else y.owner.inputs

    return list(walk([x], sources))


def gradients_in(x: Variable, through: Callable[[Op], bool]) -> list[Gradient]:
    return [record for y in origins(x, through) for record in records_of(y)]


def note_gradients(call: GradCall) -> None:
    """Warn if the marks contradict each other, and else record what the gradients mean."""
    if known_place() == (0, 1):
        return
    where = source_line()
    records = [Gradient(x, where) for x in call.wrt]
    if any(communicates(node.op) for node in call.nodes):
        _find_roles(call, records, where)
    for record, gradient in zip(records, call.gradients, strict=True):
        if record.parameter.owner is None:
            PARAMETERS.add(record.parameter)
        if gradient is not None and gradient.owner is not None:
            add_records(gradient, [record])
            # PyTensor's own record of the stack may end before it reaches the user's code.
            gradient.tag.platoon_line = where


def _find_roles(call: GradCall, records: list[Gradient], where: str) -> None:
    flow = Dataflow(call.roots)
    edges = flow.gradient_edges(call.wrt, call.nodes)
    marked = groups_of(edge.op for edge in edges if edge.op is not None and is_mark(edge.op))
    is_cost = len(call.roots) == 1 and getattr(call.roots[0].type, "ndim", None) == 0
    cost = call.roots[0] if is_cost else None
    all_axes = smallest(groups_of(flow.exchanges))
    axes = [axis for axis in all_axes if any(covers(group, axis) for group in marked)]
    roles_along = {axis: Roles(edges, axis, cost) for axis in axes}
    for axis, roles in roles_along.items():
        if conflict := roles.conflict():
            # Ranks that send each other messages often have different graphs.
            has_messages = any(op.kind == Kind.MESSAGE for op in flow.exchanges)
            if has_messages or rank_and_size()[0] == axis[0]:
                warn(_describe_conflict(*conflict, where), where)
            return

    reduced_costs = {}
    for axis in all_axes:
        if cost is not None and is_reduced(flow, axis):
            leaves = deciding_leaves([cost], axis, flow.links)
            if leaves is not None:
                reduced_costs[axis] = leaves
    counts_once_in, suspect_costs = set(), []
    for axis, roles in roles_along.items():
        own = next(filter(None, (roles.reason(term, Role.OWN) for term in roles.terms)), None)
        if own is None and any(roles.reason(term, Role.SHARED) for term in roles.terms):
            counts_once_in.add(axis)
        if own is not None and axis in reduced_costs:
            suspect_costs.append(SuspectCost(axis, tuple(reduced_costs[axis]), own, where))
    # A mesh may have an axis along which nothing is exchanged alone.
    counts_once_in |= {
        group
        for group in marked
        if {axis for axis in axes if covers(group, axis)} <= counts_once_in
    }
    for record in records:
        record.counts_once_in, record.suspect_costs = counts_once_in, suspect_costs
        record.reduced_costs = {a: each for a, each in reduced_costs.items() if a not in axes}
        for axis, roles in roles_along.items():
            if roles.reason(record.parameter, Role.SHARED):
                record.shared_in.add(axis)
            elif roles.reason(record.parameter, Role.OWN):
                record.own_in.add(axis)


def takes_replicated(reason: Reason) -> bool:
    """Whether ``replicated=True`` would turn this reason into its opposite."""
    return reason.is_result and reason.op.kind in ALIKE_RESULTS


def _describe_conflict(shared: Reason, own: Reason, where: str) -> str:
    cure = "Wrap the shared value in replicate(...) where it enters a rank's own work"
    if takes_replicated(own):
        cure += f", or pass replicated=True to {own.op.exchange} if all ranks use its result alike"
    elif own.is_result and own.op.kind == Kind.REPLICATE:
        cure += ", and only there: work that all ranks do alike takes the value itself"
    return (
        f"The gradient at {where} mixes the two conventions, so it is probably wrong: {shared} is "
        f"one value that the ranks share, and {own} is each rank's own, but no mark stands between "
        f"the two. {cure}."
    )


def check_reduction(
    records: Sequence[Gradient], group: Ranks, how: str, title: str, where: str
) -> None:
    """Warn if the gradients' convention does not go with a reduction of them.

    ``how`` is "sum", "mean" or "compressed", which is a mean too. ``title`` names the reduction.
    """
    if rank_and_size()[0] != group[0]:
        return
    for record in records:
        is_shared = any(covers(group, axis) for axis in record.shared_in)
        once = [axis for axis in record.counts_once_in if covers(group, axis)]
        if how != "sum" and record.own_in.intersection(once):
            trouble = (
                "is this rank's term of the gradient of a cost that counts once (replicated=True), "
                "so the mean is too small by the number of ranks. Wrap the parameter in "
                "replicate(...) and do not average, or average the gradient of each rank's own "
                f"cost. {BLOCK_ADVICE}"
            )
        elif is_shared and (how != "mean" or not once):
            effect = {
                "sum": "another sum multiplies it by the number of ranks",
                "mean": "it stays the sum of the ranks' gradients, and is not their mean",
                "compressed": "it has travelled in full, and compressing it saves nothing",
            }
            trouble = (
                "is summed over the ranks already, by replicate(...) or a layer of parallel, so "
                f"{effect[how]}. Use it as it is, or reduce the gradient of each rank's own cost, "
                "computed from plain tensors without replicate, as by training.conv and "
                "BatchNorm(over=...)"
            )
        else:
            continue
        warn(
            f"{title} mixes the two conventions: the gradient of {name_of(record.parameter)} from "
            f"{record.where} {trouble}.",
            where,
        )
        return


def note_average(
    gradients: Sequence[Variable],
    means: Sequence[Variable],
    group: Group | None,
    is_compressed: bool,
) -> None:
    """Check the arguments of ``average_gradients``, and record what its results are."""
    records = [gradients_in(gradient, rescales) for gradient in gradients]
    if not any(records):
        return
    where = source_line()
    ranks = tuple(sorted(group.ranks if group is not None else range(rank_and_size()[1])))
    how = "compressed" if is_compressed else "mean"
    everything = [record for each in records for record in each]
    check_reduction(everything, ranks, how, f"average_gradients at {where}", where)
    for mean, of_mean in zip(means, records, strict=True):
        for record in of_mean:
            record.checked_in.add(ranks)
            averaged_in = {*record.averaged_in, ranks}
            add_records(mean, [Gradient(record.parameter, record.where, averaged_in=averaged_in)])


def note_sum_of(total: Variable, new_value: Variable) -> None:
    """Let a shared variable stand for the gradients that its update adds to it."""
    added = gradients_in(new_value, rescales)
    if added := [record for record in added if record not in records_of(total)]:
        add_records(total, added)
