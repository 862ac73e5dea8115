"""Checking that all ranks have the same whole arrays, as the serial program has one."""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse

from channel import PlatoonError, Worker
from channel.extend import digest

_SAMPLES, _SAMPLE_ENTRIES = 64, 512  #: What is read of a memory map.


class Unordered(list[Any]):
    """Values whose order and repeats do not count: PyTensor may share equal constants or not."""


def fingerprint(value: Any) -> int:
    """A hash of an array, a sparse matrix or a generator, which is the same in every process."""
    if isinstance(value, Unordered):
        return digest(sorted(set(map(fingerprint, value))))
    if isinstance(value, np.random.Generator):
        return digest(value.bit_generator.state)
    if scipy.sparse.issparse(value):
        rows = value.tocsr()
        return digest(value.shape, *map(fingerprint, (rows.data, rows.indices, rows.indptr)))
    array = np.asarray(value)
    if array.dtype.hasobject:
        return 0
    entries = array
    if isinstance(value, np.memmap) and array.size > _SAMPLES * _SAMPLE_ENTRIES:
        starts = np.linspace(0, array.size - _SAMPLE_ENTRIES, _SAMPLES, dtype=np.int64)
        entries = np.stack([array.flat[start : start + _SAMPLE_ENTRIES] for start in starts])
    return digest(array.shape, zlib.crc32(np.ascontiguousarray(entries).ravel().view(np.uint8)))


def assert_same_on_all_ranks(values: Sequence[tuple[str, Any]]) -> None:
    """Raise on all ranks unless they have the same values. Each comes after its name."""
    worker = Worker()
    if worker.global_size == 1:
        return
    own = np.array([fingerprint(value) for _, value in values], np.int64)
    table = worker.all_gather(own, name="the values of a sharded function")
    for (name, _), column in zip(values, table.T, strict=True):
        if (column != column[0]).any():
            raise PlatoonError(
                f"Rank {np.argmax(column != column[0])} has another value of {name} than rank 0. "
                "All ranks must have the same whole arrays and generators: seed what is random, or "
                "name an input in local= if each rank has its own block."
            )
