"""The shared memory that MPI leaves in /dev/shm when its ranks do not finalize."""

import contextlib
import os
import re
import time

import psutil

#: MPICH's and Open MPI's names for memory that belongs to one job.
_SEGMENT = re.compile(rb"(/dev/shm/(?:mpich_shm_|sm_segment\.)\S+)$", re.MULTILINE)
_MAPPING_SECONDS = 0.2  #: Far longer than MPI takes from making a segment to mapping it.


def own_segments() -> set[bytes]:
    """The paths of this user's MPI segments (Linux only)."""
    paths = set()
    with contextlib.suppress(OSError):
        for entry in os.scandir(b"/dev/shm"):
            with contextlib.suppress(OSError):
                if _SEGMENT.match(entry.path) and entry.stat().st_uid == os.getuid():
                    paths.add(entry.path)
    return paths


def _mapped_segments() -> set[bytes]:
    paths: set[bytes] = set()
    for process in psutil.process_iter():
        with contextlib.suppress(OSError), open(f"/proc/{process.pid}/maps", "rb") as maps:
            paths.update(_SEGMENT.findall(maps.read()))
    return paths


def remove_abandoned_segments(older: set[bytes]) -> None:
    """Remove those that are not in ``older`` and that no process has mapped.

    Asking our own ranks what they have mapped would miss the segment of one that was
    killed while it started MPI.
    """
    candidates = own_segments() - older
    if candidates and candidates - _mapped_segments():
        time.sleep(_MAPPING_SECONDS)
    for path in candidates and candidates - _mapped_segments():
        with contextlib.suppress(OSError):
            os.unlink(path)
