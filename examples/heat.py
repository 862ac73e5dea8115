"""Recover the initial temperature of a plate, split over ranks, from a later, noisy picture.

    platoon-launcher -n 4 examples/heat.py --grid 2 2
    platoon-launcher -n 2 examples/heat.py --steps 400 --stretch 20

The gradient runs backwards through a scan of halo exchanges, and rank 0 drives L-BFGS-B.
"""

import argparse
from pathlib import Path

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from channel import Worker
from platoon_ops import parallel as par

DIFFUSION = 0.2  #: For a step, in cells². The scheme is stable up to 0.25.
NOISE = 0.002


def diffuse(field: par.DistributedTensor) -> par.DistributedTensor:
    """One step of the heat equation. The plate's surroundings stay at zero."""
    u = par.halo(field, 1)
    neighbours = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
    return field.like((1 - 4 * DIFFUSION) * u[1:-1, 1:-1] + DIFFUSION * neighbours)


def evolve(field: par.DistributedTensor, steps: int, stretch: int) -> par.DistributedTensor:
    """A gradient needs every state of a scan. With a scan inside a scan it keeps only the outer
    one's, and repeats each inner one: steps / stretch + stretch states, for a second forward pass.
    """

    def repeat(step, block: TensorVariable, count: int) -> TensorVariable:
        return pytensor.scan(step, outputs_info=block, n_steps=count, return_updates=False)[-1]

    def step(block: TensorVariable) -> TensorVariable:
        return diffuse(field.like(block)).local

    if stretch == 1:
        return field.like(repeat(step, field.local, steps))
    return field.like(repeat(lambda b: repeat(step, b, stretch), field.local, steps // stretch))


def hot_spots(size: int) -> np.ndarray:
    y, x = np.mgrid[0 : 1 : size * 1j, 0 : 1 : size * 1j]
    spots = (0.35, 0.3, 0.07), (0.4, 0.55, 0.06), (0.7, 0.65, 0.09)
    return sum(np.exp(-((y - a) ** 2 + (x - b) ** 2) / (2 * width**2)) for a, b, width in spots)


def plot(pictures: dict[str, np.ndarray], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.2), layout="constrained")
    for axes, (title, picture) in zip(figure.subplots(1, 3), pictures.items(), strict=True):
        image = axes.imshow(picture, vmin=0, vmax=1, cmap="inferno")
        axes.set(title=title, xticks=[], yticks=[])
    figure.colorbar(image, ax=figure.axes, label="temperature")
    figure.savefig(path, dpi=120)


def main() -> None:
    worker = Worker()
    if worker.device.startswith("cuda"):  # PyTensor reaches a GPU through JAX.
        pytensor.config.mode = "JAX"
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--grid", type=int, nargs=2, default=(worker.global_size, 1))
    parser.add_argument("--size", type=int, default=96, help="cells along each side")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--stretch", type=int, default=1, help="keep one state in this many steps")
    parser.add_argument("--iterations", type=int, default=60)
    parser.add_argument("--out", type=Path, default=Path("heat.png"))
    args = parser.parse_args()
    if min(args.steps, args.stretch) < 1 or args.steps % args.stretch:
        parser.error("--steps must be a positive multiple of --stretch")

    truth = hot_spots(args.size)
    field = par.shared(truth, par.Partition(args.grid))
    final = evolve(field, args.steps, args.stretch)
    look = pytensor.function([], [par.assemble(field), par.assemble(final)])
    seen = look()[1] + np.random.default_rng(0).normal(0, NOISE, truth.shape)

    field.local.set_value(np.zeros_like(field.local.get_value()))
    misfit = final - par.split(pt.constant(seen), field.partition)
    cost = par.dot(misfit, misfit) + 1e-4 * par.dot(field, field)
    result = par.optimize(cost, field, options={"maxiter": args.iterations})

    found = look()[0]
    if worker.global_rank == 0:
        errors = [np.linalg.norm(x - truth) / np.linalg.norm(truth) for x in (seen, found)]
        print(f"{result.nit} iterations, cost {result.fun:.6f}")
        print("error of the picture {:.1%}, of the recovered state {:.1%}".format(*errors))
        plot({"initial state": truth, "seen later": seen, "recovered": found}, args.out)


if __name__ == "__main__":
    main()
