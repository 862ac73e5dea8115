"""Putting a disagreement between ranks into words.

Headers are hashes, so they show only that the ranks disagree. Each rank then sends the others a
report of its call, and all of them compare the reports to find out how.
"""

import ctypes
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from channel._core import abi
from channel._core.abi import WORD
from channel._core.boxes import box_shape, read_box
from channel._core.errors import BACKWARD_ADVICE, PeerTypeError, PeerValueError, PlatoonError
from channel._core.exchange import Purpose
from channel._core.frames import Shape, read_frame, read_shapes, words_at
from channel._core.kinds import Flow, Kind
from channel._core.util import digest
from channel._runtime.callsites import CallSite

_SCAN_ADVICE = "Scan lengths must agree."
_UNUSED_ADVICE = (
    "All ranks of a group must run the same collectives in the same order. An exchange whose "
    "result a rank does not use drops out of its function: tie it in with consume."
)
_PEER_ERRORS = {"TypeError": PeerTypeError, "ValueError": PeerValueError}


@dataclass
class CallReport:
    """What one rank brought to a collective. It travels as JSON."""

    signature: int
    text: str  #: The exchange, with the user's line.
    purpose: int
    derivative_order: int
    ranks: list[int]
    arrays: list[Any]  #: The dtype and the shape of each.
    agreed: list[Any]  #: The same, without the axes on which ranks may differ.
    sizes: list[list[int]]
    shape_error: str  #: Why its arrays do not fit the group, if they do not.
    schedule: list[Any]  #: The signature, text and derivative order of its function's collectives.
    position: int
    boxes: int = 0  #: A hash of a redistribution's table.
    rejection: str = ""  #: The error that its arguments raised, if they did.
    labels: list[dict[str, Any]] = field(default_factory=list)  #: A summary for each labelled axis.
    can_repeat: bool = False


Reports = dict[int, CallReport]


def name_ranks(ranks: Sequence[int]) -> str:
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    if len(ranks) > 8:
        return f"ranks {', '.join(map(str, ranks[:6]))} and {len(ranks) - 6} more"
    return ", ".join(f"rank {rank}" for rank in ranks[:-1]) + f" and rank {ranks[-1]}"


def _show(arrays: Iterable[Sequence[Any]]) -> str:
    return " + ".join(f"{dtype} {tuple(shape)}" for dtype, shape in arrays) or "no array"


def _shape_error(site: CallSite, buffer: abi.Buffer, shape: Shape) -> str:
    """Why an array does not fit the group, which made the header invalid; or nothing."""
    collective = site.exchange.collective
    sizes = words_at(buffer.sizes, buffer.n_sizes) if buffer.sizes else None
    if sizes is not None and collective.splits and collective.joins:
        sizes = np.array_split(sizes, site.size)[site.rank].tolist()  # This rank's row.
    if sizes is not None and (len(sizes) != site.size or min(sizes) < 0):
        return f"has sizes {sizes}, where each of {site.size} rank(s) needs one of 0 or more"
    is_read = collective.flow != Flow.ROOT_TO_ALL or site.rank == site.exchange.root
    if buffer.length < 0 or not is_read:
        return ""
    if sizes is None:
        if buffer.length == site.size:
            return ""
        return f"has shape {shape}, but needs a row for each of {site.size} rank(s)"
    rows = sum(sizes) if collective.splits else sizes[site.rank]
    if buffer.length == rows:
        return ""
    return f"has length {buffer.length}, but sizes {sizes} need {rows}"


def describe_call(site: CallSite) -> CallReport:
    """This rank's report of a call that has no arrays."""
    exchange = site.exchange
    return CallReport(
        signature=exchange.signature,
        text=str(exchange),
        purpose=exchange.purpose,
        derivative_order=exchange.derivative_order,
        ranks=list(site.ranks),
        arrays=[],
        agreed=[],
        sizes=[],
        shape_error="",
        schedule=[(each.signature, str(each), each.derivative_order) for each in site.schedule],
        position=site.position,
        rejection=(exchange.name or "") if exchange.purpose == Purpose.REJECTION else "",
        labels=[each.summary() for each in site.labels],
        can_repeat=site.can_repeat,
    )


def report_call(site: CallSite, frame: int) -> CallReport:
    """This rank's report of the call with the frame at that address."""
    exchange = site.exchange
    arrays = read_frame(frame)
    if exchange.purpose == Purpose.GPU_HEADER:
        arrays = [(buffer, dtype, shape[:-1]) for buffer, dtype, shape in arrays]
    report = describe_call(site)
    for buffer, dtype, shape in arrays:
        if exchange.kind == Kind.REDISTRIBUTE:
            _add_redistribution(report, site, buffer, dtype, shape)
            continue
        report.arrays.append((dtype, shape))
        report.agreed.append([dtype, list(shape[1:] if buffer.length >= 0 else shape)])
        if buffer.sizes:
            report.sizes.append(words_at(buffer.sizes, buffer.n_sizes))
        report.shape_error = report.shape_error or _shape_error(site, buffer, shape)
    return report


def _add_redistribution(
    report: CallReport, site: CallSite, buffer: abi.Buffer, dtype: str, shape: Shape
) -> None:
    """Report the whole tensor's shape, since the blocks' shapes differ by design."""
    table, side = words_at(buffer.sizes, buffer.n_sizes), site.exchange.side
    ndim = table[0]
    boxes = [read_box(table, ndim, site.size, side, rank) for rank in range(site.size)]
    whole = [max(box[axis][1] for box in boxes) for axis in range(ndim)]
    report.arrays.append((dtype, (*whole, *shape[ndim:])))
    report.agreed = report.arrays
    report.boxes = digest(table)
    wanted = box_shape(table, ndim, site.size, side, site.rank)
    if shape[:ndim] != wanted:
        report.shape_error = (
            f"has a block of shape {shape}, where its place in the tensor has {wanted}"
        )


