"""Faster writes to slices, in graphs that exchange halos.

A stencil and its gradient mostly add to slices of a block, and fill large buffers for the steps of
a scan. PyTensor's Numba code for a slice checks its bounds at each entry, and each large buffer is
faulted in anew. A last rewrite gives those nodes subclasses of their Ops, which differ only in
their Numba form: they work on whole rows, and take the memory that the exchanges reuse.
"""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from pytensor.compile import optdb
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.graph.rewriting.basic import GraphRewriter
from pytensor.link.numba.dispatch.basic import register_funcify_and_cache_key
from pytensor.tensor.basic import Alloc
from pytensor.tensor.subtensor import IncSubtensor
from pytensor.tensor.type import TensorType

from channel.extend import DTYPES
from platoon_ops.link.numba.source import Linked, fresh_source, link_source
from platoon_ops.ops.redistribute import Redistribute
from platoon_ops.schedule.graphs import nodes_within

_SHORTEST_ROW = 16  #: For a row that is known to be shorter, a call costs more than it saves.


class IncSubtensorByRows(IncSubtensor):
    """Writes to a slice row by row."""


class AllocByRows(Alloc):
    """Fills a reused buffer with one value, row by row."""


def _has_long_rows(x: Variable) -> bool:
    return x.ndim > 0 and x.type.shape[-1] not in range(_SHORTEST_ROW)


def _suits_rows(node: Apply) -> bool:
    """Whether a write to a slice has a long last axis, without a step or a broadcast addition."""
    op, (x, y) = node.op, node.inputs[:2]
    if op.destroyhandler_tolerate_aliased or x.dtype != y.dtype:
        return False
    last = op.idx_list[-1] if len(op.idx_list) == x.ndim else slice(None)
    if not isinstance(last, slice) or last.step is not None:
        return False
    return _has_long_rows(y) or (y.ndim == 0 and op.set_instead_of_inc and _has_long_rows(x))


def _faster_op(node: Apply) -> Op | None:
    faster: type[Op]
    if type(node.op) is IncSubtensor and _suits_rows(node):
        faster = IncSubtensorByRows
    elif type(node.op) is Alloc and all(node.inputs[0].type.broadcastable):
        if node.outputs[0].ndim < 2 or not _has_long_rows(node.outputs[0]):
            return None
        faster = AllocByRows
    else:
        return None
    op = copy.copy(node.op)
    op.__class__ = faster
    return op


def _exchanges_halos(fgraph: FunctionGraph) -> bool:
    return any(isinstance(node.op, Redistribute) for node in nodes_within(fgraph))


def _only_row(y: Variable) -> Variable | None:
    """Return ``row`` if ``y`` is ``zeros[-1].inc(row)``."""
    if y.owner is None or type(y.owner.op) is not IncSubtensor or len(y.owner.inputs) != 3:
        return None
    zeros, row, index = y.owner.inputs
    is_last = isinstance(index, Constant) and index.data == -1 and row.ndim == y.ndim - 1
    if not is_last or len(y.owner.op.idx_list) != 1 or isinstance(y.owner.op.idx_list[0], slice):
        return None
    value = zeros.owner.inputs[0] if zeros.owner and isinstance(zeros.owner.op, Alloc) else None
    return row if isinstance(value, Constant) and not value.data.any() else None


class AddToLastStep(GraphRewriter):
    """Turns ``x[k:].inc(zeros[-1].inc(row))`` into ``x[-1].inc(row)``.

    That is the cotangent of a time loop's last state. The zeros have a block for every step.
    """

    def apply(self, fgraph: FunctionGraph) -> None:
        if not _exchanges_halos(fgraph):
            return
        for node in fgraph.toposort():
            if type(node.op) is not IncSubtensor or node.op.set_instead_of_inc:
                continue
            (x, y), (first, *others) = node.inputs[:2], node.op.idx_list
            is_tail = isinstance(first, slice) and first.stop is None and first.step is None
            is_plain = is_tail and not others and x.broadcastable == y.broadcastable
            if is_plain and (row := _only_row(y)) is not None:
                fgraph.replace(node.outputs[0], x[-1].inc(row), reason="platoon_last_step")


