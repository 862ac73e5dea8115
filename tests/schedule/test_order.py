"""PyTensor takes ops to be pure. Each test is one way in which that would go wrong."""

import pickle
import time

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor import ifelse
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.replace import graph_replace
from pytensor.scan.utils import until

import platoon_ops as po
from channel import PlatoonError
from linkers import PYTHON, run
from oracle import NEXT, PREVIOUS, WORKER, N, R, assert_same

pytestmark = [
    pytest.mark.world(3, marks=pytest.mark.core),
    pytest.mark.world(2, linkers=["numba"]),
    pytest.mark.world(2, linkers=["c"], marks=pytest.mark.extended),
    pytest.mark.world(2, linkers=["jax"], marks=pytest.mark.extended),
    pytest.mark.world(3, stand_in=True, linkers=["jax"], marks=pytest.mark.extended),
]

x, y = pt.dscalars("x", "y")
v = pt.dvector("v")


def flipped(items):
    """In opposite orders on odd and even ranks. It is its own inverse."""
    return list(items)[:: -1 if R % 2 else 1]


def test_independent_collectives_listed_in_opposite_orders(mode):
    a, b = po.all_reduce(x), po.all_reduce(y)
    cost = sum(flipped([a**2, 3 * b]))
    gs = flipped(pytensor.grad(cost, flipped([x, y])))
    results = flipped(run([x, y], flipped([a, b, *gs]), 1.0, 10.0, mode=mode))
    assert results == [N, 10 * N, 2 * N * N, 3 * N]


def test_nothing_merges_folds_or_vanishes_on_one_rank(mode):
    twins = [po.all_reduce(x), po.all_reduce(y if R else x)]
    constant = po.all_reduce(x if R else pt.constant(1.0, dtype="float64"))
    shaped, zeroed = po.all_reduce(v), po.all_reduce(2 * x)
    outputs = [*twins, constant, shaped.sum() if R else shaped.shape[0], zeroed * min(R, 1)]
    outputs.append(pytensor.grad(po.all_reduce(v.sum()), v)[0])
    results = run([x, y, v], outputs, 1.0, 2.0, [1.0, 1.0], mode=mode)
    assert results == [N, 2 * N - 1, N, 2 * N if R else 2, 2 * N * (R > 0), N]


def test_scans_are_neither_hoisted_from_nor_cut_short(mode):
    v = pt.vector(shape=(3,))
    steps = pytensor.scan(
        lambda item, x: po.all_reduce(item if R else x),
        [v],
        non_sequences=[x],
        return_updates=False,
    )
    constant = pytensor.scan(lambda: po.all_reduce(pt.ones(())), n_steps=3, return_updates=False)
    outputs = [steps[-1] if R % 2 else steps[0], constant.sum()]
    results = run([v, x], outputs, [1.0, 2.0, 3.0], 10.0, mode=mode)
    assert results == [10 + (N - 1) * (3 if R % 2 else 1), 3 * N]


def test_nested_and_while_loops():
    def outer(h):
        inner = pytensor.scan(
            lambda k: po.all_reduce(k, "mean") * 2,
            outputs_info=[h],
            n_steps=2,
            return_updates=False,
        )
        return inner[-1], until(inner[-1] > 50)

    states = pytensor.scan(outer, outputs_info=[x], n_steps=9, return_updates=False)
    value, g = run([x], [states, pytensor.grad(states[-1], x)], 1.0)
    assert_same(value, [4, 16, 64])
    assert_same(g, 64)


def test_ifelse_runs_the_exchanges_of_both_branches(mode):
    result = ifelse(y > 0, po.all_reduce(x), po.all_reduce(2 * x))
    value, g = run([x, y], [result, pytensor.grad(result, x)], 1.0, R % 2, mode=mode)
    assert value == (N if R % 2 else 2 * N)
    assert g == N // 2 + 2 * (N - N // 2)


