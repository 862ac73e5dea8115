"""Pickles whose large arrays lie beside them in one file, where any process can map them.

The file holds the length of an index, the index, and then the pickle and its out-of-band buffers
(PEP 574), each on a boundary that suits any dtype and any vector instruction.
"""

import io
import mmap
import pickle
import struct
from typing import Any, BinaryIO, NamedTuple

from channel._core.pickling import CodePickler

_LARGE_BYTES = 32768
_ALIGNMENT = 64
_LENGTH = struct.Struct("=Q")


class Parcel(NamedTuple):
    pickled: bytes
    buffers: list[memoryview]

    @classmethod
    def of(cls, item: Any) -> "Parcel":
        buffers = []

        def is_in_band(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes < _LARGE_BYTES:
                return True
            buffers.append(buffer.raw())
            return False

        file = io.BytesIO()
        CodePickler(file, protocol=5, buffer_callback=is_in_band).dump(item)
        return cls(file.getvalue(), buffers)

    @classmethod
    def of_plain(cls, item: Any) -> "Parcel":
        """Far quicker, for what has no large arrays and needs no cloudpickle."""
        return cls(pickle.dumps(item, protocol=5), [])

    @property
    def is_small(self) -> bool:
        return not self.buffers and len(self.pickled) < _LARGE_BYTES

    def write(self, file: BinaryIO) -> None:
        parts = [memoryview(self.pickled), *self.buffers]
        index = pickle.dumps([part.nbytes for part in parts])
        file.write(_LENGTH.pack(len(index)) + index)
        for part in parts:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            file.write(part)
        file.flush()


def read_parcel(descriptor: int, *, mapped: bool) -> Any:
    """Unpickle a file. If ``mapped``, its arrays share the file's pages until they are written to.

    A mapping keeps a descriptor open, so it does not suit results, of which a user may keep any
    number.
    """
    whole = memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY))
    end = _LENGTH.size + _LENGTH.unpack_from(whole)[0]
    parts = []
    for length in pickle.loads(whole[_LENGTH.size : end]):
        start = end + -end % _ALIGNMENT
        end = start + length
        parts.append(whole[start:end])
    pickled, *buffers = parts
    return pickle.loads(pickled, buffers=buffers if mapped else map(bytearray, buffers))
