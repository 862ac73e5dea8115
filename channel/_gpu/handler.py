"""Loading the C++ handler into this process. That compiles or reads a cache, and sends nothing."""

import ctypes
import functools
import tempfile
from collections.abc import Callable, Sequence

from channel._core.abi import STATE
from channel._core.errors import PlatoonError
from channel._gpu import abi, libraries
from channel._gpu.build import handler_code
from channel._runtime.loader import load_engine

_FIND = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)
_HOOK = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int64, ctypes.POINTER(abi.Invocation))


class Handler:
    """The functions of ``cxx/handler.cc``. All of them release the GIL."""

    #: Does a task for the handler, and returns 1 if that raised. ``_gpu.execution`` sets it.
    hook: Callable[[int, abi.Invocation], int]

    def __init__(self) -> None:
        libraries.driver()  # An error must not wait until ``_find``, from which it cannot pass.
        with tempfile.NamedTemporaryFile(prefix="platoon-", suffix=".so", buffering=0) as file:
            file.write(handler_code())
            self._library = ctypes.CDLL(file.name)
        self._library.platoon_gpu_try.restype = ctypes.c_char_p
        self._hook = _HOOK(lambda task, invocation: Handler.hook(task, invocation.contents))
        self._library.platoon_gpu_bind(_FIND(self._find))

    def _find(self, symbol: bytes) -> int | None:
        name = symbol.decode()
        if name == "state":
            return ctypes.addressof(STATE)
        function: object
        if name in ("run", "hook"):
            function = load_engine().run if name == "run" else self._hook
        else:
            owners = (ctypes.pythonapi, libraries.driver(), libraries.nccl())
            function = next((getattr(each, name) for each in owners if hasattr(each, name)), None)
        return ctypes.cast(function, ctypes.c_void_p).value  # type: ignore[arg-type]

    def xla_entry(self, platform: str) -> object:
        """The function for XLA to call on "cuda" or, with a stand-in for CUDA, on "cpu"."""
        return getattr(self._library, f"platoon_gpu_for_{platform}")

    def execute(self, invocation: abi.Invocation) -> bool:
        """Run a plan. Returns whether that went well; if not, ``LAST_ERROR`` has the reason."""
        return not self._library.platoon_gpu_execute(ctypes.byref(invocation))

    def try_calls(self, calls: Sequence[abi.Call], buffers: Sequence[int], comm: int) -> str:
        """Run calls on a communicator, and wait for them. Returns what failed, if anything did."""
        code = ctypes.c_int()
        function = self._library.platoon_gpu_try(
            (abi.Call * len(calls))(*calls),
            ctypes.c_int64(len(calls)),
            (ctypes.c_void_p * len(buffers))(*buffers),
            ctypes.c_void_p(comm),
            ctypes.byref(code),
        )
        return libraries.describe_failure(function.decode(), code.value) if function else ""

    def poll(self) -> abi.Progress:
        progress = abi.Progress()
        self._library.platoon_gpu_poll(ctypes.byref(progress))
        return progress

    def stop(self) -> bool:
        """Refuse all further launches. Returns False if one is stuck inside NCCL."""
        return bool(self._library.platoon_gpu_stop())


@functools.cache
def _load() -> tuple[Handler | None, str]:
    load_engine()
    try:
        return Handler(), ""
    except (PlatoonError, OSError) as error:
        return None, f"the GPU handler cannot be built: {error}"


def load_handler() -> Handler | None:
    """The handler, or None if :func:`handler_problem` has a reason why there is none."""
    return _load()[0]


def handler_problem() -> str:
    return _load()[1]
