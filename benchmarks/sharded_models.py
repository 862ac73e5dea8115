"""A PyMC gradient on 2 ranks, against plain PyMC on one core. Run it with plain Python.

Both sides call the function that PyMC's NUTS calls, on a logistic regression with 10 features.
"""

import numpy as np
import pymc as pm
from pytensor.graph.traversal import graph_inputs

import channel
import platoon_ops.pymc as ppm
from platoon_ops.pymc._launching import on_shards
from timing import ONE_THREAD, take_turns

FEATURES = 10
ROWS = [250, 500, 1000, 2000, 5000, 20_000, 1_000_000]


def make_data(rows, groups):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, FEATURES))
    return x, rng.integers(groups or 1, size=rows), (x[:, 0] > rng.logistic(size=rows)).astype(int)


def build(x, group, y, groups):
    with pm.Model(coords={"obs": range(len(y))}) as model:
        logits = pm.Data("x", x) @ pm.Normal("beta", shape=FEATURES) + pm.Normal("base")
        if groups:
            logits += (pm.HalfNormal("spread") * pm.Normal("z", shape=groups))[pm.Data("g", group)]
        pm.Bernoulli("y", logit_p=logits, observed=pm.Data("seen", y), dims="obs")
    return model


def gradient(model):
    function = model.logp_dlogp_function(ravel_inputs=True, trust_input=True)
    size = sum(value.size for value in model.initial_point().values())
    point = np.random.default_rng(1).normal(0, 0.1, size)
    return lambda: function(point)


def data_bytes(model):
    inputs = graph_inputs([model.logp()])
    arrays = [x.get_value() if hasattr(x, "get_value") else getattr(x, "data", 0) for x in inputs]
    return sum(getattr(array, "nbytes", 0) for array in arrays)


def measure(rows, groups):
    data = make_data(rows, groups)
    whole = build(*data, groups)
    models = [
        whole,
        on_shards(lambda model: model, whole, "obs", None, None, ()),
        ppm.distribute(build(*ppm.shard(*data), groups)),
    ]
    calls = list(map(gradient, models))
    for call in calls[1:]:
        np.testing.assert_allclose(call()[1], calls[0]()[1], rtol=1e-9, atol=1e-9)
    if channel.Worker().global_rank:
        calls[0] = lambda: None
    times = take_turns(calls, 25, max(5, 400_000 // rows))
    if not channel.Worker().global_rank:
        ratios = "".join(f"{r:12.2f}x" for r in np.median(times[:, :1] / times[:, 1:], 0))
        memory = max(map(data_bytes, models[1:])) / data_bytes(whole)
        print(
            f"{rows:10}{groups:8}{1 / np.median(times[:, 0]):12.0f}{ratios}{memory:12.2f}x",
            flush=True,
        )


def main():
    print(
        f"{'rows':>10}{'groups':>8}{'serial / s':>12}{'finished':>13}{'distribute':>13}{'data':>13}"
    )
    cases = [*((rows, 0) for rows in ROWS), (1_000_000, 100_000), (100_000, 100_000)]
    channel.run(lambda: [measure(*case) for case in cases], 2, env=ONE_THREAD)


if __name__ == "__main__":
    main()
