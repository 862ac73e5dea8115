"""Batch normalisation and losses, whose means run over all ranks' entries."""

import math
from typing import Any, Literal

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.raise_op import CheckAndRaise

from channel import Group
from platoon_ops.nn.moments import Moments, pooled
from platoon_ops.parallel._tensor import (
    DistributedTensor,
    as_distributed,
    as_operand,
    assemble,
    reshard,
)
from platoon_ops.sharding._layout import Axis, Layout, lengths_of
from platoon_ops.sharding._partition import Partition

Over = Group | Literal["rank", "all"] | None


def _with_channels(d: Any, caller: str) -> DistributedTensor:
    """Check that ``d`` has a batch and channels, and return it without further copies."""
    if as_distributed(d, caller).ndim < 2:
        raise ValueError(f"{caller} needs a batch on axis 0 and channels on axis 1, unlike {d}.")
    return d._first_copy()


def as_batch(d: Any) -> Any:
    """Return the input of a batch normalisation, which may be an ordinary tensor."""
    d = as_operand(d)
    if isinstance(d, DistributedTensor):
        return _with_channels(d, "batch_norm")
    if d.ndim < 2:
        raise ValueError(f"batch_norm needs a batch on axis 0 and channels on axis 1, unlike {d}.")
    return d


def _per_channel(d: Any, vector: Any) -> Any:
    """Return a vector with an entry for each channel, shaped to broadcast over ``d``."""
    vector = as_operand(vector)
    if vector.ndim != 1:
        raise ValueError(f"batch_norm needs a vector here, not a tensor of {vector.ndim} axes.")
    if not isinstance(vector, DistributedTensor):
        return pt.shape_padright(vector, d.ndim - 2)
    if not isinstance(d, DistributedTensor):
        return pt.shape_padright(assemble(vector), d.ndim - 2)
    return vector[(slice(None), *[None] * (d.ndim - 2))]


def check_over(over: Over) -> Over:
    """Return the argument that says which ranks' rows make up a batch, if it is valid."""
    if not isinstance(over, Group) and over not in (None, "rank", "all"):
        raise ValueError(f'over must be "rank", "all", a Group or None, not {over!r}.')
    return over


def channel_moments(d: Any, over: Over) -> Moments:
    """Return the moments of the batch. Those of a distributed tensor are replicated."""
    if over is not None and isinstance(d, DistributedTensor):
        raise ValueError(
            f"over= is for an ordinary tensor of this rank's own rows. Pass the local of {d}, or "
            "leave over= out to use the statistics of the whole tensor."
        )
    if d.dtype not in ("float32", "float64"):  # Sums and counts would overflow float16.
        d = d.astype("float32" if d.dtype == "float16" else "float64")
    axes = 0, *range(2, d.ndim)
    count = pt.cast(math.prod(d.shape[axis] for axis in axes), d.dtype)
    divisor = pt.maximum(count, 1)
    mean = d.sum(axes) / divisor
    moments = Moments(count, mean, ((d - _per_channel(d, mean)) ** 2).sum(axes) / divisor)
    if isinstance(over, Group):
        return pooled(moments, over)
    return pooled(moments, None) if over == "all" else moments


def batch_norm(
    d: Any,
    scale: Any = None,
    shift: Any = None,
    *,
    epsilon: float = 1e-5,
    moments: tuple[Any, Any] | None = None,
    over: Over = None,
) -> Any:
    """Normalise each channel with the statistics of the whole batch, then scale and shift it.

    Parameters
    ----------
    d : tensor of (batch, channels, …)
        If it is an ordinary tensor, so is the result.
    scale, shift : tensor of (channels,), optional
    epsilon : float
        It is added to the variance.
    moments : pair of tensors of (channels,), optional
        A mean and a variance to use in place of the batch's.
    over : "rank", "all" or Group, optional
        For data parallelism, where ``d`` is an ordinary tensor of this rank's own rows: the ranks
        whose rows make up the batch. With "rank", as by default, nothing is sent. Otherwise the
        moments take one exchange forward and one backward. The gradients stay each rank's own,
        for :func:`~platoon_ops.training.average_gradients` to average and compress.

    Examples
    --------
    >>> from platoon_ops import parallel as par
    >>> d = par.split(np.array([[10.0], [30.0]]), par.Partition((2, 1)))  # one sample on each rank
    >>> par.assemble(par.batch_norm(d)).eval().round(3)
    array([[-1.],
           [ 1.]])
    >>> par.batch_norm(d.local, over="all").eval().round(3)  # rank 0's sample
    array([[-1.]])
    """
    d, over = as_batch(d), check_over(over)
    if moments is None:
        batch = channel_moments(d, over)
        moments = batch.mean, batch.variance
    mean, variance = (_per_channel(d, x) for x in moments)
    factor = (variance + np.array(epsilon, np.result_type(variance.dtype, "float32"))) ** -0.5
    y = (d - mean) * factor
    if scale is not None:  # Scaling the factor would move it to the scale's ranks and back.
        y = y * _per_channel(d, scale)
    return y if shift is None else y + _per_channel(d, shift)


