"""Training steps under JAX hold no Python callback, and give what the Numba kernels give."""

import pickle

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

import convnet
import networks
from channel import PlatoonError
from linkers import PYTHON
from lowering import assert_no_python_callback
from oracle import WORKER, N, R, assert_same, sample
from platoon_ops import parallel
from platoon_ops import training as tr
from platoon_ops.training import global_dynamics

jax = pytest.importorskip("jax")

pytestmark = [pytest.mark.world(2, linkers=["jax"]), pytest.mark.extended]


class RandomSign(tr.Compressor):
    """A user's compressor, which reads both the random numbers and the length."""

    def compress(self, vector, uniform):
        return [vector + uniform - 0.5 > 0, abs(vector).sum()]

    def decompress(self, message, length):
        return pt.switch(message[0], message[1], -message[1]) / length * pt.ones(length)


COMPRESSORS = {
    "top-k": lambda **o: tr.TopK(0.1, **o),
    "random-k": lambda **o: tr.RandomK(0.3, **o),
    "threshold": lambda **o: tr.Threshold(0.05, capacity=0.2, **o),
    "adaptive": lambda **o: tr.AdaptiveThreshold(capacity=0.1, **o),
    "terngrad": tr.TernGrad,
    "qsgd": lambda **o: tr.QSGD(7, seed=-(2**40) - 5, **o),
    "float16": tr.Float16,
    "powersgd": lambda **o: tr.PowerSGD(2),
    "own": RandomSign,
}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture
def without_64_bits():
    """JAX as PyTensor sets it up with ``floatX=float32``, which is usual on a GPU."""
    import pytensor.link.jax.dispatch  # noqa: F401 (importing it sets the flag)

    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", False)
    yield
    jax.config.update("jax_enable_x64", before)


@pytest.fixture
def compilations():
    """A list that grows by one whenever XLA compiles a PyTensor function."""
    names = []

    def note(event, duration, fun_name="", **_):
        if event.endswith("backend_compile_duration") and "jax_funcified_fgraph" in fun_name:
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(note)
    yield names
    jax.monitoring.unregister_event_duration_listener(note)


def averaging(compressor, shapes, dtype="float32"):
    inputs = [pt.tensor(shape=shape, dtype=dtype) for shape in shapes]
    return inputs, *tr.average_gradients(inputs, compressor)


def compiled(inputs, outputs, updates, mode):
    return pytensor.function(inputs, outputs, updates=updates, mode=mode)


def gradients(shapes, step):
    return [sample(R, shape, seed=step).astype("float32") for shape in shapes]


def assert_same_state(ours, theirs, tolerance):
    for (variable, _), (wanted, _) in zip(ours, theirs, strict=True):
        assert_same(variable.get_value(), wanted.get_value(), tolerance)


@pytest.mark.filterwarnings("ignore:Explicitly requested dtype")
@pytest.mark.parametrize("granularity", ["layerwise", slow("entire-model")])
@pytest.mark.parametrize("name", COMPRESSORS)
def test_compressor(name, granularity, mode, without_64_bits, compilations):
    """The matrix's type does not tell its shape, so the first call has to size its state."""
    types, shapes = [(None, None), (5,)], [(12, 9), (5,)]
    ours, theirs = (averaging(COMPRESSORS[name](granularity=granularity), types) for _ in range(2))
    function, reference = compiled(*ours, mode), compiled(*theirs, PYTHON)
    for step in range(3):
        arrays = gradients(shapes, step)
        for mean, wanted in zip(function(*arrays), reference(*arrays), strict=True):
            assert_same(mean, wanted, 1e-5)
            WORKER.assert_replicated(np.asarray(mean))
    assert_same_state(ours[2], theirs[2], 1e-5)
    assert len(compilations) == 1
    assert_no_python_callback(function, *arrays)


def test_resnet9_with_all_compressors_at_once(mode):
    """One graph has them all, because XLA takes long to compile the network."""

    def all_means(grads):
        means, updates = [], []
        for make in COMPRESSORS.values():
            mean, state = tr.average_gradients(grads, make(granularity="entire-model"))
            means.append(pt.concatenate([each.ravel() for each in mean]))
            updates += state
        return means, updates

    network = networks.ResNet9(channels=1, side=8, width=1, seed=0)
    inputs, (loss, _), _ = convnet.scores(network, learning=True)
    grads = pytensor.grad(loss / 8, network.params)
    # Fewer tensors make a smaller graph. These filters are the two ends of the backward pass.
    grads = [grads[0], grads[-4]]
    (means, ours), stand_ins = all_means(grads), [grad.type() for grad in grads]
    step = compiled(inputs, [*grads, *means], ours, mode)
    wanted_means, theirs = all_means(stand_ins)
    reference = compiled(stand_ins, wanted_means, theirs, PYTHON)
    for number in range(2):
        batch = sample(R, (8, 1, 8, 8), seed=number).astype("float32"), np.arange(8)
        first, last, *results = map(np.array, step(*batch))
        assert first.any() and last.any()
        assert_same(results, reference(first, last), 1e-5)
    assert_no_python_callback(step, *batch)


