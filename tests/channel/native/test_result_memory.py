"""A compiled graph reuses the memory of its large results."""

import pytest

from jobs import run_job

pytestmark = [pytest.mark.extended, pytest.mark.core]

SCRIPT = """
import resource
import numpy as np, pytensor, pytensor.tensor as pt, platoon_ops as po

x = pt.bvector()
function = pytensor.function([x], sum(po.all_gather(x).shape[1] for _ in range(6)), mode="NUMBA")
for size in (1 << 20, 4 << 20):
    block, faults = np.ones(size, np.int8), []
    for _ in range(20):
        faults.append(resource.getrusage(resource.RUSAGE_THREAD).ru_minflt)
        assert function(block) == 6 * size
    print(np.median(np.diff(faults)))
"""


def test_results_are_not_faulted_in_on_every_call(tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    result = run_job(1, tmp_path / "job.py")
    assert result.stdout.split() == ["0.0", "0.0"], result.stdout + result.stderr
