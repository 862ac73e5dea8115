"""``sharding.function`` as users meet it: its options, its storage, and their slips."""

import warnings

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

from channel import PlatoonError, Worker
from linkers import PLAIN
from platoon_ops import all_reduce, sharding
from platoon_ops.training import Checkpoint

pytestmark = pytest.mark.world(3)

RANK = Worker().global_rank
DATA = np.arange(14.0).reshape(7, 2)
x, y = pt.dmatrix("x"), pt.dvector("y")


def function(*args, mode=PLAIN, **options):
    return sharding.function(*args, mode=mode, **options)


def own(array, edges=(5, 5)):
    return np.split(array, edges)[RANK]


@pytest.mark.core
def test_local_blocks_of_five_none_and_two_rows():
    centred = x - x.mean(0) + y[:, None]
    f = function(
        [x, y], [centred, x.shape, x[1:].sum(0)], shard={x: 0, y: 0}, local=[x, y, centred]
    )
    expected = DATA - DATA.mean(0) + DATA[:, :1]
    for edges in [(5, 5), (1, 4)]:  # In the second call, y is cut otherwise than x.
        block, shape, total = f(own(DATA), own(DATA[:, 0], edges))
        np.testing.assert_allclose(block, own(expected))
        assert (shape.tolist(), total.tolist()) == ([7, 2], DATA[1:].sum(0).tolist())


def test_partition_with_local_blocks():
    cost = sharding.partition((x * x.mean(0)).sum(), {x: 0}, local=[x])
    gradient = pytensor.function([x], pytensor.grad(cost, x), mode=PLAIN)(own(DATA))
    np.testing.assert_allclose(gradient, own(np.tile(2 * DATA.mean(0), (7, 1))))


@pytest.mark.core
def test_the_options_of_pytensor_function():
    data, index, scale = pytensor.shared(DATA), pt.lscalar("index"), pt.dscalar("scale")
    inputs = [index, pytensor.In(scale, name="factor")]
    f = function(inputs, scale * x.sum(), givens={x: data[index:]}, shard={x: 0}, name="total")
    assert (f(2, 2.0), f(index=4, factor=1.0), f.name) == (
        2 * DATA[2:].sum(),
        DATA[4:].sum(),
        "total",
    )
    for rows in (5, 6, 3):
        data.set_value(DATA[:rows])
        assert f(1, 2.0) == 2 * DATA[1:rows].sum()
    assert len(f._variants) == 2


def test_an_input_may_be_read_from_a_container():
    w, source = pytensor.shared(DATA), pytensor.shared(DATA[:, 0])
    inputs = [pytensor.In(y, value=source.container)]
    serial, sharded = pytensor.function(inputs, y @ w, PLAIN), function(inputs, y @ w, shard={y: 0})
    np.testing.assert_array_equal(sharded(), serial())
    assert sharded.get_shared() == [w]


def test_inputs_may_be_downcast():
    single = pt.fmatrix("single")
    options = {"allow_input_downcast": True, "mode": PLAIN}
    serial = pytensor.function([single], single.sum(0), **options)
    sharded = function([single], single.sum(0), shard={single: 0}, **options)
    np.testing.assert_array_equal(sharded(DATA), serial(DATA), strict=True)


def test_an_intermediate_variable_as_an_input():
    doubled = 2 * x
    assert function([doubled], doubled.sum(), shard={doubled: 0})(DATA) == DATA.sum()


def dropout():
    stream = pt.random.RandomStream(seed=1)
    return x * stream.uniform(size=x.shape)


@pytest.mark.core
def test_draws_are_the_serial_ones():
    serial, sharded = (
        pytensor.function([x], dropout(), mode=PLAIN),
        function([x], dropout(), shard={x: 0}),
    )
    for _ in range(2):
        np.testing.assert_array_equal(sharded(DATA), serial(DATA))


@pytest.mark.core
def test_only_a_user_who_leaves_out_default_updates_is_warned():
    moving, frozen = dropout(), dropout()
    with warnings.catch_warnings():
        warnings.simplefilter("error", DeprecationWarning)
        function([x], moving, shard={x: 0})
    with pytest.warns(DeprecationWarning, match="no_default_updates"):
        serial = pytensor.function([x], frozen, no_default_updates=True, mode=PLAIN)
        sharded = function([x], frozen, shard={x: 0}, no_default_updates=True)
    for _ in range(2):
        np.testing.assert_array_equal(sharded(DATA), serial(DATA))


