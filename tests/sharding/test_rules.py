"""Each family of ops gives the serial values and gradients, and moves no more than it must."""

import re
import warnings
from pathlib import Path

import numpy as np
import pytensor
import pytensor.sparse as sp
import pytensor.tensor as pt
import pytest
import scipy.sparse
import scipy.special
from pytensor.graph import Apply, Op
from pytensor.scan import until
from pytensor.tensor import fft

from channel import Worker
from linkers import PLAIN, PYTHON
from platoon_ops import sharding
from platoon_ops.nn.conv import conv
from platoon_ops.nn.pool import average_pool, max_pool

pytestmark = [pytest.mark.world(3), pytest.mark.linkers("plain")]

SPARSE = scipy.sparse.random(9, 7, 0.4, "csr", random_state=0)


def sample(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def compare(inputs, outputs, values, mode=PLAIN, **options):
    """Return the kinds of the planned exchanges. Repeated work is an error."""
    expected = pytensor.function(inputs, outputs, mode=PLAIN)(*values)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Every rank repeats")
        f = sharding.function(inputs, outputs, mode=mode, **options)
    for got, wanted in zip(f(*values), expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-10, atol=1e-12, strict=True)
    return f._variant.report


def with_gradient(build, *shapes, axis=0, static=False, **options):
    inputs = [pt.tensor(shape=shape if static else (None,) * len(shape)) for shape in shapes]
    result = build(*inputs)
    outputs = [result, *pytensor.grad(pt.sin(result).sum(), inputs)]
    return compare(
        inputs, outputs, [sample(*each) for each in shapes], shard={inputs[0]: axis}, **options
    )


def gathering(report):
    return [each.op for each in report.repeated if each.gathers]


def kinds(report, in_loop=False):
    return [each.kind.name.lower() for each in report.sent if bool(each.loops) == in_loop]


def heat(u, rate):
    def step(u):
        around = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
        return u[1:-1, 1:-1].inc(rate * (around - 4 * u[1:-1, 1:-1]))

    return pytensor.scan(step, outputs_info=[u], n_steps=4, return_updates=False)[-1]


def until_small(x):
    def step(y):
        return y / 2, until((y**2).sum() < 0.5)

    return pytensor.scan(step, outputs_info=[x], n_steps=50, return_updates=False)[-1]


def recurrent(x, w):
    def step(row, h):
        return pt.tanh(row + h @ w)

    return pytensor.scan(step, [x], [pt.zeros_like(x[0])], return_updates=False)[-1]


SPLIT_THROUGHOUT = {
    "flatten": (lambda x: x.flatten(), [(4, 6)], 0),
    "heads": (lambda x: x.reshape((x.shape[0], 4, 2)), [(3, 8)], 1),
    "columns reshaped": (lambda x: x.reshape((16, 6)), [(12, 8)], 1),
    "tensordot": (pt.dot, [(5, 2, 3), (3, 4)], 0),
    "einsum": (lambda x, y: pt.einsum("bij,bkj->bik", x, y), [(5, 2, 3), (5, 4, 3)], 0),
    "max of empty blocks": (lambda x: x.max(0), [(2, 3)], 0),
    "softmax": (lambda x: pt.special.softmax(1000 * x, 0), [(5, 3)], 0),
    "cumsum": (lambda x: x.cumsum(1), [(5, 3)], 0),
    "cumsum of a vector": (pt.cumsum, [(7,)], 0),
    "cumprod of a short vector": (pt.cumprod, [(2,)], 0),
    "searchsorted": (lambda x: x * pt.searchsorted([-1.0, 0.0, 1.0], x), [(7,)], 0),
    "reversed": (lambda x: x[::-1] * x, [(7,)], 0),
    "mask": (lambda x: x[x > 0], [(7, 2)], 0),
    "roll": (lambda x: pt.roll(x, 1, 0) * x, [(8, 2)], 0),
    "pad": (lambda x: pt.pad(x, 1), [(8, 2)], 0),
    "strided": (lambda x: x[1::2], [(9,)], 0),
    "points": (lambda x: x[[0, 4, -1], [1, 1, 0]], [(7, 2)], 0),
    "fft": (fft.rfft, [(5, 8)], 0),
    "cholesky": (lambda x: pt.linalg.cholesky(x @ x.mT + pt.eye(3)), [(2, 3, 3)], 0),
    "ifelse": (lambda x: pytensor.ifelse(x.sum() > 0, x * 2, x**2), [(5, 2)], 0),
    "while": (until_small, [(7,)], 0),
    "heat": (heat, [(9, 5), ()], 0),
    "recurrent": (recurrent, [(4, 5, 3), (3, 3)], 1),
    "sparse": (lambda x: sp.structured_dot(sp.as_sparse(SPARSE), x), [(7, 4)], 0),
    "conv by batch": (conv, [(4, 2, 5), (3, 2, 2)], 0),
    "conv by channel": (conv, [(2, 4, 5), (3, 4, 2)], 1),
    "conv in space": (lambda x, w: conv(x, w, padding=1), [(2, 2, 7, 4), (3, 2, 3, 3)], 2),
    "strided conv": (
        lambda x, w: conv(x, w, stride=3, padding=2, dilation=2),
        [(1, 2, 8), (3, 2, 3)],
        2,
    ),
    "max_pool": (lambda x: max_pool(x, 2), [(4, 2, 6)], 0),
    "max_pool in space": (lambda x: max_pool(x, 2), [(4, 2, 6)], 2),
    "overlapping max_pool": (
        lambda x: max_pool(x, 3, stride=(2, 1), padding=(2, 1), dilation=(2, 1)),
        [(2, 2, 8, 5)],
        2,
    ),
    "max_pool by columns": (lambda x: max_pool(x, 2, stride=3, padding=1), [(1, 2, 4, 4)], 3),
    "average_pool": (lambda x: average_pool(x, 2), [(4, 2, 9)], 2),
}
#: A quick one of each family, for the oldest PyTensor.
CORE = {"columns reshaped", "softmax", "mask", "roll", "cumsum of a vector", "while", "heat"}


@pytest.mark.parametrize("static", [False, True], ids=["symbolic", "static"])
@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=pytest.mark.core if n in CORE else ()) for n in SPLIT_THROUGHOUT],
)
def test_no_rank_repeats_it(name, static):
    build, shapes, axis = SPLIT_THROUGHOUT[name]
    assert gathering(with_gradient(build, *shapes, axis=axis, static=static)) == []


