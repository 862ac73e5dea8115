"""``sharding.function(..., ranks=n)`` in plain Python, against the serial function."""

import copy
import gc
import inspect
import os
import signal
import time

import numpy as np
import psutil
import pytensor
import pytensor.sparse
import pytensor.tensor as pt
import pytest
import scipy.sparse
from pytensor.graph import Apply, Op

import channel
from channel.extend import WarmSession, source_line
from platoon_ops import sharding
from platoon_ops._compat.pytensor import with_present_flags

pytestmark = [pytest.mark.extended, pytest.mark.xdist_group("warm function")]

ROWS = np.random.default_rng(0).normal(size=(7, 4))
#: Rewrites that work in place, without the time that Numba takes.
IN_PLACE = pytensor.compile.mode.Mode("py", "fast_run").excluding("fusion")


@pytest.fixture(scope="module", autouse=True)
def quick_mode():
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        yield
    channel.stop_ranks()


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-10, atol=1e-12, strict=True)


def network(width=6):
    """A step with momentum and dropout, a prediction, and all the variables of both."""
    rng = np.random.default_rng(1)
    x = pt.dmatrix("x")
    shapes = {"w1": (4, width), "w2": (width, 3)}
    weights = [pytensor.shared(rng.normal(size=s) / width, name) for name, s in shapes.items()]
    moments = [pytensor.shared(np.zeros(shape)) for shape in shapes.values()]
    generator = pytensor.shared(np.random.default_rng(2), "generator")
    hidden = pt.tanh(x @ weights[0])
    later, noise = pt.random.uniform(size=hidden.shape, rng=generator, return_next_rng=True)
    cost = (((hidden * noise) @ weights[1] - 1) ** 2).mean()
    updates = {generator: later}
    for w, m, g in zip(weights, moments, pytensor.grad(cost, weights), strict=True):
        updates[m] = 0.5 * m + g
        updates[w] = w - 0.1 / width * updates[m]
    step = {"inputs": [x], "outputs": cost, "updates": updates}
    return step, {"inputs": [x], "outputs": hidden @ weights[1]}, weights + moments, generator


def train(compile_step, compile_other, width, mode):
    """Use the variables in every way that a script might, and return all that it sees."""
    step_graph, predict_graph, variables, generator = network(width)
    (x,), (w1, w2, *_) = step_graph["inputs"], variables
    step = compile_step(step_graph | {"mode": mode}, x, w1, w2)
    predict = compile_other(predict_graph, x)
    halve = pytensor.function([], updates={w2: w2 / 2}, mode=IN_PLACE)
    seen = [step(ROWS), step(ROWS[:1]), predict(ROWS), w1.get_value()]
    halve()
    seen += [step(ROWS), pytensor.function(**predict_graph)(ROWS)]
    old = w1.get_value(borrow=True)
    w1.set_value(2 * old)
    w2.get_value(borrow=True)[0] = 0.25
    seen += [generator.get_value(borrow=True).random(2), step(x=ROWS), old]
    sharding.set_value(w2, sharding.get_value(w2) + 0.01)
    generator.set_value(np.random.Generator(np.random.MT19937(3)))
    seen += [predict(ROWS), step(ROWS), generator.get_value().random(2)]
    return seen + [each.get_value() for each in variables]


def check_training(shard, width=6, mode=IN_PLACE, **options):
    def serial(graph, *variables):
        return pytensor.function(**graph)

    actual = train(
        lambda graph, *variables: sharding.function(**graph, shard=shard(*variables), **options),
        lambda graph, x: sharding.function(**graph, ranks=options["ranks"]),
        width,
        mode,
    )
    for pair in zip(actual, train(serial, serial, width, IN_PLACE), strict=True):
        assert_close(*pair)


@pytest.mark.parametrize(
    ("shard", "width"),
    [
        (lambda x, w1, w2: {x: 0}, 1500),
        (lambda x, w1, w2: {w1: 1, w2: 0}, 7),
        (lambda x, w1, w2: {x: 0, w1: 0, w2: 0}, 7),
    ],
    ids=["data", "tensor", "fsdp"],
)
def test_shared_variables_behave_as_in_a_serial_script(shard, width):
    check_training(shard, width, ranks=2)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["NUMBA", IN_PLACE], ids=["numba", "python"])
