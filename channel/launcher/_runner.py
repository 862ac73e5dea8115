"""Run the user's script as ``python script.py`` would, but end at once when it fails.

Python's orderly shutdown would wait for threads, child processes and the other ranks.

This file is started by its path and imports the standard library alone, so the script is the
first to load NumPy or MPI and can configure them beforehand.
"""

import builtins
import contextlib
import importlib.abc
import io
import os
import signal
import sys
import time
import types
from typing import NoReturn

_FAILURE = "failure"
_WAIT_TO_BE_STOPPED_SECONDS = 10
_LAUNCHER_NOTICES_SECONDS = 0.5


def record_failure(directory: str, rank: int, cause: str) -> bool:
    """Record why a rank failed, unless a failure is on record. Return whether it is the first."""
    try:
        # A symbolic link appears with its content in one step, and only once.
        os.symlink(f"{rank} {cause}", os.path.join(directory, _FAILURE))
    except FileExistsError:
        return False
    except FileNotFoundError:  # The launcher has cleared up already.
        pass
    return True


def first_failure(directory: str) -> tuple[int, str] | None:
    """The rank and the cause on record, if any."""
    try:
        rank, cause = os.readlink(os.path.join(directory, _FAILURE)).split(" ", 1)
    except FileNotFoundError:
        return None
    return int(rank), cause


def relayed_file(directory: str, number: int) -> str:
    """The path of a file that exists from the launcher's getting a signal until it ends the job."""
    return os.path.join(directory, f"relayed-{number}")


def _outlive_signals_to_the_job(directory: str) -> None:
    """Keep a controller with no handlers of its own serving while the workers save their state.

    A signal that the launcher did not get as well still kills it.
    """
    numbers = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)

    def handle(number: int, frame: types.FrameType | None) -> None:
        deadline = time.monotonic() + _LAUNCHER_NOTICES_SECONDS
        while not first_failure(directory) and time.monotonic() < deadline:
            if os.path.exists(relayed_file(directory, number)):
                return
            time.sleep(0.01)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    def reset_in_child() -> None:
        for number in numbers:
            if signal.getsignal(number) is handle:
                signal.signal(number, signal.SIG_DFL)

    for number in numbers:
        signal.signal(number, handle)
    os.register_at_fork(after_in_child=reset_in_child)


class _ScriptLoader(importlib.abc.SourceLoader):
    """Loads a script with no bytecode cache."""

    def __init__(self, path: str) -> None:
        self.path = path

    def get_filename(self, fullname: str) -> str:
        return self.path

    def get_data(self, path: str) -> bytes:
        with io.open_code(path) as file:
            return file.read()


def _run_as_main(path: str) -> None:
    # runpy would take ``__main__`` away again after the last line, while threads and process
    # pools may still be pickling its functions.
    loader = _ScriptLoader(path)
    module = types.ModuleType("__main__")
    vars(module).update(__file__=path, __loader__=loader, __builtins__=builtins)
    sys.modules["__main__"] = module
    if "PYTHONSAFEPATH" not in os.environ:
        sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    loader.exec_module(module)


def _show(error: BaseException, path: str) -> None:
    if isinstance(error, SystemExit):
        if not isinstance(error.code, int):
            print(error.code, file=sys.stderr)
        return
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_code.co_filename != path:
        frames = frames.tb_next
    sys.excepthook(type(error), error.with_traceback(frames), frames)


def _exit_code(error: BaseException) -> int:
    if not isinstance(error, SystemExit):
        return 1
    if error.code is None:
        return 0
    return error.code if isinstance(error.code, int) else 1


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def _fail(error: BaseException, directory: str, rank: int, path: str) -> NoReturn:
    code = _exit_code(error)
    exited = isinstance(error, SystemExit)
    cause = f"exited with code {code}" if exited else f"raised {type(error).__name__}"
    try:
        _flush()
        if record_failure(directory, rank, cause):
            _show(error, path)
            _flush()
            if abort := sys.modules.get("channel._runtime.abort"):  # It may have a trace to end.
                abort.prepare_to_abort(cause)
        else:
            # Ending now could have mpiexec kill the first rank in the middle of its traceback.
            time.sleep(_WAIT_TO_BE_STOPPED_SECONDS)
    finally:
        os._exit(code % 256 or 1)


def _main() -> None:
    _, directory, rank, *sys.argv = sys.argv
    path = os.path.abspath(sys.argv[0])
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # One write a line: print's separate writes would mix with the other ranks'.
            stream.reconfigure(line_buffering=True, write_through=False)
    if int(rank) < 0:
        _outlive_signals_to_the_job(directory)
    pid = os.getpid()
    try:
        _run_as_main(path)
    except BaseException as error:
        if _exit_code(error) == 0 or os.getpid() != pid:
            raise
        _fail(error, directory, int(rank), path)


if __name__ == "__main__":
    _main()
