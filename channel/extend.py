"""The one door from a graph library to the runtime, as ``jax.extend`` is for JAX.

``platoon_ops`` imports from here and from the public names of ``channel``, and from nowhere else in
it. These names are not public: they may change in any release.
"""

from types import ModuleType

from channel._core.abi import ANYONE, DTYPES, NOBODY, WORD, Frame, Phase
from channel._core.boxes import OVERLAPS, PERIODS, Span, box_word, meeting_shifts, read_box
from channel._core.environment import known_place, spans_hosts
from channel._core.errors import PeerEnded
from channel._core.exchange import Exchange, Purpose
from channel._core.frames import Operand, Route, dimension_offsets, field_offset, frame_words
from channel._core.group import make_group
from channel._core.kinds import (
    COLLECTIVES,
    Arithmetic,
    Flow,
    Integers,
    Kind,
    ReduceOp,
    result_shape,
)
from channel._core.memory_files import memory_file
from channel._core.old_paths import current_path, renamed_attributes
from channel._core.pickling import CodePickler
from channel._core.util import digest, even_sizes, even_slice, integer, is_list, source_line
from channel._devices.names import DEVICE_VARIABLE, all_on_gpus
from channel._diagnostics.events import install_event_handler
from channel._diagnostics.rejection import announce_rejection
from channel._runtime.abort import abort_if_uncatchable, report
from channel._runtime.callsites import SITE_BYTES, CallSite, Program, members
from channel._runtime.claims import claim, is_claimed, note_of_claim
from channel._runtime.control_messages import ControlMessages
from channel._runtime.cores import claim_core
from channel._runtime.dispatch import run_collective, run_message
from channel._runtime.loader import load_engine
from channel._runtime.mpi import rank_and_size
from channel._runtime.runtime import dismissed_ranks, get_runtime, in_job, running_comparisons
from channel._shared_params import CONNECTED_PARAMETERS
from channel.launcher._interrupts import run_interruptible
from channel.launcher._warm import WarmSession, must_start_ranks

__all__ = [
    # Describing an exchange
    "ANYONE",
    "NOBODY",
    "DTYPES",
    "COLLECTIVES",
    "Exchange",
    "Flow",
    "Kind",
    "Phase",
    "Purpose",
    "ReduceOp",
    "Route",
    "OVERLAPS",
    "PERIODS",
    "box_word",
    "meeting_shifts",
    "memory_file",
    "Span",
    "read_box",
    # Shapes
    "Arithmetic",
    "Integers",
    "result_shape",
    "even_sizes",
    "even_slice",
    # Running one
    "CallSite",
    "Program",
    "SITE_BYTES",
    "run_collective",
    "run_message",
    # Generating code that runs one
    "WORD",
    "Frame",
    "Operand",
    "frame_words",
    "field_offset",
    "dimension_offsets",
    "numba_entry_points",
    "xla_entry_points",
    # This process and its job
    "DEVICE_VARIABLE",
    "all_on_gpus",
    "members",
    "make_group",
    "in_job",
    "known_place",
    "rank_and_size",
    "spans_hosts",
    "control_messages",
    "dismissed_ranks",
    "running_comparisons",
    "CONNECTED_PARAMETERS",
    # Dividing work among the processes of a host
    "claim",
    "claim_core",
    "is_claimed",
    "note_of_claim",
    # Ranks that stay warm
    "CodePickler",
    "WarmSession",
    "must_start_ranks",
    "run_interruptible",
    # Errors and arguments
    "PeerEnded",
    "abort_if_uncatchable",
    "announce_rejection",
    "report",
    "integer",
    "is_list",
    "source_line",
    "digest",
    # Old pickles
    "current_path",
    "renamed_attributes",
]

install_event_handler()


def control_messages() -> ControlMessages:
    """Small messages between ranks, for which neither the sender nor the receiver ever waits."""
    return get_runtime().control


def numba_entry_points() -> ModuleType:
    """What code that Numba compiles can call. This loads the transports."""
    load_engine()
    from channel._link import numba

    return numba


def xla_entry_points() -> ModuleType:
    """The exchanges for a function that JAX traces. This imports JAX."""
    from channel._link import xla

    return xla
