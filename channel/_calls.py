"""Calling the native transports with NumPy arrays."""

import array
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from channel._engine import load_engine
from channel._exchange import JOINING, SPLITTING
from channel._explain import read_layout
from channel._records import DTYPES, NOBODY, SCRATCH_BYTES, WORD, Kind, Phase
from channel._sites import Site

_CODES = {np.dtype(name): code for code, name in enumerate(DTYPES)}
_CALL_WORDS, _PART_WORDS = 6, 7
_LONGEST_LAYOUT = SCRATCH_BYTES // 2 // WORD - 1000  #: Words; the rest is for the envelope.

Shape = tuple[int, ...]


class Route(NamedTuple):
    """Where a message went and came from, and the numbers of the two messages."""

    dest: int
    source: int
    sent: int = 0
    received: int = 0


def _address(x: np.ndarray) -> int:
    return x.__array_interface__["data"][0]


def _run(
    site: Site, route: Route, parts: list[int], layout: list[int], phase: Phase
) -> array.array:
    frame = array.array("q", [len(parts) // _PART_WORDS, len(layout), *route, *parts, *layout])
    load_engine().run(site.address, frame.buffer_info()[0], phase)
    return frame


def result_shape(site: Site, shape: Shape, sizes: np.ndarray | None) -> Shape:
    """The shape of a collective's result on this rank. ``sizes`` counts each rank's rows."""
    kind = site.exchange.kind
    core = shape[1:] if kind in SPLITTING or sizes is not None else shape
    if kind == Kind.GATHER and site.rank != site.exchange.root:
        return (0, *core)
    if kind in JOINING:
        return (site.size if sizes is None else max(0, int(sizes.sum())), *core)
    if sizes is not None:
        return (max(0, int(sizes[site.rank])) if site.rank < len(sizes) else 0, *core)
    return core


def run_collective(
    site: Site,
    arrays: Sequence[np.ndarray],
    sizes: Sequence[np.ndarray] | None = None,
    out: Sequence[np.ndarray] | None = None,
    phase: Phase = Phase.WHOLE,
) -> list[np.ndarray]:
    """Run a collective. Arrays in ``out`` are contiguous, and are their inputs or apart."""
    kind = site.exchange.kind
    results, alive, parts, layout = [], [], [], []
    for index, x in enumerate(arrays):
        src = np.asarray(x, order="C") if phase != Phase.WAIT else x
        rows = None if sizes is None else np.ascontiguousarray(sizes[index], np.int64)
        if out is not None:
            dst = out[index]
        elif phase == Phase.START or (src is not x and kind in (Kind.ALL_REDUCE, Kind.BROADCAST)):
            dst = src
        else:
            dst = np.empty(result_shape(site, x.shape, rows), x.dtype)
        has_rows = kind in SPLITTING or rows is not None
        core = x.shape[has_rows:]
        code = _CODES[x.dtype]
        parts += [_address(src), _address(dst), math.prod(core) * x.itemsize, code]
        parts += [x.shape[0] if has_rows else -1]
        parts += [0, 0] if rows is None else [_address(rows), len(rows)]
        layout += [code, len(core), *core]
        alive.append((src, rows))
        results.append(dst)
    _run(site, Route(NOBODY, NOBODY), parts, layout, phase)
    return results


def _message_words(
    sent: Sequence[np.ndarray], received: Sequence[np.ndarray] | None
) -> tuple[list[int], list[int]]:
    parts, layout = [], []
    for index, x in enumerate(sent):
        dst = 0 if received is None else _address(received[index])
        parts += [_address(x), dst, x.nbytes, _CODES[x.dtype], -1, 0, 0]
        layout += [_CODES[x.dtype], x.ndim, *x.shape]
    if len(layout) > _LONGEST_LAYOUT:
        raise ValueError(f"{len(sent)} arrays are too many for one message. Stack them.")
    return parts, layout


def run_message(
    site: Site, arrays: Sequence[np.ndarray], route: Route, *, receives: bool, dynamic: bool = False
) -> tuple[list[np.ndarray], Route]:
    """Send ``arrays``, receive their like, or both. From nobody come zeros."""
    if route.dest != NOBODY:
        arrays = [np.asarray(x, order="C") for x in arrays]
    if dynamic and route.source != NOBODY:
        parts, layout = _message_words(arrays, None)
        frame = _run(site, route, parts, layout, Phase.PROBE)
        probed = Route(*frame[2:_CALL_WORDS])
        found = read_layout(frame[_CALL_WORDS + len(parts) :].tolist())
        arrays = [np.empty(shape, x.dtype) for x, (_, shape) in zip(arrays, found, strict=True)]
        rest = probed._replace(dest=NOBODY)
        frame = _run(site, rest, *_message_words(arrays, arrays), Phase.WHOLE)
        return arrays, Route(*frame[2:_CALL_WORDS])._replace(dest=route.dest)
    results = [np.empty(x.shape, x.dtype) for x in arrays] if receives else None
    frame = _run(site, route, *_message_words(arrays, results), Phase.WHOLE)
    return results or list(arrays), Route(*frame[2:_CALL_WORDS])
