"""The plugin itself, in pytest sessions of their own."""

import sys
import xml.etree.ElementTree as ElementTree

import pytest

from jobs import ROOT, Job

OUTCOMES = """
import os, time
import pytest
from channel import Worker

pytestmark = pytest.mark.world(2)
rank = Worker().global_rank

@pytest.fixture
def total():
    return Worker().all_reduce(1)

def note_process(name):
    if rank == 0:
        with open(name + ".pid", "w") as file:
            file.write(str(os.getpid()))

def test_first(total):
    note_process("first")
    assert total == 2

def test_skips():
    note_process("skips")
    pytest.skip("not today")

def test_fails():
    print("output of rank", rank)
    assert rank != 1, "only here"
    time.sleep(600)

def test_after_a_failure(total):
    note_process("after")
    assert total == 2

def test_dies():
    if rank == 1:
        os.kill(os.getpid(), 9)
    Worker().barrier()

@pytest.mark.rank_timeout(4)
def test_hangs():
    time.sleep(600 * rank)

def test_last(total):
    assert total == 2
"""

MARKED = """
import pytest

world = pytest.mark.world
pytestmark = [
    world(2),
    world(3, transport="mpi", marks=pytest.mark.skip),
    world(2, linkers=["jax"]),
]

@pytest.mark.linkers("python")
@pytest.mark.not_on(transport="mpi")
def test_a(mode): ...

@pytest.mark.min_ranks(3)
@pytest.mark.parametrize("n", [0, pytest.param(1, marks=world(5, node_size=3))])
def test_b(n): ...
"""


def run_pytest(folder, source, *arguments):
    (folder / "pytest.ini").write_text(f"[pytest]\npythonpath = {ROOT / 'tests' / 'support'}\n")
    (folder / "conftest.py").write_text("pytest_plugins = ['worlds']\n")
    (folder / "test_x.py").write_text(source)
    command = [sys.executable, "-m", "pytest", "-q", *arguments]
    return Job(command, {"PYTEST_ADDOPTS": None}, cwd=folder).finish()


@pytest.mark.extended
def test_each_outcome_is_its_own_tests(tmp_path):
    result = run_pytest(tmp_path, OUTCOMES, "--junit-xml=report.xml", "-o", "junit_logging=all")
    assert "3 failed, 3 passed, 1 skipped in" in result.stdout, result.stdout + result.stderr
    cases = {
        case.get("name").removesuffix("[2ranks]"): case
        for case in ElementTree.parse(tmp_path / "report.xml").iter("testcase")
    }
    assert cases["test_skips"].find("skipped").get("message") == "not today"

    failure = cases["test_fails"].findtext("failure")
    assert failure.startswith("rank 1 failed:") and "rank 0" not in failure
    assert "in test_fails" in failure and "AssertionError: only here" in failure
    assert "output of rank 1" in cases["test_fails"].findtext("system-out")

    assert "no report from ranks" in cases["test_dies"].findtext("failure")
    assert "rank 1 was killed by SIGKILL" in cases["test_dies"].findtext("system-err")

    assert "took over 4 s" in cases["test_hangs"].findtext("failure")
    assert "in test_hangs" in cases["test_hangs"].findtext("system-err")

    first, skips, after = ((tmp_path / f"{n}.pid").read_text() for n in ("first", "skips", "after"))
    assert first == skips != after


@pytest.mark.parametrize(
    ("arguments", "wanted"),
    [
        (
            [],
            "a[2ranks-jax] a[2ranks-python] b[0-3ranks-mpi] b[1-3ranks-mpi] b[1-5ranks-nodes_of_3]",
        ),
        (["-m", "skip"], "b[0-3ranks-mpi] b[1-3ranks-mpi]"),
        (["--ranks=4", "--linkers=c"], "a[4ranks-c] b[0-4ranks] b[1-4ranks]"),
    ],
)
def test_markers_and_options_choose_the_items(tmp_path, arguments, wanted):
    lines = run_pytest(tmp_path, MARKED, "--collect-only", *arguments).stdout.splitlines()
    found = [line.removeprefix("test_x.py::test_") for line in lines if "::" in line]
    assert sorted(found) == wanted.split()


def test_a_test_that_would_never_run_is_an_error(tmp_path):
    result = run_pytest(tmp_path, MARKED.replace("min_ranks(3)", "min_ranks(4)"), "--collect-only")
    assert result.returncode and "leave it no world to run on" in result.stdout
