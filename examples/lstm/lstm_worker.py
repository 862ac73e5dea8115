"""An LSTM that reads scikit-learn's digits row by row. See lstm_controller.py."""

import numpy as np
import pytensor
import pytensor.tensor as pt
from sklearn.datasets import load_digits

from channel import Worker
from platoon_ops.training import global_dynamics, param_sync

SIDE, CLASSES, VALIDATION_ROWS = 8, 10, 297


def make_parameters(width):
    rng = np.random.default_rng(0)
    shapes = [(SIDE, 4 * width), (width, 4 * width), (width, CLASSES)]
    values = [rng.normal(0, shape[0] ** -0.5, shape) for shape in shapes]
    values += [np.zeros(4 * width), np.zeros(CLASSES)]
    return [pytensor.shared(value.astype("float32"), shape=value.shape) for value in values]


def log_probabilities(params, x):
    """``x`` has the axes time, sample and pixel."""
    entry, recurrent, readout, bias, readout_bias = params
    width = recurrent.type.shape[0]

    def step(drive, hidden, cell, recurrent):
        gates = drive + hidden @ recurrent
        write, keep, show, new = (gates[:, k * width : (k + 1) * width] for k in range(4))
        cell = pt.sigmoid(keep + 1) * cell + pt.sigmoid(write) * pt.tanh(new)
        return pt.sigmoid(show) * pt.tanh(cell), cell

    start = pt.zeros((x.shape[1], width), "float32")
    hidden, _ = pytensor.scan(
        step, [pt.dot(x, entry) + bias], [start, start], [recurrent], return_updates=False
    )
    return pt.special.log_softmax(hidden[-1] @ readout + readout_bias, axis=1)


def compile_functions(params, rate):
    x, targets = pt.ftensor3("x"), pt.fmatrix("targets")
    scores = log_probabilities(params, x)
    loss = -(scores * targets).sum(axis=1).mean()
    grads = pytensor.grad(loss, params)
    updates = [(p, p - np.float32(rate) * g) for p, g in zip(params, grads, strict=True)]
    train = pytensor.function([x, targets], loss, updates=updates)
    return train, pytensor.function([x, targets], [loss, scores])


def main():
    parser = Worker.default_parser()
    parser.add_argument("--synchronous", action="store_true", help="average in step")
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--rate", type=float, default=0.5)
    parser.add_argument("--alpha", type=float, help="default: 0.9 / workers")
    parser.add_argument("--period", type=int, default=10, help="batches between averagings")
    args = parser.parse_args()
    worker = Worker(**Worker.default_arguments(args))
    alpha = args.alpha or 0.9 / worker.global_size

    pixels, labels = load_digits(return_X_y=True)
    x = (pixels / 16).astype("float32").reshape(-1, SIDE, SIDE).transpose(1, 0, 2)
    targets = np.eye(CLASSES, dtype="float32")[labels]
    order = np.random.default_rng(0).permutation(len(labels))
    held_out, training = order[:VALIDATION_ROWS], order[VALIDATION_ROWS:]

    params = make_parameters(args.width)
    train, score = compile_functions(params, args.rate)
    if args.synchronous:
        central = make_parameters(args.width)
        average = global_dynamics.EASGD()
        average.make_rule(params, central, alpha)
    else:
        worker.init_shared_params(params, param_sync.EASGD(alpha))
        average = worker.sync_params

    def take(rows):
        return np.ascontiguousarray(x[:, rows]), targets[rows]

    def validate():
        """Score the central parameters, which this worker then goes on from."""
        if args.synchronous:
            for param, value in zip(params, central, strict=True):
                param.set_value(value.get_value())
        else:
            worker.copy_to_local()
        loss, scores = score(*take(held_out))
        return {"loss": float(loss), "accuracy": np.mean(scores.argmax(1) == labels[held_out])}

    rng = np.random.default_rng([1, worker.global_rank])
    score(*take(held_out))  # Compiles, which should not count as training time.
    trained = 0
    while True:
        order = worker.send_req("next", trained)
        if order == "validate":
            worker.send_req("validated", validate())
        stop = order == "stop"
        if worker.agree_to_stop(stop) if args.synchronous else stop:
            break
        for _ in range(args.period):
            train(*take(rng.choice(training, args.batch)))
        average()
        trained = args.period * args.batch
    worker.close()


if __name__ == "__main__":
    main()
