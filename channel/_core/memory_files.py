"""Files that live in memory."""

import ctypes
import os
import sys
import tempfile
from typing import BinaryIO

_CLOSE_ON_EXEC = 1  #: MFD_CLOEXEC


def memory_file(label: str) -> BinaryIO:
    """A file with no name, which is gone when the last process has let go of it."""
    if sys.platform != "linux":
        return tempfile.TemporaryFile()
    # conda-forge builds Python against an old C library, and so without os.memfd_create.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(label.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return open(descriptor, "r+b")
