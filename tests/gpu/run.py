"""Run the GPU tests and the GPU benchmark: ``python tests/gpu/run.py``.

It runs from a checkout, with nothing installed and no network. It needs CuPy, Numba and
mpi4py with its ``mpiexec``; it uses JAX, and for the main job PyTensor, if they are there.
"""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))

from channel._devices.names import visible_gpus  # noqa: E402

_OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


def has(module):
    return importlib.util.find_spec(module) is not None


def job(ranks, gpus, script, *arguments, **variables):
    """A bare ``mpiexec``, under which each Worker binds itself to one of ``gpus``."""
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    start = [shutil.which("mpiexec", path=path) or "mpiexec", "-n", str(ranks)] * (ranks > 1)
    env = {**os.environ, **_OPEN_MPI, **variables, "CUDA_VISIBLE_DEVICES": ",".join(gpus)}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), env.get("PYTHONPATH")]))
    print(
        f"== {script} {' '.join(arguments)}: {ranks} rank(s), {len(gpus)} GPU(s)",
        variables or "",
        flush=True,
    )
    command = ["timeout", "-k", "5", "300", *start, sys.executable, ROOT / script, *arguments]
    return subprocess.run(command, env=env).returncode == 0


def main():
    gpus = visible_gpus()
    if not gpus or not has("cupy"):
        print(f"Skipped: {'CuPy is not installed' if gpus else 'no NVIDIA GPU is visible'}.")
        return 0
    layouts = [(1, gpus[:1]), (2, gpus[:1])] + [(len(gpus), gpus)] * (len(gpus) > 1)
    results = [job(1, gpus[:1], "tests/gpu/checks.py", "cupy", PLATOON_GPU_TRANSPORT="nccl")]
    for layout in layouts:
        results += [
            job(*layout, "tests/gpu/checks.py", name) for name in ("cupy", "jax") if has(name)
        ]
        results.append(job(*layout, "benchmarks/gpu.py"))
    if all(map(has, ("pytensor", "jax", "sklearn", "tqdm"))):
        results.append(job(*layouts[-1], "examples/mlp.py", "--epochs", "2"))
    else:
        print("The main job was skipped: it needs PyTensor, JAX, scikit-learn and tqdm.")
    print(f"{sum(results)} passed, {results.count(False)} failed")
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
