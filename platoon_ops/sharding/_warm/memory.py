"""Arrays in memory that the caller and its ranks all map.

The memory comes in slabs, each a file with no name, so that a thousand variables do not take a
thousand descriptors. A page costs nothing until it is written to. No range of a slab is given out
twice: its pages go back to the system with its last array, and a slab goes with its last range.
"""

import itertools
import math
import mmap
import os
import sys
import weakref
from typing import NamedTuple

import numpy as np

from channel.extend import memory_file

_SLAB_BYTES = 2**28
_slab_numbers = itertools.count()


class Place(NamedTuple):
    """Where an array lies."""

    slab: int
    path: str  #: Opens the slab for as long as the caller has the array.
    offset: int
    capacity: int
    shape: tuple[int, ...]
    dtype: str


def shaped(memory: np.ndarray, shape: tuple[int, ...], dtype: np.dtype | str) -> np.ndarray:
    """A view of the first of these bytes."""
    return memory[: math.prod(shape) * np.dtype(dtype).itemsize].view(dtype).reshape(shape)


class _Slab:
    def __init__(self, size: int) -> None:
        self.number, self.owner = next(_slab_numbers), os.getpid()
        file = memory_file("platoon-arrays")
        weakref.finalize(self, file.close).atexit = False
        descriptor = file.fileno()
        os.ftruncate(descriptor, size)
        self.path = f"/proc/{self.owner}/fd/{descriptor}"
        self.used = 0
        self.map = mmap.mmap(descriptor, size)

    def take(self, size: int) -> np.ndarray:
        memory = np.frombuffer(self.map, np.uint8, size, self.used)
        weakref.finalize(memory, self._release, self.used, size).atexit = False
        self.used += size
        return memory

    def _release(self, offset: int, size: int) -> None:
        if os.getpid() == self.owner:  # A forked child would wipe its parent's array.
            self.map.madvise(mmap.MADV_REMOVE, offset, size)


_newest: _Slab | None = None


def _slab_with_room(size: int) -> _Slab:
    global _newest
    if _newest is None or _newest.owner != os.getpid() or _newest.used + size > len(_newest.map):
        _newest = _Slab(max(size, _SLAB_BYTES))
    return _newest


class Buffer:
    """In the caller: one array in shared memory, which may change its shape."""

    def __init__(self) -> None:
        self.array: np.ndarray = np.empty(0)
        self.place = Place(-1, "", 0, 0, (), "")
        self._memory: np.ndarray = np.empty(0, np.uint8)

    def _is_lent(self) -> bool:
        # Not counting our attributes, the arguments of getrefcount, and our array's base. NumPy
        # makes the bytes the base of every view of a view of them.
        return sys.getrefcount(self.array) > 2 or sys.getrefcount(self._memory) > 3

    def resize(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        """Make ``array`` one of this shape, with any content, that nothing else refers to."""
        place, is_lent = self.place, self._is_lent()
        if place.capacity and not is_lent and shape == place.shape and dtype == self.array.dtype:
            return
        # Twice what is needed, so that an array that grows does not move every time.
        pages = 2 * math.prod(shape) * dtype.itemsize // mmap.PAGESIZE + 1
        size = pages * mmap.PAGESIZE
        if is_lent or not size // 2 <= place.capacity <= 8 * size:
            slab = _slab_with_room(size)
            place = Place(slab.number, slab.path, slab.used, size, (), "")
            self._memory = slab.take(size)
        self.array = shaped(self._memory, shape, dtype)
        self.place = place._replace(shape=shape, dtype=dtype.str)

    def fill(self, value: np.ndarray) -> Place:
        self.resize(value.shape, value.dtype)
        self.array[...] = value
        return self.place

    def read(self, shape: tuple[int, ...], dtype: str) -> np.ndarray:
        """A copy of the array that the ranks have written here."""
        return shaped(self._memory, shape, dtype).copy()


_mapped: "weakref.WeakValueDictionary[int, np.ndarray]" = weakref.WeakValueDictionary()


def memory_at(place: Place) -> np.ndarray:
    """On a rank: all the bytes that the caller has set aside there."""
    slab = _mapped.get(place.slab)
    if slab is None:
        with open(place.path, "r+b") as file:
            slab = _mapped[place.slab] = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)
    return slab[place.offset : place.offset + place.capacity]


def array_at(place: Place) -> np.ndarray:
    return shaped(memory_at(place), place.shape, place.dtype)


def is_shared(array: np.ndarray) -> bool:
    """On a rank: whether an array lies in the caller's memory."""
    return any(np.may_share_memory(array, slab) for slab in _mapped.values())
