"""Split layers against SciPy and NumPy. A complex step gives the oracle's exact derivatives."""

import itertools
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
import scipy.optimize
import scipy.signal

from channel import PlatoonError
from grids import random_partition, variable
from linkers import PLAIN, run
from oracle import WORKER, N, R, assert_same, sample
from platoon_ops import parallel as par
from platoon_ops.training._checkpoint.api import Checkpoint

pytestmark = [
    pytest.mark.world(1),
    pytest.mark.world(3, node_size=2, marks=pytest.mark.extended),
    pytest.mark.world(2, linkers=["jax"], marks=pytest.mark.extended),
    pytest.mark.world(3, stand_in=True, linkers=["jax"], marks=pytest.mark.extended),
]

SEEDS = range(int(os.environ.get("PLATOON_TEST_GRIDS", 4)))


def check(layer, oracle, values, grids, *, static=False, mode=PLAIN):
    """Where a value's grid is None, it stays an ordinary tensor."""
    xs = [variable(value, static) for value in values]
    y = layer(
        *(x if grid is None else par.split(x, grid) for x, grid in zip(xs, grids, strict=True))
    )
    y = par.assemble(y) if isinstance(y, par.DistributedTensor) else y
    wanted = oracle(*values)
    weights = sample(0, np.shape(wanted), seed=7)
    found, *slopes = run(xs, [y, *pytensor.grad((y * weights).sum(), xs)], *values, mode=mode)
    assert_same(found, wanted, 1e-11)
    for index, (value, slope) in enumerate(zip(values, slopes, strict=True)):
        direction = sample(1, value.shape, seed=index)
        stepped = oracle(*values[:index], value + 1e-30j * direction, *values[index + 1 :])
        assert_same(np.sum(slope * direction), np.sum(stepped.imag * weights) * 1e30, 1e-10)


