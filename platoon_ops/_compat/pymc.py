"""Every patch of PyMC, and every name that is private to it or outside its documented API.

PyMC is optional, so only ``platoon_ops.pymc`` may import this module.
"""

from collections import ChainMap
from collections.abc import Container, Iterable
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pymc.backends import arviz
from pymc.distributions import distribution, shape_utils, transforms, truncated
from pymc.initial_point import make_initial_point_fn
from pymc.logprob import abstract
from pymc.logprob.utils import CheckParameterValue
from pymc.pytensorf import rewrite_pregrad
from pymc.stats.convergence import log_warnings, run_convergence_checks
from pytensor.graph.basic import Variable

# Models

#: PyMC divides a variable with missing values into two, and adds these to their names.
OBSERVED_SUFFIX = "_observed"
UNOBSERVED_SUFFIX = "_unobserved"

#: The functions that PyMC asks about a distribution, by the class of its Op.
DISPATCHERS = (
    abstract._logprob,
    abstract._logcdf,
    abstract._logccdf,
    abstract._icdf,
    distribution._support_point,
    shape_utils._change_dist_size,
    transforms._default_transform,
    truncated._truncated,
)
#: Modules that teach PyMC the Ops of other packages, so that no unpickled model imports them.
REGISTERING_MODULES = ("pymc.dims",)

#: A decorator that gives the variables of an Op class their default initial value.
register_support_point = distribution._support_point.register
#: One that gives them their log-probability. The class must derive from ``MeasurableOp``.
register_logprob = abstract._logprob.register
MeasurableOp: Any = abstract.MeasurableOp


def split_with_none_missing(
    rv: Variable, data: np.ndarray, as_vectors: bool
) -> tuple[Variable, Variable, Variable, np.ndarray]:
    """Divide a variable as PyMC does one with missing values, though this data has none.

    Returns the present entries, the missing ones, the two put together, and the present data.
    With ``as_vectors``, a multivariate one is divided into single entries, and not into rows.
    """
    mask = pt.constant(np.zeros(data.shape, bool))
    if as_vectors:  # PyMC keeps the rows only if it can see that a constant mask does.
        mask = mask.copy()
    elif ndim_supp := rv.owner.op.ndim_supp:
        mask = pt.constant(np.zeros(data.shape[:-ndim_supp], bool))
    (present, _), (missing, _), whole = distribution.create_partial_observed_rv(rv, mask)
    return present, missing, whole, data[np.ones(data.shape[: mask.ndim], bool)]


def overlay_coords(model: pm.Model, source: pm.Model, dims: dict[Any, tuple[Any, int]]) -> None:
    """Give ``model`` these dimensions, as coordinates and length, and share all others."""
    model._coords = ChainMap({dim: labels for dim, (labels, _) in dims.items()}, source._coords)
    lengths = {dim: pt.constant(length, dtype="int64") for dim, (_, length) in dims.items()}
    model._dim_lengths = ChainMap(lengths, source._dim_lengths)


def share_coords(model: pm.Model, source: pm.Model) -> None:
    """Make ``model`` use the very coordinates and dimension lengths of ``source``.

    ``add_coord`` would create new variables for the lengths, while the graphs that the two models
    share refer to the existing ones.
    """
    model._coords = source._coords
    model._dim_lengths = source._dim_lengths


def keep_coords(model: pm.Model, dims: Container[str]) -> None:
    """Drop all coordinates but those of ``dims``. A model that shared them is not affected."""
    model._coords = {dim: values for dim, values in model.coords.items() if dim in dims}


def jittered_initial_point(
    model: pm.Model, jittered: Iterable[Variable], seed: int
) -> dict[str, np.ndarray]:
    """Return the model's initial point, with noise added to the ``jittered`` random variables."""
    return make_initial_point_fn(model=model, jitter_rvs=set(jittered))(seed)


def is_parameter_check(op: object) -> bool:
    """Whether an op checks a distribution's parameters, and gives ``-inf`` if they are invalid."""
    return isinstance(op, CheckParameterValue) and op.can_be_replaced_by_ninf


def untransformed_shapes(model: pm.Model) -> dict[str, tuple[int, ...]]:
    """Return the shape of each free variable."""
    point = make_initial_point_fn(model=model, return_transformed=False)(0)
    return {name: np.shape(value) for name, value in point.items()}


def stabilized_for_gradient(logp: Variable) -> Variable:
    """Apply the rewrites that PyMC applies to a log-probability before differentiating it."""
    return rewrite_pregrad(logp)


# Results


def observed_data(model: pm.Model) -> dict[str, np.ndarray]:
    """Return the arrays that PyMC puts in a result's ``observed_data`` group."""
    return arviz.find_observations(model)


def constant_data(model: pm.Model) -> dict[str, np.ndarray]:
    """Return the arrays that PyMC puts in a result's ``constant_data`` group."""
    return arviz.find_constants(model)


def as_dataset(arrays: dict[str, np.ndarray], model: pm.Model) -> xr.Dataset:
    """Label arrays that have no chain or draw axis with the model's dimensions and coordinates."""
    coords, dims = arviz.coords_and_dims_for_inferencedata(model)
    return arviz.dict_to_dataset(
        arrays, inference_library=pm, coords=coords, dims=dims, sample_dims=[]
    )


def log_convergence_warnings(trace: xr.DataTree, model: pm.Model) -> None:
    """Run the checks with which ``pymc.sample`` ends, and log what they find."""
    log_warnings(run_convergence_checks(trace, model))


def mark_as_split(trace: Any) -> None:
    """Tell a ``ZarrTrace`` that its posterior has no tuning draws left to be split off."""
    trace.root.require_group("warmup_posterior")
