"""Running ``pymc.sample`` one chain at a time, under a supervisor that can watch and stop each.

PyMC's ``callback`` rules out nutpie, and after an interrupt PyMC goes on with the next chain and
then cuts all to one length. So the functions that run a chain and that pack the result are replaced
for the length of a call. PyMC still reads the options, chooses the sampler and compiles.
"""

import contextlib
import functools
import logging
import time
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import pymc as pm
import xarray as xr
from pymc.backends.base import MultiTrace
from pymc.sampling import mcmc

from platoon_ops._compat.supervisor import POLL_SECONDS, ChainProgress, Supervisor

#: The values of ``nuts_sampler`` with which JAX differentiates the model.
JAX_SAMPLERS = ("numpyro", "blackjax")


def _count_draw(progress: ChainProgress, stats: list[dict[str, Any]]) -> None:
    progress.done += 1
    for method in stats:
        if "step_size" in method:
            progress.step_size = float(method["step_size"])
            progress.gradients += int(method.get("tree_size", method.get("n_steps", 0)))
            if progress.done > progress.tune and method.get("diverging"):
                progress.divergences += 1


def _run_pymc_chain(
    supervisor: Supervisor, *, chain: int, draws: int, tune: int, trace: Any, **options: Any
) -> None:
    """Take the place of ``mcmc._sample``. ``draws`` includes tuning."""

    def draws_from(first: int) -> xr.DataTree | None:
        if len(trace) <= tune + first:
            return None
        return pm.to_inference_data(MultiTrace([trace[tune + first :]]), model=options["model"])

    supervisor.begin(chain)
    allowed = supervisor.draws_allowed()
    if not allowed:
        return
    progress, next_poll = ChainProgress(draws, tune), 0.0
    given = {name: options[name] for name in ("step", "start", "rng", "model", "callback")}
    steps = mcmc._iter_sample(draws=draws, trace=trace, chain=chain, tune=tune, **given)
    # A user's callback raises KeyboardInterrupt to end its chain early.
    with contextlib.closing(steps), contextlib.suppress(KeyboardInterrupt):
        for stats in steps:
            _count_draw(progress, stats)
            if time.monotonic() > next_poll:
                supervisor.poll(progress, draws_from)
                next_poll = time.monotonic() + POLL_SECONDS
            allowed = allowed - 1 or supervisor.draws_allowed()
            if not allowed:
                break
    supervisor.end(progress, draws_from)


def _pack_each_chain(
    pack: Callable[..., xr.DataTree], *, traces: list[Any], tune: int, **options: Any
) -> list[xr.DataTree | None]:
    """Take the place of ``mcmc._sample_return``, which is ``pack``."""
    options["quiet"] = True
    # With draws=0, the tuning is all that was asked for.
    return [
        pack(traces=[trace], tune=tune, **options)
        if len(trace) > tune or len(trace) == trace.draws
        else None
        for trace in traces
    ]


def _is_true_of_the_job(record: logging.LogRecord) -> bool:
    """Filter out PyMC's count of chains and jobs, which covers this process alone."""
    return not record.getMessage().startswith("Sequential sampling")


def sample_chains(
    model: pm.Model, supervisor: Supervisor, **options: Any
) -> list[xr.DataTree | None]:
    """Run ``pymc.sample``, and return each chain apart: None if it did not get past tuning."""
    with contextlib.ExitStack() as stack:

        def replace(name: str, function: Callable[..., Any], *args: Any) -> None:
            stack.enter_context(patch(name, functools.partial(function, *args)))

        replace("pymc.sampling.mcmc._sample", _run_pymc_chain, supervisor)
        replace("pymc.sampling.mcmc._sample_return", _pack_each_chain, mcmc._sample_return)
        if options.get("nuts_sampler") in JAX_SAMPLERS:
            from platoon_ops._compat.jax_samplers import run_jax_chains

            replace("pymc.sampling.jax.sample_jax_nuts", run_jax_chains, supervisor)
        elif options.get("nuts_sampler") != "pymc" and find_spec("nutpie"):
            from platoon_ops._compat.nutpie import bind_data, run_chains

            replace("nutpie.sample", run_chains, model, supervisor)
            replace("nutpie.compile_pymc.make_extraction_fn", bind_data)
            stack.enter_context(patch.object(mcmc, "patch_nutpie_idata"))  # run_chains does that.
        mcmc._log.addFilter(_is_true_of_the_job)
        stack.callback(mcmc._log.removeFilter, _is_true_of_the_job)
        return pm.sample(
            model=model,
            cores=1,
            blas_cores=None,
            progressbar=False,
            compute_convergence_checks=False,
            **options,
        )
