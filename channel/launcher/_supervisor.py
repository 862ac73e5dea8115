"""The process between mpiexec and one rank's script: it sees how that ends, and clears up."""

import contextlib
import os
import select
import shutil
import signal
import socket
import sys
from itertools import count

from . import _protocol, _runner
from ._processes import adopt_orphans, describe_exit, end_descendants
from ._protocol import Plan
from ._threads import thread_settings

_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID")
_LOCAL_SIZE_VARIABLES = ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
#: Schedulers send these to ask for a checkpoint. The script, in our process group, gets its own.
_SCRIPT_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)


class _Supervisor:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._rank = _first_number(_RANK_VARIABLES, 0) if plan.size > 1 else 0
        self._launcher = _connect(plan)
        self._signals = _signal_pipe()
        self._signalled = False

    def run(self) -> int:
        adopt_orphans()
        try:
            code = self._wait(self._start_script())
            if code:
                self._record(code)
        finally:
            end_descendants(_protocol.GRACE_SECONDS)
        if self._launcher is not None and not self._signalled:
            self._report(self._launcher, succeeded=code == 0)
        return 0 if code == 0 else 1

    def _start_script(self) -> int:
        plan = self._plan
        local_size = min(plan.size, _first_number(_LOCAL_SIZE_VARIABLES, plan.size))
        environ = {
            **os.environ,
            **thread_settings(local_size, os.environ),
            "PLATOON_WORLD_SIZE": str(plan.size),
            "PYTHONUNBUFFERED": "1",
        }
        streams = self._borrow_streams()
        actions: list[tuple] = [(os.POSIX_SPAWN_DUP2, *pair) for pair in zip(streams, count())]
        if self._rank != 0:
            actions.append((os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0))
        runner = [sys.executable, "-P", _runner.__file__, plan.directory, str(self._rank)]
        # Unlike subprocess, this leaves open the descriptors on which MPI reaches mpiexec.
        pid = os.posix_spawn(sys.executable, runner + plan.command, environ, file_actions=actions)
        for stream in streams:
            os.close(stream)
        return pid

    def _borrow_streams(self) -> list[int]:
        """The launcher's stdin, stdout and stderr: with them the script has a real terminal."""
        if self._launcher is None:
            return []
        self._launcher.sendall(_protocol.RANK.pack(self._rank))
        _, streams, _, _ = socket.recv_fds(self._launcher, len(_protocol.STREAMS), 3)
        if not streams:
            raise ConnectionResetError
        for stream in streams:
            os.set_inheritable(stream, False)
        return streams

    def _wait(self, script: int) -> int | None:
        """The script's exit code, or None when we are told to stop."""
        sources = [self._signals] + ([self._launcher.fileno()] if self._launcher else [])
        while True:
            ready, _, _ = select.select(sources, [], [])
            if ready != [self._signals]:
                return None
            if set(os.read(self._signals, 4096)) & set(_STOP_SIGNALS):
                self._signalled = True
                return None
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:  # Adopted orphans end here too.
                if ended[0] == script:
                    return os.waitstatus_to_exitcode(ended[1])

    def _record(self, code: int) -> None:
        _runner.record_failure(self._plan.directory, self._rank, describe_exit(code))

    def _report(self, launcher: socket.socket, succeeded: bool) -> None:
        try:
            launcher.sendall(_protocol.SUCCEEDED if succeeded else _protocol.FAILED)
        except ConnectionError:
            # The launcher was killed before it could do this.
            shutil.rmtree(self._plan.directory, ignore_errors=True)
            return
        while not succeeded and launcher.recv(1):
            pass


def _first_number(variables: tuple[str, ...], default: int) -> int:
    return next((int(os.environ[name]) for name in variables if name in os.environ), default)


def _connect(plan: Plan) -> socket.socket | None:
    """A connection to the launcher, or None when that is on another host."""
    launcher = socket.socket(socket.AF_UNIX)
    try:
        launcher.connect(plan.socket_path)
    except (FileNotFoundError, ConnectionRefusedError):
        launcher.close()
        return None
    return launcher


def _signal_pipe() -> int:
    """A descriptor from which the numbers of arriving signals can be read."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    for number in (signal.SIGCHLD, *_STOP_SIGNALS, *_SCRIPT_SIGNALS):
        signal.signal(number, lambda *_: None)
    return reader


if __name__ == "__main__":
    with contextlib.suppress(ConnectionError):  # The launcher has already ended the job.
        sys.exit(_Supervisor(Plan.from_words(sys.argv[1:])).run())
    sys.exit(1)
