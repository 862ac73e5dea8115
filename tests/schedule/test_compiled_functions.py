"""What else PyTensor does with a function: copying, debugging, profiling, refusing a call."""

import copy
import pickle

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.debug.debugmode import BadThunkOutput, DebugMode
from pytensor.compile.debug.monitormode import MonitorMode
from pytensor.compile.debug.nanguardmode import NanGuardMode
from pytensor.compile.debug.profiling import ProfileStats
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op

import platoon_ops as po
from channel import PlatoonError
from linkers import PYTHON
from oracle import NEXT, PREVIOUS, WORKER, N, R, assert_same
from platoon_ops import sharding, training

pytestmark = [pytest.mark.world(2), pytest.mark.linkers("python")]

TOTAL = N * (N + 1) / 2  #: The sum of rank + 1.


def calls(function, *values):
    """The results of a call, and how often each exchange ran in it."""
    WORKER.counters(reset=True)
    results = function(*values)
    counters = WORKER.counters().items()
    return results, {title.removesuffix(" [on GPU]"): traffic.calls for title, traffic in counters}


def training_step(mode):
    """Its first output is this rank's own, and its second needs an exchange."""
    w, x = pytensor.shared(np.ones(2), "w"), pt.dvector("x")
    cost = ((w - x) ** 2).sum()
    (g,), _ = training.average_gradients(pytensor.grad(cost, [w]))
    outputs = [cost, po.all_reduce(cost, name="cost")]
    return w, pytensor.function([x], outputs, updates=[(w, w - 0.25 * g)], mode=mode)


@pytest.mark.world(2, linkers=["numba", "jax"], marks=pytest.mark.extended)
def test_a_copy_without_updates_has_only_the_exchanges_of_its_outputs(mode):
    w, step = training_step(mode)
    for source in (step, step.copy(), pickle.loads(pickle.dumps(step))):
        results, ran = calls(source.copy(delete_updates=True), np.zeros(2))
        assert_same(np.array(results), [2, 2 * N])
        assert ran == {"all_reduce(sum, name='cost')": 1}
    evaluate = step.copy(delete_updates=True)
    step(np.zeros(2))
    assert_same(np.array(evaluate(np.zeros(2))), [0.5, 0.5 * N])  # It still shares ``w``.
    assert_same(w.get_value(), [0.5, 0.5])


def test_one_rank_evaluates_alone():
    w, x = pytensor.shared(np.ones(2)), pt.dvector()
    state = pytensor.scan(po.all_reduce, outputs_info=w, n_steps=2, return_updates=False)[-1]
    step = pytensor.function([x], w @ x, updates={w: state}, mode=PYTHON)
    if R == 0:
        assert calls(step.copy(False, None, True), [1, 2]) == (3, {})
    step([0, 0])
    assert_same(w.get_value(), [N**2] * 2)


def test_the_other_copies():
    w, step = training_step(PYTHON)
    other = pytensor.shared(np.full(2, 4.0))
    swapped = step.copy(swap={w: other}, name="swapped")
    assert swapped.name == "swapped" and swapped(np.zeros(2))[0] == 32
    assert swapped.copy(swap={other: w}, delete_updates=True)(np.zeros(2))[0] == 2
    assert_same(np.array([w.get_value(), other.get_value()]), [[1, 1], [2, 2]])
    for index, each in enumerate((copy.copy(step), step.copy(share_memory=True))):
        each(np.zeros(2))
        assert_same(w.get_value(), [0.5 ** (index + 1)] * 2)


def test_a_swapped_variable_is_checked_too():
    w = pytensor.shared(1.0)
    function = pytensor.function([], 2 * po.replicate(w), mode=PYTHON)
    assert function() == 2
    with pytest.raises(PlatoonError, match="differs from that on rank 0"):
        function.copy(swap={w: pytensor.shared(float(R))})()


def test_copies_of_a_sharded_function():
    x = pt.dmatrix("x")
    w, v, other = (pytensor.shared(np.arange(4.0) + k) for k in range(3))
    cost = (x @ (w - 2 * v)).sum()
    step = sharding.function([x], cost, updates={w: w + 1}, shard={x: 1, w: 0}, mode=PYTHON)
    data = np.ones((3, 4))
    assert step.copy(delete_updates=True)(data) == 3 * (6 - 20)
    assert step.copy(swap={w: v, v: w}, delete_updates=True)(data) == 3 * (10 - 12)
    assert step.copy(swap={w: other})(data) == 3 * (14 - 20)
    assert copy.copy(step)(data) == 3 * (6 - 20)
    assert_same(sharding.get_value(w), np.arange(4.0) + 1)
    assert_same(sharding.get_value(other), np.arange(4.0) + 3)
    with pytest.raises(ValueError, match="no shared variable of this function"):
        step.copy(swap={other: w})


