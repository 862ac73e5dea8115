"""Prefix reductions: each rank reduces over the ranks up to itself."""

import functools
from collections.abc import Callable
from typing import Any

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.graph.basic import Variable

from channel import Group
from channel.extend import Exchange, Kind, ReduceOp
from platoon_ops.ops.base import ExchangeOp, Operands
from platoon_ops.ops.group_size import for_group_size
from platoon_ops.ops.nonblocking import nonblocking_form

#: Tensors with a row for each rank.
_Stacks = list[Variable]


class Prefix(ExchangeOp):
    """The Op behind :func:`prefix`. Its gradient is the same reduction from the last rank down.

    Examples
    --------
    >>> from platoon_ops import Prefix
    >>> print(Prefix("max", exclusive=True)(pt.dvector()).owner.op)
    ExclusivePrefix{max}
    """

    kinds = (Kind.PREFIX, Kind.EXCLUSIVE_PREFIX, Kind.SUFFIX, Kind.EXCLUSIVE_SUFFIX)

    def __init__(
        self,
        op: str = "sum",
        exclusive: bool = False,
        *,
        group: Group | None = None,
        name: str | None = None,
    ) -> None:
        kind = Kind.EXCLUSIVE_PREFIX if exclusive else Kind.PREFIX
        self.exchange = Exchange.checked(kind, op=op, group=group, name=name)

    def __str__(self) -> str:
        return super().__str__().replace("Prefix", self.kind.name.title().replace("_", ""), 1)

    __repr__ = __str__

    def backward(self, operands: Operands) -> list[Variable]:
        reduce_op, cotangents = self.exchange.reduce_op, operands.derivatives
        if reduce_op == ReduceOp.MEAN:
            terms = self.rank() + 1 if self.kind == Kind.PREFIX else pt.maximum(self.rank(), 1)
            cotangents = [g / terms.astype(g.dtype) for g in cotangents]
        if reduce_op in (ReduceOp.SUM, ReduceOp.MEAN):
            adjoint = self.related(self.exchange.collective.adjoint, reduce_op=ReduceOp.SUM)
            return adjoint.apply(cotangents)
        # Both go in one exchange: a second, fed by the first, would make a start wait.
        stacks = self._gather([*self._terms(operands), *cotangents], order=1)
        pairs = zip(stacks[: len(cotangents)], stacks[len(cotangents) :], strict=True)
        return [self._times_slopes(terms, g).sum(0, dtype=g.dtype) for terms, g in pairs]

    def forward(self, operands: Operands) -> list[Variable]:
        if self.exchange.reduce_op in (ReduceOp.SUM, ReduceOp.MEAN):
            return super().forward(operands)
        pairs = zip(self._gather(self._terms(operands), order=2), operands.derivatives, strict=True)
        shares = [self._times_slopes(terms, tangent) for terms, tangent in pairs]
        return self.related(Kind.REDUCE_SCATTER, order=2, reduce_op=ReduceOp.SUM).apply(shares)

    def _terms(self, operands: Operands) -> list[Variable]:
        """The inputs. Which of them is the extreme does not change under a small step."""
        if self.exchange.reduce_op == ReduceOp.PROD:
            return operands.inputs
        return [disconnected_grad(x) for x in operands.inputs]

    def _gather(self, arrays: list[Variable], order: int) -> _Stacks:
        return self.related(Kind.ALL_GATHER, order=order, reduce_op=ReduceOp.SUM).apply(arrays)

    def _times_slopes(self, terms: Variable, values: Variable) -> Variable:
        """Row r is ``values`` times the derivative of rank r's result by this rank's term."""
        reduce_op, exclusive = self.exchange.reduce_op, self.kind == Kind.EXCLUSIVE_PREFIX
        if reduce_op != ReduceOp.PROD:
            terms = disconnected_grad(terms)
        build = functools.partial(_times_slopes, reduce_op, exclusive)
        output_type = terms.type.clone(dtype=ps.upcast(terms.dtype, values.dtype))
        return for_group_size(build, self.exchange.ranks, output_type, terms, values, self.rank())


