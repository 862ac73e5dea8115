"""The moments of a batch whose rows lie on several ranks, each with a cost of its own."""

from typing import NamedTuple

import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from channel import Group
from platoon_ops.ops.base import ExchangeOp
from platoon_ops.ops.gather_scatter import all_gather

_NAME = "batch_norm's moments"


class Moments(NamedTuple):
    """The number of entries in a channel, and each channel's mean and biased variance.

    Those of an empty batch are zeros.
    """

    entries: Variable
    mean: Variable
    variance: Variable


def pooled(own: Moments, group: Group | None) -> Moments:
    """Combine the moments of a group's ranks, in one exchange.

    The variance is the mean of the ranks' variances plus the variance of their means. Sums of
    squares could be all-reduced instead, but lose all digits if the mean dwarfs the spread.
    """
    counts, means, variances = all_gather(list(own), group=group, name=_NAME)
    count = counts.sum()
    shares = counts[:, None] / pt.maximum(count, 1)
    mean = (shares * means).sum(0)
    return Moments(count, mean, (shares * (variances + (means - mean) ** 2)).sum(0))


def is_pooling(op: ExchangeOp) -> bool:
    """Whether an exchange is that of :func:`pooled`, or a derivative of it."""
    return op.exchange.name == _NAME
