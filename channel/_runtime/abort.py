"""Ending the whole job when one rank fails."""

import contextlib
import importlib
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import ModuleType, TracebackType
from typing import NoReturn

from channel._core.environment import WORLD_VARIABLE, is_child_of_rank, known_place
from channel._core.errors import PlatoonError
from channel._runtime.mpi_segments import unlink_mpich_segments

_JOIN_SECONDS = 20  #: How long a rank that fails early waits for the others to start MPI.

#: An entry for each running call that will raise what goes wrong on XLA's threads.
WAITING_FOR_XLA: list[object] = []

#: What to do, given the cause, before this rank ends the job. Each must return soon.
BEFORE_ABORT: list[Callable[[str], None]] = []


def report(text: str) -> None:
    """Write to standard error in one piece, so that the ranks' lines do not mix."""
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
    sys.stderr.write(text.rstrip("\n") + "\n")
    sys.stderr.flush()


def prepare_to_abort(cause: str) -> None:
    for action in list(BEFORE_ABORT):
        action(cause)


def abort_job(text: str, *, linger: float = 0.1, cause: str = "") -> NoReturn:
    """Report the cause, and end every rank.

    ``mpiexec`` drops output that it has not forwarded yet, so this lingers first. ``cause`` is a
    short form of a long ``text``.
    """
    try:
        report(text)
        for child in multiprocessing.active_children():
            child.kill()
        prepare_to_abort(cause or text)
        if WORLD_VARIABLE in os.environ:
            os._exit(1)  # platoon-launcher ends the others, with no noise from MPI.
        time.sleep(linger)
        mpi = sys.modules.get("mpi4py.MPI")
        # From another thread, this may be the deadline of a start of MPI that is under way.
        may_start = (
            "PMI_RANK" in os.environ and threading.current_thread() is threading.main_thread()
        )
        if may_start and (mpi is None or not mpi.Is_initialized()):
            mpi = _start_mpi_to_abort()
        if mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized():
            unlink_mpich_segments()
            mpi.COMM_WORLD.Abort(1)
    finally:
        os._exit(1)  # MPICH's Abort can return.


def _start_mpi_to_abort() -> ModuleType:
    """Hydra ignores the exit of a process that has not started MPI, and the others would wait.

    If they are slow to start it too, the alarm kills this process, which MPICH's Hydra does notice.
    """
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_JOIN_SECONDS)
    mpi = importlib.import_module("mpi4py.MPI")
    if not mpi.Is_initialized():
        mpi.Init()
    return mpi


def abort_if_uncatchable(error: BaseException) -> None:
    """End the job from a thread that native code started, where an exception would be lost.

    A sampler such as nutpie takes it for a rejected step, and goes on.
    """
    rank, size = known_place() or (0, 1)
    foreign = isinstance(threading.current_thread(), threading._DummyThread)
    if foreign and size > 1 and not WAITING_FOR_XLA:
        abort_job(f"rank {rank} failed: {type(error).__name__}: {error}", linger=0.7)


def install_exception_hook() -> None:
    """Make an uncaught exception end the job. Python would wait in ``MPI_Finalize``."""
    previous = sys.excepthook
    pid = os.getpid()

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        rank, size = known_place() or (0, 1)
        if size == 1 or os.getpid() != pid or is_child_of_rank():
            previous(kind, error, trace)
            return
        text = "".join(traceback.format_exception(kind, error, trace))
        # The other ranks raise a PlatoonError too: give them the time to say so.
        linger = 0.7 if isinstance(error, PlatoonError) else 0.1
        abort_job(f"rank {rank} failed:\n{text}", linger=linger, cause=f"{kind.__name__}: {error}")

    sys.excepthook = hook