def _times_slopes(
    reduce_op: ReduceOp,
    exclusive: bool,
    count: int,
    terms: Variable,
    values: Variable,
    me: Variable,
) -> Variable:
    """The graph of :meth:`Prefix._times_slopes` for ``count`` ranks."""
    terms = pt.specify_shape(terms, (count, *[None] * (terms.ndim - 1)))
    counts_here = pt.shape_padright(pt.arange(count) >= me, terms.ndim - 1)
    if reduce_op == ReduceOp.PROD:
        # The product of the other terms. ``pt.cumprod`` has no gradient at zeros.
        (slopes,) = _running([pt.set_subtensor(terms[me], 1)], lambda a, b: [a[0] * b[0]])
    else:
        terms = disconnected_grad(terms)
        combine = functools.partial(_extreme_and_ties, reduce_op)
        extremes, ties = _running([terms, pt.ones_like(terms)], combine)
        counts_here = counts_here & _holds(terms[me], extremes)
        slopes = 1 / ties
    if exclusive:  # Rank r has what rank r - 1 has in the other kind.
        slopes, counts_here = (
            pt.concatenate([pt.zeros_like(x[:1]), x[:-1]]) for x in (slopes, counts_here)
        )
    return pt.switch(counts_here, slopes * values, 0)


def _extreme_and_ties(reduce_op: ReduceOp, a: _Stacks, b: _Stacks) -> _Stacks:
    """Combine two pairs of an extreme and the number of terms that reach it."""
    pick = pt.maximum if reduce_op == ReduceOp.MAX else pt.minimum
    extreme = pick(a[0], b[0])
    return [extreme, a[1] * _holds(a[0], extreme) + b[1] * _holds(b[0], extreme)]


def _holds(x: Variable, extreme: Variable) -> Variable:
    """Whether ``x`` is the extreme. A NaN wins every comparison."""
    return pt.eq(x, extreme) | pt.isnan(x)


def _running(stacks: _Stacks, combine: Callable[[_Stacks, _Stacks], _Stacks]) -> _Stacks:
    """Combine each row with all rows before it, in a logarithmic number of steps."""
    count, distance = stacks[0].type.shape[0], 1
    while distance < count:
        later = combine([x[:-distance] for x in stacks], [x[distance:] for x in stacks])
        stacks = [pt.concatenate([x[:distance], y]) for x, y in zip(stacks, later, strict=True)]
        distance *= 2
    return stacks


def prefix(
    x: Any,
    op: str = "sum",
    exclusive: bool = False,
    *,
    group: Group | None = None,
    name: str | None = None,
) -> Any:
    """Reduce over the ranks up to this one, as MPI's Scan and Exscan do.

    Parameters
    ----------
    x : tensor or list of tensors
    op : {"sum", "mean", "prod", "max", "min"}
    exclusive : bool
        Leave out this rank's own ``x``. The first rank then has no terms. It gets 0 for a sum or
        a mean, 1 for a product, and the dtype's lowest or highest value for a maximum or a minimum.
    group : Group, optional
        Its order says which ranks come earlier.
    name : str, optional

    Examples
    --------
    A running sum of a vector whose blocks lie on the ranks:

    >>> from channel import Worker
    >>> from platoon_ops import all_gather, prefix
    >>> block = pt.constant([[1.0, 2.0], [3.0, 4.0]][Worker().global_rank])
    >>> running = pt.cumsum(block) + prefix(block.sum(), exclusive=True)
    >>> all_gather(running, axis=0).eval()
    array([ 1.,  3.,  6., 10.])
    """
    return Prefix(op, exclusive, group=group, name=name).build(x)


start_prefix = nonblocking_form(prefix, example_result=[1.0, 2.0])
