"""Checking the labels of pandas and xarray objects, whose values travel by position.

A hash of the labels goes into a collective's header, so equal labels cost no exchange. Where the
hashes differ, the ranks' reports of the mismatch tell whether that is a mistake. If it is none, as
when one rank has a plain array, all ranks run the collective again without labels.

Neither library is imported here. If one of their objects is passed in, they are loaded already.
"""

import contextlib
import sys
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from channel._core.errors import PlatoonError
from channel._core.exchange import Exchange
from channel._core.kinds import Flow
from channel._core.util import digest, is_list
from channel._diagnostics.mismatch import Reports
from channel._runtime.callsites import CallSite

_SHOWN = 4  #: How many labels of an axis a message shows.
_ADVICE = (
    "Values are combined by position, so labels must agree. Use sort_index() or reindex(...) to "
    "give all ranks the same, or to_numpy() if position is what counts."
)

Result = TypeVar("Result")

#: Set by a caller that has itself run the collective once, and caught LabelsDifferHarmlessly.
FIRST_RUN_IS_OVER = ContextVar("first_run_is_over", default=False)


class LabelsDifferHarmlessly(PlatoonError):
    """Tells :func:`run_with_labels`, on all ranks of a group, to run the collective again."""


@dataclass(frozen=True)
class AxisLabels:
    """The labels of one axis of one array."""

    array: int  #: The array's position in the call.
    axis: int  #: The axis, or -1 for the names of an xarray object's dimensions.
    title: str  #: What a message calls them, such as "the columns".
    index: Any  #: A ``pandas.Index``.
    #: Whether the ranks may have other labels here. The same ones in another order are a mistake.
    may_differ: bool

    @property
    def is_default(self) -> bool:
        """Whether they only number the positions, as pandas does where it is given no labels."""
        return bool(self.index.equals(sys.modules["pandas"].RangeIndex(len(self.index))))

    def summary(self) -> dict[str, Any]:
        """What the other ranks need for a comparison and a message, in a form for JSON."""
        hashes = sys.modules["pandas"].util.hash_pandas_object(self.index).to_numpy()
        shown = [repr(label) for label in self.index[:_SHOWN].tolist()]
        if len(self.index) > _SHOWN:
            shown.append("...")
        return {
            "array": self.array,
            "axis": self.axis,
            "may_differ": self.may_differ,
            "sequence": zlib.crc32(np.ascontiguousarray(hashes).data),
            "set": int(hashes.sum()),
            "text": f"{self.title} [{', '.join(shown)}]",
        }


def _labelled_axes(x: Any) -> Iterator[tuple[int, str, Any]]:
    """The number, the title and the labels of each axis of ``x`` that has labels."""
    pandas, xarray = sys.modules["pandas"], sys.modules.get("xarray")
    if isinstance(x, pandas.Series | pandas.DataFrame):
        yield 0, "the index", x.index
        if x.ndim == 2:
            yield 1, "the columns", x.columns
    elif xarray is not None and isinstance(x, xarray.DataArray):
        yield -1, "the dimensions", pandas.Index(x.dims)
        for axis, name in enumerate(x.dims):
            if name in x.indexes:
                yield axis, f"the coordinate {name!r}", x.indexes[name]


def labels_of(exchange: Exchange, x: Any, along: int | None = None) -> list[AxisLabels]:
    """The labels to check in a collective of ``x``, whose blocks lie on the axis ``along``."""
    collective = exchange.collective
    if "pandas" not in sys.modules or collective.flow == Flow.ROOT_TO_ALL:
        return []  # In a broadcast or a scatter, only one rank's values count.
    items: Sequence[Any] = [x]
    added_axes = 0
    if is_list(x):
        items = x
    elif isinstance(x, list | tuple) and hasattr(x[0], "columns"):
        items, added_axes = x, 1  # DataFrames have no dtype, so NumPy stacks them into one array.
    labels = []
    for position, item in enumerate(items):
        if isinstance(item, np.ndarray):
            continue
        for axis, title, index in _labelled_axes(item):
            is_along = along is not None and axis == along % (item.ndim + added_axes) - added_axes
            if collective.joins and is_along and axis >= 0:
                continue  # Each rank brings its own stretch of this axis.
            # The rows that a gather stacks may be each rank's own share of a table.
            may_differ = axis == -1 or (collective.joins and along is None and axis == 0)
            if not (may_differ and exchange.started):  # A start cannot be run again.
                labels.append(AxisLabels(position, axis, title, index, may_differ))
    return labels


def run_with_labels(
    site: CallSite, labels: Sequence[AxisLabels], run: Callable[[CallSite], Result]
) -> Result:
    """Call ``run``, which runs a collective at the call site it is given, and check the labels.

    A rank that has no labels calls this too, because the others may have some.
    """
    first = site
    if labels:
        first = site.stand_in(site.exchange)
        first.labels = labels
        # Default labels stay out of the header, which then equals that of a plain array.
        named = [each for each in labels if not each.is_default]
        if hashes := [(each.array, each.axis, each.summary()["sequence"]) for each in named]:
            first.record.signature = digest(first.record.signature, hashes)
    first.can_repeat = not site.exchange.started
    if not FIRST_RUN_IS_OVER.get():
        with contextlib.suppress(LabelsDifferHarmlessly):
            return run(first)
    second = site.stand_in(site.exchange)
    # The repetition has a signature of its own, so that it can never meet another call.
    second.record.signature = digest(second.record.signature, "without labels")
    return run(second)


def _conflict(reports: Reports) -> str:
    """Describe the first two ranks whose labels disagree; empty if there are none."""
    axes = defaultdict(list)
    for rank, report in reports.items():
        for summary in report.labels:
            axes[summary["array"], summary["axis"]].append((rank, summary))
    for (array, _), summaries in axes.items():
        # Each rank is compared with the first rank, or with the first that has the same set.
        models: dict[int | None, tuple[int, dict[str, Any]]] = {}
        for rank, own in summaries:
            key = own["set"] if own["may_differ"] else None
            other, model = models.setdefault(key, (rank, own))
            if own["sequence"] != model["sequence"]:
                how = "are in another order" if own["set"] == model["set"] else "differ"
                which = f" of array {array}" if len(reports[rank].arrays) > 1 else ""
                return (
                    f"the labels{which} {how}: "
                    f"rank {other} has {model['text']}, rank {rank} has {own['text']}."
                )
    return ""


def label_error(site: CallSite, reports: Reports) -> PlatoonError | None:
    """The exception for a mismatch among ranks that agree on the call, if labels have a part."""
    labelled = [rank for rank, report in reports.items() if report.labels]
    signatures = {report.signature for report in reports.values()}
    if not labelled or len(signatures) > 1 or len(reports) < site.size:
        return None
    if conflict := _conflict(reports):
        return PlatoonError(f"{site.exchange}: {conflict} {_ADVICE}")
    if all(report.can_repeat for report in reports.values()):
        return LabelsDifferHarmlessly()
    if any(report.agreed != reports[labelled[0]].agreed for report in reports.values()):
        return None
    plain = [rank for rank in reports if rank not in labelled]
    if not plain:
        return None
    return PlatoonError(
        f"{site.exchange}: rank {labelled[0]} has labels, and rank {plain[0]} has none. {_ADVICE}"
    )
