"""PyMC's own functions, given a model that is spread over ranks."""

import copy

import numpy as np
import pymc as pm
import pytensor
import pytest
from pymc.model.fgraph import fgraph_from_model, model_from_fgraph
from pymc.model.transform.conditioning import remove_value_transforms
from pymc.model.transform.optimization import freeze_dims_and_data, freeze_model
from scipy import stats

import platoon_ops.pymc as ppm
from channel import PlatoonError
from models import LENGTH, X, Y
from oracle import WORKER, R, assert_same

pytestmark = [
    pytest.mark.extended,
    pytest.mark.world(2),
    pytest.mark.world(3, marks=pytest.mark.slow),
    pytest.mark.filterwarnings("ignore::FutureWarning"),
]

ROWS = np.arange(LENGTH)


@pytest.fixture(autouse=True)
def in_python():
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        yield


def build(rows=ROWS):
    with pm.Model(coords={"obs": rows}) as model:
        x, y = pm.Data("x", X[rows, 0], dims="obs"), pm.Data("data", Y[rows], dims="obs")
        slope, noise = pm.Normal("slope"), pm.HalfNormal("noise")
        pm.Normal("y", slope * x, noise, observed=y, dims="obs")
        pm.Normal("gauge", slope, observed=0.5)
    return model


def distributed():
    return ppm.distribute(build(ppm.shard(ROWS)), replicated=["gauge"])


def sharded():
    return ppm.sharded(build(), "obs")


def assert_spread_and_equal(model, serial):
    point = {value.name: 0.3 + 0.1 * len(value.name) for value in serial.value_vars}
    logp = model.compile_logp()
    logp(point)
    WORKER.counters(reset=True)
    assert_same(logp(point), serial.compile_logp()(point), 1e-10)
    assert sum(traffic.calls for traffic in WORKER.counters().values()) == 1


@pytest.mark.parametrize("spread", [distributed, sharded])
@pytest.mark.parametrize(
    "copied",
    [
        pytest.param(freeze_dims_and_data, marks=pytest.mark.core),
        pytest.param(freeze_model, marks=pytest.mark.slow),
        pytest.param(copy.deepcopy, marks=pytest.mark.slow),
    ],
)
def test_copies_stay_spread(spread, copied):
    assert_spread_and_equal(copied(spread()), build())


CHANGES = {
    "do": lambda model: pm.do(model, {"noise": 2.0}),
    "observe": lambda model: pm.observe(model, {"slope": 1.5}),
    "untransformed": remove_value_transforms,
}


@pytest.mark.parametrize(
    "name", ["observe", *(pytest.param(n, marks=pytest.mark.slow) for n in ("do", "untransformed"))]
)
def test_a_changed_copy_stays_sharded_or_is_refused_with_a_cure(name):
    change = CHANGES[name]
    assert_spread_and_equal(change(sharded()), change(build()))
    model = distributed()
    with pytest.raises(PlatoonError, match="Change the ordinary model, and then call distribute"):
        change(model).compile_dlogp()
    once = ["gauge", "slope"] if name == "observe" else ["gauge"]
    assert_spread_and_equal(ppm.distribute(change(model.source), replicated=once), change(build()))


def test_a_copy_has_its_own_data_and_an_unknown_one_is_warned_of():
    model, serial = sharded(), build()
    twin = model.copy()
    new = {"x": X[:9, 1], "data": Y[:9]}
    for each in (twin, serial):
        pm.set_data(new, each, coords={"obs": range(9)})
    assert_spread_and_equal(twin, serial)
    assert_spread_and_equal(model, build())
    with pytest.warns(UserWarning, match="every rank would repeat all of its work"):
        model_from_fgraph(fgraph_from_model(model)[0])
    fixed = pm.do(model, {"slope": 2.0, "noise": 1e-9})
    assert_same(pm.draw(fixed["y"]), 2 * X[:, 0], 1e-6)


def test_data_that_came_to_differ_is_refused():
    model = sharded()
    with pytest.raises(PlatoonError, match="the data of rank 1 differs"):
        pm.find_MAP(model=pm.do(model, {"noise": 1.0 + R}))
    pm.set_data({"x": X[:, 0] + R}, model)
    with pytest.raises(PlatoonError, match="the data of rank 1 differs"):
        pm.sample(model=model)


@pytest.mark.parametrize("spread", [sharded, pytest.param(distributed, marks=pytest.mark.slow)])
def test_the_defaults_keep_the_ranks_in_step(spread):
    with spread():
        trace = pm.sample(2, tune=2, nuts={"max_treedepth": 1}, quiet=True)
        assert trace["posterior"]["slope"].shape == (4, 2)
        WORKER.assert_replicated(trace["posterior"]["slope"].values)
        WORKER.assert_replicated(pm.fit(3).hist)
        with pytest.raises(PlatoonError, match="Leave cores out"):
            pm.sample_smc(cores=2)
        with pytest.raises(PlatoonError, match="chain_method='parallel' would"):
            pm.sample(nuts_sampler="numpyro", nuts={"chain_method": "parallel"})


@pytest.mark.core
def test_the_mode_and_what_follows_from_draws():
    model, serial = sharded(), build()
    best = pm.find_MAP(model=serial, progressbar=False)
    for found in (pm.find_MAP(model=model), ppm.find_MAP(distributed(), progressbar=False)):
        assert_same([found["slope"], found["noise"]], [best["slope"], best["noise"]], 1e-6)
    point = {name: best[name] for name in ("slope", "noise_log__")}
    assert_same(pm.find_hessian(point, model=model), pm.find_hessian(point, model=serial), 1e-9)

    trace = pm.sample_prior_predictive(3, model=model, random_seed=1)
    trace["posterior"] = trace["prior"]
    slope, noise = (trace["prior"][name].values[..., None] for name in ("slope", "noise"))
    wanted = stats.norm.logpdf(Y, slope * X[:, 0], noise)
    assert_same(pm.compute_log_likelihood(trace, model=model)["log_likelihood"]["y"], wanted, 1e-9)
    assert_same(ppm.compute_log_likelihood(trace, model)["y"], wanted, 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("spread", [distributed, sharded])
def test_sequential_monte_carlo(spread):
    options = {"draws": 30, "chains": 2, "random_seed": 1}
    found = pm.sample_smc(model=spread(), **options)["posterior"]
    wanted = pm.sample_smc(model=build(), cores=1, **options)["posterior"]
    assert_same(found["slope"], wanted["slope"], 1e-7)
