"""Random streams that differ by rank, and resume from a checkpoint."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

from oracle import NEXT, WORKER, N, R
from platoon_ops import training as tr

pytestmark = pytest.mark.world(3, marks=pytest.mark.core)


def test_seeds_differ_by_seed_and_by_position_in_the_group():
    seeds = WORKER.all_gather(np.array([tr.rank_seed(seed) for seed in range(5)]))
    assert np.unique(seeds).size == 5 * N
    assert tr.rank_seed(4, group=WORKER.group([R])) == seeds[0, 4]
    assert tr.rank_seed(4, group=WORKER.group(range(N)[::-1])) == seeds[N - 1 - R, 4]


def assert_differs_and_resumes(build, mode, path):
    """``build`` returns a draw and its updates. A second program must go on as the first does."""

    def program():
        noise, updates = build()
        draw = pytensor.function([], noise, updates=updates, mode=mode)
        return draw, tr.Checkpoint(path, state=updates)

    draw, checkpoint = program()
    before = np.array([draw() for _ in range(2)])
    checkpoint.save()
    after = np.array([draw() for _ in range(2)])
    assert np.unique(WORKER.all_gather(np.array([before, after]))).size == N * 4 * 3
    draw, checkpoint = program()
    checkpoint.load()
    np.testing.assert_array_equal([draw() for _ in range(2)], after)


def test_a_shared_generator(mode, tmp_path):
    def build():
        rng = pytensor.shared(np.random.default_rng(tr.rank_seed(0)))
        next_rng, noise = pt.random.normal(size=3, rng=rng, return_next_rng=True)
        return noise, [(rng, next_rng)]

    assert_differs_and_resumes(build, mode, tmp_path / "run.npz")


@pytest.mark.world(2, linkers=["numba", "jax"], marks=pytest.mark.extended)
def test_a_generator_of_the_step(mode, tmp_path):
    def build():
        step = pytensor.shared(0)
        _, noise = pt.random.normal(size=3, rng=tr.rank_generator(0, step), return_next_rng=True)
        return noise, [(step, step + 1)]

    assert_differs_and_resumes(build, mode, tmp_path / "run.npz")


@pytest.mark.min_ranks(2)
def test_bad_arguments():
    with pytest.raises(ValueError, match="0 or more"):
        tr.rank_seed(-1)
    with pytest.raises(TypeError, match="seed"):
        tr.rank_seed(None)
    with pytest.raises(ValueError, match="is not in the group"):
        tr.rank_seed(0, group=WORKER.group([NEXT]))
    with pytest.raises(TypeError, match="counts the calls"):
        tr.rank_generator(0, 3)
