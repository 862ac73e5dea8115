"""All that an exchange on a GPU needs, worked out once for a call site and its arrays' shapes."""

import array
import ctypes
import weakref
from collections.abc import Sequence
from dataclasses import replace
from types import ModuleType

import numpy as np

from channel._core.abi import NOBODY, Phase
from channel._core.exchange import Exchange, Purpose
from channel._core.frames import Operand, Route, frame_words
from channel._core.kinds import Flow, Kind, ReduceOp
from channel._core.util import digest
from channel._diagnostics.mismatch import report_call
from channel._gpu import abi
from channel._gpu.calls import Buffers, nccl_calls
from channel._gpu.links import link_of
from channel._gpu.lowering import (
    Array,
    ArrayType,
    GatheredReduction,
    Lowering,
    Reduction,
    Sizes,
    Unfit,
    Zeros,
)
from channel._gpu.redistribution import Redistribution
from channel._runtime.callsites import CallSite
from channel._runtime.dispatch import operand, sizes_of_each
from channel._runtime.loader import load_engine

_ALIGNMENT = 256  #: That of CUDA's allocations, with which NCCL's kernels are fastest.
_HOST_ONLY = (Kind.BARRIER, Kind.REPLICATE)

_by_arguments: "weakref.WeakValueDictionary[object, Plan]" = weakref.WeakValueDictionary()
_by_address: "weakref.WeakValueDictionary[int, Plan]" = weakref.WeakValueDictionary()


def plan_for(
    site: CallSite,
    arrays: Sequence[Array],
    sizes: Sequence[np.ndarray] | None = None,
    *,
    receives: bool = True,
) -> "Plan":
    """The plan for arrays like these. A start and its wait get the same one, if it is kept."""
    inputs = tuple(ArrayType(tuple(x.shape), np.dtype(x.dtype)) for x in arrays)
    all_sizes = sizes_of_each(arrays, sizes)
    # A site keeps its plans alive, so a key that held the site would keep both for ever.
    key = id(site), inputs, tuple(each if each is None else each.tobytes() for each in all_sizes)
    plan = _by_arguments.get(key)
    if plan is None:
        own_sizes = [each if each is None else each.copy() for each in all_sizes]
        plan = _by_arguments[key] = Plan(site, inputs, own_sizes, receives)
    return plan


class HostStep:
    """An exchange on the host whose frame never changes."""

    def __init__(self, site: CallSite, operands: Sequence[Operand]) -> None:
        self.site = site
        route = Route(site.exchange.dest, site.exchange.source)
        self._words = array.array("q", frame_words(site.exchange, operands, route))
        self.frame, self.n_words = self._words.buffer_info()

    def run(self, phase: Phase) -> None:
        frame = self._words[:]  # The transports write to it.
        load_engine().run(self.site.address, frame.buffer_info()[0], phase)


