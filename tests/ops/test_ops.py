"""Every op's value, shape and derivatives, against one process that holds all ranks' arrays."""

import pickle

import numpy as np
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
import pytest
from pytensor.gradient import pushforward
from pytensor.graph.replace import vectorize_graph

import platoon_ops as po
from channel import PlatoonError
from channel._core.abi import DTYPES
from linkers import PLAIN, PYTHON, run
from oracle import CASES, DYNAMIC, LAST, LINEAR, WORKER, N, R, assert_same, expected, sample

pytestmark = [
    pytest.mark.world(2),
    pytest.mark.linkers("python"),
    pytest.mark.world(2, linkers=["jax"], marks=pytest.mark.extended),
    pytest.mark.world(3, jax_callbacks=True, linkers=["jax"], marks=pytest.mark.extended),
    pytest.mark.world(3, stand_in=True, linkers=["jax"], marks=pytest.mark.extended),
]


def setup(case):
    name, options, shape = CASES[case]
    values = [sample(r, shape(r)) for r in range(N)]
    xs = [pt.tensor(shape=(None,) * value.ndim) for value in values]
    serial = [expected(name, xs, r, **options) for r in range(N)]
    return xs, values, serial, lambda x: getattr(po, name)(x, **options)


def local_cost(y, rank):
    return pt.sin(y * (rank + 1) / 3).sum()


@pytest.mark.parametrize("case", CASES)
@pytest.mark.not_on(jax_callbacks=True)
def test_value_and_first_two_derivatives(case, mode):
    xs, values, serial, build = setup(case)
    if mode == "JAX" and case in DYNAMIC:
        with pytest.raises(PlatoonError, match=f"{CASES[case][0]}.* needs a dynamic shape"):
            pytensor.function([xs[R]], build(xs[R]), mode=mode)
        return
    vs = [sample(r, values[r].shape, seed=1) for r in range(N)]
    x, y = xs[R], build(xs[R])
    g = pytensor.grad(local_cost(y, R), x)
    ours = [y, g, pytensor.grad((g * vs[R]).sum(), x)]

    cost = sum(local_cost(y, r) for r, y in enumerate(serial))
    gs = pytensor.grad(cost, xs, disconnected_inputs="ignore")
    slope = sum((g * v).sum() for g, v in zip(gs, vs, strict=True))
    wanted = [serial[R], gs[R], pytensor.grad(slope, x, disconnected_inputs="ignore")]
    results = zip(
        run([x], ours, values[R], mode=mode), run(xs, wanted, *values, mode=PLAIN), strict=True
    )
    for result, value in results:
        assert_same(result, value, 1e-10)


@pytest.mark.parametrize("case", LINEAR)
@pytest.mark.world(1)
@pytest.mark.world(3, marks=pytest.mark.core)
@pytest.mark.world(4, hosts=2, marks=pytest.mark.extended)
def test_adjoint(case):
    xs, values, _, build = setup(case)
    y = build(xs[R])
    cotangent = y.type()
    pulled = pytensor.grad(None, xs[R], known_grads={y: cotangent})
    image = run([xs[R]], y, values[R])
    other = sample(R, image.shape, seed=2)
    back = run([xs[R], cotangent], pulled, values[R], other)
    left, right = WORKER.all_reduce(np.array([np.sum(image * other), np.sum(values[R] * back)]))
    assert abs(left - right) <= 1e-12 * max(1, abs(left))