@pytest.mark.world(2, linkers=["numba"], marks=pytest.mark.extended)
def test_a_bad_argument_on_one_rank_stops_the_call_on_all(mode):
    _, step = training_step(mode)
    with pytest.raises(TypeError, match="Wrong number of dimensions"):
        step(np.zeros((2, 2) if R == 1 else 2))
    assert step(np.full(2, 3.0))[1] == 8 * N


class Sign(training.Compressor):
    def compress(self, vector, uniform):
        return [vector > 0]

    def decompress(self, message, length):
        return 2.0 * message[0] - 1


#: Without C code, which takes long to compile.
DEBUG = {"check_c_code": False, "stability_patience": 2}
WAYS = {
    "debug": lambda: {"mode": DebugMode(**DEBUG)},
    "preallocated": lambda: {"mode": DebugMode(**DEBUG, check_preallocated_output=["previous"])},
    "nan guard": lambda: {"mode": NanGuardMode(True, True, True, optimizer="fast_compile")},
    "monitor": lambda: {"mode": MonitorMode(optimizer="fast_compile")},
    "profile": lambda: {"mode": PYTHON, "profile": ProfileStats(atexit_print=False)},
}


@pytest.mark.parametrize("way", WAYS)
def test_each_exchange_runs_once_and_in_its_turn(way):
    x = pt.dvector("x")
    ring = po.sendrecv(x, NEXT, PREVIOUS)
    peak = po.wait(po.start_all_reduce(2 * x, "max"))
    steps = pytensor.scan(po.all_reduce, outputs_info=x, n_steps=2, return_updates=False)
    # The ranks' graphs differ, and so do their rewrites.
    message = po.send(x + 0, dest=1) if R == 0 else po.recv(x, source=0) * 1
    signs, updates = training.average_gradients([x], Sign())
    outputs = [ring, peak, steps[-1], message, pytensor.grad(ring.sum() * (R + 1), x), *signs]
    with pytensor.config.change_flags(cxx=""):
        function = pytensor.function([x], outputs, updates=updates, **WAYS[way]())
        for _ in range(2):
            results, ran = calls(function, [R + 1.0])
            wanted = [PREVIOUS + 1, 2 * N, TOTAL * N, 1, NEXT + 1, 1]
            assert_same(np.concatenate(results), wanted)
            assert ran.pop("all_reduce(sum)") == 2 and set(ran.values()) == {1}


def test_debug_mode_with_a_compressor_that_counts_its_steps():
    x = pt.dvector()
    means, updates = training.average_gradients([x], training.TopK(0.5))
    function = pytensor.function([x], means, updates=updates, mode=DebugMode(**DEBUG))
    assert [function([2, 3])[0].tolist() for _ in range(2)] == [[0, 3], [4, 0]]


@pytest.mark.filterwarnings("ignore:The `mode` argument of `scan`")
def test_a_scan_that_asks_for_another_linker():
    x = pt.dscalar()
    steps = pytensor.scan(po.all_reduce, None, x, n_steps=2, mode="NUMBA", return_updates=False)
    assert_same(pytensor.function([x], steps, mode=PYTHON)(1), [N, N**2])


class Fickle(Op):
    """Its two implementations disagree."""

    __props__ = ()

    def make_node(self, x):
        return Apply(self, [x], [x.type()])

    def perform(self, node, inputs, storage):
        storage[0][0] = inputs[0] + 1

    def debug_perform(self, node, inputs, storage):
        storage[0][0] = inputs[0] + 2

    def make_thunk(self, *args, **kwargs):
        return super().make_thunk(*args, **kwargs)


def test_debug_mode_still_checks_local_work(capsys):
    x = pt.dvector()
    function = pytensor.function([x], Fickle()(po.all_reduce(x)), mode=DebugMode(**DEBUG))
    with pytest.raises(BadThunkOutput):
        function([1.0])
    po.print_schedule(function)
    assert "all_reduce(sum) at" in capsys.readouterr().out
