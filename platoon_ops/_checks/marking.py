"""Placing the marks that a cost needs, if it is known to count once, for ``optimize``."""

from collections.abc import Collection, Sequence

from pytensor.graph.basic import Apply, Variable

from channel.extend import rank_and_size
from platoon_ops._checks.conventions import ALIKE_RESULTS, Role, is_local, ranks_of, roles_around
from platoon_ops._checks.dataflow import Dataflow, reached
from platoon_ops._compat.observers import differentiated_nodes
from platoon_ops.ops.markers import replicate
from platoon_ops.schedule.graphs import rebuild


def with_marks(cost: Variable, wrt: Sequence[Variable], blocks: Collection[Variable]) -> Variable:
    """Return the cost with every missing ``replicate`` and ``replicated=True`` over all ranks.

    Of the variables in ``wrt``, the ``blocks`` are each rank's own and the others are shared. A
    cost that comes straight from a rank's own work is returned as it is.
    """
    world = tuple(range(rank_and_size()[1]))
    edges = Dataflow([cost]).gradient_edges(wrt, differentiated_nodes([cost], wrt))
    local = [edge for edge in edges if is_local(edge.op, world)]
    exchanged = [
        (edge, roles)
        for edge in edges
        if not is_local(edge.op, world) and (roles := roles_around(edge.op, world))
    ]

    # The cost is shared, and so is all that it, or a replicated value, is computed from locally.
    needed_shared = [cost, *(edge.source for edge, roles in exchanged if roles[0] is Role.SHARED)]
    shared = set(reached(needed_shared, ((edge.target, edge.source) for edge in local)))
    unmarked = {
        edge.target.owner
        for edge, roles in exchanged
        if roles[1] is Role.OWN and edge.target in shared
    }
    can_be_marked = (n.op.kind in ALIKE_RESULTS and ranks_of(n.op) == world for n in unmarked)
    if not all(can_be_marked) or not shared.isdisjoint(blocks):
        return cost
    shared.update(x for x in wrt if x not in blocks)
    shared.update(
        edge.target
        for edge, roles in exchanged
        if roles[1] is Role.SHARED or edge.target.owner in unmarked
    )

    # A rank's own work is what leads to an exchange. A mark belongs wherever that reads the above.
    sending = [edge for edge, roles in exchanged if roles[0] is Role.OWN]
    own = reached(
        (edge.source for edge in sending if edge.source not in shared),
        ((edge.target, edge.source) for edge in local if edge.source not in shared),
    )
    reading = [*sending, *(edge for edge in local if edge.target in own)]
    uses = {edge.use for edge in reading if edge.source in shared}
    marked: dict[Variable, Variable] = {}

    def mark(node: Apply, inputs: list[Variable]) -> list[Variable] | None:
        for index, x in enumerate(node.inputs):
            if (node, index) in uses:
                if x not in marked:
                    marked[x] = replicate(inputs[index], name=x.name)
                inputs[index] = marked[x]
        if node in unmarked:
            return node.op.changed(replicated=True).make_node(*inputs).outputs
        return None

    return rebuild([cost], visit=mark)[0]
