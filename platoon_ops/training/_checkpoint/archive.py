"""A checkpoint's file, written and read a piece at a time.

It is an ``.npz`` archive, whose checksums find damage, and holds no pickle. Its member
``manifest`` is UTF-8 JSON: ``{"format": 1, "ranks": n, "entries": {name: {"mark": …,
"axis": …, "generator": …}}}``. A replicated entry is the member ``name@0``, and any
other has ``name@r`` for each rank. A random generator is the JSON of its state.

The manifest may also have ``"sums": {name: {"terms": …, "whole": …, "blocks": …}}`` for the
variables of an Accumulator: how many ranks' sums add up to the total, the parameter's shape, and
each rank's starts and stops in it.

The arrays' bytes bypass ``zipfile``. It handles a member only in order and in one process, and its
CRC-32 takes several times as long as reading the file does.
"""

import contextlib
import errno
import io
import json
import math
import os
import shutil
import struct
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy
from zlib_ng.zlib_ng import crc32, crc32_combine

from channel.extend import digest, even_slice
from platoon_ops.sharding._annotations import REPLICATED

FORMAT = 1
MANIFEST = "manifest"

# The records of a ZIP64 file, as PKWARE's APPNOTE.TXT lays them out in sections 4.3 and 4.5.3.
_LOCAL_HEADER = struct.Struct("<4s5H3I2H")
_LOCAL_SIZES = struct.Struct("<2H2Q")
_CENTRAL_HEADER = struct.Struct("<4s6H3I5H2I")
_CENTRAL_SIZES = struct.Struct("<2H3Q")
_END_64 = struct.Struct("<4sQ2H2I4Q")
_END_64_LOCATOR = struct.Struct("<4sIQI")
_END = struct.Struct("<4s4H2IH")
_VERSION = 45  #: That of ZIP64.
_ZIP64_TAG = 1
_SEE_ZIP64 = 0xFFFFFFFF  #: Stands for a number that a ZIP64 record holds.
#: The version needed, the flag for UTF-8 names, no compression, and 00:00 on 1 January 1980.
_SETTINGS = (_VERSION, 0x800, zipfile.ZIP_STORED, 0, 0x21)


class Damaged(Exception):
    """The file's contents are wrong. A failure to read them is no damage."""


class NewerFormat(Exception):
    """The file was written by a later release, so it is neither read nor overwritten."""


def member_names(name: str, mark: str, ranks: int) -> list[str]:
    """Return the members that hold an entry of the manifest."""
    return [f"{name}@{rank}" for rank in range(1 if mark == REPLICATED else ranks)]


class Member(NamedTuple):
    """One array in the file."""

    dtype: str
    shape: tuple[int, ...]
    #: Whether the file holds the array's transpose, as it does for an array in Fortran order.
    is_transposed: bool
    #: The offsets of its ``.npy`` header, of its data and of its end. ``crc`` covers both.
    start: int
    data_start: int
    stop: int
    crc: int

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.shape[::-1] if self.is_transposed else self.shape

    def offset_of(self, index: int) -> int:
        """Return where in the file an entry is, by its flat index in the stored array."""
        return self.data_start + index * np.dtype(self.dtype).itemsize

    def crc_term(self, crc: int, stop: int) -> int:
        """Return the term of the member's CRC-32 for bytes that have ``crc`` and end at ``stop``.

        A CRC is linear: that of the whole is the XOR of its parts', each moved past the bytes that
        follow it. So the parts may be read or written by any ranks, in any order.
        """
        return crc32_combine(crc, 0, self.stop - stop)


class Index(NamedTuple):
    """What a file holds, and where."""

    manifest: dict[str, Any]
    members: dict[str, Member]

    @classmethod
    def from_json(cls, manifest: dict[str, Any], rows: dict[str, list[Any]]) -> "Index":
        members = {name: Member(row[0], tuple(row[1]), *row[2:]) for name, row in rows.items()}
        return cls(manifest, members)


