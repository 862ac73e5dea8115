"""Running commands side by side, up to a deadline."""

import contextlib
import dataclasses
import signal
import subprocess
import time
from pathlib import Path

import psutil

GRACE_SECONDS = 5  #: Between interrupting a command and killing it.


@dataclasses.dataclass
class Command:
    """It runs in ``folder``, and leaves the files ``stdout`` and ``stderr`` there."""

    arguments: list
    env: dict
    folder: Path
    cores: int
    started: float | None = None
    seconds: float = 0
    code: int | None = None  #: None unless it ended by itself.

    def start(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        self.started = time.monotonic()
        with open(self.folder / "stdout", "w") as out, open(self.folder / "stderr", "w") as err:
            self.process = subprocess.Popen(
                list(map(str, self.arguments)),
                env=self.env,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
            )

    def is_running(self):
        self.code, self.seconds = self.process.poll(), time.monotonic() - self.started
        return self.code is None

    def lines(self, stream="stdout"):
        return (self.folder / stream).read_text(errors="replace").strip().splitlines()


def run_all(commands, cores, deadline):
    """Start the commands in order as cores come free. One that needs more than all runs alone."""
    waiting, running = list(commands), []
    try:
        while (waiting or running) and time.monotonic() < deadline:
            free = cores - sum(command.cores for command in running)
            if waiting and (waiting[0].cores <= free or not running):
                waiting[0].start()
                running.append(waiting.pop(0))
            else:
                time.sleep(0.1)
            running = [command for command in running if command.is_running()]
    finally:
        stop(running)


def stop(commands):
    """Interrupt the commands, so that pytest still reports, and then kill all that is left."""
    processes = []
    for command in commands:
        with contextlib.suppress(psutil.NoSuchProcess):
            root = psutil.Process(command.process.pid)
            processes += [root, *root.children(recursive=True)]
            root.send_signal(signal.SIGINT)
    for process in psutil.wait_procs(processes, GRACE_SECONDS)[1]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, 0.5)
