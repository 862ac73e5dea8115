"""Keeping float32 in float32 under JAX.

PyTensor gives a sum of float32 an accumulator of float64. Its JAX form adds up in float32 all the
same, but returns the accumulator's dtype. All that follows a batch norm or a loss would then run in
float64, which takes twice the memory, and on most GPUs many times as long.
"""

from pytensor.compile import optdb
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import GraphRewriter
from pytensor.tensor.elemwise import CAReduce

from platoon_ops.ops.perform_op import PerformOp, is_float
from platoon_ops.schedule.graphs import nodes_within


class AccumulateInOwnDtype(GraphRewriter):
    """Sets each reduction's accumulator to its result's dtype, in functions that have our Ops."""

    def apply(self, fgraph: FunctionGraph) -> None:
        if not any(isinstance(node.op, PerformOp) for node in nodes_within(fgraph)):
            return
        for node in fgraph.toposort():
            if not isinstance(node.op, CAReduce):
                continue
            (x,), (total,) = node.inputs, node.outputs
            is_widened = node.op.acc_dtype not in (None, total.dtype)
            if is_widened and is_float(x) and x.dtype == total.dtype:
                narrow = node.op.clone(acc_dtype=total.dtype)
                fgraph.replace(total, narrow(x), reason="accumulate in own dtype")


# After the rewrites that make new sums, and before the fusion.
optdb.register("platoon_accumulate_in_own_dtype", AccumulateInOwnDtype(), "jax", position=48.5)
