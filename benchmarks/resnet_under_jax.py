"""ResNet-9's training step under ``mode="JAX"``, against the same network written in JAX.

    python benchmarks/resnet_under_jax.py

The step is that of examples/convnet.py, on one rank and on JAX's default device. The peers lay
their images out channels first, as the example does, and channels last, as Flax does. All start
from the same weights, and must give the same losses.
"""

import argparse
import functools
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytensor
from jax import lax

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

import convnet
import networks

RATE = np.float32(0.01)


def ours(network):
    with pytensor.config.change_flags(mode="JAX"):
        step, _ = convnet.compile_step(network, None)
    return lambda x, y: float(step(x, y, RATE)[0])


def loss_in_jax(layout, params, x, y):
    """The mean loss, and beside it the hits and each batch norm's mean and unbiased variance."""
    channels_last = layout == "NHWC"
    per_channel = (0, 1, 2) if channels_last else (0, 2, 3)
    remaining, moments = iter(params), []

    def pool(x, side):
        window = (1, side, side, 1) if channels_last else (1, 1, side, side)
        return lax.reduce_window(x, -np.inf, lax.max, window, window, "VALID")

    def block(x, pooled=False):
        filters, scale, shift = next(remaining), next(remaining), next(remaining)
        axes = layout, "HWIO" if channels_last else "OIHW", layout
        x = lax.conv_general_dilated(
            x, filters, (1, 1), "SAME", dimension_numbers=axes, precision="highest"
        )
        mean, variance = x.mean(per_channel, keepdims=True), x.var(per_channel, keepdims=True)
        count = x.size // mean.size
        moments.extend([mean.ravel(), variance.ravel() * count / (count - 1)])
        x = (x - mean) * lax.rsqrt(variance + 1e-5)
        x = x * scale.reshape(mean.shape) + shift.reshape(mean.shape)
        return jax.nn.relu(pool(x, 2) if pooled else x)

    x = block(block(x.transpose(0, 2, 3, 1) if channels_last else x), pooled=True)
    x = x + block(block(x))
    x = block(block(x, pooled=True), pooled=True)
    x = x + block(block(x))
    logits = pool(x, x.shape[2]).reshape(len(x), -1) @ next(remaining).T / 8
    losses = -jnp.take_along_axis(jax.nn.log_softmax(logits), y[:, None], axis=1)
    return losses.mean(), ((logits.argmax(1) == y).sum(), moments)


def theirs(network, layout):
    gradient = jax.value_and_grad(functools.partial(loss_in_jax, layout), has_aux=True)

    @jax.jit
    def update(params, velocities, statistics, x, y, rate):
        (loss, (hits, moments)), grads = gradient(params, x, y)
        grads = jax.tree.map(lambda g, p: g + network.WEIGHT_DECAY * p, grads, params)
        velocities = jax.tree.map(lambda v, g: convnet.MOMENTUM * v + g, velocities, grads)
        params = jax.tree.map(
            lambda p, g, v: p - rate * (g + convnet.MOMENTUM * v), params, grads, velocities
        )
        statistics = jax.tree.map(lambda old, new: old + 0.1 * (new - old), statistics, moments)
        return [params, velocities, statistics], loss * len(y), hits

    params = [jnp.array(param.get_value()) for param in network.params]
    if layout == "NHWC":
        params = [p.transpose(2, 3, 1, 0) if p.ndim == 4 else p for p in params]
    statistics = [jnp.array(variable.get_value()) for variable in network.statistics]
    state = [params, jax.tree.map(jnp.zeros_like, params), statistics]

    def step(x, y):
        state[:], loss, _ = jax.block_until_ready(update(*state, x, y, RATE))
        return float(loss)

    return step


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--width", type=int, default=32)
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()

    network = networks.ResNet9(3, 32, args.width, seed=0)
    steps = {
        "platoon-ops": ours(network),
        "JAX, channels first": theirs(network, "NCHW"),
        "JAX, channels last": theirs(network, "NHWC"),
    }
    rng = np.random.default_rng(0)
    x = rng.normal(size=(args.batch, 3, 32, 32)).astype("float32")
    y = rng.integers(networks.CLASSES, size=args.batch)
    for _ in range(2):  # The first compiles, and the second loss depends on the gradients.
        own_loss, *peers_losses = (step(x, y) for step in steps.values())
        np.testing.assert_allclose(peers_losses, own_loss, rtol=1e-3)

    seconds = {name: [] for name in steps}
    for _ in range(args.rounds):
        for name, step in steps.items():
            start = time.perf_counter()
            step(x, y)
            seconds[name].append(time.perf_counter() - start)

    print(
        f"ResNet-9 of width {args.width}, batches of {args.batch}, JAX {jax.__version__} on the "
        f"{jax.default_backend().upper()}: ms a step"
    )
    print(f"{'':20}{'median':>8}{'least':>8}{'ours / this':>13}")
    for name, times in seconds.items():
        ratio = np.median(np.divide(seconds["platoon-ops"], times))
        print(f"{name:20}{1e3 * np.median(times):8.1f}{1e3 * min(times):8.1f}{ratio:12.2f}x")


if __name__ == "__main__":
    main()
