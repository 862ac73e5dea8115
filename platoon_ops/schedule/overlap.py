"""Placing local work between the starts and the waits of non-blocking exchanges.

Tokens order the exchanges only, and a linker would be free to wait right after a start.
"""

import itertools
from typing import Any

from pytensor.graph.basic import Apply
from pytensor.graph.features import Feature
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import GraphRewriter

from channel._records import Phase
from platoon_ops.schedule.order import by_priority


def _phase(node: Apply) -> Phase | None:
    step = getattr(node.op, "step", None)
    return getattr(step, "phase", None)


class _FixedOrder(Feature):
    """One order of all nodes. It comes after the in-place rewrites and respects theirs."""

    def __init__(self, order: list[Apply]) -> None:
        self._order = order

    def orderings(self, fgraph: FunctionGraph, ordered: bool = True) -> dict[Apply, list[Apply]]:
        present = [node for node in self._order if node in fgraph.apply_nodes]
        return {second: [first] for first, second in itertools.pairwise(present)}

    def clone(self) -> Any:
        return _FixedOrder([])


class Overlap(GraphRewriter):
    def apply(self, fgraph: FunctionGraph) -> None:
        if not any(_phase(node) == Phase.START for node in fgraph.apply_nodes):
            return
        if any(type(node.op).__name__ == "IfElse" for node in fgraph.apply_nodes):
            return  # A fixed order would compute the branches that are not taken.
        nodes, orderings = fgraph.toposort(), fgraph.orderings()

        def before(node: Apply) -> list[Apply]:
            return [x.owner for x in node.inputs if x.owner] + list(orderings.get(node, ()))

        # Each node is as urgent as the first start that needs it. Waits come last.
        last = len(nodes)
        urgency = {node: i for i, node in enumerate(nodes) if _phase(node) == Phase.START}
        for node in reversed(nodes):
            for other in before(node):
                urgency[other] = min(urgency.get(other, last), urgency.get(node, last))
        order = by_priority(
            nodes, before, lambda node: (_phase(node) == Phase.WAIT, urgency.get(node, last))
        )
        fgraph.attach_feature(_FixedOrder(list(order)))
