"""The modes that the tests compile in."""

import importlib
import os

import pytensor
from pytensor.compile.mode import Mode
from pytensor.link.vm import VMLinker

PLAIN = Mode("py", None)
PYTHON = Mode(VMLinker(use_cloop=False, c_thunks=False), "fast_run").excluding("cxx_only", "fusion")
MODES = {"plain": PLAIN, "python": PYTHON, "numba": "NUMBA", "c": "CVM", "jax": "JAX"}

if os.environ.get("PLATOON_TEST_JAX_CALLBACKS"):  # The way of unknown JAX releases.
    importlib.import_module("channel._link.xla")._has_native_call = lambda: False


def run(inputs, outputs, *values, mode=PYTHON):
    return pytensor.function(inputs, outputs, mode=mode, on_unused_input="ignore")(*values)
