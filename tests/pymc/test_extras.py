"""Laplace and Pathfinder from pymc-extras, with their defaults, against the serial model."""

import numpy as np
import pymc as pm
import pymc_extras as pmx
import pytensor
import pytest
from pymc_extras import fit_pathfinder  # By name, and before any model is spread.

import platoon_ops.pymc as ppm
from models import LENGTH, X, Y
from oracle import WORKER, assert_same

pytestmark = [
    pytest.mark.extended,
    pytest.mark.core,
    pytest.mark.world(2),
    pytest.mark.world(3, marks=pytest.mark.slow),
    pytest.mark.filterwarnings("ignore::FutureWarning"),
]


@pytest.fixture(autouse=True)
def in_python():
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        yield


def build(rows):
    with pm.Model(coords={"obs": rows}) as model:
        x = pm.Data("x", X[rows], dims=("obs", "feature"))
        mu = pm.Deterministic("mu", x @ pm.Normal("beta", shape=3), dims="obs")
        pm.Normal("y", mu, pm.HalfNormal("noise"), observed=Y[rows], dims="obs")
    return model


ROWS = np.arange(LENGTH)


@pytest.fixture(params=["distribute", "sharded"])
def model(request):
    if request.param == "distribute":
        return ppm.distribute(build(ppm.shard(ROWS)))
    return ppm.sharded(build(ROWS), "obs")


def exchanges():
    return sum(traffic.calls for traffic in WORKER.counters(reset=True).values())


def test_laplace(model):
    wanted = pmx.fit_laplace(model=build(ROWS), progressbar=False)
    exchanges()
    found = pmx.fit_laplace(model=model)
    assert exchanges() >= 2 * found["optimizer_result"]["nfev"]  # So the copy was spread.
    for name in ("mean_vector", "covariance_matrix"):
        assert_same(found["fit"][name], wanted["fit"][name], 1e-6)
    draws = found["posterior"]
    WORKER.assert_replicated(draws["beta"].values)  # Though no seed was given.
    assert_same(draws["mu"], draws["beta"].values @ X[draws["obs"]].T, 1e-9)


def test_pathfinder(model):
    options = {"num_paths": 2, "num_draws": 20, "num_draws_per_path": 50}
    options["initvals"] = {"noise": 0.7}  # With these it copies the model.
    wanted = fit_pathfinder(build(ROWS), random_seed=1, parallel=False, **options)
    exchanges()
    found = fit_pathfinder(model, random_seed=1, **options)
    assert exchanges() > 20
    assert_same(found["posterior"]["beta"], wanted["posterior"]["beta"], 1e-5)


@pytest.mark.slow
def test_pathfinder_with_no_seed_and_laplace_by_hessian(model):
    draws = pmx.fit("pathfinder", model=model)["posterior"]["beta"].values
    WORKER.assert_replicated(draws)
    found, wanted = (pmx.fit_laplace("trust-ncg", model=m)["fit"] for m in (model, build(ROWS)))
    assert_same(found["covariance_matrix"], wanted["covariance_matrix"], 1e-6)
    assert_same(draws.mean((0, 1)), wanted["mean_vector"][:3], 0.2)
