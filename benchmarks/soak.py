"""Millions of mixed exchanges of random sizes, with random delays and every result checked.

    platoon-launcher -n 3 benchmarks/soak.py

Then it builds, runs and drops groups and functions. It fails on a wrong value or on growth.
"""

import argparse
import gc
import os
import time
from pathlib import Path

import numpy as np
import pytensor
import pytensor.tensor as pt

import platoon_ops as po
from channel import Worker
from platoon_ops import parallel as par
from timing import memory

WORKER = Worker()
R, N = WORKER.global_rank, WORKER.global_size
LONGEST = 100_000  #: Entries, which take several steps through the window.
ROUND = 10_000


def compile_checks():
    """Functions of (x, rank) that say whether an exchange gave what it must.

    ``x`` is the same on all ranks and differs from call to call. Rank r brings (r + 1) · x.
    """
    x, r = pt.dvector("x"), pt.dscalar("r")
    own, ranks = (r + 1) * x, np.arange(1.0, N + 1)[:, None]
    total, half = N * (N + 1) / 2, WORKER.group(range(R % 2, N, 2))
    ring = par.halo(
        par.from_block(own, par.Partition(N), [N * x.shape[0]]), [(1, 0)], periodic=True
    )
    previous = (r - 1) % N + 1
    pairs = [
        (po.all_reduce(own), total * x),
        (po.all_reduce(own, "max"), N * x),
        (po.all_reduce(own, group=half), sum(rank + 1.0 for rank in half.ranks) * x),
        (po.broadcast(own, N - 1), N * x),
        (po.reduce(own, root=1 % N), pt.eq(r, 1 % N) * total * x),
        (po.all_gather(own), ranks * x),
        (po.gather(own).sum(0), pt.eq(r, 0) * total * x),
        (po.scatter(ranks * own, N - 1), N * own),
        (po.reduce_scatter(ranks * own), total * own),
        (po.all_to_all(ranks * own + r), ranks * own + ranks - 1),
        (po.sendrecv(own, (R + 1) % N, (R - 1) % N), previous * x),
        (ring[0] + ring[-1], previous * x[-1] + own[-1]),
        (po.wait(po.start_all_reduce(own)), total * x),
    ]
    return [pytensor.function([x, r], pt.eq(*pair).all(), trust_input=True) for pair in pairs]


def exchange(count):
    """Returns the resident bytes after each round, and the longest round's seconds."""
    checks, rank = compile_checks(), np.array(float(R))
    together, alone = np.random.default_rng(0), np.random.default_rng([1, R])
    numbers = together.integers(1, 1 << 30, 2 * LONGEST).astype(float)
    # A started exchange wakes a thread, which takes as long as many of the others.
    odds = np.array([1] * (len(checks) - 1) + [0.1])
    sizes, longest = [], 0
    for done in range(0, count, ROUND):
        start, calls = time.perf_counter(), min(ROUND, count - done)
        kinds = together.choice(len(checks), calls, p=odds / odds.sum())
        lengths = np.minimum(8 * together.pareto(1, calls) + 1, LONGEST).astype(int)
        offsets = together.integers(LONGEST, size=calls)
        delays = np.where(alone.random(calls) < 2e-4, 10 ** alone.uniform(-5, -1.7, calls), 0)
        for kind, length, at, delay in zip(
            *(a.tolist() for a in (kinds, lengths, offsets, delays)), strict=True
        ):
            if delay:
                time.sleep(delay)
            if not checks[kind](numbers[at : at + length], rank):
                raise AssertionError(f"exchange {kind} of {length} entries is wrong on rank {R}")
        sizes.append(memory())
        longest = max(longest, time.perf_counter() - start) if done else 0
    return sizes, longest


def holdings():
    """Open files, shared mappings and resident bytes."""
    gc.collect()
    mappings = Path("/proc/self/maps").read_text().count("rw-s")
    return np.array([len(os.listdir("/proc/self/fd")), mappings, memory()])


def build_and_drop(count):
    rng, x, mode = np.random.default_rng(2), pt.dscalar(), pytensor.compile.Mode("py", None)
    for index in range(-(count // 10), count):
        if not index:
            before = holdings()
        ranks = rng.permutation(N)[: rng.integers(1, N + 1)].tolist()
        if R in ranks:
            group = WORKER.group(ranks)
            y = po.wait(po.start_all_reduce(po.all_reduce(x, group=group), group=group))
            assert pytensor.function([x], y, mode=mode)(R) == len(ranks) * sum(ranks)
    return holdings() - before


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--exchanges", type=int, default=10_000_000)
    parser.add_argument("--functions", type=int, default=10_000)
    args = parser.parse_args()
    say = print if R == 0 else lambda *_: None
    if args.exchanges:
        start, (sizes, longest) = time.perf_counter(), exchange(args.exchanges)
        growth = WORKER.all_reduce(sizes[-1] - max(sizes[: len(sizes) // 10 + 1]), "max")
        seconds = time.perf_counter() - start
        say(f"{args.exchanges:,} exchanges on {N} ranks, all right, in {seconds:.0f} s")
        say(f"    slowest {ROUND:,}: {longest:.1f} s; growth after a tenth: {growth >> 10} KiB")
        assert growth < 16 << 20
    if args.functions:
        files, mappings, growth = WORKER.all_reduce(build_and_drop(args.functions), "max")
        say(f"{args.functions:,} groups and functions were built, run and dropped")
        say(f"    they left {files} files, {mappings} mappings and {growth >> 10} KiB")
        assert files <= 0 and mappings <= 0 and growth < 16 << 20


if __name__ == "__main__":
    main()