def _sides(
    reports: Reports, key: Callable[[CallReport], object], say: Callable[[CallReport], str]
) -> str:
    """One clause for each side of a disagreement on ``key``; empty if all ranks agree on it."""
    sides = defaultdict(list)
    for rank, report in reports.items():
        sides[json.dumps(key(report))].append(rank)
    if len(sides) < 2:
        return ""
    clauses = []
    for first, *others in sides.values():
        more = f" (and {len(others)} more)" if others else ""
        clauses.append(f"rank {first}{more} {say(reports[first])}")
    return ", ".join(clauses)


def _schedule_difference(reports: Reports) -> str:
    """How the compiled functions differ, among the ranks that are in one."""
    compiled = {rank: report for rank, report in reports.items() if report.schedule}
    longest = max((len(report.schedule) for report in compiled.values()), default=0)
    for index in range(longest):

        def entry(report: CallReport, index: int = index) -> Sequence[Any]:
            return report.schedule[index] if index < len(report.schedule) else (None, "none", 0)

        if text := _sides(compiled, lambda r: entry(r)[0], lambda r: f"has {entry(r)[1]}"):
            backward = any(entry(report)[2] for report in compiled.values())
            advice = BACKWARD_ADVICE if backward else _UNUSED_ADVICE
            return f"The ranks' functions differ at collective {index + 1}: {text}. {advice}"
    if text := _sides(compiled, lambda r: r.position, lambda r: f"is at number {r.position + 1}"):
        return f"The ranks are at different collectives of one function: {text}."
    return ""


def explain_mismatch(site: CallSite, reports: Reports) -> str:
    """The message for headers that disagree. It names the first difference, from coarse to fine."""
    head = f"{site.exchange}:"
    if text := _sides(reports, lambda r: r.ranks, lambda r: f"is in the group {r.ranks}"):
        return f"{head} {text}. Groups must agree."
    if rejected := [rank for rank, report in reports.items() if report.rejection]:
        cause = reports[rejected[0]].rejection
        return f"{head} the call failed on {name_ranks(rejected)}, with {cause}"
    if text := _sides(reports, lambda r: r.signature, lambda r: f"is in {r.text}"):
        if any(report.purpose == Purpose.END_OF_SCAN for report in reports.values()):
            return f"{head} {text}. {_SCAN_ADVICE}"
        if len({report.derivative_order for report in reports.values()}) > 1:
            return f"{head} {text}. {BACKWARD_ADVICE}"
        return f"{head} {text}. Ops, roots and names must agree."
    for rank, report in reports.items():
        if report.shape_error:
            return f"{head} rank {rank} {report.shape_error}."
    if text := _sides(reports, lambda r: r.agreed, lambda r: f"has {_show(r.arrays)}"):
        dtypes = {tuple(dtype for dtype, _ in report.arrays) for report in reports.values()}
        return f"{head} {text}. {'Dtypes and shapes' if len(dtypes) > 1 else 'Shapes'} must agree."
    if text := _sides(reports, lambda r: r.sizes, lambda r: f"has sizes {r.sizes}"):
        return f"{head} {text}. Sizes must agree."
    if text := _sides(reports, lambda r: r.boxes, lambda _: "has its own blocks"):
        return f"{head} {text}. Partitions, shapes and widths must agree."
    if text := _schedule_difference(reports):
        return f"{head} {text}"
    silent = [rank for rank in site.ranks if rank not in reports]
    return f"{head} the ranks disagree, and {name_ranks(silent or site.ranks)} did not say how."


def mismatch_error(site: CallSite, reports: Reports) -> PlatoonError:
    """The exception for headers that disagree. One for a bad argument has that error's class."""
    cause = next((report.rejection for report in reports.values() if report.rejection), "")
    kind = _PEER_ERRORS.get(cause.partition(":")[0], PlatoonError)
    return kind(explain_mismatch(site, reports))


def explain_message(site: CallSite, frame: int, message: int, me: int) -> str:
    """The message for a ``recv`` that met something else than it expected.

    ``frame`` is the address of the call's frame, and ``message`` that of an UnexpectedMessage.
    """
    exchange = site.exchange
    sender = abi.UnexpectedMessage.from_address(message).sender
    envelope = abi.Envelope.from_address(message + ctypes.sizeof(abi.UnexpectedMessage))
    shapes = ctypes.addressof(envelope) + ctypes.sizeof(envelope)
    name = ctypes.string_at(shapes + envelope.shape_words * WORD, envelope.name_bytes).decode()
    head = f"{exchange}: rank {sender} sent"
    if envelope.purpose != exchange.purpose:
        done, going = (sender, me) if envelope.purpose == Purpose.END_OF_SCAN else (me, sender)
        return f"{exchange}: rank {done} has left a scan before rank {going}. {_SCAN_ADVICE}"
    if (name or None) != exchange.name:
        return (
            f"{head} name={name or None!r}, rank {me} expects {exchange.name!r}. Names must agree."
        )
    if envelope.reference != abi.Frame.from_address(frame).received:
        return f"{head} the derivative of another message than rank {me}'s. {BACKWARD_ADVICE}"
    sent = read_shapes(words_at(shapes, envelope.shape_words))
    wanted = [(dtype, shape) for _, dtype, shape in read_frame(frame)]
    return (
        f"{head} {_show(sent)}, rank {me} expects {_show(wanted)}. Dtypes and shapes must agree; "
        "dynamic_shape=True takes any shape with the same number of dimensions."
    )
