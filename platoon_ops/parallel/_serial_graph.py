"""The small serial graph of one operation on distributed tensors, such as ``@`` or ``map``."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pytensor.tensor as pt
from pytensor.compile.ops import ViewOp
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor.elemwise import DimShuffle, Elemwise

from platoon_ops.schedule.graphs import exchanges_in, rebuild
from platoon_ops.sharding._layout import Layout, known


@dataclass(frozen=True)
class Blocks:
    """What a distributed tensor consists of."""

    local: Variable
    layout: Layout


def map_nested(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply a function to all that is in nested lists, tuples and slices."""
    if isinstance(value, list):
        return [map_nested(function, each) for each in value]
    if isinstance(value, tuple):
        return tuple(map_nested(function, each) for each in value)
    if isinstance(value, slice):
        return slice(*map_nested(function, [value.start, value.stop, value.step]))
    return function(value)


class SerialGraph:
    """``function(*arguments)``, built on placeholders for the whole tensors.

    Attributes
    ----------
    result : tensor
    split, ordinary : dict
        For each placeholder, the ``Blocks`` or the replicated variable that it stands for.
    nodes : list
        The nodes that depend on a placeholder, in order.
    captured : list
        What else those nodes read: the variables that the function closes over.
    constants : list
        The same, for those that each rank computes from constants alone.
    updates : dict
        The default updates that depend on a placeholder, as a random generator's does.
    """

    def __init__(self, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
        self.split: dict[Variable, Blocks] = {}
        self.ordinary: dict[Variable, Variable] = {}
        self._lengths: dict[Variable, Variable] = {}
        self.result = pt.as_tensor_variable(function(*map_nested(self._placeholder, arguments)))

        dependent = {*self.split, *self.ordinary}
        from_constants: set[Variable] = set()

        def is_constant(x: Variable) -> bool:
            return isinstance(x, Constant) or x in from_constants

        self.nodes: list[Apply] = []
        for node in toposort([self.result]):
            if dependent.intersection(node.inputs):
                self.nodes.append(node)
                dependent.update(node.outputs)
            elif all(map(is_constant, node.inputs)) and not any(exchanges_in(node.op)):
                from_constants.update(node.outputs)
        read = dict.fromkeys([*(x for node in self.nodes for x in node.inputs), self.result])
        outside = [x for x in read if x not in dependent]
        self.captured = [x for x in outside if not is_constant(x)]
        self.constants = [x for x in outside if is_constant(x)]
        self.updates = {
            x: x.default_update
            for x in self.captured
            if getattr(x, "default_update", None) in dependent
        }

    def _placeholder(self, value: Any) -> Any:
        if isinstance(value, Blocks):
            lengths = value.layout.lengths
            x = pt.tensor(dtype=value.local.dtype, shape=tuple(map(known, lengths)))
            self.split[x] = value
            # In d.reshape((d.shape[0], -1)) the partitioner must see that the rows stay.
            self._lengths.update({n: x.shape[k] for k, n in enumerate(lengths) if known(n) is None})
            return x
        if not isinstance(value, Variable) or isinstance(value, Constant):
            return value
        if value in self._lengths:
            return self._lengths[value]
        x = value.type()
        self.ordinary[x] = value
        return x

    def placeholder_of(self, operand: Blocks) -> Variable:
        """Return the placeholder that stands for a distributed operand."""
        return next(x for x, blocks in self.split.items() if blocks == operand)

    def is_elementwise_in(self, placeholder: Variable) -> bool:
        """Whether the result has an operand's axes, and no entry depends on another place."""
        is_used = self.result is placeholder or any(placeholder in n.inputs for n in self.nodes)
        keeps_axes = is_used and self.result.broadcastable == placeholder.broadcastable
        return keeps_axes and all(map(is_elementwise, self.nodes))

    def on_blocks(self, blocks: Mapping[Variable, Variable]) -> Variable:
        """Return the result of an elementwise graph, given a block for each variable it reads."""

        def remade(node: Apply, inputs: list[Variable]) -> list[Variable]:
            return node.op.make_node(*inputs).outputs  # A copy could keep the whole's static shape.

        return rebuild([self.result], dict(blocks), remade)[0]


def is_elementwise(node: Apply) -> bool:
    """Whether a node lines up the entries of its inputs and its result, as broadcasting does."""
    if isinstance(node.op, DimShuffle):  # Broadcasting adds axes in front.
        added = node.outputs[0].ndim - node.inputs[0].ndim
        return list(node.op.new_order) == ["x"] * added + list(range(node.inputs[0].ndim))
    return isinstance(node.op, Elemwise | ViewOp)
