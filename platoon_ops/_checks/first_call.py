"""Choosing what to compare among the ranks around a function's first call, and comparing it."""

import functools
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.type import DenseTensorType

from channel.extend import (
    CONNECTED_PARAMETERS,
    Kind,
    ReduceOp,
    known_place,
    rank_and_size,
    running_comparisons,
    source_line,
)
from platoon_ops._checks.conventions import Ranks, covers, ranks_of
from platoon_ops._checks.dataflow import walk
from platoon_ops._checks.gradients import (
    PARAMETERS,
    Gradient,
    check_reduction,
    gradients_in,
    origins,
    rearranges,
    records_of,
    rescales,
)
from platoon_ops._checks.probes import Call, CostProbe, GradientProbe, Probe, Readings, UpdateProbe
from platoon_ops._checks.summaries import Summary
from platoon_ops._checks.warning import warn
from platoon_ops.ops.base import ExchangeOp
from platoon_ops.ops.messages import Recv, Send
from platoon_ops.ops.perform_op import is_float
from platoon_ops.sharding._annotations import MEANT_TO_DIFFER, spread_of

_MOST_IDLE_CALLS = 4  #: A warm-up that starts from a rate of 0 moves nothing in its first call.
_LATEST_SECONDS = 60  #: For so long, a rank that lacks another's readings looks after each call.


def _is_comparable(x: Variable) -> bool:
    """Whether a variable is an array that nothing declares to be each rank's own."""
    is_array = isinstance(x.type, DenseTensorType) and is_float(x)
    is_own = spread_of(x) is not None or x in MEANT_TO_DIFFER or x in CONNECTED_PARAMETERS
    return is_array and not is_own


def _is_exchanged(x: Variable) -> bool:
    return x.owner is not None and isinstance(x.owner.op, ExchangeOp)


def _sources_up_to_gradients(x: Variable) -> list[Variable]:
    return x.owner.inputs if x.owner and not records_of(x) else []


def _note_synchronised(updates: dict[Variable, Variable]) -> None:
    """Find the variables that travel themselves, as in a rule that averages parameters."""
    for y in filter(_is_exchanged, walk(updates.values(), _sources_up_to_gradients)):
        if y.owner.op.kind == Kind.ALL_REDUCE:
            sent = origins(y.owner.inputs[y.index], lambda op: isinstance(op, Elemwise))
            # A gradient may travel with its parameter's decay added.
            if not any(map(records_of, sent)):
                MEANT_TO_DIFFER.update(x for x in sent if x in updates)


class _Graph:
    """What a function's graph says about its parameters."""

    def __init__(
        self, inputs: list[Variable], outputs: list[Variable], updates: dict[Variable, Variable]
    ) -> None:
        self.inputs, self.outputs, self.updates = set(inputs), outputs, updates
        self.where = source_line()
        self.gradients: defaultdict[Variable, list[Gradient]] = defaultdict(list)
        self.reduced_in: defaultdict[Variable, set[Ranks]] = defaultdict(set)
        self.signatures: set[int] = set()  #: Of the exchanges.
        self.has_stages = False  #: Whether it is a stage of a pipeline, with weights of its own.
        for x in ancestors([*outputs, *updates.values()]):
            for record in records_of(x):
                self.gradients[record.parameter].append(record)
                self.reduced_in[record.parameter] |= record.averaged_in
            if _is_exchanged(x):
                self._note_exchange(x.owner.op, x)

    def _note_exchange(self, op: ExchangeOp, result: Variable) -> None:
        self.has_stages |= isinstance(op, Send | Recv)
        exchange = op.exchange
        self.signatures.add(exchange.signature)
        is_linear = exchange.reduce_op in (ReduceOp.SUM, ReduceOp.MEAN)
        if op.kind != Kind.ALL_REDUCE or exchange.derivative_order or not is_linear:
            return
        group = ranks_of(op)
        records = gradients_in(result.owner.inputs[result.index], rescales)
        unchecked = [record for record in records if group not in record.averaged_in]
        how = exchange.reduce_op.name.lower()
        check_reduction(unchecked, group, how, str(exchange), exchange.where)
        for record in records:
            self.reduced_in[record.parameter].add(group)

    def probes(self) -> Iterator[tuple[Ranks, Probe]]:
        for x in self.updates:
            if x in PARAMETERS and isinstance(x, SharedVariable) and _is_comparable(x):
                yield from self._update_probes(x)
        for index, output in enumerate(self.outputs):
            yield from self._gradient_probes(index, output)
        records = [record for each in self.gradients.values() for record in each]
        for cost in dict.fromkeys(cost for record in records for cost in record.suspect_costs):
            if all(isinstance(x, Constant) or x in self.inputs for x in cost.leaves):
                yield cost.group, CostProbe(cost)

    def _update_probes(self, x: Variable) -> Iterator[tuple[Ranks, Probe]]:
        def sources(y: Variable) -> list[Variable]:
            return [] if _is_exchanged(y) else _sources_up_to_gradients(y)

        read = walk([self.updates[x]], sources)
        if x not in read:
            return  # It is overwritten, which is no step of training.
        new_values = {new: old for old, new in self.updates.items()}
        state = dict.fromkeys([x, *(new_values.get(y, y) for y in read)])
        state_list = [
            y for y in state if y in self.updates and _is_comparable(y) and y.ndim == x.ndim
        ]
        shared_in = {group for record in self.gradients[x] for group in record.shared_in}
        groups = shared_in | self.reduced_in[x]
        if not self.reduced_in[x] and not self.has_stages:
            groups.add(tuple(range(rank_and_size()[1])))
        for group in sorted(groups):
            is_averaged = group in self.reduced_in[x]
            yield group, UpdateProbe(x, state_list, is_averaged, group in shared_in, self.where)

    def _gradient_probes(self, index: int, output: Variable) -> Iterator[tuple[Ranks, Probe]]:
        records = gradients_in(output, rearranges)
        parameters = [record.parameter for record in records]
        if not records or not all(x in self.inputs and _is_comparable(x) for x in parameters):
            return
        groups = set.intersection(*(each.shared_in | each.counts_once_in for each in records))
        for group in sorted(groups):
            # Whoever reduces the terms in the graph may well want to see them too.
            if not any(covers(each, group) for x in parameters for each in self.reduced_in[x]):
                is_shared = all(group in record.shared_in for record in records)
                yield group, GradientProbe(index, records, is_shared)


