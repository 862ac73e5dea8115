"""The cache of compiled code: one file for each version of the code and each processor.

A file is its own SHA-256, followed by the object code. It is replaced in one step and never
changed, so reading it needs no lock, and a damaged one counts as missing.

When it is missing, one process of a host compiles while the others sleep. That process holds a
lock, and touches the lock's file every second. If that stops, as when its job is suspended, the
others turn to the next lock of a series.
"""

import contextlib
import hashlib
import itertools
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import platformdirs

from channel._core.errors import PlatoonError
from channel._core.folders import private_temporary_folder
from channel._core.sources import DIGEST, ROOT
from channel._core.util import digest
from channel._native.target import describe_processor
from channel._runtime.abort import report

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_HEARTBEAT_SECONDS = 1
_PATIENCE_SECONDS = 5  #: For the next heartbeat.

#: Returns the code. While it works, it calls its argument about once a second.
Compile = Callable[[Callable[[], None]], bytes]


def object_code() -> bytes:
    """The native transports for this machine."""
    return cached_code(f"transports-{DIGEST}-{digest(describe_processor()):x}", _compile)


def cached_code(name: str, compile_code: Compile) -> bytes:
    """The code of that name, from the first folder that has it or can take it."""
    for path in _paths(name):
        if code := _read(path):
            return code
    for path in _paths(name):
        with contextlib.suppress(OSError):  # This folder cannot be written to.
            path.parent.mkdir(parents=True, exist_ok=True)
            return _compile_once_on_this_host(path, compile_code)
    return compile_code(lambda: None)


def _paths(name: str) -> Iterator[Path]:
    yield Path(
        os.environ.get("PLATOON_CACHE_DIR") or platformdirs.user_cache_dir("platoon-ops"), name
    )
    with contextlib.suppress(OSError, PlatoonError):
        yield private_temporary_folder() / name


def _read(path: Path) -> bytes | None:
    try:
        content = path.read_bytes()
    except OSError:
        return None
    checksum, code = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    return code if hashlib.sha256(code).digest() == checksum else None


def _write(path: Path, code: bytes) -> None:
    draft = path.with_name(f"{path.name}.{socket.gethostname()}.{os.getpid()}.part")
    try:
        draft.write_bytes(hashlib.sha256(code).digest() + code)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _compile_once_on_this_host(path: Path, compile_code: Compile) -> bytes:
    import filelock  # A warm start has no use for it, and it imports asyncio.

    # The host's name keeps hosts with a shared home apart: not all such file systems can lock.
    locks = (Path(f"{path}.{socket.gethostname()}.{number}.lock") for number in itertools.count())
    lock_file, heartbeat, heard_at = next(locks), None, time.monotonic()
    while not (code := _read(path)):
        try:
            with filelock.FileLock(lock_file).acquire(timeout=0.2):
                code = _read(path) or compile_code(lock_file.touch)
                _write(path, code)
                return code
        except filelock.Timeout:
            with contextlib.suppress(FileNotFoundError):
                if (latest := lock_file.stat().st_mtime_ns) != heartbeat:
                    heartbeat, heard_at = latest, time.monotonic()
            if time.monotonic() - heard_at > _PATIENCE_SECONDS:
                lock_file, heard_at = next(locks), time.monotonic()
    return code


def run_builder(
    command: Sequence[str],
    heartbeat: Callable[[], None],
    variables: Mapping[str, str] | None = None,
) -> int:
    """Run a compiler, keep up the heartbeat, and return its exit code."""
    with subprocess.Popen(command, env=variables, stdin=subprocess.DEVNULL) as builder:
        try:
            while builder.returncode is None:
                heartbeat()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    builder.wait(_HEARTBEAT_SECONDS)
        finally:
            builder.kill()
    return builder.returncode


def _compile(heartbeat: Callable[[], None]) -> bytes:
    report(
        f"platoon-ops: compiling the transports on {socket.gethostname()}. "
        "That happens once, and takes about 20 seconds."
    )
    variables = {**os.environ, "NUMBA_DISABLE_JIT": "0"}
    # The builder must import this very code, however this process came to find it.
    variables["PYTHONPATH"] = os.pathsep.join([str(ROOT), *filter(None, sys.path)])
    with tempfile.NamedTemporaryFile(prefix="platoon-") as output:
        command = [sys.executable, "-P", "-m", "channel._native.build", output.name, DIGEST]
        if exit_code := run_builder(command, heartbeat, variables):
            raise PlatoonError(
                f"Compiling the transports failed on {socket.gethostname()}, with exit code "
                f"{exit_code}. The compiler's own message is above."
            )
        return output.read()
