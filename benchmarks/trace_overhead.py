"""What a timeline costs: ``platoon-launcher -n 2 benchmarks/trace_overhead.py``.

A Numba graph runs a chain of all-reduces of one number, which is the cheapest exchange there is.
Rounds with and without a trace take turns. To see what the feature costs while it is off, run
``--off-only`` here and in a checkout that lacks it.
"""

import argparse
import contextlib
import io
import tempfile
import time
from pathlib import Path

import numpy as np
import pytensor
import pytensor.tensor as pt

import platoon_ops as po
from channel import Worker

CHAIN = 20


def seconds_an_exchange(step, calls):
    worker, x = Worker(), np.ones(1)
    worker.barrier()
    start = time.perf_counter()
    for _ in range(calls):
        step(x)
    return worker.all_reduce(time.perf_counter() - start, "max") / (calls * CHAIN)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--calls", type=int, default=10_000, help="of the graph, in each round")
    parser.add_argument("--off-only", action="store_true")
    args = parser.parse_args()
    worker = Worker()
    y = x = pt.tensor("x", shape=(1,))
    for _ in range(CHAIN):
        y = po.all_reduce(y, "mean")
    step = pytensor.function([x], y, mode="NUMBA", trust_input=True)
    seconds_an_exchange(step, args.calls)

    off, on, writing = [], [], []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "run.json")
        for _ in range(args.rounds):
            off.append(seconds_an_exchange(step, args.calls))
            if not args.off_only:
                with contextlib.redirect_stderr(io.StringIO()), worker.trace(path):
                    on.append(seconds_an_exchange(step, args.calls))
                    ended = time.perf_counter()
                writing.append(time.perf_counter() - ended)
        if worker.global_rank:
            return
        print(f"{worker.global_size} rank(s), medians of {args.rounds} rounds")
        print(f"off: {np.median(off) * 1e9:.0f} ns an exchange")
        if on:
            added, ratio = np.median(np.subtract(on, off)), np.median(np.divide(on, off))
            print(f"on:  {np.median(on) * 1e9:.0f} ns, {added * 1e9:.0f} ns more, {ratio:.2f}x")
            print(f"the end: {np.median(writing):.2f} s, for {path.stat().st_size / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