def fingerprint(members: Mapping[str, Member]) -> int:
    """Return a hash of a file's arrays, which tells one save from another."""
    return digest(sorted(member.crc for name, member in members.items() if name != MANIFEST))


def _write_at(file: IO[bytes], offset: int, data: memoryview | bytes) -> None:
    while data:
        count = os.pwrite(file.fileno(), data, offset)
        offset += count
        data = data[count:]


class Writer:
    """Lays out an archive of arrays with these shapes and dtypes, and writes any part of it.

    Several processes may each have one for the same file. When all entries have been written, one
    of them calls :meth:`finish`.
    """

    def __init__(self, arrays: Mapping[str, tuple[tuple[int, ...], np.dtype]]) -> None:
        self._members: dict[str, Member] = {}
        self._npy_headers: dict[str, bytes] = {}
        self.size = 0  #: In bytes, without the directory at the end.
        for name, (shape, dtype) in arrays.items():
            header = io.BytesIO()
            fields = {"descr": dtype.str, "fortran_order": False, "shape": shape}
            npy.write_array_header_1_0(header, fields)
            self._npy_headers[name] = header.getvalue()
            start = self.size + _LOCAL_HEADER.size + len(f"{name}.npy".encode()) + _LOCAL_SIZES.size
            data_start = start + header.tell()
            self.size = data_start + math.prod(shape) * dtype.itemsize
            self._members[name] = Member(dtype.str, shape, False, start, data_start, self.size, 0)
        #: For each member, the term of its checksum for what this process has written.
        self.crc_terms = dict.fromkeys(arrays, 0)

    def write(self, file: IO[bytes], name: str, index: int, data: np.ndarray) -> None:
        """Write the bytes of consecutive entries of a member, from the flat ``index`` on."""
        member = self._members[name]
        offset = member.offset_of(index)
        self.crc_terms[name] ^= member.crc_term(crc32(data), offset + data.size)
        _write_at(file, offset, data.data)

    def finish(self, file: IO[bytes], crc_terms: list[int]) -> dict[str, Member]:
        """Write the headers and the directory. ``crc_terms`` is the XOR of all writers' terms."""
        members = {}
        directory = bytearray()
        offset = 0
        for (name, member), crc in zip(self._members.items(), crc_terms, strict=True):
            npy_header, encoded = self._npy_headers[name], f"{name}.npy".encode()
            crc ^= member.crc_term(crc32(npy_header), member.data_start)
            size = member.stop - member.start
            common = *_SETTINGS, crc, _SEE_ZIP64, _SEE_ZIP64, len(encoded)

            local = _LOCAL_HEADER.pack(b"PK\3\4", *common, _LOCAL_SIZES.size) + encoded
            local += _LOCAL_SIZES.pack(_ZIP64_TAG, _LOCAL_SIZES.size - 4, size, size)
            _write_at(file, offset, local + npy_header)

            unused = 0, 0, 0, 0  # A comment, a disk's number, and two kinds of attributes.
            fields = _VERSION, *common, _CENTRAL_SIZES.size, *unused, _SEE_ZIP64
            directory += _CENTRAL_HEADER.pack(b"PK\1\2", *fields) + encoded
            directory += _CENTRAL_SIZES.pack(
                _ZIP64_TAG, _CENTRAL_SIZES.size - 4, size, size, offset
            )
            members[name] = member._replace(crc=crc)
            offset = member.stop

        extent = len(members), len(members), len(directory), self.size
        end = _END_64.pack(b"PK\6\6", _END_64.size - 12, _VERSION, _VERSION, 0, 0, *extent)
        end += _END_64_LOCATOR.pack(b"PK\6\7", 0, self.size + len(directory), 1)
        end += _END.pack(b"PK\5\6", 0, 0, 0xFFFF, 0xFFFF, _SEE_ZIP64, _SEE_ZIP64, 0)
        _write_at(file, self.size, bytes(directory + end))
        return members


