"""What ``shard`` and ``factorize`` have returned, for the checks of ``distribute``.

Some slips leave no trace in a shard. Evenly spaced times, centred on each shard, look like a grid
that all ranks share, and each rank's own numbers for its people look like the numbers of items.
Knowing where an array came from tells these apart. Only a few rows of each array are kept.
"""

from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

_SAMPLED_ROWS = 64


@dataclass(frozen=True)
class _Summary:
    shape: tuple[int, ...]
    sample: np.ndarray  #: Some rows, as a matrix.
    means: np.ndarray  #: The mean of each column of that matrix, over all rows.


_RETURNED: deque[_Summary] = deque(maxlen=1000)


def _sample(x: np.ndarray) -> np.ndarray:
    rows = np.random.default_rng(0).choice(len(x), min(len(x), _SAMPLED_ROWS), replace=False)
    return x[rows].reshape(len(rows), -1).astype(float)


def remember(rows: Any) -> None:
    """Note the numbers in an array, a series or a data frame that holds this rank's rows."""
    if isinstance(rows, pd.DataFrame):
        for _, column in rows.items():
            remember(column)
    elif isinstance(rows, pd.Series):
        remember(rows.to_numpy())
    elif isinstance(rows, np.ndarray) and rows.dtype.kind in "biuf" and rows.size:
        x = np.asarray(rows)
        with np.errstate(all="ignore"):
            _RETURNED.append(_Summary(x.shape, _sample(x), np.ravel(x.mean(0, dtype=float))))


def is_remembered(x: np.ndarray) -> bool:
    """Whether ``shard`` or ``factorize`` returned these numbers."""
    return any(
        each.shape == x.shape and np.array_equal(each.sample, _sample(x)) for each in _RETURNED
    )


def subtracted_mean(column: np.ndarray) -> float | None:
    """If this is a shard's column less its own mean, in any scale, return that mean."""
    sample = _sample(column)
    for each in reversed(_RETURNED):
        if each.shape[0] != len(column):
            continue
        centred = each.sample - each.means
        with np.errstate(all="ignore"):
            gaps = centred / np.abs(centred).max(0) - sample / np.abs(sample).max()
        matches = np.flatnonzero(np.abs(gaps).max(0) < 1e-6)
        if matches.size:
            return float(each.means[matches[0]])
    return None
