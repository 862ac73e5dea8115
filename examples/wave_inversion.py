"""Find a slow inclusion in the ground from waves that have crossed it: full-waveform inversion.

    platoon-launcher -n 2 examples/wave_inversion.py
    platoon-launcher -n 2 examples/wave_inversion.py --explain

The simulation and its gradient are plain PyTensor, written for one process. ``shard={speed: 0}``
gives each rank some rows of the ground, and a time step then exchanges only their edges.
"""

import argparse
from pathlib import Path

import numpy as np
import pytensor
import pytensor.tensor as pt
import scipy.optimize

from channel import Worker
from platoon_ops import sharding

BACKGROUND = 0.5  #: The speed of sound, in cells a step. The scheme is stable up to 0.707.
PERIOD = 20  #: Of the sources' pulse, in steps.
SHOTS = 4


def laplacian(u):
    """Of each shot's field. It is zero on the border, which therefore stays at rest."""
    neighbours = u[:, :-2, 1:-1] + u[:, 2:, 1:-1] + u[:, 1:-1, :-2] + u[:, 1:-1, 2:]
    return pt.zeros_like(u)[:, 1:-1, 1:-1].set(neighbours - 4 * u[:, 1:-1, 1:-1])


def ring(size, count):
    """The rows and the columns of points on a circle around the middle."""
    angles = 2 * np.pi * (np.arange(count) + 0.5) / count
    points = (size - 1) * (0.5 + 0.4 * np.array([np.sin(angles), np.cos(angles)]))
    return points.round().astype("int64")


def record(speed, steps):
    """What the receivers hear, by step, shot and receiver. Each shot has a source of its own."""
    size = speed.type.shape[0]
    sources, receivers = ring(size, SHOTS), ring(size, size)
    phase = (np.pi * (np.arange(steps) / PERIOD - 1)) ** 2
    ricker_pulse = (1 - 2 * phase) * np.exp(-phase)

    def step(push, before, now, speed_squared):
        after = 2 * now - before + speed_squared * laplacian(now)
        after = after[np.arange(SHOTS), *sources].inc(push)
        return after, after[:, *receivers]

    _, traces = pytensor.scan(
        step,
        sequences=pt.constant(ricker_pulse),
        outputs_info=[{"initial": pt.zeros((2, SHOTS, size, size)), "taps": [-2, -1]}, None],
        non_sequences=speed**2,
        return_updates=False,
    )
    return traces


def misfit_graph(size, steps):
    """Return the inputs, which are the speed and the observed traces, and the outputs."""
    speed = pt.tensor("speed", shape=(size, size))
    observed = pt.tensor("observed", shape=(steps, SHOTS, size))
    traces = record(speed, steps)
    misfit = ((traces - observed) ** 2).sum() / 2
    return [speed, observed], [misfit, pytensor.grad(misfit, speed), traces]


def true_speed(size):
    y, x = np.mgrid[0 : 1 : size * 1j, 0 : 1 : size * 1j]
    return BACKGROUND * (1 - 0.1 * np.exp(-((y - 0.45) ** 2 + (x - 0.6) ** 2) / (2 * 0.1**2)))


def plot(pictures, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.2), layout="constrained")
    for axes, (title, picture) in zip(figure.subplots(1, 2), pictures.items(), strict=True):
        image = axes.imshow(picture / BACKGROUND, vmin=0.9, vmax=1.1, cmap="RdBu")
        axes.set(title=title, xticks=[], yticks=[])
    figure.colorbar(image, ax=figure.axes, label="relative speed")
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=64, help="cells along each side")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--iterations", type=int, default=30)
    parser.add_argument("--explain", action="store_true", help="print the plan, and do not invert")
    parser.add_argument("--out", type=Path, default=Path("wave.png"))
    args = parser.parse_args()
    worker = Worker()
    if worker.device.startswith("cuda"):  # PyTensor reaches a GPU through JAX.
        pytensor.config.mode = "JAX"

    (speed, observed), outputs = misfit_graph(args.size, args.steps)
    simulate = sharding.function([speed, observed], outputs, shard={speed: 0})
    if args.explain:
        sharding.explain(simulate)
        return

    truth = true_speed(args.size)
    _, _, heard = simulate(truth, np.zeros(observed.type.shape))

    def objective(guess):
        misfit, slope, _ = simulate(guess.reshape(truth.shape), heard)
        return misfit, slope.ravel()

    # All ranks get the same misfit and gradient, so their optimisers take the same steps.
    result = scipy.optimize.minimize(
        objective,
        np.full(truth.size, BACKGROUND),
        jac=True,
        method="L-BFGS-B",
        bounds=scipy.optimize.Bounds(0.3, 0.7),
        options={"maxiter": args.iterations},
    )
    if worker.global_rank == 0:
        found = result.x.reshape(truth.shape)
        error = np.linalg.norm(found - truth) / np.linalg.norm(BACKGROUND - truth)
        print(f"{result.nit} iterations, misfit {result.fun:.6f}")
        print(f"error of the recovered inclusion {error:.1%}")
        plot({"true": truth, "recovered": found}, args.out)


if __name__ == "__main__":
    main()
