"""One more all-reduce under JAX on the CPU, against mpi4jax's. Run it on 2 ranks.

mpi4jax builds against the MPICH wheel with ``MPI4JAX_BUILD_MPICC`` set to that wheel's
``mpicc`` and ``CUDA_PATH`` to an empty folder.
"""

import importlib.util

import numpy as np
import pytensor
import pytensor.tensor as pt

import platoon_ops as po
from collectives import COMM, MPI, SIZES, seconds
from timing import show_size


def ours(length):
    y = x = pt.fvector()
    for _ in range(length):
        y = po.all_reduce(y)
    return pytensor.function([x], y, mode="JAX").vm.jit_fn


def theirs(length):
    import jax
    import mpi4jax

    @jax.jit
    def chain(x):
        for _ in range(length):
            x = mpi4jax.allreduce(x, op=MPI.SUM)
        return x

    return lambda x: chain(x).block_until_ready()


def main():
    say = print if COMM.rank == 0 else lambda *_: None
    if importlib.util.find_spec("mpi4jax") is None:
        say("Under JAX: skipped, as mpi4jax is not installed")
        return
    import jax

    say(f"Under JAX {jax.__version__}, float32: µs for one more, and for a function of one")
    say(
        f"{'size':>8}{'ours':>10}{'mpi4jax':>10}{'faster':>8}{'ours':>10}{'mpi4jax':>10}{'faster':>8}"
    )
    for size in SIZES:
        length = 33 if size <= 32 << 10 else 5
        functions = [make(n) for make in (ours, theirs) for n in (1, length)]
        x, repeats = (
            jax.device_put(np.zeros(size // 4, np.float32)),
            max(1, min(50, (2 << 20) // size)),
        )
        rounds = [
            [seconds(f, [x], repeats) for f in functions]
            for _ in range(10 if size < 64 << 20 else 4)
        ]
        one, many, their_one, their_many = np.median(rounds[1:], axis=0) * 1e6
        more, their_more = (many - one) / (length - 1), (their_many - their_one) / (length - 1)
        pairs = ((more, their_more), (one, their_one))
        say(f"{show_size(size):>8}" + "".join(f"{a:10.1f}{b:10.1f}{b / a:7.2f}x" for a, b in pairs))


if __name__ == "__main__":
    main()
