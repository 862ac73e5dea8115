"""Eager calls against mpi4py's, on the same arrays in the same run.

    platoon-launcher -n 2 benchmarks/eager.py

mpi4py gets its quickest form: NumPy buffers, with the result allocated beforehand. Ours allocates
its result, except with ``dest``. Each figure is the median of 15 rounds that alternate between the
two, in microseconds a call on the slowest rank.
"""

import time

import numpy as np
from mpi4py import MPI

from channel import Worker

worker = Worker()
comm = MPI.COMM_WORLD
rank, size = worker.global_rank, worker.global_size
after, before = (rank + 1) % size, (rank - 1) % size
ROUNDS = 15


def cases(nbytes):
    """Each op's two forms. ``nbytes`` is the size of one rank's block."""
    x, y = np.ones(nbytes // 8), np.empty(nbytes // 8)
    rows, other_rows = np.ones((size, len(x))), np.empty((size, len(x)))
    return {
        "all_reduce": (lambda: worker.all_reduce(x), lambda: comm.Allreduce(x, y)),
        "all_reduce, dest": (lambda: worker.all_reduce(x, "sum", y), lambda: comm.Allreduce(x, y)),
        "reduce": (lambda: worker.reduce(x), lambda: comm.Reduce(x, y)),
        "broadcast": (lambda: worker.broadcast(x), lambda: comm.Bcast(x)),
        "gather": (lambda: worker.gather(x), lambda: comm.Gather(x, rows)),
        "scatter": (lambda: worker.scatter(rows), lambda: comm.Scatter(rows, y)),
        "all_gather": (lambda: worker.all_gather(x), lambda: comm.Allgather(x, rows)),
        "reduce_scatter": (
            lambda: worker.reduce_scatter(rows),
            lambda: comm.Reduce_scatter_block(rows, y),
        ),
        "all_to_all": (lambda: worker.all_to_all(rows), lambda: comm.Alltoall(rows, other_rows)),
        "sendrecv": (
            lambda: worker.sendrecv(x, after, before),
            lambda: comm.Sendrecv(x, after, 0, y, before),
        ),
    }


def microseconds(functions, repeats):
    times = np.empty((ROUNDS, len(functions)))
    for round_number in range(ROUNDS):
        for index, function in enumerate(functions):
            comm.Barrier()
            start = time.perf_counter()
            for _ in range(repeats):
                function()
            times[round_number, index] = (time.perf_counter() - start) / repeats
    return 1e6 * np.median(worker.all_reduce(times, "max"), axis=0)


def report(name, functions, repeats):
    ours, theirs = microseconds(functions, repeats)
    if rank == 0:
        print(f"{name:32}{ours:10.2f}{theirs:10.2f}{theirs / ours:8.2f}")


def main():
    if rank == 0:
        print(MPI.Get_library_version().splitlines()[0].split(",")[0])
        print(f"{'':32}{'ours':>10}{'mpi4py':>10}{'ratio':>8}")
    report("barrier", (lambda: worker.barrier(), lambda: comm.Barrier()), 1000)
    report(
        "all_reduce, a float", (lambda: worker.all_reduce(1.0), lambda: comm.allreduce(1.0)), 500
    )
    for nbytes, repeats in ((8, 1000), (4 << 10, 1000), (64 << 10, 100), (1 << 20, 10)):
        for name, functions in cases(nbytes).items():
            report(f"{name}, {nbytes} B", functions, repeats)
    for length in (10, 100, 1000, 10_000):
        arrays, out = [np.ones(8) for _ in range(length)], np.empty(8)
        functions = (
            lambda arrays=arrays: worker.all_reduce(arrays),
            lambda arrays=arrays, out=out: [comm.Allreduce(x, out) for x in arrays],
        )
        report(f"all_reduce, a list of {length}", functions, max(1, 1000 // length))


if __name__ == "__main__":
    main()
