"""``optimize`` finds the serial optimum of a cost whose marks are missing."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
import scipy.optimize

import platoon_ops as po
from channel import Worker
from linkers import PLAIN
from platoon_ops import parallel as par
from platoon_ops import training
from replica_warnings import quiet, warned_once

pytestmark = [pytest.mark.world(2), pytest.mark.world(3, marks=pytest.mark.extended)]

DATA = np.linspace(0.5, 3, 6)


def plain(k, rows, total):
    return total(((k * rows - rows**2) ** 2).sum())


def with_a_penalty(k, rows, total):
    scale = pt.exp(k)
    return total(((scale * rows - 1) ** 2).sum()) + (scale - 2) ** 2


def with_a_mean_in_between(k, rows, total):
    mean = total(pt.sin(k * rows).sum()) / 6
    return total(((rows * mean - k) ** 2).sum()) + mean**2


def in_a_scan(k, rows, total):
    options = {"non_sequences": [k], "n_steps": 3, "return_updates": False}
    states = pytensor.scan(lambda h, k: h + k * rows, outputs_info=[pt.zeros(len(rows))], **options)
    return total(((states[-1] - 1) ** 2).sum()) + k**2


def summed_in_a_scan(k, rows, total):
    def step(h, k):
        return total(pt.sin(h + k * rows).sum()) / 6

    options = {"non_sequences": [k], "n_steps": 2, "return_updates": False}
    return (pytensor.scan(step, outputs_info=[pt.zeros(())], **options)[-1] - 0.7) ** 2 + k**2


MODELS = plain, with_a_penalty, with_a_mean_in_between, in_a_scan, summed_in_a_scan


@pytest.mark.parametrize("replicated", [True, False])
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("method", ["L-BFGS-B", "trust-ncg"])
def test_the_optimum_is_the_serial_one(model, replicated, method):
    x = pt.dscalar()
    serial = pytensor.function([x], model(x, DATA, lambda y: y), mode=PLAIN)
    expected = scipy.optimize.minimize(lambda v: serial(v[0]), [0.3]).x

    k = pytensor.shared(0.3, "k")
    rows = DATA[Worker().global_rank :: Worker().global_size]
    cost = model(k, rows, lambda y: po.all_reduce(y, replicated=replicated))
    with quiet():
        result = par.optimize(cost, k, method=method, mode=PLAIN)
    np.testing.assert_allclose([k.get_value(), *result.x], [*expected, *expected], atol=1e-4)


def test_a_parameter_beside_a_halo():
    size = Worker().global_size
    u, k = par.shared(np.ones(2 * size), par.Partition(size)), pytensor.shared(3.0)
    target = np.arange(2.0 * size)
    par.optimize(par.mean_squared_error(u.like(k * par.halo(u, 1)[1:-1]), target), k, mode=PLAIN)
    np.testing.assert_allclose(k.get_value(), target.mean(), atol=1e-5)


def test_blocks_that_are_split_by_hand():
    rank = Worker().global_rank
    block = training.split(pytensor.shared(np.zeros(rank + 1)))
    cost = po.all_reduce(((block - rank - 1) ** 2).sum(), replicated=True)
    result = par.optimize(cost, block, mode=PLAIN)
    np.testing.assert_allclose(block.get_value(), rank + 1, atol=1e-5)
    np.testing.assert_allclose(result.x[:3], [1, 2, 2], atol=1e-5)


def test_a_cost_that_is_not_summed():
    k, rank = pytensor.shared(0.0), Worker().global_rank
    with warned_once("optimize at test_optimize_marks.py", "only rank 0's is minimised"):
        par.optimize((k - 1) ** 2 + rank * k**2, k, mode=PLAIN)  # All agree at the start.


@pytest.mark.world(4, marks=pytest.mark.extended)
@pytest.mark.min_ranks(4)
def test_a_sum_in_two_stages():
    mesh, k = Worker().mesh(a=2, b=2), pytensor.shared(0.0)
    own = (k - Worker().global_rank) ** 2
    with quiet():
        total = po.all_reduce(po.all_reduce(own, group=mesh["a"]), group=mesh["b"])
        par.optimize(total + k**2, k, mode=PLAIN)
    np.testing.assert_allclose(k.get_value(), 6 / 5, atol=1e-5)