def test_blocks_that_two_ranks_hold(mode):
    def shard(x, w1, w2):
        return {x: ("data",), w1: (None, "model"), w2: ("model",)}

    check_training(shard, 3000, mode, ranks=4, mesh={"data": 2, "model": 2})


@pytest.mark.parametrize("is_split", [False, True])
def test_updates_that_trade_places_or_change_shape(is_split):
    first, second = np.arange(9000.0), -np.arange(9000.0)
    a, b, log = map(pytensor.shared, (first, second, np.zeros(0)))
    updates = {a: b, b: a, log: pt.concatenate([log, [a.sum()]])}
    shard = {a: 0, b: 0} if is_split else {}
    trade = sharding.function([], a, updates=updates, shard=shard, ranks=2, mode=IN_PLACE)
    assert_close([trade() for _ in range(3)], np.array([first, second, first]))
    assert_close([a.get_value(), b.get_value()], np.array([second, first]))
    assert_close(log.get_value(), first.sum() * np.array([1, -1, 1]))


def test_arguments_and_results():
    x, scale, s = pt.dmatrix("x"), pt.dscalar("scale"), pytensor.sparse.csr_matrix("s", "float64")
    matrix = scipy.sparse.random(7, 7, 0.4, "csr", random_state=0)
    held, default = pytensor.shared(matrix, "held"), pytensor.shared(2.0)
    inputs = [
        pytensor.In(x, mutable=True),
        s,
        pytensor.In(scale, value=default.container, implicit=False),
    ]
    outputs = [scale * pt.exp(x), pytensor.sparse.dot(s + held, x[:7]), s * scale, x.shape[0]]
    f = sharding.function(inputs, outputs, shard={x: 0}, ranks=2, mode=IN_PLACE)
    many = np.tile(ROWS, (500, 1))
    calls = [(ROWS, {}), (many[::-1], {"scale": 2}), (many + 1, {}), (ROWS, {"scale": 3})]
    results = [f(rows, s=matrix, **more) for rows, more in calls]
    for (rows, more), (dense, product, sparse, length) in zip(calls, results, strict=True):
        assert_close(dense, more.get("scale", 2) * np.exp(rows))
        assert_close(product, 2 * matrix @ rows[:7])
        assert_close(sparse.toarray(), more.get("scale", 2) * matrix.toarray())
        assert length == len(rows)
    held.get_value(borrow=True).data[:] = 0
    assert_close(f(ROWS, matrix)[1], matrix @ ROWS)


@pytest.mark.filterwarnings("error", "ignore:Setting default_update")
@pytest.mark.core
def test_a_default_update():
    x, count = pt.dvector("x"), pytensor.shared(0, "count")
    count.default_update = count + 1
    f = sharding.function([x], x.sum() + count, ranks=2)
    assert [f([1, 2]), f([1, 2]), count.get_value()] == [3, 4, 2]


@pytest.mark.core
def test_a_borrowed_array_is_followed():
    array = np.ones(2**20)
    data = pytensor.shared(array[:], "data", borrow=True)
    total = sharding.function([], data.sum(), ranks=2)
    with pytest.warns(RuntimeWarning, match="data is borrowed"):
        for value in range(40):
            array[:] = value
            assert total() == value * array.size


def test_borrowed_memory_is_followed_whoever_owns_it(tmp_path):
    array, raw, path = np.zeros(2), bytearray(16), tmp_path / "mapped"
    array.tofile(path)
    variables = [
        pytensor.shared(np.broadcast_to(array, 2), borrow=True),  # It is read-only.
        pytensor.shared(np.frombuffer(raw), borrow=True),
        pytensor.shared(np.memmap(path, float, "r"), borrow=True),
    ]
    totals = sharding.function([], [x.sum() for x in variables], ranks=2)
    assert totals() == [0, 0, 0]
    array[:], np.frombuffer(raw)[:], np.memmap(path, float, "r+")[:] = 1, 2, 3
    assert totals() == [2, 4, 6]


@pytest.mark.core
def test_generators_spawn_the_serial_children():
    class Spawn(Op):
        def make_node(self, generator):
            return Apply(self, [generator], [generator.type(), pt.dscalar()])

        def perform(self, node, inputs, outputs):
            outputs[0][0] = generator = copy.deepcopy(inputs[0])
            outputs[1][0] = np.array(generator.spawn(1)[0].random())

    generator = pytensor.shared(np.random.default_rng(5))
    later, draw = Spawn()(generator)
    f = sharding.function([], draw, updates={generator: later}, ranks=2)
    draws = [f(), f(), generator.get_value().spawn(1)[0].random()]
    assert draws == [child.random() for child in np.random.default_rng(5).spawn(3)]


