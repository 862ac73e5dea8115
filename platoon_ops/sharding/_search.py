"""Finding the axes that are worth splitting, where the user names none.

The rules say which axes of a node's inputs and outputs go together. Joined over the whole graph,
these form *families*, such as the rows of one data set with all that is computed from them. To
split a family is to split its leaves. Each is tried in turn, the heaviest first, and is kept if the
plan then takes less time. The mesh has one axis.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from pytensor.graph.basic import Apply, Variable

from platoon_ops.sharding._analysis import Analysis
from platoon_ops.sharding._plan import Plan
from platoon_ops.sharding._signature import ndim_of
from platoon_ops.sharding._spec import Grid, Shard, Sharding
from platoon_ops.sharding._work import largest_share, time_of_exchanges, work_by_node

#: A family is split only if that saves this part of the time, or else this much work.
_LEAST_PART, _LEAST_WORK = 0.01, 2000.0


@dataclass(eq=False)
class _Family:
    leaves: dict[Variable, int] = field(default_factory=dict)  #: With the axis of each.
    length: int = 0
    #: Whether a slice, a mask or a reshape makes it from another, whose split would then reach it.
    is_derived: bool = False
    #: The nodes and the lengths of this family, and of all that those ops connect it to.
    nodes: list[Apply] = field(default_factory=list)
    lengths: set[int] = field(default_factory=set)


class _Sets:
    """Disjoint sets, by union and find."""

    def __init__(self) -> None:
        self._parents: dict[Hashable, Hashable] = {}

    def find(self, item: Hashable) -> Hashable:
        while (parent := self._parents.get(item, item)) != item:
            self._parents[item] = self._parents.get(parent, parent)
            item = parent
        return item

    def join(self, first: Hashable, second: Hashable) -> None:
        self._parents[self.find(first)] = self.find(second)


def _families(graph: Analysis, leaves: Sequence[Variable]) -> list[_Family]:
    """The members of a set are pairs of a variable and an axis, or of a node and a label."""
    equal, connected, resized = _Sets(), _Sets(), []
    for first, second, is_equal in _links(graph):
        connected.join(first, second)
        if is_equal:
            equal.join(first, second)
        else:
            resized.append(second)
    derived = set(map(equal.find, resized))

    nodes: defaultdict[Hashable, list[Apply]] = defaultdict(list)
    for node, signature in graph.signatures.items():
        for key in {connected.find((node, label)) for label in signature.labels()}:
            nodes[key].append(node)
    lengths: defaultdict[Hashable, set[int]] = defaultdict(set)
    families: defaultdict[Hashable, _Family] = defaultdict(_Family)
    for x in leaves:
        for axis, length in enumerate(x.type.shape):
            if length is None or length < 2:
                continue
            key, kin = equal.find((x, axis)), connected.find((x, axis))
            lengths[kin].add(length)
            family = families[key]
            family.leaves.setdefault(x, axis)
            family.length, family.is_derived = length, key in derived
            family.nodes, family.lengths = nodes[kin], lengths[kin]
    return list(families.values())


def _links(graph: Analysis) -> Iterator[tuple[Hashable, Hashable, bool]]:
    """The pairs of axes that are split together, and whether they are equally long."""
    for node, signature in graph.signatures.items():
        sides = zip(
            (*node.inputs, *node.outputs), (*signature.inputs, *signature.outputs), strict=True
        )
        for x, labels in sides:
            for axis, label in enumerate(labels or ()):
                if label is not None:
                    keeps = label not in signature.resized or _keeps_length(
                        graph, node, x, axis, label
                    )
                    yield (x, axis), (node, label), keeps
    for node, loop in graph.loops.items():
        for stream in (each for each in loop.streams if each.is_stacked):
            outer = [node.inputs[stream.outer_input]] if stream.inputs else []
            if stream.outer_output is not None:
                outer.append(node.outputs[stream.outer_output])
            for x, stacked in itertools.product((*stream.inputs, *stream.outputs), outer):
                for axis in range(ndim_of(x)):
                    yield (x, axis), (stacked, axis + 1), True


def _keeps_length(graph: Analysis, node: Apply, x: Variable, axis: int, label: Hashable) -> bool:
    """Whether an axis is as long as the one with this label in the node's result."""
    labels = graph.signatures[node].outputs[0]
    if label not in labels:
        return False
    result = graph.shape(node.outputs[0])[labels.index(label)]
    return graph.equalities.same(graph.shape(x)[axis], result)


class _Search:
    def __init__(self, graph: Analysis, outputs: Sequence[Variable], grid: Grid) -> None:
        self._graph, self._grid = graph, grid
        self._goals = [(x, None) for x in outputs]
        self.work = work_by_node(graph)

    def shardings(self, families: Iterable[_Family]) -> dict[Variable, Sharding]:
        """A leaf that several families have is split as the first says."""
        found: dict[Variable, Sharding] = {}
        for family in families:
            for x, axis in family.leaves.items():
                found.setdefault(x, Sharding((Shard(axis),)))
        return found

    def tried(self, families: Iterable[_Family]) -> tuple[dict[Apply, float], float]:
        """The slowest rank's work on each node, and the time of the exchanges."""
        given = self.shardings(families)
        plan = Plan(self._graph, self._grid, given, self._goals)
        left = {node: work * largest_share(plan, node) for node, work in self.work.items()}
        return left, time_of_exchanges(plan, free=given)

    def untouched(self, family: _Family, left: dict[Apply, float]) -> float:
        """The work that is still whole, and that splitting a family could reach."""
        return sum(left[node] for node in family.nodes if left[node] == self.work[node])


def _apart(families: Iterable[_Family]) -> list[_Family]:
    """The families that share no node with any before them."""
    found, taken = [], set[Apply]()
    for family in families:
        if taken.isdisjoint(family.nodes):
            found.append(family)
        taken.update(family.nodes)
    return found


def choose_axes(
    graph: Analysis,
    outputs: Sequence[Variable],
    leaves: Sequence[Variable],
    grid: Grid,
    wanted: Collection[int] = (),
) -> dict[Variable, Sharding]:
    """Choose how to split the leaves, whose shapes must be static. All ranks get the same answer.

    Axes with a length in ``wanted`` come first, and are split whatever their exchanges cost.
    """
    search = _Search(graph, outputs, grid)
    left = dict(search.work)

    def is_wanted(family: _Family) -> bool:
        return not family.lengths.isdisjoint(wanted)

    def priority(family: _Family) -> tuple[bool, float, bool, int]:
        # What a mask picks from split rows is best left where it is, and not cut evenly anew.
        return (
            is_wanted(family),
            search.untouched(family, left),
            not family.is_derived,
            family.length,
        )

    families = sorted(_families(graph, leaves), key=priority, reverse=True)
    # A model may have hundreds of data sets. If none needs an exchange, one plan shows that.
    chosen = _apart([each for each in families if search.untouched(each, left) > _LEAST_WORK])
    after, exchanges = search.tried(chosen)
    if exchanges or wanted:
        chosen = []
    else:
        left = after
    time = sum(left.values())
    for family in [each for each in families if each not in chosen]:
        least = 0 if is_wanted(family) else min(_LEAST_PART * time, _LEAST_WORK)
        if search.untouched(family, left) <= least:
            continue
        after, exchanges = search.tried([*chosen, family])
        if is_wanted(family):
            is_better = sum(after.values()) < sum(left.values())
        else:
            is_better = sum(after.values()) + exchanges < time - least
        if is_better:
            chosen.append(family)
            left, time = after, sum(after.values()) + exchanges
    return search.shardings(chosen)
