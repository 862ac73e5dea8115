"""How the values of inputs and shared variables get from the caller to its ranks.

The caller turns each value into a *handle*, and a rank turns that into a value again. While a
handle stays the same object, the rank's value is still good, and the handle is not sent again.
"""

import mmap
import os
import pickle
import sys
import threading
import warnings
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import scipy.sparse
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.link.basic import Container

from platoon_ops._compat.functions import references_from_generated_code
from platoon_ops.sharding._lines import name_of
from platoon_ops.sharding._warm.memory import Buffer, Place, array_at

_SPARSE_PARTS = ("data", "indices", "indptr")
#: Having copied so much of one borrowed array is worth a second look at it, and then a warning.
_PATIENCE_BYTES = 2**28

#: Held by whoever uses the caller's shared memory.
LOCK = threading.RLock()


class SparseHandle(NamedTuple):
    kind: type
    shape: tuple[int, int]
    parts: list[Place]
    is_canonical: bool


class GeneratorHandle(NamedTuple):
    """A generator's state is far quicker to pickle than the generator."""

    kind: type[np.random.BitGenerator]
    state: Any
    seeds: bytes  #: The state of its SeedSequence, from which ``spawn`` makes new generators.


#: Bytes are the pickle of a value of any other kind.
Handle = Place | SparseHandle | GeneratorHandle | bytes


def _seeds(generator: np.random.Generator) -> bytes:
    sequence = generator.bit_generator.seed_seq
    return pickle.dumps(sequence.state if isinstance(sequence, np.random.SeedSequence) else {})


def generator_handle(generator: np.random.Generator) -> GeneratorHandle:
    bits = generator.bit_generator
    return GeneratorHandle(type(bits), bits.state, _seeds(generator))


def value_of(handle: Handle, previous: Any = None) -> Any:
    """``previous`` is the value that the last handle gave, which may be used again."""
    if isinstance(handle, Place):
        return array_at(handle)
    if isinstance(handle, SparseHandle):
        # Other matrices are sorted in place on some occasions, which must not happen on all ranks.
        parts = tuple(map(array_at, handle.parts))
        return handle.kind(parts, shape=handle.shape, copy=not handle.is_canonical)
    if isinstance(handle, GeneratorHandle):
        is_of_kind = type(getattr(previous, "bit_generator", None)) is handle.kind
        if not (is_of_kind and _seeds(previous) == handle.seeds):
            sequence = np.random.SeedSequence(**pickle.loads(handle.seeds))
            previous = np.random.Generator(handle.kind(sequence))
        previous.bit_generator.state = handle.state
        return previous
    return pickle.loads(handle)


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and not value.dtype.hasobject


class Argument:
    """Copies values into shared memory."""

    def __init__(self) -> None:
        self._buffers = [Buffer() for _ in _SPARSE_PARTS]  #: A dense array needs only the first.

    def _place(self, buffer: Buffer, holder: Any, key: int | str) -> Place:
        return buffer.fill(holder[key])

    def handle(self, holder: list[Any], index: int) -> Handle:
        """The handle of ``holder[index]``."""
        if is_array(holder[index]):
            return self._place(self._buffers[0], holder, index)
        value = holder[index]
        if scipy.sparse.issparse(value) and value.format in ("csr", "csc"):
            pairs = zip(self._buffers, _SPARSE_PARTS, strict=True)
            parts = [self._place(buffer, vars(value), name) for buffer, name in pairs]
            return SparseHandle(type(value), value.shape, parts, value.has_canonical_format)
        if isinstance(value, np.random.Generator):
            return generator_handle(value)
        return cloudpickle.dumps(value)


def _is_borrowed(holder: Any, key: int | str, unused: Mapping[int, int]) -> bool:
    """Whether anything but its holder refers to an array, or to what it is a view of.

    ``unused`` has the number of references that do not count, by the array's id.
    """
    harmless = 2 + unused.get(id(holder[key]), 0)  # The argument of getrefcount is one.
    if sys.getrefcount(holder[key]) > harmless:
        return True
    owner = _lender(holder[key])
    while owner is not None:
        # Its borrower, our name for it, and the argument. Any process may write to a mapped file.
        if sys.getrefcount(owner) > 3 or isinstance(owner, mmap.mmap):
            return True
        owner = _lender(owner)
    return False


