"""Moving a plan's data without NCCL: by a CUDA-aware MPI, or staged through the host.

The handler asks for this where NCCL cannot be used. Where there is no handler,
:func:`run_without_handler` takes the same steps on the host as it does, so the two kinds of rank
can be in one group. All work goes onto CuPy's current stream.
"""

from collections.abc import Sequence

import numpy as np

from channel._core.abi import NOBODY, Phase
from channel._core.frames import Route
from channel._core.kinds import Kind
from channel._devices.arrays import cupy
from channel._diagnostics.events import closing_on_error
from channel._gpu.algorithms import run_by_transfers
from channel._gpu.lowering import Array
from channel._gpu.plans import Plan
from channel._gpu.staging import pinned, to_device, to_host
from channel._gpu.transport import connect
from channel._runtime.callsites import CallSite
from channel._runtime.dispatch import run_collective, run_message


def run_without_handler(plan: Plan, phase: Phase, operands: Sequence[Array]) -> list[Array]:
    """Run one phase of a collective, and return the primitive's results."""
    kind = plan.site.exchange.kind
    if kind == Kind.BARRIER:
        plan.header.run(phase)
        return []
    if kind != Kind.REPLICATE and phase != Phase.WAIT:
        plan.header.run(phase)
        if phase == Phase.START:
            plan.record.vote = 0
            plan.vote.run(phase)
        elif not plan.link.transport:
            connect(plan.site)
    return move_collective(plan, phase, operands)


def move_collective(plan: Plan, phase: Phase, operands: Sequence[Array]) -> list[Array]:
    """Move the data, once the header is sent. A wait has no operands, and a start no results."""
    site = plan.primitive
    if site.exchange.kind == Kind.REPLICATE:
        if not site.record.compared:
            hosts = to_host(operands)
            run_collective(site, hosts, out=hosts)
        return []
    if phase == Phase.WHOLE and plan.link.mpi is not None:
        plan.header.site.count_bytes(plan.record.bytes)
        return [
            run_by_transfers(cupy(), plan.link.mpi, site, x, sizes)
            for x, sizes in zip(operands, plan.sizes, strict=True)
        ]
    if phase == Phase.START:  # It must not wait, which only the host's background thread can avoid.
        run_collective(site, to_host(operands), plan.sizes, phase=phase)
        return []
    if phase == Phase.WAIT:
        _await_header_and_vote(plan)
        hosts = [np.broadcast_to(np.empty((), dtype), shape) for shape, dtype in plan.operands]
    else:
        hosts = to_host(operands)
    out = [pinned(shape, dtype) for shape, dtype in plan.results]
    return to_device(run_collective(site, hosts, plan.sizes, out, phase))


def _await_header_and_vote(plan: Plan) -> None:
    # A start on a GPU queues three requests, and a rank that disagrees may have queued one.
    with closing_on_error():
        for step in (plan.header, plan.vote):
            if step.site.record.request:  # The start has not waited for it already.
                step.run(Phase.WAIT)


def stage_message(
    site: CallSite, arrays: Sequence[Array], route: Route, *, receives: bool, dynamic: bool = False
) -> tuple[list[Array], Route]:
    """Like ``run_message``, whose other side may have its arrays anywhere."""
    hosts = to_host(arrays, with_data=route.dest != NOBODY)
    results, route = run_message(site, hosts, route, receives=receives, dynamic=dynamic)
    return (to_device(results) if receives else []), route
