"""Looking into, and rebuilding, graphs that hold exchanges."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import toposort
from pytensor.scan.op import Scan, ScanInfo

from platoon_ops._compat.pytensor import editable_inner_graph
from platoon_ops.ops.base import ExchangeOp
from platoon_ops.ops.perform_op import is_float

#: Given a node and its new inputs, its new outputs; or None to copy it as it is.
Visitor = Callable[[Apply, list[Variable]], Sequence[Variable] | None]


def exchanges_in(op: Any) -> Iterator[ExchangeOp]:
    """Yield the exchanges in an op or its inner graphs that are not scheduled yet."""
    op = getattr(op, "core_op", op)
    if isinstance(op, ExchangeOp):
        if op.step is None:
            yield op
    elif (inner := getattr(op, "fgraph", None)) is not None:
        for node in inner.apply_nodes:
            yield from exchanges_in(node.op)


def nodes_within(graph: Any) -> Iterator[Apply]:
    """Yield a graph's nodes, and those of its inner graphs."""
    for node in graph.apply_nodes:
        yield node
        yield from inner_nodes(node.op)


def inner_nodes(op: Any) -> Iterator[Apply]:
    """Yield the nodes of an op's inner graph, at any depth. Most ops have none."""
    if (inner := getattr(getattr(op, "core_op", op), "fgraph", None)) is not None:
        yield from nodes_within(inner)


def communicates(op: Any) -> bool:
    """Whether an op is, or contains, an exchange that is not scheduled yet."""
    return next(exchanges_in(op), None) is not None


def handle_of(node: Apply) -> Variable:
    """Return an output through which a gradient reaches all of a node's exchanges.

    That is the last float output. A node without float outputs gives its first.
    """
    return next(filter(is_float, reversed(node.outputs)), node.outputs[0])


def copy_node(node: Apply, inputs: list[Variable]) -> list[Variable]:
    """Return the outputs of ``node`` on new inputs. It is copied only if an input differs."""
    if all(new is old for new, old in zip(inputs, node.inputs, strict=True)):
        return list(node.outputs)
    return node.clone_with_new_inputs(inputs, strict=False).outputs


def rebuild(
    outputs: Iterable[Variable],
    replacements: dict[Variable, Variable] | None = None,
    visit: Visitor = lambda node, inputs: None,
) -> list[Variable]:
    """Return the outputs of a changed copy of a graph. Unchanged parts are shared.

    ``replacements`` maps old variables to new ones. ``visit`` is called for each node in
    topological order, with the node's new inputs. It returns the node's new outputs, or None to
    keep the op.
    """
    outputs = list(outputs)
    new = dict(replacements or {})
    for node in list(toposort(outputs, blockers=new)):
        inputs = [new.get(x, x) for x in node.inputs]
        results = visit(node, inputs)
        for old, result in zip(node.outputs, results or copy_node(node, inputs), strict=True):
            new.setdefault(old, result)
    return [new.get(out, out) for out in outputs]


def open_graph(
    op: Any, inputs: Sequence[Variable] | None = None
) -> tuple[list[Variable], list[Variable]]:
    """Return the inputs and outputs of a copy of an op's inner graph, on ``inputs`` if given."""
    graph = editable_inner_graph(op)
    inputs = [x.type() for x in graph.inputs] if inputs is None else list(inputs)
    return inputs, rebuild(graph.outputs, dict(zip(graph.inputs, inputs, strict=True)))


def remake_scan(op: Scan, inputs: list[Variable], outputs: list[Variable], info: ScanInfo) -> Scan:
    """Make a Scan with the settings of ``op`` and a new inner graph."""
    return Scan(
        inputs, outputs, info, mode=op.mode, truncate_gradient=op.truncate_gradient, name=op.name,
        profile=op.profile, allow_gc=op.allow_gc, strict=op.strict,
    )  # fmt: skip
