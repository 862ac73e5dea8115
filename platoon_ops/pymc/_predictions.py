"""Predictions and pointwise log-likelihoods.

The ranks of a distributed model each do their own rows. For any other model they divide the draws.
"""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from channel.extend import rank_and_size
from platoon_ops.pymc import _results
from platoon_ops.pymc._bambi import check_for_predictions
from platoon_ops.pymc._calls import child_seed, gather_or_slice, is_rank_zero
from platoon_ops.pymc._draws import Draws, Trace, on_shares
from platoon_ops.pymc._groups import common_generator
from platoon_ops.pymc._model import DistributedModel
from platoon_ops.pymc._sharded import ShardDim, count_ranks, named_dims
from platoon_ops.pymc._summed import SummedModel, ordinary_model
from platoon_ops.pymc._variables import as_list


def _divides_draws(
    model: Any, ranks: int | None, shard_dim: ShardDim, hosts: Sequence[str]
) -> bool:
    """Check the arguments that ask for ranks, and return whether these divide the draws."""
    count = 1 if ranks is None else count_ranks(ranks)
    named_dims(model, shard_dim)
    _, size = rank_and_size()
    needs_new_ranks = size == 1 and (bool(hosts) or count > 1)
    if isinstance(model, DistributedModel):
        if needs_new_ranks:
            raise ValueError(
                "A distributed model has its ranks already. Start them with a launcher."
            )
        return False
    # Under a launcher, a call that does not ask for ranks may be made by one rank alone.
    asks_for_ranks = ranks is not None or shard_dim or hosts or isinstance(model, SummedModel)
    return needs_new_ranks or (size > 1 and bool(asks_for_ranks))


def _own_draws(trace: xr.DataTree, model: Any) -> xr.DataTree:
    """Return the parameters' draws with this rank's constant data, as if it had sampled alone."""
    source = ordinary_model(model)
    names = [rv.name for rv in source.free_RVs]
    if missing := [name for name in names if name not in trace["posterior"]]:
        raise ValueError(f"The posterior has no draws of {missing}, which all shards must share.")
    draws = _results.own_rows(trace["posterior"].to_dataset()[names], model)
    return _results.with_data(xr.DataTree.from_dict({"posterior": draws}), source, observed=False)


def _log_likelihood(
    model: pm.Model, options: dict[str, Any], trace: Trace, rank: int = 0
) -> xr.Dataset:
    options = options | {"progressbar": options.get("progressbar", False) and rank == 0}
    return pm.stats.compute_log_likelihood(
        trace, model=model, extend_inferencedata=False, **options
    )


def compute_log_likelihood(
    trace: xr.DataTree,
    model: Any = None,
    *,
    ranks: int | None = None,
    shard_dim: ShardDim = None,
    hosts: Sequence[str] = (),
    gather: bool = True,
    extend_inferencedata: bool = False,
    **options: Any,
) -> xr.Dataset | xr.DataTree:
    """Compute the log-likelihood of each row under each draw, with the work divided among ranks.

    Parameters
    ----------
    trace : xarray.DataTree
        A result with a ``posterior`` group.
    model, ranks, shard_dim, hosts, gather
        As for :func:`sample_posterior_predictive`.
    extend_inferencedata : bool
        Add the ``log_likelihood`` group to ``trace``, and return ``trace``.
    **options
        As for ``pymc.stats.compute_log_likelihood``.

    Returns
    -------
    xarray.Dataset or xarray.DataTree
        The ``log_likelihood`` group, or the extended trace.

    Examples
    --------
    >>> import pymc as pm
    >>> import xarray as xr
    >>> import platoon_ops.pymc as ppm
    >>> with pm.Model() as own:
    ...     _ = pm.Normal("y", pm.Normal("mu"), observed=ppm.shard(np.array([1.0, 2, 3, 4])))
    >>> one_draw = xr.Dataset({"mu": (("chain", "draw"), [[2.0]])}, {"chain": [0], "draw": [0]})
    >>> trace = xr.DataTree.from_dict({"posterior": one_draw})
    >>> ppm.compute_log_likelihood(trace, ppm.distribute(own))["y"].values.round(2)
    array([[[-1.42, -0.92, -1.42, -2.92]]])
    """
    model = pm.modelcontext(model)
    check_for_predictions(trace, model)
    divides = _divides_draws(model, ranks, shard_dim, hosts)
    source = ordinary_model(model)
    own = _own_draws(trace, model)
    if divides:
        draws = Draws(own["posterior"], options.get("sample_dims"))
        work = functools.partial(_log_likelihood, source, options)
        found = draws.joined(on_shares(work, draws, source, ranks, hosts))
    else:
        found = _log_likelihood(source, options, own)
    if isinstance(model, DistributedModel):
        found = gather_or_slice(found, model, gather)
    if not extend_inferencedata:
        return found
    trace["log_likelihood"] = xr.DataTree(found)
    return trace


def _predict_own_rows(
    trace: xr.DataTree, model: DistributedModel, gather: bool, random_seed: Any, **options: Any
) -> xr.DataTree:
    if {rv.name for rv in model.free_RVs}.intersection(as_list(options.get("sample_vars"))):
        raise ValueError("sample_vars names a parameter, of which each shard would draw its own.")
    options["progressbar"] = options.get("progressbar", True) and is_rank_zero()
    seed = child_seed(common_generator(random_seed), model.group.rank or 0)
    own = _own_draws(trace, model)
    found = pm.sample_posterior_predictive(own, model.source, random_seed=seed, **options)
    return gather_or_slice(found, model, gather)