SORTED = np.array([0, 0, 0, 1, 4, 4, 6, 6, 6, 6])
CONSTANT_INDICES = {
    "sorted": lambda x: x[SORTED],
    "sorted, with another": lambda x: x[SORTED, np.arange(10) % 3],
    "sorted, with a block unread": lambda x: x[np.array([0, 1, 1, 6])],
    "a range": lambda x: x[np.arange(7), np.arange(7) % 3],
    "a mask": lambda x: x[np.array([1, 1, 1, 0, 0, 0, 1], bool)] * sample(4, 3),
}


@pytest.mark.parametrize("name", CONSTANT_INDICES)
def test_a_constant_index_that_keeps_the_order_moves_no_rows(name):
    x = pt.tensor(shape=(7, 3))
    total = pt.sin(CONSTANT_INDICES[name](pt.exp(x))).sum()
    assert kinds(compare([x], [total], [sample(7, 3)], shard={x: 0})) == ["all_reduce"]
    for axis in (0, 1):
        with_gradient(CONSTANT_INDICES[name], (7, 3), axis=axis, static=True)


def test_a_sorted_index_serves_a_reader_with_other_blocks():
    x, y = pt.tensor(shape=(7, 3)), pt.dmatrix()
    picked = y[y[:, 0] < 9] * x[SORTED]
    for shard in ({y: 0}, {x: 0, y: 0}):
        compare([x, y], [picked], [sample(7, 3), sample(10, 3)], shard=shard)


@pytest.mark.skipif(not hasattr(pt.special, "XLogY"), reason="This PyTensor has no such op.")
def test_an_inner_graph_keeps_the_gradient_that_its_class_defines():
    x, y = pt.dvector(), pt.dvector()
    cost = sharding.partition(pt.special.xlogy(x, y).sum(), shard={x: 0})
    found = pytensor.function([x, y], pytensor.grad(cost, x), mode=PYTHON)([0, 1, 0], [2, 3, 4])
    np.testing.assert_allclose(found, np.log([2, 3, 4]))


