"""Writing a timeline as JSON in the Trace Event Format, which Perfetto opens.

Each rank is a process, with a thread for the program and one for its started collectives. A call
is a slice, and its waiting and its transfer are slices within it.
"""

import functools
import json
from collections.abc import Iterator

from channel._core.abi import NOBODY, Phase
from channel._diagnostics.trace_analysis import Call, Message, Timeline

_PREFIXES = {Phase.WAIT: "wait for ", Phase.PROBE: "probe for ", Phase.PEEK: "probe for "}


def write_timeline(timeline: Timeline, path: str) -> None:
    with open(path, "w") as file:
        file.write('{"displayTimeUnit":"ns","traceEvents":[')
        separator = "\n"
        for event in _Events(timeline):
            file.write(separator + event)
            separator = ",\n"
        file.write("\n]}\n")


class _Events:
    """The text of each event. For the many slices, ``json.dumps`` would take far longer."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._quote = functools.cache(json.dumps)
        calls = [call for each in timeline.calls.values() for call in each]
        with_both_ends = {call.sent for call in calls} & {call.received for call in calls} - {None}
        self._arrows: dict[Message | None, int] = {
            message: number for number, message in enumerate(with_both_ends, 1)
        }

    def __iter__(self) -> Iterator[str]:
        for rank, record in self._timeline.records.items():
            # Perfetto takes the id 0 for the kernel's idle task, and wants no thread id twice.
            pid, background_tid = 2 * rank + 1, 2 * rank + 2
            program, background = (f'"pid":{pid},"tid":{tid}' for tid in (pid, background_tid))
            calls = self._timeline.calls[rank]
            yield _metadata(program, "process_name", name=f"rank {rank} on {record.host}")
            yield _metadata(program, "process_sort_index", sort_index=rank)
            yield _metadata(program, "thread_name", name="program")
            if any(call.background for call in calls):
                yield _metadata(background, "thread_name", name="started collectives")
            moment, ended = self._timeline.extent(rank)
            for call in calls:
                yield from self._activity(program, "computing", moment, call.began)
                name = _PREFIXES.get(call.phase, "") + call.title
                yield from self._call(program, name, call, call.began, call.ready, call.ended)
                yield from self._ends_of_arrows(program, call)
                if call.background:
                    yield from self._call(background, call.title, call, *call.background)
                moment = call.ended
            yield from self._activity(program, "computing", moment, ended)

    def _time(self, moment: int) -> str:
        return f'"ts":{(moment - self._timeline.origin) / 1e3:.3f}'

    def _extent(self, began: int, ended: int) -> str:
        return f'"ph":"X",{self._time(began)},"dur":{(ended - began) / 1e3:.3f}'

    def _activity(self, thread: str, name: str, began: int, ended: int) -> Iterator[str]:
        if ended > began:
            yield f'{{{thread},{self._extent(began, ended)},"name":"{name}"}}'

    def _call(
        self, thread: str, name: str, call: Call, began: int, ready: int, ended: int
    ) -> Iterator[str]:
        args = f'"line":{self._quote(call.where)},"bytes":{call.bytes}'
        if call.awaited != NOBODY:
            args += f',"waited_for_rank":{call.awaited}'
        if call.outcome:
            args += f',"outcome":"{call.outcome}"'
        text = f'"cat":"exchange","name":{self._quote(name)},"args":{{{args}}}'
        yield f"{{{thread},{self._extent(began, ended)},{text}}}"
        yield from self._activity(thread, "waiting", began, ready)
        yield from self._activity(thread, "transfer", ready, ended)

    def _ends_of_arrows(self, thread: str, call: Call) -> Iterator[str]:
        """A flow event belongs to the slice around it, so these lie just inside the call."""
        for message, kind, moment in (
            (call.sent, '"ph":"s"', call.began + 1),
            (call.received, '"ph":"f","bp":"e"', call.ended - 1),
        ):
            if number := self._arrows.get(message):
                text = f'"cat":"message","name":"message","id":{number}'
                yield f"{{{thread},{kind},{self._time(moment)},{text}}}"


def _metadata(thread: str, kind: str, /, **args: object) -> str:
    return f'{{{thread},"ph":"M","name":"{kind}","args":{json.dumps(args)}}}'
