"""Running plans: eager calls on CuPy's arrays, and the tasks that the handler hands to Python."""

import collections
import ctypes
from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np

from channel._core.abi import NOBODY, Event, Phase
from channel._core.errors import PlatoonError
from channel._core.frames import Route, words_at
from channel._core.kinds import Kind
from channel._devices.arrays import cupy
from channel._diagnostics.events import LAST_ERROR, handle_event
from channel._gpu import libraries
from channel._gpu.abi import Invocation, Task
from channel._gpu.fallback import move_collective, run_without_handler, stage_message
from channel._gpu.handler import Handler, load_handler
from channel._gpu.lowering import Array, ArrayType
from channel._gpu.plans import Plan, plan_for
from channel._gpu.staging import borrow_stream, synchronize
from channel._gpu.transport import connect
from channel._gpu.watchdog import get_gpu_watchdog, raise_if_failed
from channel._runtime.abort import WAITING_FOR_XLA, abort_if_uncatchable
from channel._runtime.callsites import CallSite
from channel._runtime.dispatch import check_message_size
from channel._runtime.mpi import rank_and_size

#: How a message's route lies on the GPU. JAX may have no 64-bit integers, so the low bits serve.
ROUTE = ArrayType((len(Route._fields),), np.dtype(np.int32))

#: Keeps the plans of the latest eager calls alive, so that a loop finds them again.
_recent_plans: collections.deque[Plan] = collections.deque(maxlen=1024)


# Eager calls


def run_gpu_collective(
    site: CallSite,
    arrays: Sequence[Array],
    sizes: Sequence[np.ndarray] | None = None,
    phase: Phase = Phase.WHOLE,
    *,
    overwrites: bool = False,
) -> list[Array]:
    """Like ``run_collective``, on CuPy's current stream, which it then waits for.

    With ``overwrites``, a result may take the memory of its input.
    """
    xp = cupy()
    dtypes = [x.dtype for x in arrays]
    arrays = [x.astype(np.float32) if site.exchange.needs_widening(x.dtype) else x for x in arrays]
    plan = plan_for(site, arrays, sizes)
    if phase == Phase.START:
        site.keepalive.append(plan)
    elif phase == Phase.WHOLE:
        _recent_plans.append(plan)
    operands = []
    if phase != Phase.WAIT:
        operands = [xp.asarray(x, order="C") for x in plan.pack(xp, arrays)]
    if handler := load_handler():
        if phase == Phase.START:
            results = []
        elif overwrites and operands and plan.works_in_place:
            results = operands
        else:
            results = [xp.empty(*result) for result in plan.results]
        _execute(handler, plan, phase, operands, results)
    else:
        results = run_without_handler(plan, phase, operands)
    if phase == Phase.START:
        return []
    outputs = plan.unpack(xp, results, arrays)
    outputs = [x.astype(dtype, copy=False) for x, dtype in zip(outputs, dtypes, strict=True)]
    synchronize()  # Another library may read them on a stream of its own.
    return outputs


def run_gpu_message(
    site: CallSite, arrays: Sequence[Array], route: Route, *, receives: bool, dynamic: bool = False
) -> tuple[list[Array], Route]:
    """Like ``run_message``, on CuPy's current stream, which it then waits for."""
    handler = load_handler()
    if dynamic or handler is None:
        return stage_message(site, arrays, route, receives=receives, dynamic=dynamic)
    xp = cupy()
    check_message_size(arrays)
    plan = plan_for(site, arrays, receives=receives)
    _recent_plans.append(plan)
    operands = [xp.asarray(x, order="C") for x in arrays]
    allocate = xp.zeros if route.source == NOBODY else xp.empty
    results = [allocate(*result) for result in plan.results] if receives else []
    return results, _route_of(_execute(handler, plan, Phase.WHOLE, operands, results))


