"""A checkpoint's place in its folder: which file to load, and how a new one replaces it.

Each save writes a draft under a name of its own, and then renames it. So the checkpoint and its
``.previous`` are whole at every moment, however many jobs save there. It takes no lock, which a
stopped job could hold for ever, and which some clusters' file systems lack.
"""

import contextlib
import ctypes
import glob
import os
import secrets
import shutil
import socket
import stat
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import IO, NamedTuple, TypeVar

import numpy as np
import psutil

from channel import PlatoonError
from channel.extend import digest, spans_hosts
from platoon_ops.training._checkpoint import archive
from platoon_ops.training._checkpoint.boxes import PIECE_BYTES

T = TypeVar("T")

_ABANDONED_SECONDS = 3600  #: Nobody is writing a draft that has not changed for this long.
_SYNC_SECONDS = 0.1  #: The pause between two syncs of a draft that is being written.
_KEEP_SIZE = 1  #: Linux's ``FALLOC_FL_KEEP_SIZE``.

#: For each file, the fingerprint of what this process last saved or loaded there.
_last_seen: dict[Path, int] = {}


def previous(path: Path) -> Path:
    """Return the path at which the checkpoint before the latest one is kept."""
    return path.with_name(path.name + ".previous")


def _target(path: Path) -> Path:
    """Return the file that a path leads to through any symbolic links. It need not exist."""
    target = Path(os.path.realpath(path))
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        if not stat.S_ISREG(target.stat().st_mode):
            raise ValueError(f"{target} is not a regular file")
    return target


def newest(path: Path) -> Path | None:
    """Return the checkpoint, or the one before it if only that is left, or None."""
    candidates = path, previous(_target(path)), previous(path)
    return next((each for each in candidates if _target(each).exists()), None)


def identity(status: os.stat_result) -> list[int]:
    """Return numbers that change if a file is replaced or written to."""
    return [status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns]


def open_on_one_host(path: str, mode: str, cleanup: contextlib.ExitStack) -> IO[bytes] | None:
    """Open a file of rank 0's on another rank, or return None if that is not to be relied on."""
    if spans_hosts():
        return None
    try:
        return cleanup.enter_context(open(path, mode, buffering=0))
    except OSError:  # The rank may have a container or a user of its own.
        return None


def remember(path: Path, fingerprint: int) -> None:
    """Note what this process has found or left at a path."""
    _last_seen[_target(path)] = fingerprint


@contextlib.contextmanager
def naming_the_file(path: Path) -> Iterator[None]:
    """Turn what is wrong with a file's contents into a message for the user."""
    try:
        yield
    except archive.NewerFormat as error:
        raise PlatoonError(
            f"The checkpoint {path} has format {error}, and this release reads up to "
            f"{archive.FORMAT}. Upgrade platoon-ops."
        ) from None
    except archive.Damaged as error:
        cure = f" The one before it is {previous(path)}." if previous(path).exists() else ""
        raise PlatoonError(f"The checkpoint {path} is damaged ({error}).{cure}") from None


def _this_host() -> str:
    return f"{digest(socket.gethostname()):x}"


def _draft_prefix(target: Path) -> str:
    return f"{target.name[:40]}.part-"  # A draft's name must fit where the checkpoint's just does.


def _new_draft_path(target: Path) -> Path:
    owner = f"{_this_host()}-{os.getpid()}-{secrets.token_hex(4)}"
    return target.with_name(_draft_prefix(target) + owner)


def _remove_abandoned_drafts(target: Path) -> None:
    """Remove what jobs that were killed during a save have left."""
    pattern = glob.escape(_draft_prefix(target)) + "*-*-" + "[0-9a-f]" * 8
    for draft in target.parent.glob(pattern):
        *_, host, pid, _ = draft.name.split("-")
        with contextlib.suppress(OSError, ValueError):  # It is gone, or it is none of ours.
            owner_has_ended = not psutil.pid_exists(int(pid)) and host == _this_host()
            if owner_has_ended or time.time() - draft.stat().st_ctime > _ABANDONED_SECONDS:
                draft.unlink()


def _create_like(path: Path, model: Path | None) -> IO[bytes]:
    """Create a file with the owner, group, mode and access lists of ``model``, if there is one."""
    if model is None:
        return open(path, "xb")
    status = model.stat()
    # It begins private, since whoever opened it before the mode was set could go on reading.
    file = open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600))  # noqa: SIM115
    # A user may be allowed to set the group but not the owner, and some file systems have neither.
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
        with contextlib.suppress(OSError):
            os.chown(path, owner, group)
    with contextlib.suppress(OSError):
        shutil.copystat(model, path)
    return file


