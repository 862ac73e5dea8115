"""Turning any exchange into one that NCCL has, with local work before and after it.

NCCL has no mean that rounds as NumPy's does, no prefix, no boxes, no bool or 16-bit integers, and
it promises nothing about NaN in a maximum. A lowering names a *primitive* exchange without those,
*packs* the inputs into its operands, and *unpacks* its results.

The local work uses only what CuPy and ``jax.numpy`` share, and ``xp`` is one of the two. Under JAX
it is traced, so XLA fuses it with its neighbours.
"""

import functools
import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from channel._core.kinds import Flow, Kind, ReduceOp, reduction_identity, sender_range
from channel._runtime.callsites import CallSite

Array = Any  #: CuPy's or JAX's.
Sizes = np.ndarray | None  #: The rows of each block, or a table of boxes; None for equal blocks.

_UFUNCS = {ReduceOp.PROD: "multiply", ReduceOp.MAX: "maximum", ReduceOp.MIN: "minimum"}


class ArrayType(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def combine(xp: ModuleType, reduce_op: ReduceOp, terms: Sequence[Array]) -> Array:
    """Reduce the terms in their order. A mean is left as a sum."""
    return functools.reduce(getattr(xp, _UFUNCS.get(reduce_op, "add")), terms)


class Lowering:
    """The lowering of an exchange that only moves data, and so is a primitive as it stands."""

    def __init__(self, site: CallSite, inputs: Sequence[ArrayType], sizes: Sequence[Sizes]) -> None:
        self._site = site
        self._inputs = list(inputs)
        self._outputs = [
            ArrayType(site.result_shape(x.shape, each), x.dtype)
            for x, each in zip(inputs, sizes, strict=True)
        ]
        self._senders = range(
            *sender_range(site.exchange.kind, site.exchange.root, site.size, site.rank)
        )
        # The primitive.
        self.kind = site.exchange.kind
        self.reduce_op = ReduceOp.SUM
        self.operands = list(inputs)
        self.sizes = list(sizes)

    def pack(self, xp: ModuleType, inputs: Sequence[Array]) -> list[Array]:
        return list(inputs)

    def unpack(
        self, xp: ModuleType, results: Sequence[Array], inputs: Sequence[Array]
    ) -> list[Array]:
        """Only a redistribution reads ``inputs``, so the others can be started and waited for."""
        return list(results)

    def _zeros(self, xp: ModuleType) -> list[Array]:
        return [xp.zeros(*output) for output in self._outputs]


class Zeros(Lowering):
    """A message with no source."""

    def unpack(
        self, xp: ModuleType, results: Sequence[Array], inputs: Sequence[Array]
    ) -> list[Array]:
        return self._zeros(xp)


class Unfit(Zeros):
    """Arrays that do not fit the group. Their header raises on all ranks, so nothing travels."""

    def __init__(self, site: CallSite, inputs: Sequence[ArrayType], sizes: Sequence[Sizes]) -> None:
        super().__init__(site, inputs, sizes)
        self.kind, self.operands, self.sizes = Kind.ALL_REDUCE, [], []

    def pack(self, xp: ModuleType, inputs: Sequence[Array]) -> list[Array]:
        return []


class Reduction(Lowering):
    """A reduction that NCCL does itself.

    For a maximum or a minimum, each array of floats is followed by flags that mark its NaNs.
    """

    def __init__(self, site: CallSite, inputs: Sequence[ArrayType], sizes: Sequence[Sizes]) -> None:
        super().__init__(site, inputs, sizes)
        if site.exchange.reduce_op != ReduceOp.MEAN:
            self.reduce_op = site.exchange.reduce_op
        self.operands = [ArrayType(x.shape, self._travelling_dtype(x.dtype)) for x in inputs]
        self._flagged = []
        if self.reduce_op in (ReduceOp.MAX, ReduceOp.MIN):
            self._flagged = [index for index, x in enumerate(inputs) if x.dtype.kind == "f"]
        self._nan_flag = self.reduce_op == ReduceOp.MAX  # The value that wins.
        for index in self._flagged:
            self.operands.append(ArrayType(inputs[index].shape, np.dtype(np.uint8)))
            self.sizes.append(sizes[index])

    def _travelling_dtype(self, dtype: np.dtype) -> np.dtype:
        if dtype in (np.bool_, np.int16, np.uint16):
            return np.dtype(np.int32)  # Casting back wraps around, as narrow arithmetic would.
        return np.dtype(np.float32) if self._site.exchange.needs_widening(dtype) else dtype

    def pack(self, xp: ModuleType, inputs: Sequence[Array]) -> list[Array]:
        flags = [xp.isnan(inputs[index]) == self._nan_flag for index in self._flagged]
        pairs = zip([*inputs, *flags], self.operands, strict=True)
        return [x.astype(operand.dtype, copy=False) for x, operand in pairs]

    def unpack(
        self, xp: ModuleType, results: Sequence[Array], inputs: Sequence[Array]
    ) -> list[Array]:
        if not self._senders:
            return self._zeros(xp)
        count = len(self._inputs)
        values = list(results[:count])
        for index, flags in zip(self._flagged, results[count:], strict=True):
            values[index] = xp.where(flags == self._nan_flag, math.nan, values[index])
        if self._site.exchange.reduce_op == ReduceOp.MEAN:
            values = [value / len(self._senders) for value in values]
        pairs = zip(values, self._outputs, strict=True)
        return [value.astype(output.dtype, copy=False) for value, output in pairs]


class GatheredReduction(Lowering):
    """A prefix, or a product of complex numbers: each rank gathers all terms, and reduces them."""

    def __init__(self, site: CallSite, inputs: Sequence[ArrayType], sizes: Sequence[Sizes]) -> None:
        super().__init__(site, inputs, sizes)
        self._block_sizes = list(sizes)
        self.kind = Kind.ALL_GATHER
        self.sizes = [None] * len(inputs)

    def unpack(
        self, xp: ModuleType, results: Sequence[Array], inputs: Sequence[Array]
    ) -> list[Array]:
        exchange = self._site.exchange
        if not self._senders and exchange.collective.flow == Flow.ALL_TO_ROOT:
            return self._zeros(xp)
        if not self._senders:
            return [
                xp.full(shape, reduction_identity(dtype, exchange.reduce_op), dtype)
                for shape, dtype in self._outputs
            ]
        values = []
        for terms, sizes, output in zip(results, self._block_sizes, self._outputs, strict=True):
            if exchange.collective.splits:
                terms = terms[:, self._own_block(sizes)]
            if exchange.needs_widening(terms.dtype):
                terms = terms.astype(np.float32)
            value = combine(xp, exchange.reduce_op, [terms[rank] for rank in self._senders])
            if exchange.reduce_op == ReduceOp.MEAN:
                value = value / len(self._senders)
            values.append(value.astype(output.dtype))
        return values

    def _own_block(self, sizes: Sizes) -> int | slice:
        me = self._site.rank
        return me if sizes is None else slice(int(sizes[:me].sum()), int(sizes[: me + 1].sum()))
