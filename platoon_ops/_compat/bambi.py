"""Every patch of Bambi, and all that relies on how it builds its PyMC model.

Bambi is optional and slow to import, so nothing here imports it: whoever has one of its models has
done so already.
"""

import sys
from collections.abc import Callable
from typing import Any

import pymc as pm
import xarray as xr


def is_bambi_model(model: object) -> bool:
    bambi = sys.modules.get("bambi")
    return bambi is not None and isinstance(model, bambi.Model)


def is_built_by_bambi(model: object) -> bool:
    """Whether this is the PyMC model inside a Bambi model. Bambi names the rows ``__obs__``."""
    return "bambi" in sys.modules and "__obs__" in getattr(model, "coords", ())


def is_fitted_by_bambi(trace: object) -> bool:
    """Whether these draws went through the post-processing with which ``Model.fit`` ends."""
    if not isinstance(trace, xr.DataTree) or "posterior" not in trace.children:
        return False
    return trace["posterior"].attrs.get("modeling_interface") == "bambi"


def pymc_model(model: Any) -> pm.Model:
    """Return the PyMC model inside a Bambi model, which is built if it is missing or outdated."""
    if not model.built:
        model.build()
    return model.backend.model


class _PyMCWithSampler:
    """Stands in for the module ``pymc``, with another function as its ``sample``."""

    def __init__(self, sample: Callable[..., xr.DataTree]) -> None:
        self.sample = sample

    def __getattr__(self, name: str) -> Any:
        return getattr(pm, name)


def fit_with_sampler(
    model: Any, sample: Callable[..., xr.DataTree], /, *args: Any, **options: Any
) -> xr.DataTree:
    """Run a Bambi model's ``fit``, which calls ``sample`` where it would call ``pymc.sample``.

    Bambi has no hook for another sampler. This way its own code reads the options and processes
    the draws. Only Bambi's name for PyMC is replaced, since ``sample`` may use the real function.
    """
    backend: Any = sys.modules["bambi.backend.pymc"]
    backend.pm = _PyMCWithSampler(sample)
    try:
        return model.fit(*args, **options)
    finally:
        backend.pm = pm
