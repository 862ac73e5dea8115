"""Reading the probes around a function's first call, and having the readings judged."""

import functools
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from pytensor.graph.basic import Variable

from channel.extend import running_comparisons
from platoon_ops._checks.conventions import Ranks
from platoon_ops._checks.probes import Call, Probe, Readings, UpdateProbe, is_array, is_comparable
from platoon_ops._checks.summaries import Summary
from platoon_ops._checks.warning import warn

_MOST_IDLE_CALLS = 4  #: A warm-up that starts from a rate of 0 moves nothing in its first call.
_LATEST_SECONDS = 60  #: For so long, a rank that lacks another's readings looks after each call.


class FirstCall:
    """The observer of one function. ``identity`` tells it from others, alike on all ranks."""

    def __init__(
        self, probes: list[tuple[Ranks, Probe]], identity: object, updated: set[Variable]
    ) -> None:
        self._probes, self._identity, self._updated = probes, identity, updated
        self._before: dict[Variable, Summary] = {}
        self._calls = 0
        self._keys: list[tuple[int, int]] = []
        self._deadline: float | None = None

    def before_call(self, values: dict[Variable, Any]) -> None:
        # A mark or a rule may have come after the function was compiled.
        self._probes = [
            (group, probe)
            for group, probe in self._probes
            if not isinstance(probe, UpdateProbe) or is_comparable(probe.parameter)
        ]
        read = {x for _, probe in self._probes for x in probe.leaves}
        self._before = {x: Summary.of(values[x]) for x in read & self._updated if is_array(x)}

    def after_call(self, values: dict[Variable, Any], results: list[Any]) -> bool:
        comparisons = running_comparisons()
        if comparisons is None:
            return False
        if self._deadline is None:
            self._calls += 1
            after = {x: Summary.of(values[x]) for x in self._before}
            call = Call(values, results, self._updated, self._before, after)
            by_group: defaultdict[Ranks, list[Probe]] = defaultdict(list)
            for group, probe in self._probes:
                by_group[group].append(probe)
            for group, probes in sorted(by_group.items()):
                readings = [probe.read(call) for probe in probes]
                subject = self._identity, self._calls, list(map(_form, probes))
                judge = functools.partial(_judge, probes)
                self._keys.append(comparisons.compare(group, subject, readings, judge))
            is_idle = after and not any(after[x].differs(self._before[x]) for x in after)
            if is_idle and self._calls < _MOST_IDLE_CALLS:
                return True
            self._probes, self._deadline = [], time.monotonic() + _LATEST_SECONDS
        return any(map(comparisons.is_open, self._keys)) and time.monotonic() < self._deadline


def _form(probe: Probe) -> object:
    """What must agree between the ranks for a probe's readings to be comparable."""
    return len(probe.leaves) if isinstance(probe, UpdateProbe) else type(probe).__name__


def _judge(probes: Sequence[Probe], table: dict[int, list[Any]]) -> None:
    """Warn of the first finding. ``table`` has each rank's readings."""
    if len(table) == 1:
        return
    columns: list[Readings] = [
        {rank: row[index] for rank, row in table.items()} for index in range(len(probes))
    ]
    pairs = list(zip(probes, columns, strict=True))
    is_split_by_hand = any(probe.starts_apart(readings) for probe, readings in pairs)
    for probe, readings in pairs:
        finding = probe.judge(readings)
        if finding and not (finding.is_weak and is_split_by_hand):
            warn(finding.text, finding.where)
            return
