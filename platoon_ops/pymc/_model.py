"""The model that joins the ranks' models of their own rows."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from platoon_ops.pymc._guards import NotDistributed
from platoon_ops.pymc._summed import SummedModel
from platoon_ops.pymc._total import summed_over_ranks
from platoon_ops.pymc._variables import as_plain_tensor


@dataclass(frozen=True)
class LocalRows:
    """How a local latent is divided among the ranks of a group, in blocks along one axis."""

    axis: int
    sizes: tuple[int, ...]  #: The length of each rank's block.
    shape: tuple[int, ...]  #: The shape of this rank's block, before any transform.
    rank: int
    dim: str | None  #: The name of the axis, if it has one.
    labels: tuple[Any, ...] | None  #: Its coordinates on all ranks, joined.
    own_labels: tuple[Any, ...] | None

    @property
    def own(self) -> slice:
        start = sum(self.sizes[: self.rank])
        return slice(start, start + self.sizes[self.rank])

    @property
    def own_dim(self) -> str:
        """The name of the axis in the variables that have this rank's rows only."""
        return f"{self.dim}_on_rank"

    def of(self, whole: Any) -> Any:
        """Return this rank's block of an array or a tensor."""
        return whole[(*[slice(None)] * self.axis, self.own)]


class DistributedModel(SummedModel):
    """A model of this rank's rows, which sums some of its terms over a group.

    Build it with :meth:`of`, and then set ``group`` and ``sharded``.
    """

    #: The terms that are summed over the group. The others are equal on all ranks, and count once.
    sharded: set[Variable]
    #: The names of the dimensions that the rows lie on.
    shard_dims: frozenset[str] = frozenset()
    #: The latents that belong to this rank's rows, by name. Their priors are in ``sharded``.
    local: Mapping[str, LocalRows] = {}
    _made_by = "distribute"

    def spread_alike(self, copy: pm.Model) -> "DistributedModel":
        model = DistributedModel.of(
            copy, copy.observed_RVs, copy.potentials, copy.deterministics, copy.data_vars
        )
        model.sharded = {copy.named_vars[term.name] for term in self.sharded}
        model.source, model.shard_dims, model.group = copy, self.shard_dims, self.group
        model.local = self.local
        return model

    def _guards(self, source: Any) -> list[Variable]:
        guard = NotDistributed()(*map(as_plain_tensor, source.free_RVs))
        guard.name = "sum over ranks"
        return [guard]

    def _needs_exchange(self, terms: Sequence[Variable]) -> bool:
        return not self.sharded.isdisjoint(terms)

    def shares(self, sets: Iterable[Sequence[Variable]], jacobian: bool) -> list[Variable]:
        """Return what this rank adds to the log-probability of each set of terms.

        A term that counts once is all-reduced too, with each rank adding an equal part of it.
        """
        count = self.group.size
        shares = []
        for terms in sets:
            logps = pm.Model.logp(self, list(terms), jacobian, sum=False)
            sums = []
            for term, logp in zip(terms, logps, strict=True):
                copies = 1 if term in self.sharded else count
                sums.append(as_plain_tensor(logp).sum() / copies)
            shares.append(pt.add(*sums) if len(sums) > 1 else sums[0])
        return shares

    def _total_logps(
        self, sets: Iterable[Sequence[Variable]], jacobian: bool = True
    ) -> list[Variable]:
        shares = self.shares(sets, jacobian)
        if self.group.size == 1:
            return shares
        return summed_over_ranks(shares, self.value_vars, self.group)
