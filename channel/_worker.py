"""The Worker: a process's handle on its job."""

import argparse
import functools
import json
import os
import threading
import warnings
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from channel._core.errors import PlatoonError
from channel._core.group import Group, Mesh, make_group
from channel._devices.binding import claim_device, open_pygpu
from channel._devices.names import DEVICE_VARIABLE
from channel._diagnostics.trace import trace_block
from channel._eager import EagerExchanges
from channel._runtime.callsites import COUNTERS
from channel._runtime.mpi import rank_and_size
from channel._runtime.runtime import get_runtime, in_child
from channel._shared_params import ParameterSharing

if TYPE_CHECKING:
    from channel._control.connection import Connection

_SOCKET_TIMEOUT = 300_000


class Traffic(NamedTuple):
    """The totals of one kind of exchange on this rank, as :meth:`Worker.counters` reports them."""

    calls: int
    bytes: int  #: The total size of this rank's inputs; 0 in a group of one.
    wait_seconds: float


class Worker(EagerExchanges, ParameterSharing):
    """This process as one rank of a job. Each process has one Worker.

    The first call starts MPI, together with the other ranks. Under plain ``python``
    the world has one rank and needs no MPI. In a rank's child process, the Worker
    knows its rank but refuses to communicate.

    Parameters
    ----------
    control_port : int, optional
        The port of a controller that was started by hand. Under the launcher none is needed.
    data_port, data_hwm : int, optional
        Accepted for Platoon's scripts, and unused. Minibatches wait at the controller, and come
        over the control channel.
    socket_timeout : float
        How many milliseconds to wait for the controller, at most ``PLATOON_TIMEOUT``.

    Attributes
    ----------
    global_rank, global_size : int
        This rank, and the number of ranks.
    local_rank, local_size : int
        The same among the ranks of this host.
    device : str
        ``cpu``, ``cudaN`` or ``openclP:D``.
    ctx_name : str or None
        The name of :attr:`gpuctx`, which is the device's; None on the CPU.

    Examples
    --------
    On rank 0 of a job that was started with ``platoon-launcher -n 2 script.py``:

    >>> from channel import Worker
    >>> worker = Worker()
    >>> worker
    <Worker: rank 0 of 2>
    >>> worker.all_reduce(np.array([1.0, 2.0]))
    array([2., 4.])
    """

    __module__ = "channel"

    _instance: "Worker | None" = None
    _creating = threading.Lock()

    global_rank: int
    global_size: int
    local_rank: int
    local_size: int
    device: str
    ctx_name: str | None = None

    _constructed = False
    _connection: "Connection | None" = None

    def __new__(cls, *args: Any, **kwargs: Any) -> "Worker":
        with Worker._creating:
            if Worker._instance is None:
                worker = super().__new__(cls)
                if in_child():
                    worker.local_rank, worker.local_size = rank_and_size()
                else:
                    topology = get_runtime().topology
                    worker.local_rank, worker.local_size = topology.local_rank, topology.local_size
                worker.global_rank, worker.global_size = rank_and_size()
                worker._claim_device()
                Worker._instance = worker
        return Worker._instance

    def __init__(
        self,
        control_port: int | None = None,
        data_port: int | None = None,
        socket_timeout: float = _SOCKET_TIMEOUT,
        data_hwm: int = 10,
    ) -> None:
        defaults = (None, None, _SOCKET_TIMEOUT, 10)
        given = (control_port, data_port, socket_timeout, data_hwm) != defaults
        if given and self._constructed:
            outcome = "are ignored" if self._connection else "only connect it to the controller"
            warnings.warn(f"The Worker exists already, so the arguments {outcome}.", stacklevel=2)
        self._constructed = True
        if given and not in_child():
            self._controller(control_port, socket_timeout)

    def _claim_device(self) -> None:
        """Set ``device`` and ``ctx_name``. A rank's child process only inherits the name."""
        if in_child():
            self.device = os.environ.get(DEVICE_VARIABLE, "cpu")
            return
        self.device = claim_device(
            self.global_rank, self.global_size, self.local_rank, self.local_size
        )
        self.ctx_name = None if self.device == "cpu" else self.device
        if self.device.startswith("opencl"):  # Only pygpu can tell whether it is there.
            self.gpuctx = open_pygpu(self.device)

    @functools.cached_property
    def gpuctx(self) -> Any:
        """The pygpu context on this rank's device, which is pygpu's default too; None on a CPU."""
        return None if self.device == "cpu" else open_pygpu(self.device)

    def __reduce__(self) -> tuple[Any, ...]:
        return Worker, ()

    def __repr__(self) -> str:
        return f"<Worker: rank {self.global_rank} of {self.global_size}>"

    @property
    def transport(self) -> str:
        """What carries the exchanges: shared memory, MPI, both, or none in a world of one."""
        return get_runtime().topology.transport

    def group(self, ranks: Iterable[int]) -> Group:
        """Return the group of these ranks, for the ``group=`` of an exchange.

        This sends nothing, so only the members need to call it.

        Parameters
        ----------
        ranks : iterable of int
            The members' ranks in the world. Their order here gives their ranks in the group.

        Examples
        --------
        >>> from channel import Worker
        >>> worker = Worker()
        >>> backwards = worker.group([1, 0])
        >>> worker.broadcast(worker.global_rank, root=0, group=backwards)
        array(1)
        """
        return make_group(ranks, self.global_size)

    def mesh(self, **axes: int) -> Mesh:
        """Arrange all ranks on a grid, and return this rank's group along each axis.

        Parameters
        ----------
        **axes : int
            The name and the length of each axis. The last axis has consecutive ranks, and the
            product of the lengths must be the number of ranks.

        Examples
        --------
        >>> from channel import Worker
        >>> worker = Worker()
        >>> mesh = worker.mesh(data=2, model=1)
        >>> worker.all_reduce(1, group=mesh.data), worker.all_reduce(1, group=mesh.model)
        (array(2), array(1))
        """
        return Mesh(axes, self.global_rank, self.global_size)

    def counters(self, *, reset: bool = False, by_line: bool = False) -> dict[str, Traffic]:
        """Return this rank's totals for each op that has run, eagerly or in a graph.

        Parameters
        ----------
        reset : bool
            Set the totals to zero after reading them.
        by_line : bool
            Give an op a row for each source line, as in ``all_reduce(sum) at train.py:41``.

        Returns
        -------
        dict
            Maps each op's title to a named tuple of ``calls``, ``bytes`` and ``wait_seconds``.

        Examples
        --------
        >>> from channel import Worker
        >>> worker = Worker()
        >>> total = worker.all_reduce(np.ones(4), name="loss")
        >>> worker.counters()["all_reduce(sum, name='loss')"]
        Traffic(calls=1, bytes=32, wait_seconds=...)
        >>> list(worker.counters(by_line=True))
        ["all_reduce(sum, name='loss') at ...:1"]
        """
        totals: dict[str, Traffic] = {}
        for (title, where), counter in list(COUNTERS.items()):
            key = f"{title} at {where}" if by_line else title
            calls, size, seconds = totals.get(key, (0, 0, 0.0))
            totals[key] = Traffic(
                calls + counter.calls, size + counter.bytes, seconds + counter.waited / 1e9
            )
            if reset:
                counter.calls = counter.bytes = counter.waited = 0
        return {key: traffic for key, traffic in totals.items() if traffic.calls}

    def trace(self, path: str | os.PathLike[str]) -> AbstractContextManager[None]:
        """Return a context manager that writes a timeline of its block, for Perfetto to open.

        All ranks enter and leave the block together. The file shows when each was computing,
        waiting and transferring, with each exchange's source line and bytes. Rank 0 writes it,
        and prints a summary that names the straggler. It does so even if the block raises.

        Parameters
        ----------
        path : str or path
            The JSON file to write. Only rank 0's counts.

        Examples
        --------
        >>> import json, pathlib
        >>> from channel import Worker
        >>> worker = Worker()
        >>> with worker.trace("run.json"):
        ...     total = worker.all_reduce(np.ones(4))
        >>> events = json.loads(pathlib.Path("run.json").read_text())["traceEvents"]
        >>> [event["args"]["bytes"] for event in events if event["name"] == "all_reduce(sum)"]
        [32, 32]
        """
        return trace_block(path)

    def _controller(
        self, port: int | None = None, timeout: float = _SOCKET_TIMEOUT
    ) -> "Connection":
        """Return the connection to the controller, which is opened on first use."""
        if self._connection is None:
            from channel._control.connection import Connection

            self._connection = Connection(self.global_rank, self.global_size, port, timeout)
        return self._connection

    def send_req(self, req: Any, info: Any = None) -> Any:
        """Send a request to the controller, and return the reply of its ``handle_control``.

        The request and the reply travel as JSON, of at most 16 MiB each.

        Parameters
        ----------
        req : JSON value
            The request, usually a string. Those that begin with ``platoon-`` are reserved.
        info : JSON value, optional
            Data that goes with the request.
        """
        return self._controller().request(req, info)

    def init_mb_sock(self, port: int | None = None, data_hwm: int = 10) -> None:
        """Connect to the controller for :meth:`recv_mb`, which otherwise connects by itself.

        Parameters
        ----------
        port, data_hwm : int, optional
            Accepted for Platoon's scripts, and unused.
        """
        self._controller()

    def recv_mb(self) -> list[np.ndarray]:
        """Wait for the next minibatch from :meth:`Controller.send_mb`, and return its arrays."""
        return self._controller().minibatch()

    def agree_to_stop(self, stop: Any, *, group: Group | None = None) -> bool:
        """Return whether any rank wants to stop. All ranks call this together.

        Ranks that decide alone, as by their own clocks, could leave a loop on different steps.

        Parameters
        ----------
        stop : bool
            Whether this rank wants to stop.
        group : Group, optional
            The ranks that take part; by default, all.

        Examples
        --------
        >>> from channel import Worker
        >>> worker = Worker()
        >>> worker.agree_to_stop(worker.global_rank == 1)
        True
        """
        return bool(self.all_reduce(bool(stop), "max", group=group, name="agree_to_stop"))

    def close(self) -> None:
        """Leave the job, as exiting does. Ranks that wait for this one then get an error.

        Examples
        --------
        >>> from channel import Worker
        >>> worker = Worker()
        >>> total = worker.all_reduce(1)
        >>> worker.close()
        """
        if in_child():
            return
        runtime = get_runtime()
        if runtime.locks_held:
            raise PlatoonError(f"close: rank {self.global_rank} still holds the lock.")
        runtime.close(dismissed=self._connection is not None and self._connection.used)
        if self._connection is not None:
            self._connection.close()

    @staticmethod
    def default_parser() -> argparse.ArgumentParser:
        """Return a command-line parser for the constructor's arguments. Add your own to it.

        Its defaults are the values that the job's controller was given.

        Examples
        --------
        >>> from channel import Worker
        >>> parser = Worker.default_parser()
        >>> _ = parser.add_argument("--epochs", type=int)
        >>> args = parser.parse_args(["--control-port", "5000", "--epochs", "3"])
        >>> args.control_port, args.epochs
        (5000, 3)
        """
        from channel._control.protocol import FLAGS_VARIABLE, add_channel_flags

        parser = argparse.ArgumentParser(description="A platoon-ops worker.")
        add_channel_flags(parser)
        parser.set_defaults(**json.loads(os.environ.get(FLAGS_VARIABLE) or "{}"))
        return parser

    @staticmethod
    def default_arguments(args: argparse.Namespace) -> dict[str, Any]:
        """Pick the constructor's keyword arguments out of a parsed command line.

        Parameters
        ----------
        args : argparse.Namespace
            What the parser from :meth:`default_parser` returned.

        Examples
        --------
        >>> from channel import Worker
        >>> args = Worker.default_parser().parse_args(["--control-port", "5000"])
        >>> Worker.default_arguments(args)
        {'control_port': 5000, 'data_port': None, 'data_hwm': 10}
        """
        names = ("control_port", "data_port", "data_hwm")
        return {name: getattr(args, name) for name in names if hasattr(args, name)}
