"""Telling the user the plan: what is split, what travels, and what every rank repeats."""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.random.op import RandomVariable

from channel.extend import Kind
from platoon_ops.sharding._lines import line_of, name_of
from platoon_ops.sharding._plan import Plan
from platoon_ops.sharding._prepare import Constrain
from platoon_ops.sharding._spec import Grid, Shard, Sharding
from platoon_ops.sharding._transfer import Sent

_SMALL = 1024  #: Work on fewer entries than this is not worth a line.
_UNREACHED = "no split value reaches it"


@dataclass(frozen=True)
class Repeated:
    """A node that ranks compute alike."""

    op: str
    where: str
    reason: str
    gathers: bool  #: It makes a split input whole.


def _all_nodes(plan: Plan, nodes: Iterable[Apply]) -> Iterator[Apply]:
    for node in nodes:
        yield node
        if node in plan.graph.loops:
            yield from _all_nodes(plan, plan.graph.loops[node].nodes)


def _lost_axis(plan: Plan, node: Apply) -> int | None:
    """An axis of an input that is split, along a mesh axis on which the node is not."""
    for x, need in zip(node.inputs, plan.needs[node], strict=True):
        if need is None or plan.graph.is_zero(x):
            continue
        for m, placement in enumerate(plan.sharding(x).placements):
            if not isinstance(placement, Shard):
                continue
            if node in plan.choices and plan.choices[node][m] is None:
                return placement.axis
            if (
                node in plan.streams
                and placement.axis == 0
                and node.inputs.index(x) in plan.graph.loops[node].own_inputs
            ):
                return 0
    return None


def _is_large_and_whole(plan: Plan, node: Apply) -> bool:
    if node not in plan.choices or set(plan.choices[node]) != {None}:
        return False
    is_view = plan.graph.signatures[node].is_view or getattr(node.op, "view_map", None)
    return not is_view and plan.graph.size(node.outputs[-1]) >= _SMALL


def repeated_work(plan: Plan) -> list[Repeated]:
    found = []
    for node in _all_nodes(plan, plan.graph.nodes):
        if isinstance(node.op, Constrain) or hasattr(node.outputs[0].type, "dims"):
            continue  # Neither is work: the second only names the axes of a result.
        signature, out = plan.graph.signatures.get(node), node.outputs[-1]
        op, reason = (
            str(node.op).partition("{")[0],
            signature.reason if signature else "its steps follow one another",
        )
        if (axis := _lost_axis(plan, node)) is not None:
            found.append(Repeated(op, line_of(out), reason or f"it needs axis {axis} whole", True))
        elif _is_large_and_whole(plan, node):
            reason = reason if isinstance(node.op, RandomVariable) else _UNREACHED
            found.append(Repeated(op, line_of(out), reason, False))
    return found


def _size(dtype: str, shape: tuple[int | None, ...]) -> str:
    return f"{dtype} ({', '.join('?' if n is None else str(n) for n in shape)})"


def _describe(sent: Sent, grid: Grid) -> str:
    name = "halo exchange" if sent.is_halo else sent.kind.name.lower()
    shapes = [shape for _, shape, _ in sent.arrays]
    what = _size(*sent.arrays[0][:2]) if len(shapes) == 1 else f"{len(shapes)} arrays"
    if sent.kind == Kind.REDISTRIBUTE:
        what = f"{'the edges of ' if sent.is_halo else ''}a block of {what}"
    elif not any(None in shape for shape in shapes):
        size = sum(
            np.dtype(dtype).itemsize * int(np.prod(np.array(shape)))
            for dtype, shape, _ in sent.arrays
        )
        what += f", {size:,} bytes"
    lines = ", ".join(dict.fromkeys(where for _, _, where in sent.arrays))
    step = ", in each step of a scan" if sent.loops else ""
    return f"{name} over {grid.name(sent.mesh_axes)}{step}: {what}; from {lines}"


@dataclass
class Report:
    grid: Grid
    named: Mapping[Variable, Sharding]
    sent: list[Sent]
    repeated: list[Repeated]
    stored: Mapping[Variable, Sharding] = field(default_factory=dict)

    def _repeated_lines(self, items: Iterable[Repeated]) -> list[str]:
        by_place: dict[tuple[str, str], Counter[str]] = {}
        for item in items:
            by_place.setdefault((item.where, item.reason), Counter())[item.op] += 1
        return [
            f"{', '.join(ops)} of {where}: {reason}" for (where, reason), ops in by_place.items()
        ]

    def warn(self, stacklevel: int = 3) -> None:
        """By default the warning points to the caller's caller."""
        lines = self._repeated_lines(item for item in self.repeated if item.gathers)
        if lines and self.grid.position(tuple(self.grid.axes)) == 0:
            text = "\n  ".join(
                ["Every rank repeats this work on whole inputs, which is right but slow:", *lines]
            )
            warnings.warn(text, RuntimeWarning, stacklevel=stacklevel)

    def __str__(self) -> str:
        variables = [
            f"{name_of(x)}: {self.grid.describe(sharding)}"
            + (", stored in blocks" if x in self.stored else "")
            + ("" if x in self.named else " (inferred)")
            for x, sharding in {**self.named, **self.stored}.items()
        ]
        sections = {
            "Variables": variables,
            "Exchanges": [_describe(sent, self.grid) for sent in self.sent],
            "Repeated on every rank": self._repeated_lines(self.repeated),
        }
        parts = [
            "\n  ".join([f"{title}:", *(lines or ["none"])]) for title, lines in sections.items()
        ]
        return "\n".join([f"Mesh: {self.grid}", *parts])
