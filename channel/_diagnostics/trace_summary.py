"""A timeline in a few lines of text: where the time went, and which rank held the others up."""

import statistics
from collections import Counter, defaultdict

import numpy as np

from channel._diagnostics.mismatch import name_ranks
from channel._diagnostics.trace_analysis import Timeline

_MOST_RANKS = 8
_MOST_OPS = 5

#: A straggler holds the others up for at least this part of the timeline, and for at least this
#: many times as long as the median of the other ranks does.
_STRAGGLER_SHARE, _STRAGGLER_FACTOR = 0.05, 2

#: For each rank, the nanoseconds that others lost to it, by the op in which they waited.
Delays = dict[int, Counter[str]]


def summary(timeline: Timeline, path: str) -> str:
    length = timeline.ended - timeline.began
    delays = _delays(timeline)
    lines = [
        f"platoon-ops: wrote {path}, a timeline of {len(timeline.records)} rank(s) over "
        f"{_seconds(length)} seconds.",
        *_rank_table(timeline, delays),
        *_op_table(timeline),
        *_caveats(timeline),
    ]
    if len(delays) > 1:
        lines.append(_verdict(delays, length))
    return "\n".join(lines)


def _seconds(nanoseconds: float) -> str:
    return f"{nanoseconds / 1e9:.4f}"


def _delays(timeline: Timeline) -> Delays:
    """Charge each wait to the rank that it was for, less the time in which that rank waited too.

    So a rank that only passes a delay on, as in a pipeline, is not blamed for it. Nor is one
    for the time after it has failed.
    """
    cutoff = (timeline.first_failed or timeline).ended
    waits = defaultdict(list)
    for calls in timeline.calls.values():
        for call in calls:
            waits[call.awaited].append(call)
    delays: Delays = {}
    for rank, own_calls in timeline.calls.items():
        # The time that this rank has waited so far is linear between these moments.
        moments, waited = [0], [0]
        for call in own_calls:
            moments += [call.began - timeline.began, call.ready - timeline.began]
            waited += [waited[-1], waited[-1] + call.ready - call.began]
        bounds = np.array([(call.began, call.ready) for call in waits[rank]], np.int64)
        bounds = bounds.reshape(-1, 2).clip(max=cutoff) - timeline.began
        lost = np.diff(bounds - np.interp(bounds, moments, waited)).ravel()
        delays[rank] = Counter()
        for call, nanoseconds in zip(waits[rank], lost.tolist(), strict=True):
            delays[rank][f"{call.title} at {call.where}"] += round(nanoseconds)
    return delays


def _rank_table(timeline: Timeline, delays: Delays) -> list[str]:
    shown = sorted(delays, key=lambda rank: -delays[rank].total())[:_MOST_RANKS]
    lines = ["  rank  computing    waiting   transfer  others lost"]
    for rank in sorted(shown):
        began, ended = timeline.extent(rank)
        waiting = sum(call.ready - call.began for call in timeline.calls[rank])
        transfer = sum(call.ended - call.ready for call in timeline.calls[rank])
        times = (ended - began - waiting - transfer, waiting, transfer)
        cells = "".join(f"{_seconds(each):>11}" for each in times)
        lines.append(f"{rank:6}{cells}{_seconds(delays[rank].total()):>13}")
    if len(delays) > len(shown):
        lines.append(f"  The others lost less to the {len(delays) - len(shown)} rank(s) left out.")
    return lines


def _op_table(timeline: Timeline) -> list[str]:
    """The ops that took longest, each summed over the ranks."""
    rows: defaultdict[tuple[str, str], list[int]] = defaultdict(lambda: [0, 0, 0])
    for calls in timeline.calls.values():
        for call in calls:
            row = rows[call.title, call.where]
            row[0] += call.ready - call.began
            row[1] += call.ended - call.ready
            row[2] += call.bytes
    longest = sorted(rows.items(), key=lambda item: -item[1][0] - item[1][1])[:_MOST_OPS]
    lines = [
        f"{_seconds(waiting):>11}{_seconds(transfer):>11}{size:16,}  {title} at {where}"
        for (title, where), (waiting, transfer, size) in longest
    ]
    return ["    waiting   transfer           bytes  of all ranks, in", *lines] if lines else []


def _caveats(timeline: Timeline) -> list[str]:
    records = timeline.records.values()
    lines = []
    if error := max(record.clock_error for record in records):
        lines.append(f"The hosts' clocks were set to rank 0's within {error / 1e3:.0f} us.")
    if timeline.began > timeline.origin:
        lines.append(
            f"The first {_seconds(timeline.began - timeline.origin)} s are left out. "
            "PLATOON_TRACE_LIMIT sets how many exchanges are kept."
        )
    if timeline.missing:
        lines.append(f"There was no answer from {name_ranks(timeline.missing)}.")
    if first := timeline.first_failed:
        lines.append(f"It ends with a failure on rank {first.rank}: {first.failure}")
    return lines


def _verdict(delays: Delays, length: int) -> str:
    rank, *others = sorted(delays, key=lambda rank: -delays[rank].total())
    lost = delays[rank].total()
    usual = statistics.median(delays[other].total() for other in others)
    if lost <= max(_STRAGGLER_SHARE * length, _STRAGGLER_FACTOR * usual):
        return "No rank is a straggler."
    ((op, most),) = delays[rank].most_common(1)
    return (
        f"The straggler is rank {rank}. The others waited {_seconds(lost)} s in all for it,\n"
        f"{_seconds(most)} s of that in {op}."
    )
