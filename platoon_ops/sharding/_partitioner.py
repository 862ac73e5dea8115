"""The passes in order: from a serial graph to this rank's."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from pytensor.basic import as_symbolic
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import graph_inputs

from channel import Mesh
from platoon_ops.ops.shape_kernels import eval_or_apply
from platoon_ops.sharding import _extents, _rules  # noqa: F401 (_rules registers them)
from platoon_ops.sharding._analysis import Analysis
from platoon_ops.sharding._annotations import MEANT_TO_DIFFER
from platoon_ops.sharding._cuts import Cut
from platoon_ops.sharding._emitter import Emitter
from platoon_ops.sharding._explain import Report, repeated_work
from platoon_ops.sharding._lines import line_of, name_of
from platoon_ops.sharding._loop_emitter import checked
from platoon_ops.sharding._plan import Plan
from platoon_ops.sharding._prepare import constrained, inline_inner_graphs, without_named_axes
from platoon_ops.sharding._request import Request, Spec
from platoon_ops.sharding._reshard import Spread
from platoon_ops.sharding._spec import Grid, MeshAxes, Shard, Sharding
from platoon_ops.sharding._storage import storage_of
from platoon_ops.sharding._transfer import Sent, build_exchanges


def prepared(
    outputs: Sequence[Variable],
    shardings: Mapping[Variable, Sharding],
    replacements: Mapping[Variable, Variable],
    differentiable: bool = False,
) -> list[Variable]:
    plain = without_named_axes(constrained(outputs, shardings, replacements))
    return inline_inner_graphs(plain, differentiable)


def emit_graph(
    emitter: Emitter,
    outputs: Sequence[Variable],
    spreads: Sequence[Spread | Sharding],
    watched: Collection[Variable] = (),
) -> tuple[list[Variable], list[Sent]]:
    """Build each output in its spread, or given a sharding alone, with the usual cuts.

    The caller checks the lengths that follow from the shapes of the ``watched`` leaves.
    """
    emitter.emit(emitter.graph.nodes)
    chosen = [
        each if isinstance(each, Spread) else emitter.usual(x, each)
        for x, each in zip(outputs, spreads, strict=True)
    ]
    return finish_graph(emitter, list(map(emitter.block, outputs, chosen)), watched=watched)


def finish_graph(
    emitter: Emitter,
    blocks: list[Variable],
    others: Sequence[Variable] = (),
    watched: Collection[Variable] = (),
) -> tuple[list[Variable], list[Sent]]:
    """Add the checks of lengths to the emitted blocks, and build the exchanges.

    ``others``, such as the blocks' extents, share those exchanges and are returned after them.
    """
    graph = emitter.graph
    demands = [
        pair
        for node in graph.nodes
        if node not in graph.loops
        for pair in graph.demands.get(node, ())
        if not all(length.follows_from_shapes(watched) for length in pair)
    ]
    outputs = [*checked(emitter, blocks, demands), *others]
    return build_exchanges(outputs, emitter.grid, emitter.sent_within, emitter.resharder.summed)


def ranks_at(grid: Grid, mesh_axes: MeshAxes) -> np.ndarray:
    """A row for each block along these mesh axes, with the ranks that hold it."""
    ranks = np.arange(grid.count(tuple(grid.axes))).reshape(grid.shape)
    return np.moveaxis(ranks, mesh_axes, range(len(mesh_axes))).reshape(grid.count(mesh_axes), -1)


def partition(
    outputs: Variable | Sequence[Variable],
    shard: Mapping[Variable, Spec] | None = None,
    *,
    mesh: Mesh | None = None,
    local: Iterable[Variable] = (),
    random: str = "serial",
) -> Any:
    """Turn a serial graph into this rank's, with the exchanges placed. All ranks call it alike.

    The results are ordinary variables of the same inputs, and can be differentiated to any order.
    :func:`function` describes the arguments. It makes better plans, since it sees the gradient too.
    Here a shared variable is never stored in blocks: each rank keeps it whole and reads its part.

    Examples
    --------
    >>> from platoon_ops import sharding
    >>> x, w = pt.dvector("x"), pt.dscalar("w")
    >>> cost = sharding.partition(((w * x) ** 2).sum(), shard={x: 0})
    >>> pytensor.function([x, w], pytensor.grad(cost, w))([1, 2, 3], 0.5)
    array(14.)
    """
    request = Request.checked(shard, Grid.of(mesh), local, random)
    serial = list(map(as_symbolic, outputs if isinstance(outputs, list | tuple) else [outputs]))
    leaves = list(graph_inputs(serial))
    request.check_graph(leaves + [x for x in request.local if x.owner is None], serial, serial)
    grid = request.grid
    blocks_in = {
        x: request.shardings[x] for x in request.shardings if x in request.local and x.owner is None
    }
    MEANT_TO_DIFFER.update(x for x, sharding in blocks_in.items() if sharding.split_axes)
    named = {x: sharding for x, sharding in request.shardings.items() if x not in blocks_in}
    graph_outputs = prepared(serial, named, {}, differentiable=True)
    graph = Analysis(
        graph_outputs, {}, independent_draws=request.independent_draws, differentiable=True
    )
    for x in graph.readers:
        if storage_of(x):
            raise ValueError(
                f"{name_of(x)} is stored in blocks, so only sharding.function can read it."
            )
    for x in leaves:
        update = getattr(x, "default_update", None)
        if update is not None and not blocks_in.keys().isdisjoint(graph_inputs([update])):
            raise ValueError(
                f"The default update of {name_of(x)} depends on a local input, and would see only "
                "its block. Use sharding.function."
            )
    inputs = {x: x for x in leaves}
    goals = [
        goal_of(request, graph, *pair, inputs) for pair in zip(serial, graph_outputs, strict=True)
    ]
    plan = Plan(graph, grid, blocks_in, list(zip(graph_outputs, goals, strict=True)))
    emitter = Emitter(plan, differentiable=True)
    for x, sharding in blocks_in.items():
        emitter.give(x, x, _measured(emitter, x, sharding))
    results, sent = emit_graph(emitter, graph_outputs, goals)
    Report(grid, request.shardings, sent, repeated_work(plan)).warn()
    return results if isinstance(outputs, list | tuple) else results[0]


def goal_of(
    request: Request,
    graph: Analysis,
    output: Variable,
    result: Variable,
    inputs: Mapping[Variable, Variable],
) -> Sharding:
    """The sharding in which an output is returned. ``result`` and ``inputs`` are as in ``graph``.

    That of a local output must not depend on the plan, or the user could not tell which block it
    is. Unless it is named, it is split as the first split input is that has an axis of its length.
    """
    if output not in request.local or request.grid.count(tuple(request.grid.axes)) == 1:
        return request.grid.replicated
    if output in request.shardings:
        return request.shardings[output]
    for x in sorted(
        (x for x in request.shardings if x in inputs), key=lambda x: x not in request.local
    ):
        goal = request.grid.replicated
        for axis, mesh_axes in request.shardings[x].split_axes.items():
            length = graph.shape(inputs[x])[axis]
            alike = [
                k for k, n in enumerate(graph.shape(result)) if graph.equalities.same(n, length)
            ]
            if axis in alike or len(alike) == 1:
                goal = goal.replace(mesh_axes, Shard(axis if axis in alike else alike[0]))
        if goal.split_axes:
            return goal
    raise ValueError(
        f"The output {name_of(output)} is local, and is not as long as a split input on any axis. "
        "Name it in shard."
    )


def _measured(emitter: Emitter, x: Variable, sharding: Sharding) -> Spread:
    """The spread of a local input, from all ranks' shapes at run time."""
    if sharding.is_replicated:
        return emitter.replicated
    grid, cuts = emitter.grid, {}
    shapes = emitter.resharder.stacked(x.shape, tuple(grid.axes), line_of(x), replicated=True)
    for axis, mesh_axes in sharding.split_axes.items():
        if x.type.shape[axis] is not None:
            raise ValueError(
                f"{name_of(x)} is local, so its type must leave the length of axis {axis} open."
            )
        _, extents = eval_or_apply(
            _extents.of_blocks, shapes, ranks_at(grid, mesh_axes), settings=(axis,)
        )
        cuts[axis] = Cut.of(grid, mesh_axes, extents)
        emitter.cuts.prefer(emitter.graph.shape(x)[axis], cuts[axis])
    return Spread(sharding, cuts)