@pytest.mark.extended
@pytest.mark.world(2, linkers=("python", "numba", "jax"))
@pytest.mark.parametrize(
    "name",
    [
        "heat",
        "heads",
        "points",
        "overlapping max_pool",
        pytest.param("max of empty blocks", marks=pytest.mark.world(2, linkers=("c",))),
    ],
)
def test_linkers(name, mode):
    build, shapes, axis = SPLIT_THROUGHOUT[name]
    with_gradient(build, *shapes, axis=axis, mode=mode)


def test_max_pool_moves_halos_and_picks_the_serial_entry():
    """With one channel, there is no other axis to split. The first of tied entries wins."""
    x, value = pt.tensor(shape=(1, 1, None, None)), np.round(sample(1, 1, 9, 4))
    value[0, 0, :4, :3], value[0, 0, 5, 3] = -np.inf, np.nan
    pooled = max_pool(x, 3, stride=1, padding=1, dilation=(2, 1))
    gradient = pytensor.grad(None, x, known_grads={pooled: pt.ones_like(pooled)})
    report = compare([x], [pooled, gradient], [value], shard={x: 2})
    assert gathering(report) == []
    assert all(each.is_halo for each in report.sent if each.kind.name == "REDISTRIBUTE")
    assert kinds(compare([x], [pooled], [value], shard={x: 2})) == ["redistribute", "all_gather"]


@pytest.mark.min_ranks(4)
@pytest.mark.world(4, marks=pytest.mark.extended)
def test_max_pool_on_a_mesh():
    x = pt.dtensor4()
    pooled = max_pool(x, 3, stride=2, padding=1)
    options = {"mesh": Worker().mesh(a=2, b=2)}
    outputs = [pooled, pytensor.grad((pooled**2).sum(), x)]
    compare([x], outputs, [sample(1, 2, 7, 6)], shard={x: (None, None, "a", "b")}, **options)


