"""Saving, a piece at a time.

On one host, each rank writes its own blocks into the file. Rank 0 gathers and writes the blocks
that would take many short writes, such as a few columns of a matrix. It does so for all blocks if
the ranks are on several hosts, which may share no file system.
"""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from channel import PlatoonError, Worker
from channel.extend import Kind, run_collective
from platoon_ops.sharding._annotations import REPLICATED, RESIDUAL, layout_of
from platoon_ops.training._checkpoint import archive, boxes, files
from platoon_ops.training._checkpoint.boxes import Box
from platoon_ops.training._checkpoint.ranks import (
    EXCHANGE_NAME,
    Failures,
    all_gather_each,
    broadcast_json,
    call_site,
    together,
)
from platoon_ops.training._checkpoint.state import Part, count_terms, json_array

_LONG_RUN_BYTES = 256 << 10  #: A contiguous run this long is worth a write of its own.


class Source(NamedTuple):
    """An array of the file, and where its entries come from."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    #: For each rank that contributes, in their order, the box of the array that it holds.
    holders: dict[int, Box]
    #: What this rank holds. It is read only if the rank is a holder.
    value: np.ndarray


def _check_block(part: Part) -> None:
    if part.block and part.value.shape != boxes.shape_of(part.block.slices):
        raise ValueError(
            f"{part} has the shape {part.value.shape}, where its place in the whole tensor has "
            f"{boxes.shape_of(part.block.slices)}"
        )


def _contiguous(array: np.ndarray, dtype: np.dtype, buffer: np.ndarray) -> np.ndarray:
    """Return a piece's bytes in C order: its own if they are so, or else a copy in ``buffer``."""
    if array.dtype != dtype or not array.flags.c_contiguous:
        packed = boxes.shaped(buffer, boxes.whole_box(array.shape), dtype)
        packed[...] = array
        array = packed
    return array.reshape(-1).view(np.uint8)


def _checksum(part: Part, buffer: np.ndarray) -> int:
    crc = crc32(repr(part.value.shape).encode())
    for piece in boxes.pieces(part.value.shape, part.dtype):
        crc = crc32(_contiguous(boxes.view(part.value, piece), part.dtype, buffer), crc)
    return crc


def _first_holders(held: list[Box]) -> list[int]:
    """Return, for each rank, the lowest rank that holds the same box."""
    first: dict[str, int] = {}
    return [first.setdefault(repr(box), rank) for rank, box in enumerate(held)]


def _compare_copies(
    path: Path, parts: list[Part], held: list[list[Box]], buffer: np.ndarray
) -> list[str]:
    """Check the values of which several ranks hold copies and only one is saved. Return warnings.

    Checksums settle it, unless they differ. Replicas may then still be equal to rounding.
    """
    copied = []
    for part, all_boxes in zip(parts, held, strict=True):
        originals = _first_holders(all_boxes) if part.block else [0] * len(all_boxes)
        if part.mark == REPLICATED and len(set(originals)) < len(originals):
            copied.append((part, originals))
    with together(path):
        own = [[_checksum(part, buffer)] for part, _ in copied]
    warnings = []
    for (part, originals), crcs in zip(copied, all_gather_each(own), strict=True):
        differing = np.flatnonzero(crcs != crcs[originals])
        if not differing.size:
            continue
        if part.block:
            warnings.append(
                f"Ranks {originals[differing[0]]} and {differing[0]} hold the same block of {part} "
                "with different values, and the checkpoint has only the first. Start the copies "
                "equal, and average their gradients."
            )
        elif part.may_be_running_statistic:
            part.mark = RESIDUAL  # Each rank resumes with its own, or other ranks with the mean.
        else:
            name = f"{str(part)[:99]}, unless per_rank, split or shared_like marks it"
            Worker().assert_replicated(part.value, name=name)
    return warnings


def _tiling(part: Part, held: list[Box]) -> dict[int, Box]:
    """Choose ranks whose blocks hold each entry of the tensor once. All ranks call this together.

    An entry that was written twice, or never, would spoil the file's checksum.
    """
    layout = layout_of(part.item)
    assert layout and part.block
    size = math.prod(part.block.whole)
    holders = {rank: held[rank] for rank in sorted(set(_first_holders(held)))}
    if sum(map(boxes.size_of, holders.values())) == size:
        return holders
    # Groups that differ in size or grid cut their copies differently. Take that on rank 0's grid.
    partition = layout.partition
    grid = broadcast_json(sorted(partition.group.ranks[rank] for rank in partition.ranks))
    holders = {grid[k]: held[grid[k]] for k in _first_holders([held[rank] for rank in grid])}
    if sum(map(boxes.size_of, holders.values())) != size:
        raise PlatoonError(
            f"{part} cannot be saved, since the ranks disagree on its partition. Give the ranks of "
            "a group the same one, and pass group= for a copy of the tensor in each group."
        )
    return holders


def _sources(part: Part, held: list[Box]) -> Iterator[Source]:
    names = archive.member_names(part.name, part.mark, len(held))
    if part.mark == REPLICATED and part.block:
        yield Source(names[0], part.block.whole, part.dtype, _tiling(part, held), part.value)
    else:
        for rank, name in enumerate(names):
            shape = boxes.shape_of(held[rank])
            yield Source(name, shape, part.dtype, {rank: boxes.whole_box(shape)}, part.value)


def _manifest(parts: list[Part], held: list[list[Box]]) -> dict[str, Any]:
    """All ranks call this together."""
    terms = count_terms(parts)
    return {
        "format": archive.FORMAT,
        "ranks": Worker().global_size,
        "entries": {part.name: part.entry for part in parts},
        "sums": {
            part.name: {
                "terms": terms[part.name],
                "whole": part.block and part.block.whole,
                "blocks": list(map(boxes.to_edges, all_boxes)),
            }
            for part, all_boxes in zip(parts, held, strict=True)
            if part.partial_sum
        },
    }


