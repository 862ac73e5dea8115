"""Exchanges inside a jitted JAX function. A token, as an operand and a result, orders them.

On the CPU each is a custom call to the native transports. :mod:`channel._link.xla_gpu` has those on
a GPU.

JAX may have no 64-bit integers, so each word of a route or a frame is passed as two 32-bit halves.
"""

import contextlib
import ctypes
import functools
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
from channel._diagnostics.events import LAST_ERROR
from channel._gpu.watchdog import raise_if_failed
from channel._link import xla_gpu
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
            results = jax.block_until_ready(function(*arguments))
            raise_if_failed()
            return results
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
    derivative of a message, which follows the route that the message took. A route is four int32,
    the low bits of its numbers.
    """
    dtypes = [x.dtype for x in arrays]
    arrays = [x.astype(np.float32) if site.exchange.needs_widening(x.dtype) else x for x in arrays]
    if site.exchange.kind == Kind.MESSAGE:
        check_message_size(arrays)
    trace = xla_gpu.exchange if xla_gpu.is_on_gpu() else _exchange_on_cpu
    token, results, route_taken = trace(site, phase, token, arrays, returns, sizes, route)
    if returns:
        results = [result.astype(dtype) for result, dtype in zip(results, dtypes, strict=True)]
    return token, results, route_taken


def _exchange_on_cpu(
    site: CallSite,
    phase: Phase,
    token: Any,
    arrays: Sequence[Any],
    returns: bool,
    sizes: Sequence[np.ndarray] | None,
    route: Any,
) -> tuple[Any, list[Any], Any]:
    is_message = site.exchange.kind == Kind.MESSAGE
    all_sizes = sizes_of_each(arrays, sizes)
    outputs = []
    if returns:
        for x, each in zip(arrays, all_sizes, strict=True):
            outputs.append(jax.ShapeDtypeStruct(site.result_shape(x.shape, each), x.dtype))
    types = [_TOKEN, *outputs]
    if is_message:
        types.append(_ROUTE)
    inputs = [token, *arrays]
    if route is not None:
        inputs.append(jnp.stack([route, route >> 31], axis=1).reshape(-1))
    if _has_native_call():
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
    route_taken = results.pop()[::2] if is_message else None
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
    """Run an exchange as a callback of XLA, where the native handler cannot be used.

    ``buffers`` are the ``count`` input arrays, and then a route if there is one. ``out`` has the
    buffers for the token, the results and a message's route.
    """
    try:
        arrays = [np.asarray(buffer) for buffer in buffers]
        kind = site.exchange.kind
        results = []
        if kind == Kind.MESSAGE:
            route = Route(site.exchange.dest, site.exchange.source)
            if len(arrays) > count:
                route = Route(*arrays.pop().view(np.int64).tolist())
            received, route = run_message(site, arrays, route, receives=returns)
            results = received if returns else []
            results.append(np.array(route, np.int64).view(np.int32))
        elif kind in (Kind.REPLICATE, Kind.BARRIER):
            if not site.record.compared:
                run_collective(site, arrays, out=arrays, phase=phase)
        else:
            received = run_collective(site, arrays, sizes, phase=phase)
            results = received if returns else []
        for buffer, result in zip(out[1:], results, strict=True):
            np.asarray(buffer)[...] = result
    except BaseException as error:
        LAST_ERROR[:] = [error]
        raise
