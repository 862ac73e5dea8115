"""Under JAX the examples' steps call no Python, and give what they give with the Numba kernels."""

import re

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

import convnet
import heat
import mlp
import networks
import split_convnet
import transformer
from jobs import ROOT, run_job
from lowering import assert_no_python_callback
from oracle import N, R
from platoon_ops import parallel as par
from platoon_ops import sharding
from platoon_ops.sharding._function import ShardedFunction

pytestmark = pytest.mark.extended


# Each of these returns a step in the default mode, its arguments, and the variables that it trains.
def perceptron():
    rng, params = np.random.default_rng(R), mlp.make_parameters([6, 5, 3], "float32", seed=0)
    x, y = rng.normal(size=(3 + R, 6)), rng.integers(3, size=3 + R)
    return mlp.compile_step(params), (x, y, 7, 0.1), params


def resnet9():
    rng, network = np.random.default_rng(R), networks.ResNet9(2, 16, 2, seed=0)
    x, y = rng.normal(size=(4 + R, 2, 16, 16)), rng.integers(10, size=4 + R)
    step, _ = convnet.compile_step(network, None)
    return step, (x, y, 0.01), network.params + network.statistics


def split_transformer(way):
    text, vocabulary = transformer.load_text()
    # JAX has a generator of its own, so dropout would differ.
    model = transformer.Transformer(vocabulary, 4, 8, 2, layers=1, dropout=0, dtype="float64")
    inputs, cost, updates, moments = transformer.training_graph(model, rate=0.01)
    mesh, shard = transformer.choose_sharding(way, model, inputs, moments)
    step = sharding.function(inputs, cost, updates=updates, mesh=mesh, shard=shard)
    return step, next(transformer.batches(text, 3, 4, 1)), model.params


def plate():
    field = par.shared(heat.hot_spots(7), par.Partition((N, 1)))
    final = heat.evolve(field, steps=4, stretch=2)
    cost = par.dot(final, final)
    updates = {field.local: field.local - 0.1 * pytensor.grad(cost, field.local)}
    return pytensor.function([], cost, updates=updates), (), [field.local]


def split_network():
    rng, network = np.random.default_rng(0), split_convnet.Network(8, 2, N)
    x, y = pt.tensor(shape=(3, 1, 8, 8)), pt.tensor(dtype="int64", shape=(3,))
    cost = par.cross_entropy(network(x, training=True), y)
    grads = pytensor.grad(cost, network.parameters)
    updates = [(p, p - 0.1 * g) for p, g in zip(network.parameters, grads, strict=True)]
    step = pytensor.function([x, y], cost, updates=updates)
    return step, (rng.normal(size=x.type.shape), rng.integers(10, size=3)), network.parameters


def resampling():
    images = par.shared(
        np.random.default_rng(0).normal(size=(1, 2, 7, 5)), par.Partition((1, 1, N, 1))
    )
    smooth = par.upsample(par.average_pool(images, 3, stride=2, padding=1), (6, 4), mode="linear")
    y = par.upsample(par.max_pool(smooth, 3, stride=1, padding=1), scale_factor=1.5)
    cost = par.dot(y, y)
    updates = {images.local: images.local - 0.1 * pytensor.grad(cost, images.local)}
    return pytensor.function([], cost, updates=updates), (), [images.local]


def after_two_steps(step, arguments, variables):
    results = [np.array(step(*arguments), float) for _ in range(2)]
    return results + [np.asarray(sharding.get_value(x)) for x in variables]


def slow(*values, **options):
    return pytest.param(*values, marks=pytest.mark.slow, **options)


@pytest.mark.world(2, linkers=["jax"])
@pytest.mark.filterwarnings("ignore:Skipping")
# The Python linker calls the same Numba kernels, and saves minutes of compiling.
@pytest.mark.parametrize("reference", ["FAST_COMPILE", slow("NUMBA")])
@pytest.mark.parametrize(
    "build",
    [
        perceptron,
        resnet9,
        plate,
        resampling,
        slow(split_network),
        pytest.param(lambda: split_transformer("fsdp"), id="transformer-fsdp"),
        slow(lambda: split_transformer("data"), id="transformer-data"),
        slow(lambda: split_transformer("tensor"), id="transformer-tensor"),
        slow(lambda: split_transformer("zero"), id="transformer-zero"),
    ],
)
def test_a_step_stays_in_xla(build, reference, mode):
    with pytensor.config.change_flags(mode=reference):
        expected = after_two_steps(*build())
    with pytensor.config.change_flags(mode=mode):
        step, arguments, variables = build()
        found = after_two_steps(step, arguments, variables)
    is_single = expected[-1].dtype == "float32"
    tolerance = 1e-4 if is_single else 1e-9
    for value, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(value, wanted, rtol=tolerance, atol=tolerance, strict=True)

    compiled = step._variant.compiled() if isinstance(step, ShardedFunction) else step
    text = assert_no_python_callback(compiled, *arguments)
    if is_single:
        assert not re.search(r"tensor<(\d+x){2,}f64>", text), "A matrix was widened to float64."


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "seconds_at"),
    [
        ("mlp.py --epochs 1 --hidden 8", -1),
        ("convnet.py --epochs 1 --width 2 --batch 600", 2),
        ("convnet.py --epochs 1 --width 2 --batch 600 --network resnet9 --rate 0.001 --draw", 2),
        ("split_convnet.py --epochs 1 --width 2 --batch 500", None),
        ("pipeline.py --epochs 2", None),
        ("transformer.py --steps 3 --batch 4 --length 8 --width 8 --layers 1 --dropout 0", None),
        ("heat.py --size 12 --steps 8 --iterations 3", None),
        ("wave_inversion.py --size 12 --steps 40 --iterations 2", None),
    ],
)
def test_the_scripts_end_with_the_same_line_under_jax(command, seconds_at, tmp_path):
    script, *flags = command.split()
    lines = []
    for mode in ("FAST_COMPILE", "JAX"):
        (folder := tmp_path / mode).mkdir()
        env = {"PYTENSOR_FLAGS": f"mode={mode}"}
        result = run_job(2, ROOT / "examples" / script, *flags, env=env, cwd=folder)
        assert result.returncode == 0, result.stderr
        words = re.findall(r"\d[\d.]*(?:e-\d+)?", result.stdout.splitlines()[-1])
        if seconds_at is not None:
            del words[seconds_at]
        lines.append(list(map(float, words)))
    assert lines[0] and lines[1] == pytest.approx(lines[0], rel=2e-3)
