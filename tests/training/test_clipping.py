"""Clipping by the global norm, against NumPy on the whole gradients."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

from linkers import PLAIN, run
from oracle import LAST, WORKER, N, R, assert_same, sample
from platoon_ops import parallel as par
from platoon_ops import sharding
from platoon_ops import training as tr

pytestmark = pytest.mark.world(3, marks=pytest.mark.core)


def exchanges_of_a_call(function):
    function()
    WORKER.counters(reset=True)
    function()
    return sum(traffic.calls for traffic in WORKER.counters().values())


@pytest.mark.parametrize("max_norm", [0.3, 100, np.inf])
def test_each_entry_counts_once_in_one_exchange(max_norm, mode):
    wholes = [sample(k, shape) for k, shape in enumerate([(5, 2), 4, (N, 2), N, ()])]
    params = [
        par.shared(wholes[0], par.Partition((N, 1))).local,
        par.shared(wholes[1], par.Partition(1, [LAST])).local,
        tr.split(pytensor.shared(wholes[2][R : R + 1])),
        tr.per_rank(pytensor.shared(wholes[3][R])),
        pytensor.shared(wholes[4]),
    ]
    clipped, norm = tr.clip_by_global_norm([2 * p for p in params], params, max_norm)
    function = pytensor.function([], [norm, *clipped], mode=mode)
    wanted = 2 * np.sqrt(sum((whole**2).sum() for whole in wholes))
    norm, *found = function()
    assert_same(norm, wanted)
    for gradient, param in zip(found, params, strict=True):
        assert_same(gradient, 2 * param.get_value() * min(1, max_norm / wanted))
    assert exchanges_of_a_call(function) == 1


def test_distributed_gradients_and_a_nan():
    d, b, limit = par.shared(np.arange(4.0), par.Partition(N)), pytensor.shared(1.0), pt.dscalar()
    (for_d, for_b), _ = tr.clip_by_global_norm(
        pytensor.grad(((d + b) ** 2).sum(), [d, b]), [d, b], limit
    )
    function = pytensor.function([limit], pt.join(0, par.assemble(for_d), [for_b]), mode=PLAIN)
    wanted = np.array([2.0, 4, 6, 8, 20])
    assert_same(function(2), 2 * wanted / np.linalg.norm(wanted))
    if R == 0:
        d.local.set_value(d.local.get_value() * np.nan)
    (clipped, _), _ = tr.clip_by_global_norm([b * 2, d * 2], [b, d], 1)
    assert np.isnan(run([], clipped, mode=PLAIN))


@pytest.mark.parametrize(("size", "wanted"), [(0, 0), (1e30, 1)])
def test_replicated_gradients_send_nothing(size, wanted):
    param = pytensor.shared(np.float32([0.6, 0.8]) * np.float32(size))
    (clipped,), _ = tr.clip_by_global_norm([param * 2], [param], 1)
    function = pytensor.function([], clipped, mode=PLAIN)
    assert clipped.dtype == "float32" and exchanges_of_a_call(function) == 0
    np.testing.assert_allclose(function(), np.array([0.6, 0.8]) * wanted, rtol=1e-6)


def test_in_a_serial_graph_that_is_sharded():
    whole = sample(0, 7)
    param = pytensor.shared(whole)
    (clipped,), _ = tr.clip_by_global_norm([param * 2], [param], 0.5)
    function = sharding.function([], clipped, shard={param: 0}, mode=PLAIN)
    assert_same(function(), whole / np.linalg.norm(whole) / 2)


def test_bad_arguments():
    param = pytensor.shared(np.ones(2))
    with pytest.raises(ValueError, match="1 gradients, but 2 parameters"):
        tr.clip_by_global_norm([param], [param, param], 1)
    with pytest.raises(TypeError, match="must be lists"):
        tr.clip_by_global_norm(param, param, 1)
    for limit in (0, -1, np.nan):
        with pytest.raises(ValueError, match="above 0"):
            tr.clip_by_global_norm([param], [param], limit)
    d = par.split(np.ones(N), par.Partition(N))
    with pytest.raises(TypeError, match="must come from parallel.shared"):
        tr.clip_by_global_norm([d], [d], 1)
