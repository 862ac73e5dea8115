"""Refusing, under JAX, a threshold that has no capacity. This does not import JAX."""

from pytensor.compile import optdb
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.graph.rewriting.basic import GraphRewriter

from platoon_ops.ops.numba_op import FunctionName, NumbaOp
from platoon_ops.schedule.graphs import nodes_within
from platoon_ops.schedule.tokens import ScheduleError
from platoon_ops.training._compression.numba_packed import ADAPTIVE, THRESHOLD, sparsify


def _lacks_capacity(op: Op) -> bool:
    if not isinstance(op, NumbaOp) or op.function != FunctionName(sparsify):
        return False
    method, _, *capacity = op.settings
    return method in (THRESHOLD, ADAPTIVE) and not capacity


class RequireCapacity(GraphRewriter):
    """Names the compressor as the cause, before its all-gather is refused for a dynamic shape."""

    def apply(self, fgraph: FunctionGraph) -> None:
        if any(_lacks_capacity(node.op) for node in nodes_within(fgraph)):
            raise ScheduleError(
                "The message of a threshold compressor needs a dynamic shape, and JAX has none. "
                "Pass capacity=, the largest fraction of the entries to send, as in "
                "Threshold(0.01, capacity=0.05) or AdaptiveThreshold(capacity=0.05), or use the "
                "Numba linker."
            )


optdb.register("platoon_require_capacity", RequireCapacity(), "jax", position=-102)