class WriteByRows(GraphRewriter):
    """The rewrite to those Ops. It runs on a scan's step as on the graph around it."""

    def apply(self, fgraph: FunctionGraph) -> None:
        if not _exchanges_halos(fgraph):
            return
        for node in fgraph.toposort():
            if op := _faster_op(node):
                (old,) = node.outputs
                (new,) = Apply(op, list(node.inputs), [old.type()]).outputs
                fgraph.replace(old, new, reason="platoon_write_by_rows")


# After PyTensor has simplified the graph, and before it lets ops work in place.
optdb.register("platoon_last_step", AddToLastStep(), "numba", position=10)
# After PyTensor's own rewrites, which know these nodes by their classes.
optdb.register("platoon_write_by_rows", WriteByRows(), "numba", position=120)


def _write_rows(dtype: str, adds: bool, strides: Sequence[str]) -> list[str]:
    """The lines that write the array ``y`` to ``target``. ``strides`` are those of ``y``."""
    lines = ["dst0, src0 = data(target), data(y)"]
    last = len(strides) - 1
    for k in range(last):
        indent = "    " * k
        lines += [
            f"{indent}for j{k} in range(target.shape[{k}]):",
            f"{indent}    dst{k + 1} = dst{k} + j{k} * target.strides[{k}]",
            f"{indent}    src{k + 1} = src{k} + j{k} * {strides[k]}",
        ]
    lines.append(
        f"{'    ' * last}write_row({DTYPES.index(dtype)}, {np.dtype(dtype).itemsize}, {int(adds)}, "
        f"target.shape[{last}], dst{last}, target.strides[{last}], src{last}, {strides[last]})"
    )
    return [*lines, "keep(y)"]


@register_funcify_and_cache_key(IncSubtensorByRows)
def _link_inc_subtensor(op: IncSubtensorByRows, node: Apply, **kwargs: Any) -> Linked:
    x, y, *index_inputs = node.inputs
    names = [f"i{k}" for k in range(len(index_inputs))]
    # The entries of ``idx_list``, and the bounds of its slices, stand for those inputs in order.
    numbers = (
        f"{name}.item()" if isinstance(each.type, TensorType) else name
        for name, each in zip(names, index_inputs, strict=True)
    )
    lines, index = [], []
    for axis, entry in enumerate(op.idx_list):
        if isinstance(entry, slice):
            bounds = ("" if n is None else next(numbers) for n in (entry.start, entry.stop))
            index.append(":".join(bounds) + ("" if entry.step is None else f":{next(numbers)}"))
        else:
            index.append(next(numbers))
            lines += [
                f"if not -x.shape[{axis}] <= np.int64({index[-1]}) < x.shape[{axis}]:",
                "    raise IndexError('An index is out of bounds.')",
            ]
    lines += [
        "z = x" if op.inplace else "z = x.copy()",
        f"target = z[{', '.join(index) or ':'}]",
        "y = np.asarray(y)",  # Numba may pass a scalar for a tensor without axes.
    ]
    ndim = x.ndim - sum(not isinstance(entry, slice) for entry in op.idx_list)
    strides = ["0"] * (ndim - y.ndim)
    for k in range(-y.ndim, 0):
        lines += [
            f"if y.shape[{k}] != target.shape[{k}] and y.shape[{k}] != 1:",
            "    raise ValueError('A value lacks the shape of the slice that it is written to.')",
        ]
        strides.append(f"(y.strides[{k}] if y.shape[{k}] > 1 else 0)")
    lines += [*_write_rows(x.dtype, not op.set_instead_of_inc, strides), "return z"]
    return link_source("inc_subtensor", ", ".join(["x", "y", *names]), tuple(lines))


@register_funcify_and_cache_key(AllocByRows)
def _link_alloc(op: AllocByRows, node: Apply, **kwargs: Any) -> Linked:
    (result,) = node.outputs
    names = [f"n{k}" for k in range(result.ndim)]
    lengths = [f"np.int64({name}.item())" for name in names]
    lines = [
        f"if min({', '.join(lengths)}) < 0:",
        "    raise ValueError('A length is negative.')",
        f"target = {fresh_source(lengths, result.dtype)}",
        "y = np.asarray(y)",
        *_write_rows(result.dtype, False, ["0"] * result.ndim),
        "return target",
    ]
    return link_source("alloc", ", ".join(["y", *names]), tuple(lines))
