"""``map``, norms and losses against the serial graph, and the exchanges that they take."""

import warnings

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

from grids import random_partition, uneven_slices, variable
from linkers import PLAIN, run
from oracle import LAST, WORKER, N, R, assert_same, sample
from platoon_ops import parallel as par
from platoon_ops import sharding
from platoon_ops import training as tr

pytestmark = [
    pytest.mark.world(2),
    pytest.mark.world(5, marks=pytest.mark.extended),
    pytest.mark.world(6, marks=pytest.mark.extended),
    pytest.mark.filterwarnings("ignore:Every rank repeats"),
]

ROWS, COLUMNS = par.Partition((N, 1)), par.Partition((1, N))
ON_LAST = par.Partition((1, 1), [LAST])
#: Among 6 ranks its idle ones fill a third row. Among 5 they fill none.
SQUARE = par.Partition((2, 2), [3, 1, 0, 2]) if N >= 4 else COLUMNS
WHOLE = sample(0, (5, 4))


def layouts(x):
    """The same tensor on all ranks, on some, and in copies."""
    copies = par.broadcast(par.split(x, ON_LAST), ROWS)
    return [*(par.split(x, partition) for partition in (ROWS, ON_LAST, SQUARE)), copies]


def exchanges(inputs, outputs, *values):
    """The most exchanges with data that any rank makes in a function's second call."""
    function = pytensor.function(inputs, outputs, mode=PLAIN)
    function(*values)
    WORKER.counters(reset=True)
    function(*values)
    count = sum(each.calls for each in WORKER.counters().values() if each.bytes)
    return WORKER.all_reduce(count, "max")


def derivatives(y, inputs):
    y = par.assemble(y) if isinstance(y, par.DistributedTensor) else y
    weights = pt.arange(1, y.size + 1).reshape(y.shape, ndim=y.ndim)
    return [y, *pytensor.grad(pt.sin(y * weights).sum(), inputs, disconnected_inputs="ignore")]


@pytest.mark.parametrize(
    "text",
    [
        "pt.special.softmax(z, axis=0)", "pt.cumsum(z, 1) * w.sum()", "z - z.mean(0)", "z / z.size",
        "pt.tanh(z * w)", "z * np.arange(4)", "z[::-1] * w", "z[1:] @ w", "(z * w).sum()",
        "z.T @ z", "z[:, :, None] * w", "pt.ones(z.shape) * w", "pt.sort(z, 0)",
        "z * w[:, None, None]",
    ],
)  # fmt: skip
def test_map_gives_the_serial_result(text):
    x, w = variable(WHOLE, static=len(text) % 2), pt.dvector()
    function = eval(f"lambda z: {text}", {"np": np, "pt": pt, "w": w})
    values = WHOLE, sample(1, 4)
    wanted = run([x, w], derivatives(function(x), [x, w]), *values, mode=PLAIN)
    for d in layouts(x):
        found = run([x, w], derivatives(d.map(function), [x, w]), *values, mode=PLAIN)
        for pair in zip(found, wanted, strict=True):
            assert_same(*pair, 1e-10)


def test_map_with_operands_and_a_reduction_from_outside():
    def function(z, row, column):
        return pt.maximum(z, row) * column[:, None] - mean

    column = sample(2, 5)
    for d in layouts(WHOLE):
        mean = d.mean()
        y = d.map(function, par.split(WHOLE[0], par.Partition(N)), column)
        found = run([], [par.assemble(y), par.assemble(pytensor.grad(y.sum(), d))], mode=PLAIN)
        assert_same(found[0], np.maximum(WHOLE, WHOLE[0]) * column[:, None] - WHOLE.mean())
        assert_same(found[1][1:], ((WHOLE[0] < WHOLE) * column[:, None] - 1)[1:])


def test_map_keeps_the_blocks_and_an_elementwise_one_sends_nothing():
    x, a = pt.dmatrix(), pt.dscalar()
    for seed in range(3):
        rng = np.random.default_rng(seed)
        partition = random_partition(rng, 2)
        own = uneven_slices(rng, WHOLE.shape, partition)
        d = par.from_block(x, partition)
        y = d.map(lambda z: z.cumsum(0))
        assert y.partition == partition
        assert_same(run([x], y.local, WHOLE[own], mode=PLAIN), WHOLE.cumsum(0)[own])
    for d in layouts(x):
        y = d.map(lambda z, row: pt.switch(z > row, a * z, 0), x[0])
        assert y.partition == d.partition
        assert exchanges([x, a], y.local, WHOLE, 2) == exchanges([x], d.local, WHOLE)


