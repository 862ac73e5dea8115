"""The questions that the ranks of a group answer together about a call of a function.

Each rank reads a few numbers, and the group's first rank then judges all of them.
"""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from pytensor.graph.basic import Constant, Variable
from pytensor.tensor.type import DenseTensorType

from channel.extend import CONNECTED_PARAMETERS
from platoon_ops._checks.gradients import BLOCK_ADVICE, Gradient, SuspectCost, takes_replicated
from platoon_ops._checks.summaries import Summary
from platoon_ops.ops.perform_op import is_float
from platoon_ops.sharding._annotations import MEANT_TO_DIFFER, spread_of
from platoon_ops.sharding._lines import name_of
from platoon_ops.sharding._replicas import Unordered, fingerprint

Readings = Mapping[int, Any]  #: By world rank, the first rank's first.


def is_array(x: Variable) -> bool:
    return isinstance(x.type, DenseTensorType) and is_float(x)


def is_comparable(x: Variable) -> bool:
    """Whether a variable is an array that nothing declares to be each rank's own."""
    is_own = spread_of(x) is not None or x in MEANT_TO_DIFFER or x in CONNECTED_PARAMETERS
    return is_array(x) and not is_own


class Call(NamedTuple):
    values: dict[Variable, Any]  #: The shared variables are among them, as they are afterwards.
    results: list[Any]
    updated: Container[Variable]
    before: dict[Variable, Summary]  #: Of the updated arrays that a probe reads.
    after: dict[Variable, Summary]

    def fingerprint(self, leaves: Iterable[Variable]) -> int:
        """A hash of the values that some inputs and constants had at the start of the call."""
        values = []
        for x in leaves:
            if x in self.before:
                values.append(self.before[x].projection)
            elif isinstance(x, Constant):
                values.append(x.data)
            elif x not in self.updated:
                values.append(self.values[x])
        return fingerprint(Unordered(values))


class Finding(NamedTuple):
    text: str
    where: str
    #: Whether the parameter is all zeros, as is a block of a bias in a model that is split by hand.
    is_weak: bool = False


class Probe(Protocol):
    @property
    def leaves(self) -> list[Variable]:
        """The inputs and constants that it reads."""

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


def _alike_ranks(summaries: dict[int, Summary]) -> list[list[int]]:
    """Sort the ranks into classes that have the same array."""
    classes: list[list[int]] = []
    for rank, summary in summaries.items():
        own = next((each for each in classes if not summaries[each[0]].differs(summary)), None)
        if own is None:
            classes.append([rank])
        else:
            own.append(rank)
    return classes


@dataclass
class UpdateProbe:
    """Is a parameter the same on all ranks, before and after its update?"""

    parameter: Variable
    #: The parameter and its optimiser's state. Adam's first step has the same size whatever the
    #: gradient, so a difference may show only in its moments.
    leaves: list[Variable]
    is_averaged: bool  #: Whether its gradient is reduced over the group.
    is_shared: bool  #: Whether the marks say that it is one value.
    has_gradient: bool  #: Whether the function computes that, and is not given it.
    where: str

    def read(self, call: Call) -> list[Summary]:
        return [summaries[x] for x in self.leaves for summaries in (call.before, call.after)]

    def starts_apart(self, readings: Readings) -> bool:
        return _odd_rank(_column(readings, 0)) is not None

    def judge(self, readings: Readings) -> Finding | None:
        classes = _alike_ranks(_column(readings, 0))
        if len(classes) > 1 and (self.is_averaged or self._takes_one_step(readings)):
            rank = _odd_rank(_column(readings, 1))
            return None if rank is None else self._different_starts(classes[0][0], rank)
        findings = (self._drift({rank: readings[rank] for rank in each}) for each in classes)
        return next(filter(None, findings), None)

    def _takes_one_step(self, readings: Readings) -> bool:
        """Whether all ranks move alike by a given gradient, as after an eager mean."""
        before, after = _column(readings, 0), _column(readings, 1)
        if self.has_gradient or not all(after[rank].differs(before[rank]) for rank in readings):
            return False
        steps = {
            rank: each._replace(projection=each.projection - before[rank].projection)
            for rank, each in after.items()
        }
        return _odd_rank(steps) is None

    def _different_starts(self, first: int, rank: int) -> Finding:
        return Finding(
            f"Ranks {first} and {rank} start from different values of {name_of(self.parameter)}, "
            f"and the function at {self.where} gives both the same gradient, so they will never "
            "agree. Draw the initial values from one seed, or call training.broadcast_parameters "
            f"first. {BLOCK_ADVICE}.",
            self.where,
        )

    def _drift(self, readings: Readings) -> Finding | None:
        """Look at ranks that have started with the same parameter."""
        first = next(iter(readings))
        for index, x in enumerate(self.leaves):
            before, after = _column(readings, 2 * index), _column(readings, 2 * index + 1)
            rank = _odd_rank(after, abs(after[first].projection - before[first].projection))
            if rank is None or _odd_rank(before) is not None:
                continue
            is_zero = not _column(readings, 0)[first].norm
            return Finding(
                f"Ranks {first} and {rank} hold {name_of(self.parameter)} alike, but the function "
                f"at {self.where} updates {'it' if x is self.parameter else name_of(x)} "
                f"differently on each, so they drift apart. {self._cure()} If that is meant, mark "
                "it with training.per_rank, or as a block with training.split.",
                self.where,
                is_weak=is_zero and not self.is_shared and not self.is_averaged,
            )
        return None

    def _cure(self) -> str:
        others = (
            "a learning rate, noise, or a norm over this rank's blocks, which "
            "training.clip_by_global_norm replaces"
        )
        if self.is_averaged:
            return f"Its gradient is averaged, so look for {others}."
        if self.is_shared:
            return f"Look for a use of it in a rank's own work that lacks replicate(...), {others}."
        return (
            "Update it with the result of training.average_gradients over these ranks, or wrap "
            "what they share in replicate(...) where it enters a rank's own work."
        )


