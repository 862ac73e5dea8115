"""What the functions of PyMC and pymc-extras do with a model that is spread over ranks.

Their copies of it stay spread, and their defaults keep the ranks in step. They treat any other
model as before.
"""

import functools
import warnings
from inspect import BoundArguments
from typing import Any

import numpy as np
import pymc as pm

from channel import PlatoonError
from channel.extend import xla_entry_points
from platoon_ops._compat import pymc_functions
from platoon_ops._compat.pymc_functions import Function
from platoon_ops._compat.samplers import JAX_SAMPLERS
from platoon_ops.pymc._groups import all_gather_objects
from platoon_ops.pymc._joined import JoinedModel
from platoon_ops.pymc._same_data import require_same_model
from platoon_ops.pymc._summed import SummedModel


@functools.cache
def adapt_pymc_functions() -> None:
    """Wrap the functions, once. Until a user holds a model that needs it, PyMC is left alone."""
    pymc_functions.wrap_exact_copies(_exact_copy)
    pymc_functions.wrap_changed_copies(_changed_copy)
    pymc_functions.wrap_all_copies(_unknown_copy)
    pymc_functions.wrap_inference(_infer_in_step)


def _exact_copy(function: Function, call: BoundArguments) -> Any:
    """Copy the model as an ordinary one, and spread the copy as the model is."""
    model = call.arguments["model"]
    if not isinstance(model, SummedModel):
        return function(*call.args, **call.kwargs)
    own = model.own if isinstance(model, JoinedModel) else model
    guards = set(own.potentials) - set(own.own_potentials)
    call.arguments["model"] = pymc_functions.as_ordinary_model(own, without=guards)
    copy = function(*call.args, **call.kwargs)
    # With no free variable left there is nothing to infer, and the copy serves for predictions.
    return model.spread_alike(copy) if copy.free_RVs else copy


def _changed_copy(function: Function, call: BoundArguments) -> Any:
    """Any change to a model of all rows gives another such model, which can be spread.

    A change to a rank's own rows may alter which terms count once, or make the ranks' priors
    differ. That copy keeps its guard, and so is refused when it is evaluated.
    """
    model = call.arguments["model"]
    if isinstance(model, SummedModel) and model.has_all_rows:
        return _exact_copy(function, call)
    return function(*call.args, **call.kwargs)


def _unknown_copy(function: Function, call: BoundArguments) -> Any:
    model = call.arguments["model"]
    if isinstance(model, SummedModel) and model.has_all_rows and model.group.size > 1:
        warnings.warn(
            "This copy of a sharded model is an ordinary one, so every rank would repeat all of "
            "its work. Copy or change the sharded model's .source, and call sharded on the result.",
            stacklevel=5,
        )
    return function(*call.args, **call.kwargs)


def _infer_in_step(function: Function, call: BoundArguments) -> Any:
    """Fill in what was left to its default, so that all ranks evaluate the same points."""
    arguments, parameters = call.arguments, call.signature.parameters
    model = arguments.get("model") or pm.Model.get_context(error_if_none=False)
    if not isinstance(model, SummedModel) or model.group.size == 1:
        return function(*call.args, **call.kwargs)
    if "parallel" in parameters:
        arguments["parallel"] = False  # Pathfinder's result does not depend on it.
    elif "cores" in parameters:
        _use_one_core(arguments)
    if model.has_all_rows and model.source is not None:
        require_same_model(model)  # Its data may have been set since it was sharded.
    if name := pymc_functions.seed_argument(call):
        own_seed = int(np.random.default_rng().integers(2**30))
        arguments[name] = all_gather_objects(own_seed, "random_seed", model.group)[0]
    if arguments.get("nuts_sampler") in JAX_SAMPLERS:
        _keep_jax_on_one_device(arguments)
        sample = functools.partial(function, *call.args, **call.kwargs)
        return xla_entry_points().raising_our_errors(sample)()
    if model.group.rank and "progressbar" in parameters:
        arguments.setdefault("progressbar", False)
    return function(*call.args, **call.kwargs)


def _use_one_core(arguments: dict[str, Any]) -> None:
    cores = arguments.get("cores")
    if cores is None:
        arguments["cores"] = 1
        # PyMC would choose the number by the host's cores, and the ranks' hosts may differ.
        if arguments.get("chains") is None:
            arguments["chains"] = 4
    elif cores > 1 and arguments.get("chains") != 1:
        raise PlatoonError(
            f"cores={cores} would run each chain in a child process of a rank or on another "
            "thread, where the ranks cannot stay in step. Leave cores out, or use "
            "platoon_ops.pymc.sample, which can run chains side by side."
        )


def _keep_jax_on_one_device(arguments: dict[str, Any]) -> None:
    """By default each chain would get a device of JAX's, and so a thread, of its own."""
    # NumPyro compiles another loop for a progress bar, which might round differently.
    arguments.setdefault("progressbar", False)
    holder, key = arguments, "nuts_sampler_kwargs"  # The deprecated name of ``nuts``.
    if arguments.get(key) is None:
        holder, key = arguments.setdefault("kwargs", {}), "nuts"
    method = "sequential" if arguments["nuts_sampler"] == "numpyro" else "vectorized"
    holder[key] = {"chain_method": method} | (holder.get(key) or {})
    if holder[key]["chain_method"] == "parallel":
        raise PlatoonError(
            "chain_method='parallel' would run each chain on a thread of its own, where the ranks "
            "cannot stay in step. Leave it out, or use platoon_ops.pymc.sample, which can run "
            "chains side by side."
        )