def plan_first_call(
    inputs: list[Variable], outputs: list[Variable], updates: dict[Variable, Variable]
) -> "FirstCall | None":
    """Check a function that is about to be compiled, and return what will check its first call."""
    if known_place() in (None, (0, 1)):
        return None
    _note_synchronised(updates)
    if not any(x in PARAMETERS for x in inputs):
        return None
    graph = _Graph(inputs, outputs, updates)
    probes = [(group, probe) for group, probe in graph.probes() if len(group) > 1]
    # One line may compile several functions, and some of them on one rank only.
    identity = graph.where, sorted(graph.signatures), len(inputs), len(outputs)
    return FirstCall(probes, identity) if probes else None


class FirstCall:
    def __init__(self, probes: list[tuple[Ranks, Probe]], identity: object) -> None:
        self._probes, self._identity = probes, identity
        self._before: dict[Variable, Summary] = {}
        self._calls = 0
        self._compared_at: float | None = None

    def _updated(self) -> list[Variable]:
        probes = [probe for _, probe in self._probes if isinstance(probe, UpdateProbe)]
        return list(dict.fromkeys(x for probe in probes for x in probe.state))

    def before_call(self, values: dict[Variable, Any]) -> None:
        # A mark or a rule may have come after the function was compiled.
        self._probes = [
            (group, probe)
            for group, probe in self._probes
            if not isinstance(probe, UpdateProbe) or _is_comparable(probe.parameter)
        ]
        self._before = {x: Summary.of(values[x]) for x in self._updated()}

    def after_call(self, values: dict[Variable, Any], results: list[Any]) -> bool:
        comparisons = running_comparisons()
        if comparisons is None:
            return False
        if self._compared_at is not None:
            return comparisons.poll() and time.monotonic() < self._compared_at + _LATEST_SECONDS
        after = {x: Summary.of(values[x]) for x in self._before}
        self._calls += 1
        is_idle = bool(after) and after == self._before and self._calls < _MOST_IDLE_CALLS
        by_group: defaultdict[Ranks, list[Probe]] = defaultdict(list)
        for group, probe in self._probes:
            by_group[group].append(probe)
        call = Call(values, results, self._before, after)
        for group, probes in sorted(by_group.items()):
            subject = self._identity, self._calls, [type(probe).__name__ for probe in probes]
            readings = [probe.read(call) for probe in probes]
            comparisons.compare(group, subject, readings, functools.partial(self._judge, probes))
        if is_idle:
            return True
        self._probes, self._compared_at = [], time.monotonic()
        return comparisons.poll()

    def _judge(self, probes: Sequence[Probe], table: dict[int, list[Any]]) -> None:
        columns: list[Readings] = [
            {rank: row[index] for rank, row in table.items()} for index in range(len(probes))
        ]
        if len(table) == 1:
            return
        pairs = list(zip(probes, columns, strict=True))
        is_split_by_hand = any(probe.starts_apart(readings) for probe, readings in pairs)
        for probe, readings in pairs:
            finding = probe.judge(readings)
            if finding and not (finding.is_weak and is_split_by_hand):
                warn(finding.text, finding.where)
                return
