"""Exchanges inside a jitted JAX function on a GPU.

Each is a custom call to the C++ handler, between the traced packing and unpacking of its plan.
Where the handler cannot be built, a callback hands XLA's buffers, on XLA's stream, to CuPy.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from channel._core.abi import Phase
from channel._core.frames import Route
from channel._core.kinds import Kind
from channel._devices.arrays import cupy
from channel._diagnostics.events import LAST_ERROR
from channel._gpu.execution import ROUTE
from channel._gpu.fallback import run_without_handler, stage_message
from channel._gpu.handler import load_handler
from channel._gpu.plans import Plan, plan_for
from channel._gpu.staging import borrow_stream
from channel._runtime.callsites import CallSite

_TARGET = "platoon_gpu_exchange"


def is_on_gpu() -> bool:
    return bool(jax.default_backend() != "cpu")


@functools.cache
def _has_handler() -> bool:
    """Register the handler, if there is one. If not, the first exchange warns."""
    handler = load_handler()
    if handler is not None:
        platform = "cpu" if jax.default_backend() == "cpu" else "CUDA"
        entry = jax.ffi.pycapsule(handler.xla_entry(platform.lower()))
        jax.ffi.register_ffi_target(_TARGET, entry, platform)
    return handler is not None


def exchange(
    site: CallSite,
    phase: Phase,
    token: Any,
    arrays: Sequence[Any],
    returns: bool,
    sizes: Sequence[np.ndarray] | None,
    route: Any,
) -> tuple[Any, list[Any], Any]:
    """Trace one exchange, as :func:`channel._link.xla.exchange` describes."""
    is_message = site.exchange.kind == Kind.MESSAGE
    plan = plan_for(site, arrays, sizes, receives=returns)
    site.keepalive.append(plan)
    operands = [] if phase == Phase.WAIT else plan.pack(jnp, arrays)
    inputs = [token, *operands] if route is None else [token, *operands, route]
    outputs = [token, *plan.results] if returns else [token]
    if is_message:
        outputs.append(ROUTE)
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in outputs]
    if _has_handler():
        in_place = returns and plan.works_in_place
        aliased = range(1 + len(operands) if in_place else 1)  # The token comes first.
        aliases = {index: index for index in aliased}
        call = jax.ffi.ffi_call(_TARGET, types, has_side_effect=True, input_output_aliases=aliases)
        token, *results = call(*inputs, plan=np.int64(plan.address), phase=np.int64(phase))
    else:
        run = functools.partial(_in_python, plan, phase, returns)
        token, *results = buffer_callback(run, types, has_side_effect=True)(*inputs)
    route_taken = results.pop() if is_message else None
    return token, plan.unpack(jnp, results, arrays) if returns else [], route_taken


def _in_python(
    plan: Plan, phase: Phase, returns: bool, context: Any, out: Any, token: Any, *buffers: Any
) -> None:
    """``buffers`` and ``out`` are the arguments and the results that the handler would get."""
    exchange, xp = plan.site.exchange, cupy()
    try:
        with borrow_stream(0 if jax.default_backend() == "cpu" else context.stream):
            operands = [xp.asarray(buffer) for buffer in buffers]
            if exchange.kind == Kind.MESSAGE:
                route = Route(exchange.dest, exchange.source)
                if len(operands) > len(plan.operands):
                    route = Route(*operands.pop().get().tolist())
                results, route = stage_message(plan.site, operands, route, receives=returns)
                results.append(xp.asarray(np.array(route).astype(ROUTE.dtype)))
            else:
                results = run_without_handler(plan, phase, operands)
            for buffer, result in zip(out[1:], results, strict=True):
                xp.asarray(buffer)[...] = result
    except BaseException as error:
        LAST_ERROR[:] = [error]
        raise
