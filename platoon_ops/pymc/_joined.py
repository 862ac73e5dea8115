"""The distributed model whose local latents are joined from the ranks' blocks.

Every rank runs the whole sampler, so the point has all ranks' rows of a local latent. The
log-probability is still that of the rank's own model, evaluated on its block of the point.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.replace import graph_replace

from platoon_ops._compat.pymc import overlay_coords
from platoon_ops.pymc._copying import Copier
from platoon_ops.pymc._joined_latent import JoinedLatent, Joining, joined_variable
from platoon_ops.pymc._model import DistributedModel, LocalRows
from platoon_ops.pymc._total import Block, summed_over_ranks
from platoon_ops.pymc._variables import as_list, typed_like


class JoinedModel(DistributedModel):
    """A distributed model with local latents. Build it with :meth:`around`.

    The latents have all ranks' rows, and their dimension has all ranks' coordinates. Other
    variables on that dimension have this rank's rows, and so lie on ``LocalRows.own_dim``.
    """

    #: The model of this rank's rows, whose latents are this rank's blocks.
    own: DistributedModel
    _joinings: dict[str, Joining]

    @classmethod
    def around(cls, own: DistributedModel) -> "JoinedModel":
        """Join the latents in ``own.local``. All ranks call this together."""
        # Initial values that are drawn from the prior must differ between the shards.
        point = own.source.initial_point(own.group.rank or 0)
        return cls._built(own, {name: Joining.of(own, own[name], point) for name in own.local})

    def spread_alike(self, copy: pm.Model) -> "JoinedModel":
        """Spread an ordinary copy of ``own`` as this model is."""
        return self._built(self.own.spread_alike(copy), self._joinings)

    @classmethod
    def _built(cls, own: DistributedModel, joinings: dict[str, Joining]) -> "JoinedModel":
        source = own.source
        model = cls(source.name, check_bounds=source.check_bounds, model=None)
        named = [rows for rows in own.local.values() if rows.dim]
        coords = {rows.dim: (rows.labels, sum(rows.sizes)) for rows in named}
        coords |= {rows.own_dim: (rows.own_labels, rows.sizes[rows.rank]) for rows in named}
        overlay_coords(model, source, coords)
        own_dims = {rows.dim: rows.own_dim for rows in named}

        copier = Copier(source, model)
        for name, x in source.named_vars.items():
            dims = source.named_vars_to_dims.get(name)
            if name not in own.local:
                copier.copy(x, dims and tuple(own_dims.get(dim, dim) for dim in dims))
                continue
            own_value, start = source.rvs_to_values[x], joinings[name].start
            whole, transform = joined_variable(own, x, joinings[name], copier)
            whole.name = name
            value = pt.TensorType(own_value.dtype, start.shape)(own_value.name)
            copier.add_random(model.free_RVs, whole, value, transform, dims)
            is_stand_in = not isinstance(whole.owner.op, JoinedLatent)
            model.rvs_to_initial_values[whole] = start if is_stand_in else None
            copier.copies[x] = typed_like(x, own.local[name].of(whole))
        for guard in model._guards(model):
            model.potentials.append(guard)
            model.add_named_variable(guard)

        model.own, model.source, model.local = own, source, own.local
        model.sharded = {model[term.name] for term in own.sharded}
        model.shard_dims, model._joinings = own.shard_dims, joinings
        model.group = own.group
        return model

    def _own_terms(self, terms: Iterable[Variable]) -> list[Variable]:
        return [self.own[self.values_to_rvs.get(term, term).name] for term in terms]

    def _own_values(self) -> Iterable[tuple[Variable, Variable, LocalRows]]:
        """Yield each latent's whole value variable, that of this rank's block, and the rows."""
        for name, rows in self.local.items():
            yield self.rvs_to_values[self[name]], self.own.rvs_to_values[self.own[name]], rows

    def _total_logps(
        self, sets: Iterable[Sequence[Variable]], jacobian: bool = True
    ) -> list[Variable]:
        shares = self.own.shares(map(self._own_terms, sets), jacobian)
        blocks = {
            whole: Block(own, rows.axis, rows.sizes) for whole, own, rows in self._own_values()
        }
        return summed_over_ranks(shares, self.value_vars, self.group, blocks)

    def logp(self, vars: Any = None, jacobian: bool = True, sum: bool = True) -> Any:
        terms = self._own_terms(self.terms if vars is None else as_list(vars))
        if sum and self.own._needs_exchange(terms):
            return super().logp(vars, jacobian)
        blocks = {own: typed_like(own, rows.of(whole)) for whole, own, rows in self._own_values()}
        return graph_replace(self.own.logp(terms, jacobian, sum), blocks, strict=False)

    def set_data(self, name: str, values: Any, coords: Any = None) -> None:
        """Set data of this rank's rows, whose dimensions are those of the ordinary model."""
        self.source.set_data(name, values, coords)
