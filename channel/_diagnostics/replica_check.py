"""Checking that all ranks hold the same values, to rounding."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from channel._core.errors import PlatoonError
from channel._core.exchange import Purpose
from channel._core.kinds import Kind
from channel._diagnostics.labels import AxisLabels, run_with_labels
from channel._diagnostics.mismatch import name_ranks
from channel._runtime.callsites import CallSite
from channel._runtime.dispatch import run_collective

_PIECE = 1 << 16  #: Entries that are compared at a time, which bounds the memory that it takes.
#: Two numbers agree to rounding if their relative difference is within eps to this power.
_DIGITS = 0.6
#: How many times as large as a typical rounding error another one may be.
_SPREAD = 32

_VALUE_ADVICE = (
    "A replicated value must be the same on all ranks: use one seed, or broadcast it first."
)
_COTANGENT_ADVICE = (
    "This is the gradient of a replicated=True result, so the ranks use that result "
    "differently. Wrap it in replicate(...) where it enters a rank's own work."
)


def _deviation(array: np.ndarray, source: CallSite) -> float:
    """The largest difference from the first rank's array, or 0 if it is only rounding.

    Each entry is judged by its own magnitude. But one in which larger terms have cancelled keeps
    their rounding errors, so it may also differ by the array's *noise*. A large entry alone says
    nothing about that: ``[1e6, 0]`` is not ``[1e6, 10]``.
    """
    is_exact = array.dtype.kind in "biu"
    eps = 0.0 if is_exact else float(np.finfo(array.dtype).eps)
    tolerance = eps**_DIGITS
    wide = complex if array.dtype.kind == "c" else float  # No narrow type's difference overflows.
    largest = 0.0
    rounding = 0.0  # The largest difference between entries that agree to rounding.
    gap = 0.0  # The largest between those that do not.
    flat = array.reshape(-1)
    for at in range(0, flat.size, _PIECE):
        mine = flat[at : at + _PIECE]
        (first,) = run_collective(source, [mine])
        differs = (mine != first) & ~((mine != mine) & (first != first))
        with np.errstate(all="ignore"):
            magnitudes = np.abs(first.astype(wide))
            gaps = np.abs(mine[differs].astype(wide) - first[differs])
        magnitudes[~np.isfinite(magnitudes)] = 0
        gaps[np.isnan(gaps)] = np.inf
        if is_exact:
            gaps = np.maximum(gaps, 1)  # Large integers may be equal as floats.
        agree = gaps <= tolerance * magnitudes[differs]
        largest = max(largest, magnitudes.max())
        rounding = max(rounding, gaps[agree].max(initial=0))
        gap = max(gap, gaps[~agree].max(initial=0))
    # The entries that agree show how large rounding errors are. They may be equal by luck, so a
    # few last places of the largest pass too, as far as that is negligible beside 1.
    noise = max(_SPREAD * rounding, min(_SPREAD * eps * largest, tolerance))
    return gap if gap > min(noise, tolerance * largest) else 0.0


def compare_replicas(
    site: CallSite, arrays: Sequence[np.ndarray], labels: Sequence[AxisLabels] = ()
) -> None:
    """Raise on every rank of the call site's group unless their arrays are the same."""
    exchange = site.exchange

    def step(kind: Kind) -> CallSite:
        helper = replace(
            exchange,
            kind=kind,
            root=0,
            purpose=Purpose.REPLICA_CHECK,
            serves=exchange.signature,
            label=exchange.title,
        )
        return site.stand_in(helper)

    if site.size == 1 and site.rank == 0:
        return
    # The header of this barrier compares dtypes, shapes and labels.
    run_with_labels(step(Kind.BARRIER), labels, lambda at: run_collective(at, arrays, out=arrays))
    source = step(Kind.BROADCAST)
    mine = np.array([_deviation(array, source) for array in arrays])
    (gaps,) = run_collective(step(Kind.ALL_GATHER), [mine])
    for index, array in enumerate(arrays):
        if gaps[:, index].any():
            ranks = [site.ranks[rank] for rank in np.flatnonzero(gaps[:, index])]
            raise PlatoonError(
                f"{exchange}: value {index} ({array.dtype} {array.shape}) on {name_ranks(ranks)} "
                f"differs from that on rank {site.ranks[0]} by up to {gaps[:, index].max():.3g}. "
                + (_COTANGENT_ADVICE if exchange.derivative_order else _VALUE_ADVICE)
            )