@contextlib.contextmanager
def _errors_are_damage() -> Iterator[None]:
    """Damage can end in nearly any error of zipfile, NumPy or json, but not in the system's."""
    try:
        yield
    except (NewerFormat, MemoryError):
        raise
    except Exception as error:
        # A wrong offset in the file makes a seek invalid.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        raise Damaged(error) from error


def _locate(archive: zipfile.ZipFile, file: IO[bytes], name: str) -> Member:
    info = archive.getinfo(f"{name}.npy")
    with archive.open(info) as stream:
        is_short = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_short else npy.read_array_header_2_0
        shape, is_transposed, dtype = read_header(stream)
        header_bytes = stream.tell()
    if dtype.hasobject or info.file_size != header_bytes + math.prod(shape) * dtype.itemsize:
        raise ValueError(f"bad header in {name}")
    file.seek(info.header_offset)
    *_, name_bytes, extra_bytes = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
    start = file.tell() + name_bytes + extra_bytes
    offsets = start, start + header_bytes, start + info.file_size
    return Member(dtype.str, shape, is_transposed, *offsets, info.CRC)


def _expand(archive: zipfile.ZipFile, copy: IO[bytes]) -> None:
    with zipfile.ZipFile(copy, "w") as expanded:
        for name in archive.namelist():
            with archive.open(name) as source, expanded.open(name, "w", force_zip64=True) as dest:
                shutil.copyfileobj(source, dest)
    copy.flush()


def read_index(file: IO[bytes], cleanup: contextlib.ExitStack) -> tuple[Index, IO[bytes]]:
    """Return a file's index, and the file that its offsets refer to.

    That is ``file`` itself, unless someone has compressed the archive. Then it is an uncompressed
    copy, which lasts until ``cleanup`` ends. The arrays' checksums are not checked here.
    """
    with _errors_are_damage(), zipfile.ZipFile(file) as archive:
        text = np.load(io.BytesIO(archive.read(f"{MANIFEST}.npy")), allow_pickle=False)
        manifest = json.loads(text.tobytes())
        if manifest["format"] > FORMAT:
            raise NewerFormat(manifest["format"])
        if any(info.compress_type != zipfile.ZIP_STORED for info in archive.infolist()):
            copy = cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            _expand(archive, copy)
            return read_index(copy, cleanup)
        members = {
            member: _locate(archive, file, member)
            for name, entry in manifest["entries"].items()
            for member in member_names(name, entry["mark"], manifest["ranks"])
        }
    return Index(manifest, members), file


def read_into(file: IO[bytes], offset: int, array: np.ndarray) -> None:
    """Fill a C-contiguous array from the file."""
    buffer = array.data.cast("B")
    while buffer:
        count = os.preadv(file.fileno(), [buffer], offset)
        if not count:
            raise Damaged("it ends too early")
        offset += count
        buffer = buffer[count:]


def checksums(
    file: IO[bytes], index: Index, buffer: np.ndarray, share: int = 0, shares: int = 1
) -> np.ndarray:
    """Read one of several equal shares of the file, and return its term of each member's CRC-32.

    With one share, those are the members' checksums.
    """
    members = index.members.values()
    own = even_slice(max((member.stop for member in members), default=0), share, shares)
    terms = np.zeros(len(members), np.uint32)
    for number, member in enumerate(members):
        start, stop = max(member.start, own.start), min(member.stop, own.stop)
        crc = 0
        for offset in range(start, stop, len(buffer)):
            piece = buffer[: stop - offset]
            read_into(file, offset, piece)
            crc = crc32(piece, crc)
        if start < stop:
            terms[number] = member.crc_term(crc, stop)
    return terms


def check(index: Index, crcs: np.ndarray) -> None:
    """Raise :class:`Damaged` unless these are the checksums that the file records."""
    for (name, member), crc in zip(index.members.items(), crcs, strict=True):
        if crc != member.crc:
            raise Damaged(f"bad checksum in {name}")
