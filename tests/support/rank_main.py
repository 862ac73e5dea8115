"""What each rank of a ``RankJob`` runs: a pytest session that runs the tests it is sent.

    rank_main.py FOLDER PYTEST_ARGUMENTS...

The job's socket is in FOLDER.
"""

import faulthandler
import gc
import importlib
import os
import sys
from multiprocessing.connection import Client
from pathlib import Path

import pytest
from _pytest.runner import runtestprotocol

from channel import Worker


class Rank:
    """The plugin that takes over pytest's loop."""

    __name__ = "rank"  # By which the plugin in worlds.py knows that it runs on a rank.

    def __init__(self, address):
        self.address = address

    def pytest_collectreport(self, report):
        if report.failed:
            print(report.longreprtext, file=sys.stderr)

    def pytest_runtestloop(self, session):
        items = {item.nodeid: item for item in session.items}
        with Client(self.address) as connection:
            while True:
                try:
                    test_id, timeout = connection.recv()
                except EOFError:
                    gc.freeze()  # Collecting all the graphs at exit would take seconds.
                    return True
                if test_id in items:
                    outcome, text = run(items[test_id], timeout)
                else:
                    outcome = "failed"
                    text = "It collected no such test. Does the id depend on the rank or the size?"
                connection.send((Worker().global_rank, outcome, text))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item):
        result = yield
        # A rank makes no progress while it waits for the next test, so it first waits here for
        # the others, which may still need its messages.
        if not item.get_closest_marker("own_job"):
            Worker().barrier()
        return result


def run(item, timeout):
    """Run one test with its fixtures, and return its outcome and the traceback or the reason."""
    faulthandler.dump_traceback_later(timeout)
    reports = runtestprotocol(item, log=False)
    faulthandler.cancel_dump_traceback_later()
    for report in reports:
        if report.failed:
            return "failed", report.longreprtext
    for report in reports:
        if report.skipped:
            _, _, reason = report.longrepr
            return "skipped", reason.removeprefix("Skipped: ")
    return "passed", ""


def main(folder, *arguments):
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    gc.set_threshold(100_000)  # Rewriting graphs makes the default collect all the time.
    options = [
        "--override-ini=addopts=",
        "--import-mode=importlib",
        "--capture=no",
        "--runxfail",  # The outer session applies xfail.
        "--tb=short",
        "-qq",
        "--no-summary",
        "-pno:cacheprovider",
        f"--basetemp={Path(folder, f'rank{Worker().global_rank}')}",
    ]
    if os.environ.get("PLATOON_TEST_STAND_IN"):
        importlib.import_module("stand_in.install").install()
    return pytest.main([*options, *arguments], plugins=[Rank(os.path.join(folder, "socket"))])


if __name__ == "__main__":
    sys.exit(int(main(*sys.argv[1:])))
