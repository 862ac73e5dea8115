"""The process between mpiexec and one rank's script.

It starts the script with the rank's device and threads, passes signals on to it, reports how it
ends, and clears up after it. `_protocol` describes its exchange with the launcher.
"""

import contextlib
import math
import os
import select
import shutil
import signal
import socket
import sys
import tempfile
import time
from itertools import count

from channel._core.environment import STARTED_VARIABLE, WORLD_VARIABLE
from channel._devices.names import SOME_WITHOUT_GPU_VARIABLE, binding, visible_gpus

from . import _protocol, _remote, _runner
from ._gpus import restore_visible_gpus
from ._logs import open_logs
from ._mpiexec import own_rank
from ._processes import adopt_orphans, describe_exit, end_descendants, guard_against_sigkill
from ._protocol import Plan, started_file
from ._segments import describe_space, own_segments, remove_abandoned_segments
from ._shield import RELAYED_SIGNALS
from ._threads import thread_settings

#: mpiexec ends the job when a supervisor fails, and drops what it has not yet forwarded.
_FORWARDING_SECONDS = 0.5
_IDLE_SECONDS = 3600.0

# A scheduler that signals every process reaches the script twice: by itself, and through the
# launcher. If a signal reaches us directly, the script, in our process group, has it too. So a
# signal from the launcher is held back for a moment, and dropped if it is only such an echo.
_HOLD_SECONDS = 0.2
_ECHO_SECONDS = 1.0


