"""Choosing what to compare among the ranks around a function's first call."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

import pytensor.scalar as ps
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.op import Op
from pytensor.graph.traversal import ancestors
from pytensor.tensor.elemwise import Elemwise

from channel.extend import (
    Kind,
    ReduceOp,
    digest,
    known_place,
    rank_and_size,
    source_line,
)
from platoon_ops._checks.alike import deciding_leaves
from platoon_ops._checks.comparing import FirstCall
from platoon_ops._checks.conventions import Ranks, covers, ranks_of
from platoon_ops._checks.dataflow import reached, walk
from platoon_ops._checks.gradients import (
    PARAMETERS,
    Gradient,
    check_reduction,
    gradients_in,
    note_sum_of,
    origins,
    rearranges,
    records_of,
    rescales,
)
from platoon_ops._checks.probes import (
    CostProbe,
    GradientProbe,
    Probe,
    UpdateProbe,
    is_array,
    is_comparable,
)
from platoon_ops._compat.pytensor import is_lazy
from platoon_ops.ops.base import ExchangeOp
from platoon_ops.ops.consume import Consume
from platoon_ops.ops.messages import Recv, Send
from platoon_ops.ops.reductions import AllReduce
from platoon_ops.sharding._annotations import MEANT_TO_DIFFER

#: How many functions have had each hash of their exchanges.
_times_compiled: Counter[int] = Counter()


def _is_exchanged(x: Variable) -> bool:
    return x.owner is not None and isinstance(x.owner.op, ExchangeOp)


def _sources_up_to_gradients(x: Variable) -> list[Variable]:
    return x.owner.inputs if x.owner and not records_of(x) else []


def _sources_of_value(x: Variable) -> list[Variable]:
    sources = [] if _is_exchanged(x) else _sources_up_to_gradients(x)
    return sources[:1] if sources and isinstance(x.owner.op, Consume) else sources


def _agreeing_groups(record: Gradient) -> set[Ranks]:
    """The groups in which the ranks should get the same gradient for the same parameter."""
    return record.shared_in | record.counts_once_in | record.reduced_costs.keys()


def _selects(op: Op) -> bool:
    return rearranges(op) or is_lazy(op) or isinstance(getattr(op, "scalar_op", None), ps.Switch)


def _note_synchronised(updates: dict[Variable, Variable]) -> None:
    """Find the variables that travel themselves, as in a rule that averages parameters."""
    for y in filter(_is_exchanged, walk(updates.values(), _sources_up_to_gradients)):
        if y.owner.op.kind != Kind.ALL_REDUCE:
            continue
        sent = origins(
            y.owner.inputs[y.index], lambda op: rearranges(op) or isinstance(op, Elemwise)
        )
        has_gradient = any(map(records_of, sent))
        for x in sent:
            # Beside a gradient, it may be only its weight decay, unless the result replaces it.
            if x in updates and (not has_gradient or y in origins(updates[x], _selects)):
                MEANT_TO_DIFFER.add(x)


def _rescales_or_sums(op: Op) -> bool:
    return rescales(op) or isinstance(op, AllReduce)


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
        self._variables = list(ancestors([*outputs, *updates.values()]))
        for x in self._variables:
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
        sent = result.owner.inputs[result.index]
        unchecked = [each for each in gradients_in(sent, rescales) if group not in each.checked_in]
        how = exchange.reduce_op.name.lower()
        check_reduction(unchecked, group, how, str(exchange), exchange.where)
        for record in gradients_in(sent, _rescales_or_sums):
            self.reduced_in[record.parameter].add(group)

    def probes(self) -> Iterator[tuple[Ranks, Probe]]:
        for x in self.updates:
            if x in PARAMETERS and isinstance(x, SharedVariable) and is_comparable(x):
                yield from self._update_probes(x)
        records = [record for each in self.gradients.values() for record in each]
        for group in sorted({group for record in records for group in _agreeing_groups(record)}):
            yield from ((group, probe) for probe in self._gradient_probes(group))
        for cost in dict.fromkeys(cost for record in records for cost in record.suspect_costs):
            if self._has_values(cost.leaves):
                yield cost.group, CostProbe(cost)

    def _has_values(self, leaves: Iterable[Variable]) -> bool:
        """It lacks those of the variables that ``givens`` has replaced."""
        return all(isinstance(x, Constant) or x in self.inputs for x in leaves)

    def _update_probes(self, x: Variable) -> Iterator[tuple[Ranks, Probe]]:
        def sources(y: Variable) -> list[Variable]:
            return [] if _is_exchanged(y) else _sources_up_to_gradients(y)

        read = walk([self.updates[x]], sources)
        if x not in read:
            return  # It is overwritten, which is no step of training.
        new_values = {new: old for old, new in self.updates.items()}
        state = dict.fromkeys([x, *(new_values.get(y, y) for y in read)])
        state_list = [
            y for y in state if y in self.updates and is_comparable(y) and y.ndim == x.ndim
        ]
        shared_in = {group for record in self.gradients[x] for group in record.shared_in}
        groups = shared_in | self.reduced_in[x]
        if not self.has_stages:
            groups.add(tuple(range(rank_and_size()[1])))
        for group in sorted(groups):
            flags = group in self.reduced_in[x], group in shared_in, bool(self.gradients[x])
            yield group, UpdateProbe(x, state_list, *flags, self.where)

    def _gradient_probes(self, group: Ranks) -> Iterator[Probe]:
        """Probe the outputs that depend on gradients, if all of those should agree in a group."""

        def should_agree(record: Gradient) -> bool:
            x = record.parameter
            # Whoever reduces the terms in the graph may well want to see them too.
            is_reduced = any(covers(each, group) for each in self.reduced_in[x])
            return group in _agreeing_groups(record) and is_comparable(x) and not is_reduced

        gradients = {x for x in self._variables if x.owner and records_of(x)}
        steps = ((source, x) for x in self._variables if x.owner for source in x.owner.inputs)
        dependent = reached(gradients, steps)
        for index, output in enumerate(self.outputs):
            if output not in dependent or not is_array(output):
                continue
            records = [each for x in walk([output], _sources_of_value) for each in records_of(x)]
            if not records or not all(map(should_agree, records)):
                continue
            starts = [output, *(record.parameter for record in records)]
            starts += [x for record in records for x in record.reduced_costs.get(group, ())]
            leaves = deciding_leaves(starts, group, ignored=gradients)
            if leaves is not None and self._has_values(leaves):
                is_shared = all(group in record.shared_in for record in records)
                yield GradientProbe(index, records, leaves, is_shared)


def plan_first_call(
    inputs: list[Variable], outputs: list[Variable], updates: dict[Variable, Variable]
) -> FirstCall | None:
    """Check a function that is about to be compiled, and return what will check its first call."""
    if known_place() in (None, (0, 1)):
        return None
    _note_synchronised(updates)
    for x, new in updates.items():
        if x not in PARAMETERS:
            note_sum_of(x, new)
    graph = _Graph(inputs, outputs, updates)
    probes = [(group, probe) for group, probe in graph.probes() if len(group) > 1]
    identity: object = graph.where
    if graph.signatures:
        # Ranks that exchange data compile the same functions, though perhaps on different lines.
        # Those without probes count too, since another rank's graph may have some.
        signatures = digest(sorted(graph.signatures))
        _times_compiled[signatures] += 1
        identity = signatures, _times_compiled[signatures]
    return FirstCall(probes, identity, set(updates)) if probes else None
