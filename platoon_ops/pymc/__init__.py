"""One PyMC model over many ranks. It needs the ``pymc`` extra.

The rows of the data are divided into *shards*, one for each rank. Each rank computes the
log-probability of its shard, and an all-reduce sums them. There are two ways to get there:

- An *unsharded model* is an ordinary model of all the data. Pass it to :func:`sample`,
  :func:`find_MAP` or :func:`fit`, and they divide its rows among the ranks. :func:`sharded` does
  that for PyMC's own functions, and :func:`explain` shows how.
- A *distributed model* is for data too large for one process. Each rank builds an ordinary model
  of its own rows, and :func:`distribute` joins these.
"""

from importlib.util import find_spec as _find_spec

if _find_spec("pymc") is None:
    raise ImportError("platoon_ops.pymc needs PyMC: install platoon-ops with its pymc extra.")

from platoon_ops.pymc._data import factorize, mean, shard, std
from platoon_ops.pymc._distribute import distribute
from platoon_ops.pymc._fitting import find_MAP, fit
from platoon_ops.pymc._predictions import compute_log_likelihood, sample_posterior_predictive
from platoon_ops.pymc._results import gather
from platoon_ops.pymc._sampling import sample
from platoon_ops.pymc._sharded import explain, sharded

__all__ = [
    "compute_log_likelihood", "distribute", "explain", "factorize", "find_MAP", "fit", "gather",
    "mean", "sample", "sample_posterior_predictive", "shard", "sharded", "std",
]  # fmt: skip
