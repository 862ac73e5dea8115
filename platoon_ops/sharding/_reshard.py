"""Changing how a value is spread, by the cheapest of a slice, a collective and a redistribution."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable
from pytensor.tensor.random.op import RandomVariable

from channel.extend import Kind
from platoon_ops.ops.perform_op import is_float
from platoon_ops.ops.shape_kernels import StaticOrSymbolic
from platoon_ops.sharding._cuts import Cut, whole_extents
from platoon_ops.sharding._spec import REPLICATE, SUM, Grid, MeshAxes, Partial, Shard, Sharding
from platoon_ops.sharding._transfer import StaticShape, Transfer, with_static_shape


@dataclass(frozen=True, eq=False)
class Spread:
    """A sharding, and the cut of each axis that it splits."""

    sharding: Sharding
    cuts: Mapping[int, Cut] = field(default_factory=dict)

    @property
    def key(self) -> Hashable:
        return self.sharding, tuple(self.cuts[axis].key for axis in sorted(self.cuts))

    def with_cuts(self, cuts: Mapping[int, Cut]) -> "Spread":
        """Split these axes, or cut them anew."""
        sharding = self.sharding
        for axis, cut in cuts.items():
            sharding = sharding.replace(cut.mesh_axes, Shard(axis))
        return Spread(sharding, {**self.cuts, **cuts})

    def without(self, axes: Iterable[int]) -> "Spread":
        """Make these axes whole."""
        gone = set(axes)
        mesh_axes = [m for axis in gone for m in self.cuts[axis].mesh_axes]
        kept = {axis: cut for axis, cut in self.cuts.items() if axis not in gone}
        return Spread(self.sharding.replace(mesh_axes, REPLICATE), kept)

    def shifted(self, by: int) -> "Spread":
        return Spread(self.sharding.shifted(by), {k + by: cut for k, cut in self.cuts.items()})

    def block_shape(self, lengths: Sequence[StaticOrSymbolic]) -> list[StaticOrSymbolic]:
        return [self.cuts[k].size if k in self.cuts else n for k, n in enumerate(lengths)]


def static(lengths: Iterable[StaticOrSymbolic]) -> StaticShape:
    return tuple(None if n is None or isinstance(n, Variable) else int(n) for n in lengths)


def _changed(shape: StaticShape, axis: int, length: StaticOrSymbolic) -> StaticShape:
    return (*shape[:axis], *static([length]), *shape[axis + 1 :])


def _sizes(cut: Cut) -> StaticOrSymbolic:
    return cut.extents[:, 1] - cut.extents[:, 0]


class Resharder:
    """Builds the steps from one spread to another. ``where`` is always the user's line.

    In a ``differentiable`` graph a replicated value has a replicated cotangent. So it is marked by
    ``replicate`` wherever ranks begin to treat it differently, which sums their cotangents.

    If the graph is ``summed`` too, its results are each rank's share of a sum. Then so are all
    cotangents, and the caller adds up those of the leaves. Nothing is marked, and the
    caller may rewrite the graph before differentiating it, as PyMC does.
    """

    def __init__(self, grid: Grid, differentiable: bool, summed: bool = False) -> None:
        self.grid, self.differentiable, self.summed = grid, differentiable, summed
        self.marks: dict[tuple[Variable, MeshAxes], Variable] = {}
        # In a list, each array's gradient runs even if only another's is asked for. Its cotangent
        # is then zero, but zero times an infinite derivative would be NaN.
        self._company = None if differentiable else "all"

    def marked(
        self, x: Variable, mesh_axes: Iterable[int], where: str, sliced: bool = False
    ) -> Variable:
        axes = tuple(sorted(mesh_axes))
        is_number = isinstance(x, Constant) and np.size(x.data) == 1
        if self.summed or not (self.differentiable and axes and is_float(x)) or is_number:
            return x
        if (x, axes) not in self.marks:
            # Parameters share one exchange. Data stay out of it, as few want their gradient.
            is_parameter = x.owner is None and not sliced and not isinstance(x, Constant)
            company = "parameters" if is_parameter else None
            mark = Transfer(Kind.REPLICATE, axes, where, x.type.shape, company=company)
            self.marks[x, axes] = mark(x)
        return self.marks[x, axes]

    def all_reduce(
        self, x: Variable, mesh_axes: MeshAxes, op: str, where: str, replicated: bool = True
    ) -> Variable:
        if self.differentiable and op != "sum" and is_float(x):
            # PyTensor gives every tied maximum the full gradient, and so must we.
            return getattr(self.stacked(x, mesh_axes, where, replicated), op)(axis=0)
        settings = self._settings(replicated)
        return Transfer(Kind.ALL_REDUCE, mesh_axes, where, x.type.shape, op, **settings)(x)

    def stacked(self, x: Variable, mesh_axes: MeshAxes, where: str, replicated: bool) -> Variable:
        """The values of all ranks along these mesh axes, on a new first axis."""
        shape = (self.grid.count(mesh_axes), *x.type.shape)
        return Transfer(Kind.ALL_GATHER, mesh_axes, where, shape, **self._settings(replicated))(x)

    def _settings(self, replicated: bool) -> dict[str, Any]:
        return {"replicated": replicated and not self.summed, "company": self._company}

    def reduce(self, x: Variable, source: Spread, target: Spread, where: str) -> Variable:
        """Reduce the terms that ``target`` has no more. It may split the result on new axes."""
        sharding = source.sharding
        for axis, cut in target.cuts.items():
            if axis in source.cuts:
                continue
            if all(sharding[m] == SUM for m in cut.mesh_axes):
                shape = _changed(x.type.shape, axis, cut.size)
                settings: dict[str, Any] = {"axis": axis, "company": self._company}
                x = Transfer(Kind.REDUCE_SCATTER, cut.mesh_axes, where, shape, **settings)(
                    x, _sizes(cut)
                )
                source = source.with_cuts({axis: cut})
        sharding = source.sharding
        left = [m for m in sharding.partial_axes if sharding[m] != target.sharding[m]]
        for op in dict.fromkeys(p.op for m in left if isinstance(p := sharding[m], Partial)):
            x = self.all_reduce(x, tuple(m for m in left if sharding[m] == Partial(op)), op, where)
        return self.sliced(x, {k: c for k, c in target.cuts.items() if k not in source.cuts}, where)

    def reshard(
        self,
        x: Variable,
        source: Spread,
        target: Spread,
        lengths: Sequence[StaticOrSymbolic],
        where: str,
    ) -> Variable:
        """Change a spread, with no terms to reduce, to another. ``lengths`` is the whole shape."""
        # Slice first where that is possible, so that less travels.
        early = {
            axis: cut
            for axis, cut in target.cuts.items()
            if axis not in source.cuts
            and all(source.sharding[m] == REPLICATE for m in cut.mesh_axes)
        }
        x, source = self.sliced(x, early, where), source.with_cuts(early)

        held, wanted = (
            {m for cut in s.cuts.values() for m in cut.mesh_axes} for s in (source, target)
        )
        if held != wanted:
            leaving = [
                axis
                for axis, cut in source.cuts.items()
                if axis not in target.cuts or target.cuts[axis].mesh_axes != cut.mesh_axes
            ]
            for axis in leaving:
                x = self._gathered(x, axis, source.cuts[axis], lengths[axis], where)
            source = source.without(leaving)
            late = {axis: cut for axis, cut in target.cuts.items() if axis not in source.cuts}
            x, source = self.sliced(x, late, where), source.with_cuts(late)
        x = self.moved(x, source.cuts, target.cuts, lengths, where)

        new_terms = tuple(m for m in target.sharding.where(SUM) if source.sharding[m] != SUM)
        if new_terms and self.summed and is_float(x):
            # Every rank must go on using the value, so that all take part in its gradient.
            x = x / np.array(self.grid.count(new_terms), x.dtype)
        elif new_terms:  # The first rank's term is the value, and the others' are zero.
            x = self.marked(x, new_terms, where)
            x = pt.switch(np.array(self.grid.position(new_terms) == 0), x, np.zeros((), x.dtype))
        return x

    def _gathered(
        self, x: Variable, axis: int, cut: Cut, length: StaticOrSymbolic, where: str
    ) -> Variable:
        shape = _changed(x.type.shape, axis, length)
        settings = {"axis": axis, **self._settings(replicated=True)}
        return Transfer(Kind.ALL_GATHER, cut.mesh_axes, where, shape, **settings)(x, _sizes(cut))

    def sliced(self, x: Variable, cuts: Mapping[int, Cut], where: str) -> Variable:
        """This rank's block of axes that it has whole."""
        if not cuts:
            return x
        index = [slice(None)] * (max(cuts) + 1)
        for axis, cut in cuts.items():
            index[axis] = slice(cut.start, cut.start + cut.size)
        if isinstance(x, Constant) and all(cut.is_static for cut in cuts.values()):
            return pt.constant(np.array(x.data[tuple(index)]), name=x.name)
        # A draw has no gradient, and if its entries are independent, ranks need not agree on it.
        if not (x.owner and isinstance(x.owner.op, RandomVariable) and x.owner.op.ndim_supp == 0):
            mesh_axes = (m for cut in cuts.values() for m in cut.mesh_axes)
            x = self.marked(x, mesh_axes, where, sliced=True)
        shape = static(cuts[k].size if k in cuts else None for k in range(x.ndim))
        return with_static_shape(x[tuple(index)], shape)

    def moved(
        self,
        x: Variable,
        source: Mapping[int, Cut],
        target: Mapping[int, Cut],
        lengths: Sequence[StaticOrSymbolic],
        where: str,
        is_halo: bool = False,
    ) -> Variable:
        """Redistribute between cuts on the same mesh axes. Beyond the ends there are zeros.

        Halos of one array that are ready together share an exchange.
        """
        stays = {
            axis: cut.slice_of(target[axis])
            for axis, cut in source.items()
            if axis in target
            and cut.mesh_axes == target[axis].mesh_axes
            and cut.contains(target[axis])
        }
        if len(stays) == len(source):
            index = tuple(stays.get(axis, slice(None)) for axis in range(x.ndim))
            return x if all(part == slice(None) for part in stays.values()) else x[index]

        axes = range(max(*source, *target) + 1)
        sides = [(side.get(axis), lengths[axis]) for side in (source, target) for axis in axes]
        shape = [target[k].size if k in target else n for k, n in enumerate(lengths)]
        transfer = Transfer(
            Kind.REDISTRIBUTE,
            tuple(sorted(m for cut in source.values() for m in cut.mesh_axes)),
            where,
            static(shape),
            places=tuple(cut.mesh_axes if cut else () for cut, _ in sides),
            company=x if is_halo else None,
        )
        return transfer(x, *(cut.extents if cut else whole_extents(n) for cut, n in sides))