class Gatherer:
    """Brings pieces of arrays to rank 0, through buffers that are allocated once."""

    def __init__(self) -> None:
        self._site = call_site(Kind.GATHER)
        self._rank, self._size = Worker().global_rank, Worker().global_size
        self.packed, self._received, self._joined = np.empty((3, boxes.PIECE_BYTES), np.uint8)

    def gather(self, source: Source, piece: Box) -> np.ndarray:
        """Return a piece's bytes on rank 0. They last until the next call, which all ranks make."""
        shares = {
            rank: common
            for rank, box in source.holders.items()
            if (common := boxes.overlap(piece, box)) is not None
        }
        own = self.packed[:0]
        if self._rank in shares:
            box = boxes.relative(shares[self._rank], source.holders[self._rank])
            own = _contiguous(boxes.view(source.value, box), source.dtype, self.packed)
        if list(shares) == [0]:
            return own

        sizes = np.zeros(self._size, np.int64)
        for rank, share in shares.items():
            sizes[rank] = boxes.size_of(share) * source.dtype.itemsize
        received = self._received[: sizes.sum() if self._rank == 0 else 0]
        run_collective(self._site, [own], [sizes], out=[received])
        if self._rank != 0 or len(shares) == 1:
            return received

        joined = boxes.shaped(self._joined, piece, source.dtype)
        offset = 0
        for rank, share in shares.items():
            place = boxes.view(joined, boxes.relative(share, piece))
            place[...] = boxes.shaped(received[offset:], share, source.dtype)
            offset += sizes[rank]
        return joined.reshape(-1).view(np.uint8)


def _has_long_runs(source: Source) -> bool:
    """Whether each holder's box is one run in the file, or is made of long ones."""
    for box in source.holders.values():
        _, length = boxes.runs(source.shape, box)
        if length < boxes.size_of(box) and length * source.dtype.itemsize < _LONG_RUN_BYTES:
            return False
    return True


def _write_own(file: IO[bytes], writer: archive.Writer, source: Source, buffer: np.ndarray) -> None:
    """Write the box of an array that this rank holds, if it is a holder."""
    box = source.holders.get(Worker().global_rank)
    if box is None:
        return
    for piece in boxes.pieces(source.value.shape, source.dtype):
        data = _contiguous(boxes.view(source.value, piece), source.dtype, buffer)
        starts, length = boxes.runs(source.shape, boxes.absolute(piece, box))
        runs = data.reshape(-1, length * source.dtype.itemsize)
        for start, run in zip(starts, runs, strict=True):
            writer.write(file, source.name, start, run)


def _write_all(
    path: Path,
    file: IO[bytes] | None,
    writer: archive.Writer,
    sources: list[Source],
    gatherer: Gatherer,
) -> None:
    """Write all arrays' entries. ``file`` is None on a rank that cannot write to it."""
    all_write = Worker().all_reduce(file is not None, "min", name=EXCHANGE_NAME)
    direct: list[Source] = []
    gathered: list[Source] = []
    for source in sources:
        if (all_write or list(source.holders) == [0]) and _has_long_runs(source):
            direct.append(source)
        else:
            gathered.append(source)

    failures = Failures(path)
    for source in gathered:
        for piece in boxes.pieces(source.shape, source.dtype):
            # After a failure to write, rank 0 still takes the pieces that the others are sending.
            data = gatherer.gather(source, piece)
            if file and Worker().global_rank == 0 and not failures.error:
                with failures.held_back():
                    writer.write(file, source.name, boxes.first_index(source.shape, piece), data)
    if file and not failures.error:
        with failures.held_back():
            for source in direct:
                _write_own(file, writer, source, gatherer.packed)
            if Worker().global_rank != 0:
                file.close()  # A network file system may report a failure to write only now.
    failures.raise_on_all()


def save(path: Path, parts: list[Part]) -> list[str]:
    """Write all ranks' parts to rank 0's ``path``. Return what the user should be warned of."""
    with together(path):
        gatherer = Gatherer()
        for part in parts:
            _check_block(part)
    held = list(map(boxes.from_table, all_gather_each([part.edges for part in parts])))
    warnings = _compare_copies(path, parts, held, gatherer.packed)
    # Its length decides where every array lies, so all ranks take the very same text.
    text = json_array(broadcast_json(_manifest(parts, held)))
    sources = [
        Source(archive.MANIFEST, text.shape, text.dtype, {0: boxes.whole_box(text.shape)}, text)
    ]
    for part, all_boxes in zip(parts, held, strict=True):
        sources += _sources(part, all_boxes)

    with contextlib.ExitStack() as cleanup:
        draft = None
        with together(path):
            writer = archive.Writer({each.name: (each.shape, each.dtype) for each in sources})
            if Worker().global_rank == 0:
                draft = files.Draft(path, writer.size, cleanup)
        location = broadcast_json(draft and str(draft.location))
        file = draft.file if draft else files.open_on_one_host(location, "r+b", cleanup)
        _write_all(path, file, writer, sources, gatherer)
        own_terms = np.array(list(writer.crc_terms.values()), np.uint32)
        all_terms = Worker().gather(own_terms, name=EXCHANGE_NAME)
        with together(path), cleanup:
            if draft:
                members = writer.finish(draft.file, np.bitwise_xor.reduce(all_terms).tolist())
                warnings += draft.commit(archive.fingerprint(members))
    return warnings
