"""Getting a graph ready for JAX, which must know every shape when it traces."""

import pytensor.tensor as pt
from pytensor.compile import optdb
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import GraphRewriter

from channel.extend import Purpose
from platoon_ops.ops.base import ExchangeOp
from platoon_ops.ops.generators import SeededGenerator
from platoon_ops.ops.messages import MessageOp
from platoon_ops.ops.perform_op import PerformOp
from platoon_ops.ops.shapes import GroupInfo
from platoon_ops.schedule.graphs import nodes_within
from platoon_ops.schedule.recompile import keep_original
from platoon_ops.schedule.tokens import Begin, ScheduleError


def _takes_shape_from_another_rank(op: ExchangeOp) -> bool:
    return op.dynamic if isinstance(op, MessageOp) else op.exchange.purpose == Purpose.SHAPES


class PrepareForJAX(GraphRewriter):
    """Refuses exchanges with dynamic shapes, and registers the JAX forms of the Ops.

    Registering them only here means that importing ``platoon_ops`` need not import JAX.
    """

    def apply(self, fgraph: FunctionGraph) -> None:
        ops = [node.op for node in nodes_within(fgraph)]
        if not any(isinstance(op, PerformOp | SeededGenerator) for op in ops):
            return
        from platoon_ops.link.jax.marks import keep_marks

        keep_original(fgraph, for_this_rank=True)  # FoldGroupInfo will make it so.
        for op in ops:
            if isinstance(op, ExchangeOp) and _takes_shape_from_another_rank(op):
                raise ScheduleError(
                    f"{op.exchange} needs a dynamic shape, and JAX has none. Pass shape= to "
                    "from_block, leave out dynamic_shape, or use the Numba linker."
                )
        try:
            keep_marks(fgraph)
        except Exception as error:  # PyTensor would go on, and JAX's gradients would be wrong.
            raise ScheduleError(f"The graph could not be prepared for JAX: {error}") from error


class FinishForJAX(GraphRewriter):
    """The changes that other rewrites would undo."""

    def apply(self, fgraph: FunctionGraph) -> None:
        if any(isinstance(node.op, ExchangeOp | Begin) for node in fgraph.apply_nodes):
            from platoon_ops.link.jax.marks import tie_token_to_inputs
            from platoon_ops.link.jax.sizes import make_sizes_static

            make_sizes_static(fgraph)
            tie_token_to_inputs(fgraph)


class FoldGroupInfo(GraphRewriter):
    """Replaces group sizes and ranks by constants, so that shapes computed from them are static."""

    def apply(self, fgraph: FunctionGraph) -> None:
        for node in [node for node in fgraph.apply_nodes if isinstance(node.op, GroupInfo)]:
            fgraph.replace(node.outputs[0], pt.constant(node.op.value(), dtype="int64"))


optdb.register("platoon_prepare_for_jax", PrepareForJAX(), "jax", position=-101)
optdb.register("platoon_fold_places", FoldGroupInfo(), "jax", position=-99)
# PyTensor's own rewrites for JAX are at 100.
optdb.register("platoon_finish_for_jax", FinishForJAX(), "jax", position=101)
# Shape inference makes new GroupInfo nodes, so the rewrite runs again during canonicalization.
optdb["canonicalize"].register(
    "platoon_fold_new_places", FoldGroupInfo(), "jax", use_db_name_as_tag=False
)
