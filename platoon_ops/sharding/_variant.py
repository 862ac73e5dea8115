"""One compiled form of a sharded function, and the conditions under which it is right.

Knowing shapes makes for better plans, so a variant may assume some: those of the shared variables,
and under JAX those of the inputs too. A *hopeful* variant also takes inputs that are used together
to be equally long, and local ones to be cut alike. The function tests all this before each call.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.shape import SpecifyShape

from platoon_ops.sharding._analysis import Analysis
from platoon_ops.sharding._cuts import Cut
from platoon_ops.sharding._emitter import Emitter
from platoon_ops.sharding._explain import Report, repeated_work
from platoon_ops.sharding._lines import line_of, name_of
from platoon_ops.sharding._partitioner import emit_graph, goal_of, prepared
from platoon_ops.sharding._plan import Plan
from platoon_ops.sharding._prepare import is_dense
from platoon_ops.sharding._request import Request
from platoon_ops.sharding._reshard import Spread
from platoon_ops.sharding._serial import Serial
from platoon_ops.sharding._spec import Sharding
from platoon_ops.sharding._storage import Storage, storage_of
from platoon_ops.sharding._transfer import in_place_of

Shapes = Mapping[Variable, tuple[int, ...]]
#: The extents of each local input's split axes.
Extents = Mapping[tuple[Variable, int], np.ndarray]


class Variant:
    """``known_extents`` are assumed. Without them, the extents are passed in at each call."""

    def __init__(
        self,
        serial: Serial,
        request: Request,
        options: dict[str, Any],
        assumed: Shapes,
        known_extents: Extents,
        is_hopeful: bool,
        compiler: Callable[..., Any],
    ) -> None:
        self._serial, self._request = serial, request
        grid = request.grid
        # An input may be a node's output, whose own inputs must then not be followed.
        self._leaves = {x: x if x.owner is None else x.type(name=x.name) for x in serial.inputs}
        local = {x: request.shardings[x] for x in serial.inputs if x in request.local}
        named = {
            x: sharding
            for x, sharding in request.shardings.items()
            if x not in local and not self._is_stored_so(x, sharding)
        }
        replacements = {x: leaf for x, leaf in self._leaves.items() if leaf is not x}
        for x, value in serial.givens.items():  # Each may use those before it.
            (replacements[x],) = prepared([value], named, replacements)
        updates = [  # What is stored in blocks must keep its shape.
            pt.specify_shape(new, storage.shape) if (storage := storage_of(x)) else new
            for x, new in serial.updates.items()
        ]
        results = prepared(
            [*serial.outputs, *updates],
            named,
            replacements,
        )

        watched = [leaf for leaf in self._leaves.values() if hasattr(leaf.type, "shape")]
        shapes = {self._leaves.get(x, x): shape for x, shape in assumed.items()}
        graph = Analysis(results, shapes, watched if is_hopeful else (), request.independent_draws)
        if graph.guesses and graph.has_misfit:  # A later node has shown a guess to be wrong.
            graph = Analysis(results, shapes, (), request.independent_draws)
        self._graph = graph
        self._check_stored_shapes(results[len(serial.outputs) :])
        shared = [
            x for x in graph_inputs([*results, *serial.updates]) if isinstance(x, SharedVariable)
        ]
        given = {self._leaves[x]: sharding for x, sharding in local.items()}
        pairs = zip(serial.outputs, results, strict=False)
        self._goals = [goal_of(request, graph, *pair, self._leaves) for pair in pairs]
        plan = self._plan(results, given, shared)
        if self._store_followers(plan, results, assumed):
            plan = self._plan(results, given, shared)

        emitter = Emitter(plan, differentiable=False)
        stored = {x: storage for x in shared if (storage := storage_of(x))}
        for x, storage in stored.items():
            emitter.give(x, storage.block, self._stored_spread(emitter, storage))
        variables = {
            **self._leaves,
            **self._give_local_inputs(emitter, local, known_extents, is_hopeful),
        }
        spreads: list[Spread | Sharding] = [*self._goals, *map(emitter.spread, serial.updates)]
        blocks, sent = emit_graph(emitter, results, spreads, watched)

        count = len(serial.outputs)
        targets = [stored[x].block if x in stored else x for x in serial.updates]
        specs = [serial.spec_for(index, variables[x]) for index, x in enumerate(serial.inputs)]
        compile_ = functools.partial(
            compiler,
            [*self._extents_inputs.values(), *specs],
            serial.outputs_like(blocks[:count]),
            updates=[
                (x, in_place_of(x, new)) for x, new in zip(targets, blocks[count:], strict=True)
            ],
            on_unused_input="ignore",
            **options,
        )
        self.compiled = functools.cache(compile_)
        self._demands = [
            (node, pair)
            for node, pairs in graph.demands.items()
            for pair in pairs
            if all(length.follows_from_shapes(watched) for length in pair)
        ]
        in_blocks = {x: storage.sharding for x, storage in stored.items()}
        self.report = Report(grid, request.shardings, sent, repeated_work(plan), in_blocks)

    def _check_stored_shapes(self, updates: Sequence[Variable]) -> None:
        """Refuse an update that is known to change the shape of what is stored in blocks."""
        graph = self._graph
        for x, new in zip(self._serial.updates, updates, strict=True):
            storage = storage_of(x)
            if not (storage and new.owner and isinstance(new.owner.op, SpecifyShape)):
                continue
            lengths = [graph.equalities.key(n).known for n in graph.shape(new.owner.inputs[0])]
            for axis, (old, length) in enumerate(zip(storage.shape, lengths, strict=True)):
                if length not in (None, old):
                    raise ValueError(
                        f"{name_of(x)} is stored in blocks, so its update must keep its shape, and "
                        f"changes axis {axis} from {old} to {length}. Use sharding.set_value."
                    )

    def _is_stored_so(self, x: Variable, sharding: Sharding) -> bool:
        storage = storage_of(x)
        return storage is not None and storage.sharding == sharding

    def _plan(
        self,
        results: Sequence[Variable],
        given: Mapping[Variable, Sharding],
        shared: Sequence[Variable],
    ) -> Plan:
        serial, grid = self._serial, self._request.grid
        stored = {x: storage.sharding for x in shared if (storage := storage_of(x))}
        goals = self._goals + [stored.get(x, grid.replicated) for x in serial.updates]
        return Plan(self._graph, grid, {**given, **stored}, list(zip(results, goals, strict=True)))

    def _store_followers(self, plan: Plan, results: Sequence[Variable], assumed: Shapes) -> bool:
        """Split the state that is only ever read and written in blocks, such as Adam's moments."""
        followers = {}
        for x, new in zip(self._serial.updates, results[len(self._serial.outputs) :], strict=True):
            if storage_of(x) or x in self._request.shardings or x not in assumed or not is_dense(x):
                continue
            sharding = plan.reduced(new)
            keeps_shape = all(
                map(self._graph.equalities.same, self._graph.shape(x), self._graph.shape(new))
            )
            if sharding.split_axes and keeps_shape and set(plan.wants(x)) == {sharding}:
                followers[x] = sharding
        for x, sharding in followers.items():
            Storage(x, self._request.grid, sharding)
        return bool(followers)

    @staticmethod
    def _stored_spread(emitter: Emitter, storage: Storage) -> Spread:
        split = storage.sharding.split_axes.items()
        return Spread(
            storage.sharding,
            {axis: emitter.cuts.even(storage.shape[axis], on) for axis, on in split},
        )

    def _give_local_inputs(
        self, emitter: Emitter, local: Mapping[Variable, Sharding], known: Extents, is_hopeful: bool
    ) -> dict[Variable, Variable]:
        """Return the variable for each one's block."""
        self._extents_inputs: dict[tuple[Variable, int], Variable] = {}
        self._cut_alike: list[tuple[tuple[Variable, int], tuple[Variable, int]]] = []
        firsts: dict[Any, tuple[tuple[Variable, int], Cut]] = {}
        blocks = {}
        for x, sharding in local.items():
            leaf, cuts = self._leaves[x], {}
            for axis, mesh_axes in sharding.split_axes.items():
                length = self._graph.shape(leaf)[axis]
                key = self._graph.equalities.key(length), mesh_axes
                if is_hopeful and key in firsts and not known:
                    self._cut_alike.append((firsts[key][0], (x, axis)))
                    cuts[axis] = firsts[key][1]
                    continue
                if not known:
                    self._extents_inputs[x, axis] = pt.lmatrix()
                extents = known[x, axis] if known else self._extents_inputs[x, axis]
                cuts[axis] = Cut.of(emitter.grid, mesh_axes, extents)
                firsts.setdefault(key, ((x, axis), cuts[axis]))
                emitter.cuts.prefer(length, cuts[axis])
            shape = [None if axis in cuts else n for axis, n in enumerate(x.type.shape)]
            blocks[x] = pt.TensorType(x.dtype, shape)(x.name)
            emitter.give(leaf, blocks[x], Spread(sharding, cuts))
        return blocks

    def _of_leaves(self, shapes: Shapes) -> Shapes:
        return {self._leaves[x]: shape for x, shape in shapes.items()}

    def hopes_hold(self, shapes: Shapes, extents: Extents) -> bool:
        shapes = self._of_leaves(shapes)
        return all(
            a.evaluate(shapes) == b.evaluate(shapes) for a, b in self._graph.guesses
        ) and all(
            np.array_equal(extents[first], extents[second]) for first, second in self._cut_alike
        )

    def check_shapes(self, shapes: Shapes) -> None:
        """Raise as the serial function would, where no rank could tell from its blocks."""
        of_leaves = self._of_leaves(shapes)
        for node, (first, second) in self._demands:
            if first.evaluate(of_leaves) != second.evaluate(of_leaves):
                given = ", ".join(f"{name_of(x)} {shape}" for x, shape in shapes.items())
                raise ValueError(
                    f"The shapes do not fit in {node.op} of {line_of(node.outputs[0])}: "
                    f"one has the length {first.evaluate(of_leaves)} where the other has "
                    f"{second.evaluate(of_leaves)}. The inputs are {given}."
                )

    def __call__(self, extents: Extents, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return self.compiled()(*(extents[key] for key in self._extents_inputs), *args, **kwargs)
