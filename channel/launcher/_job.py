"""Start a job, watch it, and end all of it at the first failure."""

import functools
import json
import math
import os
import secrets
import selectors
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from channel._core.environment import (
    CONTROL_VARIABLE,
    JOB_VARIABLE,
    KEY_VARIABLE,
    Settings,
)

from ._logs import last_errors, log_stem
from ._outcome import ExitCode, JobError
from ._processes import adopt_orphans, describe_exit, end_descendants
from ._protocol import CONTROLLER, STOP, STOP_SECONDS, Plan, started_file
from ._relay import Relay
from ._remote import RemoteSupervisors
from ._request import Request
from ._runner import first_failure, record_failure, relayed_file
from ._segments import own_segments, remove_abandoned_segments
from ._shield import block_relayed_signals
from ._signals import Signals
from ._switchboard import Switchboard

# With STOP_SECONDS, the waits after a failure add up to less than 5 s.
_POLL_SECONDS = 0.05
_LAST_WORDS_SECONDS = 1.5
_SETTLE_SECONDS = 0.3
_MPIEXEC_SECONDS = 1.5

#: Holds the controller's ports and queue length as JSON, for ``Worker.default_parser``.
_CHANNEL_FLAGS_VARIABLE = "PLATOON_CHANNEL_FLAGS"

#: The path of a Unix socket holds about 100 bytes.
_LONGEST_TEMPORARY_FOLDER = 70


def folder_for_sockets() -> str:
    """The temporary folder, unless its path is too long."""
    folder = tempfile.gettempdir()
    return folder if len(os.fsencode(folder)) <= _LONGEST_TEMPORARY_FOLDER else "/tmp"


def run_job(request: Request, signals: Signals) -> None:
    """Run the ranks and their controller. Raise `JobError` unless all succeed.

    No descendant of the calling process outlives the call.
    """
    _open_standard_streams()
    adopt_orphans()
    with (
        tempfile.TemporaryDirectory(
            prefix="platoon-", dir=folder_for_sockets(), ignore_cleanup_errors=True
        ) as directory,
        selectors.DefaultSelector() as selector,
    ):
        if request.controller and request.leaves_this_host:
            os.environ[KEY_VARIABLE] = secrets.token_hex(32)
        job = _Job(request, directory, selector, signals)
        try:
            try:
                job.watch()
            finally:
                job.end()
        except JobError as error:
            # Only now, since a scheduler may have signalled a rank a moment before the launcher.
            raise job.interruption() or error from None