class Plan:
    """It owns the handler's record, and whatever that points to. Making one sends nothing."""

    def __init__(
        self, site: CallSite, inputs: Sequence[ArrayType], sizes: Sequence[Sizes], receives: bool
    ) -> None:
        self.site = site
        self.link = link_of(site.ranks)
        self.record = abi.Plan(link=self.link.address)
        self.address = ctypes.addressof(self.record)
        self._sizes = sizes  # The header's frame points to them.
        exchange = site.exchange
        self.header = self._header(inputs)
        self.record.header_site = self.header.site.address
        self.record.header_frame, self.record.header_words = self.header.frame, self.header.n_words
        self.record.bytes = sum(x.nbytes for x in inputs) if site.size > 1 else 0

        computes = exchange.collective.reduces or exchange.kind == Kind.REDISTRIBUTE
        self._holds_float16_bits = exchange.is_float16 and computes
        if self._holds_float16_bits:
            inputs = [ArrayType(x.shape, np.dtype(np.float16)) for x in inputs]
        self._lowering = lowering = self._choose_lowering(inputs)(site, inputs, sizes)
        self.primitive = self._primitive_site()  #: The call site that moves the data on the host.
        self.operands, self.sizes = lowering.operands, lowering.sizes
        self.results = [
            ArrayType(self.primitive.result_shape(x.shape, each), x.dtype)
            for x, each in zip(self.operands, self.sizes, strict=True)
        ]
        #: Whether each result may take its operand's memory.
        self.works_in_place = lowering.kind in (Kind.ALL_REDUCE, Kind.REDUCE, Kind.BROADCAST)
        self.record.n_buffers = len(self.operands)
        if exchange.kind not in _HOST_ONLY:
            self._add_calls()
        if exchange.started:
            self._add_vote()
            self._add_slots()
        if exchange.kind == Kind.MESSAGE:
            self._add_peers(inputs, receives)
        _by_address[self.address] = self

    @staticmethod
    def at(address: int) -> "Plan":
        """The plan whose record the handler has passed."""
        return _by_address[address]

    def pack(self, xp: ModuleType, inputs: Sequence[Array]) -> list[Array]:
        """The primitive's operands."""
        return self._lowering.pack(xp, self._as_numbers(inputs))

    def unpack(
        self, xp: ModuleType, results: Sequence[Array], inputs: Sequence[Array]
    ) -> list[Array]:
        """The exchange's results, from the primitive's."""
        outputs = self._lowering.unpack(xp, results, self._as_numbers(inputs))
        return [x.view(np.uint16) for x in outputs] if self._holds_float16_bits else outputs

    def _as_numbers(self, inputs: Sequence[Array]) -> Sequence[Array]:
        return [x.view(np.float16) for x in inputs] if self._holds_float16_bits else inputs

    def _serving(self, exchange: Exchange, purpose: Purpose, remark: str) -> CallSite:
        """A call site for an exchange on the host that serves this one."""
        own = self.site.exchange
        label = f"{own.title} [{remark}]"
        return self.site.stand_in(
            replace(exchange, purpose=purpose, serves=own.signature, label=label)
        )

    def _header(self, inputs: Sequence[ArrayType]) -> HostStep:
        """The user's exchange with no data: each array gets a last axis of length 0."""
        if self.site.exchange.kind in _HOST_ONLY:
            return HostStep(self.site, [])
        site = self._serving(self.site.exchange, Purpose.GPU_HEADER, "on GPU")
        unread = self.address  # Any valid address serves for no bytes.
        operands = [
            operand(site, ArrayType((*x.shape, 0), x.dtype), sizes, unread, unread)
            for x, sizes in zip(inputs, self._sizes, strict=True)
        ]
        return HostStep(site, operands)

    def _choose_lowering(self, inputs: Sequence[ArrayType]) -> type[Lowering]:
        exchange = self.site.exchange
        if exchange.kind == Kind.MESSAGE:
            return Zeros if exchange.source == NOBODY else Lowering
        if self.site.rank < 0 or report_call(self.header.site, self.header.frame).shape_error:
            return Unfit
        if exchange.kind == Kind.REDISTRIBUTE:
            return Redistribution
        if not exchange.collective.reduces:
            return Lowering
        is_prefix = exchange.collective.flow not in (Flow.ALL_TO_ALL, Flow.ALL_TO_ROOT)
        is_complex = any(x.dtype.kind == "c" for x in inputs)
        if is_prefix or (is_complex and exchange.reduce_op == ReduceOp.PROD):
            return GatheredReduction
        return Reduction

    def _primitive_site(self) -> CallSite:
        own = self.site.exchange
        if own.kind in (Kind.MESSAGE, *_HOST_ONLY):
            return self.site  # The other side may have its arrays on the host.
        kind, reduce_op = self._lowering.kind, self._lowering.reduce_op
        exchange = replace(own, kind=kind, reduce_op=reduce_op, is_float16=False)
        return self._serving(exchange, Purpose.GPU_DATA, "staged")

    def _add_calls(self) -> None:
        calls = []
        for index, (x, sizes) in enumerate(zip(self.operands, self.sizes, strict=True)):
            buffers = Buffers(index, len(self.operands) + index)
            calls += nccl_calls(self.primitive, x, sizes, buffers)
        self._calls = (abi.Call * len(calls))(*calls)
        self.record.calls, self.record.n_calls = ctypes.addressof(self._calls), len(calls)

    def _add_vote(self) -> None:
        own = self.site.exchange
        minimum = Exchange(
            Kind.ALL_REDUCE, ReduceOp.MIN, ranks=own.ranks, started=True, where=own.where
        )
        site = self._serving(minimum, Purpose.GPU_SETUP, "choice of transport")
        vote = self.address + abi.Plan.vote.offset  # type: ignore[attr-defined]
        self.vote = HostStep(site, [Operand(np.dtype(np.int64), (), vote, vote)])
        self.record.vote_site = site.address
        self.record.vote_frame, self.record.vote_words = self.vote.frame, self.vote.n_words

    def _add_slots(self) -> None:
        slots, end = [], 0
        for x in self.operands if self.works_in_place else (*self.operands, *self.results):
            slots.append(abi.Slot(end, x.nbytes))
            end += x.nbytes + -x.nbytes % _ALIGNMENT
        if self.works_in_place:
            slots += slots
        self._slots = (abi.Slot * len(slots))(*slots)
        self.record.slots, self.record.workspace_bytes = ctypes.addressof(self._slots), end

    def _add_peers(self, inputs: Sequence[ArrayType], receives: bool) -> None:
        site, exchange, record = self.site, self.site.exchange, self.record

        def world_rank(peer: int) -> int:
            is_other_rank = 0 <= peer < site.size and peer != site.rank
            return site.ranks[peer] if is_other_rank else NOBODY

        record.dest, record.source = world_rank(exchange.dest), world_rank(exchange.source)
        types = [([int(n) for n in x.shape], x.dtype.name) for x in inputs]
        record.check = digest(
            site.record.match_key, exchange.name, int(exchange.purpose), exchange.is_float16, types
        )
        record.receives = receives
        # The host checks that a derivative belongs to the message that its receiver thinks. That
        # reads the route from the GPU, and so waits for it. Once is enough: graphs do not change.
        record.stage_next = exchange.derivative_order > 0
