"""Each slip is warned of once, with its line and its cure, and the same program cured is quiet."""

import pickle
import sys

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.executor import Function

import platoon_ops as po
from channel import Worker
from linkers import PLAIN
from platoon_ops import parallel as par
from platoon_ops import training
from platoon_ops.training import global_dynamics
from replica_warnings import collected, quiet, warned_once

pytestmark = [pytest.mark.world(2), pytest.mark.world(3, marks=pytest.mark.extended)]


def next_line():
    return f"test_slips.py:{sys._getframe(1).f_lineno + 1}"


def own_rows():
    return np.random.default_rng(Worker().global_rank).normal(size=(4, 3))


def weights(seed=100):
    return pytensor.shared(np.random.default_rng(seed).normal(size=3), "w")


def loss(w):
    return pt.tanh((own_rows() * w).sum(1) + 1).sum()


def train(updates, outputs=(), steps=1, mode=PLAIN):
    step = pytensor.function([], list(outputs), updates=updates, mode=mode)
    for _ in range(steps):
        step()
    return step


def descend(w, g):
    return [(w, w - 0.1 * g)]


# The two conventions


@pytest.mark.core
@pytest.mark.parametrize("grad", [pytensor.grad, po.grad])
def test_a_shared_value_in_own_work(grad):
    w = weights()
    marked = next_line()
    own = loss(po.replicate(w))
    cost = po.all_reduce(own + loss(2 * w) ** 2, replicated=True)
    with warned_once(marked, "Wrap the shared value in replicate"):
        grad(cost, w)


def test_a_missing_mark_inside_a_scan():
    w = weights()

    def cost(mark):
        def step(h, w):
            return po.all_reduce(loss(po.replicate(w) * mark(h)), replicated=True)

        options = {"non_sequences": [w], "n_steps": 3, "return_updates": False}
        return pytensor.scan(step, outputs_info=[pt.ones(())], **options)[-1]

    with warned_once("mixes the two conventions"):
        pytensor.grad(cost(lambda h: h), w)
    with quiet():
        train(descend(w, pytensor.grad(cost(po.replicate), w)))


@pytest.mark.core
def test_a_cost_that_counts_on_every_rank():
    w = weights()
    reduced = next_line()
    cost = po.all_reduce(loss(po.replicate(w))) + (w**2).sum()
    with warned_once(f"replicated=True to all_reduce(sum) at {reduced}", "times"):
        train(descend(w, pytensor.grad(cost, w)), steps=3)


def test_a_sum_that_each_rank_uses_in_its_own_way_is_no_slip():
    w = weights()
    cost = (po.all_reduce(loss(po.replicate(w))) - Worker().global_rank) ** 2 + (w**2).sum()
    with quiet():
        train(descend(w, pytensor.grad(cost, w)))


@pytest.mark.parametrize("start", [np.zeros(3), np.arange(3.0)])
def test_a_returned_gradient_that_is_one_ranks_term(start):
    w, b = pt.dvector("w"), pt.dscalar("b")
    cost = po.all_reduce(loss(w + po.replicate(b) * w.sum()) * (1 + w[0]), replicated=True)
    with collected() as texts:
        flat = pt.concatenate([g.ravel() for g in pytensor.grad(cost, [w, b])])
        pytensor.function([w, b], flat, mode=PLAIN)(start, b=1.0)
    assert len(texts) == 1 and "have the same w, b" in texts[0]


def test_blocks_are_no_slip():
    x = pt.dvector("x")
    blocks = par.from_block(x, par.Partition(Worker().global_size))
    cost = ((blocks - blocks.like(pt.constant(own_rows()[0]))) ** 2).sum()
    y = pt.dvector("y")
    other = po.all_reduce(loss(y), replicated=True)
    with quiet():
        pytensor.function([x], pytensor.grad(cost, x), mode=PLAIN)(np.zeros(3))
        pytensor.function([y], pytensor.grad(other, y), mode=PLAIN)(own_rows()[0])


def average(g, compressor=None):
    (mean,), updates = training.average_gradients([g], compressor)
    return mean, updates


def accumulate(w, g):
    accumulator = training.Accumulator([w])
    accumulator.add([g])
    (mean,), updates = accumulator.average()
    return mean, updates


