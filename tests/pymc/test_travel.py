"""Models whose distributions only the caller knows, as in a notebook, on ranks that it starts."""

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytest
from pytensor.tensor.random.basic import NormalRV

import channel
import platoon_ops.pymc as ppm

pytestmark = [
    pytest.mark.extended,
    pytest.mark.xdist_group("travel"),
    pytest.mark.filterwarnings("ignore::FutureWarning"),
]

Y = np.array([1.0, 2.0, 6.0])


@pytest.fixture(scope="module", autouse=True)
def in_python():
    with pytest.MonkeyPatch.context() as patch, pytensor.config.change_flags(mode="FAST_COMPILE"):
        patch.setenv("PYTENSOR_FLAGS", "cxx=")
        yield
    channel.stop_ranks()


def custom_model():
    class ShiftedRV(NormalRV):
        """With no log-probability of its own, it would pass for a normal."""

    class Shifted(pm.Normal):
        rv_op = ShiftedRV()

        def logp(value, mu, sigma):
            return -((value - mu - 10) ** 2)

    with pm.Model() as model:
        a = pm.CustomDist("a", 0.0, logp=lambda value, mu: pm.logp(Shifted.dist(mu, 1), value))
        pm.CustomDist("y", a, logp=lambda value, a: -((value - a) ** 2), observed=Y)
        Shifted("z", a, 1, observed=[21.0])
    return model


def test_custom_distributions():
    model = custom_model()
    best = ppm.find_MAP(model, ranks=2, progressbar=False)
    assert best["a"] == pytest.approx(np.mean([10, *Y, 11]), abs=1e-4)
    options = {"ranks": 2, "chains": 2, "draws": 3, "tune": 0, "nuts_sampler": "pymc"}
    trace = ppm.sample(model, quiet=True, nuts={"max_treedepth": 2}, **options)
    a = trace["posterior"]["a"].values
    logp = -sum((a - centre) ** 2 for centre in [10, *Y, 11])
    np.testing.assert_allclose(trace["sample_stats"]["lp"], logp)
    pointwise = ppm.compute_log_likelihood(trace, model, ranks=2)
    np.testing.assert_allclose(pointwise["y"], -((Y - a[..., None]) ** 2))
    np.testing.assert_allclose(pointwise["z"][..., 0], -((11 - a) ** 2))


def test_a_model_of_pymc_dims():
    with pm.Model(coords={"obs": range(3)}) as model:
        pmd.Normal("y", pmd.Normal("a"), 1, observed=pmd.as_xtensor(Y, dims=["obs"]))
    best = ppm.find_MAP(model, ranks=2, progressbar=False)
    assert best["a"] == pytest.approx(Y.sum() / 4, abs=1e-4)


def test_started_ranks_know_the_variables_in_the_options():
    with pm.Model(coords={"obs": range(3)}) as model:
        a, b = pm.Normal("a"), pm.Normal("b")
        pm.Normal("y", a + b, observed=[1, 2, 3], dims="obs")
    best = ppm.find_MAP(model, ranks=2, shard_dim="obs", vars=[a], initvals={b: -2.0})
    assert (best["a"], best["b"]) == pytest.approx((3, -2))
