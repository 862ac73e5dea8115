"""Batch norm on each rank's own rows, against the graph that one process would run on all."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

from linkers import PLAIN, run
from oracle import LAST, WORKER, N, R, assert_same, sample
from platoon_ops import parallel as par
from platoon_ops import sharding
from platoon_ops import training as tr

pytestmark = pytest.mark.world(3, marks=pytest.mark.core)

CHANNELS = 3
PAIRS = [list(range(first, min(first + 2, N))) for first in range(0, N, 2)]
#: For each value of ``over``, the sets of ranks whose rows are normalised together.
TOGETHER = {"rank": [[rank] for rank in range(N)], "all": [list(range(N))], "pairs": PAIRS}


def over(name):
    return WORKER.group(PAIRS[R // 2]) if name == "pairs" else name


def rows_of(rank):
    """Batches of unequal lengths and means. That of rank 1 is empty."""
    return sample(rank, (0 if rank == 1 else 2 + rank, CHANNELS, 2)) + rank


def serial_norm(x, scale, shift):
    standard = (x - x.mean((0, 2), keepdims=True)) / pt.sqrt(x.var((0, 2), keepdims=True) + 1e-5)
    return standard * scale[:, None] + shift[:, None]


class Model:
    """Two layers, so that one backward exchange depends on another."""

    def __init__(self, name):
        self.weights = [pytensor.shared(sample(k, (CHANNELS, CHANNELS))) for k in range(2)]
        self.norms = [par.BatchNorm(CHANNELS, over=over(name)) for _ in range(2)]
        self.params = self.weights + [p for norm in self.norms for p in norm.parameters]
        self.name = name

    def summed_loss(self, x, serial=False):
        for weight, norm in zip(self.weights, self.norms, strict=True):
            x = (weight[:, :, None] * x[:, None]).sum(2)
            x = pt.sin(serial_norm(x, *norm.parameters) if serial else norm(x)) + 1
        return (x**3).sum()

    def serial_gradients(self):
        batches = [np.concatenate([rows_of(r) for r in ranks]) for ranks in TOGETHER[self.name]]
        total = sum(self.summed_loss(x, serial=True) for x in batches if len(x))
        return run([], pytensor.grad(total / sum(map(len, batches)), self.params), mode=PLAIN)


@pytest.mark.parametrize("name", TOGETHER)
def test_gradients_of_uneven_and_empty_batches(name, mode):
    model, x = Model(name), pt.dtensor3()
    own = pytensor.grad(model.summed_loss(x) / x.shape[0], model.params)
    means, _ = tr.average_gradients(own, weight=x.shape[0])
    found = run([x], [*means, own[0]], rows_of(R), mode=mode)
    for gradient, wanted in zip(found, model.serial_gradients(), strict=False):
        np.testing.assert_allclose(gradient, wanted, atol=1e-9)


def test_accumulated_gradients():
    model, x = Model("all"), pt.dtensor3()
    accumulator = tr.Accumulator(model.params)
    own = pytensor.grad(model.summed_loss(x) / x.shape[0], model.params)
    pytensor.function([x], [], updates=accumulator.add(own, x.shape[0]), mode=PLAIN)(rows_of(R))
    found = run([], accumulator.average()[0], mode=PLAIN)
    for gradient, wanted in zip(found, model.serial_gradients(), strict=True):
        np.testing.assert_allclose(gradient, wanted, atol=1e-9)


def test_a_weight_on_a_higher_derivative_is_warned_of():
    model, x = Model("all"), pt.dtensor3()
    penalty = (pytensor.grad(model.summed_loss(x), x) ** 2).sum()
    with pytest.warns(UserWarning, match="Leave the weight out"):
        tr.average_gradients(pytensor.grad(penalty, model.weights), weight=x.shape[0])


@pytest.mark.parametrize("name", TOGETHER)
def test_running_statistics_are_right_and_saved(name, tmp_path):
    layer, x = par.BatchNorm(CHANNELS, over=over(name)), pt.dtensor3()
    pytensor.function([x], layer(x), updates=layer.updates, mode=PLAIN)(rows_of(R))
    checkpoint = tr.Checkpoint(tmp_path / "run.npz", statistics=layer.updates)
    checkpoint.save()
    layer.mean.set_value(np.full(CHANNELS, np.nan))
    checkpoint.load()
    (ranks,) = (ranks for ranks in TOGETHER[name] if R in ranks)
    batch = np.concatenate([rows_of(rank) for rank in ranks])
    mean = batch.mean((0, 2)) / 10 if len(batch) else np.zeros(CHANNELS)
    variance = 0.9 + batch.var((0, 2), ddof=1) / 10 if len(batch) else np.ones(CHANNELS)
    assert_same(layer.mean.get_value(), mean)
    assert_same(layer.variance.get_value(), variance)


@pytest.mark.parametrize("name", [*TOGETHER, "distributed"])
def test_every_rank_empty(name, mode):
    x = pt.dmatrix()
    if name == "distributed":
        layer = par.BatchNorm(2)
        y = layer(par.from_block(x, par.Partition((N, 1))))
    else:
        layer = par.BatchNorm(2, over=over(name))
        y = layer(x)
    gradients = pytensor.grad((y**2).sum(), layer.parameters)
    step = pytensor.function([x], gradients, updates=layer.updates, mode=mode)
    step(np.ones((3, 2)))
    before = layer.mean.get_value(), layer.variance.get_value()
    np.testing.assert_allclose(before, [[0.1, 0.1], [0.9, 0.9]])
    np.testing.assert_array_equal(step(np.zeros((0, 2))), np.zeros((2, 2)))
    np.testing.assert_array_equal((layer.mean.get_value(), layer.variance.get_value()), before)


def test_a_mean_that_dwarfs_the_spread():
    x, whole = pt.dmatrix(), sample(0, (2 * N, 2))
    found = run([x], par.batch_norm(x, over="all"), whole[2 * R : 2 * R + 2] + 1e8)
    wanted = (whole - whole.mean(0)) / np.sqrt(whole.var(0) + 1e-5)
    np.testing.assert_allclose(found, wanted[2 * R : 2 * R + 2], atol=1e-6)


def test_more_entries_than_float16_can_count():
    x = pt.matrix(dtype="float16")
    found = run([x], par.batch_norm(x), np.tile(np.float16([[1], [3]]), (40_000, 1)), mode=PLAIN)
    np.testing.assert_allclose(found[:2], [[-1], [1]], atol=1e-3)


@pytest.mark.parametrize(("name", "least_saving"), [("rank", 40), ("all", 20)])
def test_compression_keeps_its_savings(name, least_saving):
    def bytes_sent(compressor):
        x, weight = pt.dmatrix(), pytensor.shared(sample(0, (2000, 8)))
        layer = par.BatchNorm(8, over=name)
        own = pytensor.grad((layer(x @ weight) ** 3).mean(), [weight, *layer.parameters])
        means, updates = tr.average_gradients(own, compressor)
        step = pytensor.function([x], means, updates=updates + layer.updates, mode=PLAIN)
        step(sample(R, (4, 2000)))
        WORKER.counters(reset=True)
        step(sample(R, (4, 2000)))
        return sum(traffic.bytes for traffic in WORKER.counters().values())

    assert bytes_sent(None) > least_saving * bytes_sent(tr.TopK(0.01)) > 0


def test_bad_arguments():
    with pytest.raises(ValueError, match='over must be "rank", "all"'):
        par.BatchNorm(2, over=[0, LAST])
    with pytest.raises(ValueError, match="this rank's own rows"):
        par.batch_norm(par.split(np.ones((N, 2)), par.Partition((N, 1))), over="all")


def test_in_a_serial_graph_that_is_sharded():
    layer, x, whole = par.BatchNorm(CHANNELS), pt.dtensor3(), sample(0, (5, CHANNELS, 2))
    step = sharding.function([x], layer(x), updates=layer.updates, shard={x: 0}, mode=PLAIN)
    mean, variance = whole.mean((0, 2), keepdims=True), whole.var((0, 2), keepdims=True)
    assert_same(step(whole), (whole - mean) / np.sqrt(variance + 1e-5))
    assert_same(layer.mean.get_value(), mean.ravel() / 10)
