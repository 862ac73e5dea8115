"""The checks in real jobs whose ranks do not keep step."""

import pytest

from jobs import run_job

SCRIPT = """
import sys, time, warnings
import numpy as np, pytensor
import platoon_ops
from channel import Worker
from platoon_ops.training.param_sync import ASGD

warnings.showwarning = lambda message, *rest: print("warned:", message)
worker, w = Worker(), pytensor.shared(np.arange(3.0), "w")
gradient = pytensor.grad(((w - worker.global_rank) ** 2).sum(), w)
step = pytensor.function([], [], updates=[(w, w - 0.1 * gradient)], mode="FAST_COMPILE")
if sys.argv[1] == "asynchronous":
    worker.init_shared_params([w], ASGD())
elif worker.global_rank == 1:
    worker.barrier()  # It takes its step only when rank 0 has stopped waiting.
step()
if sys.argv[1] == "late" and worker.global_rank == 0:
    print("stepped")
    worker.barrier()
"""


@pytest.mark.extended
@pytest.mark.parametrize(("case", "count"), [("late", 1), ("asynchronous", 0)])
def test_a_late_rank_is_judged_at_the_end_and_a_central_copy_is_no_slip(tmp_path, case, count):
    script = tmp_path / "job.py"
    script.write_text(SCRIPT)
    result = run_job(2, script, case, env={"PYTENSOR_FLAGS": "cxx="})
    assert result.returncode == 0, result.stderr
    assert result.stdout.split("stepped")[-1].count("warned: Ranks 0 and 1 hold w alike") == count
