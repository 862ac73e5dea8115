"""Timelines, checked against the delays that the tests put in and the ranks' own clocks."""

import json
import re
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

import platoon_ops as po
from channel import PlatoonError, Worker
from channel._diagnostics.trace_clock import Reading, on_common_clock
from jobs import LAUNCHER, Job, hosts_or_skip, succeeded

WORKER = Worker()
RANK, SIZE = WORKER.global_rank, WORKER.global_size
LAST = SIZE - 1
DELAY = 0.3
PROGRAM, BACKGROUND = "program", "started collectives"


def next_line():
    return f"test_trace.py:{sys._getframe(1).f_lineno + 1}"


def read(path):
    """The top-level slices of each (rank, thread), in seconds. This checks that slices nest."""
    events = json.loads(Path(path).read_text())["traceEvents"]
    names = {(e["name"], e["tid"]): e["args"].get("name") for e in events if e["ph"] == "M"}
    threads = defaultdict(list)
    for event in (event for event in events if event["ph"] == "X"):
        rank = int(names["process_name", event["pid"]].split()[1])
        slices = threads[rank, names["thread_name", event["tid"]]]
        began, seconds = event["ts"] / 1e6, event["dur"] / 1e6
        assert began >= 0 and seconds >= 0
        if event["name"] in ("waiting", "transfer"):
            assert slices[-1]["began"] <= began and began + seconds <= slices[-1]["ended"] + 1e-10
            slices[-1][event["name"]] = seconds
        else:
            assert not slices or began >= slices[-1]["ended"] - 1e-10
            times = {"began": began, "ended": began + seconds, "waiting": 0, "transfer": 0}
            slices.append({"name": event["name"], **times, **event.get("args", {})})
    return dict(threads)


def named(threads, rank, name, thread=PROGRAM):
    return [each for each in threads[rank, thread] if each["name"] == name]


@pytest.fixture
def path(tmp_path):
    """Rank 0's file, on all ranks."""
    folder = WORKER.broadcast(np.frombuffer(bytes(tmp_path), np.uint8), dynamic_shape=True)
    return Path(folder.tobytes().decode(), "run.json")


@pytest.fixture
def summary(capfd):
    def of_rank_0():
        text = np.frombuffer(capfd.readouterr().err.encode(), np.uint8)
        return WORKER.broadcast(text, dynamic_shape=True).tobytes().decode()

    return of_rank_0


@pytest.mark.world(3)
@pytest.mark.world(3, transport="mpi", marks=pytest.mark.extended)
def test_a_late_rank_is_waited_for_and_named(path, summary):
    WORKER.all_reduce(np.ones(7))
    with WORKER.trace(path):
        for _ in range(2):
            time.sleep(DELAY * (RANK == 1))
            before = time.monotonic()
            line = next_line()
            WORKER.all_reduce(np.ones(100))
            took = time.monotonic() - before
    WORKER.all_reduce(np.ones(7))
    threads = read(path)
    _, call = named(threads, RANK, "all_reduce(sum)")
    _, late = named(threads, 1, "all_reduce(sum)")
    assert (call["line"], call["bytes"]) == (line, 800)
    assert call["waiting"] + call["transfer"] == pytest.approx(call["ended"] - call["began"])
    assert took - DELAY / 3 < call["ended"] - call["began"] <= took
    if RANK == 1:
        assert call["waiting"] == 0 and "waited_for_rank" not in call
        assert sum(e["ended"] - e["began"] for e in named(threads, 1, "computing")) > 2 * DELAY
    else:
        assert call["waited_for_rank"] == 1 and call["waiting"] > DELAY / 2
        assert call["began"] + call["waiting"] == pytest.approx(late["began"])
    verdict = re.search(rf"straggler is rank 1\. .* (\S+) s in all .*\n.* at {line}", summary())
    assert float(verdict[1]) == pytest.approx(2 * 2 * DELAY, rel=0.4)


@pytest.mark.world(3)
def test_ranks_that_take_turns_at_being_late_have_no_straggler(path, summary):
    with WORKER.trace(path):
        for late in range(SIZE):
            time.sleep(DELAY * (late == RANK))
            WORKER.barrier()
    assert "No rank is a straggler." in summary()


@pytest.mark.world(3)
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_delay_that_is_passed_on_is_charged_to_its_origin(path, summary, dynamic):
    """Rank 2 holds up rank 1 by a message, and rank 1 holds up rank 0 in a group."""
    backwards = WORKER.group([2, 1])
    with WORKER.trace(path):
        if RANK == 2:
            time.sleep(DELAY)
            WORKER.send(np.ones(5), 1, group=backwards, dynamic_shape=dynamic)
        elif RANK == 1:
            WORKER.recv(np.ones(5), None, group=backwards, dynamic_shape=dynamic)
        if RANK < 2:
            WORKER.barrier(group=WORKER.group([0, 1]))
    threads = read(path)
    (receive,) = named(threads, 1, "probe for " * dynamic + "recv(source=any)")
    assert receive["waited_for_rank"] == 2 and receive["waiting"] > DELAY / 2
    assert named(threads, 0, "barrier")[0]["waited_for_rank"] == 1
    assert named(threads, 2, "send(dest=1)")[0]["bytes"] == 40
    assert "The straggler is rank 2." in summary()
    start, end = sorted(
        (e for e in json.loads(path.read_text())["traceEvents"] if e["name"] == "message"),
        key=lambda event: event["ts"],
    )
    assert (start["ph"], end["ph"], start["id"]) == ("s", "f", end["id"])


