"""Bringing a serial graph into the form that the partitioner reads."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.gradient import DisconnectedGrad
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.basic import Split
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.subtensor import IncSubtensor, indices_from_subtensor
from pytensor.tensor.type import DenseTensorType

from platoon_ops._compat.pytensor import derivative_overrides, is_lazy
from platoon_ops.schedule.graphs import copy_node, open_graph
from platoon_ops.sharding._signature import rule
from platoon_ops.sharding._spec import Sharding
from platoon_ops.sharding._stability import stabilised


class Constrain(Op):
    """Returns its input with the sharding that the user asked for. It is never compiled."""

    __props__ = ("sharding",)

    def __init__(self, sharding: Sharding) -> None:
        self.sharding = sharding

    def make_node(self, x: Variable) -> Apply:
        return Apply(self, [x], [x.type()])

    def perform(self, *args: object) -> None:
        raise NotImplementedError("The partitioner removes this op.")


def is_dense(x: Variable) -> bool:
    return isinstance(x.type, DenseTensorType)


def constant_data(x: Variable) -> Any:
    """The value of a constant, which may have been given a sharding, or else None."""
    while x.owner and isinstance(x.owner.op, Constrain):
        x = x.owner.inputs[0]
    return x.data if isinstance(x, Constant) else None


def _constrain(x: Variable, sharding: Sharding) -> Variable:
    if not hasattr(x.type, "dims"):
        return Constrain(sharding)(x)
    from pytensor.xtensor import as_xtensor  # The user has imported it, and it is slow to import.

    return as_xtensor(Constrain(sharding)(x.values), dims=x.type.dims)


def constrained(
    outputs: Sequence[Variable],
    shardings: Mapping[Variable, Sharding],
    replacements: Mapping[Variable, Variable],
) -> list[Variable]:
    """Replace some variables, and put a ``Constrain`` after each that has a sharding."""
    new = {x: x for x in shardings if x.owner is None} | dict(replacements)
    for x in new.keys() & shardings.keys():
        new[x] = _like(x, _constrain(new[x], shardings[x]))
    for node in toposort(outputs, blockers=list(new)):
        results = copy_node(node, [new.get(x, x) for x in node.inputs])
        for old, result in zip(node.outputs, results, strict=True):
            new.setdefault(
                old, _like(old, _constrain(result, shardings[old])) if old in shardings else result
            )
    return [new.get(x, x) for x in outputs]


def without_named_axes(outputs: list[Variable]) -> list[Variable]:
    """Turn the ops of ``pytensor.xtensor`` into ordinary ones."""
    if not any(hasattr(x.type, "dims") for x in ancestors(outputs)):
        return outputs
    graph = FunctionGraph(outputs=outputs, clone=True, copy_inputs=False, copy_orphans=False)
    return list(rewrite_graph(graph, include=("lower_xtensor",)).outputs)


def _like(old: Variable, new: Variable) -> Variable:
    """Give a new variable the old one's place in the user's code, for messages."""
    if getattr(old.tag, "trace", None):
        new.tag.trace = old.tag.trace
    return new


def inline_inner_graphs(
    outputs: Sequence[Variable], differentiable: bool, blockers: Iterable[Variable] = ()
) -> list[Variable]:
    """Replace each ``OpFromGraph`` that has no rule by its nodes, and keep logarithms stable."""
    new: dict[Variable, Variable] = {}
    for node in list(toposort(outputs, blockers=list(blockers))):
        inputs = [new.get(x, x) for x in node.inputs]
        if _can_inline(node.op, differentiable):
            results = inline_inner_graphs(open_graph(node.op, inputs)[1], differentiable, inputs)
            for inner in toposort(results, blockers=inputs):
                _like(node.outputs[0], inner.outputs[0])
        elif isinstance(node.op, DisconnectedGrad) and not differentiable:
            results = inputs  # Its readers then share their exchanges with those of its input.
        else:
            results = (
                stabilised(node, inputs) or _simplified(node, inputs) or copy_node(node, inputs)
            )
        new.update(zip(node.outputs, results, strict=True))
    return [new.get(x, x) for x in outputs]


def _can_inline(op: Op, differentiable: bool) -> bool:
    if not isinstance(op, OpFromGraph) or rule.dispatch(type(op)) is not rule.dispatch(object):
        return False
    # Its nodes would not have the derivatives that the user chose.
    overrides = derivative_overrides(op)
    has_own = overrides["pullback"] is not None or overrides["pushforward"] is not None
    return not (differentiable and (has_own or type(op).pullback is not OpFromGraph.pullback))


def _simplified(node: Apply, inputs: list[Variable]) -> list[Variable] | None:
    """Express some ops by others, which have rules."""
    op = node.op
    if isinstance(op, JoinDims):
        shape, first = list(inputs[0].shape), op.start_axis
        shape[first : first + op.n_axes] = [pt.mul(np.int64(1), *shape[first : first + op.n_axes])]
        results = [inputs[0].reshape(shape)]
    elif isinstance(op, SplitDims):
        shape, count = list(inputs[0].shape), node.outputs[0].ndim - inputs[0].ndim + 1
        shape[op.axis : op.axis + 1] = [inputs[1][k] for k in range(count)]
        results = [inputs[0].reshape(shape)]
    elif isinstance(op, Split) and (axis := constant_axis(node, 1)) is not None:
        results = _as_slices(inputs[0], axis, [inputs[-1][k] for k in range(len(node.outputs))])
    elif isinstance(op, IncSubtensor) and (write := _forward_write(op, *inputs)) is not None:
        results = [write]
    elif is_lazy(op) and (count := len(node.outputs)) > 1:
        results = [pytensor.ifelse(inputs[0], *inputs[1 + k :: count]) for k in range(count)]
    else:
        return None
    pairs = zip(node.outputs, results, strict=True)
    return [_like(old, old.type.filter_variable(new)) for old, new in pairs]


def _is_reversal(part: slice) -> bool:
    is_open = part.start is None and part.stop is None
    return is_open and isinstance(part.step, Constant) and part.step.data == -1


def _forward_write(
    op: IncSubtensor, x: Variable, y: Variable, *indices: Variable
) -> Variable | None:
    """Turn ``x[::-1].inc(y)``, the gradient of a reversal, into ``x[:].inc(y[::-1])``."""
    index = indices_from_subtensor(indices, op.idx_list)
    if y.ndim != x.ndim or not all(isinstance(part, slice) for part in index):
        return None
    if not any(map(_is_reversal, index)):
        return None
    target = tuple(slice(0, None) if _is_reversal(part) else part for part in index)
    source = tuple(part if _is_reversal(part) else slice(None) for part in index)
    return pt.inc_subtensor(x[target], y[source], set_instead_of_inc=op.set_instead_of_inc)


def constant_axis(node: Apply, index: int) -> int | None:
    """The axis of a ``Join`` or a ``Split``, which early PyTensors give as the input ``index``."""
    if hasattr(node.op, "axis"):
        return int(node.op.axis)
    axis = node.inputs[index]
    return int(axis.data) % node.outputs[0].ndim if isinstance(axis, Constant) else None


def _as_slices(x: Variable, axis: int, sizes: list[Variable]) -> list[Variable]:
    starts = list(itertools.accumulate(sizes[:-1]))
    pieces = []
    # The last piece is all the rest, so that sizes which fall short are an error.
    for start, stop, size in zip([None, *starts], [*starts, None], sizes, strict=True):
        piece = x[(*[slice(None)] * axis, slice(start, stop))]
        pieces.append(pt.specify_shape(piece, [size if k == axis else None for k in range(x.ndim)]))
    return pieces
