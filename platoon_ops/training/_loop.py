"""Helpers for a training loop: batches, initial values, metrics and schedules."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from channel import Group, Worker
from channel.extend import integer, running_comparisons, source_line
from platoon_ops._checks.warning import warn

_WORD = 2**63


class Batches:
    """Yields, for each batch, the indices of the rows that this rank works on.

    A ``for`` loop over it runs to the end of the current epoch. Every row comes once an epoch, on
    one rank, and all ranks take the same number of steps. The batches do not depend on the number
    of ranks. A rank's share of a batch is empty if the batch has fewer rows than there are ranks.

    Parameters
    ----------
    length : int
        The number of rows in the whole data set.
    batch_size : int
        The number of rows in a step, over all ranks.
    seed : int
        Decides the order of the rows. It must be the same on all ranks.
    shuffle : bool
        Whether to take the rows in a new random order in each epoch.
    group : Group, optional
        The ranks that divide each batch among them. By default, all.

    Attributes
    ----------
    epoch, offset : int
        The epoch of the next batch, and how many of its rows are done. A checkpoint saves these.

    Examples
    --------
    >>> from platoon_ops.training import Batches
    >>> batches = Batches(10, batch_size=4, shuffle=False)
    >>> [rows.tolist() for rows in batches]  # Rank 1 gets [2, 3], [6, 7] and [9].
    [[0, 1], [4, 5], [8]]
    >>> batches.epoch
    1
    """

    # These serve a ``Batches`` that an earlier release pickled.
    _where = "an unknown line"
    _is_compared = False

    def __init__(
        self,
        length: int,
        batch_size: int,
        *,
        seed: int = 0,
        shuffle: bool = True,
        group: Group | None = None,
    ) -> None:
        if integer(length, "length") < 1 or integer(batch_size, "batch_size") < 1:
            raise ValueError(
                f"length and batch_size must be 1 or more, not {length} and {batch_size}."
            )
        self._length = int(length)
        self._size = int(batch_size)
        self._seed = integer(seed, "seed")
        self._shuffle = shuffle
        self._group = group
        self._where = source_line()
        self.epoch = 0
        self.offset = 0

    def __len__(self) -> int:
        """The number of steps in an epoch."""
        return (self._length + self._size - 1) // self._size

    @property
    def progress(self) -> float:
        """The number of epochs done, as a fraction: 2.5 is halfway through the third."""
        return self.epoch + self.offset / self._length

    def __iter__(self) -> Iterator[np.ndarray]:
        worker = Worker()
        group = self._group or worker.group(range(worker.global_size))
        if group.rank is None:
            raise ValueError(f"rank {worker.global_rank} is not in the group {list(group.ranks)}.")
        self._compare_settings(group)
        epoch = self.epoch
        order = np.arange(self._length)
        if self._shuffle:
            np.random.default_rng([self._seed, epoch]).shuffle(order)
        while self.epoch == epoch:
            batch = order[self.offset : self.offset + self._size]
            # Advance first, so that a checkpoint saved in the loop resumes at the next batch.
            self.offset += len(batch)
            if self.offset >= self._length:
                self.epoch = epoch + 1
                self.offset = 0
            yield np.array_split(batch, group.size)[group.rank]

    def _compare_settings(self, group: Group) -> None:
        """Warn, in the first epoch, if the ranks do not divide the same batches among them."""
        comparisons = running_comparisons()
        if comparisons is None:
            return
        if self._is_compared:
            comparisons.poll()  # A rank may have been late.
            return
        self._is_compared = True
        settings = {
            "length": self._length,
            "batch_size": self._size,
            "shuffle": bool(self._shuffle),
            "seed": self._seed if self._shuffle else None,
            "epoch": int(self.epoch),
            "offset": int(self.offset),
        }

        def judge(table: dict[int, dict[str, object]]) -> None:
            for rank, name in itertools.product(table, settings):
                if table[rank][name] != settings[name]:
                    warn(
                        f"Batches at {self._where}: rank {group.ranks[0]} has {name}="
                        f"{settings[name]} and rank {rank} has {name}={table[rank][name]}, so some "
                        "rows come twice in an epoch and others never. Pass the same arguments on "
                        "all ranks: each gets its own share of every batch.",
                        self._where,
                    )
                    return

        comparisons.compare(group.ranks, self._where, settings, judge)

    def get_value(self) -> np.ndarray:
        """Return the state that a checkpoint saves: the epoch, offset, length and seed."""
        high, low = divmod(self._seed, _WORD) if self._seed > 0 else (0, self._seed)
        words = [low]
        while high:  # A seed may have any length, and NumPy would turn a long one into a float.
            high, low = divmod(high, _WORD)
            words.append(low)
        return np.array([self.epoch, self.offset, self._length, *words])

    def set_value(self, value: np.ndarray) -> None:
        """Resume from ``value``, which :meth:`get_value` returned for a data set of this length."""
        epoch, offset, length, *words = map(int, value)
        if length != self._length:
            raise ValueError(f"its data set had {length} rows, and this one has {self._length}")
        self.epoch = epoch
        self.offset = offset
        self._seed = sum(word * _WORD**k for k, word in enumerate(words))


def in_step(batches: Iterable[Any], filler: Any, *, group: Group | None = None) -> Iterator[Any]:
    """Yield this rank's own batches, and then ``filler`` until every rank has run out.

    Use it when the ranks have different numbers of batches: each step has collectives, so all ranks
    must take the same number of steps. It costs one small all-reduce a step.

    Parameters
    ----------
    batches : iterable
        This rank's batches.
    filler : object
        What to yield once they have run out. Make it an empty batch, and pass each batch's number
        of rows as the ``weight`` of :func:`average_gradients`.
    group : Group, optional
        The ranks that step together. By default, all.

    Examples
    --------
    >>> from channel import Worker
    >>> from platoon_ops.training import in_step
    >>> own = [[1, 2]] if Worker().global_rank == 0 else [[3, 4], [5, 6], [7]]
    >>> list(in_step(own, filler=[]))
    [[1, 2], [], []]
    """
    worker = Worker()
    ended = object()
    for batch in itertools.chain(batches, itertools.repeat(ended)):
        all_ended = worker.all_reduce(batch is ended, "min", group=group, name="in_step")
        if all_ended:
            return
        yield filler if batch is ended else batch


def broadcast_parameters(
    params: Sequence[Any], root: int = 0, *, group: Group | None = None
) -> None:
    """Set shared variables on every rank to the values that they have on the root.

    Parameters
    ----------
    params : list of shared variables
        They must have the same shapes and dtypes on all ranks.
    root : int
        The rank whose values are kept, as for :meth:`channel.Worker.broadcast`.
    group : Group, optional
        The ranks that take part. By default, all.

    Examples
    --------
    >>> from channel import Worker
    >>> from platoon_ops.training import broadcast_parameters
    >>> w = pytensor.shared(np.full(2, 10.0 * Worker().global_rank))
    >>> broadcast_parameters([w], root=1)
    >>> w.get_value()
    array([10., 10.])
    """
    params = list(params)
    values = [np.asarray(param.get_value()) for param in params]
    for param, value in zip(params, Worker().broadcast(values, root, group=group), strict=True):
        param.set_value(value)


def average_metrics(
    metrics: Mapping[str, Any], weight: float = 1, *, group: Group | None = None
) -> dict[str, float]:
    """Return the weighted mean of each metric over the ranks.

    Parameters
    ----------
    metrics : dict of numbers
        This rank's values. All ranks must have the same names.
    weight : float
        The number of rows that this rank's values were computed on. With 0 they are ignored,
        even if they are NaN. If the weight is 0 on all ranks, the means are NaN.
    group : Group, optional
        The ranks to average over. By default, all.

    Examples
    --------
    >>> from channel import Worker
    >>> from platoon_ops.training import average_metrics
    >>> loss, rows = (1.0, 30) if Worker().global_rank == 0 else (5.0, 10)
    >>> average_metrics({"loss": loss}, weight=rows)
    {'loss': 2.0}
    """
    names = sorted(metrics)
    terms = [weight * float(metrics[name]) if weight else 0.0 for name in names]
    # The all-reduce is named after the metrics, so that ranks with different ones get an error.
    title = ",".join(names)[:200]
    *sums, total = Worker().all_reduce(np.array([*terms, weight], float), group=group, name=title)
    if not total:
        return dict.fromkeys(metrics, float("nan"))
    sum_of = dict(zip(names, sums, strict=True))
    return {name: float(sum_of[name] / total) for name in metrics}


class PiecewiseLinear:
    """A schedule, such as a learning rate's, that is linear between points and constant outside.

    Call it on a number to get a float, or on a tensor to get a tensor.

    Parameters
    ----------
    knots : list of floats
        The times of the points, such as epochs, in increasing order.
    values : list of floats
        The schedule's value at each knot.

    Examples
    --------
    >>> from platoon_ops.training import PiecewiseLinear
    >>> rate = PiecewiseLinear([0, 5, 25], [0, 0.4, 0])
    >>> rate(2.5), rate(30)
    (0.2, 0.0)
    >>> epoch = pt.dscalar("epoch")
    >>> rate(epoch).eval({epoch: 15})
    array(0.2)
    """

    def __init__(self, knots: Sequence[float], values: Sequence[float]) -> None:
        self._knots = np.array(knots, float)
        self._values = np.array(values, float)
        if self._knots.ndim != 1 or not len(self._knots) or self._knots.shape != self._values.shape:
            raise ValueError("A schedule needs one value for each knot, and at least one knot.")
        if not (np.diff(self._knots) > 0).all():
            raise ValueError(f"A schedule's knots must rise: {list(knots)}.")

    def __call__(self, time: Any) -> Any:
        if not isinstance(time, Variable):
            return float(np.interp(time, self._knots, self._values))
        # Each segment adds its rise, times the fraction of it that lies before ``time``.
        done = pt.clip((time[..., None] - self._knots[:-1]) / np.diff(self._knots), 0, 1)
        return self._values[0] + (done * np.diff(self._values)).sum(axis=-1)
