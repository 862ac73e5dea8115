"""``sample``, for an unsharded model or a distributed one."""

import functools
import math
import signal
import warnings
from collections.abc import Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import pymc as pm
import xarray as xr

from channel.extend import integer, rank_and_size
from platoon_ops._compat.pymc import log_convergence_warnings
from platoon_ops._compat.samplers import JAX_SAMPLERS
from platoon_ops.pymc import _results
from platoon_ops.pymc._bambi import accepting_bambi
from platoon_ops.pymc._calls import (
    also_in_pymc_order,
    compile_options,
    gather_or_slice,
    is_rank_zero,
    run_job,
)
from platoon_ops.pymc._chains import Outcome, Request, run_chains
from platoon_ops.pymc._groups import count_shards
from platoon_ops.pymc._interrupts import caught_interrupts, give_up, pass_on_sigterm
from platoon_ops.pymc._model import DistributedModel
from platoon_ops.pymc._predictions import compute_log_likelihood
from platoon_ops.pymc._progress import Display, Screen
from platoon_ops.pymc._unfinished import as_one_result, describe_result

if TYPE_CHECKING:
    from platoon_ops.pymc._trace import Destination


def _check_options(model: Any, chains: int, draws: int, options: dict[str, Any]) -> None:
    is_unsharded = not isinstance(model, DistributedModel)
    # A step method is compiled for one model, and the shards of an unsharded one are new models.
    if is_unsharded and options.get("step") is not None:
        raise ValueError("step= belongs to one process's model, so it cannot be passed here.")
    if not options.get("return_inferencedata", True):
        raise ValueError("sample returns a DataTree, so return_inferencedata must be True.")
    sampler = options.get("nuts_sampler")
    if sampler in JAX_SAMPLERS and find_spec(sampler) is None:
        raise ImportError(f"nuts_sampler={sampler!r} needs that package, which is not installed.")
    if integer(chains, "chains") < 1:
        raise ValueError(f"chains must be 1 or more, not {chains}.")
    if draws < 0:
        raise ValueError(f"draws cannot be negative, and is {draws}.")
    initvals = options.get("initvals")
    if isinstance(initvals, list | tuple) and len(initvals) != chains:
        raise ValueError(f"There are {len(initvals)} initvals for {chains} chains.")
    if is_unsharded:
        known = {x.name for x in model.unobserved_RVs}
        if unknown := set(options.get("var_names") or ()) - known:
            raise ValueError(f"var_names has {sorted(unknown)}, which the model does not.")


def _count_ranks(ranks: int | None, hosts: Sequence[str]) -> int:
    """Return how many ranks will sample: those of the running job, or those to be started."""
    if ranks is not None and integer(ranks, "ranks") < 1:
        raise ValueError(f"ranks must be 1 or more, not {ranks}.")
    _, size = rank_and_size()
    return size if size > 1 else int(ranks or len(hosts) or 1)


def _destination(trace: Any) -> "Destination":
    if find_spec("zarr") is None:
        raise ImportError("trace= needs the package zarr, which is not installed.")
    from platoon_ops.pymc._trace import Destination

    return Destination(trace)


def _without_rows(tree: xr.DataTree, model: Any) -> xr.DataTree:
    """Return a result's free variables and statistics, which are the same on all ranks."""
    free = [rv.name for rv in model.free_RVs if rv.name in tree["posterior"]]
    own = {"posterior": tree["posterior"].to_dataset()[free], "sample_stats": tree["sample_stats"]}
    return xr.DataTree.from_dict(own)


def _join(outcome: Outcome, model: Any) -> tuple[xr.DataTree, dict[int, xr.DataTree]]:
    """Return the chains as one result and what that leaves over, and warn of what went wrong."""
    tree, left_over = as_one_result(outcome.chains)
    for node in tree.children.values():
        if "sampling_time" in node.attrs:
            node.attrs["sampling_time"] = outcome.seconds
    notes = [outcome.complaint] if outcome.complaint else []
    if outcome.stopped_by is not None:
        tree["posterior"].attrs["interrupted_by"] = outcome.stopped_by.name
        contents = describe_result(tree, left_over)
        notes.append(f"{outcome.stopped_by.name} ended sampling. {contents}")
    elif left_over:
        notes.append(f"The chains differ in length. {describe_result(tree, left_over)}")
    if is_rank_zero():
        for note in notes:
            warnings.warn(note, stacklevel=5)
    return tree, {number: _without_rows(chain, model) for number, chain in left_over.items()}


def _completed(tree: xr.DataTree, model: Any, options: dict[str, Any]) -> xr.DataTree:
    """Apply the options that need all chains or all rows, which the ranks were not given."""
    checks = options.get("compute_convergence_checks", True) and not options.get("quiet")
    if checks and is_rank_zero():
        log_convergence_warnings(_without_rows(tree, model), model)
    if pointwise := (options.get("idata_kwargs") or {}).get("log_likelihood"):
        names = None if pointwise is True else pointwise
        found = compute_log_likelihood(
            tree, model, gather=False, var_names=names, **compile_options(options)
        )
        tree["log_likelihood"] = xr.DataTree(found)
    if isinstance(model, DistributedModel):
        return tree
    var_names = options.get("var_names")
    tree = _results.with_deterministics(tree, model, var_names, **compile_options(options))
    return _results.with_data(tree, model)


