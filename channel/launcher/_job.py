"""Start a job, watch it, and end all of it at the first failure."""

import contextlib
import functools
import math
import os
import selectors
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import IO

from ._mpiexec import mpiexec_command
from ._outcome import ExitCode, JobError
from ._processes import adopt_orphans, describe_exit, end_descendants
from ._protocol import GRACE_SECONDS, Plan
from ._runner import first_failure
from ._segments import mapped_segments, remove_segments
from ._switchboard import Switchboard

# With the scripts' grace, the waits after a failure add up to less than 5 s.
_POLL_SECONDS = 0.05
_LAST_WORDS_SECONDS = 1.5
_SETTLE_SECONDS = 0.3
_MPIEXEC_SECONDS = 1.5

#: The path of a Unix socket holds about 100 bytes.
_LONGEST_TEMPORARY_FOLDER = 70


def run_job(size: int, command: list[str]) -> None:
    """Run a script with its arguments on `size` ranks. Raise `JobError` unless all succeed.

    No descendant of the calling process outlives the call.
    """
    _open_standard_streams()
    adopt_orphans()
    folder = tempfile.gettempdir()
    if len(os.fsencode(folder)) > _LONGEST_TEMPORARY_FOLDER:
        folder = "/tmp"
    with (
        _caught_interrupts() as interrupts,
        tempfile.TemporaryDirectory(
            prefix="platoon-", dir=folder, ignore_cleanup_errors=True
        ) as directory,
        selectors.DefaultSelector() as selector,
    ):
        job = _Job(Plan(size, command, directory), selector, interrupts)
        try:
            job.watch()
        finally:
            job.end()


class _Job:
    def __init__(
        self, plan: Plan, selector: selectors.BaseSelector, interrupts: list[signal.Signals]
    ) -> None:
        self._plan = plan
        self._selector = selector
        self._interrupts = interrupts
        self._ending = False
        self._segments: set[bytes] = set()
        self._ranks = Switchboard(plan.socket_path, selector)
        mpiexec = mpiexec_command(plan.size) if plan.size > 1 else []
        supervisor = [sys.executable, "-P", "-m", f"{__package__}._supervisor"]
        # In a session of its own, so that Ctrl-C reaches the launcher alone.
        self._mpiexec = subprocess.Popen(
            mpiexec + supervisor + plan.to_words(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        for number, pipe in enumerate((self._mpiexec.stdout, self._mpiexec.stderr), start=1):
            assert pipe is not None
            selector.register(pipe, selectors.EVENT_READ, functools.partial(self._relay, number))

    def watch(self) -> None:
        """Return when every rank has succeeded; raise as soon as that cannot happen."""
        ranks = self._ranks
        self._serve(lambda: self._interrupts or self._failure() or ranks.lost or self._exited())
        self._segments = mapped_segments()  # Now, while ranks are still alive to show them.
        if self._interrupts:
            name = self._interrupts[0].name
            raise JobError(ExitCode.OS_ERROR_OR_INTERRUPT, f"interrupted by {name}")
        if not self._failure():
            self._serve(lambda: self._exited() and not self._has_news(), _SETTLE_SECONDS)
        if failure := self._failure():
            rank, cause = failure
            self._serve(lambda: rank not in ranks.running, _LAST_WORDS_SECONDS)
            raise JobError(ExitCode.RANK_FAILED, f"rank {rank} {cause}")
        if ranks.lost or self._mpiexec.returncode != 0:
            raise self._unexplained_failure()

    def end(self) -> None:
        self._ending = True
        try:
            self._ranks.stop_ranks()
            self._serve(lambda: not self._ranks.running, GRACE_SECONDS + _SETTLE_SECONDS)
            self._ranks.close()
            # Given the time, mpiexec removes its files and ends the ranks on other hosts.
            self._mpiexec.terminate()
            self._serve(self._exited, _MPIEXEC_SECONDS)
        finally:
            end_descendants(grace=0)
            remove_segments(self._segments)

    def _unexplained_failure(self) -> JobError:
        """Describe a job that ended with no script seen to fail."""
        ranks, code = self._ranks, self._mpiexec.returncode
        if not ranks.started:
            cause = f"{self._program} {describe_exit(code)} before it started a rank on this host"
            return JobError(ExitCode.LAUNCH_FAILED, cause)
        if ranks.lost and ranks.succeeded:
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
        return "mpiexec" if self._plan.size > 1 else "the supervisor"

    def _failure(self) -> tuple[int, str] | None:
        return first_failure(self._plan.directory)

    def _exited(self) -> bool:
        return self._mpiexec.poll() is not None

    def _has_news(self) -> bool:
        return bool(self._selector.select(0))

    def _serve(self, until: Callable[[], object], seconds: float = math.inf) -> None:
        deadline = time.monotonic() + seconds
        while not until() and time.monotonic() < deadline:
            for key, _ in self._selector.select(_POLL_SECONDS):
                key.data(key.fileobj)

    def _relay(self, stream: int, pipe: IO[bytes]) -> None:
        """Pass on mpiexec's output, but not its account of a failure whose cause we know."""
        data = os.read(pipe.fileno(), 65536)
        if not data:
            self._selector.unregister(pipe)
            pipe.close()
        elif not self._ending and not self._failure():
            while data:
                data = data[os.write(stream, data) :]


@contextlib.contextmanager
def _caught_interrupts() -> Iterator[list[signal.Signals]]:
    """Collect the signals that ask us to stop, instead of dying of them."""
    caught: list[signal.Signals] = []
    numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGQUIT]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
        numbers.append(signal.SIGHUP)
    previous = {
        number: signal.signal(number, lambda number, _: caught.append(signal.Signals(number)))
        for number in numbers
    }
    try:
        yield caught
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _open_standard_streams() -> None:
    """Put /dev/null in place of a closed stdin, stdout or stderr: the ranks borrow all three."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)