def _lender(view: object) -> object:
    """The object whose memory this one uses, or None."""
    if isinstance(view, memoryview):
        return view.obj
    return view.base if isinstance(view, np.ndarray) else None


class Resident(Argument):
    """Moves a shared variable's array into shared memory, and leaves it there.

    An array that the user still holds, as after ``borrow=True``, may be changed through that
    reference. So it stays where it is, and is copied for each call.
    """

    def __init__(self, variable: SharedVariable) -> None:
        super().__init__()
        self.cell: list[Any] = variable.container.storage
        self._name = name_of(variable)
        self._is_updated = False
        self._borrowed: weakref.ref[np.ndarray] | None = None
        self._bytes_copied = 0  #: Of that array.

    def current(self, is_updated: bool) -> Handle:
        if self.cell[0] is self._buffers[0].array:
            return self._buffers[0].place
        self._is_updated = is_updated
        return self.handle(self.cell, 0)

    def move_in(self, unused: Mapping[int, int]) -> None:
        """Move a dense array that only seems borrowed. ``unused`` is as for `_is_borrowed`."""
        buffer = self._buffers[0]
        is_outside = is_array(self.cell[0]) and self.cell[0] is not buffer.array
        if is_outside and not _is_borrowed(self.cell, 0, unused):
            buffer.fill(self.cell[0])
            self.cell[0] = buffer.array

    def _place(self, buffer: Buffer, holder: Any, key: int | str) -> Place:
        if holder[key] is buffer.array:
            return buffer.place
        # An update replaces the array anyway.
        may_move = self._is_updated or not _is_borrowed(holder, key, {})
        buffer.fill(holder[key])
        if may_move:
            holder[key] = buffer.array
        elif key in (0, "data") and self._is_too_often(holder[key]):
            self.move_in(references_from_generated_code())
            if holder[key] is not buffer.array:
                warnings.warn(
                    f"The array of {self._name} is borrowed, so it is copied to the ranks in every "
                    "call. Give it to the variable without borrow=True, or drop your reference.",
                    RuntimeWarning,
                    stacklevel=5,
                )
        return buffer.place

    def _is_too_often(self, array: np.ndarray) -> bool:
        """Count a copy. It is true once for an array, and never at its first copy."""
        if self._borrowed is None or self._borrowed() is not array:
            self._borrowed, self._bytes_copied = weakref.ref(array), 0
            return False
        before = self._bytes_copied
        self._bytes_copied += array.nbytes
        return before < _PATIENCE_BYTES <= self._bytes_copied

    def move_out(self) -> None:
        """Give the variable private memory again."""
        if self.cell[0] is self._buffers[0].array:
            self.cell[0] = self.cell[0].copy()
        elif scipy.sparse.issparse(matrix := self.cell[0]):
            for buffer, name in zip(self._buffers, _SPARSE_PARTS, strict=True):
                if getattr(matrix, name, None) is buffer.array:
                    setattr(matrix, name, buffer.array.copy())
        self._buffers = [Buffer() for _ in _SPARSE_PARTS]


_residents: "weakref.WeakKeyDictionary[Container, Resident]" = weakref.WeakKeyDictionary()


def resident(variable: SharedVariable) -> Resident:
    """The one that all functions use for a variable, and for its clones."""
    if variable.container not in _residents:
        _residents[variable.container] = Resident(variable)
    return _residents[variable.container]


def _before_fork() -> None:
    """Otherwise a child and its parent would update each other's variables."""
    LOCK.acquire()
    for each in list(_residents.values()):
        each.move_out()


os.register_at_fork(before=_before_fork, after_in_parent=LOCK.release, after_in_child=LOCK.release)