class _Job:
    """One attempt at a request: its processes, and the event loop that watches them."""

    def __init__(
        self,
        request: Request,
        directory: str,
        selector: selectors.BaseSelector,
        signals: Signals,
    ) -> None:
        self._request = request
        self._selector = selector
        self._signals = signals
        self._relayed: set[signal.Signals] = set()
        self._grace_ends = math.inf
        self._first_failure: tuple[int, str] | None = None
        self._has_lost_rank = False
        self._ending = False
        self._older_segments = own_segments()
        self._timeout = Settings.read().timeout
        self._command = request.mpiexec(directory)
        size = len(request.places)
        self._plan = Plan(
            size=size,
            command=request.command,
            directory=directory,
            devices=["" if place.is_guess else place.device for place in request.places],
            hosts=[place.host for place in request.places],
            logs=request.logs,
            environment={},
            news_seconds=min(self._timeout / 4, 30) if request.leaves_this_host else 0,
            grace=request.grace,
        )
        self._ranks = Switchboard(self._plan.socket_path, selector)
        self._remote = RemoteSupervisors(selector, self._ranks.lost)
        self._relay = Relay(directory, size, lambda: self._ending or bool(self._failure()))
        self._mpiexec: subprocess.Popen[bytes] | None = None
        self._controller: subprocess.Popen[bytes] | None = None
        self._workers_pipe = -1  #: Closing it tells the controller that the workers have ended.

    def watch(self) -> None:
        """Return when every process has succeeded; raise as soon as that cannot happen."""
        ranks, plan = self._ranks, self._plan
        if self._request.controller:
            plan = self._start_controller()
        elif self._request.is_experiment:
            plan = replace(plan, environment={CONTROL_VARIABLE: self._request.control_address})
        self._relay.heard = dict.fromkeys(range(plan.size), time.monotonic())
        if self._request.leaves_this_host:
            plan = replace(plan, contact=self._remote.listen(plan.size))
        self._mpiexec = mpiexec = self._start(self._command, plan, env=self._request.environment())
        self._await(lambda: mpiexec.poll() is not None)
        self._serve(lambda: not self._has_news(), _SETTLE_SECONDS)
        self._raise_failure()
        # Open MPI can abandon a job and still exit with code 0.
        if ranks.lost or mpiexec.returncode != 0 or ranks.running - {CONTROLLER}:
            raise self._unexplained_failure()
        if (controller := self._controller) is not None:
            self._relay.heard.clear()
            os.close(self._workers_pipe)
            self._await(lambda: controller.poll() is not None)

    def _start(self, mpiexec: list[str], plan: Plan, **options: Any) -> subprocess.Popen[bytes]:
        supervisor = [sys.executable, "-P", "-m", f"{__package__}._supervisor"]
        # In a session of its own, so that Ctrl-C reaches the launcher alone.
        process = subprocess.Popen(
            mpiexec + supervisor + plan.to_words(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
            preexec_fn=block_relayed_signals,
            **options,
        )
        for number, pipe in enumerate((process.stdout, process.stderr), start=1):
            assert pipe is not None
            self._selector.register(
                pipe, selectors.EVENT_READ, functools.partial(self._read, number)
            )
        return process

    def _start_controller(self) -> Plan:
        """Return the workers' plan, once the controller has been constructed."""
        plan, script = self._plan, self._request.controller
        ready = Path(plan.directory, "ready")
        reader, self._workers_pipe = os.pipe()
        job = {
            "folder": plan.directory,
            "ready": str(ready),
            "devices": plan.devices,
            "workers": reader,
        }
        own = replace(
            plan,
            command=script,
            environment={JOB_VARIABLE: json.dumps(job)},
            news_seconds=0,
            is_controller=True,
        )
        self._controller = controller = self._start([], own, pass_fds=[reader])
        os.close(reader)
        self._await(lambda: ready.exists() or controller.poll() is not None)
        if not ready.exists():
            raise JobError(
                ExitCode.LAUNCH_FAILED,
                f"{script[0]} ended without creating a Controller{self._see_log(CONTROLLER)}",
            )
        facts = json.loads(ready.read_text())
        command = (
            [plan.command[0], *shlex.split(facts["worker_args"])]
            if facts["worker_args"]
            else plan.command
        )
        environment = {CONTROL_VARIABLE: facts["address"]}
        # Not as arguments, which a worker with a parser of its own would refuse.
        if flags := facts.get("channel_flags"):
            environment[_CHANNEL_FLAGS_VARIABLE] = flags
        return replace(plan, command=command, environment=environment)

    def _await(self, done: Callable[[], object]) -> None:
        """Handle events until `done`, and raise if anything fails meanwhile."""
        ranks = self._ranks

        def is_over() -> object:
            if self._all_started():
                self._remote.stop_listening()
            self._act_on_signals()
            return self._trouble() or ranks.lost or done()

        self._serve(is_over)
        if ranks.lost and not self._failure():
            self._serve(lambda: self._exited() and not self._has_news(), _SETTLE_SECONDS)
        self._raise_failure()
        if ranks.lost:
            raise self._unexplained_failure()

    def _all_started(self) -> bool:
        return len((self._ranks.started | self._remote.started) - {CONTROLLER}) == self._plan.size

    def _act_on_signals(self) -> None:
        """Pass new signals on to the scripts. Raise if the job must end now."""
        if cause := self._signals.interrupt():
            raise _interrupted(cause)
        while self._signals.to_relay:
            number = self._signals.to_relay.pop(0)
            if not self._all_started():  # Then not every rank can have a handler.
                raise _interrupted(number.name)
            if number == signal.SIGTERM:
                self._grace_ends = time.monotonic() + self._plan.grace
            self._relayed.add(number)
            Path(relayed_file(self._plan.directory, number)).touch()
            self._ranks.send(bytes([number]))
            self._remote.send(bytes([number]))
        if time.monotonic() > self._grace_ends:
            raise _interrupted(f"SIGTERM; the job outlasted --grace {self._plan.grace:g}")

    def interruption(self) -> JobError | None:
        """The error to report if the job has ended because a script did not handle our signal."""
        rank, cause = self._first_failure or (0, "")
        for number in self._relayed.union(self._signals.to_relay):
            if number != signal.SIGTERM:
                if cause == describe_exit(-number):
                    name = self._request.name_of(rank)
                    return _interrupted(f"{number.name}, which {name} does not handle")
            elif cause == describe_exit(-number) or (not cause and self._has_lost_rank):
                return _interrupted(number.name)
        return None

    def _trouble(self) -> bool:
        """Put on record the failures that no supervisor reports, and say whether there is one."""
        plan = self._plan
        if plan.news_seconds and self._mpiexec is not None:
            limit = self._timeout + plan.news_seconds + 1  # A waiting rank can say more.
            for rank, moment in self._relay.heard.items():
                if time.monotonic() - moment > limit:
                    cause = "has given no sign of life within the timeout: is the link down?"
                    record_failure(plan.directory, rank, cause)
        for rank in set(self._ranks.succeeded) - {CONTROLLER}:
            if not os.path.exists(started_file(plan.directory, rank)) and any(
                os.path.exists(started_file(plan.directory, other)) for other in self._ranks.running
            ):
                cause = "exited before it created its Worker, for which the others wait"
                record_failure(plan.directory, rank, cause)
        return self._failure() is not None

    def _raise_failure(self) -> None:
        if failure := self._failure():
            rank, cause = failure
            self._serve(lambda: rank not in self._ranks.running, _LAST_WORDS_SECONDS)
            text = f"{self._request.name_of(rank)} {cause}{self._see_log(rank)}"
            raise JobError(ExitCode.RANK_FAILED, text)

    def _see_log(self, rank: int) -> str:
        """Show the end of a process's log, and return the words that point to it."""
        if not self._plan.logs:
            return ""
        print(last_errors(self._plan.logs, rank), end="", file=sys.stderr)
        return f"; see {log_stem(self._plan.logs, rank)}.err"

    def end(self) -> None:
        """End every process of the job, and remove what they leave in shared memory."""
        self._ending = True
        # Ending the job kills more ranks, which must not be taken for the cause.
        self._first_failure = self._failure()
        try:
            for number in self._relayed:
                os.unlink(relayed_file(self._plan.directory, number))
            self._remote.send(STOP)
            self._ranks.stop_ranks()
            self._serve(
                lambda: not (self._ranks.running or self._remote.any_running),
                STOP_SECONDS + _SETTLE_SECONDS,
            )
            self._ranks.close()
            self._remote.close()
            if self._mpiexec is not None:
                # Given the time, mpiexec removes its files and ends the ranks on other hosts.
                self._mpiexec.send_signal(signal.SIGINT)  # It has SIGTERM blocked.
                self._serve(self._exited, _MPIEXEC_SECONDS)
        finally:
            end_descendants(grace=0)
            remove_abandoned_segments(self._older_segments)

    def _unexplained_failure(self) -> JobError:
        """Describe a job that ended with no script seen to fail."""
        self._has_lost_rank = True
        ranks, code = self._ranks, self._mpiexec.returncode if self._mpiexec else None
        if CONTROLLER in ranks.lost:
            cause = "the controller was killed, or its supervisor was"
        elif code and not (ranks.started - {CONTROLLER} or self._relay.any_news):
            cause = f"{self._program} {describe_exit(code)} before it started a rank"
            return JobError(ExitCode.LAUNCH_FAILED, cause)
        elif code == -signal.SIGKILL:  # Ranks that are lost then only followed it.
            cause = f"{self._program} {describe_exit(code)}"
        elif ranks.lost and ranks.succeeded:
            cause = (
                f"rank {ranks.lost[0]} was killed after rank {ranks.succeeded[0]} had exited with "
                "code 0. MPI ends the job when a rank exits without finalizing it."
            )
        elif len(ranks.lost) == 1:
            cause = f"rank {ranks.lost[0]} was killed, or its supervisor was"
        elif code is None:
            cause = "mpiexec killed the ranks, as it does when one calls MPI's Abort"
        else:
            cause = f"{self._program} {describe_exit(code)}"
        return JobError(ExitCode.RANK_FAILED, cause)

    @property
    def _program(self) -> str:
        return "mpiexec" if self._command else "the supervisor"

    def _failure(self) -> tuple[int, str] | None:
        return first_failure(self._plan.directory)

    def _exited(self) -> bool:
        return self._mpiexec is not None and self._mpiexec.poll() is not None

    def _has_news(self) -> bool:
        return bool(self._selector.select(0))

    def _serve(self, until: Callable[[], object], seconds: float = math.inf) -> None:
        deadline = time.monotonic() + seconds
        while not until() and time.monotonic() < deadline:
            for key, _ in self._selector.select(_POLL_SECONDS):
                key.data(key.fileobj)

    def _read(self, stream: int, pipe: IO[bytes]) -> None:
        data = os.read(pipe.fileno(), 65536)
        if data:
            self._relay.take(stream, data)
        else:
            self._selector.unregister(pipe)
            pipe.close()


def _interrupted(cause: str) -> JobError:
    return JobError(ExitCode.OS_ERROR_OR_INTERRUPT, f"interrupted by {cause}")


def _open_standard_streams() -> None:
    """Put /dev/null in place of a closed stdin, stdout or stderr: the ranks borrow all three."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)
