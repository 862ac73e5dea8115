"""The time that each compressor takes under ``mode="JAX"``, against the Numba kernels.

    platoon-launcher -n 2 benchmarks/compressors_under_jax.py

A call averages one float32 matrix and subtracts the mean from another. Both stay where the linker
keeps them, so on a GPU the ratio is that of the device to the host.
"""

import argparse

import jax
import numpy as np
import pytensor

from channel import Worker
from platoon_ops import training
from timing import take_turns

COMPRESSORS = {
    "none": None,
    "top-k 1%": training.TopK(0.01),
    "random-k 10%": training.RandomK(0.1),
    "threshold, capacity 1%": training.Threshold(3, capacity=0.01),
    "adaptive, capacity 1%": training.AdaptiveThreshold(capacity=0.01),
    "terngrad": training.TernGrad(),
    "qsgd": training.QSGD(),
    "float16": training.Float16(),
    "powersgd": training.PowerSGD(),
}


def compile_call(compressor, values, mode):
    gradient, weights = (pytensor.shared(x, shape=x.shape) for x in (values, 0 * values))
    (mean,), updates = training.average_gradients([gradient], compressor)
    # An update of the gradient keeps it on the device, and makes each step's a new one.
    updates += [(weights, weights - mean), (gradient, gradient[::-1])]
    step = pytensor.function([], [], updates=updates, mode=mode)

    def call():
        step()
        jax.block_until_ready(weights.get_value(borrow=True))

    return call


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=1500, help="of the square matrix")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", nargs="+", choices=COMPRESSORS, default=list(COMPRESSORS))
    args = parser.parse_args()
    rank = Worker().global_rank
    say = print if rank == 0 else lambda *_: None
    values = np.random.default_rng(rank).normal(size=(args.side, args.side)).astype("float32")
    say(f"{'compressor':24}  JAX, ms  Numba, ms  ratio")
    for name in args.only:
        calls = [compile_call(COMPRESSORS[name], values, mode) for mode in ("JAX", "NUMBA")]
        xla, numba = 1e3 * np.median(take_turns(calls, args.rounds, repeats=3), axis=0)
        say(f"{name:24}{xla:9.2f}{numba:11.2f}{xla / numba:7.2f}")


if __name__ == "__main__":
    main()