@pytest.mark.world(3)
def test_a_started_collective_runs_beside_the_computing(path):
    earlier = WORKER.start_barrier()
    with WORKER.trace(path):
        WORKER.wait(earlier)
        time.sleep(DELAY * (RANK == LAST))
        handle = WORKER.start_all_gather(np.ones(10))
        time.sleep(3 * DELAY * (RANK == 0))
        WORKER.wait(handle)
    threads = read(path)
    (hidden,), (exposed,) = (named(threads, r, "wait for start_all_gather") for r in (0, 1))
    (running,) = named(threads, 0, "start_all_gather", BACKGROUND)
    assert hidden["waiting"] == 0 and running["ended"] < hidden["began"]
    assert running["waiting"] > DELAY / 2 and running["bytes"] == 80
    assert exposed["waiting"] > DELAY / 2 and exposed["waited_for_rank"] == LAST


@pytest.mark.world(2)
@pytest.mark.linkers("python", "numba", "jax")
def test_a_graph_and_its_gradient(path, mode):
    x = pt.tensor("x", shape=(3,))
    line = next_line()
    rows = po.all_gather(x)
    f = pytensor.function([x], pytensor.grad((rows**2).sum(), x), mode=mode)
    f(np.ones(3))
    with WORKER.trace(path):
        for _ in range(4):
            f(np.ones(3))
    calls = [each for each in read(path)[RANK, PROGRAM] if each.get("line") == line]
    assert [each["bytes"] for each in calls] == [24, 24 * SIZE] * 4
    assert calls[0]["name"] == "all_gather" and calls[1]["name"].startswith("backward")


@pytest.mark.world(3, stand_in=True, marks=pytest.mark.extended)
def test_bytes_that_leave_a_gpu_are_shown(path):
    from stand_in import cupy

    x = cupy.asarray(np.ones(50))
    WORKER.all_reduce(x)
    with WORKER.trace(path):
        line = next_line()
        WORKER.all_reduce(x)
    calls = [each for each in read(path)[RANK, PROGRAM] if each.get("line") == line]
    assert [(each["name"], each["bytes"]) for each in calls] == [("all_reduce(sum) [on GPU]", 400)]


@pytest.mark.world(3)
def test_only_the_latest_exchanges_are_kept(path, summary, monkeypatch):
    monkeypatch.setenv("PLATOON_TRACE_LIMIT", str(100 * SIZE))
    with WORKER.trace(path):
        for length in range(1, 251):
            WORKER.all_reduce(np.ones(length, np.int8))
    sizes = [each["bytes"] for each in named(read(path), RANK, "all_reduce(sum)")]
    assert sizes == list(range(152, 251))  # The barrier at the end is the hundredth.
    assert "are left out" in summary()


@pytest.mark.world(1)
@pytest.mark.world(3)
def test_an_error_on_all_ranks_leaves_a_timeline_and_the_next_trace_works(path, summary):
    inner = path.with_name("inner.json")
    with WORKER.trace(path):
        with pytest.raises(KeyError), WORKER.trace(inner):
            WORKER.all_reduce(1, name="inner")
            raise KeyError("lost")
        WORKER.all_reduce(1, name="outer")
    assert re.search(r"failure on rank \d: KeyError: 'lost'", summary())
    for file, counts in ((inner, [1, 0]), (path, [1, 1])):
        titles = [f"all_reduce(sum, name='{name}')" for name in ("inner", "outer")]
        assert [len(named(read(file), RANK, title)) for title in titles] == counts


@pytest.mark.world(3)
def test_a_rank_that_leaves_the_block_early_is_a_mismatch(path):
    with pytest.raises(PlatoonError, match="the end of trace"), WORKER.trace(path):
        if RANK:
            WORKER.all_reduce(1)
    assert read(path)[1, PROGRAM][1]["outcome"] == "failed"


@pytest.mark.world(3)
def test_a_bad_path_raises_on_all_ranks(path):
    with pytest.raises(PlatoonError, match=r"Rank 0 cannot begin.*No such file"):
        WORKER.trace(path / "run.json").__enter__()
    with pytest.raises(PlatoonError, match=r"Rank 1 cannot begin.*not int"):
        WORKER.trace(5 if RANK == 1 else path).__enter__()
    with pytest.raises(PlatoonError, match="Rank 0 cannot write the timeline"), WORKER.trace(path):
        if RANK == 0:
            path.unlink()
            path.mkdir()
    assert WORKER.all_reduce(1) == SIZE


