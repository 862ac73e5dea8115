"""Graphs and functions that were made in this process, a world of one, and run on three ranks."""

import pickle
import sys
import warnings

import cloudpickle
import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

import channel
import platoon_ops as po
from platoon_ops import parallel as par
from platoon_ops import training

cloudpickle.register_pickle_by_value(sys.modules[__name__])

POINTS = np.array([[2.0, 0.0], [3.0, 5.0], [-1.0, 4.0]])  #: A row for each rank.


class Halved(training.Compressor):
    def compress(self, vector, uniform):
        return [vector / 2]

    def decompress(self, message, length):
        return pt.full((length,), 2.0) * message[0]


def parallel_and_serial(x, xs):
    """Pairs of a result on a rank, and of the results of all ranks in one process."""
    for build, serial in [
        (lambda: po.all_reduce(x, "mean"), [xs.mean(0)] * 3),
        (lambda: po.all_reduce(x, "prod"), [xs[0] * xs[1] * xs[2]] * 3),
        (lambda: po.prefix(x, "prod"), [xs[0], xs[0] * xs[1], xs[0] * xs[1] * xs[2]]),
        (lambda: po.prefix(x, "max"), [xs[: r + 1].max(0) for r in range(3)]),
        (lambda: po.prefix(x, "mean"), [xs[: r + 1].mean(0) for r in range(3)]),
    ]:
        gradient = pytensor.grad((build() ** 2).sum(), x)
        wanted = pytensor.grad((pt.stack(serial) ** 2).sum(), xs)
        yield gradient, wanted
        yield pytensor.grad((gradient**2).sum(), x), pytensor.grad((wanted**2).sum(), xs)
    for compressor in (Halved(), training.Float16()):
        yield training.average_gradients([3 * x], compressor)[0][0], pt.stack([xs.sum(0)] * 3)


@pytest.mark.parametrize("mode", ["plain", pytest.param("JAX", marks=pytest.mark.extended)])
def test_on_more_ranks(mode):
    plain = pytensor.Mode("py", None)
    x, xs = pt.dvector(), pt.dmatrix()
    outputs, serial = map(list, zip(*parallel_and_serial(x, xs), strict=True))
    function = pytensor.function([x], outputs, mode=plain if mode == "plain" else mode)

    def on_each_rank():
        point = POINTS[channel.Worker().global_rank]
        return np.array([function(point), pytensor.function([x], outputs, mode=plain)(point)])

    wanted = np.array(pytensor.function([xs], serial, mode=plain)(POINTS))
    for rank, both in enumerate(channel.run(on_each_rank, 3)):
        for results in both:
            np.testing.assert_allclose(results, wanted[:, rank], atol=1e-9)


@pytest.mark.world(2)
def test_a_graph_of_distributed_tensors_stays_on_its_rank():
    worker = channel.Worker()
    total = par.shared(np.arange(4.0), par.Partition(2)).sum()
    function = pytensor.function([], total, mode=pytensor.Mode("py", None))
    own = np.frombuffer(pickle.dumps(function), np.uint8)
    assert pickle.loads(own)() == 6
    with pytest.raises(channel.PlatoonError, match="planned for rank 0 of 2, and runs on rank 1"):
        pickle.loads(worker.broadcast(own, dynamic_shape=True))()
    assert function() == 6


@pytest.mark.world(2)
def test_a_block_that_is_loaded_on_another_rank_is_warned_of():
    worker = channel.Worker()
    own = np.frombuffer(pickle.dumps(par.shared(np.arange(4.0), par.Partition(2))), np.uint8)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        pickle.loads(worker.broadcast(own, dynamic_shape=True))
    assert any("holds rank 0's block" in str(w.message) for w in caught) == bool(worker.global_rank)