@pytest.mark.parametrize("direct", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_forward_mode(case, direct):
    xs, values, _, build = setup(case)
    name, options, _ = CASES[case]
    vs = [sample(r, values[r].shape, seed=1) for r in range(N)]
    v = xs[R].type()
    tangent = pushforward(build(xs[R]), xs[R], v, use_op_pushforward=direct)
    ahead, behind = (
        expected(
            name, [np.asarray(x + h * d) for x, d in zip(values, vs, strict=True)], R, **options
        )
        for h in (1e-6, -1e-6)
    )
    assert_same(run([xs[R], v], tangent, values[R], vs[R]), (ahead - behind) / 2e-6, 1e-7)


@pytest.mark.parametrize("case", CASES)
def test_inferred_shape(case):
    xs, values, _, build = setup(case)
    name, options, _ = CASES[case]
    y = build(xs[R])
    assert tuple(run([xs[R]], y.shape, values[R])) == expected(name, values, R, **options).shape


def test_static_shapes():
    x = pt.tensor(shape=(N, 4, None))
    assert po.all_reduce(x).type == po.broadcast(x).type == po.all_to_all(x).type == x.type
    assert po.gather(x).type.shape == (None, N, 4, None)
    assert po.scatter(x).type.shape == (4, None)
    assert po.all_gather(x, axis=1).type.shape == (N, None, None)


@pytest.mark.parametrize("case", CASES)
def test_vectorize_is_one_exchange(case):
    xs, values, _, build = setup(case)
    name, options, _ = CASES[case]
    x, y = xs[R], build(xs[R])
    outputs = [y, pytensor.grad(local_cost(y, R), x)]
    single = pytensor.function([x], outputs, mode=PYTHON)
    batch = pt.tensor(shape=(None,) * (x.ndim + 1))
    batched = pytensor.function([batch], vectorize_graph(outputs, {x: batch}), mode=PYTHON)
    stack = np.stack([values[R] * k for k in (1, -2, 3)])
    single(stack[0]), batched(stack)
    WORKER.counters(reset=True)
    results = batched(stack)
    calls = sum(traffic.calls for traffic in WORKER.counters(reset=True).values())
    for index, row in enumerate(stack):
        for result, wanted in zip(results, single(row), strict=True):
            assert_same(result[index], wanted)
    assert 3 * calls == sum(traffic.calls for traffic in WORKER.counters().values())


@pytest.mark.parametrize("case", CASES)
def test_in_scan_op_from_graph_and_pickles(case):
    xs, values, _, build = setup(case)
    x = xs[R]
    cost = local_cost(build(x), R) + local_cost(build(2 * x), R)
    wanted = run([x], [cost, pytensor.grad(cost, x)], values[R])

    inner = x.type()
    box = pytensor.compile.builders.OpFromGraph([inner], [local_cost(build(inner), R)])
    steps = pytensor.scan(
        lambda k, x: local_cost(build(k * x), R), sequences=[np.array([1.0, 2.0])],
        non_sequences=[x], return_updates=False,
    )  # fmt: skip
    for variant in (box(x) + box(2 * x), steps.sum()):
        graph = pickle.loads(pickle.dumps(([x], [variant, pytensor.grad(variant, x)])))
        function = pickle.loads(pickle.dumps(pytensor.function(*graph, mode=PYTHON)))
        for result, value in zip(function(values[R]), wanted, strict=True):
            assert_same(result, value)


@pytest.mark.parametrize("case", [case for case in CASES if not case.startswith("sendrecv")])
def test_non_blocking_lists(case):
    xs, values, _, build = setup(case)
    name, options, _ = CASES[case]
    x = xs[R]
    items = [x, (3 * x).astype("int32"), pt.cos(x).astype("float32")]
    results = []
    for ys in (po.wait(getattr(po, f"start_{name}")(items, **options)), list(map(build, items))):
        cost = local_cost(ys[0], R) + local_cost(ys[2], R)
        results.append(run([x], [*ys, pytensor.grad(cost, x)], values[R]))
    for result, wanted in zip(*results, strict=True):
        assert_same(result, wanted, 1e-5)


def test_a_list_is_one_exchange_forward_and_backward():
    params = [
        pytensor.shared(np.ones(k, dtype)) for k, dtype in enumerate(["float32", "float64"] * 3)
    ]
    cost = po.all_reduce(sum(p.sum() for p in po.replicate(params)) * (R + 1), replicated=True)
    function = pytensor.function([], pytensor.grad(cost, params), mode=PYTHON)
    function()
    WORKER.counters(reset=True)
    assert all((g == N * (N + 1) / 2).all() for g in function())
    calls = {title: traffic.calls for title, traffic in WORKER.counters().items()}
    assert calls == {"all_reduce(sum)": 1, "backward all_reduce(sum)": 1}


def test_dtypes_and_layouts(mode):
    dtypes = [dtype for dtype in DTYPES if dtype != "float16" or mode in (PLAIN, PYTHON)]
    xs = [pt.matrix(dtype=dtype) for dtype in dtypes]
    flag = pt.scalar(dtype="bool")
    outputs = [*po.all_reduce(xs), po.broadcast(flag, LAST), po.all_reduce(flag, "max")]
    function = pytensor.function([*xs, flag], outputs, mode=mode)

    def frozen(x):
        x.flags.writeable = False
        return x

    for change in (np.asarray, np.asfortranarray, lambda x: frozen(x[::2, ::-1]), lambda x: x[:0]):
        inputs = [[change(sample(r, (4, 3), dtype)) for r in range(N)] for dtype in dtypes]
        *sums, last, any_ = function(*(values[R] for values in inputs), R == LAST)
        assert last.dtype == bool and last and any_
        for result, values in zip(sums, inputs, strict=True):
            assert result.dtype == values[0].dtype
            assert_same(result, expected("all_reduce", values, R))
        assert_same(inputs[-1][R], change(sample(R, (4, 3), dtypes[-1])))


@pytest.mark.world(2, linkers=["numba"])
def test_works_in_place_only_where_that_is_safe(mode):
    x = pt.dmatrix()
    kept = 3 * x
    outputs = [po.all_reduce((2 * x).T), po.all_reduce(x), po.broadcast(kept), kept]
    outputs.append(po.all_reduce(pt.broadcast_to(x[0] + 1, (2, 2))))
    function = pytensor.function([x], outputs, mode=mode)
    value = np.full((2, 2), R + 1.0)
    total = N * (N + 1) / 2
    for _ in range(2):
        assert [y[1, 1] for y in function(value)] == [2 * total, total, 3, 3 * R + 3, total + N]
    assert (value == R + 1).all()
    nodes = [node for node in function.maker.fgraph.toposort() if isinstance(node.op, po.AllReduce)]
    assert [bool(node.op.destroy_map) for node in nodes[:2]] == [mode not in (PLAIN, "JAX"), False]


def test_float16_means_near_the_top_of_the_range(mode):
    x = pt.vector(dtype="float16")
    values = np.float16([[65504, 60000 - 8000 * r] for r in range(N)])
    outputs = [po.all_reduce(x, "mean"), po.wait(po.start_all_reduce(x, "mean"))]
    for result in run([x], outputs, values[R], mode=mode):
        np.testing.assert_array_equal(result, values.mean(0), strict=True)


def test_platoons_interface():
    x = pt.dvector()
    builders = [po.AllReduceSum, po.AllReduceProd, po.AllReduceMax, po.AllReduceMin]
    outputs = [build(x, dest=x.type(), inplace=True, worker=WORKER) for build in builders]
    outputs += [po.AllReduce(op)(x) for op in (ps.add, ps.mul, ps.maximum, ps.minimum)]
    values = [sample(r, 3) for r in range(N)]
    for result, op in zip(
        run([x], outputs, values[R]), ["sum", "prod", "max", "min"] * 2, strict=True
    ):
        assert_same(result, expected("all_reduce", values, R, op))
    assert po.AllReduce("+") == po.AllReduce(ps.add) != po.AllReduce("sum", inplace=True)
    (gradient,) = po.Broadcast(0).grad([x], [2 * x])
    assert_same(run([x], gradient, values[R]), 2 * sum(values) * (R == 0))
    with pytest.raises(TypeError, match="worker must be"):
        po.AllReduceSum(x, worker="me")
    for dest in (pt.fvector(), pt.dmatrix(), np.ones(3)):
        with pytest.raises(TypeError, match="dest must have the type"):
            po.AllReduceSum(x, dest=dest)


@pytest.mark.parametrize(
    ("build", "error", "text"),
    [
        (lambda: po.all_reduce(pt.zvector(), "max"), TypeError, "no order"),
        (lambda: po.all_reduce(pt.dvector(), "xor"), ValueError, "no reduction"),
        (lambda: po.broadcast(pt.dvector(), N), ValueError, "out of range"),
        (lambda: po.gather(pt.dvector(), -1), ValueError, "out of range"),
        (lambda: po.reduce(pt.dvector(), root=0.0), TypeError, "must be an integer"),
        (lambda: po.send(pt.dvector(), N), ValueError, "out of range"),
        (lambda: po.scatter(pt.dscalar()), ValueError, "0-d"),
        (lambda: po.all_gather(pt.dvector(), axis=1), ValueError, "axis 1 is out of range"),
        (lambda: po.scatter(pt.dvector(), axis=0, sizes=[1] * (N + 1)), ValueError, "sizes"),
        (lambda: po.all_reduce(pt.dvector(), group=[0]), TypeError, "worker.group"),
        (lambda: po.start_reduce(pt.dvector(), root=N), ValueError, "out of range"),
        (lambda: po.wait(pt.dvector()), TypeError, "handle"),
    ],
)
def test_refused_when_the_graph_is_built(build, error, text):
    with pytest.raises(error, match=text):
        build()


def test_names_in_dprint_and_the_schedule(capsys):
    x = pt.dvector()
    y = po.broadcast(po.all_reduce(x, "max", name="peak"), LAST)
    text = pytensor.dprint(y, file="str")
    assert "AllReduce{max, name='peak'}" in text and f"Broadcast{{root={LAST}}}" in text
    capsys.readouterr()
    po.print_schedule(pytensor.function([x], y, mode=PYTHON))
    first, second = capsys.readouterr().out.splitlines()
    assert first.startswith("all_reduce(max, name='peak') at test_ops.py:")
    assert second.startswith(f"broadcast(root={LAST})")


def serial_gradient(case, cotangents):
    """The gradient of this rank's input, from a cotangent for each rank's result."""
    xs, values, serial, _ = setup(case)
    cost = sum((y * cotangent).sum() for y, cotangent in zip(serial, cotangents, strict=True))
    return run(xs, pytensor.grad(cost, xs[R], disconnected_inputs="ignore"), *values, mode=PLAIN)


@pytest.mark.parametrize("started", [False, True])
@pytest.mark.world(2, linkers=["numba"])
def test_all_ops_in_one_function(started, mode):
    """Few local ops, so that the compiling linkers cover every value and gradient quickly."""
    cases = [case for case in LINEAR if not started or case in ("all_reduce", "gather", "scatter")]
    cases = [case for case in cases if mode != "JAX" or case not in DYNAMIC]
    inputs, outputs, points, wanted = [], [], [], []
    for case in cases:
        name, options, shape = CASES[case]
        values = [sample(r, shape(r)) for r in range(N)]
        images = [expected(name, values, r, **options) for r in range(N)]
        cotangents = [sample(r, images[r].shape, seed=2) for r in range(N)]
        x = pt.tensor(shape=(None,) * values[R].ndim)
        y = getattr(po, f"start_{name}" if started else name)(x, **options)
        y = po.wait(y) if started else y
        cotangent = y.type()
        inputs += [x, cotangent]
        outputs += [y, pytensor.grad(None, x, known_grads={y: cotangent})]
        points += [np.array(values[R], order="F"), cotangents[R]]
        wanted += [images[R], serial_gradient(case, cotangents)]
    for result, value in zip(run(inputs, outputs, *points, mode=mode), wanted, strict=True):
        assert_same(result, value)


def test_an_op_called_by_hand():
    op, x = po.AllReduce("sum"), pt.dvector()
    node, storage = op.make_node(x), [[None]]
    op.perform(node, [np.ones(2)], storage)
    assert_same(storage[0][0], [N, N])
    assert op.infer_shape(node, [(7,)]) == [(7,)]
    assert op.connection_pattern(node) == [[True]]
    assert str(po.Send(0, tag=2)(x).owner.op) == "Send{dest=0, tag=2}"


def test_debug_mode():
    x = pt.dvector()
    assert_same(
        run([x], pytensor.grad(po.all_reduce(2 * x).sum(), x), [1.0], mode="DebugMode"), [2 * N]
    )
