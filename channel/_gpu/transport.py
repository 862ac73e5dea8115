"""Choosing a group's transport for arrays on GPUs, which all its ranks do together."""

import ctypes
import os
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from channel._core.errors import PlatoonError
from channel._core.exchange import Exchange
from channel._core.kinds import Kind
from channel._gpu import libraries
from channel._gpu.abi import Mover
from channel._gpu.agreement import first_problem, gather_values
from channel._gpu.cuda_mpi import MPITransport
from channel._gpu.handler import handler_problem, load_handler
from channel._gpu.links import Link, link_of
from channel._gpu.nccl import NCCLUnusable, open_communicator
from channel._gpu.staging import synchronize
from channel._gpu.watchdog import get_gpu_watchdog
from channel._runtime.callsites import CallSite
from channel._runtime.runtime import get_runtime

NCCL, MPI, STAGING = "NCCL", "CUDA-aware MPI", "staging"
_SETTINGS = {"nccl": NCCL, "mpi": MPI, "staging": STAGING}

_has_warned = False


@dataclass(frozen=True)
class Facts:
    """What one rank brings to the choice."""

    gpu: str  #: Equal on two ranks if NCCL would say that they share a GPU.
    nccl_problem: str = ""
    has_cuda_mpi: bool = False
    wanted: str = "auto"  #: Its ``PLATOON_GPU_TRANSPORT``.


def choose_transport(facts: Sequence[Facts], nccl_problem: str = "") -> str:
    """Return the name of the best transport that all ranks can use, or the one that the user set.

    The order of preference is NCCL, a CUDA-aware MPI, and staging through the host.
    """
    possible = [STAGING]
    if all(fact.has_cuda_mpi for fact in facts):
        possible.insert(0, MPI)
    if _share_a_gpu(facts):
        nccl_problem = "some of them share a GPU"
    if not nccl_problem:
        possible.insert(0, NCCL)
    wanted = _wanted(facts)
    if wanted != "auto" and _SETTINGS.get(wanted) not in possible:
        reason = f" NCCL is ruled out because {nccl_problem}." if wanted == "nccl" else ""
        raise PlatoonError(
            f"PLATOON_GPU_TRANSPORT is {wanted!r}, but these ranks can use: "
            f"{', '.join(possible)}.{reason}"
        )
    return _SETTINGS.get(wanted, possible[0])


def _wanted(facts: Sequence[Facts]) -> str:
    return next((fact.wanted for fact in facts if fact.wanted != "auto"), "auto")


def _share_a_gpu(facts: Sequence[Facts]) -> bool:
    return len({fact.gpu for fact in facts}) < len(facts)


def _has_cuda_mpi() -> bool:
    mpi = get_runtime().mpi
    query = mpi and getattr(ctypes.CDLL(mpi.__file__), "MPIX_Query_cuda_support", None)
    return bool(query and query() == 1)


def _own_facts(size: int) -> Facts:
    runtime = get_runtime()
    problem = handler_problem()
    if size > 1 and not problem:  # In a group of one, the handler only copies.
        if libraries.nccl() is None:
            problem = "NCCL is not installed"
        elif not runtime.has_threads:
            problem = "MPI was started without MPI_THREAD_MULTIPLE, which NCCL's watchdog needs"
    host = os.environ.get("NCCL_HOSTID") or runtime.topology.hosts[runtime.topology.rank]
    return Facts(
        gpu=f"{host} {libraries.bus_id()}",
        nccl_problem=problem,
        has_cuda_mpi=_has_cuda_mpi(),
        wanted=os.environ.get("PLATOON_GPU_TRANSPORT", "").strip().lower() or "auto",
    )


def connect(site: CallSite) -> None:
    """Choose and start the transport of a site's group. All its ranks must call this at once."""
    link = link_of(site.ranks)
    facts = [Facts(**each) for each in gather_values(site, asdict(_own_facts(site.size)))]
    problem = first_problem(site, [fact.nccl_problem for fact in facts])
    transport = choose_transport(facts, problem)
    if transport == NCCL and site.size > 1:
        try:
            _start_nccl(site, link)
        except NCCLUnusable as error:
            problem = str(error)
            transport = choose_transport(facts, problem)
    if transport == MPI and site.size > 1:
        runtime = get_runtime()
        comm, timeout = runtime.topology.comms.gpu, runtime.settings.timeout
        link.mpi = MPITransport(comm, site.ranks, timeout, synchronize)
    link.transport = transport
    link.record.mover = Mover.HANDLER if transport == NCCL else Mover.PYTHON
    if problem and _wanted(facts) == "auto" and not _share_a_gpu(facts):
        _warn_once(site, f"Arrays on GPUs go by {transport}, and not by NCCL: {problem}.")


def _start_nccl(site: CallSite, link: Link) -> None:
    handler = load_handler()
    assert handler is not None
    link.record.communicator = open_communicator(site, handler)
    link.record.notice_comm = get_runtime().topology.comms.gpu.handle
    get_gpu_watchdog().watch(link, handler)


def _warn_once(site: CallSite, text: str) -> None:
    """The group's first rank speaks for all of them."""
    global _has_warned
    if site.rank == 0 and not _has_warned:
        warnings.warn(text, RuntimeWarning, stacklevel=1)
    _has_warned = True


def transport_name(ranks: tuple[int, ...]) -> str:
    """The name of a group's transport. If it has none yet, all its ranks must call this."""
    link = link_of(ranks)
    if not link.transport:
        synchronize()  # That makes the GPU's context current on this thread.
        connect(CallSite(Exchange(Kind.BARRIER, ranks=ranks)))
    return link.transport
