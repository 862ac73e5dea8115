"""Start the jobs in which all ranks run ``tests/spmd`` together."""

from pathlib import Path

import pytest

from jobs import run_job

RUNNER = Path(__file__).with_name("spmd") / "runner.py"

EXCHANGES = ["test_direct.py", "test_eager.py", "test_mismatches.py"]
PROGRAMS = ["test_gradients.py", "test_order.py", "test_programs.py", "test_rules.py"]
PROGRAMS += ["test_training_loop.py"]
SPLIT = ["test_movements.py", "test_split_layers.py"]
#: Each of these compiles for seconds. The other tests that take a linker can be run by hand.
UNDER_NUMBA = "test_order or all_ops or in_place or halo_under or actual_sender"
MORE_UNDER_NUMBA = "compression or there_and_back or thousandth"
ON_FOUR = "sees_a_drift or side_by_side or (own_rows and regression)"
JAX = {"PLATOON_TEST_LINKERS": "jax"}
NUMBA = {"PLATOON_TEST_LINKERS": "numba"}

#: id: (ranks, environment, pytest's arguments)
JOBS = {
    # These two come first: they compile the kernels once, where a larger job would on each rank.
    "compression alone": (1, {}, ["test_compression.py"]),
    "layers alone": (1, {}, SPLIT[1:]),
    "one rank": (1, {}, ["test_eager.py", "test_ops.py::test_adjoint"]),
    "two ranks": (
        2,
        {"PLATOON_TEST_PROGRAMS": "100:4", "PLATOON_TEST_LINKERS": "python"},
        ["test_ops.py", "test_compression.py", "test_programs.py"],
    ),
    "movements": (6, {"PLATOON_TEST_LINKERS": "plain"}, SPLIT[:1]),
    "layers on two nodes": (3, {"PLATOON_NODE_SIZE": "2"}, SPLIT[1:]),
    "PyMC": (2, {}, ["test_pymc.py"]),
    "PyMC chains": (4, {}, ["test_pymc.py", "-k", ON_FOUR]),
    "PyMC on four": (4, {}, ["test_pymc.py"]),
    "core": (3, {}, [*EXCHANGES, *PROGRAMS, "test_ops.py::test_adjoint"]),
    "plain MPI": (3, {"PLATOON_TRANSPORT": "mpi"}, EXCHANGES),
    "uneven nodes": (5, {"PLATOON_NODE_SIZE": "3"}, ["test_eager.py", "-k", "not longer or 33000"]),
    "Numba": (2, NUMBA, [".", "-k", f"numba and ({UNDER_NUMBA})"]),
    "more Numba": (2, NUMBA, [".", "-k", f"numba and ({MORE_UNDER_NUMBA})"]),
    "JAX": (2, JAX, [".", "-k", "jax"]),
    "JAX callbacks": (
        3,
        {**JAX, "PLATOON_TEST_JAX_CALLBACKS": "1"},
        [".", "-k", "jax and not first_two"],
    ),
    "C": (2, {"PLATOON_TEST_LINKERS": "c"}, ["test_order.py", "-k", "[c]"]),
}
MARKS = {"core": pytest.mark.core, "PyMC on four": pytest.mark.slow, "more Numba": pytest.mark.slow}


@pytest.mark.parametrize("name", [pytest.param(name, marks=MARKS.get(name, ())) for name in JOBS])
def test_job(name):
    count, env, arguments = JOBS[name]
    if "PyMC" in name:
        pytest.importorskip("pymc")
    else:
        arguments = [*arguments, "--ignore=test_pymc.py"]
    result = run_job(count, RUNNER, *arguments, env=env, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
