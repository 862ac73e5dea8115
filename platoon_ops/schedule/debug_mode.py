"""Exchanges under PyTensor's DebugMode.

DebugMode runs every version of a node that the rewrites have made, each several times, and compares
the results. An exchange must run exactly once, and in its turn. So the exchanges are scheduled
before DebugMode sees the graph, and each is hidden in an op that no rewrite knows. A scan with
exchanges is hidden whole. DebugMode checks all other nodes as usual.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import pytensor
from pytensor.compile.mode import Mode
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.link.c.op import COp
from pytensor.tensor.exceptions import ShapeError

from platoon_ops._compat.functions import patch_debug_mode, protect_scalar_inputs
from platoon_ops.ops.base import ExchangeOp
from platoon_ops.ops.perform_op import PerformOp
from platoon_ops.schedule.graphs import inner_nodes
from platoon_ops.schedule.tokens import Begin, ThreadTokens


class RunOnce(PerformOp):
    """Computes the op ``hidden``. It has one implementation, so DebugMode has none to compare.

    DebugMode compiles a graph several times and expects equal ops each time. So these are equal by
    their ``position``, which tells them apart within a graph.
    """

    __props__ = ("position",)

    make_thunk = COp.make_thunk  # DebugMode would take any other for a second implementation.

    def __init__(self, node: Apply, position: int) -> None:
        self.hidden = node.op
        self.position = position
        self._input_types = [x.type for x in node.inputs]
        self._output_types = [x.type for x in node.outputs]

    def __str__(self) -> str:
        return str(self.hidden)

    def make_node(self, *inputs: Variable) -> Apply:
        return Apply(self, list(inputs), [kind() for kind in self._output_types])

    def output_shapes(self, node: Apply, shapes: Sequence[Any]) -> list[Any]:
        raise ShapeError("Only running it tells.")

    @cached_property
    def _function(self) -> Any:
        inputs = [kind() for kind in self._input_types]
        node = Apply(self.hidden, inputs, [kind() for kind in self._output_types])
        return pytensor.function(inputs, node.outputs, mode=Mode("py", None))

    def perform(self, node: Apply, inputs: Sequence[Any], storage: list[list[Any]]) -> None:
        for cell, result in zip(storage, self._function(*inputs), strict=True):
            cell[0] = result


def _must_run_once(node: Apply) -> bool:
    ops = [getattr(each.op, "core_op", each.op) for each in (node, *inner_nodes(node.op))]
    return any(isinstance(op, ExchangeOp | Begin) for op in ops)


def _hide_exchanges(fgraph: FunctionGraph) -> None:
    ThreadTokens().apply(fgraph)
    nodes = list(filter(_must_run_once, fgraph.toposort()))
    if nodes:
        protect_scalar_inputs(fgraph)  # Such as a compressor's count of steps.
    for position, node in enumerate(nodes):
        outputs = RunOnce(node, position).make_node(*node.inputs).outputs
        fgraph.replace_all(zip(node.outputs, outputs, strict=True), reason="platoon_run_once")


def install() -> None:
    """Patch DebugMode. Graphs without exchanges are not affected."""
    patch_debug_mode(_hide_exchanges, RunOnce)