def _reserve(file: IO[bytes], size: int) -> None:
    """Ask for a file's blocks in advance, as ``numpy.save`` does. Writing is then faster.

    It is only a hint, so its result does not matter. ``os.posix_fallocate`` is more than that: on a
    file system that cannot reserve blocks, it writes to each of them.
    """
    if sys.platform == "linux":
        offset, length = ctypes.c_int64(0), ctypes.c_int64(size)
        ctypes.CDLL(None).fallocate(file.fileno(), _KEEP_SIZE, offset, length)


def _give_second_name(file: Path, name: Path) -> None:
    try:
        os.link(file, name)
    except OSError:  # Some file systems have no hard links.
        with open(file, "rb") as source, _create_like(name, file) as copy:
            shutil.copyfileobj(source, copy)
            copy.flush()
            os.fsync(copy.fileno())


def _drop_from_cache(path: Path) -> None:
    """Free the memory that caches a file which will not be read again."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError), open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _start_thread(work: Callable[[], T], cleanup: contextlib.ExitStack) -> Future[T] | None:
    """Start work that ``cleanup`` waits for. Return None if Python cannot, as in ``atexit``."""
    try:
        return cleanup.enter_context(ThreadPoolExecutor(1)).submit(work)
    except RuntimeError:
        return None


class _Current(NamedTuple):
    """The file that a save is about to replace."""

    identity: list[int] | None  #: None if there is no file.
    second_name: Path
    fingerprint: int | None  #: None unless the file is good.


class Draft:
    """The next checkpoint, while it is being written. ``cleanup`` removes all that is not kept.

    ``size`` is about how many bytes it will have. While the ranks write them, one thread checks the
    file that is to be replaced, and another syncs what has been written so far.
    """

    def __init__(self, path: Path, size: int, cleanup: contextlib.ExitStack) -> None:
        self._path = path
        self._target = _target(path)
        self._temporary_paths: list[Path] = []
        cleanup.callback(self._remove_temporary_files)
        self._target.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned_drafts(self._target)
        self.location = self._temporary_path()
        self.file = cleanup.enter_context(_create_like(self.location, newest(path)))
        _reserve(self.file, size)
        self._is_written = threading.Event()
        self._current = _start_thread(self._look_ahead, cleanup)
        self._syncing = _start_thread(self._sync_until_written, cleanup)
        cleanup.callback(self._is_written.set)

    def _temporary_path(self) -> Path:
        path = _new_draft_path(self._target)
        self._temporary_paths.append(path)
        return path

    def _remove_temporary_files(self) -> None:
        for path in self._temporary_paths:
            path.unlink(missing_ok=True)

    def _sync_until_written(self) -> None:
        while not self._is_written.wait(_SYNC_SECONDS):
            os.fsync(self.file.fileno())

    def _look_ahead(self) -> _Current:
        _drop_from_cache(previous(self._target))
        return self._check_current()

    def _check_current(self) -> _Current:
        """Check the current file under a second name, since another job may replace it."""
        kept = self._temporary_path()
        try:
            seen = identity(self._target.stat())
            _give_second_name(self._target, kept)
        except FileNotFoundError:
            return _Current(None, kept, None)
        with contextlib.ExitStack() as cleanup, naming_the_file(self._path):
            try:
                index, file = archive.read_index(cleanup.enter_context(open(kept, "rb")), cleanup)
                buffer = np.empty(PIECE_BYTES, np.uint8)
                archive.check(index, archive.checksums(file, index, buffer))
            except archive.Damaged:
                return _Current(seen, kept, None)
        return _Current(seen, kept, archive.fingerprint(index.members))

    def _make_previous(self, kept: Path) -> None:
        os.replace(kept, previous(self._target))
        if self._path.is_symlink():
            # Let PATH.previous lead there too, unless the link is in a folder that is read-only.
            with contextlib.suppress(OSError):
                previous(self._path).unlink(missing_ok=True)
                previous(self._path).symlink_to(previous(self._target))

    def commit(self, fingerprint: int) -> list[str]:
        """Make the draft the checkpoint, durably. Return what the user should be warned of."""
        self._is_written.set()
        if self._syncing:
            self._syncing.result()  # The system reports a failure to write only to the first sync.
        os.fsync(self.file.fileno())
        self.file.close()
        current = self._current.result() if self._current else self._check_current()
        if self._target.exists() and identity(self._target.stat()) != current.identity:
            current = self._check_current()  # Another job has saved meanwhile.
        if current.fingerprint is not None:  # A damaged file must not replace the last good one.
            self._make_previous(current.second_name)
        os.replace(self.location, self._target)
        # A rename is durable only once its directory has been synced.
        folder = os.open(self._target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)

        expected = _last_seen.get(self._target, current.fingerprint)
        remember(self._target, fingerprint)
        if current.fingerprint in (None, expected):
            return []
        return [
            f"Another job seems to save to {self._path} too. Each replaces the other's checkpoint, "
            "so give each job a path of its own."
        ]
