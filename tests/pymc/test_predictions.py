"""Predictions and pointwise log-likelihoods whose draws the ranks divide."""

import numpy as np
import pymc as pm
import pytensor
import pytest
import xarray as xr
from scipy import stats

import platoon_ops.pymc as ppm
from channel import PlatoonError
from oracle import LAST, WORKER, R, assert_same

pytestmark = [pytest.mark.extended, pytest.mark.filterwarnings("ignore::FutureWarning")]


def on_ranks(test):
    return pytest.mark.world(2)(pytest.mark.world(3, marks=pytest.mark.slow)(test))


X, Y = np.array([0.5, -1.0, 2.0]), np.array([1.0, 0.0, -2.0])
#: Under a launcher, the job's ranks are used whatever the number.
OPTIONS = {"ranks": 2, "progressbar": False}


@pytest.fixture(autouse=True)
def in_python(monkeypatch):
    monkeypatch.setenv("PYTENSOR_FLAGS", "mode=FAST_COMPILE,cxx=")
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        yield


def fitted(chains=2, draws=5, noise=1e-9):
    """A model whose rows mix, and a trace in which every draw has another slope."""
    with pm.Model(coords={"obs": list("abc")}) as model:
        x = pm.Data("x", X, dims="obs")
        mu = pm.Deterministic("mu", (pm.Normal("slope") * x).cumsum(), dims="obs")
        pm.Normal("y", mu, pm.HalfNormal("noise"), observed=Y, dims="obs")
    slope = np.arange(chains * draws, dtype=float).reshape(chains, draws)
    posterior = xr.Dataset(
        {
            "slope": (("chain", "draw"), slope),
            "noise": (("chain", "draw"), np.full(slope.shape, noise)),
            "mu": (("chain", "draw", "obs"), slope[..., None] * X.cumsum()),
        },
        {"chain": np.arange(chains), "draw": 10 + 2 * np.arange(draws), "obs": list("abc")},
    )
    data = xr.Dataset({"x": ("obs", X)}, {"obs": list("abc")})
    return model, xr.DataTree.from_dict({"posterior": posterior, "constant_data": data})


def assert_as_in_pymc(trace, model, **options):
    found = ppm.sample_posterior_predictive(trace, model, **OPTIONS, **options)
    wanted = pm.sample_posterior_predictive(trace, model, progressbar=False, **options)
    assert set(found.children) == set(wanted.children)
    for group in wanted.children:
        xr.testing.assert_allclose(found[group].to_dataset(), wanted[group].to_dataset(), atol=1e-6)
    return found


@on_ranks
@pytest.mark.parametrize(("chains", "draws"), [(2, 5), (3, 1), (1, 1)])
def test_draws_come_back_in_order(chains, draws):
    model, trace = fitted(chains, draws)
    found = assert_as_in_pymc(trace, model)
    assert_same(found["posterior_predictive"]["y"], trace["posterior"]["mu"], 1e-6)

    model, trace = fitted(chains, draws, noise=2.0)
    pointwise = ppm.compute_log_likelihood(trace, model, shard_dim="obs")
    assert_same(pointwise["y"], stats.norm.logpdf(Y, trace["posterior"]["mu"], 2))
    assert "log_likelihood" not in trace
    wanted = pm.compute_log_likelihood(trace, model=model, progressbar=False)["log_likelihood"]
    xr.testing.assert_allclose(pointwise, wanted.to_dataset())


@on_ranks
@pytest.mark.core
def test_options_mean_what_they_do_in_pymc():
    model, trace = fitted()
    posterior = trace["posterior"].to_dataset()
    stacked = posterior.stack(sample=("chain", "draw"))
    assert_as_in_pymc(stacked, model, sample_dims=["sample"])
    assert_as_in_pymc(posterior.drop_vars("draw"), model, var_names=["mu", "slope"])
    assert_as_in_pymc([{"slope": slope, "noise": 1e-9} for slope in (1.0, 2.0, 3.0)], model)
    arrays = ppm.sample_posterior_predictive(trace, model, return_inferencedata=False, **OPTIONS)
    assert_same(arrays["y"], posterior["mu"], 1e-6)

    wide = xr.DataTree.from_dict({"posterior": stacked.assign(noise=stacked["noise"] + 1)})
    options = {"sample_dims": ["sample"], "progressbar": False}
    wanted = pm.compute_log_likelihood(wide, model=model, extend_inferencedata=False, **options)
    assert (
        ppm.compute_log_likelihood(wide, model, ranks=2, extend_inferencedata=True, **options)
        is wide
    )
    xr.testing.assert_allclose(wide["log_likelihood"].to_dataset(), wanted)

    pm.set_data({"x": [1.0, 3.0]}, model, coords={"obs": ["new", "newer"]})
    assert_as_in_pymc(trace, model, predictions=True)
    extend = {"predictions": True, "extend_inferencedata": True, **OPTIONS}
    assert ppm.sample_posterior_predictive(trace, model, **extend) is trace
    assert_same(trace["predictions"]["y"], posterior["slope"].values[..., None] * [1, 4], 1e-6)
    with pytest.warns(UserWarning, match="'predictions'.* are overwritten"):
        ppm.sample_posterior_predictive(trace, model, **extend)


@on_ranks
def test_the_noise_is_independent_and_follows_the_seed():
    model, trace = fitted(1, 120, noise=1.0)

    def shocks(seed):
        found = ppm.sample_posterior_predictive(trace, model, random_seed=seed, **OPTIONS)
        return (found["posterior_predictive"]["y"] - trace["posterior"]["mu"]).values.ravel()

    first = shocks(1)
    assert len(set(first.round(9))) == first.size and stats.kstest(first, "norm").pvalue > 0.001
    assert (shocks(1) == first).all()
    rng = np.random.default_rng(1)
    assert (shocks(rng) != shocks(rng)).all()
    WORKER.assert_replicated(shocks(None))


@on_ranks
def test_mistakes_are_named_on_every_rank():
    model, trace = fitted(1, 3)
    if R == LAST:  # A call that asks for no ranks needs none.
        ppm.sample_posterior_predictive(trace, model, progressbar=False)
    with pytest.raises(ValueError, match="shard_dim is 'rows'"):
        ppm.compute_log_likelihood(trace, model, shard_dim="rows")
    with pytest.raises(ValueError, match=r"no dimension \['sample'\]"):
        ppm.compute_log_likelihood(trace, model, ranks=2, sample_dims=["sample"])
    with pytest.raises(PlatoonError, match="the draws of rank 1 differ"):
        ppm.sample_posterior_predictive(fitted(noise=1.0 + R)[1], model, **OPTIONS)
    trace["posterior"]["noise"][0, -1] = -1.0  # Only the last rank meets it.
    with pytest.raises(ValueError, match="scale < 0"):
        ppm.sample_posterior_predictive(trace, model, **OPTIONS)
    pm.set_data({"x": X + R}, model)
    with pytest.raises(PlatoonError, match="the data of rank 1 differs"):
        ppm.compute_log_likelihood(trace, model, ranks=2)


def test_from_a_process_that_is_no_rank():
    model, trace = fitted()
    pm.set_data({"x": 2 * X}, model)
    with model:
        pm.Potential("pull", -(model["slope"] ** 2))
    with pytest.warns(UserWarning, match="Potentials") as caught:
        found = ppm.sample_posterior_predictive(trace, model, shard_dim="obs", **OPTIONS)
    assert sum("Potentials" in str(warning.message) for warning in caught) == 1
    assert_same(found["posterior_predictive"]["y"], 2 * trace["posterior"]["mu"], 1e-6)
