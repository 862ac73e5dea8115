"""``sample``, for an unsharded model or a distributed one."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import pymc as pm
import xarray as xr

from channel import Group
from channel.extend import even_slice, integer, rank_and_size
from platoon_ops._compat.pymc import log_convergence_warnings, single_progress_bar
from platoon_ops.pymc import _results
from platoon_ops.pymc._bambi import accepting_bambi
from platoon_ops.pymc._calls import (
    child_seed,
    compile_options,
    gather_or_slice,
    is_rank_zero,
    run_job,
)
from platoon_ops.pymc._groups import all_gather_objects, common_generator
from platoon_ops.pymc._model import DistributedModel
from platoon_ops.pymc._predictions import compute_log_likelihood


def _sample(model: DistributedModel, chains: int, random_seed: Any, **options: Any) -> xr.DataTree:
    """Run this group's share of the chains, one after another, and return all groups' chains."""
    rank, size = rank_and_size()
    shards = model.group.size
    group_index = rank // shards
    own_chains = even_slice(chains, group_index, size // shards)
    own_count = own_chains.stop - own_chains.start
    # The ranks of a group must make the same draws, and different groups different ones.
    seed = child_seed(common_generator(random_seed), group_index)
    if isinstance(options.get("initvals"), list | tuple):
        options["initvals"] = options["initvals"][own_chains]
    quiet = options.pop("quiet", False) or rank > 0
    progressbar = bool(options.pop("progressbar", True)) and not quiet
    tree = None
    if own_count > 0:
        with single_progress_bar() if progressbar else contextlib.nullcontext():
            tree = pm.sample(
                model=model,
                chains=own_count,
                cores=1,
                blas_cores=None,
                quiet=quiet,
                random_seed=seed,
                progressbar=progressbar,
                compute_convergence_checks=False,
                **options,
            )
    if size == shards:
        return tree
    same_shard = Group(tuple(range(rank % shards, size, shards)))  # One rank of each group.
    trees = all_gather_objects(tree, "chains", same_shard)
    return _results.joined_chains([each for each in trees if each is not None])


@accepting_bambi
def sample(
    model: Any = None,
    draws: int = 1000,
    *,
    ranks: int | None = None,
    shard_dim: str | None = None,
    shards: int | None = None,
    hosts: Sequence[str] = (),
    gather: bool = True,
    chains: int = 4,
    random_seed: Any = None,
    **options: Any,
) -> xr.DataTree:
    """Run ``pymc.sample`` with the log-probability divided among ranks. All get the result.

    Parameters
    ----------
    model : pymc.Model, optional
        An unsharded model, which is an ordinary model of all the data, or a model from
        :func:`distribute`. By default, the one in context.
    draws : int
        The number of draws in each chain.
    ranks : int, optional
        How many ranks to start for an unsharded model. Under a launcher, the job's are used.
    shard_dim : str, optional
        The dimension of the rows. An unsharded model needs it.
    shards : int, optional
        How many ranks share a chain; by default, all. Groups of that many run chains side by side.
    hosts : list of str, optional
        Where to start the ranks, as for :func:`channel.run`.
    gather : bool
        If False, results that have an entry for each row keep only this rank's rows. Ranks that
        were started here end with the call, so their results always come back whole.
    chains : int
        The number of chains, over all groups.
    random_seed : int or numpy.random.Generator, optional
        Rank 0's is used on all ranks.
    **options
        As for ``pymc.sample``, except that ``cores`` and ``blas_cores`` are ignored.

    Returns
    -------
    xarray.DataTree
        PyMC's usual result.

    Examples
    --------
    Under a launcher, this divides the rows among its ranks. Elsewhere, add ``ranks=2``.

    >>> import pymc as pm
    >>> import platoon_ops.pymc as ppm
    >>> with pm.Model(coords={"obs": range(4)}) as model:
    ...     _ = pm.Normal("y", pm.Normal("mu"), observed=[1.0, 2, 3, 4], dims="obs")
    >>> trace = ppm.sample(
    ...     model, draws=10, tune=10, chains=1, shard_dim="obs", nuts_sampler="pymc", quiet=True
    ... )
    >>> trace["posterior"]["mu"].shape
    (1, 10)
    """
    model = pm.modelcontext(model)
    is_unsharded = not isinstance(model, DistributedModel)
    # A step method is compiled for one model, and the shards of an unsharded one are new models.
    refused = ["trace", "step"] if is_unsharded else ["trace"]
    for name in refused:
        if options.get(name) is not None:
            raise ValueError(
                f"{name}= belongs to one process's model, so it cannot be passed here."
            )
    samples_in_jax = options.get("nuts_sampler") in ("numpyro", "blackjax")
    if samples_in_jax or not options.get("return_inferencedata", True):
        raise ValueError("sample returns a DataTree, from nuts_sampler 'pymc' or 'nutpie'.")
    if integer(chains, "chains") < 1:
        raise ValueError(f"chains must be 1 or more, not {chains}.")
    options.pop("cores", None)
    options.pop("blas_cores", None)
    # These options need all chains or all rows, so they are applied here, after sampling.
    checks = options.pop("compute_convergence_checks", True)
    options["idata_kwargs"] = dict(options.get("idata_kwargs") or {})
    pointwise = options["idata_kwargs"].pop("log_likelihood", False)
    var_names = options.pop("var_names", None) if is_unsharded else None
    if unknown := set(var_names or ()) - {x.name for x in model.unobserved_RVs}:
        raise ValueError(f"var_names has {sorted(unknown)}, which the model does not.")
    job = functools.partial(_sample, chains=chains, random_seed=random_seed, draws=draws, **options)
    tree = run_job(job, model, ranks, shard_dim, shards, hosts)
    if checks and is_rank_zero() and not options.get("quiet"):
        free = [rv.name for rv in model.free_RVs if rv.name in tree["posterior"]]
        own = {
            "posterior": tree["posterior"].to_dataset()[free],
            "sample_stats": tree["sample_stats"],
        }
        log_convergence_warnings(xr.DataTree.from_dict(own), model)
    if pointwise:
        names = None if pointwise is True else pointwise
        found = compute_log_likelihood(
            tree, model, gather=False, var_names=names, **compile_options(options)
        )
        tree["log_likelihood"] = xr.DataTree(found)
    if is_unsharded:
        tree = _results.with_deterministics(tree, model, var_names, **compile_options(options))
        tree = _results.with_data(tree, model)
    return gather_or_slice(tree, model, gather, shard_dim, shards)
