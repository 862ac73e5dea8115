"""Batch normalisation and losses, whose means run over all ranks' entries."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.graph.basic import Variable
from pytensor.raise_op import CheckAndRaise

from platoon_ops.ops.reductions import all_reduce
from platoon_ops.parallel._tensor import (
    DistributedTensor,
    as_distributed,
    as_operand,
    assemble,
    reshard,
)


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


def channel_moments(d: Any) -> tuple[Variable, Variable]:
    """Return each channel's mean and biased variance over the whole tensor, replicated."""
    axes = 0, *range(2, d.ndim)
    mean = d.mean(axes)
    return mean, ((d - _per_channel(d, mean)) ** 2).mean(axes)


def batch_norm(
    d: Any,
    scale: Any = None,
    shift: Any = None,
    *,
    epsilon: float = 1e-5,
    moments: tuple[Any, Any] | None = None,
) -> Any:
    """Normalise each channel with the statistics of the whole batch, then scale and shift it.

    Parameters
    ----------
    d : tensor of (batch, channels, …)
        If it is an ordinary tensor, so is the result, and nothing is sent.
    scale, shift : tensor of (channels,), optional
    epsilon : float
        It is added to the variance.
    moments : pair of tensors of (channels,), optional
        A mean and a variance to use in place of the batch's.

    Examples
    --------
    >>> from platoon_ops import parallel as par
    >>> d = par.split(np.array([[10.0], [30.0]]), par.Partition((2, 1)))  # one sample on each rank
    >>> par.assemble(par.batch_norm(d)).eval().round(3)
    array([[-1.],
           [ 1.]])
    """
    d = as_batch(d)
    mean, variance = (_per_channel(d, x) for x in moments or channel_moments(d))
    factor = (variance + np.array(epsilon, np.result_type(variance.dtype, "float32"))) ** -0.5
    if scale is not None:
        factor = factor * _per_channel(d, scale)
    y = (d - mean) * factor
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


def _checked(labels: Variable, classes: Any) -> Variable:
    """Return the labels, with a run-time check that each is in ``range(classes)``."""
    check = CheckAndRaise(ValueError, "cross_entropy: a label is no index of a class.")
    return check(labels, pt.all((labels >= 0) & (labels < classes)))


def cross_entropy(logits: DistributedTensor, labels: Any) -> Variable:
    """Return the mean softmax cross-entropy, as a replicated scalar.

    Parameters
    ----------
    logits : distributed tensor of (batch, classes, …)
        Any axis may be split, the classes too.
    labels : integer tensor of (batch, …), distributed or replicated
        The index of each sample's class.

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

    # The sharding rules take as many exchanges on most grids. But they would first have to move the
    # logits off a grid that the idle ranks cannot extend, such as 2 x 2 among 5 ranks.
    group = d.partition.along(1)

    def over_classes(x: Variable, op: str) -> Variable:
        return x if group is None or group.size == 1 else all_reduce(x, op, group=group)

    # Subtract each sample's largest logit, so that exp cannot overflow. A rank may hold no class,
    # and the maximum of nothing is an error, so a column of minus infinity is appended first.
    constant = disconnected_grad(d.local)
    floor = pt.full_like(constant.sum(1, keepdims=True), -np.inf)
    largest = over_classes(pt.concatenate([constant, floor], 1).max(1, keepdims=True), "max")
    z = d.local - disconnected_grad(largest)

    # The loss is log(sum(exp(z))) - z[label]. One all-reduce completes both terms.
    is_label = pt.eq(pt.shape_padright(d.indices(1), d.ndim - 2), local_labels[:, None])
    sums = over_classes(pt.stack([pt.exp(z).sum(1), pt.switch(is_label, z, 0).sum(1)]), "sum")
    return DistributedTensor(pt.log(sums[0]) - sums[1], samples).mean()
