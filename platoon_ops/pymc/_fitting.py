"""The mode and the variational fit, for an unsharded model or a distributed one."""

import functools
from collections.abc import Sequence
from typing import Any

import pymc as pm
import xarray as xr

from platoon_ops._compat.pymc_functions import find_map
from platoon_ops.pymc import _results
from platoon_ops.pymc._calls import (
    also_in_pymc_order,
    child_seed,
    compile_options,
    gather_or_slice,
    is_rank_zero,
    run_job,
)
from platoon_ops.pymc._groups import common_generator
from platoon_ops.pymc._model import DistributedModel

_APPROXIMATIONS = {"advi": pm.MeanField, "fullrank_advi": pm.FullRank}


def _find_map(model: DistributedModel, random_seed: Any, **options: Any) -> Any:
    options["progressbar"] = options.get("progressbar", True) and is_rank_zero()
    return find_map(model, child_seed(common_generator(random_seed)), **options)


@also_in_pymc_order("method")
def find_MAP(
    model: Any = None,
    *,
    ranks: int | None = None,
    shard_dim: str | None = None,
    hosts: Sequence[str] = (),
    gather: bool = True,
    random_seed: Any = None,
    **options: Any,
) -> Any:
    """Run ``pymc.find_MAP`` with the log-probability divided among ranks.

    As in PyMC, the method may come first: ``find_MAP("powell")``.

    Parameters
    ----------
    model, ranks, shard_dim, hosts, gather, random_seed
        As for :func:`sample`. A dict from an unsharded model always has all rows.
    **options
        As for ``pymc.find_MAP``, except for ``return_raw``.

    Returns
    -------
    dict or xarray.DataTree
        What ``pymc.find_MAP`` returns with these options. Every rank gets it.

    Examples
    --------
    >>> import pymc as pm
    >>> import platoon_ops.pymc as ppm
    >>> with pm.Model(coords={"obs": range(4)}) as model:
    ...     _ = pm.Normal("y", pm.Normal("mu"), observed=[1.0, 2, 3, 4], dims="obs")
    >>> result = ppm.find_MAP(
    ...     model, shard_dim="obs", return_inferencedata=True, jitter=False, progressbar=False
    ... )
    >>> round(result["posterior"]["mu"].item(), 2)
    2.0
    """
    model = pm.modelcontext(model)
    if options.get("return_raw"):
        raise ValueError("In place of return_raw, pass return_inferencedata=True.")
    job = functools.partial(_find_map, random_seed=random_seed, **options)
    found = run_job(job, model, ranks, shard_dim, None, hosts)
    if isinstance(model, DistributedModel):
        return gather_or_slice(found, model, gather)
    if isinstance(found, xr.DataTree):
        found = _results.with_deterministics(found, model, None, **compile_options(options))
        return gather_or_slice(_results.with_data(found, model), model, gather, shard_dim)
    # The shards have no deterministics, so they are computed here, on all rows.
    function = model.compile_fn(
        list(model.deterministics),
        inputs=model.free_RVs,
        on_unused_input="ignore",
        mode="FAST_COMPILE",
    )
    values = function({rv.name: found[rv.name] for rv in model.free_RVs})
    return found | {x.name: value for x, value in zip(model.deterministics, values, strict=True)}


def _fit(model: DistributedModel, random_seed: Any, **options: Any) -> Any:
    options["progressbar"] = options.get("progressbar", True) and is_rank_zero()
    fitted = pm.fit(model=model, random_seed=child_seed(common_generator(random_seed)), **options)
    if model.source:
        return fitted
    # This approximation belongs to a shard. ``fit`` builds the unsharded model's from its values.
    return [p.get_value() for p in fitted.params], fitted.hist


@also_in_pymc_order("n", "method", "model", "random_seed")
def fit(
    model: Any = None,
    n: int = 10_000,
    method: str = "advi",
    *,
    ranks: int | None = None,
    shard_dim: str | None = None,
    hosts: Sequence[str] = (),
    random_seed: Any = None,
    **options: Any,
) -> Any:
    """Run ``pymc.fit`` (variational inference) with the log-probability divided among ranks.

    As in PyMC, the number of iterations may come first: ``fit(1000)``.

    Parameters
    ----------
    model, ranks, shard_dim, hosts, random_seed
        As for :func:`sample`.
    n : int
        The number of iterations.
    method : {"advi", "fullrank_advi"}
        Whether the Gaussian approximation has a diagonal or a full covariance.
    **options
        As for ``pymc.fit``.

    Returns
    -------
    pymc.Approximation
        The fitted approximation. Every rank gets it.

    Examples
    --------
    >>> import pymc as pm
    >>> import platoon_ops.pymc as ppm
    >>> with pm.Model(coords={"obs": range(4)}) as model:
    ...     _ = pm.Normal("y", pm.Normal("mu"), observed=[1.0, 2, 3, 4], dims="obs")
    >>> approximation = ppm.fit(model, n=20, shard_dim="obs", progressbar=False)
    >>> approximation.hist.shape  # The loss of each iteration.
    (20,)
    """
    model = pm.modelcontext(model)
    if method not in _APPROXIMATIONS:
        raise ValueError(f"method must be one of {list(_APPROXIMATIONS)}, not {method!r}.")
    job = functools.partial(_fit, n=n, method=method, random_seed=random_seed, **options)
    found = run_job(job, model, ranks, shard_dim, None, hosts)
    if isinstance(model, DistributedModel):
        return found
    fitted = _APPROXIMATIONS[method](model=model, random_seed=random_seed)
    values, fitted.hist = found
    for parameter, value in zip(fitted.params, values, strict=True):
        parameter.set_value(value)
    return fitted