def _for_the_ranks(options: dict[str, Any], model: Any, trace: Any) -> dict[str, Any]:
    """Return the options that the ranks pass on to PyMC."""
    ours = {"cores", "blas_cores", "progressbar", "compute_convergence_checks"}
    if not isinstance(model, DistributedModel):
        ours.add("var_names")
    passed = {name: value for name, value in options.items() if name not in ours}
    passed["idata_kwargs"] = dict(options.get("idata_kwargs") or {})
    passed["idata_kwargs"].pop("log_likelihood", None)
    if getattr(trace, "include_transformed", False):
        passed["idata_kwargs"]["include_transformed"] = True
    return passed


@also_in_pymc_order("draws")
@accepting_bambi
def sample(
    model: Any = None,
    draws: int = 1000,
    *,
    ranks: int | None = None,
    shard_dim: str | Sequence[str] | None = None,
    shards: int | None = None,
    hosts: Sequence[str] = (),
    gather: bool = True,
    chains: int = 4,
    random_seed: Any = None,
    trace: Any = None,
    **options: Any,
) -> xr.DataTree:
    """Run ``pymc.sample`` with the log-probability divided among ranks. All get the result.

    As in PyMC, the number of draws may come first: ``sample(100)``. After Ctrl-C or SIGTERM, the
    result has the draws so far.

    Parameters
    ----------
    model : pymc.Model, optional
        An unsharded model, which is an ordinary model of all the data, or a model from
        :func:`distribute`. By default, the one in context.
    draws : int
        The number of draws in each chain.
    ranks : int, optional
        How many ranks to start for an unsharded model. Under a launcher, the job's are used.
    shard_dim : str or list of str, optional
        The dimensions of an unsharded model's rows. By default, they are found.
    shards : int, optional
        How many ranks share a chain. Groups of that many run chains side by side. By default, an
        unsharded model gets as many groups as divide both the ranks and the chains evenly.
    hosts : list of str, optional
        Where to start the ranks, as for :func:`channel.run`.
    gather : bool
        If False, results that have an entry for each row keep only this rank's rows. The
        results of ranks that were started here always come back whole.
    chains : int
        The number of chains, over all groups.
    random_seed : int or numpy.random.Generator, optional
        Rank 0's is used on all ranks.
    trace : path or pymc.backends.zarr.ZarrTrace, optional
        A new or empty directory to which the draws stream, for ``arviz.from_zarr``. It needs Zarr.
    **options
        As for ``pymc.sample``, except that ``cores``, ``blas_cores`` and the ``chain_method`` of
        NumPyro and BlackJAX are ignored.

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
    is_distributed = isinstance(model, DistributedModel)
    _check_options(model, chains, draws, options)
    size = _count_ranks(ranks, hosts)
    if shards is not None:
        per_chain = count_shards(shards, size)
    elif is_distributed:
        per_chain = model.group.size
    else:
        # Chains side by side exchange nothing. With this many groups, all run equally many.
        per_chain = size // math.gcd(size, chains)
    shows_progress = options.get("progressbar", True) and not options.get("quiet")
    screen = Screen.of_this_process() if shows_progress else None
    destination = None if trace is None else _destination(trace)
    store = None if destination is None else destination.store
    passed = _for_the_ranks(options, model, trace)
    request = Request(chains, int(draws), random_seed, screen, store, passed)

    with caught_interrupts() as interrupts:
        Display(screen if is_rank_zero() else None).say(
            f"Starting {chains} chain(s) on {size} rank(s), with {per_chain} for each chain."
        )
        try:
            job = functools.partial(run_chains, request=request)
            outcome = run_job(job, model, ranks, shard_dim, per_chain, hosts)
            interrupts.defer()
        finally:
            if destination is not None:
                destination.release_if_unused()
        interrupts.note(outcome.stopped_by)
        if outcome.chains:
            tree, left_over = _join(outcome, model)
            tree = _completed(tree, model, options)
            if is_distributed and gather:
                tree = gather_or_slice(tree, model, gather)
            is_stored = False
            if destination is not None:
                whole = _without_rows(tree, model) if is_distributed and not gather else tree
                is_stored = destination.save(whole, left_over)
            if not gather:
                tree = gather_or_slice(tree, model, gather, shard_dim, shards)
    if not outcome.chains:
        give_up(interrupts.received, "Sampling was interrupted in tuning, so there are no draws.")
    for number, chain in left_over.items():
        tree[f"chains/{number}"] = chain
    if interrupts.received == signal.SIGTERM:
        pass_on_sigterm(is_stored)
    return tree
