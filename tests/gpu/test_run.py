"""The command for GPUs keeps its deadline, and calls nothing passed that did not pass."""

import importlib.util
import os
import sys
import time
from pathlib import Path

import psutil
import pytest

from jobs import Job

FOLDER = Path(__file__).parent


@pytest.fixture
def run(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    spec = importlib.util.spec_from_file_location("gpu_run", FOLDER / "run.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def python(run, folder, code):
    return run.Command([sys.executable, "-S", "-c", code], dict(os.environ), folder, cores=1)


def test_the_deadline_ends_a_job_and_all_that_it_started(run, tmp_path, monkeypatch):
    monkeypatch.setattr("side_by_side.GRACE_SECONDS", 0.2)
    stubborn = (
        "import signal, subprocess; signal.signal(signal.SIGINT, signal.SIG_IGN);"
        "child = subprocess.Popen(['sleep', '100'], start_new_session=True);"
        "print(child.pid, flush=True); child.wait()"
    )
    commands = [python(run, tmp_path / str(i), stubborn) for i in range(3)]
    run.run_all(commands, cores=2, deadline=time.monotonic() + 3)
    outcomes = [run.Job("", 1, "", [command], (), None).outcome() for command in commands]
    assert [result for result, _ in outcomes] == [run.OUT_OF_TIME] * 3
    assert outcomes[2][1] == ["not started"]
    for _, (pid,) in outcomes[:2]:
        assert not psutil.pid_exists(int(pid)) or psutil.Process(int(pid)).status() == "zombie"


@pytest.mark.parametrize(
    ("code", "result", "detail"),
    [
        ("print('loss 9.0\\nloss 1.5')", "passed", "loss 1.5, on the CPU 1.5"),
        ("print('loss 1.5\\nloss 1.6')", "FAILED", "loss 1.6, on the CPU 1.5"),
        ("print('loss 1.5\\nloss nan')", "FAILED", "loss nan, on the CPU 1.5"),
        ("pass", "FAILED", "printed no loss"),
        ("print('loss 1.5'); 1 / 0", "FAILED", "ZeroDivisionError"),
    ],
)
def test_an_example_must_end_with_the_cpus_loss(run, tmp_path, code, result, detail):
    commands = [python(run, tmp_path / "a", code), python(run, tmp_path / "b", "print('loss 1.5')")]
    run.run_all(commands, cores=2, deadline=time.monotonic() + 60)
    judge = run.judge_losses(run.EXAMPLES["transformer"][2])
    found, details = run.Job("", 1, "", commands, (), judge).outcome()
    assert found == result and detail in details[0]


@pytest.mark.slow
def test_the_command_against_the_stand_in(tmp_path):
    jobs = ["jax arrays", "mlp", "test_prefix", "benchmarks"]
    command = [sys.executable, FOLDER / "run.py", "--stand-in", "--logs", tmp_path, *jobs]
    result = Job(command, timeout=500).finish()
    assert result.returncode == 0, result.stdout + result.stderr
    assert "on the CPU" in result.stdout and "one more all-reduce" in result.stdout
