"""Getting a graph ready for JAX, which must know every shape when it traces."""

import importlib

import pytensor.tensor as pt
from pytensor.compile import optdb
from pytensor.graph.basic import Constant
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import GraphRewriter

from channel.extend import Purpose
from platoon_ops.ops.base import ExchangeOp
from platoon_ops.ops.generators import SeededGenerator
from platoon_ops.ops.messages import MessageOp
from platoon_ops.ops.perform_op import PerformOp
from platoon_ops.ops.redistribute import Redistribute
from platoon_ops.ops.shapes import EvenSizes, GroupInfo
from platoon_ops.schedule.graphs import nodes_within
from platoon_ops.schedule.recompile import keep_original
from platoon_ops.schedule.tokens import ScheduleError


def _needs_dynamic_shape(op: ExchangeOp, inputs: list) -> bool:
    """Whether the shape of an exchange's result is known only when the function runs."""
    if isinstance(op, MessageOp):
        return op.dynamic
    if isinstance(op, Redistribute):  # Its table is worked out while JAX traces.
        return False
    known = [
        isinstance(x, Constant) or (x.owner is not None and isinstance(x.owner.op, EvenSizes))
        for x in op.split_inputs(inputs)[1]
    ]
    if op.exchange.purpose in (Purpose.LENGTHS, Purpose.SHAPES):
        return True
    # A derivative's sizes are those of its forward exchange, which is checked by itself.
    return not op.exchange.derivative_order and not all(known)


class PrepareForJAX(GraphRewriter):
    """Refuses exchanges with dynamic shapes, and registers the JAX forms of the Ops.

    Registering them only here means that importing ``platoon_ops`` need not import JAX.
    """

    def apply(self, fgraph: FunctionGraph) -> None:
        for node in nodes_within(fgraph):
            if isinstance(node.op, PerformOp | SeededGenerator):
                importlib.import_module("platoon_ops.link.jax")
                keep_original(fgraph, for_this_rank=True)  # FoldGroupInfo will make it so.
            if isinstance(node.op, ExchangeOp) and _needs_dynamic_shape(node.op, node.inputs):
                raise ScheduleError(
                    f"{node.op.exchange} needs a dynamic shape, and JAX has none. Pass constant "
                    "sizes= beside axis= (for all_to_all, the whole matrix), or shape= to "
                    "from_block; leave out dynamic_shape; or use the Numba linker."
                )


class FoldGroupInfo(GraphRewriter):
    """Replaces group sizes and ranks by constants, so that shapes computed from them are static."""

    def apply(self, fgraph: FunctionGraph) -> None:
        for node in [node for node in fgraph.apply_nodes if isinstance(node.op, GroupInfo)]:
            fgraph.replace(node.outputs[0], pt.constant(node.op.value(), dtype="int64"))


optdb.register("platoon_prepare_for_jax", PrepareForJAX(), "jax", position=-101)
optdb.register("platoon_fold_places", FoldGroupInfo(), "jax", position=-99)
# Shape inference makes new GroupInfo nodes, so the rewrite runs again during canonicalization.
optdb["canonicalize"].register(
    "platoon_fold_new_places", FoldGroupInfo(), "jax", use_db_name_as_tag=False
)
