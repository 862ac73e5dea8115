"""Train a convolutional network on several ranks, with compressed gradients.

    platoon-launcher -n 2 examples/convnet.py --method top-k --parameter 0.01
    platoon-launcher -n 2 examples/convnet.py --network resnet9 --width 8 --draw
    platoon-launcher -n 2 --restarts 3 examples/convnet.py --cifar10 cifar-10-binary.tar.gz

It writes epochs.csv, accuracy.png and a checkpoint to --out, and resumes from there.
On SIGTERM or SIGUSR1, as from a scheduler, it saves after the current step and exits.
"""

import argparse
import math
import signal
import sys
import time
import zlib
from pathlib import Path

import numpy as np
import pytensor
import pytensor.tensor as pt

import reports
from channel import PlatoonError, Worker
from labelled_images import DataError, load_cifar10, load_digits, load_mnist
from mlp import at_least, in_batches, own_share, summed_loss
from networks import CLASSES, NETWORKS
from platoon_ops import training

#: name: (compressor, its default parameter)
METHODS = {
    "none": (None, None),
    "top-k": (training.TopK, 0.01),
    "random-k": (training.RandomK, 0.1),
    "threshold": (training.Threshold, 0.01),
    "adaptive-threshold": (training.AdaptiveThreshold, None),
    "terngrad": (training.TernGrad, None),
    "qsgd": (training.QSGD, 255),
    "float16": (training.Float16, None),
    "powersgd": (training.PowerSGD, 2),
}
COLUMNS = [
    "epoch",
    "rate",
    "seconds",
    "MB sent",
    "train loss",
    "train accuracy",
    "test loss",
    "test accuracy",
]
SUMMED = slice(2, 6)  #: The columns that add up over an epoch's steps.
MOMENTUM = np.float32(0.9)


def make_compressor(method, parameter=None, **options):
    kind, default = METHODS[method]
    if default is None:
        if parameter is not None:
            raise ValueError(f"{method} takes no parameter")
        return kind and kind(**options)
    if isinstance(default, int) and parameter is not None and parameter % 1:
        raise ValueError(f"{method} takes a whole number")
    return kind(default if parameter is None else type(default)(parameter), **options)


def scores(network, learning):
    """The inputs, the summed loss and number of hits, and the updates of the running statistics."""
    x, y = pt.ftensor4("x"), pt.lvector("y")
    logits, updates = network(x, learning=learning)
    logits = pt.specify_shape(logits, (None, CLASSES))
    return [x, y], [summed_loss(logits, y), pt.eq(logits.argmax(1), y).sum()], updates


def compile_step(network, compressor):
    """``step(x, y, rate)`` by SGD with momentum, and the updates of all that it changes."""
    (x, y), totals, statistics = scores(network, learning=True)
    rate, rows = pt.fscalar("rate"), y.shape[0].astype("float32")
    grads = pytensor.grad(totals[0] / rows, network.params)
    grads, updates = training.average_gradients(grads, compressor, weight=rows)
    for param, grad in zip(network.params, grads, strict=True):
        # All ranks hold the parameters, so their decay need not be sent, or lost in compression.
        if network.WEIGHT_DECAY:
            grad = grad + np.float32(network.WEIGHT_DECAY) * param
        velocity = pytensor.shared(np.zeros(param.type.shape, "float32"), shape=param.type.shape)
        moved = MOMENTUM * velocity + grad
        direction = grad + MOMENTUM * moved if network.NESTEROV else moved
        updates += [(velocity, moved), (param, param - rate * direction)]
    updates += statistics
    step = pytensor.function([x, y, rate], totals, updates=updates, allow_input_downcast=True)
    return step, updates


def augment(images, rng):
    """Crop from a padded copy, flip left to right, and cut a square out; each at random."""
    side = images.shape[-1]
    margin, hole = side // 8, side // 4
    padded = np.pad(images, [(0, 0), (0, 0), (margin, margin), (margin, margin)])
    corners = rng.integers(2 * margin + 1, size=(len(images), 2))
    holes = rng.integers(side - hole + 1, size=(len(images), 2))
    flips = rng.choice([1, -1], len(images))
    result = np.empty_like(images)
    for out, image, (top, left), (row, column), flip in zip(
        result, padded, corners, holes, flips, strict=True
    ):
        out[...] = image[:, top : top + side, left : left + side][:, :, ::flip]
        out[:, row : row + hole, column : column + hole] = 0
    return result


def fingerprint(args):
    """A checksum of the settings that a resumed run must share with the saved one."""
    settings = {name: value for name, value in vars(args).items() if name not in ("out", "draw")}
    # The checkpoints of release 0.1.0 do not know these three, and stand for their defaults.
    for name, default in (("network", "small"), ("no_augment", False), ("capacity", None)):
        if settings[name] == default:
            del settings[name]
    return zlib.crc32(repr(settings).encode())