@pytest.mark.linkers("plain")
@pytest.mark.world(2, linkers=("numba", "jax"), marks=pytest.mark.extended)
def test_independent_draws_differ_between_blocks_and_calls(mode):
    f = function([x], dropout(), shard={x: 0}, random="independent", mode=mode)
    draws = np.stack([f(np.ones((300, 2))) for _ in range(2)])
    Worker().assert_replicated(draws)
    assert len(np.unique(draws)) == draws.size
    assert abs(draws.mean() - 0.5) < 0.05
    assert not f._variant.report.repeated


def momentum_step(**options):
    w, velocity = pytensor.shared(DATA.copy(), "w"), pytensor.shared(0 * DATA, "velocity")
    new = 0.5 * velocity + pytensor.grad(((x @ w) ** 2).mean(), w)
    updates = {velocity: new, w: w - 0.01 * new}
    if options:
        options["shard"] = {x: 0, {"w": w, "velocity": velocity}[options.pop("split")]: 0}
        return w, velocity, function([x], updates=updates, **options)
    return w, velocity, pytensor.function([x], updates=updates, mode=PLAIN)


@pytest.mark.parametrize(
    ("split", "stored"), [("w", {"w", "velocity"}), ("velocity", {"velocity"})]
)
def test_state_follows_its_parameter_but_not_the_reverse(split, stored):
    runs = [momentum_step(), momentum_step(split=split)]
    for _, _, step in runs * 3:
        step(np.cos(np.arange(35.0)).reshape(5, 7))
    for serial, sharded in zip(runs[0][:2], runs[1][:2], strict=True):
        np.testing.assert_allclose(sharding.get_value(sharded), serial.get_value())
    report = runs[1][2]._variant.report
    assert {each.name for each in report.stored} == stored
    assert sorted(each.kind.name for each in report.sent) == ["ALL_GATHER", "REDUCE_SCATTER"]


@pytest.mark.core
def test_no_reading_of_a_split_variable_is_stale():
    w = pytensor.shared(DATA.copy(), "w")
    serial, earlier = pytensor.function([], w.sum(), mode=PLAIN), function([], w.sum())
    double = function([], updates={w: 2 * w}, shard={w: 0})
    double()
    assert earlier() == function([], w.sum())() == 2 * DATA.sum()
    for read in (w.get_value, lambda: w.get_value(borrow=True)[0], serial):
        with pytest.raises(PlatoonError, match="Each rank stores only its block of w"):
            read()
    w.set_value(DATA[:4] + 1)
    double()
    np.testing.assert_array_equal(sharding.get_value(w), 2 * DATA[:4] + 2)
    with pytest.raises(ValueError, match="w is stored in blocks"):
        sharding.partition(w.sum())


def test_an_update_must_keep_the_shape_of_what_is_stored_in_blocks():
    w = pytensor.shared(DATA, "w")
    with pytest.raises(ValueError, match="changes axis 0 from 7 to 6"):
        function([], updates={w: w[1:]}, shard={w: 0})


