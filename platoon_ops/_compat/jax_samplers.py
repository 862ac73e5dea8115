"""Watching and stopping the chains of NumPyro and BlackJAX, with PyMC's names that this takes."""

import importlib
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import pymc as pm
import xarray as xr
from arviz_base import from_dict, make_attrs
from pymc.backends import arviz
from pymc.sampling.jax import get_jaxified_graph, get_jaxified_logp
from pymc.sampling.mcmc import _init_jitter
from pymc.util import get_default_varnames

from channel.extend import xla_entry_points
from platoon_ops._compat.jax_kernels import KERNELS
from platoon_ops._compat.supervisor import POLL_SECONDS, ChainProgress, Supervisor

#: A draw's variables and its statistics, each by name.
Draw = tuple[dict[str, np.ndarray], dict[str, np.ndarray]]
_JITTER_RETRIES = 10  #: As in PyMC.


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return xla_entry_points().raising_our_errors(jax.jit(function))


def _strongly_typed(state: Any) -> Any:
    """A state that began with Python numbers would make JAX compile the step a second time."""
    return jax.tree.map(lambda x: jax.numpy.asarray(x, jax.numpy.result_type(x)), state)


def _run_chain(
    supervisor: Supervisor,
    progress: ChainProgress,
    state: Any,
    step: Callable[[Any], tuple[Any, Draw]],
    as_tree: Callable[[Sequence[Draw]], xr.DataTree],
) -> list[Draw]:
    """Return the draws after tuning, up to where the supervisor stops the chain."""
    kept: list[Draw] = []

    def draws_from(first: int) -> xr.DataTree | None:
        return as_tree(kept[first:]) if len(kept) > first else None

    allowed, next_poll = supervisor.draws_allowed(), 0.0
    while allowed and progress.done < progress.total:
        state, (variables, stats) = step(state)
        stats = jax.tree.map(np.array, stats)
        progress.done += 1
        progress.gradients += int(stats["n_steps"])
        progress.step_size = float(stats["step_size"])
        if progress.done > progress.tune:
            progress.divergences += int(stats["diverging"])
            kept.append((jax.tree.map(np.array, variables), stats))
        if time.monotonic() > next_poll:
            supervisor.poll(progress, draws_from)
            next_poll = time.monotonic() + POLL_SECONDS
        allowed = allowed - 1 or supervisor.draws_allowed()
    supervisor.end(progress, draws_from)
    return kept


def run_jax_chains(
    supervisor: Supervisor,
    *,
    model: pm.Model,
    nuts_sampler: str,
    draws: int,
    chains: int,
    random_seed: int,
    initvals: Any,
    var_names: Sequence[str] | None,
    nuts_kwargs: dict[str, Any],
    idata_kwargs: dict[str, Any],
    tune: int = 1000,
    target_accept: float = 0.8,
    jitter: bool = True,
    keep_untransformed: bool = False,
    **ignored: Any,
) -> list[xr.DataTree | None]:
    """Take the place of PyMC's ``sample_jax_nuts``, and return each chain apart.

    ``ignored`` has the options for progress bars, checks, threads and post-processing.
    """
    if draws == 0:
        raise ValueError(f"{nuts_sampler} keeps no draws of tuning, so draws must be 1 or more.")
    wanted = [x for x in model.unobserved_value_vars if var_names is None or x.name in var_names]
    has_transformed = keep_untransformed or idata_kwargs.get("include_transformed", False)
    stored = list(get_default_varnames(wanted, include_transformed=has_transformed))
    names = [x.name for x in stored]
    expand = get_jaxified_graph(model.value_vars, stored)
    logp = get_jaxified_logp(model)
    kernel = KERNELS[nuts_sampler](logp, tune, target_accept, **nuts_kwargs)
    coords, dims = arviz.coords_and_dims_for_inferencedata(model)
    labels = {
        "coords": coords | idata_kwargs.get("coords", {}),
        "dims": dims | idata_kwargs.get("dims", {}),
    }

    def position_of(point: dict[str, np.ndarray]) -> list[np.ndarray]:
        return [point[x.name] for x in model.value_vars]

    def step(state: Any) -> tuple[Any, Any]:
        state, position, stats = kernel.step(state)
        return _strongly_typed(state), (dict(zip(names, expand(*position), strict=True)), stats)

    def as_tree(kept: Sequence[Draw], **more_groups: Any) -> xr.DataTree:
        variables, stats = jax.tree.map(lambda *each: np.stack(each)[None], *kept)
        groups = {"posterior": {name: variables[name] for name in names}, "sample_stats": stats}
        return from_dict(groups | more_groups, sample_dims=["chain", "draw"], **labels)

    logp_at, compiled_step = _compiled(logp), _compiled(step)
    start = _compiled(lambda key, position: _strongly_typed(kernel.start(key, position)))
    seeds = np.random.default_rng(random_seed).integers(2**30, size=chains).tolist()
    points = _init_jitter(
        model, initvals, seeds, jitter, _JITTER_RETRIES, lambda point: logp_at(position_of(point))
    )
    data = {
        "observed_data": arviz.find_observations(model),
        "constant_data": arviz.find_constants(model),
    }
    data = {group: arrays for group, arrays in data.items() if arrays}
    trees: list[xr.DataTree | None] = [None] * chains
    for index, (seed, point) in enumerate(zip(seeds, points, strict=True)):
        state = start(jax.random.PRNGKey(seed), position_of(point))
        supervisor.begin(index)
        began = time.monotonic()
        progress = ChainProgress(tune + draws, tune)
        if kept := _run_chain(supervisor, progress, state, compiled_step, as_tree):
            trees[index] = tree = as_tree(kept, **data)
            timing = {"sampling_time": time.monotonic() - began, "tuning_steps": tune}
            library = importlib.import_module(nuts_sampler)
            tree["posterior"].attrs.update(make_attrs(timing, inference_library=library))
        if progress.done < progress.total:
            break
    return trees
