"""Devices and their arrays, as far as a machine without a GPU can tell."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from channel import PlatoonError
from channel._devices.arrays import give_back, take_in
from channel._gpu.transport import Facts, choose_transport
from channel._link.xla_abi_check import is_known_layout
from jobs import LAUNCHER, ROOT, Job, run_job, succeeded

CHECKS = ROOT / "tests" / "gpu" / "checks.py"
DEBIAN_PYTHON = "/usr/bin/python3"


@pytest.mark.core
def test_native_calls_need_xlas_layout_and_not_its_minor_version():
    import jax

    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    assert is_known_layout(header), "Else the JAX tests would run as callbacks only."
    for old, new, known in [
        ("XLA_FFI_API_MINOR ", "XLA_FFI_API_MINOR 9", True),
        ("XLA_FFI_Attrs attrs;", "XLA_FFI_Attrs attrs; int added;", True),
        ("XLA_FFI_API_MAJOR 0", "XLA_FFI_API_MAJOR 1", False),
        ("XLA_FFI_Args args;", "int added; XLA_FFI_Args args;", False),
        ("void** args;", "void** args; int added;", False),
        ("struct XLA_FFI_Buffer {", "struct XLA_FFI_Array {", False),
    ]:
        assert old in header
        assert is_known_layout(header.replace(old, new)) == known, new


@pytest.mark.extended
def test_jax_arrays_stay_on_their_device():
    env = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    assert "passed" in succeeded(Job([*LAUNCHER, "-n", 2, CHECKS, "jax"], env)).stdout


@pytest.mark.extended
def test_pygpu_contexts_and_arrays(tmp_path):
    """pygpu is tied to NumPy 1, so it gets an environment of its own on Debian's Python."""
    probe = [DEBIAN_PYTHON, "-I", "-c", "import pygpu; pygpu.init('opencl0:0')"]
    if not os.environ.get("CI") and (
        not os.path.exists(DEBIAN_PYTHON) or subprocess.run(probe, capture_output=True).returncode
    ):
        pytest.skip("needs Debian's python3-pygpu, pocl-opencl-icd and ocl-icd-opencl-dev")
    subprocess.run([DEBIAN_PYTHON, "-m", "venv", "--system-site-packages", tmp_path], check=True)
    python = tmp_path / "bin" / "python"
    packages = ["numpy<2", "numba", "mpi4py", "mpich", "psutil", "filelock", "platformdirs"]
    subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
    launcher = [python, "-m", "channel.launcher", "-n", 2, "-D"]
    env = {"PYTHONPATH": ROOT, "PLATOON_CACHE_DIR": tmp_path / "cache"}
    env["POCL_KERNEL_CACHE"] = 0  # So that the ranks build their kernels in separate folders.
    assert "passed" in succeeded(Job([*launcher, "opencl0:0", CHECKS, "pygpu"], env)).stdout
    missing = Job([*launcher, "opencl9:9", CHECKS, "pygpu"], env).finish()
    assert "cannot open the device opencl9:9" in missing.stderr


def test_an_array_that_speaks_dlpack_alone():
    class Foreign:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

        def __array_namespace__(self):
            return Foreign

        @staticmethod
        def from_dlpack(array):
            return Foreign(array)

    x = Foreign(np.arange(3.0))
    result = give_back(take_in(x) * 2, x)
    assert isinstance(result, Foreign) and take_in(result).tolist() == [0, 2, 4]


def test_ranks_are_bound_within_the_visible_devices(tmp_path):
    script = tmp_path / "job.py"
    script.write_text(
        "import json, os, sys, channel\n"
        "assert not {'jax', 'cupy', 'pygpu', 'torch'} & set(sys.modules)\n"
        "names = 'PLATOON_DEVICE CUDA_VISIBLE_DEVICES XLA_PYTHON_CLIENT_PREALLOCATE'.split()\n"
        "print(json.dumps([os.environ.get(name) for name in names]))\n"
    )
    env = {"CUDA_VISIBLE_DEVICES": "4,7"}
    for devices in (["-D", "gpu0", "cuda1"], []):
        lines = succeeded(Job([*LAUNCHER, "-n", 3, *devices, script], env)).stdout.splitlines()
        assert sorted(map(json.loads, lines)) == [["cuda0", "4", "false"]] * 2 + [
            ["cuda1", "7", None]
        ]


@pytest.mark.parametrize(("second", "answer"), [("cuda1", "True"), ("cpu", "False")])
def test_ranks_agree_on_whether_all_have_gpus(tmp_path, second, answer):
    script = tmp_path / "job.py"
    script.write_text("from channel.extend import all_on_gpus; print(all_on_gpus())")
    job = Job([*LAUNCHER, "-n", 2, "-D", "cuda0", second, script], {"CUDA_VISIBLE_DEVICES": "4,7"})
    assert succeeded(job).stdout.split() == [answer] * 2


@pytest.mark.parametrize(
    ("visible", "words"), [("", "there is no device cuda0"), ("99", "finds no GPU")]
)
@pytest.mark.extended
def test_a_missing_device_is_an_error(tmp_path, visible, words):
    script = tmp_path / "job.py"
    script.write_text("import channel; channel.Worker(); print('ran')")
    result = Job(
        [*LAUNCHER, "-n", 1, "-D", "cuda0", script], {"CUDA_VISIBLE_DEVICES": visible}
    ).finish()
    assert (result.returncode, result.stdout) == (1, "") and words in result.stderr


def test_the_choice_of_a_transport():
    def choose(gpus, problem="", mpi=(False, False), wanted=("auto", "auto")):
        return choose_transport(list(map(Facts, gpus, ("", problem), mpi, wanted)), problem)

    assert choose("ab") == "NCCL"
    assert choose("aa") == choose("ab", "no NCCL", mpi=(False, True)) == "staging"
    assert choose("aa", mpi=(True, True)) == "CUDA-aware MPI"
    assert choose("ab", wanted=("auto", "staging")) == "staging"
    with pytest.raises(PlatoonError, match="can use: staging"):
        choose("aa", wanted=("nccl", "nccl"))


def test_the_gpu_command_skips_with_a_reason():
    result = succeeded(Job([sys.executable, ROOT / "tests" / "gpu" / "run.py"]))
    assert result.stdout == "Skipped: no NVIDIA GPU is visible.\n"


@pytest.mark.slow
def test_the_main_job_under_jax(tmp_path):
    results = []
    for n, mode in ((1, "FAST_COMPILE"), (2, "JAX"), (3, "JAX")):
        flags = ["--steps", 20, "--hidden", 16, "--dtype", "float64", "--save", tmp_path / str(n)]
        job = run_job(
            n, ROOT / "examples" / "mlp.py", *flags, env={"PYTENSOR_FLAGS": f"mode={mode}"}
        )
        assert job.returncode == 0, job.stderr
        results.append(np.load(tmp_path / str(n) / f"rank{n - 1}.npz")["arr_0"])
    np.testing.assert_allclose(results[1:], [results[0]] * 2, atol=1e-9)
