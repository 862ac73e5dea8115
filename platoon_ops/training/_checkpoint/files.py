"""A checkpoint's place in its folder: which file to load, and how a new one replaces it.

Each save writes a draft under a name of its own, and then renames it. So the checkpoint and its
``.previous`` are whole at every moment, however many jobs save there. It takes no lock, which a
stopped job could hold for ever, and which some clusters' file systems lack.
"""

import contextlib
import glob
import os
import secrets
import shutil
import socket
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
import psutil

from channel import PlatoonError
from channel.extend import digest
from platoon_ops.training._checkpoint import archive

_ABANDONED_SECONDS = 3600  #: Nobody is writing a draft that has not changed for this long.

#: For each file, the fingerprint of what this process last saved or loaded there.
_last_seen: dict[Path, int] = {}


def previous(path: Path) -> Path:
    """Return the path at which the checkpoint before the latest one is kept."""
    return path.with_name(path.name + ".previous")


def _target(path: Path) -> Path:
    """Return the file that a path leads to through any symbolic links. It need not exist."""
    target = Path(os.path.realpath(path))
    with contextlib.suppress(FileNotFoundError):
        if not stat.S_ISREG(target.stat().st_mode):
            raise ValueError(f"{target} is not a regular file")
    return target


def newest(path: Path) -> Path | None:
    """Return the checkpoint, or the one before it if only that is left, or None."""
    candidates = path, previous(_target(path)), previous(path)
    return next((each for each in candidates if _target(each).exists()), None)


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


def _sync(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())


def _give_second_name(file: Path, name: Path) -> None:
    try:
        os.link(file, name)
    except OSError:  # Some file systems have no hard links.
        with open(file, "rb") as source, _create_like(name, file) as copy:
            shutil.copyfileobj(source, copy)
            _sync(copy)


class Draft:
    """The next checkpoint, while it is being written. ``cleanup`` removes all that is not kept."""

    def __init__(self, path: Path, cleanup: contextlib.ExitStack) -> None:
        self._path = path
        self._target = _target(path)
        self._cleanup = cleanup
        self._target.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned_drafts(self._target)
        self._draft = self._temporary_path()
        self._file = _create_like(self._draft, newest(path))
        cleanup.callback(self._close)
        self.writer = archive.Writer(self._file)

    def _temporary_path(self) -> Path:
        path = _new_draft_path(self._target)
        self._cleanup.callback(path.unlink, missing_ok=True)
        return path

    def _close(self) -> None:
        # On a full disk, this fails again to write what is buffered. That has been reported.
        with contextlib.suppress(OSError):
            self._file.close()

    def _keep_as_previous(self, buffer: np.ndarray) -> int | None:
        """Keep the current file and return its fingerprint, or None if it is missing or bad."""
        # Check it under a name of our own, since another job may replace it meanwhile.
        kept = self._temporary_path()
        try:
            _give_second_name(self._target, kept)
        except FileNotFoundError:
            return None
        with contextlib.ExitStack() as cleanup, naming_the_file(self._path):
            try:
                index, file = archive.read_index(cleanup.enter_context(open(kept, "rb")), cleanup)
                archive.check(index, archive.checksums(file, index, buffer))
            except archive.Damaged:
                return None  # It must not replace the last good one.
        os.replace(kept, previous(self._target))
        if self._path.is_symlink():
            # Let PATH.previous lead there too, unless the link is in a folder that is read-only.
            with contextlib.suppress(OSError):
                previous(self._path).unlink(missing_ok=True)
                previous(self._path).symlink_to(previous(self._target))
        return index.fingerprint

    def commit(self, buffer: np.ndarray) -> list[str]:
        """Make the draft the checkpoint, durably. Return what the user should be warned of."""
        self.writer.finish()
        _sync(self._file)
        self._file.close()
        replaced = self._keep_as_previous(buffer)
        os.replace(self._draft, self._target)
        # A rename is durable only once its directory has been synced.
        folder = os.open(self._target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
        expected = _last_seen.get(self._target, replaced)
        remember(self._target, self.writer.fingerprint)
        if replaced in (None, expected):
            return []
        return [
            f"Another job seems to save to {self._path} too. Each replaces the other's checkpoint, "
            "so give each job a path of its own."
        ]
