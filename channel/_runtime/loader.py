"""Loading the native transports. That compiles or reads a cache, and sends nothing."""

import ctypes
import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from llvmlite import binding

from channel._core.abi import SPARE_BLOCKS, STATE, STATE_SYMBOL
from channel._native.target import target_machine
from channel._runtime.callsites import PROGRAM_TABLE
from channel._runtime.native_cache import object_code

_CALLED_BY_GRAPHS = ("run", "find_program", "take_block", "drop_block", "write_row")

_WORD = ctypes.c_int64
_SPARE_BLOCKS = (_WORD * SPARE_BLOCKS)()


@dataclass(frozen=True)
class Engine:
    """The native routines that Python calls."""

    run: Callable[[int, int, int], int]
    progress_sends: Callable[[], int]
    serve: Callable[[int], int]  #: Releases the GIL.
    xla_handler: int  #: Its address, for XLA to call.
    replay: int  #: Its address, for Python to call as a built-in function.


def _keep_small_results_on_the_heap() -> None:
    """Drop one large array: glibc then keeps up to twice as much free memory for reuse.

    Until a program happens to do so, each result of around 1 MiB has its pages faulted in
    afresh, which takes several times as long as the exchange.
    """
    np.empty(4 << 20, np.uint8)


@functools.cache
def load_engine() -> Engine:
    """Load the native library into this process, after compiling it if the cache lacks it."""
    binding.add_symbol(STATE_SYMBOL, ctypes.addressof(STATE))
    library = binding.create_mcjit_compiler(binding.parse_assembly(""), target_machine())
    library.add_object_file(binding.ObjectFileRef.from_data(object_code()))
    library.finalize_object()

    def address(routine: str) -> int:
        return int(library.get_function_address(f"platoon_{routine}"))

    for routine in _CALLED_BY_GRAPHS:
        binding.add_symbol(f"platoon_{routine}", address(routine))
    _keep_small_results_on_the_heap()
    STATE.programs = ctypes.addressof(PROGRAM_TABLE)
    STATE.spare_blocks = ctypes.addressof(_SPARE_BLOCKS)
    engine = Engine(
        run=ctypes.PYFUNCTYPE(_WORD, _WORD, _WORD, _WORD)(address("run")),
        progress_sends=ctypes.PYFUNCTYPE(_WORD)(address("progress_sends")),
        serve=ctypes.CFUNCTYPE(_WORD, _WORD)(address("serve")),
        xla_handler=address("xla_handler"),
        replay=address("replay"),
    )
    library.detach()  # It is never unloaded: a result may call its destructor at the very end.
    return engine
