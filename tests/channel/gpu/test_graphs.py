"""That a JAX step really takes the handler's paths. Other files check each op's values on them."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

import platoon_ops as po
import stand_in
from channel._gpu.links import link_of
from lowering import assert_no_python_callback
from oracle import NEXT, PREVIOUS, WORKER, N, R, assert_same, sample
from platoon_ops.training import average_gradients

pytestmark = pytest.mark.world(3, stand_in=True, linkers=["jax"], marks=pytest.mark.extended)


def staged_calls():
    return sum(row.calls for title, row in WORKER.counters().items() if "[staged]" in title)


def test_blocking_collectives_are_in_place_and_never_staged(mode):
    x = pt.dvector("x")
    function = pytensor.function([x], po.all_reduce([2 * x, x.sum()], "mean"), mode=mode)
    text = assert_no_python_callback(function, np.ones(3), platform="cuda")
    assert text.count("@platoon_gpu_exchange") == 1
    function(np.ones(3))
    before = stand_in.count("groups"), stand_in.count("in_place"), staged_calls()
    values = np.mean([sample(r, 3) for r in range(N)], axis=0)
    for result, wanted in zip(function(sample(R, 3)), (2 * values, values.sum()), strict=True):
        assert_same(result, wanted)
    after = stand_in.count("groups"), stand_in.count("in_place"), staged_calls()
    assert np.subtract(after, before).tolist() == [1, 2, 0]


def test_buckets_and_a_shift_with_its_derivative_go_by_nccl(mode):
    a, b = pt.tensor("a", shape=(4,)), pt.tensor("b", shape=(2,))
    cost = (R + 1) * po.sendrecv(a, NEXT, PREVIOUS).sum() + (b**2).sum()
    means, _ = average_gradients(po.grad(cost, [a, b]), overlap=True, bucket_bytes=8)
    function = pytensor.function([a, b], [cost, *means], mode=mode)
    assert_no_python_callback(function, np.ones(4), np.ones(2), platform="cuda")
    for _ in range(20):  # On a busy machine, a rank can be so late that an exchange is staged.
        link_of(tuple(range(N))).record.lateness = 0
        before = stand_in.count("ncclAllReduce"), stand_in.count("ncclSend")
        value, by_a, by_b = function(np.full(4, R), sample(R, 2))
        assert_same(value, (R + 1) * 4 * PREVIOUS + (sample(R, 2) ** 2).sum())
        assert_same(by_a, np.full(4, (N + 1) / 2))
        assert_same(by_b, 2 * np.mean([sample(r, 2) for r in range(N)], axis=0))
        after = stand_in.count("ncclAllReduce"), stand_in.count("ncclSend")
        if WORKER.all_reduce(np.subtract(after, before).tolist() == [2, 2], "min"):
            return
    pytest.fail("Some exchange was always staged.")
