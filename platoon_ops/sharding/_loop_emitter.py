"""Building this rank's scan. An exchange that is the same in all steps goes before it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.basic import Alloc
from pytensor.tensor.elemwise import DimShuffle

from platoon_ops.ops.consume import after
from platoon_ops.ops.shape_kernels import eval_or_apply
from platoon_ops.schedule.graphs import rebuild, remake_scan
from platoon_ops.sharding import _extents
from platoon_ops.sharding._lengths import Length
from platoon_ops.sharding._loop import Loop
from platoon_ops.sharding._reshard import Spread, static
from platoon_ops.sharding._spec import Sharding
from platoon_ops.sharding._transfer import build_exchanges, in_place_of, with_static_shape

if TYPE_CHECKING:
    from platoon_ops.sharding._emitter import Emitter


def checked(
    emitter: "Emitter", outputs: list[Variable], pairs: Sequence[tuple[Length, Length]]
) -> list[Variable]:
    """Make a graph fail unless the lengths of each pair are equal.

    Ranks see blocks only. An operand that is too long would otherwise be cut short in silence.
    """
    if not (pairs and outputs):
        return outputs
    lengths = [
        pt.as_tensor(emitter.computed_length(n), dtype="int64") for pair in pairs for n in pair
    ]
    check = eval_or_apply(_extents.same_lengths, pt.stack(lengths))
    # In a graph for the user to compile, any output may be the only one that is used.
    count = len(outputs) if emitter.resharder.differentiable else 1
    return [after(x, check) for x in outputs[:count]] + outputs[count:]


def emit_loop(emitter: "Emitter", node: Apply) -> None:
    loop, shardings = emitter.graph.loops[node], emitter.plan.streams[node]
    outer, spreads = _entering(emitter, node, loop, shardings)
    inner: dict[Variable, Variable] = {}
    with emitter.scope():
        for stream, spread in zip(loop.streams, spreads, strict=True):
            for x in stream.inputs:
                shape = outer[stream.outer_input].type.shape[1:] if stream.is_stacked else None
                inner[x] = x.type() if shape is None else pt.tensor(dtype=x.dtype, shape=shape)
                emitter.give(x, inner[x], spread)
        emitter.emit(loop.nodes)
        outputs = []
        for number, stream in enumerate(loop.streams):
            if not stream.inputs:
                spreads[number] = _of_record(emitter, stream.outputs[0], shardings[number], inner)
            outputs += [emitter.block(x, spreads[number]) for x in stream.outputs]
        outputs += map(emitter.whole, loop.outputs[len(outputs) :])  # A while loop's condition.
        nodes = [node, *(each for each in loop.nodes if each not in emitter.graph.loops)]
        demands = [pair for each in nodes for pair in emitter.graph.demands.get(each, ())]
        outputs = checked(emitter, outputs, demands)

    inputs = [inner[x] for x in loop.inputs]
    fixed = {x: x.type() for x in _invariants(inputs, outputs)}
    outputs, sent = build_exchanges(
        rebuild(outputs, dict(fixed)), emitter.grid, emitter.sent_within, emitter.resharder.summed
    )
    states = [stream.inputs for stream in loop.streams for _ in stream.outputs]
    for index, taps in enumerate(states):
        if taps:
            outputs[index] = in_place_of(inner[taps[0]], outputs[index])
    info = replace(node.op.info, n_non_seqs=len(fixed))
    op = remake_scan(node.op, [*inputs, *fixed.values()], outputs, info)
    # Calling the op prepares its exchanges for a gradient, which costs a record in each step.
    if emitter.resharder.differentiable:
        blocks = op(*outer, *fixed, return_list=True)
    else:
        blocks = op.make_node(*outer, *fixed).outputs
    emitter.sent_within[blocks[0].owner.op] = sent
    for stream, spread in zip(loop.streams, spreads, strict=True):
        if stream.outer_output is not None:
            emitter.give(
                node.outputs[stream.outer_output], blocks[stream.outer_output], spread.shifted(1)
            )


def _entering(
    emitter: "Emitter", node: Apply, loop: Loop, shardings: Sequence[Sharding]
) -> tuple[list[Variable], list[Spread]]:
    """The scan's own inputs on this rank, and the spread of each stream within the step."""
    blocks, spreads = {}, []
    for stream, sharding in zip(loop.streams, shardings, strict=True):
        x, spread = node.inputs[stream.outer_input], emitter.replicated
        if stream.inputs and stream.is_stacked:
            spread = emitter.nearest(x, sharding.shifted(1))
            lengths = [emitter.graph.equalities.key(n).known for n in emitter.graph.shape(x)]
            shape = static(spread.block_shape(lengths))
            blocks[stream.outer_input] = with_static_shape(
                emitter.block(x, spread), (None, *shape[1:])
            )
            spread = spread.shifted(-1)
        spreads.append(spread)
    return [
        blocks[k] if k in blocks else emitter.whole(node.inputs[k]) for k in loop.own_inputs
    ], spreads


def _of_record(
    emitter: "Emitter", x: Variable, sharding: Sharding, inner: dict[Variable, Variable]
) -> Spread:
    """The blocks of all steps are stacked, so their cuts must not change from step to step."""
    spread = emitter.nearest(x, sharding)
    for axis, cut in spread.cuts.items():
        if not cut.is_static and not set(inner.values()).isdisjoint(ancestors([cut.extents])):
            usual = emitter.cuts.usual(emitter.graph.shape(x)[axis], cut.mesh_axes)
            spread = spread.with_cuts({axis: usual})
    return spread


def _stays_inside(node: Apply) -> bool:
    """PyTensor's rewrites must see fills and broadcasts, and only tensors can enter a scan."""
    is_fill = isinstance(getattr(node.op, "scalar_op", None), ps.Second)
    is_scalar = isinstance(node.outputs[0].type, ps.ScalarType)
    return is_fill or is_scalar or isinstance(node.op, Alloc | DimShuffle)


def _invariants(inputs: Sequence[Variable], outputs: Sequence[Variable]) -> list[Variable]:
    """The variables that the step reads, and that do not depend on its inputs."""
    varying = set(inputs)
    for node in toposort(outputs):
        if not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
    found, seen, stack = [], set(), list(outputs)
    while stack:
        x = stack.pop()
        if x in seen or isinstance(x, Constant):
            continue
        seen.add(x)
        if x.owner and (x in varying or _stays_inside(x.owner)):
            stack += x.owner.inputs
        elif x not in varying:
            found.append(x)
    return found
