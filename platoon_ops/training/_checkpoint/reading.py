"""Bringing a file's bytes to the ranks that want them, a piece at a time."""

import contextlib
import os
from collections import defaultdict
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from channel import Worker
from channel.extend import Kind, run_collective
from platoon_ops.training._checkpoint import archive, boxes, files
from platoon_ops.training._checkpoint.boxes import Box
from platoon_ops.training._checkpoint.ranks import (
    EXCHANGE_NAME,
    Failures,
    broadcast_json,
    call_site,
    together,
)

#: A contiguous run this long is worth a system call of its own. Shorter ones are read together with
#: what lies between them.
_LONG_RUN_BYTES = 8 << 10


class Copy(NamedTuple):
    """A box of one of the file's arrays, and the array of its shape that it goes to."""

    member: str
    box: Box
    dest: np.ndarray
    adds: bool = False

    def transposed(self) -> "Copy":
        return self._replace(box=self.box[::-1], dest=self.dest.T)

    def take(self, piece: Box, data: np.ndarray) -> None:
        """Copy or add what is wanted of a piece of the member, whose entries are ``data``."""
        common = boxes.overlap(piece, self.box)
        if common is None:
            return
        dest = boxes.view(self.dest, boxes.relative(common, self.box))
        wanted = boxes.view(data, boxes.relative(common, piece))
        if self.adds:
            dest += wanted
        else:
            dest[...] = wanted


def _identity(file: IO[bytes]) -> list[int]:
    return files.identity(os.fstat(file.fileno()))


class Reader:
    """The file at rank 0's ``path``, open until ``cleanup`` ends. All ranks use it together.

    On one host, each rank reads what it wants by itself. Between hosts, which may share no file
    system, rank 0 reads and broadcasts. It does so too if another rank does not find the very file
    that rank 0 has opened, as when another job has just replaced it.
    """

    _file: IO[bytes]

    def __init__(self, path: Path, cleanup: contextlib.ExitStack) -> None:
        self._path = path
        self._rank, self._size = Worker().global_rank, Worker().global_size
        found = None
        with together(path), files.naming_the_file(path):
            self._buffer = np.empty(boxes.PIECE_BYTES, np.uint8)
            if self._rank == 0:
                opened = cleanup.enter_context(open(path, "rb"))  # noqa: SIM115
                index, self._file = archive.read_index(opened, cleanup)
                found = os.path.abspath(path), _identity(self._file), index
        location, self._identity, index_as_json = broadcast_json(found)
        self.index = archive.Index.from_json(*index_as_json)

        has_file = self._rank == 0
        if not has_file and (file := files.open_on_one_host(location, "rb", cleanup)):
            self._file = file
            has_file = _identity(file) == self._identity
        self._all_read = bool(Worker().all_reduce(has_file, "min", name=EXCHANGE_NAME))

    def verify(self) -> None:
        """Read the whole file, and raise on all ranks if it is damaged."""
        readers = self._size if self._all_read else 1
        with together(self._path), files.naming_the_file(self._path):
            terms = np.zeros(len(self.index.members), np.uint32)
            if self._rank < readers:
                terms = archive.checksums(self._file, self.index, self._buffer, self._rank, readers)
        all_terms = Worker().gather(terms, name=EXCHANGE_NAME)
        with together(self._path), files.naming_the_file(self._path):
            if self._rank == 0:
                archive.check(self.index, np.bitwise_xor.reduce(all_terms))

    def read(self, copies: list[Copy]) -> None:
        """Carry out this rank's copies. If any rank fails, all raise."""
        members = self.index.members
        copies = [
            each.transposed() if members[each.member].is_transposed else each for each in copies
        ]
        failures = Failures(self._path)
        if self._all_read:
            with failures.held_back(), files.naming_the_file(self._path):
                for copy in copies:
                    self._read_directly(copy)
        else:
            self._read_through_rank_0(copies, failures)
        failures.raise_on_all()
        with together(self._path):
            if self._rank == 0 and _identity(self._file) != self._identity:
                raise ValueError("something wrote to it while it was being read")

    def _read_piece(self, member: archive.Member, piece: Box, data: np.ndarray) -> None:
        offset = member.offset_of(boxes.first_index(member.stored_shape, piece))
        archive.read_into(self._file, offset, data)

    def _read_directly(self, copy: Copy) -> None:
        member = self.index.members[copy.member]
        dtype = np.dtype(member.dtype)
        starts, run_length = boxes.runs(member.stored_shape, copy.box)
        is_long = run_length * dtype.itemsize >= _LONG_RUN_BYTES
        if is_long and copy.dest.flags.c_contiguous and not copy.adds:
            for start, run in zip(starts, copy.dest.reshape(-1, run_length), strict=True):
                archive.read_into(self._file, member.offset_of(start), run)
            return
        for piece in boxes.pieces(member.stored_shape, dtype, copy.box):
            data = boxes.shaped(self._buffer, piece, dtype)
            self._read_piece(member, piece, data)
            copy.take(piece, data)

    def _read_through_rank_0(self, copies: list[Copy], failures: Failures) -> None:
        copies_of = defaultdict(list)
        for copy in copies:
            copies_of[copy.member].append(copy)
        wanted_here = np.array([name in copies_of for name in self.index.members], bool)
        wanted = Worker().all_reduce(wanted_here, "max", name=EXCHANGE_NAME)
        site = call_site(Kind.BROADCAST)
        for (name, member), is_wanted in zip(self.index.members.items(), wanted, strict=True):
            if not is_wanted:
                continue
            dtype = np.dtype(member.dtype)
            for piece in boxes.pieces(member.stored_shape, dtype):
                data = boxes.shaped(self._buffer, piece, dtype)
                # A rank that has failed goes on with the broadcasts, which the others expect.
                if self._rank == 0 and not failures.error:
                    with failures.held_back(), files.naming_the_file(self._path):
                        self._read_piece(member, piece, data)
                run_collective(site, [data], out=[data])
                with failures.held_back():
                    for copy in copies_of[name]:
                        copy.take(piece, data)
