"""The questions that the ranks of a group answer together about a call of a function.

Each rank reads a few numbers, and the group's first rank then judges all of them.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from pytensor.graph.basic import Constant, Variable

from platoon_ops._checks.gradients import Gradient, SuspectCost, takes_replicated
from platoon_ops._checks.summaries import Summary
from platoon_ops.sharding._lines import name_of
from platoon_ops.sharding._replicas import Unordered, fingerprint

Readings = Mapping[int, Any]  #: By world rank, the first rank's first.


class Call(NamedTuple):
    values: dict[Variable, Any]  #: The shared variables are among them, as they are afterwards.
    results: list[Any]
    before: dict[Variable, Summary]  #: Of the shared variables that are updated.
    after: dict[Variable, Summary]

    def start_of(self, x: Variable) -> Summary:
        return self.before[x] if x in self.before else Summary.of(self.values[x])


class Finding(NamedTuple):
    text: str
    where: str
    #: Whether the evidence is only that a parameter started as zeros, or the like, on all ranks.
    #: So does a block of a bias in a model that is split by hand.
    is_weak: bool = False


class Probe(Protocol):
    def read(self, call: Call) -> Any: ...

    def judge(self, readings: Readings) -> Finding | None: ...

    def starts_apart(self, readings: Readings) -> bool:
        """Whether the ranks have different parameters, as in a model that is split by hand."""


def _column(readings: Readings, index: int) -> dict[int, Summary]:
    return {rank: Summary(*reading[index]) for rank, reading in readings.items()}


def _odd_rank(summaries: dict[int, Summary], scale: float = 0.0) -> int | None:
    """A rank whose array differs from the first rank's."""
    first = next(iter(summaries.values()))
    return next((rank for rank, each in summaries.items() if first.differs(each, scale)), None)


@dataclass
class UpdateProbe:
    """Is a parameter the same on all ranks, before and after its update?"""

    parameter: Variable
    #: The parameter and its optimiser's state. Adam's first step has the same size whatever the
    #: gradient, so a difference may show only in its moments.
    state: list[Variable]
    is_averaged: bool  #: Whether its gradient is reduced over the group.
    is_shared: bool  #: Whether the marks say that it is one value.
    where: str

    def read(self, call: Call) -> list[Summary]:
        return [summaries[x] for x in self.state for summaries in (call.before, call.after)]

    def starts_apart(self, readings: Readings) -> bool:
        return _odd_rank(_column(readings, 0)) is not None

    def judge(self, readings: Readings) -> Finding | None:
        first, name = next(iter(readings)), name_of(self.parameter)
        if self.starts_apart(readings):
            rank = _odd_rank(_column(readings, 1))
            if rank is None or not self.is_averaged:
                return None
            return Finding(
                f"Ranks {first} and {rank} start from different values of {name}, and the function "
                f"at {self.where} gives both the same gradient, so they will never agree. Draw the "
                "initial values from one seed, or call training.broadcast_parameters first.",
                self.where,
            )
        for index, x in enumerate(self.state):
            before, after = _column(readings, 2 * index), _column(readings, 2 * index + 1)
            step = abs(after[first].projection - before[first].projection)
            rank = _odd_rank(after, step)
            if rank is None or _odd_rank(before) is not None:
                continue
            is_known = self.is_shared or self.is_averaged
            if is_known:
                cure = (
                    "Its gradient is the same on both, so something else in the update is not, "
                    "such as the learning rate, noise, or a norm over this rank's blocks, which "
                    "training.clip_by_global_norm replaces."
                )
            else:
                cure = (
                    "Average its gradient with training.average_gradients, or wrap it in "
                    "replicate(...) where it enters a rank's own work."
                )
            return Finding(
                f"Ranks {first} and {rank} hold {name} alike, but the function at {self.where} "
                f"updates {'it' if x is self.parameter else name_of(x)} differently on each, so "
                f"they drift apart. {cure} If that is meant, mark it with training.per_rank, or as "
                "a block with training.split.",
                self.where,
                is_weak=not is_known and _column(readings, 0)[first].is_uniform,
            )
        return None


@dataclass
class GradientProbe:
    """Is an output the same on all ranks, if it holds the gradients of parameters that are?"""

    index: int
    gradients: list[Gradient]
    is_shared: bool

    def read(self, call: Call) -> list[Summary]:
        starts = [call.start_of(gradient.parameter) for gradient in self.gradients]
        return [Summary.of(call.results[self.index]), *starts]

    def starts_apart(self, readings: Readings) -> bool:
        columns = (_column(readings, 1 + k) for k in range(len(self.gradients)))
        return any(_odd_rank(column) is not None for column in columns)

    def judge(self, readings: Readings) -> Finding | None:
        first, results = next(iter(readings)), _column(readings, 0)
        rank = _odd_rank(results, results[first].norm)
        if rank is None or self.starts_apart(readings):
            return None
        names = ", ".join(name_of(gradient.parameter) for gradient in self.gradients)
        where = self.gradients[0].where
        return Finding(
            f"Ranks {first} and {rank} have the same {names}, but the gradient from {where} "
            "differs between them: each has only its own term. Wrap a value that the ranks share "
            "in replicate(...) wherever it enters a rank's own work. If each rank has a block of "
            "its own, say so with parallel.from_block or training.split.",
            where,
            is_weak=not self.is_shared and _column(readings, 1)[first].is_uniform,
        )


@dataclass
class CostProbe:
    """Do all ranks have the same cost, which their gradients then count once for each of them?"""

    cost: SuspectCost

    def read(self, call: Call) -> int:
        leaves = self.cost.leaves
        values = [x.data if isinstance(x, Constant) else call.values[x] for x in leaves]
        return fingerprint(Unordered(values))

    def starts_apart(self, readings: Readings) -> bool:
        return False

    def judge(self, readings: Readings) -> Finding | None:
        if len(set(readings.values())) > 1:
            return None
        reason, size = self.cost.reason, len(self.cost.group)
        if takes_replicated(reason):
            cure = f"Pass replicated=True to {reason.op.exchange}."
        else:
            cure = "Use replicate(...) only where a shared value enters a rank's own work."
        return Finding(
            f"The gradient at {self.cost.where} mixes the two conventions: all {size} ranks have "
            f"the same cost, but {reason} is each rank's own, so what depends on it counts {size} "
            f"times. {cure}",
            self.cost.where,
        )