def test_a_scalar_is_returned_as_one():
    x = pytensor.scalar.float64("x")
    assert repr(sharding.function([x], 2 * x, ranks=2)(2.0)) == repr(np.float64(4))


@pytest.mark.filterwarnings("error")
def test_an_array_that_a_serial_function_was_compiled_with_is_not_borrowed():
    data = pytensor.shared(np.ones(2**20), "data")
    serial = [pytensor.function([], data.sum(), mode="NUMBA")]
    total = sharding.function([], data.sum(), ranks=2)
    assert not data.get_value(borrow=True).flags.owndata
    data.set_value(np.full(2**20, 2.0))
    serial.append(pytensor.function([], data.max(), mode="NUMBA"))
    assert [total() for _ in range(40)] == [2**21] * 40
    assert not data.get_value(borrow=True).flags.owndata


def test_a_deep_graph_copy_and_explain(capsys):
    x, w = pt.dvector("x"), pytensor.shared(np.array(1.0), "w")
    deep = x
    for _ in range(400):
        deep = deep + 1
    f = sharding.function([x], deep.sum(), ranks=2, mode=pytensor.compile.mode.Mode("py", None))
    assert f([1, 2]) == 803
    f = sharding.function([x], updates={w: w + x.sum()}, ranks=2, mesh={"rows": 2}, name="add")
    other = pytensor.shared(np.array(10.0))
    assert f([1, 2]) is None and f.copy(swap={w: other})([5]) is None
    assert (w.get_value(), other.get_value(), f.name) == (4, 15, "add")
    sharding.explain(f)
    assert "Mesh: rows=2\nVariables:\n  x: axis 0 split over rows" in capsys.readouterr().out
    assert "Sum" in f.dprint(file="str")


def test_a_function_takes_the_flags_along():
    with pytensor.config.change_flags(floatX="float32"):
        dtype = with_present_flags(lambda: pt.vector().dtype)
    assert channel.run(dtype, 2, warm=True) == ["float32"] * 2
    assert channel.run(lambda: pt.vector().dtype, 2, warm=True) == ["float64"] * 2


def vector_op(action):
    """An Op that the ranks cannot import, as one from a notebook."""

    class Users(Op):
        def make_node(self, x):
            return Apply(self, [x], [x.type()])

        def perform(self, node, inputs, outputs):
            outputs[0][0] = action(inputs[0])

    return Users()


def test_a_users_op_and_its_rule():
    x = pt.dvector("x")
    op = vector_op(lambda x: np.full_like(x, len(x) + pytensor.config.scan__allow_gc))
    with pytest.warns(RuntimeWarning, match="Every rank repeats") as caught:
        assert sharding.function([x], op(x), ranks=2)(np.zeros(3)).tolist() == [3, 3, 3]
    assert caught[0].filename == __file__
    sharding.register_rule(type(op))(lambda op, node: "i->i")
    with pytensor.config.change_flags(scan__allow_gc=True):
        assert sharding.function([x], op(x), ranks=2)(np.zeros(3)).tolist() == [3, 3, 2]
    sharding.register_rule(type(op))(lambda op, node: "ij->i")
    with pytest.raises(ValueError, match="The rule for Users gives"):
        sharding.function([x], op(x), ranks=2)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        (lambda x: {"ranks": 0}, ValueError, "ranks must be 1 or more"),
        (lambda x: {"ranks": 2.0}, TypeError, "ranks"),
        (lambda x: {"ranks": 2, "mesh": {"a": 3}}, ValueError, r"\(a=3\) does not fit 2"),
        (lambda x: {"ranks": 2, "local": [x]}, ValueError, "local is for a script"),
        (lambda x: {"ranks": 2, "moed": None}, TypeError, "moed"),
    ],
)
def test_bad_options(options, error, words):
    x = pt.dvector("x")
    with pytest.raises(error, match=words):
        sharding.function([x], x.sum(), **options(x))


