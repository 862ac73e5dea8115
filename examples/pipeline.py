"""Train a classifier whose two layers live on two ranks.

    platoon-launcher -n 2 examples/pipeline.py

Rank 0 holds the hidden layer and rank 1 the output layer. Activations go forward with
``send`` and ``recv``, and ``platoon_ops.value_and_grad`` brings their gradients back. The
batch goes in several parts, so that both ranks have work. Under plain ``python`` one process
holds both layers, and ends with the same weights.
"""

import argparse
from pathlib import Path

import numpy as np
import pytensor
import pytensor.tensor as pt
from sklearn.datasets import load_digits

import platoon_ops as po
from channel import Worker

PIXELS, HIDDEN, CLASSES = 64, 48, 10
PARTS = 2


def make_layer(inputs, outputs, name):
    rng = np.random.default_rng(inputs)
    weights = pytensor.shared(rng.normal(0, inputs**-0.5, (inputs, outputs)), f"{name}_weights")
    return [weights, pytensor.shared(np.zeros(outputs), f"{name}_bias")]


def first_stage(x, layer):
    return pt.tanh(x @ layer[0] + layer[1])


def second_stage(hidden, targets, layer):
    return -(pt.special.log_softmax(hidden @ layer[0] + layer[1], axis=1) * targets).sum()


def in_parts(rows):
    return [rows[part::PARTS] for part in range(PARTS)]


def compile_step(worker, rate):
    """This rank's share of ``step(*xs, *targets)``, which takes the parts, and its parameters."""
    xs = [pt.dmatrix(f"x{part}") for part in range(PARTS)]
    targets = [pt.dmatrix(f"targets{part}") for part in range(PARTS)]
    first, second = make_layer(PIXELS, HIDDEN, "hidden"), make_layer(HIDDEN, CLASSES, "output")
    if worker.global_size == 1:
        params = first + second
        cost = second_stage(first_stage(pt.concatenate(xs), first), pt.concatenate(targets), second)
    elif worker.global_rank == 0:
        params = first
        cost = po.consume(0.0, [po.send(first_stage(x, first), 1) for x in xs])
    else:
        params = second
        received = [po.recv(pt.empty((x.shape[0], HIDDEN)), 0) for x in xs]
        cost = sum(second_stage(h, t, second) for h, t in zip(received, targets, strict=True))
    cost, grads = po.value_and_grad(cost / sum(x.shape[0] for x in xs), params)
    updates = [(param, param - rate * g) for param, g in zip(params, grads, strict=True)]
    step = pytensor.function([*xs, *targets], cost, updates=updates, on_unused_input="ignore")
    return step, params


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--rate", type=float, default=0.5)
    parser.add_argument("--save", type=Path, metavar="DIR", help="write each parameter as .npy")
    args = parser.parse_args()
    worker = Worker()
    if worker.device.startswith("cuda"):  # PyTensor reaches a GPU through JAX.
        pytensor.config.mode = "JAX"
    if worker.global_size > 2:
        parser.error(f"two stages need 1 or 2 ranks, not {worker.global_size}")

    pixels, labels = load_digits(return_X_y=True)
    x, targets = pixels / 16, np.eye(CLASSES)[labels]
    step, params = compile_step(worker, args.rate)
    batches = [slice(start, start + args.batch) for start in range(0, len(x), args.batch)]
    for epoch in range(1, args.epochs + 1):
        loss = np.mean([step(*in_parts(x[batch]), *in_parts(targets[batch])) for batch in batches])
        if worker.global_rank == worker.global_size - 1:
            print(f"epoch {epoch:3}  loss {loss:.6f}")
    if args.save:
        args.save.mkdir(parents=True, exist_ok=True)
        for param in params:
            np.save(args.save / param.name, param.get_value())


if __name__ == "__main__":
    main()
