"""Reading the arguments ``shard``, ``mesh``, ``local`` and ``random``, and refusing bad ones."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from platoon_ops.schedule.graphs import exchanges_in
from platoon_ops.sharding._annotations import REPLICATED, block_of, mark_of
from platoon_ops.sharding._lines import line_of, name_of
from platoon_ops.sharding._spec import Grid, Shard, Sharding

#: An axis to split over all ranks, or for each axis None, the name of a mesh axis, or several
#: names.
Spec = int | str | Sequence[str | Sequence[str] | None] | None


@dataclass(frozen=True)
class Request:
    grid: Grid
    shardings: dict[Variable, Sharding]
    local: frozenset[Variable]
    independent_draws: bool

    @classmethod
    def checked(
        cls,
        shard: Mapping[Variable, Spec] | None,
        grid: Grid,
        local: Iterable[Variable] | Variable,
        random: str,
    ) -> "Request":
        if random not in ("serial", "independent"):
            raise ValueError(f'random must be "serial" or "independent", not {random!r}.')
        if not isinstance(shard := {} if shard is None else shard, Mapping):
            raise TypeError(f"shard must be a dict, such as {{x: 0}}, not {shard!r}.")
        is_single = isinstance(local, Variable | str) or not isinstance(local, Iterable)
        blocks: list[Any] = [local] if is_single else list(local)
        for role, variables in (("shard", shard), ("local", blocks)):
            for x in variables:
                if not (isinstance(x, Variable) and hasattr(x.type, "shape")):
                    raise TypeError(f"{role} takes PyTensor's tensor variables, not {x!r}.")
        shardings = {x: _sharding(x, spec, grid, x in blocks) for x, spec in shard.items()}
        return cls(grid, shardings, frozenset(blocks), random == "independent")

    def check_graph(
        self,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        everything: Sequence[Variable],
    ) -> None:
        """``everything`` has the outputs, the updates, and all else that the graph is made from."""
        variables = set(ancestors(everything, blockers=inputs)) | set(inputs)
        for x in self.shardings:
            if x not in variables:
                raise ValueError(
                    f"shard names {name_of(x)}, which is not in the graph. If it is used only "
                    "within the step of a scan, name the scan's input or output instead."
                )
        for x in self.local:
            if x not in (*inputs, *outputs):
                raise ValueError(f"local names {name_of(x)}, which is no input and no output.")
            if x in inputs and x not in self.shardings:
                raise ValueError(
                    f"The input {name_of(x)} is local, so shard must say how it is split."
                )
            if (
                not hasattr(x.type, "broadcastable")
                or hasattr(x.type, "dims")
                or hasattr(x.type, "format")
            ):
                raise TypeError(f"Only an ordinary dense tensor can be local, unlike {name_of(x)}.")
        for x in variables:
            if x.owner and (op := next(exchanges_in(x.owner.op), None)):
                raise ValueError(
                    f"Only a serial graph can be sharded, and this one has {op.exchange}, of "
                    f"{op.exchange.where or line_of(x)}. Place all exchanges by hand, or none."
                )
            if block_of(x) or mark_of(x)[0] != REPLICATED:
                raise ValueError(
                    f"Only a serial graph can be sharded, and {name_of(x)} is marked as differing "
                    "between the ranks."
                )


def _sharding(x: Variable, spec: Any, grid: Grid, is_local: bool) -> Sharding:
    sharding, used = grid.replicated, set()
    for axis, names in enumerate(_names_by_axis(x, spec, grid)):
        for name in names:
            if name not in grid.names:
                known = ", ".join(map(repr, grid.names))
                hint = (
                    f"The mesh has {known}."
                    if grid.names != Grid.of(None).names
                    else "No mesh was given."
                )
                raise ValueError(
                    f"{name_of(x)} is to be split over the unknown mesh axis {name!r}. {hint}"
                )
            if name in used:
                raise ValueError(f"{name_of(x)} is to be split over the mesh axis {name!r} twice.")
            used.add(name)
        mesh_axes = [grid.names.index(name) for name in names]
        if mesh_axes != sorted(mesh_axes):
            raise ValueError(
                f"For axis {axis} of {name_of(x)}, give {tuple(names)} in the mesh's order: {grid}."
            )
        # One rank splits nothing, and an axis that broadcasts has nothing to split.
        if x.type.shape[axis] != 1 or is_local:
            sharding = sharding.replace((m for m in mesh_axes if grid.shape[m] > 1), Shard(axis))
    return sharding


def _names_by_axis(x: Variable, spec: Any, grid: Grid) -> list[Sequence[str]]:
    ndim = x.type.ndim
    if isinstance(spec, str) and spec in getattr(x.type, "dims", ()):
        spec = x.type.dims.index(spec)
    if spec is None:
        return []
    if hasattr(spec, "__index__") and not isinstance(spec, bool):
        if not -ndim <= spec < ndim:
            raise ValueError(f"{name_of(x)} has {ndim} axes, so it cannot be split on axis {spec}.")
        return [()] * (spec % ndim) + [grid.names]
    if not isinstance(spec, tuple | list) or any(hasattr(each, "__index__") for each in spec):
        raise TypeError(
            f"For {name_of(x)}, shard needs the number of an axis, or a tuple with None or a "
            f"mesh axis's name for each axis, such as ('data', None), not {spec!r}."
        )
    if len(spec) > ndim:
        raise ValueError(
            f"{name_of(x)} has {ndim} axes, and its entry in shard has {len(spec)}: {spec!r}."
        )
    return [
        () if each is None else each if isinstance(each, tuple | list) else [each] for each in spec
    ]