REDUCTIONS = {
    "average": lambda w, g: average(g),
    "accumulate": accumulate,
    "compress": lambda w, g: average(g, training.TopK(0.5)),
    "mean": lambda w, g: (po.all_reduce(g + 0.1 * w, "mean"), []),
    "sum": lambda w, g: (po.all_reduce(g), []),
}
COSTS = {
    "own": loss,
    "term": lambda w: po.all_reduce(loss(w), replicated=True),
    "whole": lambda w: po.all_reduce(loss(po.replicate(w)), replicated=True),
    "summed": lambda w: loss(po.replicate(w)),
}
MIXED = {
    **{("term", name): "too small" for name in ("average", "accumulate", "compress", "mean")},
    **{("summed", name): "not their mean" for name in ("average", "accumulate", "mean")},
    **{(name, "compress"): "saves nothing" for name in ("whole", "summed")},
    **{(name, "sum"): "multiplies" for name in ("whole", "summed")},
}


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("cost", COSTS)
def test_reducing_a_gradient(cost, reduction):
    w, phrase = weights(), MIXED.get((cost, reduction))
    with warned_once("gradient of w", phrase) if phrase else quiet():
        g, updates = REDUCTIONS[reduction](w, pytensor.grad(COSTS[cost](w), w))
        pytensor.function([], [], updates=descend(w, g) + updates, mode=PLAIN)


# Parameters that drift apart


@pytest.mark.core
@pytest.mark.linkers("plain", "numba")
def test_a_forgotten_average(mode):
    w = weights()
    with warned_once("hold w alike", "test_slips.py", "average_gradients", "per_rank"):
        step = train(descend(w, pytensor.grad(loss(w), w)), steps=3, mode=mode)
    step()
    assert type(step) is Function  # None of the checks' code runs any more.


def test_a_difference_that_only_the_optimisers_state_shows():
    w, moment = pytensor.shared(1.0, "w"), pytensor.shared(0.0, "moment")
    new = 0.9 * moment + pytensor.grad((w - 5 - Worker().global_rank) ** 2, w)
    with warned_once("updates moment differently"):
        train([(moment, new), (w, w - 0.1 * pt.sign(new))])


def test_a_warm_up_from_zero():
    w, rate = weights(), pytensor.shared(0.0)
    with warned_once("hold w alike"):
        train([(w, w - rate * pytensor.grad(loss(w), w)), (rate, rate + 0.1)], steps=2)


def test_one_entry_of_many_parameters():
    params = [pytensor.shared(np.ones(20_000, "float32"), f"w{k}") for k in range(40)]
    grads = pytensor.grad(sum((w[:2] ** 2).sum() for w in params), params)
    grads[-1] = grads[-1][-1].inc(Worker().global_rank)
    with warned_once("hold w39 alike"):
        train([(w, w - g) for w, g in zip(params, grads, strict=True)])


def test_a_norm_over_this_ranks_blocks():
    size = Worker().global_size
    field, b = par.shared(np.arange(2.0 * size), par.Partition(size)), pytensor.shared(1.0, "b")
    grads = pytensor.grad(((field + b) ** 2).sum(), [field.local, b])
    norm = pt.sqrt(sum((g**2).sum() for g in grads))
    with warned_once("hold b alike", "clip_by_global_norm"):
        train([(p, p - g / norm) for p, g in zip([field.local, b], grads, strict=True)])


@pytest.mark.parametrize("reduction", ["average", "accumulate", "compress", "sum"])
def test_different_starts(reduction):
    for is_cured in (False, True):
        w = weights(seed=Worker().global_rank)
        g, updates = REDUCTIONS[reduction](w, pytensor.grad(loss(w), w))
        with quiet() if is_cured else warned_once("start from different values of w"):
            if is_cured:
                training.broadcast_parameters([w])
            train(descend(w, g) + updates)


def test_rounding_is_no_drift():
    w = weights()
    g = po.all_reduce(pytensor.grad(loss(w), w)) * (1 + 1e-13 * Worker().global_rank)
    with quiet():
        train(descend(w, g))


def elastic_rule(w):
    global_dynamics.EASGD().make_rule(w, weights(), 0.5)


def own_rule(w):
    pytensor.function([], [], updates=[(w, po.all_reduce(w) / 2)], mode=PLAIN)


@pytest.mark.parametrize("declare", [training.per_rank, training.split, elastic_rule, own_rule])
def test_deliberately_local_parameters(declare):
    w = weights()
    step = pytensor.function([], [], updates=descend(w, pytensor.grad(loss(w), w)), mode=PLAIN)
    with quiet(), pytensor.config.change_flags(mode="FAST_COMPILE"):
        declare(w)
        step()


def test_a_model_that_is_split_by_hand():
    w, bias = weights(seed=Worker().global_rank), pytensor.shared(np.zeros(3))
    grads = pytensor.grad(po.all_reduce(loss(w + bias), replicated=True), [w, bias])
    with quiet():
        train(descend(w, grads[0]) + descend(bias, grads[1]))


