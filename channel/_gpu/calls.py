"""The NCCL calls that carry out a primitive exchange for one array."""

import math
from typing import NamedTuple

from channel._core.abi import NOBODY
from channel._core.kinds import Kind, ReduceOp, sender_range, sizes_strides
from channel._gpu.abi import Call, Operation
from channel._gpu.lowering import ArrayType, Sizes
from channel._runtime.callsites import CallSite

#: In the order of ``ncclDataType_t``.
_DTYPES = ("int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64")
_BYTE = _DTYPES.index("uint8")
_REDUCE_OPS = {ReduceOp.SUM: 0, ReduceOp.PROD: 1, ReduceOp.MAX: 2, ReduceOp.MIN: 3}  # ncclRedOp_t


class Buffers(NamedTuple):
    """The places of an operand and of its result among a plan's buffers."""

    src: int
    dst: int


def nccl_calls(site: CallSite, x: ArrayType, sizes: Sizes, buffers: Buffers) -> list[Call]:
    """``site`` is the primitive's. Calls for no data are left out, on all ranks alike."""
    kind = site.exchange.kind
    if kind == Kind.MESSAGE:
        calls = _message(site, x, buffers)
    elif site.size == 1:
        calls = [_of_bytes(Operation.COPY, buffers, x.nbytes)]
    elif site.exchange.collective.reduces:
        calls = _reduction(site, x, sizes, buffers)
    elif kind == Kind.BROADCAST:
        calls = [_of_bytes(Operation.BROADCAST, buffers, x.nbytes, peer=site.exchange.root)]
    elif kind == Kind.ALL_GATHER and sizes is None:
        calls = [_of_bytes(Operation.ALL_GATHER, buffers, x.nbytes)]
    else:
        calls = _blocks(site, x, sizes, buffers)
    return [call for call in calls if call.count]


def _of_bytes(operation: Operation, buffers: Buffers, count: int, **fields: int) -> Call:
    return Call(operation, src=buffers.src, dst=buffers.dst, count=count, dtype=_BYTE, **fields)


def _message(site: CallSite, x: ArrayType, buffers: Buffers) -> list[Call]:
    halves = {Operation.SEND: site.exchange.dest, Operation.RECV: site.exchange.source}
    return [
        _of_bytes(operation, buffers, x.nbytes, peer=peer)
        for operation, peer in halves.items()
        if peer != NOBODY
    ]


def _reduction(site: CallSite, x: ArrayType, sizes: Sizes, buffers: Buffers) -> list[Call]:
    exchange = site.exchange
    # Complex numbers are only ever summed here, which can be done part by part.
    entry_bytes = x.dtype.itemsize // 2 if x.dtype.kind == "c" else x.dtype.itemsize
    dtype = f"float{8 * entry_bytes}" if x.dtype.kind == "c" else x.dtype.name

    def reducing(operation: Operation, nbytes: int, root: int = 0) -> Call:
        call = _of_bytes(operation, buffers, nbytes // entry_bytes, peer=root)
        call.dtype, call.reduce_op = _DTYPES.index(dtype), _REDUCE_OPS[exchange.reduce_op]
        return call

    if exchange.kind == Kind.ALL_REDUCE:
        return [reducing(Operation.ALL_REDUCE, x.nbytes)]
    if exchange.kind == Kind.REDUCE:
        return [reducing(Operation.REDUCE, x.nbytes, exchange.root)]
    if sizes is None:
        return [reducing(Operation.REDUCE_SCATTER, x.nbytes // site.size)]
    # NCCL's reduce-scatter needs equal blocks, so each block is reduced onto its rank.
    row_bytes = math.prod(x.shape[1:]) * x.dtype.itemsize
    calls, offset = [], 0
    for root, rows in enumerate(sizes.tolist()):
        call = reducing(Operation.REDUCE, rows * row_bytes, root)
        call.src_offset = offset
        if root != site.rank:  # Nothing is written here. This rank's result may be too short.
            call.dst, call.dst_offset = buffers.src, offset
        calls.append(call)
        offset += rows * row_bytes
    return calls


def _blocks(site: CallSite, x: ArrayType, sizes: Sizes, buffers: Buffers) -> list[Call]:
    """A send for each block that leaves, a receive for each that comes, and a copy of the own."""
    exchange, me = site.exchange, site.rank
    has_rows = sizes is not None or exchange.collective.splits
    row_bytes = math.prod(x.shape[1:] if has_rows else x.shape) * x.dtype.itemsize
    sender_stride, receiver_stride = sizes_strides(exchange.kind, site.size)

    def block_bytes(sender: int, receiver: int) -> int:
        if sender not in range(*sender_range(exchange.kind, exchange.root, site.size, receiver)):
            return 0
        if sizes is None:
            return row_bytes
        return row_bytes * int(sizes[sender * sender_stride + receiver * receiver_stride])

    calls = []
    src_offset = dst_offset = 0
    for rank in range(site.size):
        going, coming = block_bytes(me, rank), block_bytes(rank, me)
        place = {"src_offset": src_offset, "dst_offset": dst_offset, "peer": rank}
        if rank == me:
            calls.append(_of_bytes(Operation.COPY, buffers, going, **place))
        else:
            calls.append(_of_bytes(Operation.SEND, buffers, going, **place))
            calls.append(_of_bytes(Operation.RECV, buffers, coming, **place))
        if exchange.collective.splits:
            src_offset += going
        dst_offset += coming
    return calls
