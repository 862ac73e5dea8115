"""Averaging gradients: each compressor against a NumPy statement of its formula."""

import os

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

from linkers import PYTHON
from oracle import LAST, WORKER, N, R, assert_same, sample
from platoon_ops import training as tr
from platoon_ops.training._compression import numba_packed

pytestmark = [
    pytest.mark.world(1),
    pytest.mark.world(2),
    pytest.mark.world(2, linkers=["jax"], marks=pytest.mark.extended),
    pytest.mark.world(3, stand_in=True, linkers=["jax"], marks=pytest.mark.extended),
]


class Sign(tr.Compressor):
    def compress(self, vector, uniform):
        return [vector > 0, abs(vector).mean()]

    def decompress(self, message, length):
        return pt.switch(message[0], message[1], -message[1])


def top(g, fraction):
    kept = np.argsort(-abs(g), kind="stable")[: max(1, int(fraction * g.size))]
    return g * np.isin(np.arange(g.size), kept)


#: name: (maker, what a vector becomes)
EXACT = {
    "top-k": (lambda **o: tr.TopK(0.01, **o), lambda g: top(g, 0.01)),
    "top-k, dense": (lambda **o: tr.TopK(0.95, **o), lambda g: top(g, 0.95)),
    "threshold": (lambda **o: tr.Threshold(1.5, **o), lambda g: g * (abs(g) >= 1.5)),
    "adaptive": (tr.AdaptiveThreshold, lambda g: g * (abs(g) >= abs(g).max() / 2)),
    # Of the matrix, more entries pass than fit. Of the vector, at most one goes.
    "threshold, full": (
        lambda **o: tr.Threshold(1.5, capacity=0.05, **o),
        lambda g: top(g, 0.05) * (abs(g) >= 1.5),
    ),
    "adaptive, with room": (
        lambda **o: tr.AdaptiveThreshold(capacity=0.5, **o),
        lambda g: top(g, 0.5) * (abs(g) >= abs(g).max() / 2),
    ),
    "own": (Sign, lambda g: np.where(g > 0, 1, -1) * abs(g).mean()),
}
RANDOM = {
    "random-k": lambda **o: tr.RandomK(0.25, scaled=True, **o),
    "terngrad": tr.TernGrad,
    "qsgd": lambda **o: tr.QSGD(3, **o),
}
ALL = {name: make for name, (make, _) in EXACT.items()} | RANDOM
ALL |= {"float16": tr.Float16, "powersgd": tr.PowerSGD}
SHAPES = [(150, 200), (7,), ()]


def averager(compressor, shapes=SHAPES, mode=PYTHON, dtype="float64", **options):
    inputs = [pt.tensor(shape=(None,) * len(shape), dtype=dtype) for shape in shapes]
    means, updates = tr.average_gradients(inputs, compressor, **options)
    function = pytensor.function(inputs, means, updates=updates, mode=mode)
    return function, [variable for variable, _ in updates if "residual" in variable.name]


def gradients(rank, step=0):
    return [sample(rank, shape, seed=step) for shape in SHAPES]


def joined(arrays):
    return np.concatenate([np.ravel(array) for array in arrays])


def bytes_sent(function, *arrays):
    WORKER.counters(reset=True)
    function(*arrays)
    return sum(traffic.bytes for traffic in WORKER.counters().values())


@pytest.mark.parametrize("granularity", ["layerwise", "entire-model"])
@pytest.mark.parametrize("name", EXACT)
def test_formula(name, granularity):
    make, formula = EXACT[name]
    results = averager(make(granularity=granularity))[0](*gradients(R))
    parts = [
        [joined(gradients(r))] if granularity != "layerwise" else gradients(r) for r in range(N)
    ]
    wanted = np.mean([joined(formula(np.ravel(g)) for g in part) for part in parts], axis=0)
    assert [result.shape for result in results] == SHAPES
    assert_same(joined(results), wanted)


