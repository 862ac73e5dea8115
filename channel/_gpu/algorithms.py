"""Primitive collectives on device arrays, built from a CUDA-aware MPI's sends and receives.

An all-reduce is a reduce-scatter followed by an all-gather. Each rank reduces one slice, in rank
order, so all ranks get the same bits. ``xp`` is the module that the arrays belong to.
"""

import itertools
from typing import Any

import numpy as np

from channel._core.kinds import sender_range, sizes_strides
from channel._core.util import even_sizes
from channel._gpu.cuda_mpi import MPITransport
from channel._gpu.lowering import combine
from channel._runtime.callsites import CallSite


def _cut(x: Any, sizes: Any) -> list[Any]:
    """Views of consecutive blocks with these numbers of rows."""
    edges = [0, *itertools.accumulate(map(int, sizes))]
    return [x[low:high] for low, high in itertools.pairwise(edges)]


def _route(
    transport: MPITransport, me: int, outgoing: dict[int, Any], incoming: dict[int, Any]
) -> None:
    """Send and receive the arrays, which are keyed by rank. This rank's own is copied."""
    if me in outgoing and me in incoming:
        incoming[me][...] = outgoing[me].reshape(incoming[me].shape)
    sends = [(rank, x) for rank, x in outgoing.items() if rank != me and x.size]
    receives = [(rank, x) for rank, x in incoming.items() if rank != me and x.size]
    transport.transfer(sends, receives)


def _reduce_blocks(xp: Any, transport: MPITransport, site: CallSite, blocks: list[Any]) -> Any:
    """Reduce-scatter: send block r to rank r, and return the reduction of what arrives here."""
    terms = xp.empty((site.size, *blocks[site.rank].shape), blocks[0].dtype)
    rows = _cut(terms, [1] * site.size)
    _route(transport, site.rank, dict(enumerate(blocks)), dict(enumerate(rows)))
    return combine(xp, site.exchange.reduce_op, list(terms))


def run_by_transfers(
    xp: Any, transport: MPITransport, site: CallSite, x: Any, sizes: np.ndarray | None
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
    else:  # Each rank reduces one slice, and sends it to all that get the result.
        slices = even_sizes(x.size, site.size)
        mine = _reduce_blocks(xp, transport, site, _cut(x.reshape(-1), slices))
        places = _cut(out.reshape(-1), slices)
        incoming = {rank: places[rank] for rank in senders_to(me)}
        _route(transport, me, dict.fromkeys(receivers, mine), incoming)
    return out
