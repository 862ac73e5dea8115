"""The structures and codes that Python and the C++ handler share.

As in :mod:`channel._core.abi`, every field is a 64-bit integer, and ``->`` marks an address. The
handler gets its declarations from :func:`cxx_header`, so this is the only statement of them.
"""

import ctypes
import enum

from channel._core import abi
from channel._core.abi import record
from channel._core.exchange import Purpose
from channel._core.kinds import Kind


class Operation(enum.IntEnum):
    """A function of NCCL's, or a copy within the GPU."""

    COPY = 0
    SEND = 1
    RECV = 2
    ALL_REDUCE = 3
    REDUCE = 4
    REDUCE_SCATTER = 5
    BROADCAST = 6
    ALL_GATHER = 7


class Mover(enum.IntEnum):
    """Who moves a group's data."""

    UNDECIDED = 0
    HANDLER = 1
    PYTHON = 2  #: By a CUDA-aware MPI, or through the host.


class Task(enum.IntEnum):
    """Why the handler calls Python."""

    CONNECT = 0  #: All ranks of a group are in its first exchange.
    MOVE = 1  #: The data cannot go by NCCL.
    REPORT_FAILURE = 2  #: A function of CUDA's, NCCL's or MPI's has failed.
    REPORT_BUSY = 3  #: Another thread is inside an exchange.


@record
class Call(ctypes.Structure):
    """One operation. A buffer is named by its place among a plan's operands and then results."""

    operation: int
    src: int
    src_offset: int  #: In bytes.
    dst: int
    dst_offset: int
    count: int  #: Of entries.
    dtype: int  #: An ncclDataType_t.
    reduce_op: int  #: An ncclRedOp_t.
    peer: int  #: The other rank, or the root.


@record
class Slot(ctypes.Structure):
    """Where a buffer of a started collective lies in its workspace."""

    offset: int
    bytes: int


@record
class Link(ctypes.Structure):
    """What the handler knows about a group."""

    mover: int
    communicator: int  #: An ncclComm_t; 0 in a group of one.
    lateness: int  #: Goes up when a rank was waited for in vain, and down when it came in time.
    notice_comm: int  #: The MPI_Comm for the notices of messages.


@record
class Plan(ctypes.Structure):
    """What is the same in every call of one exchange with one set of shapes."""

    link: int  #: -> Link
    header_site: int  #: -> CallSite
    header_frame: int  #: -> Frame
    header_words: int
    calls: int  #: -> Call[n_calls]
    n_calls: int
    n_buffers: int  #: How many operands there are. There are as many results.
    bytes: int  #: What a call adds to the counter.

    # Started collectives
    vote_site: int  #: -> CallSite
    vote_frame: int  #: -> Frame, whose one array is ``vote``.
    vote_words: int
    vote: int  #: 1 for NCCL.
    slots: int  #: -> Slot[2 * n_buffers]
    workspace_bytes: int
    workspace: int  #: -> the handler's own Workspace, between a start on NCCL and its wait.

    # Messages
    dest: int  #: The world rank with which NCCL may be used, or NOBODY.
    source: int
    check: int  #: A hash of all that the two ends must agree on.
    receives: int  #: 0 for a plain send.
    stage_next: int  #: 1 if the next call must go through the host.


@record
class Invocation(ctypes.Structure):
    """The arguments of one call."""

    plan: int  #: -> Plan
    phase: int
    stream: int
    buffers: int  #: -> address[2 * n_buffers]. A start has no results, and a wait no operands.

    # Messages
    followed: int  #: -> int32[4] on the GPU, the route that a derivative follows; or 0.
    taken: int  #: -> int32[4] on the GPU, for the route that is taken; or 0.
    stages_send: int  #: Whether ``Task.MOVE`` is for the send, and not for the receive.
    dest: int  #: These four are the route that is taken.
    source: int
    sent: int
    received: int

    failed_function: int  #: -> its name
    failed_code: int


@record
class Progress(ctypes.Structure):
    """The oldest group of NCCL calls that the GPU has not finished."""

    number: int  #: Counts the groups; 0 if all are finished.
    header_site: int  #: -> CallSite, which may have been freed.
    link: int  #: -> Link
    has_begun: int  #: 1 once the GPU has done all the work that comes before it.
    cuda_error: int


_HOST_RECORDS = (
    abi.CallSite,
    abi.Frame,
    abi.Counter,
    abi.Span,
    abi.State,
    abi.PeerQueue,
    abi.Request,
)
_OWN_RECORDS = (Call, Slot, Link, Plan, Invocation, Progress)
_ENUMS = (abi.Phase, abi.Status, Kind, Purpose, Operation, Mover, Task)


def cxx_header() -> str:
    """The text of ``records.h``. Each enum is a namespace of integers, to suit the fields."""
    lines = ["#pragma once", "#include <cstdint>", f"constexpr int64_t NOBODY = {abi.NOBODY};"]
    for structure in (*_HOST_RECORDS, *_OWN_RECORDS):
        fields = ", ".join(structure.__annotations__)
        lines.append(f"struct {structure.__name__} {{ int64_t {fields}; }};")
    for codes in _ENUMS:
        members = ", ".join(f"{code.name} = {code.value}" for code in codes)
        lines.append(f"namespace {codes.__name__} {{ constexpr int64_t {members}; }}")
    return "\n".join(lines) + "\n"