def test_a_checkpoint_moves_between_sharded_and_serial_runs(tmp_path):
    encoded = np.frombuffer(bytes(tmp_path / "state.npz"), np.uint8)
    path = Worker().broadcast(encoded, dynamic_shape=True).tobytes().decode()
    w, whole = pytensor.shared(DATA.copy(), "w"), pytensor.shared(0 * DATA)
    checkpoint = Checkpoint(path, w=w)
    double = function([], updates={w: 2 * w}, shard={w: 1})
    double()
    checkpoint.save()
    double()
    assert checkpoint.load() and Checkpoint(path, w=whole).load()
    np.testing.assert_array_equal(sharding.get_value(w), 2 * DATA)
    np.testing.assert_array_equal(whole.get_value(), 2 * DATA)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shard": {x: 2}}, "x has 2 axes, so it cannot be split on axis 2"),
        ({"shard": {x: ("data",)}}, "unknown mesh axis 'data'. No mesh was given"),
        ({"shard": {x: (None, None, None)}}, "x has 2 axes, and its entry in shard has 3"),
        ({"shard": {x: "data"}}, "For x, shard needs the number of an axis"),
        ({"shard": {y: 0}}, "shard names y, which is not in the graph"),
        ({"shard": {"x": 0}}, "shard takes PyTensor's tensor variables, not 'x'"),
        ({"shard": [x]}, "shard must be a dict"),
        ({"local": [x]}, "The input x is local, so shard must say"),
        ({"shard": {x: (0, 1)}}, "a tuple with None or a mesh axis's name"),
        ({"shard": {x: 0}, "local": True}, "local takes PyTensor's tensor variables, not True"),
        ({"givens": {x: DATA}}, "x is an input, so givens cannot replace it"),
        ({"givens": {y: x}}, "The value of y in givens does not fit"),
        ({"updates": [x]}, "updates needs pairs of a variable and its value"),
        ({"on_unused_input": "allow"}, "on_unused_input must be"),
        ({"random": "yes"}, "random must be"),
        ({"mesh": (3,)}, "mesh must come from"),
        ({"mesh": {"data": 5}}, "does not fit"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        function([x], x.sum(), **options)


def test_a_graph_with_exchanges_is_refused():
    with pytest.raises(ValueError, match="Only a serial graph can be sharded"):
        function([x], all_reduce(x.sum()), shard={x: 0})


def test_ranks_with_different_whole_values_are_told_so():
    with pytest.raises(PlatoonError, match="Rank 1 has another value of x"):
        function([x], x.sum(), shard={x: 0})(DATA + RANK)
    with pytest.raises(PlatoonError, match="Rank 1 has another value of x"):
        function([x], x.sum(), shard={x: None}, local=[x])(DATA + RANK)
    w = pytensor.shared(DATA + (RANK == 2), "w")
    with pytest.raises(PlatoonError, match="Rank 2 has another value of w"):
        function([x], (x * w).sum(), shard={x: 0})(DATA)
    with pytest.raises(PlatoonError, match="Rank 2 has another value of w"):
        function([], w.sum(), shard={w: 0})


def test_an_operand_that_is_too_long_is_not_cut_short():
    cost, longer = (x[:, 0] * y).sum(), np.ones(8)
    with pytest.raises(
        ValueError, match=r"test_function.py:\d+: one has the length 7 where the other has 8"
    ):
        function([x, y], cost, shard={x: 0})(DATA, longer)
    with pytest.raises(ValueError, match="one has the length 7 where the other has 8"):
        pytensor.function([x, y], sharding.partition(cost, {x: 0}), mode=PLAIN)(DATA, longer)


def test_an_index_beyond_a_split_axis_is_an_error():
    index = pt.lscalar()
    for picked in (x[index], x[index[None]]):
        with pytest.raises(IndexError, match="out of bounds"):
            function([x, index], picked, shard={x: 0})(DATA, 7)


def test_a_local_output_has_the_rows_of_the_local_input():
    wide = np.cos(np.arange(4000.0)).reshape(2, 2000)
    w, scale = pytensor.shared(wide), pytensor.shared(DATA)
    outputs = [x @ w, scale * x]
    f = function([x], outputs, shard={x: 0, w: 1, scale: 0}, local=[x, *outputs])
    for got, wanted in zip(f(own(DATA)), [DATA @ wide, DATA**2], strict=True):
        np.testing.assert_allclose(got, own(wanted), strict=True)
    total = x.sum(0)
    with pytest.raises(ValueError, match="Name it in shard"):
        function([x], total, shard={x: 0}, local=[total])


def test_a_function_refuses_blocks_that_another_mesh_has_since_made():
    w = pytensor.shared(DATA, "w")
    first = function([], w.sum(), mesh=Worker().mesh(data=3, model=1))
    function([], w.sum(), mesh=Worker().mesh(data=1, model=3), shard={w: ("model",)})
    with pytest.raises(ValueError, match="Give all functions one mesh"):
        first()


def test_partition_refuses_a_generator_that_would_advance_by_a_block():
    with pytest.raises(ValueError, match="depends on a local input"):
        sharding.partition(dropout(), {x: 0}, local=[x])


def test_constants_within_a_scan_are_compared():
    states = pytensor.scan(
        lambda v: v * (2.0 + RANK), outputs_info=[y], n_steps=2, return_updates=False
    )
    with pytest.raises(PlatoonError, match="another value of a constant"):
        function([y], states, shard={y: 0})(DATA[:, 0])


def test_a_masked_write_checks_the_length_of_its_update():
    with pytest.raises(ValueError, match="length 13 where the other has 14"):
        function([x, y], x[x > 0].set(y), shard={x: 0})(DATA, DATA.ravel())


def test_givens_may_use_earlier_ones():
    total = pt.dscalar()
    assert function([x], total, givens=[(y, x[:, 1]), (total, y.sum())], shard={x: 0})(DATA) == 49


def test_lengths_that_look_equal_until_a_later_node():
    table, labels = pytensor.shared(DATA), pt.lvector("labels")
    picked = table[pt.arange(labels.shape[0]), labels].reshape((2, 1))  # Two of its seven rows.
    f = function([labels], pytensor.grad((picked**2).sum(), table), shard={labels: 0})
    expected = np.zeros_like(DATA)
    expected[[0, 1], [1, 0]] = 2 * DATA[[0, 1], [1, 0]]
    np.testing.assert_array_equal(f([1, 0]), expected)
