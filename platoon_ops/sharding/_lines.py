"""Naming a variable, and its place in the user's code, in messages."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path

import pytensor
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import ancestors

#: The folders of this package and of PyTensor, and the module through which both dispatch.
_NOT_THE_USERS = (
    f"{Path(__file__).parents[1]}{os.sep}",
    f"{Path(pytensor.__file__).parent}{os.sep}",
    functools.__file__,
)


def _own_line(x: Variable) -> str | None:
    for stack in getattr(x.tag, "trace", None) or ():
        for path, line, *_ in reversed(stack):
            if not path.startswith(_NOT_THE_USERS):
                return f"{os.path.basename(path)}:{line}"
    return getattr(x.tag, "platoon_line", None)


def line_of(x: Variable) -> str:
    """The line that made a variable, or else one of those that it is computed from."""
    return next(filter(None, map(_own_line, ancestors([x]))), "an unknown line")


def fill_in_lines(nodes: Sequence[Apply], scan: Apply | None = None) -> None:
    """Give each node that has no line that of its neighbours. ``nodes`` are in topological order.

    PyTensor records only a few frames of the stack. Deep in its recursion for a gradient none is
    the user's, but near the gradient's two ends it has the line of the ``grad`` call. The nodes of
    the step of a ``scan`` may have no record at all, and get the scan's line.
    """
    lines = {node: line for node in nodes if (line := _own_line(node.outputs[0]))}
    lacking = [node for node in nodes if node not in lines]
    for node in reversed(nodes):
        for x in node.inputs:
            if x.owner and node in lines:
                lines.setdefault(x.owner, lines[node])
    # No node with a line reads the rest. Each takes that of the input that is computed last.
    places = {node: place for place, node in enumerate(nodes)}
    for node in lacking:
        if node not in lines:
            earlier = [x.owner for x in node.inputs if x.owner in places]
            source = scan or max(earlier, key=places.__getitem__, default=node)
            lines[node] = line_of(source.outputs[0])
        for out in node.outputs:
            out.tag.platoon_line = lines[node]


def name_of(x: Variable) -> str:
    return x.name or f"<unnamed, of {line_of(x)}>"
