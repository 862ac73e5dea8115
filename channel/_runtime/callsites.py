"""Exchanges bound to native records: a call site for each, and a program for each function."""

import ctypes
import itertools
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from channel._core import abi
from channel._core.exchange import Exchange
from channel._core.kinds import Integers, Kind, result_shape
from channel._core.util import digest
from channel._runtime.mpi import rank_and_size

SITE_BYTES = ctypes.sizeof(abi.CallSite)

#: The totals that ``Worker.counters`` reports, by title and source line. None is ever removed, so a
#: timeline can name an exchange by its counter's address.
COUNTERS: defaultdict[tuple[str, str], abi.Counter] = defaultdict(abi.Counter)

#: Compiled code finds its call sites here, by its program's identity. A miss asks Python.
PROGRAM_TABLE = (ctypes.c_int64 * (2 * abi.PROGRAM_CACHE))()

_sites: "weakref.WeakValueDictionary[int, CallSite]" = weakref.WeakValueDictionary()
_programs: "weakref.WeakValueDictionary[int, Program]" = weakref.WeakValueDictionary()


def members(exchange: Exchange) -> tuple[int, ...]:
    """The world ranks of an exchange's group."""
    return exchange.ranks or tuple(range(rank_and_size()[1]))


class CallSite:
    """An exchange that is ready to run in this process. Making one sends nothing.

    It owns the native record, and whatever that points to.
    """

    def __init__(self, exchange: Exchange, record: abi.CallSite | None = None) -> None:
        me = rank_and_size()[0]
        self.exchange = exchange
        self.ranks = members(exchange)
        self.size = len(self.ranks)
        self.rank = self.ranks.index(me) if me in self.ranks else -1
        self.schedule: Sequence[Exchange] = ()  #: Its function's collectives on its group.
        self.position = 0  #: Its own place among those.
        self.team: object = None  #: Keeps the record's team alive.
        self.keepalive: list[object] = []  #: Memory that traced code points to.
        self.labels: Sequence[Any] = ()  #: Those of its arrays, for the report of a mismatch.
        self.can_repeat = False  #: Whether its caller runs it again if labels alone differ.
        self.counter = COUNTERS[exchange.title, exchange.where]
        self._arithmetic = Integers(self.rank, self.size, exchange.root, exchange.side)
        self._name = ctypes.create_string_buffer((exchange.name or "").encode())

        self.record = record = record or abi.CallSite()
        self.address = ctypes.addressof(record)
        record.size, record.rank = self.size, self.rank
        record.kind = exchange.kind
        record.reduce_op = exchange.reduce_op
        record.root = exchange.root
        record.side = exchange.side
        record.purpose = exchange.purpose
        record.signature = digest(exchange.signature, self.ranks)
        record.match_key = digest(self.ranks, exchange.tag, exchange.derivative_order)
        record.name, record.name_bytes = ctypes.addressof(self._name), len(self._name) - 1
        record.counter = ctypes.addressof(self.counter)
        _sites[self.address] = self

    @staticmethod
    def at(address: int) -> "CallSite":
        """The call site whose record native code has passed."""
        return _sites[address]

    def stand_in(self, exchange: Exchange) -> "CallSite":
        """A call site for an exchange that runs in this one's place in the schedule."""
        other = CallSite(exchange)
        other.schedule, other.position = self.schedule, self.position
        other.record.schedule = self.record.schedule
        return other

    def count_bytes(self, size: int) -> None:
        """Add bytes that travel apart from the latest call, to the counters and to any trace."""
        self.counter.bytes += size
        if self.counter.span:
            abi.Span.from_address(self.counter.span).bytes += size

    def box_axes(self, sizes: np.ndarray | None) -> int:
        """How many axes a redistribution's boxes have, by its table; 0 for other exchanges."""
        if sizes is None or self.exchange.kind != Kind.REDISTRIBUTE:
            return 0
        return int(sizes[0])

    def result_shape(self, shape: tuple[int, ...], sizes: np.ndarray | None) -> tuple[int, ...]:
        kind = self.exchange.kind
        return result_shape(kind, shape, sizes, self._arithmetic, self.box_axes(sizes))


class Program:
    """The exchanges of one compiled function, in order.

    Each collective's header carries a hash of the function's schedule for its group, so ranks that
    run different functions find out at their first meeting.

    Compiled code knows its program by an :attr:`identity` that leaves out source lines and the
    order of creation, so that the code stays in Numba's cache from run to run.
    """

    def __init__(self, exchanges: Sequence[Exchange] = (), shape: object = None) -> None:
        self.define(exchanges, shape)

    def define(self, exchanges: Sequence[Exchange], shape: object) -> None:
        """Set the exchanges. ``shape`` is anything else that tells this function from others."""
        self.exchanges = tuple(exchanges)
        self._shape = shape
        self._records = (abi.CallSite * len(exchanges))()
        self.address = ctypes.addressof(self._records)
        self.sites = [CallSite(e, r) for e, r in zip(exchanges, self._records, strict=True)]
        # Blocking and started collectives run in different contexts, each in its own order.
        streams = defaultdict(list)
        for site in self.sites:
            if site.exchange.kind != Kind.MESSAGE:
                streams[site.ranks, site.exchange.started].append(site)
        for sites in streams.values():
            schedule = [site.exchange for site in sites]
            whole = digest([exchange.signature for exchange in schedule])
            for position, site in enumerate(sites):
                site.schedule, site.position = schedule, position
                site.record.schedule = digest(whole, position)
        self._twin: Program | None = None
        self._identity = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Program, (self.exchanges, self._shape)

    def _can_share(self, other: "Program") -> bool:
        """Whether the other's call sites can serve: they hold no state, and report our lines."""
        stateless = all(e.kind != Kind.REPLICATE and not e.started for e in self.exchanges)
        same_lines = [e.where for e in self.exchanges] == [e.where for e in other.exchanges]
        return stateless and same_lines and self.exchanges == other.exchanges

    @property
    def identity(self) -> int:
        """The first of a series of hashes that is free, or whose holder can serve in our place."""
        if not self._identity:
            base = digest(self._shape, [(e.signature, e.ranks) for e in self.exchanges])
            for count in itertools.count():
                self._identity = digest(base, count)
                holder = _programs.setdefault(self._identity, self)
                if holder is self:  # A dead program may have had this identity.
                    PROGRAM_TABLE[2 * (self._identity % abi.PROGRAM_CACHE)] = 0
                    break
                if self._can_share(holder):
                    self._twin = holder  # Keeps it alive.
                    break
        return self._identity

    @staticmethod
    def named(identity: int) -> "Program":
        return _programs[identity]
