"""Bambi's models.

Bambi centres the predictors when it builds its PyMC model, and moves the intercept back after
sampling. So the draws of the inner PyMC model and those of the Bambi model have the same names and
different meanings, and each is wrong for the other's predictions.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast

import pymc as pm
import xarray as xr

from platoon_ops._compat import bambi
from platoon_ops._compat.samplers import JAX_SAMPLERS

Sampler = TypeVar("Sampler", bound=Callable[..., xr.DataTree])


def accepting_bambi(sample: Sampler) -> Sampler:
    """Make ``sample`` take the place of ``fit`` when it is given a Bambi model."""

    def sample_inner_model(chains: int | None, **options: Any) -> xr.DataTree:
        if chains is not None:
            options["chains"] = chains
        return sample(pm.modelcontext(None), **options)  # Bambi has entered its model's context.

    @functools.wraps(sample)
    def sample_any_model(model: Any = None, *args: Any, **options: Any) -> xr.DataTree:
        if bambi.is_bambi_model(model):
            if options.get("trace") is not None and model.center_predictors:
                warnings.warn(
                    "The draws are stored as they are sampled, with the intercept of the centred "
                    "predictors. For Bambi's predict and plots, save the result that is returned, "
                    "or build the model with center_predictors=False.",
                    stacklevel=3,
                )
            return bambi.fit_with_sampler(model, sample_inner_model, *args, **_for_fit(options))
        if bambi.is_built_by_bambi(model or pm.Model.get_context(error_if_none=False)):
            warnings.warn(
                "This is the PyMC model inside a Bambi model. Its intercept is that of the centred "
                "predictors, so Bambi's predict and plots would be wrong with these draws. Pass "
                "the Bambi model itself.",
                stacklevel=3,
            )
        return sample(model, *args, **options)

    return cast(Sampler, sample_any_model)


def _for_fit(options: dict[str, Any]) -> dict[str, Any]:
    """Return the options with the sampler named as Bambi does, once it is one that uses ranks."""
    options = dict(options)
    named = [options.pop(key, None) for key in ("inference_method", "method", "nuts_sampler")]
    methods = {str(name).lower() for name in named if name is not None} or {"pymc"}
    samplers = ("pymc", "nutpie", *JAX_SAMPLERS)
    if len(methods) > 1 or methods.isdisjoint(samplers):
        raise ValueError(
            f"A Bambi model is sampled with one inference_method of {samplers}, and not with "
            f"{sorted(methods)}. For the others, call the model's own fit."
        )
    return options | {"inference_method": methods.pop()}


def inner_model(model: Any) -> pm.Model:
    """Return the PyMC model that a ``model`` argument stands for, which may be a Bambi model."""
    return bambi.pymc_model(model) if bambi.is_bambi_model(model) else pm.modelcontext(model)


def refuse_bambi(model: Any) -> None:
    if bambi.is_bambi_model(model):
        raise TypeError(
            "This needs a PyMC model. A Bambi model goes to sample and explain, and has its own "
            "predict and compute_log_likelihood."
        )


def check_for_predictions(trace: Any, model: Any) -> None:
    """Refuse a Bambi model, and warn if its draws are about to meet its inner PyMC model."""
    refuse_bambi(model)
    if bambi.is_built_by_bambi(model) and bambi.is_fitted_by_bambi(trace):
        warnings.warn(
            "These draws have Bambi's intercept, while the PyMC model inside a Bambi model needs "
            "that of the centred predictors, so the result would be wrong. Use the Bambi model's "
            "own predict and compute_log_likelihood.",
            stacklevel=3,
        )
