"""A finished model of all the data, whose log-probability the ranks divide among them."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.replace import graph_replace

from channel import Group
from channel.extend import integer, rank_and_size
from platoon_ops._compat.pymc import keep_coords
from platoon_ops.pymc._bambi import inner_model, refuse_bambi
from platoon_ops.pymc._frozen import Frozen, freeze
from platoon_ops.pymc._groups import own_group
from platoon_ops.pymc._pymc_functions import adapt_pymc_functions
from platoon_ops.pymc._report import Report
from platoon_ops.pymc._same_data import require_same_model
from platoon_ops.pymc._split import Split
from platoon_ops.pymc._summed import SummedModel
from platoon_ops.pymc._variables import as_list, as_plain_tensor

#: The names of the dimensions that the user wants split.
ShardDim = str | Sequence[str] | None


class ShardedModel(SummedModel):
    """Every rank has the whole model, and computes a share of whatever sum of terms is asked for.

    With a ``source`` it has all of that model's variables, and follows changes to its data.
    """

    #: The dimensions that the user named.
    shard_dims: tuple[str, ...] = ()
    #: Their lengths, where the model no longer has the dimensions.
    wanted: frozenset[int] = frozenset()
    _made_by = "shard"
    has_all_rows = True

    def spread_alike(self, copy: pm.Model) -> "ShardedModel":
        return spread_over(copy, self.group, self.shard_dims)

    @functools.cached_property
    def _splits(self) -> dict[tuple[frozenset[Variable], bool], Split]:
        """The plan for each set of terms, with or without the Jacobians."""
        return {}

    def _needs_exchange(self, terms: Sequence[Variable]) -> bool:
        return bool(terms)

    def _total_logps(
        self, sets: Iterable[Sequence[Variable]], jacobian: bool = True
    ) -> list[Variable]:
        sets = list(sets)
        terms = tuple(dict.fromkeys(term for each in sets for term in each))
        if self.source is not None:
            frozen = freeze(self, terms, jacobian, live=True)
            split = Split(frozen, self.group.size, lengths_of(self, self.shard_dims))
            return split.totals(sets, self.group)
        # A sampler asks several times, and without a source the data cannot change.
        splits = self._splits
        key = frozenset(terms), jacobian
        if key not in splits:
            splits[key] = Split(freeze(self, terms, jacobian), self.group.size, self.wanted)
        return splits[key].totals(sets, self.group)


def named_dims(model: pm.Model, shard_dim: ShardDim) -> tuple[str, ...]:
    """Check a ``shard_dim`` argument, and return the names in it."""
    dims = () if shard_dim is None else tuple(as_list(shard_dim))
    for dim in dims:
        if not isinstance(dim, str) or dim not in model.coords:
            raise ValueError(f"shard_dim is {dim!r}, and the model has {list(model.coords)}.")
    return dims


def lengths_of(model: pm.Model, dims: Iterable[str]) -> frozenset[int]:
    lengths = (as_plain_tensor(model.dim_lengths[dim]) for dim in dims)
    return frozenset(int(length.eval(mode="FAST_COMPILE")) for length in lengths)


def planned(model: pm.Model, shard_dim: ShardDim, count: int, live: bool = False) -> Split:
    """Plan all terms of an ordinary model for ``count`` ranks. ``live`` data may still be set."""
    if not model.free_RVs:
        raise ValueError("The model has no free variable.")
    wanted = lengths_of(model, named_dims(model, shard_dim))
    return Split(freeze(model, [*model.basic_RVs, *model.potentials], live=live), count, wanted)


def likelihood_only(model: pm.Model, frozen: Frozen, shard_dim: ShardDim) -> ShardedModel:
    """Return a model with the free variables, and a potential for each other term.

    That is all that a sampler needs. The ranks then neither store deterministics nor repeat the
    work on the data alone. The caller sets its ``group``.
    """
    terms = [*model.observed_RVs, *model.potentials]
    values = {
        x: pt.specify_shape(as_plain_tensor(value), x.type.shape)
        for value, x in frozen.parameters.items()
    }
    graphs = graph_replace([frozen.graphs[term] for term in terms], values, strict=False)
    potentials = [graph.copy(name=term.name) for term, graph in zip(terms, graphs, strict=True)]
    lean = ShardedModel.of(model, potentials=potentials)
    lean.wanted = lengths_of(model, named_dims(model, shard_dim))
    # The rows' coordinates may be as large as the data, and the ranks do not need them.
    keep_coords(lean, {dim for dims in lean.named_vars_to_dims.values() for dim in dims})
    return lean


def spread_over(source: pm.Model, group: Group, shard_dims: tuple[str, ...]) -> ShardedModel:
    """Return a model with all variables of ``source``. Nothing is checked or sent."""
    model = ShardedModel.of(
        source, source.observed_RVs, source.potentials, source.deterministics, source.data_vars
    )
    model.source, model.shard_dims, model.group = source, shard_dims, group
    return model


def sharded(model: Any = None, shard_dim: ShardDim = None) -> Any:
    """Spread a finished model over the ranks of a job, for use with any of PyMC's functions.

    All ranks call this together, with the same model of all the data. It warns if every rank would
    repeat a large part of the work, and :func:`explain` tells more.

    Parameters
    ----------
    model : pymc.Model, optional
        An ordinary model. By default, the one in context.
    shard_dim : str or list of str, optional
        Dimensions to split whatever that costs. Without them, and beyond them, the axes are split
        on which that pays.

    Returns
    -------
    pymc.Model
        It has the same variables and data. All ranks must evaluate its log-probability together,
        at the same points.

    Examples
    --------
    >>> import pymc as pm
    >>> import platoon_ops.pymc as ppm
    >>> with pm.Model() as model:
    ...     _ = pm.Normal("y", pm.Normal("mu"), observed=[1.0, 2, 3, 4])
    >>> round(float(ppm.sharded(model).compile_logp()({"mu": 0.0})), 2)
    -19.59
    """
    refuse_bambi(model)
    source = pm.modelcontext(model)
    if isinstance(source, ShardedModel):
        source = source.source
    elif isinstance(source, SummedModel):
        raise ValueError("The model is distributed already.")
    group = own_group(None)
    require_same_model(source)
    split = planned(source, shard_dim, group.size, live=True)
    adapt_pymc_functions()
    if group.rank == 0:
        Report(source, split).warn()
    return spread_over(source, group, named_dims(source, shard_dim))


def explain(model: Any = None, *, ranks: int | None = None, shard_dim: ShardDim = None) -> None:
    """Print each term's share of a model's work, and what every rank would repeat and why.

    No ranks are started. The shares are estimates, from the number and the kind of operations.

    Parameters
    ----------
    model : pymc.Model or bambi.Model, optional
        An ordinary model of all the data. By default, the one in context.
    ranks : int, optional
        How many ranks share one chain. By default, those of the job, or else 2.
    shard_dim : str or list of str, optional
        As for :func:`sharded`.

    Examples
    --------
    >>> import pymc as pm
    >>> import platoon_ops.pymc as ppm
    >>> with pm.Model(coords={"obs": range(100_000)}) as model:
    ...     _ = pm.Normal("y", pm.Normal("mu"), observed=np.arange(100_000.0), dims="obs")
    >>> ppm.explain(model, ranks=8)
    On 8 ranks, 100.0% of the work of a gradient is split, for up to 8.0 times the speed.
      Term    Work   Split  Along
      y     100.0%  100.0%  obs (100,000)
      mu     <0.1%    0.0%
    Repeated on every rank:
      <0.1% in small parts
      the sampler's own arithmetic, on 1 parameter(s)
    """
    source = inner_model(model)
    live = isinstance(source, ShardedModel)
    if live:
        source, shard_dim = source.source, shard_dim or source.shard_dims
    elif isinstance(source, SummedModel):
        raise ValueError("A distributed model is split already: each rank computes its own rows.")
    rank, size = rank_and_size()
    count = max(size, 2) if ranks is None else count_ranks(ranks)
    report = Report(source, planned(source, shard_dim, count, live))
    if rank == 0:
        print(report)


def count_ranks(ranks: int) -> int:
    """Check a ``ranks`` argument, and return its value."""
    if integer(ranks, "ranks") < 1:
        raise ValueError(f"ranks must be 1 or more, not {ranks}.")
    return int(ranks)
