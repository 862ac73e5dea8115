"""Matching the ranks' spans, to divide each rank's time into computing, waiting and transfer.

A rank *waits* from the start of a call until the last rank that it needs has arrived: the last
member of a collective, or the sender of a message. The rest of the call is *transfer*, and the
time between calls is *computing*.
"""

import base64
import ctypes
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from channel._core.abi import NOBODY, Phase, Span, Status

#: A message is known by the world ranks of its sender and its receiver, and by its number.
Message = tuple[int, int, int]


@dataclass
class RankRecord:
    """What one rank has recorded, in a form for JSON. Its times are on the common clock."""

    rank: int
    host: str
    began: int
    ended: int
    clock_error: int
    failure: str  #: What ended the trace, if it happened on this rank.
    dropped: int  #: How many spans the ring has overwritten.
    ops: list[tuple[int, str, str]]  #: Each counter's address, title and source line.
    teams: list[tuple[int, list[int]]]  #: Each team's identity and members.
    encoded_spans: str  #: The bytes of an array of spans, in Base64.

    def spans(self) -> list[Span]:
        data = base64.b64decode(self.encoded_spans)
        return list((Span * (len(data) // ctypes.sizeof(Span))).from_buffer_copy(data))


class Call(NamedTuple):
    """One call of the transports. It waits from ``began`` to ``ready``, and then transfers."""

    title: str
    where: str
    phase: Phase
    began: int
    ready: int
    ended: int
    bytes: int
    awaited: int  #: The rank that it waited for; NOBODY if there is none, or it is unknown.
    outcome: str  #: Empty, "failed" or "unfinished".
    background: tuple[int, int, int] | None  #: A started collective's own began, ready and ended.
    sent: Message | None
    received: Message | None


class Timeline:
    """The calls of all ranks that have handed in a record, in a stretch that all of them cover."""

    def __init__(self, records: Sequence[RankRecord], world_size: int) -> None:
        self.records = {record.rank: record for record in sorted(records, key=lambda r: r.rank)}
        self.missing = [rank for rank in range(world_size) if rank not in self.records]
        self.origin = self.began = min(record.began for record in records)
        self.ended = max(record.ended for record in records)
        failed = [record for record in records if record.failure]
        self.first_failed = min(failed, key=lambda record: record.ended, default=None)
        #: For each collective, when each member arrived, by its rank.
        self._arrivals: defaultdict[tuple[int, bool, int], dict[int, int]] = defaultdict(dict)
        self._sends: dict[Message, int] = {}  #: When each message's send began.
        for record in records:
            self._take_in(record)
        self._last_arrivals: dict[tuple[int, bool, int], tuple[int, int] | None] = {}
        self.calls = {rank: list(self._calls(record)) for rank, record in self.records.items()}

    def extent(self, rank: int) -> tuple[int, int]:
        """The beginning and the end of a rank's part."""
        began = max(self.records[rank].began, self.began)
        return began, max(self.records[rank].ended, began)

    def _take_in(self, record: RankRecord) -> None:
        teams, spans = dict(record.teams), record.spans()
        if record.dropped:
            self.began = max(self.began, spans[0].began if spans else record.ended)
        for span in spans:
            if span.turn and span.phase != Phase.WAIT:
                self._arrivals[_collective(span)][record.rank] = span.began
            elif span.sent:
                self._sends[record.rank, teams[span.team][span.dest], span.sent] = span.began

    def _last_arrival(self, span: Span, members: Sequence[int]) -> tuple[int, int] | None:
        """When a collective's last member arrived, and which it was; None if that is unknown."""
        key = _collective(span)
        if key not in self._last_arrivals:
            arrivals = self._arrivals[key]
            absent = [rank for rank in members if rank not in arrivals]
            last = None
            if not absent:
                last = max((moment, rank) for rank, moment in arrivals.items())
            elif not span.ended or span.status:  # It never came, as far as any record goes.
                last = self.ended, absent[0]
            self._last_arrivals[key] = last
        return self._last_arrivals[key]

    def _calls(self, record: RankRecord) -> Iterator[Call]:
        me, teams = record.rank, dict(record.teams)
        ops = {address: (title, where) for address, title, where in record.ops}
        spans = record.spans()
        for index, span in enumerate(spans):
            ended = span.ended or max(record.ended, span.began)
            if ended <= self.began:
                continue
            began, members = max(span.began, self.began), teams[span.team]
            arrival = None
            if span.turn and span.phase != Phase.START:
                arrival = self._last_arrival(span, members)
            elif span.source >= 0:
                arrival = self._arrival_of_message(me, members[span.source], spans, index)
            if arrival is None:  # All that is known is how long the transports were idle.
                arrival = span.began + span.waited if span.ended else ended, NOBODY
            moment, awaited = arrival
            ready = min(max(moment, began), ended)
            outcome = "" if span.status == Status.OK else "failed"
            yield Call(
                *ops[span.counter],
                phase=Phase(span.phase),
                began=began,
                ready=ready,
                ended=ended,
                bytes=span.bytes,
                awaited=awaited if ready > began and awaited != me else NOBODY,
                outcome=outcome if span.ended else "unfinished",
                background=self._background(span, moment if awaited != NOBODY else 0),
                sent=(me, members[span.dest], span.sent) if span.sent else None,
                received=(members[span.source], me, span.received) if span.received else None,
            )

    def _arrival_of_message(
        self, me: int, sender: int, spans: Sequence[Span], index: int
    ) -> tuple[int, int] | None:
        """When the message that ``spans[index]`` waits for was sent, and by whom."""
        if not spans[index].ended or spans[index].status == Status.RAISED:
            return self.ended, sender
        # A probe waits for the message that the receive after it takes.
        while spans[index].phase >= Phase.PROBE and index + 1 < len(spans):
            index += 1
        moment = self._sends.get((sender, me, spans[index].received))
        return None if moment is None else (moment, sender)

    def _background(self, span: Span, arrival: int) -> tuple[int, int, int] | None:
        if span.background_ended <= self.began:
            return None
        began, ended = max(span.background_began, self.began), span.background_ended
        return began, min(max(arrival, began), ended), ended


def _collective(span: Span) -> tuple[int, bool, int]:
    """What all members' spans of one collective share. Started ones are numbered apart."""
    return span.team, span.phase != Phase.WHOLE, span.turn
