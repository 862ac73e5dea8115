"""Layers that own their parameters."""

import math
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile import SharedVariable

from channel.extend import integer
from platoon_ops.parallel._parameters import Uniform, shared
from platoon_ops.parallel._products import conv, linear
from platoon_ops.parallel._statistics import (
    Over,
    as_batch,
    batch_norm,
    channel_moments,
    check_over,
)
from platoon_ops.parallel._tensor import DistributedTensor
from platoon_ops.sharding._annotations import RESIDUAL, marked
from platoon_ops.sharding._partition import Partition, as_partition


def _replicated(value: np.ndarray, name: str) -> SharedVariable:
    return pytensor.shared(value, name=name, shape=value.shape)


def _parameter(
    value: Uniform, partition: Partition | None, name: str
) -> DistributedTensor | SharedVariable:
    """Make a parameter that is split over ``partition``, or replicated if that is None."""
    if partition is None:
        return _replicated(value[tuple(slice(0, n) for n in value.shape)], name)
    return shared(value, partition, name=name)


class _Weighted:
    """What Linear and Conv share: a weight and a bias, each either distributed or replicated."""

    weight: Any
    bias: Any = None

    def _initialise(
        self, shape: tuple[int, ...], partition: Any, seed: Any, bias: bool, dtype: str | None
    ) -> None:
        """Draw a weight of this shape, which begins with (outputs, inputs), and perhaps a bias."""
        shape = tuple(integer(n, "each size of a layer") for n in shape)
        if min(shape) < 1:
            raise ValueError(f"A layer's sizes must be 1 or more, unlike {shape}.")
        if seed is None:
            raise TypeError("A layer needs a seed, so that all ranks draw the same weights.")
        if partition is not None and len(as_partition(partition).shape) != 2:
            raise ValueError(f"A layer's grid is (outputs, inputs), not {partition.shape}.")
        weight_grid = bias_grid = None
        if partition is not None:
            window_grid = (1,) * (len(shape) - 2)  # A filter's window is never split.
            weight_grid = partition.grid(partition.shape + window_grid)
            bias_grid = partition[:, 0].grid(partition.shape[0])

        dtype = dtype or pytensor.config.floatX
        bound = math.prod(shape[1:]) ** -0.5
        weight_seed, bias_seed = np.random.SeedSequence(seed).spawn(2)
        self.weight = _parameter(Uniform(weight_seed, bound, shape, dtype), weight_grid, "weight")
        if bias:
            self.bias = _parameter(Uniform(bias_seed, bound, shape[:1], dtype), bias_grid, "bias")

    @property
    def parameters(self) -> list[SharedVariable]:
        """This rank's shared variables, to differentiate by, update and save."""
        return [getattr(x, "local", x) for x in (self.weight, self.bias) if x is not None]


class Linear(_Weighted):
    """A fully connected layer: :func:`linear` with its own ``weight`` and ``bias``.

    Both start uniformly distributed within ±1/√inputs.

    Parameters
    ----------
    inputs, outputs : int
        The numbers of features.
    partition : Partition of (outputs, inputs), optional
        The grid over which the weight is split. The bias is split over its first column. By default
        both are replicated.
    seed : int or list of int
        The same seed gives the same initial values on any grid.
    bias : bool
        Whether the layer has a bias.
    dtype : str, optional
        By default, PyTensor's ``floatX``.

    Examples
    --------
    >>> from platoon_ops import parallel as par
    >>> layer = par.Linear(3, 4, par.Partition((2, 1)), seed=0)  # two outputs on each rank
    >>> [p.get_value().shape for p in layer.parameters]
    [(2, 3), (2,)]
    >>> y = layer(par.split(np.ones((5, 3)), par.Partition((1, 1))))
    >>> y.shape, y.local.eval().shape
    ((5, 4), (5, 2))
    """

    __module__ = "platoon_ops.parallel"

    def __init__(
        self,
        inputs: int,
        outputs: int,
        partition: Partition | None = None,
        *,
        seed: Any,
        bias: bool = True,
        dtype: str | None = None,
    ) -> None:
        self._initialise((outputs, inputs), partition, seed, bias, dtype)

    def __call__(self, d: DistributedTensor, *, work: Partition | None = None) -> DistributedTensor:
        return linear(d, self.weight, self.bias, work=work)


