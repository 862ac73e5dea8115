"""How the time to build and compile grows with a graph's collectives. Run it with plain Python."""

import argparse
import tempfile
import time

import numpy as np

import channel


def seconds(count, name):
    """For the graph and its gradient, the rewrites, and the first call, in which Numba compiles."""
    import pytensor
    import pytensor.tensor as pt

    import platoon_ops as po

    step = po.all_reduce if name == "all_reduce" else lambda y: pt.cumsum(y, 0)
    times = [time.process_time()]
    y = x = pt.dvector()
    for _ in range(count // 2):
        y = pt.tanh(step(y))
    slope = pytensor.grad(y.sum(), x)
    times.append(time.process_time())
    function = pytensor.function([x], slope)
    times.append(time.process_time())
    function(np.ones(3))
    return np.diff([*times, time.process_time()])


def report(args):
    for name in args.ops:
        seconds(4, name)
        for count in args.counts:
            build, rewrite, call = seconds(count, name) / count * 1e3
            print(f"{name:12}{count:6}{build:8.1f}{rewrite:9.1f}{call:12.1f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", nargs="+", type=int, default=[125, 250, 500, 1000])
    parser.add_argument("--ops", nargs="+", default=["all_reduce", "cumsum"])
    args = parser.parse_args()
    print("Milliseconds of CPU for each op, forward and backward ones counted; cumsum is the peer")
    print(f"{'op':12}{'count':>6}{'build':>8}{'rewrite':>9}{'first call':>12}")
    with tempfile.TemporaryDirectory() as folder:  # An empty cache.
        channel.run(report, 1, [args], env={"PYTENSOR_FLAGS": f"base_compiledir={folder}"})


if __name__ == "__main__":
    main()
