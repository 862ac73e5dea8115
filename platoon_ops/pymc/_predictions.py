"""Predictions and pointwise log-likelihoods."""

from typing import Any

import pymc as pm
import xarray as xr

from platoon_ops.pymc import _results
from platoon_ops.pymc._calls import child_seed, gather_or_slice, is_rank_zero
from platoon_ops.pymc._groups import common_generator
from platoon_ops.pymc._model import DistributedModel
from platoon_ops.pymc._variables import as_list


def _own_draws(trace: xr.DataTree, source: Any) -> xr.DataTree:
    """Return the parameters' draws with this rank's constant data, as if it had sampled alone."""
    names = [rv.name for rv in source.free_RVs]
    if missing := [name for name in names if name not in trace["posterior"]]:
        raise ValueError(f"The posterior has no draws of {missing}, which all shards must share.")
    draws = trace["posterior"].to_dataset()[names]
    return _results.with_data(xr.DataTree.from_dict({"posterior": draws}), source, observed=False)


def compute_log_likelihood(
    trace: xr.DataTree, model: Any = None, *, gather: bool = True, **options: Any
) -> xr.Dataset:
    """Compute the log-likelihood of each row under each draw. Each rank does its own rows.

    Parameters
    ----------
    trace : xarray.DataTree
        A result with a ``posterior`` group. It is not changed.
    model : pymc.Model, optional
        A model from :func:`distribute`. For an ordinary one, every rank computes all rows. By
        default, the one in context.
    gather : bool
        Join the rows of all ranks. If False, each rank keeps only its own.
    **options
        As for ``pymc.stats.compute_log_likelihood``.

    Returns
    -------
    xarray.Dataset
        The ``log_likelihood`` group.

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
    source = getattr(model, "source", None) or model
    options = {"progressbar": False, **options, "extend_inferencedata": False}
    found = pm.stats.compute_log_likelihood(_own_draws(trace, source), model=source, **options)
    return found if source is model else gather_or_slice(found, model, gather)


def sample_posterior_predictive(
    trace: xr.DataTree,
    model: Any = None,
    *,
    gather: bool = True,
    random_seed: Any = None,
    **options: Any,
) -> xr.DataTree:
    """Run ``pymc.sample_posterior_predictive`` on each rank's rows, with independent noise.

    With one seed, PyMC's own function would give every shard the same random numbers.

    Parameters
    ----------
    trace : xarray.DataTree
        A result with a ``posterior`` group.
    model : pymc.Model, optional
        A model from :func:`distribute`. An ordinary one is simply passed on to PyMC. By default,
        the one in context.
    gather : bool
        Join the rows of all ranks. If False, each rank keeps only its own.
    random_seed : int or numpy.random.Generator, optional
        Each shard's seed is derived from rank 0's.
    **options
        As for ``pymc.sample_posterior_predictive``, except for ``extend_inferencedata``.
        ``sample_vars`` cannot name a parameter.

    Returns
    -------
    xarray.DataTree
        A new result. Add it to the trace with ``trace.update(result)``.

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
    if not isinstance(model, DistributedModel):
        return pm.sample_posterior_predictive(trace, model, random_seed=random_seed, **options)
    if {rv.name for rv in model.free_RVs}.intersection(as_list(options.get("sample_vars"))):
        raise ValueError("sample_vars names a parameter, of which each shard would draw its own.")
    if options.get("extend_inferencedata"):
        raise ValueError("The result is a new DataTree. Add it with trace.update(result).")
    options["progressbar"] = options.get("progressbar", True) and is_rank_zero()
    seed = child_seed(common_generator(random_seed), model.group.rank or 0)
    own = _own_draws(trace, model.source)
    found = pm.sample_posterior_predictive(own, model.source, random_seed=seed, **options)
    return gather_or_slice(found, model, gather)
