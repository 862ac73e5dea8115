"""Ordering a graph's nodes: exchanges go by their sequence keys, as far as dependencies allow."""

import functools
import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import ancestors, toposort

from channel import PlatoonError
from platoon_ops.ops.base import ExchangeOp
from platoon_ops.ops.sequence import Key
from platoon_ops.schedule.graphs import exchanges_in, rebuild


def by_priority(
    nodes: Sequence[Apply],
    before: Callable[[Apply], Iterable[Apply]],
    priority: Callable[[Apply], Any],
) -> Iterator[Apply]:
    """Yield the nodes in a topological order, always taking the ready one of lowest ``priority``.

    ``before(node)`` gives the nodes that must precede it. Ties keep the order of ``nodes``.
    """
    index = {node: i for i, node in enumerate(nodes)}
    missing = {}  # For each node, how many of its predecessors have not been yielded yet.
    followers = defaultdict(list)
    for node in nodes:
        needs = {other for other in before(node) if other in index}
        missing[node] = len(needs)
        for other in needs:
            followers[other].append(node)
    ready = [(priority(node), index[node]) for node in nodes if not missing[node]]
    heapq.heapify(ready)
    while ready:
        node = nodes[heapq.heappop(ready)[1]]
        yield node
        for follower in followers[node]:
            missing[follower] -= 1
            if not missing[follower]:
                heapq.heappush(ready, (priority(follower), index[follower]))


def _keys(nodes: Iterable[Apply]) -> dict[Apply, Key]:
    """Map each node that communicates to its key.

    A loop takes the greatest key inside it. The smallest would not do, because the backward pass of
    a scan also repeats forward exchanges.
    """
    keys = {}
    for node in nodes:
        if inner := [op.sequence.key for op in exchanges_in(node.op) if op.sequence]:
            keys[node] = max(inner)
    return keys


def merge_copies(outputs: list[Variable]) -> list[Variable]:
    """Merge copies of an exchange that have the same inputs into one node."""
    keys = _keys(toposort(outputs))
    if len(set(keys.values())) == len(keys):
        return outputs
    seen: dict[Any, list[Variable]] = {}

    # One object for each, since two signatures of a sparse constant of zeros are never equal.
    @functools.cache
    def signature(x: Variable) -> Any:
        return x.signature() if isinstance(x, Constant) else x

    def merge(node: Apply, inputs: list[Variable]) -> list[Variable]:
        identity = node.op, tuple(map(signature, inputs))
        if identity not in seen:
            seen[identity] = node.clone_with_new_inputs(inputs, strict=False).outputs
        return seen[identity]

    return rebuild(outputs, visit=merge)


def program_order(outputs: list[Variable]) -> list[Apply]:
    """Return all nodes that ``outputs`` depend on, with the exchanges in running order.

    Local nodes come as soon as their inputs are ready. Of the exchanges that are ready, the one
    with the lowest key comes next::

        a = all_reduce(x)       # key (10,)
        b = broadcast(y)        # key (20,)
        c = all_reduce(a + 1)   # key (30,)

    ``program_order([c, b])`` gives the nodes of ``a``, ``a + 1``, ``b`` and ``c``. A plain
    topological sort could put ``b`` first on one rank and last on another.
    """
    nodes = list(toposort(outputs))
    keys = _keys(nodes)
    places = {node: (key, key) for node, key in keys.items()}
    # A non-blocking exchange is placed at its start. In a backward pass, that is where the forward
    # wait stood. But starts match across ranks by their order, which must be that of their keys.
    # So no start is placed before one with a lower key from the same ``grad`` call.
    earliest: dict[Key, Key] = {}
    for node in sorted(keys, key=keys.__getitem__):
        if isinstance(node.op, ExchangeOp) and node.op.sequence and node.op.sequence.span:
            call = keys[node][:1]
            earliest[call] = max(earliest.get(call, ()), node.op.sequence.span[0])
            places[node] = earliest[call], keys[node]
    order = list(
        by_priority(nodes, lambda n: (x.owner for x in n.inputs), lambda n: places.get(n, ()))
    )
    _refuse_unordered_copies(order, keys)
    return order


def _refuse_unordered_copies(order: list[Apply], keys: dict[Apply, Key]) -> None:
    """Raise if two nodes share a key and neither depends on the other, so nothing orders them."""
    copies = defaultdict(list)
    for node in order:
        if node not in keys:
            continue
        if not all(op.sequence and op.sequence.rank_invariant for op in exchanges_in(node.op)):
            copies[keys[node]].append(node)
    for group in copies.values():
        for first, second in itertools.pairwise(group):
            if not any(x.owner is first for x in ancestors(second.inputs)):
                raise PlatoonError(
                    f"{next(exchanges_in(first.op)).exchange} stands twice in this function, as "
                    "copies (from graph_replace, clone_replace or unpickling) that nothing orders, "
                    "so ranks could swap their data. Call the builder once for each use, wrap it "
                    "in an OpFromGraph, or order the copies: consume(second_input, first_result)."
                )
