"""Train a convolutional network that is split over space and over features.

    platoon-launcher -n 2 examples/split_convnet.py
    platoon-launcher -n 2 examples/split_convnet.py --data /usr/share/datasets/fashion-mnist

The first layers share each image's rows, the second convolution shares its filters, and the
last layer shares its inputs. Any number of ranks learns the same weights, to rounding, and
resumes from the same checkpoint.
"""

import argparse
import math
import sys
from pathlib import Path

import numpy as np
import pytensor
import pytensor.tensor as pt

from channel import Worker
from labelled_images import DataError, Images, load_digits, load_mnist
from platoon_ops import parallel as par
from platoon_ops.training import Checkpoint

CLASSES = 10


def relu(x):
    return pt.switch(x > 0, x, 0)


class Network:
    def __init__(self, side: int, width: int, ranks: int) -> None:
        self.rows = par.Partition((1, 1, ranks, 1))
        self.first = par.Conv(1, width, (3, 3), padding=1, bias=False, seed=1)
        self.norm = par.BatchNorm(width)
        self.second = par.Conv(
            width, 2 * width, (3, 3), par.Partition((ranks, 1)), padding=1, seed=2
        )
        self.last = par.Linear(
            2 * width * (side // 4) ** 2, CLASSES, par.Partition((1, ranks)), seed=3
        )
        self.features = par.Partition((1, ranks, 1, 1, 1))
        layers = self.first, self.norm, self.second, self.last
        self.parameters = [p for layer in layers for p in layer.parameters]

    def __call__(self, images, training: bool) -> par.DistributedTensor:
        h = self.norm(self.first(par.split(images, self.rows)), training=training)
        h = self.second(par.max_pool(h, 2).map(relu), work=self.features)
        return self.last(par.flatten(par.max_pool(h, 2).map(relu)))


def train(args: argparse.Namespace, training: Images, test: Images) -> None:
    worker, dtype = Worker(), pytensor.config.floatX
    if worker.device.startswith("cuda"):  # PyTensor reaches a GPU through JAX.
        pytensor.config.mode = "JAX"
    side = math.isqrt(training.pixels.shape[1])
    network = Network(side, args.width, worker.global_size)
    x, y = pt.tensor("x", shape=(None, 1, side, side)), pt.lvector("y")

    cost = par.cross_entropy(network(x, training=True), y)
    speeds = [par.shared_like(p) for p in network.parameters]
    updates = list(network.norm.updates)
    grads = pytensor.grad(cost, network.parameters)
    for p, speed, g in zip(network.parameters, speeds, grads, strict=True):
        updates += [(speed, 0.9 * speed + g), (p, p - args.rate * (0.9 * speed + g))]
    step = pytensor.function([x, y], cost, updates=updates)
    classify = pytensor.function([x], par.assemble(network(x, training=False)).argmax(1))

    def batches(images: Images, order: np.ndarray):
        for rows in np.array_split(order, max(1, len(order) // args.batch)):
            pixels, labels = images.batch(rows, dtype)
            yield pixels.reshape(-1, 1, side, side), labels

    epoch = pytensor.shared(0)
    checkpoint = args.checkpoint and Checkpoint(args.checkpoint, epoch=epoch, state=updates)
    if checkpoint:
        checkpoint.load()
    for done in range(epoch.get_value(), args.epochs):
        order = np.random.default_rng(done).permutation(len(training))
        loss = np.mean([step(*batch) for batch in batches(training, order)])
        right = sum((classify(a) == b).sum() for a, b in batches(test, np.arange(len(test))))
        epoch.set_value(done + 1)
        if checkpoint:
            checkpoint.save()
        if worker.global_rank == 0:
            print(
                f"epoch {done + 1}: loss {loss:.8f}, test accuracy {right / len(test):.2%}",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, help="a folder of MNIST-format files")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--width", type=int, default=16, help="the first layer's filters")
    parser.add_argument("--rate", type=float, default=0.02)
    parser.add_argument("--checkpoint", type=Path, help="a file to save to and resume from")
    args = parser.parse_args()
    try:
        data = load_mnist(args.data) if args.data else load_digits()
    except DataError as error:
        sys.exit(str(error))
    train(args, *data)


if __name__ == "__main__":
    main()
