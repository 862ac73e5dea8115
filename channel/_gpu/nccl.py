"""Making a group's NCCL communicator, and checking it before it carries a user's data.

NCCL has no timeout, and its calls block if a peer has failed. So each step runs on a thread that
can be given up, and the ranks then tell each other on the host how it went.
"""

import ctypes
import threading
from collections.abc import Callable

import numpy as np

from channel._core.exchange import Exchange
from channel._core.kinds import Kind
from channel._devices.arrays import cupy
from channel._gpu import libraries
from channel._gpu.agreement import first_problem, gather_values, setup_site
from channel._gpu.calls import Buffers, nccl_calls
from channel._gpu.handler import Handler
from channel._gpu.lowering import ArrayType
from channel._gpu.staging import synchronize
from channel._runtime.callsites import CallSite
from channel._runtime.dispatch import run_collective
from channel._runtime.runtime import get_runtime

_LONGEST_STEP_SECONDS = 120  #: A communicator of thousands of ranks takes about half of this.


class NCCLUnusable(Exception):
    """All ranks of a group raise this together, with the same reason."""


class _UniqueId(ctypes.Structure):
    _fields_ = [("internal", ctypes.c_uint8 * 128)]


def _in_time(step: Callable[[], str], what: str) -> str:
    """Run a step that returns its problem, if it has one. Taking too long is a problem too."""
    context = libraries.current_context()
    problems = []

    def run() -> None:
        libraries.driver().cuCtxSetCurrent(context)
        problems.append(step())

    thread = threading.Thread(target=run, name="platoon-nccl", daemon=True)
    thread.start()
    # The other ranks may be waiting on the host, and must hear from this one before their timeout.
    seconds = min(_LONGEST_STEP_SECONDS, get_runtime().settings.timeout / 2)
    thread.join(seconds)
    return problems[0] if problems else f"{what} did not end within {seconds:.0f} s"


def _problem(function: str, *arguments: object) -> str:
    code = getattr(libraries.nccl(), function)(*arguments)
    return libraries.describe_failure(function, code) if code else ""


def abort_communicator(comm: int) -> None:
    """Make its operations on the GPU return, with whatever is in their buffers."""
    _problem("ncclCommAbort", ctypes.c_void_p(comm))


def asynchronous_error(comm: int) -> str:
    """What has gone wrong on a communicator since its calls returned, if anything has."""
    code = ctypes.c_int()
    if problem := _problem("ncclCommGetAsyncError", ctypes.c_void_p(comm), ctypes.byref(code)):
        return problem
    return libraries.describe_failure("ncclCommGetAsyncError", code.value) if code.value else ""


def open_communicator(site: CallSite, handler: Handler) -> int:
    """With the other ranks of the site's group, make a communicator that has passed a check."""

    def agree(problem: str) -> None:
        if reason := first_problem(site, gather_values(site, problem)):
            raise NCCLUnusable(reason)

    unique_id, comm = _UniqueId(), ctypes.c_void_p()
    agree(_problem("ncclGetUniqueId", ctypes.byref(unique_id)) if site.rank == 0 else "")
    id_bytes = np.frombuffer(unique_id, np.uint8)
    run_collective(setup_site(site, Kind.BROADCAST), [id_bytes], out=[id_bytes])

    def initialise() -> str:
        return _problem("ncclCommInitRank", ctypes.byref(comm), site.size, unique_id, site.rank)

    problem = _in_time(initialise, "ncclCommInitRank")
    has_communicator = not problem
    try:
        agree(problem)
        assert comm.value is not None
        agree(_check(site, handler, comm.value))
    except NCCLUnusable:
        if has_communicator:
            _in_time(lambda: _problem("ncclCommAbort", comm), "ncclCommAbort")
        raise
    return comm.value


def _check(site: CallSite, handler: Handler, comm: int) -> str:
    """Run a tiny all-reduce on the GPU and on the host, and return the problem if they differ."""
    # Whole numbers, so that the order of the sum does not matter.
    mine = np.array([1, site.rank, (site.rank % 7) ** 2, -3], np.float32)
    (wanted,) = run_collective(setup_site(site, Kind.ALL_REDUCE), [mine])
    arrays = [cupy().asarray(mine), cupy().zeros(mine.shape, mine.dtype)]
    synchronize()
    all_reduce = CallSite(Exchange(Kind.ALL_REDUCE, ranks=site.ranks))
    calls = nccl_calls(all_reduce, ArrayType(mine.shape, mine.dtype), None, Buffers(0, 1))

    def run() -> str:  # It holds on to the arrays for as long as the GPU may write to them.
        return handler.try_calls(calls, [x.data.ptr for x in arrays], comm)

    if problem := _in_time(run, "a trial all-reduce"):
        return asynchronous_error(comm) or problem
    found = arrays[1].get()
    if not np.array_equal(found, wanted):
        return f"a trial all-reduce gave {found.tolist()}, and the host's gave {wanted.tolist()}"
    return ""
