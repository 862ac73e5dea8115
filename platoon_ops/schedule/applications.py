"""What happens when an ``OpFromGraph`` or a ``scan`` that holds exchanges is applied.

Neither leaves a trace of when it was applied, and a scan swallows whatever its step
function refers to. That cannot be mended at compile time, after ``grad`` has run, so
their ``__call__`` is wrapped. Graphs without exchanges pass untouched.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Constant, Variable, equal_computations
from pytensor.graph.traversal import toposort
from pytensor.scan.op import Scan

from platoon_ops.ops.base import ORIGINALS, ExchangeOp
from platoon_ops.ops.local import tie_both_ways
from platoon_ops.ops.python_op import is_float
from platoon_ops.ops.stamps import Key, new_stamp, running_calls
from platoon_ops.schedule.graphs import (
    communicates,
    copy_node,
    exchanges_in,
    open_graph,
    rebuild,
    remake_scan,
)


def _restamped(
    op: Any, arguments: list[Variable], prefix: Key
) -> tuple[list[Variable], list[Variable]]:
    """An op's inner graph, with its exchanges moved to the present."""

    def restamp(node: Apply, inputs: list[Variable]) -> list[Variable] | None:
        inner = node.op
        if isinstance(inner, ExchangeOp) and inner.stamp is not None:
            inner = inner.changed(stamp=inner.stamp.mapped(lambda key: (*prefix, *key)))
        elif isinstance(inner, Scan) and communicates(inner):
            graph = _restamped(inner, [x.type() for x in inner.inner_inputs], prefix)
            inner = remake_scan(inner, *graph, inner.info)
        else:
            return None
        ORIGINALS[inner] = applied = inner.make_node(*inputs)
        return applied.outputs

    inputs, outputs = open_graph(op)
    return arguments, rebuild(outputs, dict(zip(inputs, arguments, strict=True)), restamp)


def _apply_op_from_graph(op: OpFromGraph, inputs: tuple[Any, ...]) -> list[Variable] | None:
    """Each call runs the inner lines anew, like a Python function."""
    overridden = op.pullback_overrides is not None or op.pushforward_overrides is not None
    if overridden or running_calls()[0] is not None:
        return None
    return _restamped(op, op.make_node(*inputs).inputs, new_stamp().key)[1]


def _hoist(
    op: Scan, inputs: list[Variable], outputs: list[Variable], outer: list[Variable]
) -> list[Variable]:
    """Take out the exchanges that were built before the scan. Extends the two lists of inputs."""
    began = running_calls()[1]
    if began is None or running_calls()[0] is not None:
        return outputs
    fixed = dict(zip(op.inner_non_seqs(inputs), op.outer_non_seqs(outer), strict=True))
    moved = {}
    for node in list(toposort(outputs)):
        if not all(x in fixed or isinstance(x, Constant) for x in node.inputs):
            continue
        stamps = [inner.stamp for inner in exchanges_in(node.op) if inner.stamp]
        if any(stamp.born > began for stamp in stamps):
            continue
        results = copy_node(node, [fixed.get(x, x) for x in node.inputs])
        original = ORIGINALS.get(node.op) if stamps else None
        if original is not None and equal_computations(results[:1], original.outputs[:1]):
            results = original.outputs
        fixed.update(zip(node.outputs, results, strict=True))
        for out, result in zip(node.outputs, results, strict=True) if stamps else ():
            moved[out] = out.type()
            inputs.append(moved[out])
            outer.append(result)
    return rebuild(outputs, moved)


def _anchor(
    inputs: list[Variable], outputs: list[Variable], outer: list[Variable], count: int
) -> list[Variable]:
    """Put every exchange of a step on a path from a new input to the first ``count`` outputs.

    A rank that differentiates the scan then repeats all of them, and runs all their
    backward halves, whatever its own gradient needs.
    """
    anchor = pt.scalar(dtype="float32")
    results: list[Variable] = []

    def attach(node: Apply, new: list[Variable]) -> list[Variable] | None:
        if not communicates(node.op):
            return None
        for index in [index for index, x in enumerate(new) if is_float(x)][-1:]:
            new[index] = tie_both_ways(new[index], anchor)
        outs = copy_node(node, new)
        results.append(next(filter(is_float, outs), outs[0]))
        return outs

    outputs = rebuild(outputs, visit=attach)
    if not results:
        return outputs
    inputs.append(anchor)
    outer.append(pt.constant(0, dtype="float32"))
    return [
        tie_both_ways(out, *results) if index < count and is_float(out) else out
        for index, out in enumerate(outputs)
    ]


def _apply_scan(op: Scan, arguments: tuple[Any, ...]) -> list[Variable]:
    outer = list(arguments)
    inputs, outputs = open_graph(op)
    outputs = _hoist(op, inputs, outputs, outer)
    traced = len(outputs) - op.info.as_while - op.info.n_untraced_sit_sot
    outputs = _anchor(inputs, outputs, outer, traced)
    info = replace(op.info, n_non_seqs=op.info.n_non_seqs + len(outer) - len(arguments))
    node = remake_scan(op, inputs, outputs, info).make_node(*outer)
    ORIGINALS[node.op] = node
    return node.outputs


def _wrap_call(cls: type, apply: Callable[[Any, tuple[Any, ...]], list[Variable] | None]) -> None:
    plain = cls.__call__

    @functools.wraps(plain)
    def call(op: Any, *inputs: Any, **options: Any) -> Any:
        outputs = apply(op, inputs) if communicates(op) else None
        if outputs is None:
            return plain(op, *inputs, **options)
        return outputs if len(outputs) != 1 or options.get("return_list") else outputs[0]

    cls.__call__ = call  # type: ignore[method-assign]


def install() -> None:
    _wrap_call(OpFromGraph, _apply_op_from_graph)
    _wrap_call(Scan, _apply_scan)