def test_float16_and_powersgd_formulas():
    halves = [(sample(r, 500).astype("float32") / N).astype("float16") for r in range(N)]
    (result,) = averager(tr.Float16(), [(500,)])[0](sample(R, 500))
    assert (result == result.astype("float16")).all()
    assert_same(result, np.sum(halves, axis=0, dtype=float), 2e-3)

    x = pt.dmatrix()
    (mean,), updates = tr.average_gradients([x], tr.PowerSGD(2, error_feedback=False))
    basis = sample(0, (2, 30))
    updates[0][0].set_value(basis)
    matrix = np.mean([sample(r, (20, 30)) for r in range(N)], axis=0)
    factor = np.linalg.qr(matrix @ basis.T)[0]
    assert_same(mean.eval({x: sample(R, (20, 30))}, mode=PYTHON), factor @ factor.T @ matrix)


@pytest.mark.parametrize("name", RANDOM)
def test_random_methods_are_unbiased_and_keep_to_their_values(name):
    g, draws = sample(0, 40), 1500
    alone = averager(RANDOM[name](), [(40,)], group=WORKER.group([R]))[0]
    results = np.array([alone(g)[0] for _ in range(draws)])
    step = {"random-k": 4 * abs(g), "terngrad": abs(g).max(), "qsgd": np.linalg.norm(g) / 3}[name]
    levels, exact = results * np.sign(g) / step, abs(g) / step
    assert_same(levels, np.clip(levels.round(), np.floor(exact), np.ceil(exact)), 1e-9)
    error = np.sqrt(exact % 1 * (1 - exact % 1) / draws) + 1e-3
    assert (abs(levels.mean(0) - exact) < 5 * error).all()
    assert name != "random-k" or ((results != 0).sum(1) == 10).all()
    assert len({row.tobytes() for row in WORKER.all_gather(results[:5])}) == N
    again = averager(RANDOM[name](), [(40,)], group=WORKER.group([R]))[0]
    assert_same(again(g)[0], results[0])


@pytest.mark.parametrize("name", ALL)
def test_error_feedback_loses_nothing(name):
    function, residuals = averager(ALL[name](error_feedback=True), SHAPES[:1])
    steps = [sample(R, SHAPES[0], seed=step) for step in range(20 if name not in RANDOM else 3)]
    sent = sum(function(g)[0] for g in steps)
    owed = WORKER.all_reduce(sum(steps) - residuals[0].get_value().reshape(SHAPES[0]), "mean")
    assert_same(sent, owed, 2e-2 if name == "float16" else 1e-7)


@pytest.mark.parametrize("name", ALL)
def test_zeros_and_what_is_not_finite(name):
    function = averager(ALL[name]())[0]
    assert not joined(function(*(0 * g for g in gradients(R)))).any()
    for bad in (np.inf, np.nan):
        arrays = gradients(R)
        for array in arrays if R == LAST else ():
            array.flat[-1] = bad
        assert not any(np.isfinite(result).all() for result in function(*arrays))


@pytest.mark.parametrize("name", ALL)
def test_error_feedback_recovers_from_what_is_not_finite(name):
    function = averager(ALL[name](error_feedback=True), [(20, 30)])[0]
    g = sample(R, (20, 30))
    for bad in (np.inf, np.nan):
        spoilt = np.where(g > -1, bad, g) if R == LAST else g  # More than a sparse packet takes.
        assert not np.isfinite(function(spoilt)[0]).all()
        assert np.isfinite(function(g)[0]).all()


@pytest.mark.world(3)
def test_float16_near_the_top_of_the_range():
    function = averager(tr.Float16(), [(3,)])[0]
    for _ in range(3):
        assert_same(function([65504, -65504, 60000])[0], [65504, -65504, 60000], 1e-3)


def test_nothing_passes_the_threshold():
    function, (residual,) = averager(tr.Threshold(5), [(3,)])
    assert function([1, 2, 6 * (R == 0)])[0].tolist() == [0, 0, 6 / N]
    assert not function([1, 1, 1])[0].any()
    assert residual.get_value().tolist() == [2, 3, 1]


@pytest.mark.parametrize(
    ("compressor", "factor"),
    [
        (tr.TopK(0.01), 60),
        (tr.TopK(0.9), 0.999),
        (tr.Threshold(0, capacity=0.01), 60),
        (tr.TernGrad(), 15.9),
        (tr.QSGD(), 3.5),
        (tr.Float16(), 2),
        (tr.PowerSGD(), 42),
    ],
)
@pytest.mark.min_ranks(2)
def test_bytes(compressor, factor):
    g = sample(R, SHAPES[0]).astype("float32")
    assert g.nbytes / bytes_sent(averager(compressor, SHAPES[:1], dtype="float32")[0], g) >= factor


