"""The patches of the functions of PyMC and pymc-extras that copy a model or infer from one.

PyMC's copies are always of the class ``Model``, and its samplers ask a model nothing about seeds or
processes. So a subclass has no say in either, unless the functions are wrapped.
"""

import inspect
from collections.abc import Callable, Container
from types import FunctionType, ModuleType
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
    for function in functions:
        _redirect(inspect.unwrap(function), wrapper)


def _forward(*args: Any, _call: Function, **kwargs: Any) -> Any:
    return _call(*args, **kwargs)


def _redirect(function: Any, wrapper: Wrapper) -> None:
    """Make all calls of a function go through ``wrapper``, for the life of the process.

    Libraries and scripts have imported it by name, so replacing it in its module would miss their
    calls. The function object stays, and gets the code of ``_forward``.
    """
    signature = inspect.signature(function)
    original = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    original.__kwdefaults__ = function.__kwdefaults__

    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, signature.bind(*args, **kwargs))

    function.__code__ = _forward.__code__
    function.__defaults__, function.__kwdefaults__ = None, {"_call": call}
    function.__wrapped__ = original  # For ``help`` and ``inspect``.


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
