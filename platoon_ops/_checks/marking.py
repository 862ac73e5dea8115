"""Placing the marks that a cost needs, if it is known to count once, for ``optimize``."""

import math
from collections.abc import Collection, Sequence

from pytensor.graph.basic import Apply, Variable

from channel.extend import Exchange, Kind, rank_and_size, source_line
from platoon_ops._checks.conventions import (
    ALIKE_RESULTS,
    Ranks,
    Role,
    covers,
    groups_of,
    is_local,
    ranks_of,
    roles_around,
    smallest,
)
from platoon_ops._checks.dataflow import Dataflow, reached
from platoon_ops._compat.observers import differentiated_nodes
from platoon_ops.ops.markers import Replicate
from platoon_ops.schedule.graphs import rebuild, remake_scan


def with_marks(cost: Variable, wrt: Sequence[Variable], blocks: Collection[Variable]) -> Variable:
    """Return the cost with every ``replicate`` and ``replicated=True`` that it lacks.

    Of the variables in ``wrt``, the ``blocks`` are each rank's own and the others are shared. A
    cost that comes straight from a rank's own work is returned as it is.
    """
    size = rank_and_size()[1]
    axes = smallest(groups_of(Dataflow([cost]).exchanges))
    if math.prod(map(len, axes)) != size:  # The groups are not the axes of a mesh.
        axes = [tuple(range(size))]
    for axis in axes:
        cost = _with_marks_along(axis, cost, wrt, blocks)
    return cost


def _with_marks_along(
    group: Ranks, cost: Variable, wrt: Sequence[Variable], blocks: Collection[Variable]
) -> Variable:
    flow = Dataflow([cost])
    edges = flow.gradient_edges(wrt, differentiated_nodes([cost], wrt))
    local = [edge for edge in edges if is_local(edge.op, group)]
    exchanged = [
        (edge, roles)
        for edge in edges
        if not is_local(edge.op, group) and (roles := roles_around(edge.op, group))
    ]

    # The cost is shared, and so is all that it, or either side of a mark, is computed from locally.
    # What a scan's step returns has the same role in the next step, and after the scan.
    starts = [cost]
    starts += [edge.source for edge, roles in exchanged if roles[0] is Role.SHARED]
    starts += [edge.target for edge, roles in exchanged if roles[1] is Role.SHARED]
    steps = [(edge.target, edge.source) for edge in local]
    steps += [(edge.source, edge.target) for edge in local if edge.use is None]
    shared = set(reached(starts, steps))
    unmarked = {
        edge.target.owner
        for edge, roles in exchanged
        if roles[1] is Role.OWN and edge.target in shared
    }
    can_be_marked = (n.op.kind in ALIKE_RESULTS and covers(ranks_of(n.op), group) for n in unmarked)
    if not all(can_be_marked) or not shared.isdisjoint(blocks):
        return cost
    shared.update(x for x in wrt if x not in blocks)
    shared.update(x for node in unmarked for x in node.outputs)

    # A rank's own work is what leads to an exchange. A mark belongs wherever that reads the above.
    sending = [edge for edge, roles in exchanged if roles[0] is Role.OWN]
    own = reached(
        (edge.source for edge in sending if edge.source not in shared),
        ((edge.target, edge.source) for edge in local if edge.source not in shared),
    )
    reading = [*sending, *(edge for edge in local if edge.target in own)]
    uses = {edge.use for edge in reading if edge.source in shared}
    replicate = Replicate.of(Exchange(Kind.REPLICATE, ranks=group, where=source_line())).build
    marked: dict[Variable, Variable] = {}

    def mark(node: Apply, inputs: list[Variable]) -> list[Variable] | None:
        for index, x in enumerate(node.inputs):
            if (node, index) in uses:
                if x not in marked:
                    marked[x] = replicate(inputs[index])
                inputs[index] = marked[x]
        if node in unmarked:
            return node.op.changed(replicated=True).make_node(*inputs).outputs
        if node in flow.steps:
            step_inputs, step_outputs = flow.steps[node]
            new_outputs = rebuild(step_outputs, visit=mark)
            if new_outputs != step_outputs:
                loop = remake_scan(node.op, step_inputs, new_outputs, node.op.info)
                return loop.make_node(*inputs).outputs
        return None

    return rebuild([cost], visit=mark)[0]