class Conv(_Weighted):
    """A convolutional layer: :func:`conv` with its own ``weight`` and ``bias``.

    Parameters
    ----------
    inputs, outputs : int
        The numbers of channels.
    window : tuple of int
        The filters' length on each spatial axis.
    partition, seed, bias, dtype
        As for :class:`Linear`.
    stride, padding, dilation, groups
        As for :func:`conv`.

    Examples
    --------
    >>> from platoon_ops import parallel as par
    >>> layer = par.Conv(3, 8, (3, 3), padding=1, seed=0)
    >>> images = par.split(np.ones((1, 3, 6, 6)), par.Partition((1, 1, 2, 1)))
    >>> y = layer(images)
    >>> y.shape, y.local.eval().shape  # each rank has half of the rows
    ((1, 8, 6, 6), (1, 8, 3, 6))
    """

    __module__ = "platoon_ops.parallel"

    def __init__(
        self,
        inputs: int,
        outputs: int,
        window: tuple[int, ...],
        partition: Partition | None = None,
        *,
        seed: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        dtype: str | None = None,
    ) -> None:
        if not np.iterable(window):
            raise TypeError(
                f"window needs a length for each axis of space, as in ({window}, {window})."
            )
        if integer(groups, "groups") < 1 or inputs % groups or outputs % groups:
            raise ValueError(
                f"{inputs} inputs and {outputs} outputs do not fall into {groups} groups."
            )
        self._initialise((outputs, inputs // groups, *window), partition, seed, bias, dtype)
        self._options = {
            "stride": stride,
            "padding": padding,
            "dilation": dilation,
            "groups": groups,
        }

    def __call__(self, d: DistributedTensor, *, work: Partition | None = None) -> DistributedTensor:
        return conv(d, self.weight, self.bias, work=work, **self._options)


class BatchNorm:
    """A batch normalisation layer: :func:`batch_norm` with its own parameters and statistics.

    It has a ``scale`` and a ``shift``, and a running ``mean`` and ``variance``. A call
    normalises with the batch's statistics, or with the running ones if ``training=False``. It takes
    a distributed or an ordinary tensor, and returns the same kind. An empty batch leaves the
    running statistics as they are.

    Parameters
    ----------
    channels : int
    momentum : float
        The weight of a new batch in the running statistics.
    epsilon : float
        It is added to the variance.
    dtype : str, optional
        By default, PyTensor's ``floatX``.
    over : "rank", "all" or Group, optional
        Pass it if each rank calls the layer on an ordinary tensor of its own rows. It names the
        ranks whose rows make up the batch, as for :func:`batch_norm`. With "rank" or a group, the
        running statistics differ between the ranks, so a checkpoint saves each rank's; on another
        number of ranks, all get their mean. Otherwise they are replicated.

    Attributes
    ----------
    parameters : list of shared variables
        The scale and the shift.
    updates : list of pairs
        The updates of the running statistics, from the latest call with ``training=True``. Pass
        them to ``pytensor.function``.

    Examples
    --------
    >>> from platoon_ops import parallel as par
    >>> layer = par.BatchNorm(1)
    >>> y = layer(par.split(np.array([[10.0], [30.0]]), par.Partition((2, 1))))
    >>> step = pytensor.function([], par.assemble(y), updates=layer.updates)
    >>> step().round(3)
    array([[-1.],
           [ 1.]])
    >>> layer.mean.get_value()  # a tenth of the way from 0 to 20
    array([2.])
    """

    __module__ = "platoon_ops.parallel"
    _over: Over = None  # A layer that an earlier release pickled has none of its own.

    def __init__(
        self,
        channels: int,
        *,
        momentum: float = 0.1,
        epsilon: float = 1e-5,
        dtype: str | None = None,
        over: Over = None,
    ) -> None:
        dtype = dtype or pytensor.config.floatX
        self.scale = _replicated(np.ones(channels, dtype), "scale")
        self.shift = _replicated(np.zeros(channels, dtype), "shift")
        self.mean = _replicated(np.zeros(channels, dtype), "mean")
        self.variance = _replicated(np.ones(channels, dtype), "variance")
        self.parameters = [self.scale, self.shift]
        self.updates: list[tuple[Any, Any]] = []
        self._momentum, self._epsilon = momentum, epsilon
        self._over = check_over(over)
        if over not in (None, "all"):
            # With per_rank, a rank that joins a resumed run would evaluate with the initial values.
            marked(self.mean, RESIDUAL)
            marked(self.variance, RESIDUAL)

    def __call__(self, d: Any, *, training: bool = True) -> Any:
        d = as_batch(d)
        mean, variance = self.mean, self.variance
        if training:
            count, mean, variance = channel_moments(d, self._over)
            unbiased_variance = variance * count / pt.maximum(count - 1, 1)
            momentum = pt.switch(count > 0, self._momentum, 0)
            pairs = [(self.mean, mean), (self.variance, unbiased_variance)]
            self.updates = [
                (old, pt.cast(old + momentum * (new - old), old.dtype)) for old, new in pairs
            ]
        moments = mean, variance
        return batch_norm(d, self.scale, self.shift, epsilon=self._epsilon, moments=moments)
