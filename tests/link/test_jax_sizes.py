"""Gathers and scatters along an axis under JAX, whose lengths travel while it traces."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

import platoon_ops as po
from channel import PlatoonError
from lowering import assert_no_python_callback
from oracle import LAST, WORKER, N, R, assert_same, sample, split

pytestmark = [
    pytest.mark.world(2, linkers=["jax"], marks=pytest.mark.extended),
    pytest.mark.world(3, stand_in=True, linkers=["jax"], marks=pytest.mark.slow),
]

BLOCKS = [sample(r, (2 + r, 3)) for r in range(N)]
WHOLE = np.concatenate(BLOCKS)


def lengths_exchanged():
    counters = WORKER.counters()
    return sum(traffic.calls for title, traffic in counters.items() if "[lengths]" in title)


@pytest.mark.parametrize("shape", [BLOCKS[R].shape, (None, None)], ids=["typed", "untyped"])
def test_uneven_blocks_there_and_back(shape, mode):
    x = pt.tensor(shape=shape)
    whole = po.all_gather(x, axis=0, replicated=True)
    even = po.scatter(po.gather(2 * x.T, LAST, axis=1), LAST, axis=1)
    numbered = whole.reshape((whole.shape[0] * 3,)) * pt.arange(whole.shape[0] * 3)
    outputs = [whole, even, po.wait(po.start_all_gather(even, axis=1)), numbered]
    outputs.append(pytensor.grad((whole**3).sum(), x))
    function = pytensor.function([x], outputs, mode=mode)
    wanted = [WHOLE, split(2 * WHOLE.T, R, N, axis=1), 2 * WHOLE.T]
    wanted += [WHOLE.ravel() * np.arange(WHOLE.size), 3 * BLOCKS[R] ** 2]
    before = lengths_exchanged()
    for _ in range(2):
        for result, value in zip(function(BLOCKS[R]), wanted, strict=True):
            assert_same(result, value)
        assert lengths_exchanged() == before + 4
    assert_no_python_callback(function, BLOCKS[R])


def test_all_to_all_with_each_ranks_own_sizes(mode):
    x = pt.dvector()
    arrived, counts = po.all_to_all(x, axis=0, sizes=[R + 1] * N)
    back, _ = po.all_to_all(arrived**2, axis=0, sizes=counts)
    value = np.arange(N * (R + 1.0))
    outputs = [counts, back, pytensor.grad(back.sum(), x), po.all_to_all(x, axis=0)[0]]
    results = pytensor.function([x], outputs, mode=mode)(value)
    evenly = np.concatenate([np.arange(R * n, (R + 1) * n) for n in range(1, N + 1)])
    for result, wanted in zip(results, [range(1, N + 1), value**2, 2 * value, evenly], strict=True):
        assert_same(result, wanted)


@pytest.mark.slow
def test_in_a_scan(mode):
    x = pt.dmatrix()

    def step(state, fixed):
        return state * po.all_gather(state, axis=0).mean() + po.all_gather(fixed, axis=0).sum()

    def loop(fixed):
        return pytensor.scan(step, None, [x], [fixed], n_steps=2, return_updates=False)[-1]

    with pytest.raises(PlatoonError, match="non-sequences need static shapes"):
        pytensor.function([x], loop(x), mode=mode)
    x = pt.tensor(shape=BLOCKS[R].shape)
    last = loop(x)
    outputs = [last, pytensor.grad(last.sum(), x)]
    wanted = pytensor.function([x], outputs, mode="FAST_COMPILE")(BLOCKS[R])
    results = pytensor.function([x], outputs, mode=mode)(BLOCKS[R])
    for result, value in zip(results, wanted, strict=True):
        assert_same(result, value)


def test_shapes_that_change(mode):
    x, other = pt.dvector(), pt.dvector()
    function = pytensor.function([x, other], po.all_gather(x, axis=0) + other.sum(), mode=mode)

    def length(own, others=0):
        return len(function(np.ones(own), np.ones(others)))

    assert [length(2), length(3 + R), length(2)] == [2 * N, sum(range(3, 3 + N)), 2 * N]
    assert length(2, others=R) == 2 * N
    with pytest.raises(PlatoonError, match="under JAX all ranks must get together"):
        length(9 if R == LAST else 2)
    with pytest.raises(PlatoonError, match="all_gather.*sizes"):  # Each has seen its own length.
        length(3 + R if R == LAST else 2)


def test_sizes_from_values_are_refused(mode):
    x, sizes = pt.dvector(), pt.lvector()
    for y in po.all_gather(x, axis=0, sizes=sizes), po.all_to_all(x, axis=0, sizes=sizes)[0]:
        with pytest.raises(PlatoonError, match="all_.* must follow from constants and shapes"):
            pytensor.function([x, sizes], y, mode=mode)