def test_both_ranks_send_a_mebibyte_first(mode):
    sent = po.send(v, NEXT)
    got = po.consume(po.recv(pt.zeros(1 << 17), PREVIOUS), sent)
    value, g = run([v], [got, po.grad((got**2).sum(), v)], np.full(1 << 17, R + 1.0), mode=mode)
    assert (value == PREVIOUS + 1).all() and (g == 2 * (R + 1)).all()


def test_two_grad_calls_on_one_node():
    total = po.all_reduce(x)
    gs = [pytensor.grad(total * k, x) for k in (1, 10)]
    assert flipped(run([x], flipped(gs), 1.0)) == [N, 10 * N]


@pytest.mark.parametrize("copy", ["graph_replace", "pickle"])
def test_copies_are_refused_until_they_are_ordered(copy):
    total = po.all_reduce(x)

    def again(argument):
        start, end = pickle.loads(pickle.dumps((x, total))) if copy == "pickle" else (x, total)
        return graph_replace(end, {start: argument})

    with pytest.raises(PlatoonError, match="stands twice.*consume"):
        pytensor.function([y], flipped([again(y), again(2 * y)]), mode=PYTHON)
    first = again(y)
    second = again(po.consume(2 * y, first))
    outputs = [first, second, pytensor.grad(first + 5 * second, y)]
    assert flipped(run([y], flipped(outputs), 1.0)) == [N, 2 * N, 11 * N]


def test_an_op_from_graph_runs_where_it_is_called():
    box = OpFromGraph([x], [po.all_reduce(x)])
    a = po.all_reduce(y)
    b = box(2 * y) if R else po.all_reduce(2 * y)
    assert flipped(run([y], flipped([a, b, box(3 * y)]), 1.0)) == [N, 2 * N, 3 * N]


def test_compiling_sends_nothing():
    WORKER.counters(reset=True)
    if R == 0:
        pytensor.function([], po.all_reduce(pt.ones(3)), mode=PYTHON)
    assert WORKER.counters() == {}
    assert run([x], po.all_reduce(x), 1.0) == N


def test_waits_in_opposite_orders(mode):
    handles = [po.start_all_reduce(x), po.start_all_reduce(y)]
    a, b = flipped([po.wait(handle) for handle in flipped(handles)])
    outputs = [a, b, *pytensor.grad(a**2 + 3 * b, [x, y])]
    assert run([x, y], outputs, 1.0, 10.0, mode=mode) == [N, 10 * N, 2 * N * N, 3 * N]
    with pytest.raises(ValueError, match="already been waited"):
        po.wait(handles[0])


@pytest.mark.min_ranks(2)
def test_a_message_between_start_and_wait():
    mine = po.recv(x, 0) if R == 1 else x
    handle = po.start_all_reduce(mine)
    sent = [po.send(3 * x, 1)] if R == 0 else []
    cost = po.consume(po.wait(handle), *sent)
    assert run([x], [cost, po.grad(cost, x)], 1.0) == [N + 2, [4 * N, 0, N][min(R, 2)]]


def test_local_work_lies_between_start_and_wait():
    handle = po.start_all_reduce(v)
    function = pytensor.function([v], [pt.sort(v), po.wait(handle), pt.cumsum(v)], mode=PYTHON)
    names = [str(node.op) for node in function.maker.fgraph.toposort()]
    start, wait, *work = (
        next(i for i, name in enumerate(names) if word in name)
        for word in ("start", "wait", "Sort", "Cum")
    )
    assert start < min(work) and max(work) < wait
    assert function.copy()([1.0])[1] == N


@pytest.mark.min_ranks(2)
def test_a_barrier_holds(mode):
    function = pytensor.function([x], po.barrier(x), mode=mode)
    function(1.0)
    time.sleep(0.1 * (R == 0))
    arrived = time.monotonic()
    assert function(2.0) == 2
    left = time.monotonic()
    assert left >= WORKER.all_reduce(arrived, "max")