def scipy_conv(x, w, b, stride, padding, dilation, groups=1):
    x = np.pad(x, [(0, 0), (0, 0), *((p, p) for p in padding)])
    spread = np.zeros((*w.shape[:2], *((np.array(w.shape[2:]) - 1) * dilation + 1)), w.dtype)
    spread[(..., *(slice(None, None, d) for d in dilation))] = w
    inputs = np.split(x, groups, 1)
    planes = [
        scipy.signal.convolve(inputs[f * groups // len(w)], np.flip(taps)[None], "valid", "direct")
        + b[f]
        for f, taps in enumerate(spread)
    ]
    return np.concatenate(planes, 1)[(..., *(slice(None, None, s) for s in stride))]


def pooled(x, pick, fill, window, stride, padding, dilation):
    x = np.pad(x, [(0, 0), (0, 0), *((p, p) for p in padding)], constant_values=fill)
    ends = x.shape[2:] - (window - 1) * dilation
    taps = [
        x[(..., *map(slice, tap * dilation, tap * dilation + ends, stride))]
        for tap in np.ndindex(*window)
    ]
    return pick(np.stack(taps), axis=0)


def draw_geometry(rng, ndim):
    window, stride, dilation = (rng.integers(1, high, ndim) for high in (5, 4, 3))
    geometry = {"stride": stride, "padding": rng.integers(0, window // 2 + 1), "dilation": dilation}
    return window, geometry, (window - 1) * dilation + 1 + rng.integers(0, 12 // ndim, ndim)


def maybe_split(rng, ndim):
    return random_partition(rng, ndim) if rng.random() < 0.6 else None


@pytest.mark.parametrize("seed", SEEDS)
def test_conv(seed):
    rng, ndim = np.random.default_rng(seed), seed % 3 + 1
    window, options, space = draw_geometry(rng, ndim)
    options.update(padding=rng.integers(0, 4, ndim), groups=rng.choice([1, 1, 2, 3]))
    batch, channels, filters = rng.integers(1, 4, 3) * [1, options["groups"], options["groups"]]
    shapes = (batch, channels, *space), (filters, channels // options["groups"], *window), filters
    grids = random_partition(rng, ndim + 2), maybe_split(rng, ndim + 2), maybe_split(rng, 1)
    work = random_partition(rng, ndim + 3) if seed % 2 else None
    check(
        lambda *xs: par.conv(*xs, work=work, **options),
        lambda *xs: scipy_conv(*xs, **options),
        [rng.normal(size=shape) for shape in shapes], grids, static=seed % 4 == 0,
    )  # fmt: skip


def test_length_17_with_every_geometry():
    """One function for each, whose kernel of 5 with dilation 2 is wider than a block."""
    grid = par.Partition((1, 1, min(N, 3)))
    for s, d, p in itertools.product((1, 2, 3), (1, 2), (0, 1, 2)):
        x, w = pt.dtensor3(), pt.dtensor3()
        y = par.assemble(par.conv(par.split(x, grid), w, stride=s, padding=p, dilation=d))
        function = pytensor.function(
            [x, w], [y, *pytensor.grad((y**2).sum() / 2, [x, w])], mode=PLAIN
        )
        for k in (2, 3, 4, 5):
            values = sample(0, (1, 1, 17)), sample(1, (1, 1, k))
            wanted = scipy_conv(*values, [0], [s], [p], [d])
            slopes = [
                [np.sum(wanted * scipy_conv(*pair, [0], [s], [p], [d])) for pair in pairs]
                for pairs in (
                    [(e[None, None], values[1]) for e in np.eye(17)],
                    [(values[0], e[None, None]) for e in np.eye(k)],
                )
            ]
            for found, expected in zip(function(*values), [wanted, *slopes], strict=True):
                assert_same(found.ravel(), np.ravel(expected))


@pytest.mark.parametrize("seed", SEEDS)
def test_pooling(seed):
    rng, ndim = np.random.default_rng(seed), seed % 3 + 1
    window, options, space = draw_geometry(rng, ndim)
    values, grids = [rng.normal(size=(2, 3, *(space + 1))) - 5], [random_partition(rng, ndim + 2)]
    check(
        lambda d: par.max_pool(d, window, **options),
        lambda x: pooled(x, np.max, -np.inf, window, **options), values, grids, static=seed % 2,
    )  # fmt: skip
    del options["dilation"]
    check(
        lambda d: par.average_pool(d, window, **options),
        lambda x: pooled(x, np.mean, 0, window, dilation=1, **options), values, grids,
        static=seed % 2,
    )  # fmt: skip


@pytest.mark.parametrize("seed", SEEDS)
def test_upsampling(seed):
    rng, ndim = np.random.default_rng(seed), seed % 3 + 1
    mode, corners = [("nearest", False), ("linear", False), ("linear", True)][rng.integers(3)]
    value, scales = rng.normal(size=(2, 2, *rng.integers(2, 7, ndim))), rng.uniform(0.6, 3, ndim)
    sizes = (value.shape[2:] * scales).astype(int)
    options = {"size": sizes} if seed % 2 else {"scale_factor": scales}

    def oracle(x):
        for k, (old, new, scale) in enumerate(zip(value.shape[2:], sizes, scales, strict=True), 2):
            j, ratio = np.arange(new), old / new if seed % 2 else 1 / scale
            at = np.linspace(0, old - 1, new) if corners else (j + 0.5) * ratio - 0.5
            at = j * old // new if mode == "nearest" else at
            x = np.apply_along_axis(lambda line, at=at: np.interp(at, range(len(line)), line), k, x)
        return x

    check(
        lambda d: par.upsample(d, mode=mode, align_corners=corners, **options),
        oracle, [value], [random_partition(rng, ndim + 2)], static=seed % 4 < 2,
    )  # fmt: skip


@pytest.mark.parametrize("seed", SEEDS)
def test_linear(seed):
    rng, ndim = np.random.default_rng(seed), 2 + (seed % 3 == 2)
    outputs, *shape = rng.integers(1, 7, ndim + 1)
    values = [rng.normal(size=size) for size in (shape, (outputs, shape[-1]), outputs)]
    grids = random_partition(rng, ndim), maybe_split(rng, 2), maybe_split(rng, 1)
    work = random_partition(rng, ndim + 1) if seed % 2 else None
    check(
        lambda *xs: par.linear(*xs, work=work),
        lambda x, w, b: x @ w.T + b,
        values,
        grids,
        static=seed % 4 == 0,
    )


def normalised(x, scale, shift):
    x = np.moveaxis(x, 1, -1)
    centred = x - x.reshape(-1, len(scale)).mean(0)
    spread = np.sqrt((centred**2).reshape(-1, len(scale)).mean(0) + 1e-5)
    return np.moveaxis(centred / spread * scale + shift, -1, 1)


def entropy(z, labels):
    return np.mean(np.log(np.exp(z).sum(1)) - np.take_along_axis(z, labels[:, None], 1)[:, 0])


@pytest.mark.parametrize("seed", SEEDS)
def test_batch_norm_and_losses(seed):
    rng, ndim, static = np.random.default_rng(seed), seed % 3 + 2, seed % 2
    shape, grid = rng.integers(2, 6, ndim), random_partition(rng, ndim)
    x, target, scale, shift = (rng.normal(size=size) for size in (shape, shape, shape[1], shape[1]))
    check(
        par.batch_norm,
        normalised,
        [x, scale, shift],
        [grid, maybe_split(rng, 1), None],
        static=static,
    )
    grids = grid, maybe_split(rng, ndim)
    check(
        par.mean_squared_error,
        lambda a, b: np.mean((a - b) ** 2),
        [x, target],
        grids,
        static=static,
    )
    labels, where = rng.integers(shape[1], size=np.delete(shape, 1)), maybe_split(rng, ndim - 1)
    given = labels if where is None else par.split(labels, where)
    check(
        lambda d: par.cross_entropy(d, given),
        lambda z: entropy(z, labels),
        [x],
        [grid],
        static=static,
    )


def test_layers_under_each_linker(mode):
    options, labels = {"stride": [2], "padding": [1], "dilation": [1]}, np.array([2, 0])

    def layers(d, w, b, v):
        h = par.upsample(par.max_pool(par.conv(d, w, b, **options), 2), scale_factor=2)
        return par.cross_entropy(par.linear(par.flatten(h), v), labels)

    def oracle(x, w, b, v):
        h = scipy_conv(x, w, b, **options).reshape(2, 3, 3, 2).max(-1).repeat(2, -1)
        return entropy(h.reshape(2, -1) @ v.T, labels)

    values = [sample(0, shape) for shape in ((2, 2, 11), (3, 2, 3), 3, (3, 18))]
    grids = par.Partition((1, 1, N)), None, None, par.Partition((1, N))
    check(layers, oracle, values, grids, static=mode in ("JAX", "NUMBA"), mode=mode)


@pytest.mark.linkers()
@pytest.mark.filterwarnings("ignore:Skipping")
def test_a_bad_label_makes_the_loss_nan_under_jax(mode):
    logits, labels = sample(0, (2, 3)), pt.tensor(dtype="int64", shape=(2,))
    cost = par.cross_entropy(par.split(logits, par.Partition((1, N))), labels)
    loss = pytensor.function([labels], cost, mode=mode)
    assert_same(loss([2, 0]), entropy(logits, np.array([2, 0])))
    assert np.isnan(loss([3, 0])) and np.isnan(loss([2, -1]))


def test_bad_input_raises_on_every_rank():
    x = pt.dtensor3()
    d = par.split(x, par.Partition((1, 1, N)))
    with pytest.raises(
        ValueError, match="reaches over 5 is larger than the padded input, of length 4"
    ):
        run([x], par.conv(d, np.ones((1, 1, 5))).local, np.ones((1, 1, 4)))
    with pytest.raises(ValueError, match="length 2 on axis 1, where 3"):
        run([x], par.conv(d, np.ones((1, 2, 1))).local, np.ones((1, 3, 4)))
    with pytest.raises(ValueError, match="a label is no index"):
        run([x], par.cross_entropy(d, np.array([[0, 3]])), np.ones((1, 3, 2)))


def test_running_moments():
    layer, x = par.BatchNorm(3), sample(0, (5, 3, 2))
    d = par.split(x, par.Partition((N, 1, 1)))
    pytensor.function([], layer(d).local, updates=layer.updates, mode=PLAIN)()
    mean, variance = x.mean((0, 2))[:, None] / 10, 0.9 + x.var((0, 2), ddof=1)[:, None] / 10
    assert_same(
        run([], par.assemble(layer(d, training=False))), (x - mean) / np.sqrt(variance + 1e-5)
    )


@pytest.fixture
def path():
    folder = None if R else tempfile.mkdtemp()
    yield Path(folder or "unused", "state.npz")
    if folder:
        shutil.rmtree(folder)


def test_weights_and_checkpoints_are_the_same_on_any_grid(path):
    def state(grid, seed):
        layer = par.Conv(5, 7, (2, 3), grid, seed=seed)
        return layer, Checkpoint(path, layer=layer.parameters, speed=par.shared_like(layer.weight))

    def whole(layer):
        return run(
            [], [par.assemble(x) if hasattr(x, "local") else x for x in (layer.weight, layer.bias)]
        )

    grids = [par.Partition((N, 1)), None, par.Partition((1, N)), par.Partition((1, 1), [N - 1])]
    wanted = whole(state(None, 1)[0])
    assert np.std(wanted[0]) == pytest.approx(90**-0.5, rel=0.2)
    for old, new in itertools.pairwise(grids):
        (first, saved), (second, loaded) = state(old, 1), state(new, 2)
        assert not np.allclose(whole(second)[0], wanted[0])
        saved.save()
        assert loaded.load()
        for found, expected in zip(whole(first) + whole(second), wanted * 2, strict=True):
            assert np.array_equal(found, expected)
    with pytest.raises(
        PlatoonError, match=r"\(7, 5, 2, 3\) in the file, and float64 \(7, 4, 2, 3\)"
    ):
        other = par.Conv(4, 7, (2, 3), grids[0], seed=1)
        Checkpoint(path, layer=other.parameters, speed=par.shared_like(other.weight)).load()


def fitting_problem():
    """A split field and a replicated offset, and the same cost of their joined vector."""
    target = sample(0, (3, 4))
    field, offset = (
        par.shared(np.zeros((3, 4)), par.Partition((1, N))),
        pytensor.shared(np.ones(())),
    )
    cost = (field + offset - target).map(pt.cosh).sum() + par.dot(field, field) + (offset - 2) ** 2

    def serial(v):
        return np.cosh(v[:-1] + v[-1] - target.ravel()).sum() + v[:-1] @ v[:-1] + (v[-1] - 2) ** 2

    return cost, field, offset, serial


@pytest.mark.parametrize("method", ["L-BFGS-B", "trust-ncg", "Powell"])
def test_optimize(method):
    cost, field, offset, serial = fitting_problem()
    bounds = [(-1, 0.01 * k) for k in range(13)] if method == "L-BFGS-B" else None
    result = par.optimize(cost, [field, offset], mode=PLAIN, method=method, bounds=bounds, tol=1e-7)
    wanted = scipy.optimize.minimize(serial, np.zeros(13), bounds=bounds, tol=1e-10)
    assert result.fun == pytest.approx(wanted.fun, rel=1e-6)
    assert_same(np.append(run([], par.assemble(field)), offset.get_value()), wanted.x, 2e-3)
    WORKER.assert_replicated(result.nit)


def test_a_drivers_exception_reaches_all_ranks():
    cost, field, offset, serial = fitting_problem()

    def driver(problem):
        x, p = sample(0, 13), sample(1, 13)
        assert problem.value(x) == pytest.approx(serial(x))
        change = problem.gradient(x + 1e-6 * p) - problem.gradient(x - 1e-6 * p)
        assert_same(problem.hessp(x, p), change / 2e-6, 1e-7)
        raise KeyError("no more")

    with pytest.raises(PlatoonError if R else KeyError, match="no more"):
        par.optimize(cost, [field, offset], driver, mode=PLAIN)
    assert offset.get_value() == 1