@pytest.mark.parametrize("draw", ["z * s.normal(size=z.shape)", "s.normal(z / 2)"])
def test_map_makes_the_serial_draws(draw):
    def two_calls(apply):
        stream = pt.random.RandomStream(3)
        y = apply(eval(f"lambda z: {draw}", {"s": stream}))
        function = pytensor.function([x], y, mode=PLAIN)
        return np.stack([function(WHOLE), function(WHOLE)])

    x = pt.dmatrix()
    wanted = two_calls(lambda function: function(x))
    assert not np.allclose(*wanted)
    for d in layouts(x):
        assert_same(two_calls(lambda function, d=d: par.assemble(d.map(function))), wanted)


@pytest.mark.parametrize("draw", ["z * s.normal(size=z.shape)", "s.normal(z / 2)"])
def test_map_takes_a_seed_for_each_rank(draw):
    def function(seed):
        return eval(f"lambda z: {draw}", {"s": pt.random.RandomStream(seed)})

    x = pt.dmatrix()
    wanted = run([x], function(R)(x), WHOLE, mode=PLAIN)
    for partition in (ROWS, COLUMNS):
        found = run([x], par.split(x, partition).map(function(R)).local, WHOLE, mode=PLAIN)
        assert_same(found, wanted[partition.block(WHOLE.shape)])


def test_a_draw_of_the_whole_shape_from_outside():
    x, generator = pt.dmatrix(), pytensor.shared(np.random.default_rng(3))
    for d in layouts(x):
        noise = pt.random.normal.make_node(generator, d.shape, 0.0, 1.0).outputs[1]
        found = run([x], par.assemble(d * noise), WHOLE, mode=PLAIN)
        assert_same(found, WHOLE * np.random.default_rng(3).normal(size=WHOLE.shape))


def test_like_warns_of_a_draw_that_every_block_may_repeat():
    def count_warnings(block):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            d.like(block)
        assert all("with one seed" in str(x.message) and x.filename == __file__ for x in caught)
        return WORKER.all_reduce(len(caught))

    d, stream = par.split(pt.dmatrix(), ROWS), pt.random.RandomStream(3)
    assert count_warnings(d.local * stream.bernoulli(0.5, size=d.local.shape)) == 1
    assert count_warnings(stream.normal(d.local)) == 1
    assert count_warnings(d.local * stream.normal(size=4)) == 0  # All rows share it.
    assert count_warnings(d.map(lambda z: z * stream.normal(size=z.shape)).local) == 0
    assert count_warnings((d * stream.normal(size=d.shape)).local) == 0
    own = stream.normal(d.local)
    tr.per_rank(own.owner.inputs[0])
    assert count_warnings(own) == 0


@pytest.mark.parametrize("static", [False, True])
def test_a_distributed_operand_is_broadcast(static):
    x, row = variable(WHOLE, static), WHOLE[:1]
    column, stack = par.split(x[:, 0], par.Partition(N))[:, None], sample(1, (2, 5, 4))
    results = [
        column * par.split(row, COLUMNS),
        x / column,
        par.split(x, SQUARE) - stack,
        par.split(row, ROWS).map(pt.maximum, x),
    ]
    serial = [x[:, 0, None] * row, x / x[:, 0, None], x - stack, pt.maximum(row, x)]
    for y, expected in zip(results, serial, strict=True):
        found, wanted = (run([x], derivatives(z, [x]), WHOLE, mode=PLAIN) for z in (y, expected))
        for pair in zip(found, wanted, strict=True):
            assert_same(*pair, 1e-10)


@pytest.mark.parametrize("value", [np.float16([60000, 50000, 40000]), np.complex64([1, 2j])])
def test_a_mean_keeps_its_dtype(value):
    x = variable(value, static=False)
    mean = run([x], par.split(x, par.Partition(N)).mean(), value, mode=PLAIN)
    assert (mean.dtype, mean) == (value.dtype, value.mean())


def test_idle_ranks_stay_idle():
    x = pt.dmatrix()
    for partition in (ON_LAST, par.Partition((N - 1, 1))):
        y = par.split(x, partition).cumsum(1) @ WHOLE.T
        assert y.partition == partition
        assert exchanges([x], y.local, WHOLE) == 0
        assert_same(run([x], par.assemble(y), WHOLE, mode=PLAIN), WHOLE.cumsum(1) @ WHOLE.T)