def test_cumsum_and_argmax_along_the_split_axis():
    x = pt.dmatrix()
    value = np.array([[1, 5, -np.inf], [7, np.nan, -np.inf], [7, 9, -np.inf], [2, np.nan, -np.inf]])
    outputs = [
        x.argmax(0),
        x.argmax(),
        x[:, 0].cumsum(),
        x[:, 0].cumprod(),
        (x > 6).any(0),
        (x > 0).all(0),
        x.max(0),
    ]
    assert gathering(compare([x], outputs, [value], shard={x: 0})) == []


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (pt.diagonal, "it needs axis 0 whole"),
        (lambda x: pt.nonzero(x > 0)[1], "it has no sharding rule"),
    ],
)
def test_an_op_without_a_rule_is_right_and_is_named(build, reason):
    x = pt.dmatrix()
    result = build(x * 2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", RuntimeWarning)
        f = sharding.function([x], result, shard={x: 0}, mode=PLAIN)
    np.testing.assert_array_equal(f(sample(5, 4)), result.eval({x: sample(5, 4)}, mode=PLAIN))
    if Worker().global_rank == 0:
        (warning,) = caught
        assert "test_rules.py:" in str(warning.message)
        assert reason in str(warning.message)
        assert warning.filename == __file__


@pytest.mark.core
def test_sums_of_exponentials_stay_stable():
    x, value = pt.dmatrix(), 1000 * sample(5, 5)
    total = pt.exp(x).sum(0, keepdims=True)
    logarithms = [pt.log(pt.special.softmax(x, 0)), x - pt.log(total)]
    shares = [pt.exp(x) / total, pytensor.grad(pt.log(pt.exp(x).sum(0)).sum(), x)]
    results = sharding.function([x], logarithms + shares, shard={x: 0}, mode=PLAIN)(value)
    np.testing.assert_allclose(results[:2], [scipy.special.log_softmax(value, 0)] * 2, atol=1e-9)
    np.testing.assert_allclose(results[2:], [scipy.special.softmax(value, 0)] * 2, atol=1e-9)
    # This sum broadcasts along the other axis, so the quotient is no softmax.
    compare([x], [pt.exp(x) / pt.exp(x).sum(1)], [sample(5, 5)], shard={x: 0})


def test_a_result_is_rounded_to_integers_once():
    x, index = pt.dvector(), pt.lvector()
    outputs = [x.sum(dtype="int64"), pt.constant([5, 5])[index].inc(-x)]
    compare([x, index], outputs, [np.full(3, 0.5), [0, 1, 1]], shard={x: 0, index: 0})


def test_a_draw_with_a_support():
    x = pt.dvector()
    draw = pt.random.dirichlet(x + 1, size=(2,), rng=pytensor.shared(np.random.default_rng(0)))
    compare([x], [draw], [np.arange(4.0)], shard={x: 0})


def test_a_sparse_matrix_split_by_rows():
    matrix, x = sp.csr_dmatrix(), pt.dmatrix()
    cost = pt.sin(sp.structured_dot(matrix, x)).sum()
    report = compare(
        [matrix, x], [cost, pytensor.grad(cost, x)], [SPARSE, sample(7, 2)], shard={matrix: 0}
    )
    assert (gathering(report), kinds(report)) == ([], ["all_reduce"])


@pytest.mark.core
def test_named_axes():
    import pytensor.xtensor as px

    x, w = px.xtensor("x", dims=("row", "feature")), px.xtensor("w", dims=("feature",))
    cost = ((x * w).sum("feature") ** 2).mean("row").values
    report = compare([x, w], [cost], [sample(7, 2), sample(2)], shard={x: "row"})
    assert (gathering(report), kinds(report)) == ([], ["all_reduce"])
    assert gathering(compare([x], [x - x.mean("row")], [sample(7, 2)], shard={x: "row"})) == []


def test_a_stencil_moves_its_edges_once_a_step():
    u, rate, value = pt.dmatrix(), pt.dscalar(), sample(60, 50)
    f = sharding.function([u, rate], (heat(u, rate) ** 2).sum(), shard={u: 0}, mode=PLAIN)
    f(value, 0.1)
    before = sent_bytes()
    f(value, 0.1)
    assert kinds(f._variant.report, in_loop=True) == ["redistribute"]
    assert 0 < sent_bytes() - before <= 4 * 2 * value[0].nbytes + 8


def sent_bytes():
    return sum(each.bytes for each in Worker().counters().values())


def test_a_parameter_of_a_scan_is_summed_once_after_it():
    x, w = pt.dtensor3(), pt.dmatrix()
    gradient = pytensor.grad(recurrent(x, w).sum(), w)
    report = compare([x, w], [gradient], [sample(4, 5, 3), sample(3, 3)], shard={x: 1})
    assert (kinds(report), kinds(report, in_loop=True)) == (["all_reduce"], [])


def test_take_along_axis_moves_nothing_but_its_sum():
    x, y = pt.dmatrix(), pt.lvector()
    cost = pt.take_along_axis(x, y[:, None], 1).sum()
    report = compare([x, y], [cost], [sample(7, 3), np.arange(7) % 3], shard={x: 0, y: 0})
    assert [shape for each in report.sent for _, shape, _ in each.arrays] == [()]


@pytest.mark.core
def test_a_rank_with_an_empty_batch_survives_the_rewrites():
    x = pt.dtensor3()
    outputs = [pt.linalg.expm(x), pt.linalg.lu_solve(pt.linalg.lu_factor(x), x.mT)]
    report = compare([x], outputs, [sample(2, 3, 3)], shard={x: 0}, mode="FAST_COMPILE")
    assert gathering(report) == []


@pytest.mark.core
def test_a_classifier_takes_one_exchange():
    x, y, w, b = pt.dmatrix(), pt.lvector(), pt.dmatrix(), pt.dvector()
    cost = -pt.special.log_softmax(x @ w + b, 1)[pt.arange(y.shape[0]), y].mean()
    values = [sample(17, 4), np.arange(17) % 3, sample(4, 3), sample(3)]
    report = compare([x, y, w, b], [cost, *pytensor.grad(cost, [w, b])], values, shard={x: 0, y: 0})
    assert kinds(report) == ["all_reduce"]


@pytest.mark.parametrize(
    ("build", "rows"),
    [
        (lambda x, w: pt.logsumexp(pt.sin(x @ w)) + (x[1:] * x[:-1] * w).max() ** 3, 7),
        (lambda x, w: pt.sin((x * w).cumprod(0)).sum(), 7),
        (lambda x, w: pt.sin((x * w).cumprod(0)).sum(), 2),
        (lambda x, w: (max_pool((x * w)[None, None], 2, stride=1, padding=1) ** 3).sum(), 7),
    ],
    ids=["reductions", "cumprod", "cumprod with an empty block", "max_pool"],
)
def test_partition_is_differentiable_twice(build, rows):
    x, w = pt.dmatrix(), pt.dvector()
    serial = build(x, w)

    def second_derivatives(cost):
        outputs = pytensor.grad((pytensor.grad(cost, w) ** 2).sum(), [x, w])
        return pytensor.function([x, w], outputs, mode=PLAIN)(sample(rows, 3), sample(3))

    pairs = zip(
        second_derivatives(sharding.partition(serial, {x: 0})),
        second_derivatives(serial),
        strict=True,
    )
    for got, wanted in pairs:
        np.testing.assert_allclose(got, wanted, rtol=1e-10)


@pytest.mark.core
def test_shapes_need_not_fit_in_the_branch_that_is_not_taken():
    x, y = pt.dvector(), pt.dvector()
    fits = pt.eq(x.shape[0], y.shape[0])
    cost = pytensor.ifelse(fits, (pt.sin(x + y) * x).sum() ** 2, x.sum() * (y**2).sum())
    outputs = [cost, pytensor.ifelse(fits, x * y, 2 * x)]
    serial = pytensor.function([x, y], outputs, mode=PYTHON)
    sharded = sharding.function([x, y], outputs, shard={x: 0, y: 0}, mode=PYTHON)
    assert gathering(sharded._variant.report) == []
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Every rank repeats")
        parts = pytensor.function([x, y], sharding.partition(outputs, {x: 0, y: 0}), mode=PYTHON)
    for values in [(sample(7), sample(7)), (sample(7), sample(4))]:
        for f in (sharded, parts):
            for got, wanted in zip(f(*values), serial(*values), strict=True):
                np.testing.assert_allclose(got, wanted, strict=True)


def test_an_ifelse_can_guard_an_index():
    x, at = pt.dvector(), pt.lscalar()
    guarded = pytensor.ifelse(at < x.shape[0], x[at], np.float64(-1))
    serial = pytensor.function([x, at], guarded, mode=PYTHON)
    sharded = sharding.function([x, at], guarded, shard={x: 0}, mode=PYTHON)
    for index in (5, 7):
        assert sharded(sample(7), index) == serial(sample(7), index)


@pytest.mark.core
def test_each_exchange_of_a_gradient_has_a_line():
    u, rate = pt.dmatrix(), pt.dscalar()
    field = heat(u, rate)
    for _ in range(12):
        field = pt.tanh(field[1:] - field[:-1].mean())
    outputs = pytensor.grad(field.sum(), [u, rate])
    report = compare([u, rate], outputs, [sample(17, 4), 0.1], shard={u: 0})
    lines = {where for each in report.sent for _, _, where in each.arrays}
    source = Path(__file__).read_text().splitlines()
    assert {where.partition(":")[0] for where in lines} == {"test_rules.py"}
    for where in lines:
        assert re.search(r"grad\(|scan\(|field|u\[", source[int(where.partition(":")[2]) - 1])


class WeightedRows(Op):
    def make_node(self, x, weights):
        return Apply(self, [x, weights], [pt.dvector()])

    def perform(self, node, inputs, outputs):
        outputs[0][0] = inputs[1] @ np.sort(inputs[0], axis=1)


def test_a_users_rule():
    sharding.register_rule(WeightedRows)(lambda op, node: "i_,i->_")
    x, weights = pt.dmatrix(), pt.dvector()
    report = compare(
        [x, weights], [WeightedRows()(x, weights)], [sample(7, 3), sample(7)], shard={x: 0}
    )
    assert (gathering(report), kinds(report)) == ([], ["all_reduce"])
