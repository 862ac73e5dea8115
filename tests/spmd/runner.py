"""Run pytest on this rank, as in ``platoon-launcher -n 3 tests/spmd/runner.py test_ops.py``."""

import os
import sys
from pathlib import Path

import pytest
from ranks import R

os.chdir(Path(__file__).parent)
quiet = ["-p", "no:terminal", "-s"] if R else ["-q", "--tb=short"]
options = ["-x", "-o", "addopts=--strict-markers", "-p", "no:cacheprovider", *quiet]
sys.exit(int(pytest.main([*options, *sys.argv[1:]])))
