"""The shared memory that MPI leaves in /dev/shm when its ranks do not finalize."""

import contextlib
import os
import re

import psutil

#: MPICH's and Open MPI's names for memory that belongs to one job.
_SEGMENT = re.compile(rb" (/dev/shm/(?:mpich_shm_|sm_segment\.)\S+)$", re.MULTILINE)


def mapped_segments() -> set[bytes]:
    """The paths of the MPI segments that our descendants have mapped (Linux only)."""
    paths: set[bytes] = set()
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(OSError), open(f"/proc/{process.pid}/maps", "rb") as maps:
            paths.update(_SEGMENT.findall(maps.read()))
    return paths


def remove_segments(paths: set[bytes]) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            os.unlink(path)
