"""Bambi's models, sampled in place of their ``fit``."""

import inspect

import bambi as bmb
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytest

import platoon_ops.pymc as ppm
from oracle import WORKER, assert_same

pytestmark = [
    pytest.mark.extended,
    pytest.mark.world(2),
    pytest.mark.filterwarnings("ignore::FutureWarning"),
]

SHORT = {"draws": 3, "tune": 3, "chains": 1, "quiet": True, "nuts": {"max_treedepth": 2}}
#: So few rows would not be worth splitting.
SHORT["shard_dim"] = "__obs__"

_rng = np.random.default_rng(0)
#: The predictors are far from centred, so a centred intercept would show.
DATA = pd.DataFrame({"x": _rng.normal(10, 1, 31), "w": _rng.uniform(2, 5, 31)})
DATA["y"] = 2 * DATA.x + _rng.normal(size=31)
DATA["site"], DATA["kind"] = _rng.choice(list("pqr"), 31), _rng.choice(list("abc"), 31)
DATA["count"] = _rng.poisson(3, 31)

#: Bambi 0.21 passes an argument that PyMC 6.5 no longer takes. CI's core tests have PyMC 6.3.
WITH_HSGP = [
    pytest.mark.core,
    pytest.mark.skipif(
        "drop_first" not in inspect.signature(pm.gp.HSGP).parameters,
        reason="Bambi cannot build an HSGP term with this PyMC",
    ),
]


@pytest.fixture(autouse=True)
def in_python():
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        yield


@pytest.mark.parametrize(
    ("formulas", "family"),
    [
        (["y ~ x + bs(w, df=4) + offset(w) + (1 | site)", "sigma ~ x"], "gaussian"),
        (["kind ~ x"], "categorical"),
        pytest.param(["count ~ x + hsgp(w, m=4, c=1.5)"], "poisson", marks=WITH_HSGP),
        pytest.param(["kind ~ x + (x | site)"], "categorical", marks=pytest.mark.slow),
        pytest.param(["kind ~ x + w"], "cumulative", marks=pytest.mark.slow),
    ],
)
def test_bambi_reads_the_draws_as_the_sampler_meant_them(formulas, family):
    """PyMC's log-likelihood is of the draws as sampled. Bambi's goes through its predictions."""
    model = bmb.Model(bmb.Formula(*formulas), DATA, family=family)
    trace = ppm.sample(model, idata_kwargs={"log_likelihood": True}, **SHORT)
    (name,) = trace["log_likelihood"].data_vars
    found = model.compute_log_likelihood(trace, inplace=False)["log_likelihood"][name]
    assert_same(found, trace["log_likelihood"][name], 1e-8)
    WORKER.assert_replicated(trace["posterior"]["x"].values)


def test_the_options_and_the_result_are_those_of_fit():
    model = bmb.Model("y ~ x + (1 | site)", DATA)
    options = {"omit_offsets": False, "include_response_params": True, "random_seed": 1}
    found = ppm.sample(model, **SHORT, **options)
    assert model.backend.fit
    serial = {key: value for key, value in SHORT.items() if key != "shard_dim"}
    wanted = model.fit(**serial, **options)
    assert set(found.children) == set(wanted.children)
    draws = found["posterior"]
    assert {n: x.dims for n, x in draws.items()} == {
        n: x.dims for n, x in wanted["posterior"].items()
    }
    assert draws.attrs["modeling_interface"] == "bambi"

    table = bmb.interpret.predictions(model, found, {"x": [0.0, 5.0], "site": ["q"]}).summary
    level = draws["Intercept"] + draws["1|site"].sel(site__factor_dim="q")
    assert_same(table["estimate"], [(level + x * draws["x"]).mean() for x in (0, 5)], 1e-9)


def test_mistakes_are_named():
    model = bmb.Model("y ~ x", DATA)
    with pytest.raises(ValueError, match=r"not with \['vi'\]"):
        ppm.sample(model, inference_method="vi")
    trace = ppm.sample(model, **SHORT)
    with pytest.raises(TypeError, match="own predict"):
        ppm.sample_posterior_predictive(trace, model)
    inner = model.backend.model
    with pytest.warns(UserWarning, match="These draws have Bambi's intercept"):
        ppm.compute_log_likelihood(trace, inner)
    with pytest.warns(UserWarning, match="Pass the Bambi model itself"):
        ppm.sample(inner, **SHORT)
    assert bmb.backend.pymc.pm is pm
