"""Compile all routines into one object file: ``python -m channel._native.build OUTPUT DIGEST``.

The loader runs this in a process of its own. Loading the result needs no Numba, whose import alone
takes longer than all the rest of a warm start.
"""

import ctypes
import sys
from collections.abc import Callable
from pathlib import Path

from llvmlite import binding

from channel._core import abi
from channel._core.sources import DIGEST
from channel._native import entry, replay, xla_handler  # noqa: F401 (they define the routines)
from channel._native.support import allocator, rows  # noqa: F401
from channel._native.support.intrinsics import ROUTINES, compile_routine
from channel._native.target import target_machine


def _module_of(symbol: str, function: Callable[..., int]) -> binding.ModuleRef:
    """Compile one routine to a module that exports nothing but ``symbol``."""
    compiled = compile_routine(function)
    # Numba wraps the function in one that reports its exceptions, and forbids inlining there. Once
    # that is allowed, the report folds away for a function that cannot raise.
    module = binding.parse_assembly(compiled.inspect_llvm().replace("noinline", "alwaysinline"))
    module.get_function(compiled.native_name).name = symbol
    for each in module.functions:
        if not each.is_declaration and each.name != symbol:
            each.linkage = "internal"
    passes = binding.create_pass_builder(target_machine(), binding.PipelineTuningOptions(2))
    passes.getModulePassManager().run(module, passes)
    for each in module.functions:
        if each.name.startswith(("numba_", "NRT_")):
            raise TypeError(
                f"The routine {function.__name__} can raise or allocate, so it would need "
                f"Numba's {each.name} at run time."
            )
    return module


def build() -> bytes:
    binding.add_symbol(abi.STATE_SYMBOL, ctypes.addressof(abi.STATE))
    library = binding.parse_assembly("")
    for symbol, function in ROUTINES.items():
        library.link_in(_module_of(symbol, function))
    return bytes(target_machine().emit_object(library))


if __name__ == "__main__":
    output, expected_digest = sys.argv[1:]
    if expected_digest != DIGEST:
        sys.exit("platoon-ops was changed or upgraded while this job started. Start it again.")
    Path(output).write_bytes(build())
