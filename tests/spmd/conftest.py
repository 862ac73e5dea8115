"""Tests that every rank of one job runs together. ``tests/test_spmd.py`` starts the jobs.

Plain pytest runs them too, as a world of one.
"""

import pytest

from linkers import LINKERS, MODES
from oracle import N, R


def pytest_configure(config):
    config.addinivalue_line("markers", "ranks(least): needs at least this many ranks")


def pytest_runtest_setup(item):
    for marker in item.iter_markers("ranks"):
        if marker.args[0] > N:
            pytest.skip(f"needs {marker.args[0]} ranks")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and R:  # Only rank 0's report is shown, and the job may end first.
        print(f"\nrank {R} failed {item.nodeid}:\n{report.longreprtext}", flush=True)
    return report


@pytest.fixture(params=LINKERS)
def mode(request):
    """Each linker that this job covers."""
    return MODES[request.param]