def _execute(
    handler: Handler, plan: Plan, phase: Phase, operands: Sequence[Array], results: Sequence[Array]
) -> Invocation:
    """Hand a plan to the handler, and wait until the GPU is done with these arrays."""
    count = len(plan.operands)
    buffers = (ctypes.c_void_p * (2 * count))()
    buffers[: len(operands)] = [x.data.ptr for x in operands]
    buffers[count : count + len(results)] = [x.data.ptr for x in results]
    stream = cupy().cuda.get_current_stream()
    if not libraries.current_context():
        # The driver needs a context. CuPy gives a thread one only when it first uses the GPU,
        # which taking an array from its pool does not.
        stream.synchronize()
    invocation = Invocation(plan.address, phase, stream.ptr, ctypes.addressof(buffers))
    WAITING_FOR_XLA.append(plan)
    try:
        if not handler.execute(invocation):
            raise LAST_ERROR.pop()
        stream.synchronize()
        raise_if_failed()
    finally:
        WAITING_FOR_XLA.pop()
    return invocation


def _route_of(invocation: Invocation) -> Route:
    return Route(invocation.dest, invocation.source, invocation.sent, invocation.received)


# The handler's tasks


def _hook(task: int, invocation: Invocation) -> int:
    """An exception cannot pass through C++, so it is left in ``LAST_ERROR``."""
    try:
        plan = Plan.at(invocation.plan)
        if task == Task.REPORT_BUSY:
            handle_event(Event.BUSY, plan.site.address, 0)
        elif task == Task.REPORT_FAILURE:
            _report_failure(plan, invocation)
        else:
            with borrow_stream(invocation.stream):
                if task == Task.CONNECT:
                    connect(plan.site)
                elif plan.site.exchange.kind == Kind.MESSAGE:
                    _move_message(plan, invocation)
                else:
                    _move_collective(plan, invocation)
    except BaseException as error:
        LAST_ERROR[:] = [error]
        abort_if_uncatchable(error)
        return 1
    return 0


Handler.hook = _hook


def _report_failure(plan: Plan, invocation: Invocation) -> None:
    raise_if_failed()  # The watchdog's reason comes before any that follows from it.
    function = ctypes.string_at(invocation.failed_function).decode()
    reason = libraries.describe_failure(function, invocation.failed_code)
    text = f"{plan.site.exchange}: on rank {rank_and_size()[0]}, {reason}."
    get_gpu_watchdog().fail(text, has_catcher=bool(WAITING_FOR_XLA))
    raise PlatoonError(text)


def _view(address: int, like: ArrayType) -> Array:
    """A CuPy array on memory that the handler was given."""
    if not like.nbytes:
        return cupy().empty(*like)
    interface = {
        "version": 2,
        "shape": like.shape,
        "typestr": like.dtype.str,
        "data": (address, False),
    }
    return cupy().asarray(SimpleNamespace(__cuda_array_interface__=interface))


def _operands(plan: Plan, invocation: Invocation) -> list[Array]:
    return list(map(_view, words_at(invocation.buffers, len(plan.operands)), plan.operands))


def _deliver(plan: Plan, invocation: Invocation, results: Sequence[Array]) -> None:
    count = len(plan.operands)
    addresses = words_at(invocation.buffers, 2 * count)[count:]
    for result, address, like in zip(results, addresses, plan.results, strict=False):
        _view(address, like)[...] = result


def _move_collective(plan: Plan, invocation: Invocation) -> None:
    phase = Phase(invocation.phase)
    operands = [] if phase == Phase.WAIT else _operands(plan, invocation)
    _deliver(plan, invocation, move_collective(plan, phase, operands))


def _move_message(plan: Plan, invocation: Invocation) -> None:
    """Stage one half of a message, and note its part of the route that was taken."""
    exchange = plan.site.exchange
    route = Route(exchange.dest, exchange.source)
    if invocation.followed:
        route = Route(*_view(invocation.followed, ROUTE).get().tolist())
    operands = _operands(plan, invocation)
    if invocation.stages_send:
        half = route._replace(source=NOBODY, received=0)
        _, taken = stage_message(plan.site, operands, half, receives=False)
        invocation.dest, invocation.sent = taken.dest, taken.sent
    else:
        half = route._replace(dest=NOBODY, sent=0)
        results, taken = stage_message(plan.site, operands, half, receives=True)
        invocation.source, invocation.received = taken.source, taken.received
        _deliver(plan, invocation, results)
