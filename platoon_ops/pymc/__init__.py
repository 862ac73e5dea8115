"""One PyMC model over many ranks. It needs the ``pymc`` extra."""

from importlib.util import find_spec as _find_spec

if _find_spec("pymc") is None:
    raise ImportError("platoon_ops.pymc needs PyMC: install platoon-ops with its pymc extra.")

from platoon_ops.pymc._data import factorize, mean, shard, std
from platoon_ops.pymc._distribute import distribute
from platoon_ops.pymc._inference import (
    compute_log_likelihood,
    find_MAP,
    fit,
    sample,
    sample_posterior_predictive,
)
from platoon_ops.pymc._results import gather

__all__ = [
    "compute_log_likelihood", "distribute", "factorize", "find_MAP", "fit", "gather", "mean",
    "sample", "sample_posterior_predictive", "shard", "std",
]  # fmt: skip
