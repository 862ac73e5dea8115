"""Distributed PyMC models against the serial model."""

import warnings

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytest
import xarray as xr
from pymc.initial_point import make_initial_point_fn
from pytensor.compile import SharedVariable
from pytensor.graph.traversal import graph_inputs

import models
import platoon_ops.pymc as ppm
from channel import PlatoonError
from models import LENGTH, X, Y
from oracle import LAST, WORKER, N, R, assert_same
from platoon_ops.pymc._launching import on_shards

pytestmark = [
    pytest.mark.extended,
    pytest.mark.world(2),
    pytest.mark.world(4, marks=pytest.mark.slow),
    pytest.mark.filterwarnings("ignore::FutureWarning"),
]

ALL = slice(None)
#: From three ranks on, rank 1 has no rows.
EDGES = [0, *(LENGTH * k // N for k in range(1, N)), LENGTH]
EDGES[1] = EDGES[2] if N > 2 else EDGES[1]
OWN = slice(EDGES[R], EDGES[R + 1])


@pytest.fixture(autouse=True)
def in_python():
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        yield


def evaluate(model, like, exchanges=2):
    """The log-probability and its gradient at a random point."""
    point = make_initial_point_fn(model=like, jitter_rvs=set(like.free_RVs))(3)
    function = model.logp_dlogp_function(ravel_inputs=True)
    flat = np.concatenate([np.ravel(point[v.name]) for v in model.value_vars])
    function(flat)
    WORKER.counters(reset=True)
    logp, gradient = function(flat)
    assert sum(traffic.calls for traffic in WORKER.counters().values()) <= exchanges
    return np.append(logp, gradient)


@pytest.mark.parametrize(
    "build",
    [pytest.param(models.regression, marks=pytest.mark.world(4)), models.mixture, models.with_scan],
)
def test_own_rows_give_the_serial_gradient(build):
    serial = build(ALL)
    found = evaluate(ppm.distribute(build(OWN)), serial)
    assert_same(found, evaluate(serial, serial), 1e-10)
    assert (WORKER.all_gather(found) == found).all()


@pytest.mark.parametrize(
    ("build", "repeats"),
    [
        (models.regression, ""),
        (models.mixture, ""),
        (models.categories, ""),
        (models.with_scan, ""),
        (models.mixing, "in joint: SolveTriangular needs all 23 rows at once"),
    ],
)
def test_a_finished_model_gives_the_serial_gradient(build, repeats):
    serial = build(ALL)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = on_shards(lambda model: model, serial, "obs", None, None, ())
    found = evaluate(model, serial, exchanges=np.inf if repeats else 2)
    assert_same(found, evaluate(serial, serial), 1e-10)
    notes = "".join(str(w.message) for w in caught if "repeats" in str(w.message))
    assert R or (repeats in notes and bool(repeats) == bool(notes))
    if not repeats and N > 1:
        inputs = graph_inputs([model.logp()])
        data = [
            x.get_value() if isinstance(x, SharedVariable) else getattr(x, "data", 0)
            for x in inputs
        ]
        assert not any(LENGTH in np.shape(x) for x in data)


@pytest.mark.filterwarnings("error:.*XTensor")
def test_fewer_rows_than_ranks_and_named_axes():
    serial = models.regression(slice(2))
    model = on_shards(lambda model: model, serial, "obs", None, None, ())
    assert_same(evaluate(model, serial), evaluate(serial, serial), 1e-10)

    def build(rows):
        import pymc.dims as pmd

        with pm.Model(coords={"obs": np.arange(LENGTH)[rows], "k": range(3)}) as model:
            mu = (pmd.Data("x", X[rows], dims=("obs", "k")) * pmd.Normal("b", dims="k")).sum("k")
            pmd.Normal("y", mu, observed=pmd.as_xtensor(Y[rows], dims="obs"))
        return model

    serial = build(ALL)
    for model in (
        ppm.distribute(build(OWN)),
        on_shards(lambda m: m, serial, "obs", None, None, ()),
    ):
        assert_same(evaluate(model, serial), evaluate(serial, serial), 1e-10)


def test_terms_that_are_named_and_higher_derivatives():
    def build(rows):
        with pm.Model() as model:
            a, b = pm.Normal("a"), pm.HalfNormal("b", shape=2)
            pm.Potential("fit", -((Y[rows] - a * b[0]) ** 2).sum())
            pm.Normal("calibration", a, b, observed=[0.3, 0.1])
        return model

    serial, point = build(ALL), {"a": 0.3, "b_log__": np.array([0.1, -0.4])}
    model = ppm.distribute(build(OWN), sharded=["fit"], replicated="calibration")
    for name in ("compile_logp", "compile_dlogp", "compile_d2logp"):
        assert_same(getattr(model, name)()(point), getattr(serial, name)()(point), 1e-10)
    assert model.point_logps(point) == serial.point_logps(point)


@pytest.mark.parametrize("value", [-1.0, np.nan])
def test_a_bad_shard_rejects_on_all_ranks(value):
    with pm.Model() as model:
        pm.Normal("y", 0, pm.Normal("s", 1) * (value if R == LAST else 1), observed=Y[OWN])
    model = ppm.distribute(model)
    assert not np.isfinite(model.compile_logp()({"s": 1.0}))
    with pytest.raises(pm.exceptions.SamplingError):
        model.check_start_vals({"s": 1.0})


def test_preprocessing_sees_all_rows():
    frame = pd.DataFrame(
        {"a": Y, "b": np.where(Y > 2, np.nan, X[:, 0])}, index=np.arange(LENGTH) + 7
    )
    labels = pd.Series([None if g == 3 else "dcba"[g] for g in models.G])
    own_frame, own_x = ppm.shard(frame, X)
    pd.testing.assert_frame_equal(own_frame, frame.iloc[np.array_split(range(LENGTH), N)[R]])
    assert_same(WORKER.all_gather(own_x, axis=0), X)
    for sort in (False, True):
        (codes, found), wanted = ppm.factorize(labels[OWN], sort), pd.factorize(labels, sort)
        assert codes.tolist() == wanted[0][OWN].tolist() and list(found) == list(wanted[1])
    pd.testing.assert_series_equal(ppm.std(frame.iloc[OWN]), frame.std())
    assert_same(ppm.mean(frame.b.iloc[OWN]), frame.b.mean())
    assert_same(ppm.std(X[OWN] + 1e9, axis=0), X.std(0), 1e-6)
    assert_same(ppm.mean(X[OWN]), X.mean())
    with pytest.raises(ValueError, match=rf"not \[{LENGTH}, 2\]"):
        ppm.shard(X, [1, 2])


@pytest.mark.min_ranks(2)
@pytest.mark.parametrize(
    ("prior", "text"),
    [
        (lambda: pm.Normal("a", shape=2 + R), r"the shape of a is \(2,\) on rank 0, and \(3,\)"),
        (lambda: pm.Normal("a", dims="site"), r"the coordinate 'site' is \('p', 'q'\) on rank 0"),
        (lambda: pm.Normal("a", Y[OWN].sum()), "the log-probability of a is .* on rank 0"),
        (lambda: pm.Normal("a", dims="obs"), "the parameter a has an entry for each"),
    ],
)
def test_models_that_differ_are_refused(prior, text):
    with pm.Model(coords={"site": list("qp" if R else "pq"), "obs": range(2)}) as model:
        pm.Normal("y", prior().sum(), observed=[R, 1], dims="obs")
    with pytest.raises(PlatoonError, match=text):
        ppm.distribute(model)


@pytest.mark.min_ranks(2)
@pytest.mark.world(4)
def test_every_rank_sees_a_drift():
    model = ppm.distribute(models.regression(OWN))
    logp, point = model.compile_logp(), model.initial_point()
    logp(point)
    on_the_mean = {0: -1, N - 1: 1}.get(R, 0)
    for drift in (R, on_the_mean, R == 1):
        with pytest.raises(PlatoonError, match="drifted out of step"):
            logp(point | {"beta": np.full(3, 1e-6 * drift)})


@pytest.mark.min_ranks(2)
def test_mistakes_are_named():
    with pytest.warns(UserWarning, match="Ranks 0 and 1 hold the same rows of y"):
        model = ppm.distribute(models.regression(ALL))
    with pytest.raises(PlatoonError, match="copy of a distributed model"):
        pm.do(model, {"noise": 1.0}).compile_dlogp()
    with pytest.raises(PlatoonError, match="use one seed"):
        pm.sample(5, model=model, chains=1, random_seed=R, quiet=True)
    with pytest.raises(PlatoonError, match="the data of rank 1 differs"):
        ppm.sample(models.regression(slice(R, R + 9)), shard_dim="obs")
    with pytest.raises(ValueError, match="shard_dim is 'row', and the model has"):
        ppm.sample(models.regression(ALL), shard_dim=["obs", "row"])


SHORT = {"draws": 4, "tune": 4, "quiet": True, "nuts": {"max_treedepth": 2}}


def check_rows(tree, rows=ALL):
    draws = tree["posterior"]
    assert list(draws["obs"].values) == [f"row {i}" for i in range(LENGTH)][rows]
    mu = draws["level"].values[..., models.G] + draws["beta"].values @ X.T
    assert_same(draws["mu"], mu[..., rows])
    assert_same(tree["observed_data"]["y"], Y[rows])
    assert_same(tree["constant_data"]["x"], X[rows])
    noise = draws["noise"].values[..., None]
    pointwise = -(((Y - mu) / noise) ** 2) / 2 - np.log(noise * np.sqrt(2 * np.pi))
    assert_same(tree["log_likelihood"]["y"], pointwise[..., rows])


def test_rows_come_back_in_order_or_stay():
    options = {**SHORT, "chains": 2, "random_seed": R, "idata_kwargs": {"log_likelihood": True}}
    model = ppm.distribute(models.regression(OWN))
    own = ppm.sample(model, gather=False, **options)
    check_rows(own, OWN)
    check_rows(whole := ppm.gather(own, model))
    finished = ppm.sample(models.regression(ALL), shard_dim="obs", shards=N, **options)
    check_rows(finished)
    assert_same(finished["posterior"]["beta"], whole["posterior"]["beta"], 1e-7)
    WORKER.assert_replicated(whole["posterior"]["beta"].values)

    draws = xr.concat([whole["posterior"].to_dataset()] * 30, "draw").assign_coords(draw=range(120))
    found = ppm.sample_posterior_predictive(
        xr.DataTree.from_dict({"posterior": draws}), model, random_seed=1, progressbar=False
    )
    shocks = ((found["posterior_predictive"]["y"] - draws["mu"]) / draws["noise"]).values
    assert np.abs(np.cov(shocks.reshape(-1, LENGTH).T) - np.eye(LENGTH)).max() < 0.35


def test_discrete_parameters_and_missing_values():
    def build(rows, observed):
        with pm.Model(coords={"obs": np.arange(LENGTH)[rows]}) as model:
            late = np.arange(LENGTH)[rows] > pm.DiscreteUniform("switch", 0, LENGTH)
            pm.Normal("y", late * pm.Normal("jump"), observed=observed[rows], dims="obs")
        return model

    options = {"draws": 8, "tune": 0, "chains": 1, "random_seed": 3, "quiet": True}
    found, wanted = (
        pm.sample(model=m, **options) for m in (ppm.distribute(build(OWN, Y)), build(ALL, Y))
    )
    for name in ("switch", "jump"):
        assert_same(found["posterior"][name], wanted["posterior"][name], 1e-8)
    with warnings.catch_warnings(action="ignore"):
        serial = build(ALL, np.where(Y > 2, np.nan, Y))
        model = on_shards(lambda model: model, serial, "obs", None, None, ())
    point = serial.initial_point() | {"jump": 0.4}
    assert_same(model.compile_logp()(point), serial.compile_logp()(point), 1e-10)


def test_predicting_new_rows():
    with pm.Model(coords={"obs": np.arange(LENGTH)[OWN]}) as model:
        x = pm.Data("x", X[OWN, 0], dims="obs")
        pm.Normal("y", pm.Normal("a") * x, 1e-9, observed=Y[OWN], dims="obs")
        pm.Normal("gauge", model["a"], observed=[1, 2])
    model = ppm.distribute(model, replicated=["gauge"])
    trace = xr.DataTree.from_dict({"posterior": xr.Dataset({"a": (("chain", "draw"), [[2.0]])})})
    pm.set_data({"x": [R, R + 0.5]}, model, coords={"obs": [2 * R, 2 * R + 1]})
    found = ppm.sample_posterior_predictive(trace, model, predictions=True, progressbar=False)
    assert_same(found["predictions"]["y"], [[np.arange(2 * N)]], 1e-6)
    assert found["predictions"]["gauge"].shape == (1, 1, 2)
    with pytest.raises(ValueError, match="each shard would draw its own"):
        ppm.sample_posterior_predictive(trace, model, sample_vars=["a"])
    with model, pytest.raises(ValueError, match="Add late to the ordinary model"):
        pm.Potential("late", model["a"])


def test_rows_without_labels():
    with pm.Model() as model:
        pm.Deterministic("effect", pm.Normal("b") * pm.Data("dose", [0.0, 1.0]))
        pm.Deterministic("pair", pm.Normal("c", shape=2) + 1)
        pm.Normal("y", model["effect"], observed=[R, 0])
    tree = ppm.sample(ppm.distribute(model), chains=1, **SHORT)
    assert_same(tree["constant_data"]["dose"], [0, 1] * N)
    assert [tree["posterior"][name].shape[-1] for name in ("effect", "pair")] == [2 * N, 2]

    with pm.Model() as model:
        mu = pm.Deterministic("mu", pm.Normal("a") * X[OWN, :2].T)
        pm.Deterministic("twice", 2 * model["a"])
        pm.Normal("y", mu[0], observed=Y[OWN])
    tree = ppm.sample(ppm.distribute(model), chains=1, **SHORT)
    a = tree["posterior"]["a"].values
    assert_same(tree["posterior"]["mu"], a[..., None, None] * X[:, :2].T)
    assert_same(tree["posterior"]["twice"], 2 * a)
    assert_same(tree["observed_data"]["y"], Y)


@pytest.mark.min_ranks(4)
@pytest.mark.world(4)
def test_chains_run_side_by_side():
    rows = np.array_split(np.arange(LENGTH), 2)[R % 2]
    assert_same(ppm.shard(Y, shards=2), Y[rows])
    model = ppm.distribute(models.regression(slice(rows[0], rows[-1] + 1)), shards=2)
    options = {**SHORT, "chains": 3, "idata_kwargs": {"log_likelihood": True}}
    for tree in (
        ppm.sample(model, **options),
        ppm.sample(models.regression(ALL), shard_dim="obs", shards=2, **options),
    ):
        check_rows(tree)
        assert len(set(tree["posterior"]["noise"].values[:, -1])) == 3
    with pytest.raises(PlatoonError, match="ranks 0 and 2 must hold the same rows"):
        ppm.distribute(models.regression(OWN), shards=2)


def test_the_mode_and_advi_are_the_serial_ones():
    def build(rows):
        with pm.Model(coords={"obs": np.arange(LENGTH)[rows]}) as model:
            mu = pm.Deterministic("mu", X[rows] @ pm.Normal("beta", shape=3), dims="obs")
            pm.Normal("y", mu, pm.HalfNormal("noise"), observed=Y[rows], dims="obs")
        return model

    serial, quiet = build(ALL), {"progressbar": False}
    best = pm.find_MAP(model=serial, **quiet)
    model = ppm.distribute(build(OWN))
    fitted = pm.fit(30, model=serial, random_seed=5, **quiet)
    assert_same(pm.fit(30, model=model, random_seed=5, **quiet).hist, fitted.hist, 1e-9)
    for found in (ppm.find_MAP(model, **quiet), ppm.find_MAP(serial, shard_dim="obs", **quiet)):
        for name, value in best.items():
            assert_same(found[name], value, 1e-6)
    tree = ppm.find_MAP(serial, shard_dim="obs", return_inferencedata=True, **quiet)
    assert_same(tree["posterior"]["mu"].values.ravel(), best["mu"], 1e-6)
    own, whole = (ppm.fit(m, 30, random_seed=R, shard_dim="obs", **quiet) for m in (model, serial))
    assert_same(whole.mean.eval(), own.mean.eval(), 1e-9)
    assert whole.sample(3)["posterior"]["mu"].shape == (1, 3, LENGTH)
