"""PyMC from a notebook, and PyMC's own samplers where they cannot keep the ranks in step."""

import json
import re

import pytest
from jupyter_client.manager import start_new_kernel

from jobs import ROOT, run_job

pytestmark = pytest.mark.extended


NOTEBOOK = ROOT / "examples" / "population_models.ipynb"

SCRIPT = """
import pymc as pm, channel, platoon_ops.pymc as ppm
rank = channel.Worker().global_rank
with pm.Model() as model:
    pm.Normal("y", pm.Normal("a"), observed=[rank, 1.0])
pm.sample(10**5, model=ppm.distribute(model), quiet=True, {})
"""


#: Compiling the ODE's gradient takes a minute, so the short form takes a few draws in Python.
IN_PYTHON = """
import os
os.environ["PYTENSOR_FLAGS"] = "mode=FAST_COMPILE,cxx="
usual_mode, pytensor.config.mode = pytensor.config.mode, "FAST_COMPILE"
options |= {"draws": 4, "tune": 2, "nuts": {"max_treedepth": 1}}
"""
COMPILED_AGAIN = """
del os.environ["PYTENSOR_FLAGS"]
pytensor.config.mode = usual_mode
options = {"draws": DRAWS, "tune": DRAWS, "chains": 2}
"""
NEAR_THE_TRUTH = (
    'assert ((estimates["mean"] - estimates["truth"]).abs() < 4 * estimates["sd"]).all()'
)


@pytest.mark.parametrize(
    ("before_ode", "after_ode"),
    [(IN_PYTHON, COMPILED_AGAIN), pytest.param("", NEAR_THE_TRUTH, marks=pytest.mark.slow)],
    ids=["short", "long"],
)
def test_the_notebook(tmp_path, before_ode, after_ode):
    pytest.importorskip("bambi")
    cells = [cell for cell in json.loads(NOTEBOOK.read_text())["cells"] if "outputs" in cell]
    _, imports, *code = ("".join(cell["source"]) for cell in cells)
    (end,) = [index for index, source in enumerate(code) if "bmb.Model" in source]
    sizes = "SUBJECTS, ROWS, DRAWS, RANKS = 24, 501, 200, 2"
    sources = [sizes, imports, before_ode, *code[:end], after_ode, *code[end:]]
    manager, client = start_new_kernel(startup_timeout=120, cwd=tmp_path)
    shown = []
    try:
        for source in sources:
            reply = client.execute_interactive(source, timeout=600, output_hook=shown.append)
            assert reply["content"]["status"] == "ok", "\n".join(reply["content"]["traceback"])
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    text = "".join(message["content"].get("text", "") for message in shown)
    assert "NUTS[nutpie]" in text and "gap in standard errors" in text
    assert "chain 0: 400/400 draws" in text and "chain 1: 400/400 draws" in text
    assert "subject (24)" in text and "__obs__ (501)" in text  # What explain found.
    assert sum("image/png" in message["content"].get("data", ()) for message in shown) == 2


def test_progress_needs_no_more_than_pymc_does(tmp_path):
    (tmp_path / "job.py").write_text("""if True:
        import sys
        sys.modules["tqdm"] = sys.modules["nutpie"] = None  # As if they were not installed.
        import pymc as pm, platoon_ops.pymc as ppm
        with pm.Model(coords={"obs": range(3)}) as model:
            pm.Normal("y", pm.Normal("a"), observed=[1, 2, 3], dims="obs")
        ppm.sample(model, draws=20, tune=10, chains=2, shard_dim="obs", nuts_sampler="pymc")
    """)
    result = run_job(2, tmp_path / "job.py", env={"PYTENSOR_FLAGS": "mode=FAST_COMPILE"})
    assert result.returncode == 0, result.stderr
    assert "Starting 2 chain(s) on 2 rank(s), with 1 for each" in result.stderr
    assert "Compiling" in result.stderr and "\r" not in result.stderr
    for chain in (0, 1):
        line = rf"chain {chain}: 30/30 draws, \d+ divergences, step size \S+, \S+ gradients/draw"
        assert len(re.findall(line, result.stderr)) == 1


@pytest.mark.parametrize(
    ("options", "causes"),
    [
        ("cores=2, random_seed=1, nuts_sampler='pymc'", ["child process of a rank"]),
        ("cores=2, random_seed=1", ["on another thread", "out of step", "use one seed"]),
        pytest.param("cores=1, random_seed=rank", ["use one seed"], marks=pytest.mark.slow),
    ],
)
def test_what_would_hang_ends_at_once(tmp_path, options, causes):
    (tmp_path / "job.py").write_text(SCRIPT.format(options))
    env = {"PYTENSOR_FLAGS": "mode=FAST_COMPILE"} if "pymc" in options else {}
    result = run_job(2, tmp_path / "job.py", env=env)
    assert result.returncode and any(cause in result.stderr for cause in causes), result.stderr