def mean_squared_error(d: DistributedTensor, target: Any) -> Variable:
    """Return the mean of ``(d - target) ** 2`` over all entries, as a replicated scalar.

    ``target`` has the shape of ``d``, and is either distributed or replicated.

    Examples
    --------
    >>> from platoon_ops import parallel as par
    >>> d = par.split(np.array([1.0, 2.0, 3.0, 4.0]), par.Partition(2))
    >>> par.mean_squared_error(d, np.array([1.0, 2.0, 3.0, 0.0])).eval()
    array(4.)
    """
    d = as_distributed(d, "mean_squared_error")._first_copy()
    errors = d.local - reshard(as_operand(target), d._layout, "mean_squared_error")
    return d.like(errors**2).mean()


def _is_class(labels: Variable, classes: Any) -> Variable:
    return (labels >= 0) & (labels < classes)


def _checked(labels: Variable, classes: Any) -> Variable:
    """Return the labels, with a run-time check that each is in ``range(classes)``."""
    check = CheckAndRaise(ValueError, "cross_entropy: a label is no index of a class.")
    return check(labels, _is_class(labels, classes).all())


def _log_probabilities(d: DistributedTensor) -> Variable:
    """Return this rank's block of the log-softmax over axis 1.

    The sharding rules work on all ranks of a group. They get only those that share this rank's
    samples, so that no logits are moved to ranks that are not on the grid.
    """
    group = d.partition.along(1)
    if group is None:
        return d.local  # It is empty.
    axes = list(map(Axis.even, lengths_of(d.local)))
    axes[1] = d._layout.axes[1]
    line = Layout.of(Partition(group.size, group=group), axes, [None, 0])
    return DistributedTensor(d.local, line).map(lambda z: pt.special.log_softmax(z, axis=1)).local


def cross_entropy(logits: DistributedTensor, labels: Any) -> Variable:
    """Return the mean softmax cross-entropy, as a replicated scalar.

    Parameters
    ----------
    logits : distributed tensor of (batch, classes, …)
        Any axis may be split, the classes too.
    labels : integer tensor of (batch, …), distributed or replicated
        The index of each sample's class. Any other raises an error, or under JAX gives NaN.

    Examples
    --------
    >>> from platoon_ops import parallel as par
    >>> logits = par.split(np.zeros((2, 4)), par.Partition((1, 2)))  # two classes on each rank
    >>> par.cross_entropy(logits, np.array([0, 3])).eval()  # log(4)
    array(1.386...)
    """
    d = _with_channels(logits, "cross_entropy")
    labels = as_operand(labels)
    if "int" not in labels.dtype:
        raise TypeError(f"cross_entropy: labels must be integers, not {labels.dtype}.")
    if isinstance(labels, DistributedTensor):
        labels = labels.like(_checked(labels.local, d.shape[1]))
    else:
        labels = _checked(labels, d.shape[1])
    samples = d._layout.rearranged([0, *range(2, d.ndim)])
    local_labels = reshard(labels, samples, "cross_entropy")
    is_label = pt.eq(pt.shape_padright(d.indices(1), d.ndim - 2), local_labels[:, None])
    # Of the ranks that share a sample, only the one with its class adds a term. JAX drops the
    # check of the labels, so there a bad one makes the loss NaN.
    log_probabilities = _log_probabilities(d)
    zero, nan = np.array([0, np.nan], log_probabilities.dtype)
    otherwise = pt.switch(_is_class(local_labels, d.shape[1]), zero, nan)[:, None]
    total = DistributedTensor(pt.switch(is_label, -log_probabilities, otherwise), d._layout).sum()
    return total / pt.cast(math.prod(samples.lengths), total.dtype)
