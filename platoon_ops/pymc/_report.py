"""Telling the user, in the model's own names, what the ranks divide and what they all repeat."""

import math
import warnings
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pymc as pm
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import toposort

from platoon_ops.pymc._split import Split
from platoon_ops.pymc._variables import as_plain_tensor
from platoon_ops.sharding._analysis import Analysis
from platoon_ops.sharding._work import (
    is_opaque,
    runs_by_node,
    shares_by_rank,
    split_length,
    work_by_node,
)

_LARGE_SHARE = 0.1  #: To repeat more of the work than this is warned of.
_NOTABLE_SHARE = 0.005  #: Less than this gets no line of its own.
_FEW = 16  #: Nobody expects the work on fewer entries than this to be split.
_PARAMETERS_WORK = 1000.0  #: More work than this on few entries at a time is not just the priors'.


@dataclass
class _Term:
    """A term's part of the serial work. Terms that use the same node share its work equally."""

    name: str
    work: float = 0
    #: The work that is split, by the length of the axis. None is one that only a run tells.
    split: defaultdict[int | None, float] = field(default_factory=lambda: defaultdict(float))
    #: The work that is repeated, by the reason.
    repeated: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))


class Report:
    def __init__(self, model: pm.Model, split: Split) -> None:
        self._model, self._split = model, split
        plan, graph = split.plan, split.plan.graph
        self._work = work_by_node(graph)
        self._total = sum(self._work.values()) or 1
        self._terms = {term: _Term(term.name) for term in split.frozen.graphs}
        self._in_scan = {node for loop in graph.loops.values() for node in loop.nodes}
        users = defaultdict(list)
        for term, row in self._terms.items():
            for node, _ in runs_by_node(graph, toposort(split.planned(term))):
                users[node].append(row)
        causes = self._causes()
        #: The work on arrays that all ranks repeat, which leaves out the arithmetic of parameters.
        self._avoidable = 0.0
        #: The ops whose cost is unknown, as "op in term", and whether every rank repeats each.
        self._opaque: defaultdict[str, bool] = defaultdict(bool)
        small = 0.0
        for node, work in self._work.items():
            if not work:
                continue
            length = split_length(plan, node)
            if length is None and (self._entries(node) >= _FEW or node in self._in_scan):
                self._avoidable += work
            elif length is None:
                small += work
            for row in users[node]:
                part = work / len(users[node])
                row.work += part
                if _is_unknown(graph, node):
                    self._opaque[f"{_op_name(node)} in {row.name}"] |= length is None
                if length is None:
                    row.repeated[causes[node]] += part
                else:
                    row.split[length.known] += part
        self._avoidable += max(0, small - _PARAMETERS_WORK)

    @property
    def split_share(self) -> float:
        return sum(sum(row.split.values()) for row in self._terms.values()) / self._total

    def _entries(self, node: Apply) -> float:
        return max(map(self._split.plan.graph.size, (*node.inputs, *node.outputs)))

    def _obstacle(self, node: Apply) -> str | None:
        """Why a node cannot be split on its longest axis, if it cannot."""
        graph = self._split.plan.graph
        if node in graph.loops:
            steps = graph.equalities.estimate([graph.scalar(node.inputs[0])])
            width = max(map(self._entries, graph.loops[node].nodes), default=1)
            if width < _FEW <= steps:
                return f"the {steps:,.0f} steps of a scan follow one another"
            return None
        signature = graph.signatures[node]
        op = _op_name(node)
        if not self._work[node] or (self._entries(node) < _FEW and not is_opaque(node.op)):
            return None
        if signature.reason:
            return f"{op} cannot be split, as {signature.reason}"
        whole, free = [0.0], [0.0]
        for x, labels in zip(node.inputs, signature.inputs, strict=True):
            for label, length in zip(labels or (), graph.shape(x), strict=False):
                side = free if label in signature.labels() else whole
                side.append(graph.equalities.estimate([length]))
        if max(whole) > max(free):
            return f"{op} needs all {max(whole):,.0f} rows at once"
        return None

    def _causes(self) -> dict[Apply, str]:
        """Why each node is not split. An obstacle also holds back the work before and after it."""
        plan, graph = self._split.plan, self._split.plan.graph
        nodes = [node for node in self._work if split_length(plan, node) is None]
        causes = {node: cause for node in nodes if (cause := self._obstacle(node))}
        for node in graph.loops:
            if node in causes:
                causes |= {inner: causes[node] for inner, _ in runs_by_node(graph, [node])}
        large = [node for node in nodes if self._entries(node) >= _FEW]
        for node in large:
            earlier = (
                causes[x.owner] for x in node.inputs if x.owner in causes and graph.size(x) >= _FEW
            )
            if node not in causes and (cause := next(earlier, None)):
                causes[node] = cause
        for node in reversed(large):
            for x in node.inputs:
                if node in causes and x.owner and graph.size(x) >= _FEW:
                    causes.setdefault(x.owner, causes[node])
        for node in nodes:
            if node not in causes and self._entries(node) < _FEW:
                causes[node] = "it is arithmetic on a few numbers"
            causes.setdefault(node, "splitting it would not pay for the exchanges")
        return causes

    def _axis_name(self, term: Variable, length: int | None) -> str:
        """The dimension with this length: the term's own if it has one, and else the model's."""
        if length is None:
            return "rows"
        model = self._model
        for dim in (*model.named_vars_to_dims.get(term.name, ()), *model.coords):
            if dim and as_plain_tensor(model.dim_lengths[dim]).eval(mode="FAST_COMPILE") == length:
                return f"{dim} ({length:,.0f})"
        return f"{length:,.0f} rows"

    def _repeated_lines(self) -> list[str]:
        found = [
            (work / self._total, row.name, cause)
            for row in self._terms.values()
            for cause, work in row.repeated.items()
        ]
        found.sort(key=lambda each: -each[0])
        lines = [
            f"{_percent(share)} in {name}: {cause}"
            for share, name, cause in found
            if share >= _NOTABLE_SHARE
        ]
        if rest := sum(share for share, _, _ in found if share < _NOTABLE_SHARE):
            lines.append(f"{_percent(rest)} in small parts")
        return lines

    def _unknown_cost(self) -> list[str]:
        if not self._opaque:
            return []
        return [f"The shares are guesses, as the cost of {_listed(list(self._opaque))} is unknown."]

    def warn(self) -> None:
        """Warn, at the user's line, if all ranks repeat a large part of the work."""
        count = self._split.plan.grid.shape[0]
        if count == 1:
            return
        if self._avoidable > _LARGE_SHARE * self._total:
            speedup = self._speedup(1 - self.split_share + self.split_share / count)
            head = (
                f"Every rank repeats {_percent(1 - self.split_share)} of the model's work, so "
                f"{count} ranks are at most {speedup:.1f} times as fast as one on a chain:"
            )
            message = "\n  ".join([head, *self._repeated_lines()[:6], *self._unknown_cost()])
        elif repeated := [name for name, is_repeated in self._opaque.items() if is_repeated]:
            message = (
                f"Every rank repeats {_listed(repeated)}, whose cost is unknown and may be most "
                "of the model's work."
            )
        else:
            return
        warnings.warn(message, skip_file_prefixes=(str(Path(__file__).parent),))

    def _speedup(self, slowest: float) -> float:
        """The gain if the slowest rank does this share of the work."""
        return 1 / ((slowest or 1) + self._split.exchanges / self._total)

    def _loads(self) -> np.ndarray:
        """Each rank's share of the serial work, with what all repeat."""
        emitter = self._split.emitted({})
        loads = np.zeros(emitter.grid.shape)
        for node, work in self._work.items():
            if work:
                loads += work / self._total * shares_by_rank(emitter, node)
        return loads

    def __str__(self) -> str:
        count, loads = self._split.plan.grid.shape[0], self._loads()
        table = [("Term", "Work", "Split", "Along")]
        for term, row in sorted(self._terms.items(), key=lambda pair: -pair[1].work):
            lengths = sorted(row.split, key=row.split.__getitem__, reverse=True)
            along = ", ".join(self._axis_name(term, length) for length in lengths[:2])
            split = sum(row.split.values()) / (row.work or 1)
            table.append((row.name, _percent(row.work / self._total), _percent(split), along))
        width = max(len(name) for name, *_ in table)
        parameters = sum(math.prod(x.type.shape) for x in self._split.frozen.parameters.values())
        lines = [
            f"On {count} ranks, {_percent(self.split_share)} of the work of a gradient is split, "
            f"for up to {self._speedup(loads.max()):.1f} times the speed.",
            *(f"  {a:{width}}  {b:>6}  {c:>6}  {d}".rstrip() for a, b, c, d in table),
            "Repeated on every rank:",
            *(f"  {line}" for line in self._repeated_lines()),
            f"  the sampler's own arithmetic, on {parameters:,} parameter(s)",
        ]
        if loads.max() > (1 + _LARGE_SHARE) * loads.mean():
            lines.append(
                f"The rows are spread unevenly: one rank has {_percent(loads.max())} of the work, "
                f"and another {_percent(loads.min())}."
            )
        if (share := self._split.exchanges / self._total) >= _NOTABLE_SHARE:
            lines.append(
                f"Passing values between rows takes as long as {_percent(share)} of the work."
            )
        return "\n".join([*lines, *self._unknown_cost()])


def _op_name(node: Apply) -> str:
    return str(getattr(node.op, "core_op", node.op)).partition("{")[0]


def _listed(names: list[str]) -> str:
    rest = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(names[:3]) + rest


def _percent(share: float) -> str:
    if 0 < share < 0.001:
        return "<0.1%"
    return f"{100 * share:.1f}%"


def _is_unknown(graph: Analysis, node: Apply) -> bool:
    """Whether a node's work is only a guess."""
    if node not in graph.steps:
        return is_opaque(node.op)
    step = graph.steps[node]
    return any(is_opaque(each.op) for each in step.signatures)
