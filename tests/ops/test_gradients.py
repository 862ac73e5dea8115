"""The gradient convention, by cases whose answers are known by hand."""

import contextlib

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.builders import OpFromGraph
from pytensor.gradient import GradientError, hessian, jacobian, pushforward
from pytensor.graph.utils import MissingInputError
from pytensor.tensor.optimize import minimize

import platoon_ops as po
from channel import PlatoonError
from linkers import PYTHON, run
from oracle import LAST, NEXT, PREVIOUS, WORKER, N, R, assert_same, sample

pytestmark = [
    pytest.mark.world(3, marks=pytest.mark.core),
    pytest.mark.world(2, linkers=["jax"], marks=pytest.mark.extended),
    pytest.mark.world(3, jax_callbacks=True, linkers=["jax"], marks=pytest.mark.extended),
    pytest.mark.world(3, stand_in=True, linkers=["jax"], marks=pytest.mark.extended),
]

TOTAL = N * (N + 1) / 2
x = pt.dscalar("x")
v = pt.dvector("v")


def test_own_and_replicated_results(mode):
    costs = [po.all_reduce(x) ** 2, po.all_reduce(x, replicated=True) ** 2]
    costs.append((R + 1) * po.all_gather((R + 1) * x).sum())
    own, once, gathered = run([x], [pytensor.grad(c, x) for c in costs], R + 1.0, mode=mode)
    assert (own, once, gathered) == (2 * TOTAL * N, 2 * TOTAL, (R + 1) * TOTAL)


def test_replicated_gather_and_broadcast(mode):
    shard = np.arange(R + 1) * 2.0 + 1
    sizes = list(range(1, N + 1)) if mode == "JAX" else None
    whole = po.all_gather(v, axis=0, sizes=sizes, replicated=True)
    rows = po.all_gather(v[0], replicated=True)
    first = po.broadcast(v[0], LAST, replicated=True)
    gs = [pytensor.grad(c, v) for c in ((whole**2).mean(), (rows**2).sum(), first**3)]
    results = run([v], gs, shard, mode=mode)
    assert_same(results[0], 2 * shard / TOTAL)
    assert (results[1][0], results[2][0]) == (2, 3 * (R == LAST))


@pytest.mark.min_ranks(3)
def test_product_with_a_zero():
    group = WORKER.group([0, 1, 2])
    if R < 3:
        g = pytensor.grad(po.all_reduce(x, "prod", replicated=True, group=group), x)
        mixed = pytensor.grad(g * int(R == 0), x)
        assert run([x], [g, mixed], [0.0, 2.0, 3.0][R]) == [[6, 0], [0, 3], [0, 2]][R]


def test_ties_share_and_nan_spreads():
    y = po.all_reduce(v, "max", replicated=True)
    value, g = run([v], [y, pytensor.grad(y[:2].sum(), v)], [1, R, np.nan if R == 0 else 1])
    assert np.isnan(value[2])
    assert_same(g, [1 / N, R == LAST, 0])


def test_second_and_forward_derivatives_of_a_replicated_sum(mode):
    y = po.all_reduce((R + 1) * po.replicate(x), replicated=True)
    second = pytensor.grad(pytensor.grad(y**2, x), x)
    forward = [pushforward(y, x, pt.ones_like(x), use_op_pushforward=d) for d in (False, True)]
    assert run([x], [second, *forward], 0.5, mode=mode) == [2 * TOTAL**2, TOTAL, TOTAL]


def test_hessian():
    data = [sample(r, (4, 3)) for r in range(N)]
    cost = po.all_reduce(((data[R] @ po.replicate(v)) ** 2).sum(), replicated=True)
    assert_same(run([v], hessian(cost, v), np.ones(3)), sum(2 * d.T @ d for d in data))


@pytest.mark.min_ranks(2)
def test_an_unmarked_replicated_value_is_refused(mode):
    s = po.all_reduce(x, replicated=True)
    with pytest.raises(PlatoonError, match=r"Wrap it in replicate\("):
        run([x], pytensor.grad(x / s, x), R + 1.0, mode=mode)
    with pytest.raises(PlatoonError, match="replicate at test_gradients.py.* on rank 1"):
        run([x], po.replicate(x), float(R), mode=mode)


def test_two_replicated_sums():
    cost = po.all_reduce(x**2, replicated=True) + po.all_reduce(abs(x), replicated=True)
    assert run([x], pytensor.grad(cost, x), R - 0.5) == 2 * (R - 0.5) + np.sign(R - 0.5)


@pytest.mark.min_ranks(2)
def test_a_rank_with_no_parameter(mode):
    if R == 0:
        cost = po.consume(0.0, po.send(2 * v, 1))
        assert_same(run([v], po.grad(cost, v), [1, 2], mode=mode), [8, 16])
    elif R == 1:
        cost, _ = po.value_and_grad((po.recv(pt.zeros(2), 0) ** 2).sum(), [])
        assert run([], cost, mode=mode) == 20


@pytest.mark.min_ranks(2)
@pytest.mark.world(2, linkers=["numba"], marks=pytest.mark.slow)
def test_there_and_back(mode):
    if R == 0:
        cost = 3 * po.recv(po.send(2 * x, 1), 1)
        assert run([x], pytensor.grad(cost, x), 1.0, mode=mode) == 60
    elif R == 1:
        reply = po.send(10 * po.recv(pt.zeros(()), 0), 0)
        assert run([], po.value_and_grad(po.consume(0.0, reply), [])[0], mode=mode) == 0


@pytest.mark.world(2, linkers=["numba"])
def test_a_gradient_returns_to_the_actual_sender(mode):
    cost = po.consume(0.0, po.send(x, 0))
    for _ in range(N * (R == 0)):
        message, sender = po.recv(pt.zeros(()), None)
        cost += (sender + 1) * message**2
    assert run([x], po.grad(cost, x), R + 5.0, mode=mode) == 2 * (R + 1) * (R + 5)


