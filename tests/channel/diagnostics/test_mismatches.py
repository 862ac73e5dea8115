"""Ranks that disagree all get an error that says how, and can then go on."""

import contextlib

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.scan.utils import until

import platoon_ops as po
from channel import PlatoonError
from linkers import PYTHON, run
from oracle import LAST, NEXT, PREVIOUS, WORKER, N, R

pytestmark = [
    pytest.mark.world(3, marks=pytest.mark.core),
    pytest.mark.world(3, transport="mpi", marks=pytest.mark.extended),
    pytest.mark.world(4, hosts=2, marks=pytest.mark.extended),
    pytest.mark.world(2, linkers=["jax"], marks=pytest.mark.extended),
    pytest.mark.world(3, jax_callbacks=True, linkers=["jax"], marks=pytest.mark.extended),
    pytest.mark.world(3, stand_in=True, linkers=["jax"], marks=pytest.mark.extended),
    pytest.mark.min_ranks(2),
]

ODD = R == LAST  #: This rank is the odd one out.
x = pt.dscalar("x")
m = pt.dmatrix("m")


@contextlib.contextmanager
def refused(*words):
    with pytest.raises(PlatoonError) as caught:
        yield
    for word in (*words, "test_mismatches.py:"):
        assert word in str(caught.value)
    assert WORKER.all_reduce(1) == N


@pytest.mark.not_on(hosts=2)
@pytest.mark.world(2, linkers=["numba"], marks=pytest.mark.slow)
def test_shapes_on_the_thousandth_call(mode):
    function = pytensor.function([m], po.all_reduce(m), mode=mode)
    for _ in range(1000):
        function(np.ones((2, 3)))
    with refused("all_reduce(sum)", "float64 (2, 3)", f"rank {LAST} has float64 (3, 2)"):
        function(np.ones((3, 2) if ODD else (2, 3)))


@pytest.mark.parametrize("count", [3, 200_000])
def test_an_array_is_left_alone(count):
    values = np.ones(count + ODD)
    with refused("Shapes must agree"):
        WORKER.all_reduce(values, "sum", values)
    assert (values == 1).all()


@pytest.mark.parametrize("count", [3, 200_001])
def test_two_ranks_agree_again_whichever_ways_their_sizes_took(count):
    if R in (0, LAST):
        pair = WORKER.group([0, LAST])
        values = np.ones(count if ODD else 200_000)
        with pytest.raises(PlatoonError, match="Shapes must agree"):
            WORKER.all_reduce(values, "sum", values, group=pair)
        assert (values == 1).all()
        assert (WORKER.all_reduce(np.full(200_000, R), group=pair) == LAST).all()


@pytest.mark.parametrize(
    ("odd", "usual", "words"),
    [
        (lambda: po.all_reduce(x, "max"), lambda: po.all_reduce(x), ["(max)", "(sum)"]),
        (lambda: po.broadcast(x), lambda: po.all_reduce(x), ["broadcast", "all_reduce"]),
        (lambda: po.reduce(x, root=1), lambda: po.reduce(x), ["root=1", "root=0"]),
        (lambda: po.all_reduce(x, name="a"), lambda: po.all_reduce(x), ["name='a'"]),
        (lambda: po.gather(x.astype("int64")), lambda: po.gather(x), ["int64", "float64"]),
        (lambda: po.all_reduce([x, x]), lambda: po.all_reduce([x]), ["() + float64"]),
        (
            lambda: po.all_gather(pt.ones((1, 2)), axis=0),
            lambda: po.all_gather(pt.ones((4, 3)), axis=0),
            ["(1, 2)", "(4, 3)"],
        ),
        (
            lambda: po.scatter(pt.ones(N + 1), LAST),
            lambda: po.scatter(pt.ones(N), LAST),
            ["needs a row for each"],
        ),
        (
            lambda: po.wait(po.start_all_reduce(pt.ones(2))),
            lambda: po.wait(po.start_all_reduce(pt.ones(3))),
            ["(2,)", "(3,)"],
        ),
    ],
)
def test_different_exchanges(odd, usual, words):
    with refused(f"rank {LAST}", *words):
        run([x], odd() if ODD else usual(), 1.0)


def test_a_skipped_collective():
    first, second = po.all_reduce(x), po.all_reduce(2 * x)
    with refused(f"rank {LAST} has none", "all_reduce(sum)", "consume"):
        run([x], [second] if ODD else [first, second], 1.0)


def test_different_functions_after_their_first_calls():
    one = pytensor.function([x], po.all_reduce(x), mode=PYTHON)
    two = pytensor.function([x], po.all_reduce(po.all_reduce(x)), mode=PYTHON)
    one(1.0), two(1.0)
    with refused("functions differ"):
        (one if ODD else two)(1.0)


def test_a_missing_backward_collective():
    cost = x * po.all_reduce(pt.ones(()) if ODD else x)
    with refused("backward all_reduce", "platoon_ops.grad"):
        run([x], pytensor.grad(cost, x), 1.0)


def test_scan_lengths(mode):
    count = pt.constant(3 + ODD) if mode == "JAX" else pt.lscalar()
    states = pytensor.scan(po.all_reduce, outputs_info=[x], n_steps=count, return_updates=False)
    with refused("Scan lengths must agree", f"rank {LAST}"):
        run([x, pt.lscalar() if mode == "JAX" else count], states, 1.0, 3 + ODD, mode=mode)


def test_while_loops_that_stop_apart():
    def step(h):
        return h + po.all_reduce(h, "mean"), until(h > 4 + 4 * ODD)

    with refused("Scan lengths must agree"):
        run([x], pytensor.scan(step, outputs_info=[x], n_steps=9, return_updates=False), 1.0)


@pytest.mark.parametrize(
    ("like", "name", "word"),
    [
        (np.ones((3, 2)), None, "(3, 2)"),
        (np.ones((2, 3), "f"), None, "float32"),
        (np.ones((2, 3)), "b", "'b'"),
    ],
)
def test_a_message_that_is_not_expected(like, name, word):
    WORKER.send(np.ones((2, 3)), NEXT)
    with refused(f"rank {PREVIOUS} sent", word):
        run([], po.recv(like, PREVIOUS, name=name))


def test_the_gradient_of_another_message():
    if R == 0:
        sent = po.send(x, 1)
        run([x], sent, 1.0)  # Rank 1 returns a gradient for this one too.
        with pytest.raises(PlatoonError, match="derivative of another message"):
            run([x], pytensor.grad(sent, x), 1.0)
    elif R == 1:
        message = po.recv(x, 0)
        run([x], pytensor.grad(message**2, x), 1.0)
        run([x], message, 1.0)


def test_a_rank_outside_the_group():
    group = WORKER.group([NEXT])
    with refused("is not in the group"):
        run([x], po.all_reduce(x, group=group), 1.0)