@pytest.mark.parametrize("capacity", [0, -1, 100, np.nan])
def test_a_capacity_is_a_fraction(capacity):
    with pytest.raises(ValueError, match="capacity must be above 0 and at most 1"):
        tr.Threshold(1, capacity=capacity)
    with pytest.raises(ValueError, match="capacity must be above 0 and at most 1"):
        tr.AdaptiveThreshold(capacity=capacity)


@pytest.mark.parametrize("seed", [0, -1, 2**31, -(2**40) - 5, 2**63 - 1])
def test_a_seed_gives_the_stream_that_pickled_graphs_have(seed):
    """Their keys hold the seed whole, and today's hold it in two halves."""

    class Noise(tr.Compressor):
        def compress(self, vector, uniform):
            return [uniform]

        def decompress(self, message, length):
            return message[0]

    like = np.zeros(5)
    streams = [numba_packed.uniform(like, np.array([0, r, 0, seed])) for r in range(N)]
    assert_same(averager(Noise(seed=seed), [(5,)])[0](like)[0], np.mean(streams, axis=0))


@pytest.mark.parametrize("name", ["top-k", "powersgd"])
def test_state_that_was_saved_empty_loads_into_state_of_a_known_size(name, tmp_path):
    def build(shape):
        x = pt.tensor(shape=shape)
        means, updates = tr.average_gradients([x], ALL[name]())
        function = pytensor.function([x], means[0], updates=updates, mode=PYTHON)
        sizes = [variable.get_value().size for variable, _ in updates if variable.ndim]
        return function, sizes, tr.Checkpoint(tmp_path / "run.npz", state=updates)

    (plain, no_sizes, saved), (sized, sizes, loaded) = build((None, None)), build((20, 30))
    assert all(sizes) and not any(no_sizes)
    g = sample(R, (20, 30))
    saved.save()
    first = sized(g)
    assert loaded.load()
    assert_same(sized(g), first)
    assert_same(plain(g), first)


@pytest.mark.world(2, linkers=["numba"], marks=pytest.mark.slow)
def test_under_each_linker(mode):
    makers = [ALL[name] for name in ("top-k", "float16", "threshold, full")]
    if mode == "JAX":
        makers += [tr.TernGrad, tr.PowerSGD]
    for make in makers:
        ours, plain = (averager(make(), SHAPES[:1], mode=each)[0] for each in (mode, PYTHON))
        # NCCL adds in an order of its own, which shows in float16's last place.
        is_reordered = N > 2 and os.environ.get("PLATOON_GPU_TRANSPORT") == "nccl"
        tolerance = 2e-3 if is_reordered and make is ALL["float16"] else 1e-12
        for step in range(2):
            g = gradients(R, step)[0]
            assert_same(ours(g)[0], plain(g)[0], tolerance)


@pytest.mark.parametrize("overlap", [False, True])
def test_weights_buckets_and_mixed_dtypes(overlap):
    inputs, weight = [pt.fmatrix(), pt.dvector(), pt.fscalar(), pt.dmatrix()], pt.lscalar()
    means, _ = tr.average_gradients(inputs, weight=weight, overlap=overlap)
    values = [[sample(r, (3,) * x.ndim).astype(x.dtype) for x in inputs] for r in range(N)]
    rows = [r + 2 if r != 1 else 0 for r in range(N)]
    mine = [value if rows[R] else value * np.nan for value in values[R]]
    results = pytensor.function([*inputs, weight], means, mode=PYTHON)(*mine, rows[R])
    for result, each in zip(results, zip(*values, strict=True), strict=True):
        assert result.dtype == each[0].dtype
        assert_same(result, np.average(each, axis=0, weights=rows), 1e-6)


def test_accumulation_sends_nothing():
    x, rows = pt.dvector(), pt.lscalar()
    accumulator = tr.Accumulator([pytensor.shared(np.zeros(2))])
    add = pytensor.function([x, rows], [], updates=accumulator.add([x], rows), mode=PYTHON)
    means, updates = accumulator.average()
    finish = pytensor.function([], means, updates=updates, mode=PYTHON)
    for _ in range(2):
        assert bytes_sent(add, [R, 1], 1) == bytes_sent(add, [0, 5], 3) == 0
        assert_same(finish()[0], [(N - 1) / 8, 4])
