"""The time of a repeated short ``ppm.sample(ranks=2)``, against that of ``pm.sample``.

    python benchmarks/second_sample.py

The first call starts the ranks and fills the caches. A later one should take at most 1.5 times as
long as PyMC's, plus a second. With one chain the ranks share it, and with two each runs its own.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import psutil
import pymc as pm

import platoon_ops.pymc as ppm


def cpu_seconds() -> dict[int, float]:
    """Return the CPU time of this process and of each descendant, with their ended children."""
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return {process.pid: sum(process.cpu_times()[:4]) for process in processes}


def measure(call: Callable[[], object]) -> tuple[float, float, float]:
    """Return the seconds of a call: by the clock, of CPU here, and of CPU on the busiest rank."""
    before, started = cpu_seconds(), time.perf_counter()
    call()
    wall = time.perf_counter() - started
    used = {pid: seconds - before.get(pid, 0) for pid, seconds in cpu_seconds().items()}
    own = used.pop(psutil.Process().pid)
    return wall, own, max(used.values(), default=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    rng = np.random.default_rng(0)
    x = rng.normal(size=args.rows)
    with pm.Model(coords={"obs": range(args.rows)}) as model:
        pm.Normal("y", pm.Normal("b") * x, 1, observed=x + rng.normal(size=args.rows), dims="obs")
    options = {"draws": 10, "tune": 10, "quiet": True, "compute_convergence_checks": False}
    samplers = {"pm": pm.sample, "ppm": partial(ppm.sample, ranks=2, shard_dim="obs")}
    print("Seconds; the first call, and the medians of the later ones.")
    print("chains  sampler  first   wall  caller's CPU  a rank's CPU  limit")
    for chains in (1, 2):
        limit = ""
        for name, sample in samplers.items():
            call = partial(sample, model=model, chains=chains, **options)
            first, *later = (measure(call) for _ in range(1 + args.repeats))
            wall, own, rank = map(statistics.median, zip(*later, strict=True))
            times = f"{first[0]:5.1f}  {wall:5.2f}  {own:12.2f}  {rank:12.2f}"
            print(f"{chains:6}  {name:7}  {times}  {limit}", flush=True)
            limit = f"{1.5 * wall + 1:5.2f}"


if __name__ == "__main__":
    main()
