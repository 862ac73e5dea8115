"""The derivatives of reductions. Each is the derivative of the sum, times a local factor.

The factor is 1/n for a mean over n ranks, and the product of the other ranks' inputs for a product.
For a maximum or a minimum it is 1/k on the k ranks that hold the extreme, and 0 on the others.
"""

import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.graph.basic import Variable

from channel.extend import Kind, ReduceOp
from platoon_ops.ops.base import ExchangeOp, Operands
from platoon_ops.ops.group_size import for_group_size


class ReductionOp(ExchangeOp):
    """The base class of all-reduce, reduce and reduce-scatter, which gives their derivatives."""

    def backward(self, operands: Operands) -> list[Variable]:
        reduce_op = self.exchange.reduce_op
        if self.replicated:
            # Every rank has the whole cotangent already, so it only needs to be checked.
            replicate = self.related(Kind.REPLICATE, reduce_op=ReduceOp.SUM)
            gradients = replicate.apply(operands.derivatives)
        elif reduce_op == ReduceOp.MEAN and self.kind == Kind.ALL_REDUCE:
            return super().backward(operands)  # The mean over all ranks is its own adjoint.
        else:
            adjoint = self.related(self.exchange.collective.adjoint, reduce_op=ReduceOp.SUM)
            gradients = adjoint.apply(operands.derivatives, operands.aux_inputs)
        return self._scaled(gradients, operands, order=1)

    def forward(self, operands: Operands) -> list[Variable]:
        if self.exchange.reduce_op in (ReduceOp.SUM, ReduceOp.MEAN):
            return super().forward(operands)
        tangents = self._scaled(operands.derivatives, operands, order=2)
        total = self.related(self.kind, order=2, replicated=self.replicated, reduce_op=ReduceOp.SUM)
        return total.apply(tangents, operands.aux_inputs)

    def _scaled(self, values: list[Variable], operands: Operands, order: int) -> list[Variable]:
        """Multiply by the reduction's derivative with respect to this rank's input."""
        reduce_op = self.exchange.reduce_op
        if reduce_op == ReduceOp.SUM:
            return values
        if reduce_op == ReduceOp.MEAN:
            return [value / self.size().astype(value.dtype) for value in values]
        if reduce_op == ReduceOp.PROD:
            gather = self.related(Kind.ALL_GATHER, order=order, reduce_op=ReduceOp.SUM)
            stacks = gather.apply(operands.inputs)
            ranks = self.exchange.ranks
            return [
                value * for_group_size(_product_of_others, ranks, x.type, stack, self.rank())
                for value, x, stack in zip(values, operands.inputs, stacks, strict=True)
            ]
        wins, ties = self._winners(operands, order)
        return [
            pt.switch(won, value / disconnected_grad(count.astype(value.dtype)), 0)
            for value, won, count in zip(values, wins, ties, strict=True)
        ]

    def _winners(self, operands: Operands, order: int) -> tuple[list[Variable], list[Variable]]:
        """Return, for each array, where this rank holds the extreme, and how many ranks hold it.

        This uses only one exchange. A second one that needed the first one's result would make the
        start of a non-blocking derivative wait.
        """

        def holds(x: Variable, extreme: Variable) -> Variable:
            return (pt.eq(x, disconnected_grad(extreme)) | pt.isnan(x)).astype("int32")

        inputs = [disconnected_grad(x) for x in operands.inputs]
        if self.kind == Kind.ALL_REDUCE:
            wins = list(map(holds, inputs, operands.outputs))
            total = self.related(Kind.ALL_REDUCE, order=order, reduce_op=ReduceOp.SUM)
            return wins, total.apply(wins)
        # Here a rank lacks some or all of the result, so it works that out from all the inputs.
        stacks = self.related(Kind.ALL_GATHER, order=order, reduce_op=ReduceOp.SUM).apply(inputs)
        extreme = pt.max if self.exchange.reduce_op == ReduceOp.MAX else pt.min
        tables = [holds(stack, extreme(stack, axis=0)) for stack in map(disconnected_grad, stacks)]
        return [table[self.rank()] for table in tables], [table.sum(axis=0) for table in tables]


def _product_of_others(count: int, stack: Variable, rank: Variable) -> Variable:
    """Multiply all ``count`` rows of ``stack`` except this rank's.

    The second derivative of ``pt.prod`` fails at zeros, so this multiplies one half of the rows
    by the other until one row is left. Five rows a to e become ``[a*c, b*d]`` with e left over,
    and then ``a*c*b*d``, times e.
    """
    stack = pt.specify_shape(stack, (count, *[None] * (stack.ndim - 1)))
    rows = pt.set_subtensor(stack[rank], 1)
    leftovers = []
    while count > 1:
        if count % 2:
            leftovers.append(rows[count - 1])
        count //= 2
        rows = rows[:count] * rows[count : 2 * count]
    return pt.mul(rows[0], *leftovers) if leftovers else rows[0]