@pytest.mark.world(2, linkers=["numba", "jax"], marks=pytest.mark.extended)
def test_idle_ranks_under_each_linker(mode):
    x = variable(WHOLE, static=mode == "JAX")
    y = par.split(x, ON_LAST).map(lambda z: z.cumsum(0))
    found = run([x], [par.assemble(y), pytensor.grad(y.sum(), x)], WHOLE, mode=mode)
    assert_same(found[0], WHOLE.cumsum(0))
    assert_same(found[1], np.ones_like(WHOLE).cumsum(0)[::-1])


@pytest.mark.parametrize("shape", [(5, 4), (1, 4), (5, 1)])
def test_cross_entropy(shape):
    z = sample(0, shape)
    x, labels = variable(z, static=True), np.arange(len(z)) % shape[1]
    softmax = np.exp(z) / np.exp(z).sum(1, keepdims=True)
    is_label = np.eye(shape[1], dtype=bool)[labels]
    for d in layouts(x):
        loss = par.cross_entropy(d, labels)
        value, slope = run([x], [loss, pytensor.grad(loss, x)], z, mode=PLAIN)
        assert_same(value, -np.log(softmax[is_label]).mean())
        assert_same(slope, (softmax - is_label) / len(z))
    for partition, most in [(ROWS, 1), (ON_LAST, 1), (SQUARE, 3)]:
        assert exchanges([x], par.cross_entropy(par.split(x, partition), labels), z) <= most


@pytest.mark.parametrize(
    "value",
    [np.array([3j, 4j, 1 - 2j]), np.complex64([1, 1j]), np.uint8([200] * 4), np.int8([-128, 99]),
     np.array([True, True, False]), np.float32([3, 4])],
    ids=lambda value: str(value.dtype),
)  # fmt: skip
def test_dot_and_norm_of_any_dtype(value):
    x = variable(value, static=False)
    wide = value.astype(value.sum().dtype)
    for d in (par.split(x, par.Partition(N)), x):
        norm, dot = run([x], [par.norm(d), par.dot(d, x)], value, mode=PLAIN)
        assert (norm.dtype, dot.dtype) == (np.linalg.norm(value).dtype, wide.dtype)
        assert_same(norm, np.linalg.norm(value), 1e-6)
        assert_same(dot, wide @ wide, 1e-6)


def test_a_norm_of_a_list_and_a_sum_are_one_exchange_each():
    tensors = [par.shared(WHOLE, partition) for partition in (ROWS, COLUMNS, ON_LAST, SQUARE)]
    norm = par.norm([2 * d.local for d in tensors], like=tensors)
    assert_same(run([], norm, mode=PLAIN), 4 * np.linalg.norm(WHOLE))
    assert exchanges([], norm) == 1
    assert exchanges([], tensors[-1].sum(0)) == 1
    assert_same(run([], par.norm([tensors[0]] * 81), mode=PLAIN), 9 * np.linalg.norm(WHOLE))


@pytest.mark.parametrize("operator", ["/", "//", "%", "<", "<=", ">", ">=", "&", "|", "^"])
def test_a_variable_on_the_left(operator):
    left, right = np.array([7, 2, 3, 12]), np.arange(1, 21).reshape(5, 4)
    x = pt.lvector()
    y = eval(f"x {operator} d", {"x": x, "d": par.split(right, COLUMNS)})
    assert_same(run([x], par.assemble(y), left, mode=PLAIN), eval(f"left {operator} right"))


def test_what_is_stored_in_blocks_takes_no_mark():
    w = pytensor.shared(WHOLE, "w")
    sharding.function([], w.sum(), shard={w: 0}, mode=PLAIN)
    block = par.shared(WHOLE, ROWS).local
    for stored in (w, block):
        with pytest.warns(RuntimeWarning, match="stored in blocks already"):
            tr.per_rank(stored)
    assert_same(sharding.get_value(w), WHOLE)
    assert_same(run([], par.norm(block), mode=PLAIN), np.linalg.norm(WHOLE))


def test_local_inputs_that_do_not_fit():
    x = pt.dmatrix("x")
    function = sharding.function([x], x.sum(), shard={x: 0}, local=[x], mode=PLAIN)
    with pytest.raises(
        ValueError, match=f"input x does not .* length 3 and rank {LAST} has length 4"
    ):
        function(np.ones((2, 3 + (R == LAST))))