@pytest.mark.slow
@pytest.mark.parametrize("name", [None, *COMPRESSORS])
def test_the_resnet9_step_of_the_example(name, mode):
    def step_and_state(mode):
        network = networks.ResNet9(channels=1, side=8, width=2, seed=0)
        with pytensor.config.change_flags(mode=mode):
            return convnet.compile_step(network, name and COMPRESSORS[name]())

    (step, ours), (reference, theirs) = step_and_state(mode), step_and_state(PYTHON)
    rows = 8 + R
    for number in range(2):
        batch = sample(R, (rows, 1, 8, 8), seed=number), np.arange(rows), 0.01
        assert_same(step(*batch)[0], reference(*batch)[0], 1e-4)
    assert_same_state(ours, theirs, 1e-3)
    assert_no_python_callback(step, *batch)


@pytest.mark.parametrize("compressor", [tr.Threshold(1), tr.AdaptiveThreshold()])
def test_a_threshold_needs_a_capacity(compressor, mode):
    with pytest.raises(PlatoonError, match="Pass capacity="):
        compiled(*averaging(compressor, [(3,)]), mode)


@pytest.mark.parametrize("name", ["powersgd", slow("random-k")])
def test_a_run_resumes_under_another_linker(name, mode, tmp_path):
    shapes = [(12, 9), (2, 2)]
    ours, theirs = (averaging(COMPRESSORS[name](), shapes) for _ in range(2))
    functions = [compiled(*ours, mode), compiled(*theirs, PYTHON)]
    checkpoints = [tr.Checkpoint(tmp_path / "run.npz", state=each[2]) for each in (ours, theirs)]
    for leader in (0, 1):
        functions[leader](*gradients(shapes, leader))
        checkpoints[leader].save()
        assert checkpoints[1 - leader].load()
        means, wanted = (function(*gradients(shapes, 2)) for function in functions)
        assert_same(means[0], wanted[0], 1e-5)


def test_a_pickled_function(mode):
    function = compiled(*averaging(tr.TopK(0.5), [(None,)]), mode)
    copy = pickle.loads(pickle.dumps(function))
    assert_same(copy([1, -3])[0], [0, -3])
    assert_same(copy([1, 1])[0], [2, 0])
    assert_no_python_callback(copy, [1, 1])


@pytest.mark.parametrize("overlap", [slow(False), True])
def test_the_rest_of_a_step(overlap, mode):
    """Batch norm, dropout, accumulation, weights, buckets, clipping and a schedule."""

    def run(mode):
        x, count = pt.dmatrix("x"), pytensor.shared(0)
        norm, w = parallel.BatchNorm(3, over="all"), pytensor.shared(sample(0, (3, 2)))
        params = [w, *norm.parameters]
        accumulator = tr.Accumulator(params)
        grads = pytensor.grad((pt.tanh(norm(x) @ w) ** 2).mean(), params)
        add = compiled([x], [], accumulator.add(grads, x.shape[0]) + norm.updates, mode)
        grads, updates = accumulator.average(overlap=overlap)
        grads, size = tr.clip_by_global_norm(grads, params, 0.01)
        rate = tr.PiecewiseLinear([0, 4], [1, 0])(count)
        updates += [(p, p - rate * g) for p, g in zip(params, grads, strict=True)]
        _, noise = pt.random.normal(rng=tr.rank_generator(0, count), return_next_rng=True)
        apply = compiled([], [size, noise], [*updates, (count, count + 1)], mode)
        for number in range(2):
            add(sample(R, (4 + R, 3), seed=number))
            assert apply()[0] > 0.01
        return add, apply, [variable.get_value() for variable in (*params, norm.variance)]

    add, apply, values = run(mode)
    for value, wanted in zip(values, run(PYTHON)[2], strict=True):
        assert_same(value, wanted, 1e-10)
    assert_no_python_callback(add, np.zeros((4 + R, 3)))
    assert_no_python_callback(apply)


def test_a_rule(mode, monkeypatch):
    functions, compile_ = [], pytensor.function

    def recording(*args, **options):
        functions.append(compile_(*args, mode=mode, **options))
        return functions[-1]

    monkeypatch.setattr(pytensor, "function", recording)
    local, central = pytensor.shared(np.full(2, R + 1.0)), pytensor.shared(np.zeros(2))
    rule = global_dynamics.EASGD()
    rule.make_rule(local, central, alpha=0.5)
    rule()
    assert_same(central.get_value(), np.full(2, N * (N + 1) / 4))
    assert_no_python_callback(*functions)
