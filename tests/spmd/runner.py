"""Run pytest on this rank, as in ``platoon-launcher -n 3 tests/spmd/runner.py test_ops.py``."""

import gc
import os
import sys
from pathlib import Path

import pytest

from channel import Worker

# Recording a traceback for each variable, and compiling C for scans, would take most of the time.
compiler = "" if "c" in os.environ.get("PLATOON_TEST_LINKERS", "").split(",") else "cxx=,"
os.environ["PYTENSOR_FLAGS"] = (
    f"{compiler}traceback__limit=0,{os.environ.get('PYTENSOR_FLAGS', '')}"
)
os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
gc.set_threshold(100_000)  # Rewriting graphs makes the default collect all the time.
os.chdir(Path(__file__).parent)
quiet = ["-p", "no:terminal", "-s"] if Worker().global_rank else ["-q", "--tb=short"]
options = ["-x", "-o", "addopts=--strict-markers", "-p", "no:cacheprovider", *quiet]
sys.exit(int(pytest.main([*options, *sys.argv[1:]])))
