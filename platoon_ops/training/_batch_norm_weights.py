"""Weighted means of gradients that have passed through a batch norm over several ranks.

The weighted mean stands for the objective ``Σ wₛ costₛ``, over the ranks s. Usually rank r's
gradient is that of its own cost, so multiplying it by ``wᵣ`` is right. But a batch norm's backward
exchange brings it parts of the other ranks' costs, which need their weights and not ``wᵣ``. So each
rank multiplies what it sends there by its weight, and divides what it receives by it.
"""

import warnings

import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import toposort

from platoon_ops.nn.moments import is_pooling
from platoon_ops.ops.base import ExchangeOp
from platoon_ops.ops.sequence import tick
from platoon_ops.schedule.graphs import exchanges_in


def _can_be_weighted(node: Apply) -> bool:
    """Whether a node holds no pooling exchange that is a higher derivative or in an inner graph."""
    highest = 1 if isinstance(node.op, ExchangeOp) else 0
    orders = (op.exchange.derivative_order for op in exchanges_in(node.op) if is_pooling(op))
    return all(order <= highest for order in orders)


def _weighted_exchange(op: ExchangeOp, inputs: list[Variable], weight: Variable) -> list[Variable]:
    def times(x: Variable, factor: Variable) -> Variable:
        return pt.switch(pt.eq(weight, 0), 0, x * factor.astype(x.dtype))

    # The new exchange may stand beside the original, so it needs a key of its own.
    assert op.sequence is not None
    moment = tick()
    op = op.changed(sequence=op.sequence.mapped(lambda key: (*key, moment)))
    return [times(y, 1 / weight) for y in op.apply([times(x, weight) for x in inputs])]


def ready_for_weight(gradients: list[Variable], weight: Variable) -> list[Variable]:
    """Return the gradients whose weighted mean over the ranks is that objective's gradient."""
    nodes = list(toposort(gradients))
    if not all(map(_can_be_weighted, nodes)):
        warnings.warn(
            "A batch norm over several ranks is in a scan, an OpFromGraph or a higher derivative, "
            "so the weighted mean of the gradients is wrong if the weights differ. Leave the "
            "weight out, and divide each rank's summed loss by the ranks' mean number of rows.",
            stacklevel=3,
        )
        return gradients
    new: dict[Variable, Variable] = {}
    for node in nodes:
        op, inputs = node.op, [new.get(x, x) for x in node.inputs]
        if isinstance(op, ExchangeOp) and is_pooling(op) and op.exchange.derivative_order:
            new.update(zip(node.outputs, _weighted_exchange(op, inputs, weight), strict=True))
        elif inputs != node.inputs:
            new.update(zip(node.outputs, node.clone_with_new_inputs(inputs).outputs, strict=True))
    return [new.get(gradient, gradient) for gradient in gradients]
