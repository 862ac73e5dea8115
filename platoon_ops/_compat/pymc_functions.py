"""The patches of the functions of PyMC and pymc-extras that copy a model or infer from one.

PyMC's copies are always of the class ``Model``, and its samplers ask a model nothing about seeds or
processes. So a subclass has no say in either, unless the functions are wrapped.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Container
from types import ModuleType
from typing import Any

import pymc as pm
import wrapt
from pymc.model import fgraph
from pymc.model.transform import basic, conditioning, optimization
from pytensor.graph.basic import Variable

Function = Callable[..., Any]
#: Is called in place of a function, with that function and the call's arguments.
Wrapper = Callable[[Function, inspect.BoundArguments], Any]


def wrap_exact_copies(wrapper: Wrapper) -> None:
    """Wrap the functions that return a model with the same terms and the same log-probability."""
    _wrap(wrapper, fgraph.clone_model, optimization.freeze_dims_and_data, optimization.freeze_model)


def wrap_changed_copies(wrapper: Wrapper) -> None:
    """Wrap the common functions that return a changed model."""
    _wrap(
        wrapper,
        conditioning.do,
        conditioning.observe,
        conditioning.change_value_transforms,
        conditioning.remove_value_transforms,
        basic.prune_vars_detached_from_observed,
    )


def wrap_all_copies(wrapper: Wrapper) -> None:
    """Wrap the function with which every copy of a model begins, whichever package makes it."""
    _wrap(wrapper, fgraph.fgraph_from_model)


def wrap_inference(wrapper: Wrapper) -> None:
    """Wrap the samplers and optimisers. Those of pymc-extras follow when it is imported."""

    def wrap_extras(extras: ModuleType) -> None:
        _wrap(wrapper, extras.find_MAP, extras.fit_laplace, extras.fit_pathfinder)

    _wrap(wrapper, pm.sample, pm.sample_smc, pm.fit, pm.find_MAP)
    wrapt.register_post_import_hook(wrap_extras, "pymc_extras")


def _wrap(wrapper: Wrapper, *functions: Function) -> None:
    """Replace each function in every module that has it, for the life of the process.

    Libraries and scripts import these by name, so it is not enough to patch their home.
    """
    for function in functions:
        wrapped = _wrapped(function, wrapper)
        for module in list(sys.modules.values()):
            # Asking a module for an attribute may make it import things, and looking does not.
            names = vars(module) if type(module) is ModuleType else {}
            if names.get(function.__name__) is function:
                names[function.__name__] = wrapped


def _wrapped(function: Function, wrapper: Wrapper) -> Function:
    signature = inspect.signature(function)

    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(function, signature.bind(*args, **kwargs))

    return wrapped


def as_ordinary_model(model: pm.Model, without: Container[Variable]) -> pm.Model:
    """Return a ``Model`` with the very variables of a subclass's model, less some potentials."""
    ordinary = object.__new__(pm.Model)
    vars(ordinary).update(vars(model))
    ordinary.potentials = [x for x in model.potentials if x not in without]
    ordinary.named_vars = {name: x for name, x in model.named_vars.items() if x not in without}
    return ordinary


def seed_argument(call: inspect.BoundArguments) -> str | None:
    """Return the name under which a call takes its seed, or None if it was given one."""
    given = {**call.arguments, **call.kwargs, **(call.arguments.get("inf_kwargs") or {})}
    if given.get("random_seed") is not None or given.get("seed") is not None:
        return None
    return "random_seed" if "random_seed" in call.signature.parameters else "seed"


def find_map(model: pm.Model, seed: int, **options: Any) -> Any:
    """Call ``pymc.find_MAP``, whose ``random_seed`` is named ``seed`` in PyMC 6.3."""
    name = seed_argument(inspect.signature(pm.find_MAP).bind())
    return pm.find_MAP(model=model, **{str(name): seed}, **options)
