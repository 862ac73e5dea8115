"""A stand-in for the CUDA driver and NCCL, on host memory, written from NCCL's guide.

One shared library exports the functions of both. Its streams are asynchronous, it moves real data
between real ranks over Unix sockets, and it refuses what the guide forbids, with the reason on
stderr. So it tests how we call NCCL. It says nothing about NCCL itself, or about speed.

Each process has a GPU of its own, unless ``STAND_IN_BUS_ID`` gives several the same bus id.
"""

import ctypes
import enum
import functools
import hashlib
import subprocess
from pathlib import Path

import filelock

from channel._core.folders import private_temporary_folder

_FOLDER = Path(__file__).parent
_FLAGS = ["-std=c++17", "-O1", "-shared", "-fPIC", "-pthread", "-fwrapv", "-fvisibility=hidden"]


class Fault(enum.IntEnum):
    """What goes wrong in this process. The values are those of ``Fault`` in controls.h."""

    NONE = 0
    ASYNC_ERROR = 1  #: The next NCCL operation sets the asynchronous error, and never completes.
    HANG = 2  #: The next NCCL operation never completes, and reports nothing.
    WRONG_SUMS = 3  #: Until ``NONE``, every sum that this rank receives is too large by one.
    INIT_FAILS = 4  #: Until ``NONE``, ``ncclCommInitRank`` fails without meeting the other ranks.
    INIT_HANGS = 5  #: ``ncclCommInitRank`` blocks until ``NONE``, and then fails.


@functools.cache
def library() -> Path:
    """The shared library. The first process to ask compiles it, while the others wait."""
    sources = sorted([*_FOLDER.glob("*.cc"), *_FOLDER.glob("*.h")])
    content = b"".join([str(_FLAGS).encode(), *map(Path.read_bytes, sources)])
    path = private_temporary_folder() / f"stand-in-{hashlib.sha256(content).hexdigest()[:16]}.so"
    with filelock.FileLock(path.with_suffix(".lock")):
        if not path.exists():
            draft = path.with_suffix(".part")
            subprocess.run(["g++", *_FLAGS, *_FOLDER.glob("*.cc"), "-o", draft], check=True)
            draft.replace(path)
    return path


@functools.cache
def _loaded() -> ctypes.CDLL:
    return ctypes.CDLL(str(library()))


def inject(fault: Fault) -> None:
    """Replace this process's fault. "Next" means the next to be queued, not the next to run."""
    _loaded().standInInject(int(Fault(fault)))


def delay(seconds: float) -> None:
    """Make each copy, fill and NCCL operation that is queued from now on start this much later."""
    _loaded().standInDelay(ctypes.c_double(seconds))


def count(name: str) -> int:
    """How often this process has called the function of that name.

    Three more names count other things: ``"in_place"`` the collectives in their in-place form,
    ``"groups"`` the outermost groups that held a call, and ``"refusals"`` the reasons on stderr.
    """
    if name not in ("in_place", "groups", "refusals") and not hasattr(_loaded(), name):
        raise ValueError(f"The stand-in counts nothing named {name!r}.")
    return _loaded().standInCount(name.encode())
