"""The Worker: a process's handle on its job."""

import threading
from collections.abc import Iterable
from typing import Any, NamedTuple

from channel._eager import EagerExchanges
from channel._group import Group, Mesh, make_group
from channel._runtime import get_runtime, in_child
from channel._sites import COUNTERS, place


class Traffic(NamedTuple):
    """One op's totals on this rank."""

    calls: int
    bytes: int  #: Of the arrays that this rank brought.
    wait_seconds: float


class Worker(EagerExchanges):
    """This process as one rank of a job. There is one Worker a process.

    The first call starts MPI, together with the other ranks. Under plain ``python``
    the world has one rank and needs no MPI. In a rank's child process, the Worker
    knows its rank but refuses to communicate.

    Attributes
    ----------
    global_rank, global_size : int
        This rank, and the number of ranks.
    local_rank, local_size : int
        The same among the ranks of this host.
    """

    __module__ = "channel"

    _instance: "Worker | None" = None
    _creating = threading.Lock()

    global_rank: int
    global_size: int
    local_rank: int
    local_size: int

    def __new__(cls, *args: Any, **kwargs: Any) -> "Worker":
        with Worker._creating:
            if Worker._instance is None:
                worker = super().__new__(cls)
                if in_child():
                    worker.local_rank, worker.local_size = place()
                else:
                    topology = get_runtime().topology
                    worker.local_rank, worker.local_size = topology.local_rank, topology.local_size
                worker.global_rank, worker.global_size = place()
                Worker._instance = worker
        return Worker._instance

    def __init__(self) -> None:
        pass

    def __reduce__(self) -> tuple[Any, ...]:
        return Worker, ()

    def __repr__(self) -> str:
        return f"<Worker: rank {self.global_rank} of {self.global_size}>"

    @property
    def transport(self) -> str:
        """What carries the exchanges: shared memory, MPI, both, or none in a world of one."""
        return get_runtime().topology.transport

    def group(self, ranks: Iterable[int]) -> Group:
        """The group of these ranks, in this order. Only its members need to call this."""
        return make_group(ranks, self.global_size)

    def mesh(self, **axes: int) -> Mesh:
        """This rank's groups along the axes of a grid, as in ``mesh(data=4, model=2).data``."""
        return Mesh(axes, self.global_rank, self.global_size)

    def counters(self, *, reset: bool = False) -> dict[str, Traffic]:
        """Calls, bytes and waiting time of each op that has run, eagerly or in a graph."""
        totals = {
            title: Traffic(counter.calls, counter.bytes, counter.waited / 1e9)
            for title, counter in COUNTERS.items()
            if counter.calls
        }
        if reset:
            for counter in COUNTERS.values():
                counter.calls = counter.bytes = counter.waited = 0
        return totals

    def close(self) -> None:
        """Leave the job. Ranks that wait for this one get an error. Exiting does the same."""
        if not in_child():
            get_runtime().close()