@pytest.mark.world(3)
def test_counters_have_a_row_for_each_line():
    WORKER.counters(reset=True)
    for _ in range(2):
        first = next_line()
        WORKER.all_reduce(np.ones(2))
    second = next_line()
    WORKER.all_reduce(np.ones(5))
    assert WORKER.counters()["all_reduce(sum)"][:2] == (3, 72)
    rows = {key: row[:2] for key, row in WORKER.counters(by_line=True, reset=True).items()}
    assert rows == {f"all_reduce(sum) at {first}": (2, 32), f"all_reduce(sum) at {second}": (1, 40)}
    assert WORKER.counters() == {}


def test_a_clock_that_drifts_is_set_right():
    true = np.array([10**15, 10**15 + 10**12, 10**15 + 4 * 10**12])
    local = true + 7 * 10**11 + (true - true[0]) // 20_000  # It gains 50 parts in a million.
    first, last = (Reading(int(local[k]), int(local[k] - true[k])) for k in (0, -1))
    np.testing.assert_array_equal(on_common_clock(local, first, last), true)


SCRIPT = """
import contextlib, os, signal, sys, time
from channel import Worker

worker, ending = Worker(), sys.argv[1]
with worker.trace("run.json") if "block" in sys.argv else contextlib.nullcontext():
    time.sleep(0.5 * worker.global_rank)
    pids = worker.all_gather(os.getpid())
    if worker.global_rank == 1 and ending != "none":
        time.sleep(0.5)
        if ending == "exit":
            sys.exit(3)
        if ending == "deaf":
            os.kill(int(pids[0]), signal.SIGSTOP)
        raise KeyError("lost")
    worker.all_reduce(1)
"""


def run_script(folder, *words, text=SCRIPT, launcher=LAUNCHER):
    (folder / "script.py").write_text(text)
    return Job([*launcher, *words], timeout=120, cwd=folder)


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_launchers_flag(tmp_path, ranks):
    job = run_script(tmp_path, "-n", ranks, "--trace", "run.json", "script.py", "none")
    assert ("The straggler is rank 1." in succeeded(job).stderr) == (ranks == 2)
    threads = read(tmp_path / "run.json")
    assert [len(named(threads, rank, "all_reduce(sum)")) for rank in range(ranks)] == [1] * ranks


def test_the_launcher_does_not_take_the_script_for_the_timeline(tmp_path):
    result = run_script(tmp_path, "-n", 1, "--trace", "script.py", "script.py").finish()
    assert result.returncode == 2 and (tmp_path / "script.py").read_text() == SCRIPT


@pytest.mark.extended
@pytest.mark.parametrize(
    "words",
    [
        "--trace run.json script.py raise",
        "--trace run.json script.py exit",
        "script.py raise block",
    ],
)
def test_a_job_that_fails_shows_where_the_others_were(tmp_path, words):
    result = run_script(tmp_path, "-n", 2, *words.split()).finish()
    assert result.returncode == 1 and "It ends with a failure on rank 1" in result.stderr
    assert re.search("rank 1 (raised KeyError|exited with code 3)", result.stderr)
    (stuck,) = named(read(tmp_path / "run.json"), 0, "all_reduce(sum)")
    assert (stuck["outcome"], stuck["waited_for_rank"]) == ("unfinished", 1)


@pytest.mark.slow
def test_a_failing_rank_does_not_wait_long_for_rank_0(tmp_path):
    result = run_script(tmp_path, "-n", 2, "script.py", "deaf", "block").finish()
    assert "rank 0 does not answer" in result.stderr and "KeyError: 'lost'" in result.stderr


#: The second host's ranks get a monotonic clock that is 1000 s ahead.
SKEW = """
import os, socket, sys
if socket.gethostname().endswith("b") and not os.environ.get("SKEWED"):
    os.environ["SKEWED"] = "1"
    os.execvp("unshare", ["unshare", "-Tf", "--monotonic=1000", sys.executable, *sys.argv])
"""


@pytest.mark.extended
def test_hosts_with_different_clocks(tmp_path):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-Tf", "true"]).returncode:
        pytest.skip("time namespaces are not allowed here")
    with hosts_or_skip(2) as hosts:
        words = "-H", *hosts.names, "-n", 4, "--trace", "run.json", "script.py", "none"
        text = SKEW + SCRIPT + "os.write(1, b'%f\\n' % time.monotonic())"
        result = succeeded(run_script(tmp_path, *words, text=text, launcher=hosts.launcher()))
    assert np.ptp([float(line) for line in result.stdout.split()]) > 990
    error = float(re.search(r"within (\d+) us", result.stderr)[1]) / 1e6 + 1e-6
    calls = [named(read(tmp_path / "run.json"), rank, "all_gather")[0] for rank in range(4)]
    # No rank can leave a collective before the last one has come.
    assert calls[3]["began"] - error < min(call["ended"] for call in calls)
    np.testing.assert_allclose([call["waiting"] for call in calls], [1.5, 1, 0.5, 0], atol=0.3)
    assert "The straggler is rank 3." in result.stderr
