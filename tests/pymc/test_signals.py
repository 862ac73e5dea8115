"""Signals to a script that starts its own ranks, and what the user sees of the chains."""

import contextlib
import signal
import sys
import time

import arviz as az
import numpy as np
import psutil
import pytest

from jobs import Job, job_command
from platoon_ops._compat.supervisor import ChainProgress
from platoon_ops.pymc._progress import Display, Medium, Screen, describe
from preemption import await_lines, launcher_of

pytestmark = pytest.mark.extended

SCRIPT = """
import signal, sys, time
import pymc as pm, platoon_ops.pymc as ppm
signal.signal(signal.SIGINT, signal.default_int_handler)
with pm.Model(coords={"obs": range(4)}) as model:
    pm.Normal("y", pm.Normal("a"), observed=[1.0, 2, 3, 4], dims="obs")
options = dict(model=model, ranks=2, shard_dim="obs", tune=5, draws=10**6, random_seed=1)

def announce(trace, draw):
    time.sleep(0.01)
    if draw.draw_idx == 8:
        print("drawing", flush=True)
"""
IN_PYTHON = {"PYTENSOR_FLAGS": "mode=FAST_COMPILE"}


def test_a_script_gets_its_draws_and_does_not_go_on_after_sigterm(tmp_path):
    (tmp_path / "job.py").write_text(
        SCRIPT
        + """
for chains in (1, 2, 1):
    posterior = ppm.sample(chains=chains, callback=announce, **options)["posterior"]
    print("got", posterior.attrs["interrupted_by"], posterior.sizes["draw"] >= 3, flush=True)
"""
    )
    job = Job([sys.executable, tmp_path / "job.py"], IN_PYTHON)
    for count, number in ((2, signal.SIGINT), (4, signal.SIGTERM)):
        await_lines(job, "drawing", count)
        launcher_of(job).send_signal(number)
    result = job.finish()
    got = [line for line in result.stdout.splitlines() if line.startswith("got")]
    assert got == ["got SIGINT True", "got SIGTERM True"], result.stderr
    assert result.returncode == -signal.SIGTERM
    assert "it ends instead of sampling again" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("has_launcher", "number"), [(True, signal.SIGTERM), (False, signal.SIGKILL)]
)
def test_a_job_that_is_ended_leaves_its_draws(tmp_path, has_launcher, number):
    script, store = tmp_path / "job.py", tmp_path / "run.zarr"
    script.write_text(SCRIPT + "ppm.sample(chains=1, trace=sys.argv[1], **options); print('on')")
    job = Job(job_command(2, script, store) if has_launcher else [sys.executable, script, store])
    while not ((store / "posterior").exists() and "posterior" in az.from_zarr(store)):
        assert job.process.poll() is None, job.finish().stderr
        time.sleep(0.2)
    early = az.from_zarr(store)["posterior"]["a"].values
    for process in job.processes() if number == signal.SIGKILL else [launcher_of(job)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
    result = job.finish()
    assert result.returncode != 0 and "on" not in result.stdout
    tree = az.from_zarr(store)
    draws = tree["posterior"]["a"].values
    assert np.isfinite(draws).all() and (tree["sample_stats"]["n_steps"] > 0).all()
    np.testing.assert_array_equal(draws[:, : early.shape[1]], early)
    assert ("observed_data" in tree) == (number == signal.SIGTERM)


def test_a_chains_line():
    before = ChainProgress(2000, 1000, done=100, gradients=1000, step_size=1.0)
    now = ChainProgress(2000, 1000, done=150, divergences=0, gradients=1350, step_size=0.25)
    assert describe(3, now, before, 2) == (
        "chain 3: 150/2000 tuning, 0 divergences, step size 0.25, 7.0 gradients/draw, 25 draws/s"
    )


@pytest.mark.parametrize(
    ("medium", "expected"),
    [
        # The longer line takes two rows of the terminal.
        (Medium.TERMINAL, "a\nlong line\n\r\x1b[3A\x1b[Jend\nlong line\n"),
        (Medium.NOTEBOOK, "a | long line\r" + " " * 13 + "\rend\nlong line"),
        (Medium.LOG, "end\n"),
    ],
)
def test_running_chains_are_redrawn_below_ended_ones(capsys, medium, expected):
    display = Display(Screen(medium, columns=5))
    display.update(1, "long line", has_ended=False)
    display.update(0, "a", has_ended=False)
    display.redraw()
    display.update(0, "end", has_ended=True)
    display.redraw()
    assert capsys.readouterr().err == expected