def train(args, compressor, data, test, channels):
    worker = Worker()
    if worker.device.startswith("cuda"):
        pytensor.config.mode = "JAX"
    side = math.isqrt(data.pixels.shape[1] // channels)
    if side < (least := NETWORKS[args.network].LEAST_SIDE):
        raise DataError(f"{args.network} needs images with a side of {least} or more, not {side}")

    def images(source, rows):
        x, y = source.batch(rows, "float32")
        return x.reshape(len(rows), channels, side, side), y

    sample = images(data, np.arange(min(len(data), 5000)))[0]
    mean, spread = (f(sample, (0, 2, 3), keepdims=True) for f in (np.mean, np.std))
    network = NETWORKS[args.network](channels, side, args.width, args.seed)
    step, state = compile_step(network, compressor)
    inputs, test_scores, _ = scores(network, learning=False)
    score = pytensor.function(inputs, test_scores)
    step(*images(data, np.arange(0)), 0)  # Numba compiles here, which is no training time.
    batches = training.Batches(len(data), args.batch, seed=args.seed)
    rng = np.random.default_rng([args.seed, worker.global_rank])
    schedule = training.PiecewiseLinear([0, args.epochs / 5, args.epochs], [0, args.rate, 0])
    history = pytensor.shared(np.zeros((0, len(COLUMNS))))
    ours = fingerprint(args)
    run = pytensor.shared(ours)
    checkpoint = training.Checkpoint(
        args.out / "checkpoint.npz", state=state, batches=batches, rng=rng, history=history, run=run
    )
    if checkpoint.load() and run.get_value() != ours:
        sys.exit(f"convnet.py: {args.out} holds a run with other settings. Choose another --out.")
    # A checkpoint from the middle of an epoch has that epoch's running totals as its last row.
    finished, unfinished = np.split(history.get_value(), [batches.epoch])
    totals = unfinished[0, SUMMED] if len(unfinished) else np.zeros(4)
    if batches.progress and worker.global_rank == 0:
        print(f"Resuming after epoch {batches.progress:.4g}, from {checkpoint.path}")
    table = reports.Table(COLUMNS, args.out, finished, silent=worker.global_rank > 0)
    if args.draw and worker.global_rank == 0:
        reports.draw_graph(step, network.layers, args.out / "graph.dot")

    # The handler only takes a note: saving is collective, so all ranks must do it at one step.
    signals = []
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda number, _: signals.append(number))

    stop = False
    while batches.epoch < args.epochs and not stop:
        for rows in batches:
            start = time.perf_counter()
            worker.counters(reset=True)
            x, y = images(data, rows)
            rate = schedule(batches.progress - 0.5 / len(batches))
            x = (x - mean) / spread
            loss, hits = step(x if args.no_augment else augment(x, rng), y, rate)
            sent = sum(traffic.bytes for traffic in worker.counters().values())
            own = [time.perf_counter() - start, sent / 1e6, loss, hits, len(signals)]
            *sums, stop = worker.all_reduce(np.array(own, float))
            totals += sums
            if stop:
                break
        if batches.offset:
            row = np.zeros(len(COLUMNS))
            row[SUMMED] = totals
            history.set_value(np.vstack([table.rows, row]))
        else:
            # Each rank has running statistics of its own. All test the model that rank 0 has.
            training.broadcast_parameters(network.statistics)
            test_totals = np.zeros(2)
            for rows in in_batches(own_share(np.arange(len(test)), worker), 500):
                x, y = images(test, rows)
                test_totals += score((x - mean) / spread, y)
            costs, means = totals[:2] / worker.global_size, totals[2:] / len(data)
            test_means = worker.all_reduce(test_totals / len(test))
            history.set_value(table.add([batches.epoch, rate, *costs, *means, *test_means]))
            totals = np.zeros(4)
        checkpoint.save()
    if batches.epoch < args.epochs:
        if worker.global_rank == 0:
            print(f"Stopped after epoch {batches.progress:.4g}. Run it again to resume.")
        return
    table.plot("test accuracy", against=["seconds", "MB sent"])


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, count = parser.add_argument, at_least(1)
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--data", type=Path, metavar="DIR", help="such as Fashion-MNIST (default: digits)"
    )
    source.add_argument(
        "--cifar10", type=Path, metavar="PATH", help="its archive, or the folder from it"
    )
    add("--method", choices=METHODS, default="none")
    add("--parameter", type=float, help="the fraction, threshold, levels or rank")
    add("--capacity", type=float, help="the largest fraction that a threshold sends, for JAX")
    add("--granularity", choices=["layerwise", "entire-model"], default="layerwise")
    add("--epochs", type=count, default=12)
    add("--batch", type=count, default=128, help="rows a step, over all ranks")
    add("--network", choices=NETWORKS, default="small")
    add("--width", type=count, help="filters of the first layer (default: 16, or 64 in resnet9)")
    add("--no-augment", action="store_true", help="do not crop, flip and cut the images")
    add("--rate", type=float, default=0.05, help="the peak of the learning rate")
    add("--seed", type=at_least(0), default=0)
    add("--out", type=Path, default=Path("convnet-out"), metavar="DIR")
    add("--draw", action="store_true", help="write the step as graph.dot, grouped by layer")
    args = parser.parse_args()
    args.width = args.width or NETWORKS[args.network].WIDTH
    options = {"granularity": args.granularity}
    if args.capacity is not None:
        if "threshold" not in args.method:
            parser.error(f"{args.method} takes no capacity")
        options["capacity"] = args.capacity
    try:
        compressor = make_compressor(args.method, args.parameter, **options)
    except ValueError as error:
        parser.error(str(error))
    try:
        data = (
            load_cifar10(args.cifar10)
            if args.cifar10
            else load_mnist(args.data)
            if args.data
            else load_digits()
        )
        args.out.mkdir(parents=True, exist_ok=True)
        train(args, compressor, *data, channels=3 if args.cifar10 else 1)
    except (DataError, OSError, PlatoonError) as error:
        sys.exit(f"convnet.py: {error}")


if __name__ == "__main__":
    main()
