"""Exchanges inside a jitted JAX function. A token, as an operand and a result, orders them.

On the CPU each is a native custom call. On a GPU it is a callback that hands XLA's
buffers, on XLA's stream, to CuPy.

JAX may have no 64-bit integers, so each word of a route or a frame is passed as two 32-bit halves.
"""

import contextlib
import ctypes
import functools
import importlib
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from channel._core.abi import Phase
from channel._core.frames import Route, frame_words
from channel._core.kinds import Kind
from channel._devices.arrays import cupy
from channel._diagnostics.events import LAST_ERROR
from channel._link.xla_abi_check import is_known_layout
from channel._runtime.abort import WAITING_FOR_XLA
from channel._runtime.callsites import CallSite
from channel._runtime.dispatch import (
    check_message_size,
    operand,
    run_collective,
    run_message,
    sizes_of_each,
)
from channel._runtime.loader import load_engine

_TARGET = "platoon_exchange"
_TOKEN = jax.ShapeDtypeStruct((), np.int32)
_ROUTE = jax.ShapeDtypeStruct((2 * len(Route._fields),), np.int32)


@functools.cache
def _has_native_call() -> bool:
    """Register the handler, if XLA's structures are the ones that it was written for."""
    header = Path(jax.ffi.include_dir(), "xla", "ffi", "api", "c_api.h")
    if not (header.exists() and is_known_layout(header.read_text())):
        warnings.warn(
            f"platoon-ops does not know the foreign function interface of JAX {jax.__version__}, "
            "so each exchange is a Python callback, which is slower. An earlier JAX avoids that.",
            RuntimeWarning,
            stacklevel=2,
        )
        return False
    handler = load_engine().xla_handler
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(ctypes.c_void_p(handler)), "cpu")
    return True


def first_token() -> Any:
    """Make the token for a function's first exchange. Its value means nothing."""
    return jnp.zeros((), np.int32)


def raising_our_errors(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a jitted function so that a failed exchange raises its own exception, and not XLA's.

    The wrapper also waits for the function to finish, since its exchanges could otherwise run at
    the same time as later ones.
    """

    def call(*arguments: Any) -> Any:
        LAST_ERROR.clear()
        WAITING_FOR_XLA.append(function)
        try:
            return jax.block_until_ready(function(*arguments))
        except Exception:
            if not LAST_ERROR:
                raise
        finally:
            WAITING_FOR_XLA.pop()
        with contextlib.suppress(Exception):  # JAX would otherwise report it again at exit.
            jax.effects_barrier()
        raise LAST_ERROR.pop()

    return call


def exchange(
    site: CallSite,
    phase: Phase,
    token: Any,
    arrays: Sequence[Any],
    *,
    returns: bool,
    sizes: Sequence[np.ndarray] | None = None,
    route: Any = None,
) -> tuple[Any, list[Any], Any]:
    """Trace one exchange. Returns the next token, the results, and a message's route.

    Without ``returns`` there are no results, as for a start or a send. ``route`` is for the
    derivative of a message, which follows the route that the message took.
    """
    is_message = site.exchange.kind == Kind.MESSAGE
    all_sizes = sizes_of_each(arrays, sizes)
    dtypes = [x.dtype for x in arrays]
    arrays = [x.astype(np.float32) if site.exchange.needs_widening(x.dtype) else x for x in arrays]
    outputs = []
    if returns:
        for x, each in zip(arrays, all_sizes, strict=True):
            outputs.append(jax.ShapeDtypeStruct(site.result_shape(x.shape, each), x.dtype))
    types = [_TOKEN, *outputs]
    if is_message:
        check_message_size(arrays)
        types.append(_ROUTE)
    inputs = [token, *arrays] if route is None else [token, *arrays, route]
    if jax.default_backend() == "cpu" and _has_native_call():
        site.keepalive.append(all_sizes)  # The frame points to them.
        operands = [operand(site, x, each) for x, each in zip(arrays, all_sizes, strict=True)]
        frame = frame_words(
            site.exchange, operands, Route(site.exchange.dest, site.exchange.source)
        )
        # The first four words are the fields of the handler's _Template.
        template = np.array([site.address, phase, len(arrays), len(outputs), *frame], np.int64)
        call = jax.ffi.ffi_call(_TARGET, types, has_side_effect=True)
        token, *results = call(template.view(np.int32), *inputs)
    else:
        run = functools.partial(_in_python, site, phase, len(arrays), returns, sizes)
        token, *results = buffer_callback(run, types, has_side_effect=True)(*inputs)
    route_taken = results.pop() if is_message else None
    if returns:
        results = [result.astype(dtype) for result, dtype in zip(results, dtypes, strict=True)]
    return token, results, route_taken


def _in_python(
    site: CallSite,
    phase: Phase,
    count: int,
    returns: bool,
    sizes: Any,
    context: Any,
    out: Any,
    token: Any,
    *buffers: Any,
) -> None:
    """Run an exchange as a callback of XLA: on a GPU, or where the native handler cannot be used.

    ``buffers`` are the ``count`` input arrays, and then a route if there is one. ``out`` has the
    buffers for the token, the results and a message's route.
    """
    xp: Any = np
    collective: Any = run_collective
    message: Any = run_message
    stream: Any = contextlib.nullcontext()
    if jax.default_backend() != "cpu":
        cuda = importlib.import_module("channel._gpu.transport")
        xp, collective, message = cupy(), cuda.run_cuda_collective, cuda.run_cuda_message
        stream = cuda.borrow_stream(context.stream)
    try:
        with stream:
            arrays = [xp.asarray(buffer) for buffer in buffers]
            kind = site.exchange.kind
            if kind == Kind.MESSAGE:
                route = Route(site.exchange.dest, site.exchange.source)
                if len(arrays) > count:
                    halves = np.array(arrays.pop().tolist(), np.int32)
                    route = Route(*halves.view(np.int64).tolist())
                results, route = message(site, arrays, route, receives=returns)
                results = list(results) if returns else []
                results.append(xp.asarray(np.array(route, np.int64).view(np.int32)))
            elif kind in (Kind.REPLICATE, Kind.BARRIER):
                results = []
                if not site.record.compared:
                    hosts = [x if xp is np else x.get() for x in arrays]
                    run_collective(site, hosts, out=hosts, phase=phase)
            else:
                results = collective(site, arrays, sizes, phase=phase)
                if not returns:
                    results = []
            for buffer, result in zip(out[1:], results, strict=True):
                xp.asarray(buffer)[...] = result
    except BaseException as error:
        LAST_ERROR[:] = [error]
        raise