class _Supervisor:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._rank = own_rank() if plan.size > 1 else 0
        if plan.is_controller:
            self._rank = _protocol.CONTROLLER
        self._older_segments = own_segments()
        self._launcher = _connect(plan)  #: None on another host.
        self._orders = self._launcher
        self._directory = plan.directory
        if self._launcher is None:
            self._directory = tempfile.mkdtemp(prefix="platoon-")
            self._orders = _remote.connect(plan.contact, self._rank) if plan.contact else None
            # While the connection is open, the launcher gives this host the time to clear up.
            guard_against_sigkill(self._clear_up, (self._orders or sys.stdout).fileno())
        restore_visible_gpus(on_launchers_host=self._launcher is not None)
        self._signals = _signal_pipe()
        self._received: dict[int, float] = {}  #: When each signal last reached us directly.
        self._held: dict[int, float] = {}  #: When each of the launcher's signals arrived.
        self._is_stopped_by_signal = False

    def run(self) -> int:
        adopt_orphans()
        self._tell(_protocol.ALIVE)
        streams = self._borrow_streams()
        code: int | None = 1
        try:
            code = self._wait(self._start_script(streams))
            if code:
                hint = describe_space() if code == -signal.SIGBUS else ""
                _runner.record_failure(self._directory, self._rank, describe_exit(code) + hint)
        except (ValueError, OSError) as error:
            _runner.record_failure(self._directory, self._rank, f"could not start: {error}")
        finally:
            end_descendants(_protocol.STOP_SECONDS)
        if code == 0:
            self._tell(_protocol.ENDED)
        if self._launcher is None:
            self._report_from_afar(succeeded=code == 0)
        elif not self._is_stopped_by_signal:
            self._report(self._launcher, succeeded=code == 0)
        return 0 if code == 0 else 1

    def _clear_up(self) -> None:
        """Remove the job's files from this host, where no launcher is left to do it."""
        shutil.rmtree(self._directory, ignore_errors=True)
        remove_abandoned_segments(self._older_segments)

    def _environment(self) -> dict[str, str]:
        plan, rank = self._plan, self._rank
        environ = {**os.environ, **plan.environment, "PYTHONUNBUFFERED": "1"}
        if plan.is_controller:
            return environ
        neighbours = [r for r, host in enumerate(plan.hosts) if host == plan.hosts[rank]]
        environ.update(thread_settings(len(neighbours), os.environ))
        environ[WORLD_VARIABLE] = str(plan.size)
        environ[STARTED_VARIABLE] = started_file(self._directory, rank)
        devices = [plan.devices[r] for r in neighbours]
        if plan.hosts[rank] and not any(devices) and (gpus := len(visible_gpus())):
            devices = [f"cuda{index % gpus}" for index in range(len(devices))]
        if device := devices[neighbours.index(rank)]:
            shared = devices.count(device) > 1
            environ.update(binding(device, shared=shared))
            all_cuda = all(each and each.startswith("cuda") for each in devices)
            environ[SOME_WITHOUT_GPU_VARIABLE] = "" if all_cuda else "1"
        return environ

    def _start_script(self, streams: list[int]) -> int:
        plan = self._plan
        if plan.logs:
            for stream in streams:
                os.close(stream)
            streams = open_logs(plan.logs, self._rank)
        actions: list[tuple] = [(os.POSIX_SPAWN_DUP2, *pair) for pair in zip(streams, count())]
        if self._rank != 0:
            actions.append((os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0))
        runner = [sys.executable, "-P", _runner.__file__, self._directory, str(self._rank)]
        # Unlike subprocess, this leaves open the descriptors on which MPI reaches mpiexec.
        pid = os.posix_spawn(
            sys.executable, runner + plan.command, self._environment(), file_actions=actions
        )
        for stream in streams:
            os.close(stream)
        return pid

    def _tell(self, news: str) -> None:
        if self._plan.news_seconds:
            with contextlib.suppress(OSError):
                os.write(2, f"{_protocol.NEWS_MARK}{self._rank} {news}\n".encode())

    def _report_from_afar(self, succeeded: bool) -> None:
        failure = _runner.first_failure(self._directory)
        if failure is not None:
            self._tell(failure[1])
        if succeeded:  # MPI has been finalized, and removes its own segments.
            shutil.rmtree(self._directory, ignore_errors=True)
        else:
            self._clear_up()
        if self._orders is None:
            time.sleep(_FORWARDING_SECONDS if failure else 0)
        elif not self._is_stopped_by_signal:
            _remote.report_end(self._orders, succeeded)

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
        """Return the script's exit code, or None when we are told to stop."""
        sources = [self._signals] + ([self._orders.fileno()] if self._orders else [])
        grace_ends = math.inf
        while True:
            deadline = min([grace_ends, *(at + _HOLD_SECONDS for at in self._held.values())])
            timeout = min(deadline - time.monotonic(), self._plan.news_seconds or _IDLE_SECONDS)
            ready, _, _ = select.select(sources, [], [], max(timeout, 0))
            self._tell(_protocol.ALIVE)
            now = time.monotonic()
            if self._signals in ready:
                self._received.update(dict.fromkeys(os.read(self._signals, 4096), now))
            if self._orders and self._orders.fileno() in ready:
                orders = _receive_orders(self._orders)
                if not orders or _protocol.STOP in orders:
                    return None
                for number in orders:
                    self._held.setdefault(number, now)
            self._pass_on_signals(script, now)
            code = _reap(script)
            is_terminated = signal.SIGTERM in self._received
            if is_terminated:
                # The launcher's own deadline comes first, if it got the signal too.
                grace_ends = min(grace_ends, now + self._plan.grace + _ECHO_SECONDS)
            # mpiexec ends a job with these signals, so the cause lies with another rank.
            if (
                signal.SIGINT in self._received
                or (is_terminated and code == -signal.SIGTERM)
                or now > grace_ends
            ):
                self._is_stopped_by_signal = True
                return None
            if code is not None:
                return code

    def _pass_on_signals(self, script: int, now: float) -> None:
        for number, arrived in list(self._held.items()):
            if now >= arrived + _HOLD_SECONDS:
                del self._held[number]
                if self._received.get(number, -math.inf) < arrived - _ECHO_SECONDS:
                    os.kill(script, number)

    def _report(self, launcher: socket.socket, succeeded: bool) -> None:
        try:
            launcher.sendall(_protocol.SUCCEEDED if succeeded else _protocol.FAILED)
        except ConnectionError:
            self._clear_up()  # The launcher was killed before it could.
            return
        while not succeeded and launcher.recv(1):
            pass


def _reap(script: int) -> int | None:
    """Collect ended children, adopted orphans too. Return the script's exit code if it is one."""
    while (ended := os.waitpid(-1, os.WNOHANG))[0]:
        if ended[0] == script:
            return os.waitstatus_to_exitcode(ended[1])
    return None


def _receive_orders(launcher: socket.socket) -> bytes:
    """Return the orders that have arrived, or nothing if the launcher is gone."""
    try:
        return launcher.recv(4096)
    except ConnectionError:
        return b""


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
    for number in (signal.SIGCHLD, signal.SIGINT, *RELAYED_SIGNALS):
        signal.signal(number, lambda *_: None)
    # mpiexec has them blocked, and the script would inherit that.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, RELAYED_SIGNALS)
    return reader


if __name__ == "__main__":
    with contextlib.suppress(ConnectionError):  # The launcher has already ended the job.
        sys.exit(_Supervisor(Plan.from_words(sys.argv[1:])).run())
    sys.exit(1)