def test_it_outlives_bad_input_interrupts_and_its_ranks():
    caller = os.getpid()

    def act(x):
        if x.size and x[0] < 0:  # On one rank: press Ctrl-C, and work on for so many seconds.
            os.kill(caller, signal.SIGINT)
            time.sleep(-x[0])
        return x

    op = vector_op(act)
    sharding.register_rule(type(op))(lambda op, node: "i->i")
    x, i, w = pt.dvector("x"), pt.lvector("i"), pytensor.shared(np.zeros(2), "w")
    new = w + op(x) * pt.as_tensor([1.0, 2.0])[i]
    f = sharding.function([x, i], updates={w: new}, shard={x: 0, i: 0, w: 0}, ranks=2)
    pids = channel.run(os.getpid, 2, warm=True)
    f([1, 1], [0, 1])
    with pytest.raises(TypeError, match="Wrong number of dimensions"):
        f([[1]], [0])
    with pytest.raises(TypeError, match="Missing input: i"):
        f([1, 1])
    with pytest.raises(ValueError, match="shapes do not fit"):
        f([1, 1, 1], [0, 1])
    with pytest.raises(KeyboardInterrupt):
        f([-0.125, 1], [0, 0])
    assert w.get_value().tolist() == [0.875, 3]
    assert channel.run(os.getpid, 2, warm=True) == pids
    with pytest.raises(IndexError):
        f([1, 1], [0, 5])
    with pytest.raises(KeyboardInterrupt) as caught:
        f([-600, 1], [0, 0])
    assert "may have updated w in part" in caught.value.__notes__[-1]
    f([1, 1], [0, 1])
    assert w.get_value().tolist() == [1.875, 5]


def test_a_forked_child_has_variables_of_its_own():
    w = pytensor.shared(np.ones(4))
    double = sharding.function([], updates={w: 2 * w}, shard={w: 0}, ranks=2)
    double()
    if (child := os.fork()) == 0:
        w.get_value(borrow=True)[:] = -1
        os._exit(0)
    os.waitpid(child, 0)
    double()
    assert w.get_value().tolist() == [4] * 4


def test_the_ranks_messages_name_the_callers_line():
    def counted():
        return list(channel.Worker().counters(by_line=True))

    first = inspect.currentframe().f_lineno
    session, w = WarmSession(2), pytensor.shared(0.0)
    with session:
        opened = session.open(source_line)
        requested = session.request(source_line)
    x = pt.dvector("x")
    step = sharding.function([x], updates={w: x.sum()}, ranks=2)
    step(np.ones(3))
    here = os.path.basename(__file__)
    assert (opened, requested) == ([f"{here}:{first + 3}"] * 2, [f"{here}:{first + 4}"] * 2)
    barrier = f"barrier(name='the updates of a sharded function') at {here}:{first + 6}"
    assert barrier in channel.run(counted, 2, warm=True)[0]


def test_a_dropped_function_frees_the_ranks_memory():
    def mapped():
        ranks = map(psutil.Process, pids)
        return sum(m.rss for rank in ranks for m in rank.memory_maps() if "memfd:plat" in m.path)

    pids, x = channel.run(os.getpid, 2, warm=True), pt.dvector("x")
    ones = np.ones(2**21)
    f = sharding.function([x], x @ pt.constant(ones), ranks=2)
    assert f(ones) == ones.size and mapped() > ones.nbytes
    del f
    gc.collect()
    deadline = time.monotonic() + 60
    while mapped() > ones.nbytes / 4:
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.world(2)
def test_under_a_launcher_it_uses_the_jobs_ranks():
    x = pt.dmatrix("x")
    f = sharding.function([x], x.sum(0), ranks=8, mesh={"data": 2}, mode="FAST_COMPILE")
    assert_close(f(ROWS), ROWS.sum(0))
    assert psutil.Process().children() == []


def test_an_error_in_a_users_op_names_its_file():
    def act(x):
        if x.size and x[0] < 0:
            raise KeyError("negative")
        return x

    op, x = vector_op(act), pt.dvector("x")
    sharding.register_rule(type(op))(lambda op, node: "i->i")
    f = sharding.function([x], op(x), shard={x: 0}, ranks=2)
    with pytest.raises(KeyError, match="negative") as caught:
        f([1, -1])
    line = act.__code__.co_firstlineno + 2
    assert f'File "{__file__}", line {line}, in act' in str(caught.value.__cause__)