def test_seed():
    g = po.grad(po.consume(0.0, po.all_reduce(3 * x), seed=True), x)
    assert run([x], g, 1.0) == 3 * N


def test_constant_inputs_take_part():
    y = po.all_reduce(x if R == 0 else pt.constant(1.0, dtype="float64"))
    cost, gs = po.value_and_grad(y**2, [x] * (R == 0))
    assert run([x], [cost, *gs], 1.0) == [N**2, 2 * N**2][: 1 + (R == 0)]


@pytest.mark.min_ranks(2)
def test_a_pipeline_inside_scans(mode):
    v = pt.vector(shape=(2,))
    if R == 0:
        sent = pytensor.scan(lambda item: po.send(item**2, 1), [v], return_updates=False)
        assert_same(run([v], po.grad(po.consume(0.0, sent), v), [1, 2], mode=mode), [4, 32])
    elif R == 1:
        got = pytensor.scan(lambda: po.recv(pt.zeros(()), 0) ** 2, n_steps=2, return_updates=False)
        assert run([], po.value_and_grad(got.sum(), [])[0], mode=mode) == 17


def test_an_exchange_before_a_scan_stays_outside_it():
    theta = po.replicate(x)
    states = pytensor.scan(
        lambda h: h * theta, outputs_info=[pt.ones(())], n_steps=R + 2, return_updates=False
    )
    cost = po.all_reduce(states[-1] + theta, replicated=True)
    assert run([x], pytensor.grad(cost, x), 2.0) == sum(
        (r + 2) * 2 ** (r + 1) + 1 for r in range(N)
    )


def test_minimize():
    data = [sample(r, (5, 2)) for r in range(N)]
    scale = pt.dscalar()
    local = ((po.replicate(v) - po.replicate(scale) * data[R]) ** 2).sum()
    best, _ = minimize(po.all_reduce(local, replicated=True), v, optimizer_kwargs={"tol": 1e-10})
    found, slope = run([v, scale], [best, pytensor.grad(best.sum(), scale)], np.zeros(2), 2.0)
    assert_same(found, 2 * np.concatenate(data).mean(0), 1e-6)
    assert_same(slope, np.concatenate(data).mean(0).sum(), 1e-6)


def test_verify_grad():
    def program(own, shared):
        return po.sendrecv(pt.tanh(own) * po.replicate(shared), NEXT, PREVIOUS) ** 2

    point = [sample(R, 3), np.ones(3)]
    po.verify_grad(program, point, replicated_inputs=[False, True], mode=PYTHON)
    total = lambda a: po.all_reduce(a**2, replicated=True)  # noqa: E731
    po.verify_grad(total, point[:1], replicated_output=True, mode=PYTHON)
    with pytest.raises(GradientError, match=f"rank {LAST}'s own inputs"):
        factor = 1.01 if R == LAST else 1.0
        wrong = lambda a: po.all_reduce(pytensor.gradient.grad_scale(a, factor))  # noqa: E731
        po.verify_grad(wrong, point[:1], mode=PYTHON)


@pytest.mark.min_ranks(2)
def test_messages_in_a_scan_may_face_plain_ones_from_any_source():
    """The backward pass must not repeat them: the senders could come in another order."""
    if R:
        assert run([x], po.grad(po.consume(0.0, po.send(x, 0)), x), 1.0) == 2 * R
        return

    def step():
        message, sender = po.recv(pt.zeros(()), None)
        return sender * message**2

    terms = pytensor.scan(step, n_steps=pt.cast(x, "int64"), return_updates=False)
    assert run([x], po.value_and_grad(terms.sum(), [])[0], N - 1.0) == TOTAL - N


def test_a_scan_of_integers_still_returns_gradients():
    def step(count, x):
        return po.consume(count + 1, po.send(2 * x, NEXT))

    counts = pytensor.scan(
        step, None, [pt.constant(0, dtype="int64")], [x], 2, return_updates=False
    )
    got = po.recv(x, PREVIOUS) + po.recv(x, PREVIOUS)
    assert run([x], po.grad(po.consume(got, counts), x), 1.0) == 4


def test_static_shapes_survive_in_a_scan():
    state = pt.tensor(shape=(1, 2))
    states = pytensor.scan(
        lambda h: po.all_gather(h, axis=0).sum(0, keepdims=True), None, [state], n_steps=2,
        return_updates=False,
    )  # fmt: skip
    assert_same(run([state], pytensor.grad(states[-1].sum(), state), np.ones((1, 2))), [[N**2] * 2])


def test_jacobian_of_a_scan():
    states = pytensor.scan(po.all_reduce, None, [x], n_steps=2, return_updates=False)
    assert_same(run([x], jacobian(states, x, vectorize=True), 1.0), [N, N**2])


def test_op_from_graphs_with_choices_of_their_own():
    weight = pytensor.shared(2.0)
    custom = OpFromGraph(
        [x], [po.all_reduce(x)], pullback=lambda i, o, g: [5 * po.all_reduce(g[0])]
    )
    backward_only = OpFromGraph([x], [x * 1], pullback=lambda i, o, g: [po.all_reduce(g[0])])
    costs = [custom(x) + custom(3 * x), backward_only(x) + backward_only(3 * x)]
    with contextlib.suppress(MissingInputError):  # Only PyTensor 3.0 takes shared variables in.
        costs.append(2 * OpFromGraph([x], [po.all_reduce(x * weight)])(x))
    gradients = run([x], [pytensor.grad(cost, x) for cost in costs], 1.0)
    assert gradients == [20 * N, 4 * N, 4 * N][: len(costs)]
