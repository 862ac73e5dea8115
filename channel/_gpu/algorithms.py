"""Collectives on device arrays, built from a transport's point-to-point transfers.

The code uses only functions that NumPy and CuPy share, and ``xp`` is whichever module the arrays
belong to. An all-reduce is a reduce-scatter followed by an all-gather. Each rank reduces one slice,
in rank order, so all ranks get the same bits and a NaN reaches everyone.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from channel._core.exchange import Exchange
from channel._core.kinds import Flow, Kind, ReduceOp, sender_range, sizes_strides
from channel._core.util import even_sizes
from channel._runtime.callsites import CallSite

Transfers = Sequence[tuple[int, Any]]  #: Pairs of a rank of the group and a contiguous array.

_UFUNCS = {ReduceOp.PROD: "multiply", ReduceOp.MAX: "maximum", ReduceOp.MIN: "minimum"}


class DeviceTransport(Protocol):
    """The interface of a library that moves device arrays between ranks, such as NCCL."""

    def transfer(self, sends: Transfers, receives: Transfers) -> None:
        """Do all of these sends and receives, in whichever order does not deadlock."""

    def sum(self, x: Any, out: Any) -> bool:
        """Sum ``x`` over the ranks into ``out``, or return False if the library cannot."""


def _cut(x: Any, sizes: Any) -> list[Any]:
    """Views of consecutive blocks with these numbers of rows."""
    edges = [0, *itertools.accumulate(map(int, sizes))]
    return [x[low:high] for low, high in itertools.pairwise(edges)]


def _route(
    transport: DeviceTransport, me: int, outgoing: dict[int, Any], incoming: dict[int, Any]
) -> None:
    """Send and receive the arrays, which are keyed by rank. This rank's own is copied."""
    if me in outgoing and me in incoming:
        incoming[me][...] = outgoing[me].reshape(incoming[me].shape)
    sends = [(rank, x) for rank, x in outgoing.items() if rank != me and x.size]
    receives = [(rank, x) for rank, x in incoming.items() if rank != me and x.size]
    transport.transfer(sends, receives)


def _reduce_blocks(xp: Any, transport: DeviceTransport, site: CallSite, blocks: list[Any]) -> Any:
    """Reduce-scatter: send block r to rank r, and return the reduction of what arrives here."""
    terms = xp.empty((site.size, *blocks[site.rank].shape), blocks[0].dtype)
    rows = _cut(terms, [1] * site.size)
    _route(transport, site.rank, dict(enumerate(blocks)), dict(enumerate(rows)))
    combine = getattr(xp, _UFUNCS.get(site.exchange.reduce_op, "add"))
    return functools.reduce(combine, terms)


def has_device_algorithm(exchange: Exchange) -> bool:
    """Whether :func:`run_direct` can run it. Any other exchange is staged through the host."""
    collective = exchange.collective
    if collective.reduces:
        return collective.flow in (Flow.ALL_TO_ALL, Flow.ALL_TO_ROOT)
    return exchange.kind != Kind.REDISTRIBUTE


def run_direct(
    xp: Any, transport: DeviceTransport, site: CallSite, x: Any, sizes: np.ndarray | None
) -> Any:
    """Run a collective on one array without a copy to the host, and return the result.

    The ranks must have compared their headers already. ``sizes`` has the rows of each block, or is
    None for equal blocks.
    """
    exchange = site.exchange
    me = site.rank
    everyone = range(site.size)
    collective = exchange.collective
    sender_stride, receiver_stride = sizes_strides(exchange.kind, site.size)

    def senders_to(receiver: int) -> range:
        return range(*sender_range(exchange.kind, exchange.root, site.size, receiver))

    def rows(sender: int, receiver: int) -> int:
        return 1 if sizes is None else sizes[sender * sender_stride + receiver * receiver_stride]

    dtype = x.dtype
    x = xp.asarray(x, np.float32 if exchange.needs_widening(dtype) else dtype, order="C")
    if exchange.is_float16:
        x = x.view("float16")
    out = xp.zeros(site.result_shape(x.shape, sizes), x.dtype)
    receivers = [rank for rank in everyone if me in senders_to(rank)]
    if collective.splits:
        blocks = _cut(x, [rows(me, rank) for rank in everyone])
    else:
        blocks = [x] * site.size
    if not collective.reduces:
        places = [out] * site.size
        if collective.joins:
            places = _cut(out, [rows(rank, me) for rank in everyone])
        outgoing = {rank: blocks[rank] for rank in receivers}
        _route(transport, me, outgoing, {rank: places[rank] for rank in senders_to(me)})
    elif collective.splits:
        out[...] = _reduce_blocks(xp, transport, site, blocks).reshape(out.shape)
    else:
        is_sum = exchange.reduce_op in (ReduceOp.SUM, ReduceOp.MEAN)
        done = exchange.kind == Kind.ALL_REDUCE and is_sum and transport.sum(x, out)
        if not done:  # Each rank reduces one slice, and sends it to all that get the result.
            slices = even_sizes(x.size, site.size)
            mine = _reduce_blocks(xp, transport, site, _cut(x.reshape(-1), slices))
            places = _cut(out.reshape(-1), slices)
            incoming = {rank: places[rank] for rank in senders_to(me)}
            _route(transport, me, dict.fromkeys(receivers, mine), incoming)
    if exchange.reduce_op == ReduceOp.MEAN:
        out /= site.size
    return out.view(dtype) if exchange.is_float16 else out.astype(dtype, copy=False)
