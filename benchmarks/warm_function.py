"""The time that ``sharding.function(..., ranks=2)`` adds to a call. Run it with plain ``python``.

Each case is timed as a serial function on one thread, as a sharded function that the ranks call
themselves, and as one that this process calls. The last column is the time of one copy of its
arguments, its results and the variables that it updates.
"""

import os

os.environ["OMP_NUM_THREADS"] = "1"

import argparse
import statistics
import time

import numpy as np
import pytensor
import pytensor.tensor as pt

import channel
from platoon_ops import sharding


def total(rows):
    x = pt.dmatrix("x")
    return {"inputs": [x], "outputs": pt.exp(x).sum()}, {x: 0}, [np.zeros((rows, 64))]


def elementwise(rows):
    x = pt.dmatrix("x")
    return {"inputs": [x], "outputs": pt.tanh(x)}, {x: 0}, [np.full((rows, 64), 0.7)]


def regression(rows):
    rng = np.random.default_rng(0)
    data, w = pytensor.shared(rng.normal(size=(rows, 64)), "data"), pt.dvector("w")
    cost = pt.softplus(data @ w).sum()
    graph = {"inputs": [w], "outputs": [cost, pytensor.grad(cost, w)]}
    return graph, {data: 0}, [np.full(64, 0.1)]


def training(width):
    rng = np.random.default_rng(0)
    x = pt.dmatrix("x")
    weights = [pytensor.shared(rng.normal(size=(width, width)) / width) for _ in range(3)]
    hidden = x
    for w in weights:
        hidden = pt.tanh(hidden @ w)
    cost = ((hidden - x) ** 2).mean()
    pairs = zip(weights, pytensor.grad(cost, weights), strict=True)
    graph = {"inputs": [x], "outputs": cost, "updates": {w: w - 0.01 * g for w, g in pairs}}
    return graph, {x: 0}, [rng.normal(size=(2 * width, width))]


CASES = [
    (total, 2),
    (total, 16384),
    (elementwise, 16384),
    (regression, 100_000),
    (training, 16),
    (training, 256),
]


def microseconds(function, args, calls):
    function(*args)
    times = []
    for _ in range(calls):
        start = time.perf_counter()
        function(*args)
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times)


def on_the_ranks(case, size, calls):
    graph, shard, args = case(size)
    return microseconds(sharding.function(**graph, shard=shard), args, calls)


def copy_all(pairs):
    for target, source in pairs:
        target[...] = source


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--calls", type=int, default=300)
    parser.add_argument("--cases", type=int, nargs="+", default=range(len(CASES)))
    options = parser.parse_args()
    n, calls = options.ranks, options.calls
    titles = ("serial", "on ranks", f"ranks={n}", "added", "one copy")
    print(f"{'median, µs':20}" + "".join(f"{title:>10}" for title in titles))
    for case, size in (CASES[index] for index in options.cases):
        graph, shard, args = case(size)
        serial = pytensor.function(**graph)
        alone = microseconds(serial, args, calls)
        inside = max(channel.run(on_the_ranks, n, (case, size, calls), warm=True))
        outside = microseconds(sharding.function(**graph, shard=shard, ranks=n), args, calls)
        results = serial(*args)
        arrays = [*args, *(results if isinstance(results, list) else [results])]
        arrays += [w.get_value() for w in graph.get("updates", ())]
        copy = microseconds(copy_all, [[(each.copy(), each.copy()) for each in arrays]], calls)
        figures = (alone, inside, outside, outside - inside, copy)
        print(f"{f'{case.__name__} {size}':20}" + "".join(f"{each:10.0f}" for each in figures))


if __name__ == "__main__":
    main()