@pytest.mark.world(4, marks=pytest.mark.extended)
@pytest.mark.min_ranks(4)
def test_groups_that_train_models_of_their_own():
    team = Worker().mesh(team=2, data=2)["data"]
    w = weights()
    (g,), _ = training.average_gradients([pytensor.grad(loss(w), w)], group=team)
    with warned_once("hold w alike", "per_rank"):
        train(descend(w, g))
    with quiet():
        train(descend(training.per_rank(w), g))


@pytest.mark.world(4, marks=pytest.mark.extended)
@pytest.mark.min_ranks(4)
@pytest.mark.parametrize("is_marked", [False, True])
def test_a_layer_split_by_hand_on_a_mesh(is_marked):
    mesh = Worker().mesh(data=2, model=2)
    gain, block = pytensor.shared(np.ones(3), "gain"), weights(seed=mesh["model"].rank)
    hidden = gain * (1 + mesh["data"].rank)
    hidden = po.replicate(hidden, group=mesh["model"]) if is_marked else hidden
    cost = po.all_reduce((hidden * block).sum(), replicated=True, group=mesh["model"]) ** 2
    grads, _ = training.average_gradients(pytensor.grad(cost, [gain, block]), group=mesh["data"])
    with quiet() if is_marked else warned_once("hold gain alike", "replicate"):
        train(descend(gain, grads[0]) + descend(block, grads[1]))


def test_a_function_that_is_not_called_yet_pickles_plainly():
    w = weights()
    g = pytensor.grad(loss(w), w)
    step = pytensor.function([], g, updates=descend(w, g), mode=PLAIN)
    data = pickle.dumps(step)
    assert b"_checks" not in data and b"observers" not in data
    np.testing.assert_allclose(pickle.loads(data)(), g.eval(mode=PLAIN))


@pytest.mark.parametrize("name", ["seed", "length", "batch_size"])
def test_batches_that_differ(name):
    settings = {"seed": 1, "length": 8, "batch_size": 4}
    with quiet():
        list(training.Batches(**settings))
    settings[name] += Worker().global_rank
    with warned_once(f"rank 1 has {name}={settings[name] - Worker().global_rank + 1}"):
        batches = training.Batches(**settings)
        list(batches), list(batches)


@pytest.mark.parametrize("replicated", [False, True])
@pytest.mark.parametrize("use", [lambda t, g: g / 16, lambda t, g: t - 0.01 * g])
def test_a_log_density_without_replicate(use, replicated):
    v = pt.dvector("v")
    t = v[:3]
    density = po.all_reduce(loss(t), replicated=replicated) + (t**2).sum()
    with warned_once("Wrap", "in replicate(...) where"):
        pytensor.function([v], use(t, pytensor.grad(density, t)), mode=PLAIN)(np.arange(4.0))


def test_an_input_can_be_marked_as_each_ranks_own():
    u = training.per_rank(pt.dvector("u"))
    gradient = pytensor.grad(po.all_reduce(loss(u), replicated=True), u)
    with quiet():
        pytensor.function([u], gradient, mode=PLAIN)(np.zeros(3))


def test_a_discarded_average_beside_an_output_of_one_rank():
    w = weights()
    g = pytensor.grad(loss(w), w)
    training.average_gradients([g])
    with warned_once("Update it with the result of training.average_gradients"):
        train(descend(w, g), outputs=[loss(w)] if Worker().global_rank == 0 else [])


def test_different_starts_with_an_eager_mean():
    w, given = weights(seed=Worker().global_rank), pt.dvector()
    gradient = Worker().all_reduce(pytensor.grad(loss(w), w).eval(mode=PLAIN), "mean")
    with warned_once("start from different values of w"):
        pytensor.function([given], [], updates=descend(w, given), mode=PLAIN)(gradient)


def test_different_starts_with_an_accumulator_written_by_hand():
    w, total = weights(seed=Worker().global_rank), pytensor.shared(np.zeros(3))
    with warned_once("start from different values of w"):
        train([(total, total + pytensor.grad(loss(w), w))])
        train(descend(w, po.all_reduce(total, "mean")))


def test_local_steps_with_an_occasional_average_in_one_function():
    w, count = weights(), pytensor.shared(1)
    ((_, new),) = descend(w, pytensor.grad(loss(w), w))
    with quiet():
        train([(w, pt.switch(count % 2, new, po.all_reduce(new, "mean"))), (count, count + 1)])


def test_fits_that_one_rank_repeats_are_not_paired_wrongly():
    def fit(rate):
        w = weights()
        step = pytensor.function(
            [], [], updates=[(w, w - rate * pytensor.grad(w @ w, w))], mode=PLAIN
        )
        call = step.__call__
        call(), call()

    with quiet():
        if Worker().global_rank == 0:
            fit(0.3)
            fit(0.2)
        Worker().barrier()
        fit(0.1)
