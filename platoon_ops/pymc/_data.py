"""Taking a shard of the data, and the preprocessing that must see all of it."""

from typing import Any

import numpy as np
import pandas as pd

from channel import Worker
from channel.extend import even_slice
from platoon_ops.pymc._groups import all_gather_objects, own_group
from platoon_ops.pymc._origins import remember


def shard(*arrays: Any, shards: int | None = None) -> Any:
    """Return this rank's rows of each array or data frame.

    The shards are consecutive runs of rows, whose lengths differ by at most one. The rows are
    copied, so the whole can be freed afterwards, and only this rank's part of a memory map is read.

    Parameters
    ----------
    *arrays : arrays, lists, series or data frames
        The whole data. All must have the same number of rows.
    shards : int, optional
        The number of shards, which must divide the number of ranks, and by default equals it. If
        it is smaller, each group of that many consecutive ranks holds all the rows.

    Returns
    -------
    array or tuple
        The shard of each argument. For a single argument it is not wrapped in a tuple.

    Examples
    --------
    >>> import platoon_ops.pymc as ppm
    >>> x, y = ppm.shard(np.arange(6), 10 * np.arange(6))
    >>> x, y  # Rank 1 has the other three rows.
    (array([0, 1, 2]), array([ 0, 10, 20]))
    """
    lengths = [item.shape[0] if hasattr(item, "shape") else len(item) for item in arrays]
    if len(set(lengths)) != 1:
        raise ValueError(f"shard needs one array or more with equally many rows, not {lengths}.")
    group = own_group(shards)
    rows = even_slice(lengths[0], group.rank or 0, group.size)
    parts = [getattr(item, "iloc", item)[rows] for item in arrays]
    parts = [part.copy() if hasattr(part, "copy") else part for part in parts]
    for part in parts:
        remember(part)
    return parts[0] if len(parts) == 1 else tuple(parts)


def factorize(values: Any, sort: bool = False, *, shards: int | None = None) -> tuple[Any, Any]:
    """Encode labels as integers that mean the same on all ranks, like ``pandas.factorize``.

    All ranks call this together.

    Parameters
    ----------
    values : array, list or series
        This rank's labels.
    sort : bool
        Number the labels in sorted order, and not in order of first appearance.
    shards : int, optional
        As given to :func:`shard`.

    Returns
    -------
    codes : array of int
        For each of this rank's values, its index in ``labels``, or -1 if it is missing.
    labels : array or pandas.Index
        The distinct labels of all ranks.

    Examples
    --------
    >>> import platoon_ops.pymc as ppm
    >>> sites = ppm.shard(["west", "north", "south", "west"])
    >>> codes, labels = ppm.factorize(sites, sort=True)
    >>> codes, labels.tolist()  # Only rank 1 has "south".
    (array([2, 0]), ['north', 'south', 'west'])
    """
    own_codes, own_labels = pd.factorize(pd.Series(values))
    gathered = all_gather_objects(own_labels, "factorize", own_group(shards))
    # Empty shards are left out, since their dtype may differ and would change the result's.
    non_empty = [labels for labels in gathered if len(labels)]
    first, *rest = non_empty or gathered
    _, labels = pd.factorize(first.append(rest), sort=sort)
    # A missing value has the code -1, which selects the -1 that is appended here.
    own_to_global = np.append(labels.get_indexer(own_labels), -1)
    codes = own_to_global[own_codes]
    remember(codes)
    if isinstance(values, pd.Series | pd.Index):
        return codes, labels
    return codes, labels.to_numpy()


def _mean_or_std(x: Any, axis: int | None, shards: int | None, ddof: int | None) -> Any:
    """Return the mean of all ranks' rows if ``ddof`` is None, and else their standard deviation."""
    if axis not in (None, 0):
        raise ValueError(f"Rows lie on axis 0, so axis must be 0 or None, not {axis!r}.")
    if isinstance(x, pd.Series | pd.DataFrame):
        # As in pandas, NaN is skipped and each column is reduced separately.
        array = x.to_numpy(float, na_value=np.nan)
        values = np.ma.masked_where(np.isnan(array), array)
        axis = 0
    else:
        values = np.ma.asarray(x, float)
    group = own_group(shards)
    name = "mean" if ddof is None else "std"

    def average(terms: np.ma.MaskedArray, ddof: int = 0) -> np.ndarray:
        own = [np.asarray(terms.filled(0).sum(axis)), np.asarray(terms.count(axis))]
        total, count = Worker().all_reduce(own, group=group, name=name)
        return total / np.where(count > ddof, count - ddof, np.nan)

    result = average(values)
    if ddof is not None:
        deviations = values - result
        result = np.sqrt(average(deviations * deviations, ddof))
    return pd.Series(result, x.columns) if isinstance(x, pd.DataFrame) else result


def mean(x: Any, axis: int | None = None, *, shards: int | None = None) -> Any:
    """Return the mean over all ranks' rows. All ranks call this together.

    Parameters
    ----------
    x : array, series or data frame
        This rank's rows. As in pandas, a series or a data frame skips NaN, and a data frame gives
        the mean of each column.
    axis : {None, 0}
        For an array: None averages all entries, and 0 averages over the rows only.
    shards : int, optional
        As given to :func:`shard`.

    Examples
    --------
    >>> import platoon_ops.pymc as ppm
    >>> x = ppm.shard(np.array([1.0, 3.0, 5.0, 7.0]))
    >>> float(x.mean()), float(ppm.mean(x))
    (2.0, 4.0)
    """
    return _mean_or_std(x, axis, shards, None)


def std(
    x: Any, axis: int | None = None, ddof: int | None = None, *, shards: int | None = None
) -> Any:
    """Return the standard deviation over all ranks' rows. All ranks call this together.

    Parameters
    ----------
    x : array, series or data frame
        This rank's rows, treated as by :func:`mean`.
    axis : {None, 0}
        For an array: None reduces all entries, and 0 reduces over the rows only.
    ddof : int, optional
        The variance's divisor is the count minus ``ddof``. The default is that of ``x.std()``: 1
        for pandas objects, and 0 for arrays.
    shards : int, optional
        As given to :func:`shard`.

    Examples
    --------
    >>> import platoon_ops.pymc as ppm
    >>> x = ppm.shard(np.array([1.0, 1.0, 5.0, 5.0]))
    >>> float(x.std()), float(ppm.std(x))
    (0.0, 2.0)
    """
    if ddof is None:
        ddof = 1 if isinstance(x, pd.Series | pd.DataFrame) else 0
    return _mean_or_std(x, axis, shards, ddof)
