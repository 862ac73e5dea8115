"""Batches, metrics and schedules."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

from linkers import PYTHON
from oracle import LAST, WORKER, N, R
from platoon_ops import training as tr

pytestmark = pytest.mark.world(3, marks=pytest.mark.core)


@pytest.mark.parametrize(("length", "size"), [(31, 4), (2, 5), (12, 1)])
def test_every_row_comes_once_an_epoch(length, size):
    batches, epochs = tr.Batches(length, size, seed=3), []
    for _ in range(2):
        steps = [WORKER.all_gather(rows, axis=0) for rows in batches]
        assert len(steps) == len(batches) and all(len(step) == size for step in steps[:-1])
        epochs.append(np.concatenate(steps).tolist())
        assert sorted(epochs[-1]) == list(range(length))
    assert batches.epoch == 2 and (length < 5 or epochs[0] != epochs[1])


def test_ranks_with_unequal_numbers_of_batches():
    param, x = pytensor.shared(float(R)), pt.dvector()
    tr.broadcast_parameters([param])
    (g,), _ = tr.average_gradients([param - x.mean()], weight=x.shape[0])
    step = pytensor.function([x], [], updates=[(param, param - g)], mode=PYTHON)
    own = [np.full(2, float(index)) for index in range(10 + (R == LAST))]
    assert len([step(batch) for batch in tr.in_step(own, np.zeros(0))]) == 11
    assert param.get_value() == 10


def test_metrics_and_schedules():
    means = tr.average_metrics({"b": R, "a": 2}, weight=R + 1)
    assert means == pytest.approx({"b": 2 * (N - 1) / 3, "a": 2})
    schedule, t = tr.PiecewiseLinear([0, 2, 6], [0, 1, 0.5]), pt.dvector()
    times, wanted = [-1, 1, 2, 4, 9], [0, 0.5, 1, 0.75, 0.5]
    assert (
        list(map(schedule, times)) == wanted == schedule(t).eval({t: times}, mode=PYTHON).tolist()
    )


@pytest.mark.parametrize("seed", [0, 2**63 + 1, 2**127 + 5])
def test_batches_resume_with_a_seed_of_any_length(seed):
    first, resumed = (tr.Batches(20, 20, seed=seed) for _ in range(2))
    resumed.set_value(first.get_value())
    assert first.get_value().dtype == np.int64
    np.testing.assert_array_equal(next(iter(resumed)), next(iter(first)))
