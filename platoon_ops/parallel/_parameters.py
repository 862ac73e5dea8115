"""Shared variables that hold blocks, and initial values that are the same on any grid."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor
from pytensor.compile import SharedVariable

from platoon_ops.parallel._tensor import DistributedTensor
from platoon_ops.sharding._annotations import block_in, layout_of, record_spread
from platoon_ops.sharding._layout import Layout
from platoon_ops.sharding._partition import Partition, as_partition

_DRAWS = 1 << 20  # About how many random numbers to draw at a time, which bounds the memory used.


def _variable(value: np.ndarray, name: str | None, layout: Layout | None) -> SharedVariable:
    """Make a shared variable that records the layout of which it holds a block, if any."""
    variable = pytensor.shared(value, name=name, shape=value.shape, borrow=True)
    record_spread(variable, layout)
    return variable


def shared(value: Any, partition: Partition, *, name: str | None = None) -> DistributedTensor:
    """Make a distributed tensor whose block ``local`` is a shared variable.

    A checkpoint saves it as one whole array, so it can be loaded on another grid.

    Parameters
    ----------
    value : array
        The whole tensor. Only this rank's slices are read, so it may be a memory map, an HDF5 data
        set or a result of ``numpy.broadcast_to``.
    partition : Partition
    name : str, optional

    Examples
    --------
    >>> from platoon_ops import parallel as par
    >>> w = par.shared(np.arange(4.0), par.Partition(2))
    >>> w.local.get_value()
    array([0., 1.])
    >>> increment = pytensor.function([], [], updates=[(w.local, w.local + 1)])
    >>> _ = increment()
    >>> par.assemble(w).eval()
    array([1., 2., 3., 4.])
    """
    value = value if hasattr(value, "shape") else np.asarray(value)
    layout = Layout.even(as_partition(partition), value.shape)
    local = _variable(np.array(value[block_in(layout).slices], order="C"), name, layout)
    return DistributedTensor(local, layout)


def shared_like(variable: Any, *, name: str | None = None) -> SharedVariable:
    """Make a shared variable of zeros that is split like ``variable``, for an optimiser's state.

    Examples
    --------
    >>> from platoon_ops import parallel as par
    >>> w = par.shared(np.ones(5), par.Partition(2))
    >>> momentum = par.shared_like(w)
    >>> momentum.get_value()  # rank 0's block
    array([0., 0., 0.])
    """
    variable = getattr(variable, "local", variable)
    if not isinstance(variable, SharedVariable):
        raise TypeError(f"shared_like takes a shared variable, not {variable!r}.")
    return _variable(np.zeros_like(variable.get_value(borrow=True)), name, layout_of(variable))


@dataclass(frozen=True)
class Uniform:
    """The array ``default_rng(seed).uniform(-bound, bound, shape)``, drawn only when sliced.

    A rank can thus get its block without ever holding the whole array. The generator skips ahead to
    the block's first row, draws whole rows, and keeps the block's part of each.
    """

    seed: np.random.SeedSequence
    bound: float
    shape: tuple[int, ...]
    dtype: str

    def __getitem__(self, slices: tuple[slice, ...]) -> np.ndarray:
        block = np.empty([part.stop - part.start for part in slices], self.dtype)
        row = math.prod(self.shape[1:])
        rng = np.random.Generator(np.random.PCG64(self.seed).advance(slices[0].start * row))
        for piece in np.array_split(block, max(1, len(block) * row // _DRAWS)):
            rows = rng.uniform(-self.bound, self.bound, (len(piece), *self.shape[1:]))
            piece[...] = rows[(slice(None), *slices[1:])]
        return block
