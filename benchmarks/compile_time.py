"""How the time to build and compile grows with a graph's collectives. Run it with plain Python."""

import argparse
import time

import numpy as np
import pytensor
import pytensor.tensor as pt

import platoon_ops as po


def seconds(count, step, mode):
    """For the graph and its gradient, the rewrites, and the first call, in which Numba compiles."""
    times = [time.perf_counter()]
    y = x = pt.dvector()
    for _ in range(count // 2):
        y = pt.tanh(step(y))
    slope = pytensor.grad(y.sum(), x)
    times.append(time.perf_counter())
    function = pytensor.function([x], slope, mode=mode)
    times.append(time.perf_counter())
    function(np.ones(3))
    return np.diff([*times, time.perf_counter()])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", nargs="+", type=int, default=[125, 250, 500, 1000])
    parser.add_argument("--mode", default="NUMBA")
    args = parser.parse_args()
    steps = {"all_reduce": po.all_reduce, "cumsum": lambda y: pt.cumsum(y, 0)}
    print("Milliseconds for each op, forward and backward ones counted; cumsum is the peer")
    print(f"{'op':12}{'count':>6}{'build':>8}{'rewrite':>9}{'first call':>12}")
    for name, step in steps.items():
        seconds(4, step, args.mode)
        for count in args.counts:
            build, rewrite, call = seconds(count, step, args.mode) / count * 1e3
            print(f"{name:12}{count:6}{build:8.1f}{rewrite:9.1f}{call:12.1f}", flush=True)


if __name__ == "__main__":
    main()
