"""A model of pytensor-ml, with its optimiser, batch norm and dropout, on several ranks."""

import numpy as np
import pytest

from linkers import PYTHON
from oracle import WORKER, N, R, sample
from platoon_ops import training as tr

pytestmark = pytest.mark.world(2)


def build(path, seed):
    pytest.importorskip("pytensor_ml")
    from pytensor_ml import layers, optim, pytensorf, state
    from pytensor_ml.activations import ReLU

    x = layers.Input("x", shape=(None, 3))
    network = layers.Sequential(
        layers.Linear("hidden", n_in=3, n_out=16),
        layers.BatchNorm("norm", n_in=16),
        ReLU(),
        layers.Dropout(p=0.1, random_state=tr.rank_seed(0)),
        layers.Linear("output", n_in=16, n_out=1),
    )
    loss = ((network(x)[:, 0] - x.sum(1)) ** 2).mean()
    params = pytensorf.collect_trainable_params(loss)
    # The layers drew their weights with no seed, and how fast the loss falls depends on them.
    for param, value in zip(params, state.initialize_params(params, seed + R), strict=True):
        param.set_value(value)
    tr.broadcast_parameters(params)
    statistics = list(pytensorf.collect_non_trainable_params(loss))
    grads, updates = tr.average_gradients(optim.get_gradients(loss, params), tr.TopK(0.5))
    grads, _ = tr.clip_by_global_norm(grads, params, 5)
    step = optim.compile_train(
        loss,
        optim.adam(0.03)(grads, params),
        inputs=[x],
        extra_updates=dict(updates),
        compile_kwargs={"mode": PYTHON},
    )
    return step, params, statistics, tr.Checkpoint(path, state=step.get_shared())


def test_it_trains_and_resumes_with_the_same_bits(tmp_path):
    def train(step, numbers):
        return [step(sample(R, (32, 3), seed=number)) for number in numbers]

    step, params, statistics, checkpoint = build(tmp_path / "run.npz", seed=0)
    first = train(step, range(40))
    checkpoint.save()
    last = train(step, range(40, 80))
    assert np.mean(last[-10:]) < np.mean(first[:3]) / 5
    for param in params:
        WORKER.assert_replicated(param.get_value())
    assert len(np.unique(WORKER.all_gather(statistics[0].get_value()), axis=0)) == N

    step, *resumed, checkpoint = build(tmp_path / "run.npz", seed=N)
    assert checkpoint.load()
    np.testing.assert_array_equal(train(step, range(40, 80)), last)
    for variable, wanted in zip(sum(resumed, []), params + statistics, strict=True):
        np.testing.assert_array_equal(variable.get_value(), wanted.get_value())
