"""The ordered stream of bytes from one rank to another.

Within a node, fragments go through a ring of cells in the window. What finds no free
cell, and everything between nodes, is copied and handed to MPI. A cell is stamped
with its fragment's place in the whole stream, which tells the reader where to look.
"""

import ctypes

from channel._native.blocks import PART_BYTES
from channel._native.language import (
    acquire,
    address,
    as_part,
    as_state,
    call_pointer,
    copy,
    free,
    helper,
    load,
    malloc,
    release,
    routine,
    state_address,
    store,
    view,
)
from channel._native.publishing import deliver, publish
from channel._native.waiting import SPILL_BYTES, as_spill, mpi_test, pause, two_words
from channel._records import LINE, RING_CELLS, WORD, Cursor, Lane, Link, Status

OUTWARD, INWARD, INTO_RING = range(3)
PREFIX_BYTES = WORD  #: A cell's stamp.
_PIECE_BYTES = 4 << 20
_EMPTIED, _SPILLED, _CELLS = 0, LINE, 2 * LINE
_LINK_BYTES = ctypes.sizeof(Link)

_as_link = view(Link)


@helper
def link_to(peer: int) -> Link:
    return _as_link(as_state(state_address()).links + peer * _LINK_BYTES)


@helper
def cell_room() -> int:
    return as_state(state_address()).cell_bytes - PREFIX_BYTES


@helper
def _cell(ring: int, count: int) -> int:
    return ring + _CELLS + (count & (RING_CELLS - 1)) * as_state(state_address()).cell_bytes


@routine
def move(cursor: Cursor, buffer: int, size: int, way: int) -> int:
    """Copy the next bytes of a message to a buffer, or from it."""
    inward = way == INWARD
    cursor.left -= size
    while size:
        if cursor.head_left:
            at, whole = cursor.head, 0
            step = min(size, cursor.head_left)
            cursor.head += step
            cursor.head_left -= step
        else:
            part = as_part(cursor.part)
            at = (part.dst if inward else part.src) + cursor.offset
            whole = part.bytes
            step = min(size, part.bytes - cursor.offset)
            cursor.offset += step
            if cursor.offset == part.bytes:
                cursor.part += PART_BYTES
                cursor.offset = 0
        if way == INTO_RING:
            publish(buffer, at, step)
        elif inward:
            deliver(at, buffer, step, whole)
        else:
            copy(buffer, at, step)
        buffer += step
        size -= step
    return Status.OK.value


@helper
def push(link: Link, cursor: Cursor) -> bool:
    """Put one fragment into the ring, if it has room."""
    if link.out_cells - link.out_freed == RING_CELLS:
        link.out_freed = acquire(link.out_ring + _EMPTIED)
        if link.out_cells - link.out_freed == RING_CELLS:
            return False
    cell = _cell(link.out_ring, link.out_cells)
    move(cursor, cell + PREFIX_BYTES, min(cursor.left, cell_room()), INTO_RING)
    link.out_cells += 1
    link.out_total += 1
    release(cell, link.out_total)
    return True


@routine
def spill(peer: int, cursor: Cursor, untouched: int) -> int:
    """Copy the rest of a message and hand it to MPI. A first fragment has a cell's size."""
    state = as_state(state_address())
    link = link_to(peer)
    while cursor.left:
        size = min(cursor.left, cell_room() if untouched else _PIECE_BYTES)
        untouched = 0
        entry = as_spill(malloc(SPILL_BYTES + size))
        if not address(entry):
            return Status.NO_MEMORY.value
        data = address(entry) + SPILL_BYTES
        move(cursor, data, size, OUTWARD)
        request = address(entry) + WORD
        state.mpi_error = call_pointer(
            state.mpi_isend, data, size, state.mpi_byte, peer, 0, state.message_comm, request
        )
        if state.mpi_error:
            return Status.MPI_FAILED.value
        entry.next = 0
        if state.spills:
            as_spill(state.last_spill).next = address(entry)
        else:
            state.spills = address(entry)
        state.last_spill = address(entry)
        link.out_total += 1
        if link.out_ring:
            release(link.out_ring + _SPILLED, link.out_total - link.out_cells)
    return Status.OK.value


@routine
def peek(peer: int) -> int:
    """The address of the next fragment if it is in the ring, 1 if MPI has it, else 0."""
    state = as_state(state_address())
    link = link_to(peer)
    if link.in_ring:
        spilled = acquire(link.in_ring + _SPILLED)  # First: it vouches for earlier cells.
        cell = _cell(link.in_ring, link.in_cells)
        if acquire(cell) == link.in_total + 1:
            return cell + PREFIX_BYTES
        if spilled <= link.in_total - link.in_cells:
            return 0
    flag = two_words()
    store(flag, 0)
    call_pointer(state.mpi_iprobe, peer, 0, state.message_comm, flag, state.mpi_no_status)
    return load(flag) != 0


@helper
def empty_cell(link: Link) -> None:
    link.in_cells += 1
    link.in_total += 1
    release(link.in_ring + _EMPTIED, link.in_cells)


@routine
def fetch(lane: Lane, peer: int, buffer: int, room: int) -> int:
    """Receive the fragment that ``peek`` found with MPI."""
    state = as_state(state_address())
    request = two_words()
    state.mpi_error = call_pointer(
        state.mpi_irecv, buffer, room, state.mpi_byte, peer, 0, state.message_comm, request
    )
    done = -1 if state.mpi_error else mpi_test(request)
    lane.flowing = 1
    tries = 0
    while not done:
        status = pause(lane, peer, tries)
        if status:
            return status
        tries += 8
        done = mpi_test(request)
    link_to(peer).in_total += 1
    return Status.OK.value if done > 0 else Status.MPI_FAILED.value


@routine
def pull(lane: Lane, peer: int, fragment: int, cursor: Cursor) -> int:
    """Take a later fragment of a message, which ``peek`` found."""
    if fragment != 1:
        move(cursor, fragment, min(cursor.left, cell_room()), INWARD)
        empty_cell(link_to(peer))
        return Status.OK.value
    size = min(cursor.left, _PIECE_BYTES)
    if not cursor.head_left and as_part(cursor.part).bytes - cursor.offset >= size:
        status = fetch(lane, peer, as_part(cursor.part).dst + cursor.offset, size)
        cursor.offset += size
        cursor.left -= size
        return status
    buffer = malloc(size)
    if not buffer:
        return Status.NO_MEMORY.value
    status = fetch(lane, peer, buffer, size)
    if status == Status.OK:  # Otherwise MPI may still write to the buffer.
        move(cursor, buffer, size, INWARD)
        free(buffer)
    return status