def _predict_share(
    model: pm.Model, entropy: np.ndarray, options: dict[str, Any], trace: Trace, rank: int
) -> dict[str, np.ndarray]:
    seed = child_seed(np.random.default_rng(entropy), rank)
    options = options | {"progressbar": options.get("progressbar", True) and rank == 0}
    return pm.sample_posterior_predictive(
        trace, model, random_seed=seed, return_inferencedata=False, **options
    )


def _predict_by_draws(
    trace: Trace,
    model: pm.Model,
    ranks: int | None,
    hosts: Sequence[str],
    random_seed: Any,
    return_inferencedata: bool = True,
    predictions: bool = False,
    idata_kwargs: dict[str, Any] | None = None,
    **options: Any,
) -> xr.DataTree | dict[str, np.ndarray]:
    """The ranks return bare arrays, which are joined and then labelled once."""
    draws = Draws(trace, options.get("sample_dims"))
    # Each rank takes a child stream of its own, so the ranks' seeds need not agree.
    entropy = np.random.default_rng(random_seed).integers(2**63, size=4)
    work = functools.partial(_predict_share, model, entropy, options)
    parts = on_shares(work, draws, model, ranks, hosts)
    arrays = {name: np.concatenate([p[name] for p in parts], draws.axis) for name in parts[0]}
    if not return_inferencedata:
        return arrays
    if not arrays:
        return xr.DataTree()
    labels = {"sample_dims": list(draws.coords) or ["chain", "draw"], **(idata_kwargs or {})}
    labels["coords"] = draws.coords | labels.get("coords", {})
    if predictions:
        return pm.predictions_to_inference_data(arrays, model=model, **labels)
    return pm.to_inference_data(posterior_predictive=arrays, model=model, **labels)


def _extended(trace: xr.DataTree, found: xr.DataTree) -> xr.DataTree:
    replaced = set(trace.children) & set(found.children) - {"observed_data", "constant_data"}
    if replaced:
        warnings.warn(f"The trace's groups {sorted(replaced)} are overwritten.", stacklevel=3)
    trace.update(found)
    return trace


def sample_posterior_predictive(
    trace: xr.DataTree,
    model: Any = None,
    *,
    ranks: int | None = None,
    shard_dim: ShardDim = None,
    hosts: Sequence[str] = (),
    gather: bool = True,
    random_seed: Any = None,
    **options: Any,
) -> xr.DataTree:
    """Run ``pymc.sample_posterior_predictive`` with the work divided among ranks.

    The ranks divide the draws of a finished model, and the rows of a distributed one. Their noise
    is independent, and all get the result.

    Parameters
    ----------
    trace : xarray.DataTree
        A result with a ``posterior`` group.
    model : pymc.Model, optional
        A finished model, or one from :func:`sharded` or :func:`distribute`. By default, the one in
        context.
    ranks : int, optional
        How many ranks to use for a finished model. Under a launcher, any number selects the job's
        ranks, which must all make the call. Without it, this process does all the work.
    shard_dim : str or list of str, optional
        Accepted as in :func:`sample`. Under a launcher it selects the job's ranks too, and it has
        no other effect.
    hosts : list of str, optional
        Where to start the ranks, as for :func:`channel.run`.
    gather : bool
        Join the rows of a distributed model's ranks. If False, each rank keeps only its own.
    random_seed : int or numpy.random.Generator, optional
        Each rank's seed is derived from it, so the numbers depend on the number of ranks.
    **options
        As for ``pymc.sample_posterior_predictive``. For a distributed model, ``sample_vars``
        cannot name a parameter.

    Returns
    -------
    xarray.DataTree
        PyMC's usual result.

    Examples
    --------
    >>> import pymc as pm
    >>> import xarray as xr
    >>> import platoon_ops.pymc as ppm
    >>> with pm.Model() as own:
    ...     _ = pm.Normal("y", pm.Normal("mu"), observed=ppm.shard(np.array([1.0, 2, 3, 4])))
    >>> one_draw = xr.Dataset({"mu": (("chain", "draw"), [[2.0]])}, {"chain": [0], "draw": [0]})
    >>> trace = xr.DataTree.from_dict({"posterior": one_draw})
    >>> predicted = ppm.sample_posterior_predictive(trace, ppm.distribute(own), progressbar=False)
    >>> predicted["posterior_predictive"]["y"].shape  # Chains, draws, and the rows of both ranks.
    (1, 1, 4)
    """
    model = pm.modelcontext(model)
    check_for_predictions(trace, model)
    divides = _divides_draws(model, ranks, shard_dim, hosts)
    source = ordinary_model(model)
    if not divides and not isinstance(model, DistributedModel):
        return pm.sample_posterior_predictive(trace, source, random_seed=random_seed, **options)
    extend = options.pop("extend_inferencedata", False)
    if divides:
        found = _predict_by_draws(trace, source, ranks, hosts, random_seed, **options)
    else:
        found = _predict_own_rows(trace, model, gather, random_seed, **options)
    if extend and isinstance(trace, xr.DataTree) and isinstance(found, xr.DataTree):
        return _extended(trace, found)
    return found
