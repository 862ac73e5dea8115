"""One more exchange in a compiled graph, against the mpi4py call on preallocated buffers.

Run it on the ranks: ``platoon-launcher -n 2 benchmarks/collectives.py``. The cost of one
more exchange is the slope between a function with one and a function with many, which
leaves out the cost of calling a function. The contenders take turns, and each figure
is the median over the rounds of the slowest rank's time.
"""

import argparse
import time

import numpy as np
import pytensor
import pytensor.tensor as pt
from mpi4py import MPI

import platoon_ops as po
from channel import Worker
from timing import show_size

SIZES = [8, 512, 4 << 10, 32 << 10, 256 << 10, 4 << 20, 64 << 20]
SHORT_CHAIN, LONG_CHAIN = 5, 33

COMM = MPI.COMM_WORLD
NEXT, PREVIOUS = (COMM.rank + 1) % COMM.size, (COMM.rank - 1) % COMM.size


def ping_pong(x):
    if COMM.rank == 0:
        return po.recv(po.send(x, 1), 1)
    return po.send(po.recv(x, 0), 0) if COMM.rank == 1 else x


def mpi_ping_pong(block):
    if COMM.rank == 0:
        COMM.Send(block, 1)
        COMM.Recv(block, 1)
    elif COMM.rank == 1:
        COMM.Recv(block, 0)
        COMM.Send(block, 0)


# name: (whether the input has a row a rank, whether results chain, builder, mpi4py call).
# The calls take a block and a stack of blocks, and a spare of each.
OPS = {
    "all_reduce": (False, True, po.all_reduce, lambda b, s, c, t: COMM.Allreduce(MPI.IN_PLACE, b)),
    "broadcast": (False, True, po.broadcast, lambda b, s, c, t: COMM.Bcast(b)),
    "reduce": (False, True, po.reduce, lambda b, s, c, t: COMM.Reduce(b, c)),
    "gather": (False, False, po.gather, lambda b, s, c, t: COMM.Gather(b, s)),
    "scatter": (True, False, po.scatter, lambda b, s, c, t: COMM.Scatter(s, b)),
    "all_gather": (False, False, po.all_gather, lambda b, s, c, t: COMM.Allgather(b, s)),
    "reduce_scatter": (
        True, False, po.reduce_scatter, lambda b, s, c, t: COMM.Reduce_scatter_block(s, b),
    ),
    "all_to_all": (True, False, po.all_to_all, lambda b, s, c, t: COMM.Alltoall(s, t)),
    "sendrecv": (
        False, False, lambda x: po.sendrecv(x, NEXT, PREVIOUS),
        lambda b, s, c, t: COMM.Sendrecv(b, NEXT, 0, c, PREVIOUS),
    ),
    "send+recv": (False, True, ping_pong, lambda b, s, c, t: mpi_ping_pong(b)),
    "barrier": (False, True, po.barrier, lambda b, s, c, t: COMM.Barrier()),
}  # fmt: skip


def compile_chain(name, length, rewrite):
    stacked, chains, build, _ = OPS[name]
    x = pt.fmatrix() if stacked else pt.fvector()
    if rewrite:
        y = x
        for _ in range(length):
            y = -(build(y) if chains else po.consume(y, build(y).shape[-1]))
    elif chains:
        y = x
        for _ in range(length):
            y = build(y)
    else:  # The exchanges still run, and each result is freed before the next is made.
        y = sum(build(x).shape[-1] for _ in range(length))
    inputs = [pytensor.In(x, mutable=chains or rewrite, borrow=True)]
    return pytensor.function(inputs, pytensor.Out(y, borrow=True), trust_input=True)


def seconds(call, arguments, repeats):
    COMM.Barrier()
    start = time.perf_counter()
    for _ in range(repeats):
        call(*arguments)
    return COMM.allreduce(time.perf_counter() - start, MPI.MAX) / repeats


def measure(name, chains, size, rounds, args):
    """Microseconds for one exchange: ours, mpi4py's, and a local ``np.add`` of that size."""
    stacked, _, _, call = OPS[name]

    def call_and_rewrite(*arrays):
        call(*arrays)
        np.negative(arrays[stacked], arrays[stacked])

    peer = call_and_rewrite if args.rewrite else call
    block, spare = np.zeros((2, size // 4), np.float32)
    stack, spare_stack = np.zeros((2, COMM.size, size // 4), np.float32)
    for array in (block, spare, stack, spare_stack):
        array.fill(0)  # Untouched pages are all one page, and would read from the cache.
    length = LONG_CHAIN if size <= 32 << 10 else SHORT_CHAIN
    repeats = max(1, min(args.repeats, (4 << 20) // size // 2))
    x = (stack if stacked else block,)
    samples = []
    for _ in range(rounds + 1):
        one, many = (seconds(chains[n], x, repeats) for n in (1, length))
        theirs = seconds(peer, (block, stack, spare, spare_stack), repeats * (length - 1))
        add = seconds(np.add, (block, spare, block), repeats * (length - 1))
        samples.append(((many - one) / (length - 1), theirs, add))
    return np.median(samples[1:], axis=0) * 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", nargs="+", choices=OPS, default=list(OPS))
    parser.add_argument("--sizes", nargs="+", type=int, default=SIZES, help="bytes a block")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--repeats", type=int, default=100, help="calls a round, at most")
    parser.add_argument(
        "--rewrite",
        action="store_true",
        help="negate the input after each exchange, on both sides, as a program's data changes",
    )
    args = parser.parse_args()
    worker = Worker()
    say = print if worker.global_rank == 0 else lambda *_: None
    vendor, version = MPI.get_vendor()
    say(f"{COMM.size} ranks, {worker.transport}, {vendor} {'.'.join(map(str, version))}, float32")
    say(f"{'op':15}{'size':>8}{'graph µs':>11}{'mpi4py µs':>11}{'faster':>8}{'/ np.add':>10}")
    for name in args.ops:
        chains = {n: compile_chain(name, n, args.rewrite) for n in (1, SHORT_CHAIN, LONG_CHAIN)}
        for size in args.sizes[:1] if name == "barrier" else args.sizes:
            rounds = args.rounds if size < 64 << 20 else max(1, args.rounds // 3)
            ours, theirs, add = measure(name, chains, size, rounds, args)
            say(
                f"{name:15}{show_size(size):>8}{ours:11.2f}{theirs:11.2f}"
                f"{theirs / ours:7.2f}x{ours / add:10.2f}"
            )


if __name__ == "__main__":
    main()