@dataclass
class GradientProbe:
    """Is an output the same on all ranks, if its gradients' parameters and its other inputs are?"""

    index: int
    gradients: list[Gradient]
    leaves: list[Variable]
    is_shared: bool

    def read(self, call: Call) -> tuple[Summary, int, bool]:
        x = self.gradients[0].parameter
        is_zero = not call.before[x].norm if x in call.before else not np.any(call.values.get(x, 1))
        return Summary.of(call.results[self.index]), call.fingerprint(self.leaves), is_zero

    def starts_apart(self, readings: Readings) -> bool:
        return len({inputs for _, inputs, _ in readings.values()}) > 1

    def judge(self, readings: Readings) -> Finding | None:
        first, results = next(iter(readings)), _column(readings, 0)
        rank = _odd_rank(results, results[first].norm)
        if rank is None or self.starts_apart(readings):
            return None
        names = ", ".join(dict.fromkeys(name_of(each.parameter) for each in self.gradients))
        where = self.gradients[0].where
        return Finding(
            f"Ranks {first} and {rank} have the same {names}, but the gradient from {where} "
            "differs between them: each has only its own term. Wrap a value that the ranks share "
            "in replicate(...) wherever it enters a rank's own work, and sum the cost with "
            "replicated=True. If each rank has a value of its own, mark it with training.per_rank.",
            where,
            is_weak=not self.is_shared and readings[first][2],
        )


@dataclass
class CostProbe:
    """Do all ranks have the same cost, though the marks make a part of it each rank's own?"""

    cost: SuspectCost

    @property
    def leaves(self) -> list[Variable]:
        return list(self.cost.leaves)

    def read(self, call: Call) -> int:
        return call.fingerprint(self.leaves)

    def starts_apart(self, readings: Readings) -> bool:
        return False

    def judge(self, readings: Readings) -> Finding | None:
        if len(set(readings.values())) > 1:
            return None
        reason, size = self.cost.reason, len(self.cost.group)
        counts = f"{reason} is each rank's own, so what depends on it counts {size} times."
        if takes_replicated(reason):
            trouble = (
                f"{counts} Pass replicated=True to {reason.op.exchange}, in place of any division "
                f"by {size} that makes up for that."
            )
        elif reason.is_result:
            trouble = f"{counts} Use replicate(...) only where a value enters a rank's own work."
        else:
            trouble = (
                f"a value that they use alike also goes into {reason}, so each rank's gradient "
                "lacks the others' terms. Wrap it in replicate(...) where it enters that work."
            )
        return Finding(
            f"The gradient at {self.cost.where} mixes the two conventions: all {size} ranks have "
            f"the same cost, but {trouble}",
            self.cost.where,
        )
