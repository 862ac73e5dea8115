"""The peers of ``sharded_models.py``: PyMC through JAX, and Stan with ``reduce_sum``.

Each is first checked against plain PyMC's log-probability and gradient. Each returns the median
seconds a gradient, over ``rounds`` of ``repeats`` gradients.
"""

import hashlib
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

THREADS = 2
PROGRAMS = Path(__file__).parent / "stan"
CACHE = Path.home() / ".cache" / "platoon-ops" / "stan"
#: Stan's options for speed. Numba and XLA compile for this processor, so Stan does too.
STAN_OPTIONS = [
    "STAN_THREADS=true",
    "STAN_CPP_OPTIMS=true",
    "STAN_NO_RANGE_CHECKS=true",
    "STANCFLAGS=--O1",
    "CXXFLAGS=-march=native",
    "PRECOMPILED_HEADERS=false",
]
#: A power of two, so that Stan's division of the integration time by it is exact, and so small
#: that no trajectory leaves the starting point.
STEP_SIZE = 2.0**-30


class Reference(NamedTuple):
    """Plain PyMC's results, with a row for each of two unconstrained points."""

    points: np.ndarray
    values: np.ndarray
    gradients: np.ndarray

    def check(self, values, gradients):
        # Stan drops constant terms, so it is the change between the points that must agree.
        np.testing.assert_allclose(np.diff(values), np.diff(self.values), rtol=1e-7)
        np.testing.assert_allclose(gradients, self.gradients, rtol=1e-8, atol=1e-8)


def time_jax(model, reference, rounds, repeats):
    """The function that PyMC gives NumPyro and BlackJAX, on XLA's own pool of threads."""
    import jax
    from pymc.sampling.jax import get_jaxified_logp

    function = jax.jit(jax.value_and_grad(get_jaxified_logp(model)))
    initial = model.initial_point()
    arrays = [initial[value.name] for value in model.value_vars]
    ends = np.cumsum([array.size for array in arrays])

    def unravel(point):
        parts = zip(np.split(point, ends[:-1]), arrays, strict=True)
        return jax.device_put([part.reshape(array.shape) for part, array in parts])

    points = [unravel(point) for point in reference.points]
    values, gradients = zip(*map(function, points), strict=True)
    reference.check(values, [np.concatenate([np.ravel(x) for x in each]) for each in gradients])
    stamps = [time.perf_counter()]
    for _ in range(rounds):
        for _ in range(repeats):
            jax.block_until_ready(function(points[0]))
        stamps.append(time.perf_counter())
    return np.median(np.diff(stamps)) / repeats


def compile_stan(name):
    """Return the executable of ``stan/NAME.stan``, which is compiled only if the cache lacks it."""
    cmdstan, source = os.environ["CMDSTAN"], (PROGRAMS / f"{name}.stan").read_text()
    folder = CACHE / digest(cmdstan, *STAN_OPTIONS)
    executable = folder / f"{name}_{digest(source)}"
    if not executable.exists():
        print(f"Compiling {name}.stan into {folder}, which takes a minute or two.", flush=True)
        folder.mkdir(parents=True, exist_ok=True)
        executable.with_suffix(".stan").write_text(source)
        # CmdStan's own main.o may be for another processor, and Eigen's alignment depends on that.
        main = f"CMDSTAN_MAIN_O={folder / 'main.o'}"
        command = ["make", "-C", cmdstan, *STAN_OPTIONS, main, executable]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return executable


def digest(*texts):
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()[:12]


def time_stan(name, data, grainsizes, reference, rounds, repeats):
    """Try each grainsize, as Stan's manual advises, and return the best time and its grainsize."""
    executable = compile_stan(name)
    # Encoded once, since that takes seconds for a million rows.
    fields = json.dumps(data, default=np.ndarray.tolist).removeprefix("{")
    results = []
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        common = ["data", "file=data.json", "output", "file=output.csv", "sig_figs=17", "refresh=1"]
        common += [f"num_threads={THREADS}"]
        for grainsize in grainsizes:
            (folder / "data.json").write_text(f'{{"grainsize": {grainsize}, {fields}')
            if not results:
                check_stan(executable, common, folder, reference)
            results.append((time_leapfrog(executable, common, folder, rounds, repeats), grainsize))
    return min(results)


def check_stan(executable, common, folder, reference):
    (folder / "points.json").write_text(json.dumps({"params_r": reference.points.tolist()}))
    command = [executable, "log_prob", "unconstrained_params=points.json", *common]
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    lines = (folder / "output.csv").read_text().splitlines()
    rows = [line for line in lines if not line.startswith("#")]
    table = np.loadtxt(rows, delimiter=",", skiprows=1)
    reference.check(table[:, 0], table[:, 1:])


def time_leapfrog(executable, common, folder, rounds, repeats):
    """Run HMC with a fixed number of steps, and time each draw by its line of progress.

    That leaves out Stan's start and its reading of the data. A draw takes one gradient at the
    start of its trajectory, and one for each step.
    """
    command = [executable, "sample", "num_warmup=0", f"num_samples={rounds + 1}"]
    command += ["adapt", "engaged=0", "algorithm=hmc", "engine=static"]
    command += [f"int_time={repeats * STEP_SIZE}", "metric=unit_e", f"stepsize={STEP_SIZE}"]
    command += ["init=0.1", *common]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as stan:
        stamps = [time.perf_counter() for line in stan.stdout if line.startswith("Iteration:")]
    if stan.returncode:
        raise subprocess.CalledProcessError(stan.returncode, command)
    return np.median(np.diff(stamps)) / (repeats + 1)
