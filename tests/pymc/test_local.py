"""Local latents of distributed models, against the serial model."""

import warnings

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr
from pymc.model.transform.optimization import freeze_dims_and_data
from scipy import stats

import platoon_ops.pymc as ppm
from channel import PlatoonError
from oracle import WORKER, N, R, assert_same

pytestmark = [
    pytest.mark.extended,
    pytest.mark.world(2),
    pytest.mark.world(3, marks=pytest.mark.slow),
    pytest.mark.world(4, marks=pytest.mark.slow),
    pytest.mark.filterwarnings("error::platoon_ops.ReplicaWarning"),
    pytest.mark.filterwarnings(
        "ignore::pymc.exceptions.ImputationWarning", "ignore::FutureWarning"
    ),
]

PEOPLE, ITEMS = 7, 3
_rng = np.random.default_rng(1)
X, Y = _rng.normal(size=PEOPLE), _rng.normal(size=(PEOPLE, ITEMS))
NAMES = [f"person {i}" for i in range(PEOPLE)]
ALL = slice(None)
#: The shards are uneven, and from three ranks on, rank 1 has no rows.
EDGES = {1: [0, 7], 2: [0, 3, 7], 3: [0, 3, 3, 7], 4: [0, 2, 2, 3, 7]}[N]
OWN = slice(EDGES[R], EDGES[R + 1])
QUIET = {"progressbar": False}
SHORT = {"draws": 4, "tune": 4, "quiet": True, "nuts": {"max_treedepth": 2}}


@pytest.fixture(autouse=True)
def in_python():
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        yield


def people(rows):
    return pm.Model(coords={"person": NAMES[rows], "item": list("abc")})


def responses(rows):
    """The priors depend on a rank's data, and on another local latent."""
    with people(rows) as model:
        x = pm.Data("x", X[rows], dims="person")
        spread = pm.HalfNormal("spread", dims="person")
        ability = pm.Normal("ability", pm.Normal("slope") * x, spread + 1, dims="person")
        mu = ability[:, None] - pm.Normal("difficulty", dims="item")
        mu = pm.Deterministic("mu", mu, dims=("person", "item"))
        pm.Normal("y", mu, observed=Y[rows], dims=("person", "item"))
    return model, ["spread", "ability"]


def long_format(rows):
    """No dims, the people on the second axis, and initial values of their own."""
    count = len(X[rows])
    with pm.Model() as model:
        lines = pm.Normal("lines", shape=(2, count), initval=Y[rows, :2].T)
        person, time = np.repeat(np.arange(count), ITEMS), np.tile(np.arange(ITEMS), count)
        pm.Deterministic("last", lines[0] + 2 * lines[1])
        mu = lines[0, person] + lines[1, person] * pm.Normal("time", shape=ITEMS)[time]
        pm.Normal("y", mu, observed=Y[rows].ravel())
    return model, ["lines"]


def bounded(rows):
    """Bounds that are data of the rows, a shared parameter, and another local latent."""
    with people(rows) as model:
        low = pm.Uniform("low", X[rows] - 1, X[rows] + 1, dims="person")
        high = pm.Uniform("high", low, 9, dims="person")
        share = pm.Uniform("share", 0, pm.HalfNormal("most"), dims="person")
        weights = pm.Dirichlet("weights", np.ones(ITEMS), dims=("person", "item"))
        mu = (weights * Y[rows]).sum(1) + share * high
        pm.Normal("y", mu, observed=X[rows], dims="person")
    return model, ["low", "high", "share", "weights"]


def all_local(rows):
    """No shared parameter, a name for the model, and a dimension with no coordinates."""
    with pm.Model("study") as model:
        x = pm.Data("x", X[rows], dims="row")
        pm.Normal("y", pm.HalfNormal("a", dims="row") + x, observed=Y[rows, 0], dims="row")
    return model, ["a"]


def discrete(rows):
    with people(rows) as model:
        is_odd = pm.Bernoulli("is_odd", pm.Beta("p", 2, 2), dims="person")
        kind = pm.Categorical("kind", [0.2, 0.3, 0.5], dims="person")
        count = pm.Poisson("count", 3, dims="person")
        mu = pm.Normal("means", dims="item")[kind] + is_odd + count / 3
        pm.Normal("y", mu, observed=X[rows], dims="person")
    return model, ["is_odd", "kind", "count"]


def imputed(rows):
    """Only the first rank misses a predictor, and only the last a response."""
    x, y = X.copy(), np.exp(Y)
    x[[0, 1]] = y[5, 1] = y[6, 0] = np.nan
    with people(rows) as model:
        x = pm.Normal("x", pm.Normal("centre"), observed=x[rows], dims="person")
        mu = (pm.Normal("slope") * x)[:, None] + pm.Normal("level", dims="item")
        pm.LogNormal("y", mu, observed=y[rows], dims=("person", "item"))
    return model, []


def imputed_jointly(rows):
    y = Y.copy()
    y[0, 1] = np.nan
    with people(rows) as model:
        pm.MvNormal("y", pm.Normal("level", dims="item"), np.eye(ITEMS) + 1, observed=y[rows])
    return model, []


def named_axes(rows):
    import pymc.dims as pmd

    with people(rows) as model:
        ability = pmd.Normal("ability", pmd.Data("x", X[rows], dims="person"), dims="person")
        noise = pmd.HalfNormal("noise", dims=("item", "person"))
        observed = pmd.as_xtensor(Y[rows], dims=("person", "item"))
        pmd.Normal("y", ability + pmd.Normal("level", dims="item"), noise, observed=observed)
    return model, ["ability", "noise"]


def both(build):
    """The distributed model and the serial one."""
    # In Python, PyTensor cannot evaluate a multivariate normal of no rows.
    own, local = build(
        slice(R * PEOPLE // N, (R + 1) * PEOPLE // N) if build is imputed_jointly else OWN
    )
    with warnings.catch_warnings(action="error", category=UserWarning):
        model = ppm.distribute(own, local=local)
    return model, build(ALL)[0]


def at(model, point, outputs):
    return model.compile_fn(outputs, inputs=model.value_vars, on_unused_input="ignore")(point)


@pytest.mark.filterwarnings("ignore:The `pymc.dims` module is experimental")
@pytest.mark.parametrize(
    "build",
    [responses, long_format, all_local, discrete, imputed]
    + [pytest.param(x, marks=pytest.mark.slow) for x in (bounded, imputed_jointly, named_axes)],
)
def test_the_log_probability_and_its_gradient_are_the_serial_ones(build):
    model, serial = both(build)
    point, rng = model.initial_point(0), np.random.default_rng(2)
    assert list(point) == list(serial.initial_point(0))
    for name, value in serial.initial_point(0).items():
        assert_same(point[name], value, 1e-9)
        is_discrete = value.dtype.kind == "i"
        point[name] = rng.integers(2, size=value.shape) if is_discrete else rng.normal(value)

    def results(model):
        values = {x.name: x for x in model.unobserved_value_vars}
        free = [values[rv.name] for rv in model.free_RVs]
        logp = model.logp()
        gradients = pytensor.grad(logp, model.continuous_value_vars)
        return at(model, point, [logp, *gradients, *free])

    for found, wanted in zip(results(model), results(serial), strict=True):
        assert_same(found, wanted, 1e-9)


def check_rows(tree, rows):
    draws = tree["posterior"]
    assert list(draws["person"].values) == NAMES[rows]
    assert draws["ability"].dims == draws["spread"].dims == ("chain", "draw", "person")
    mu = draws["ability"].values[..., None] - draws["difficulty"].values[..., None, :]
    assert_same(draws["mu"], mu)
    assert_same(tree["observed_data"]["y"], Y[rows])
    assert_same(tree["constant_data"]["x"], X[rows])
    assert_same(tree["log_likelihood"]["y"], stats.norm.logpdf(Y[rows], mu))


@pytest.mark.parametrize("sampler", ["pymc", pytest.param("nutpie", marks=pytest.mark.slow)])
def test_draws_come_back_joined_or_stay(sampler):
    model, _ = both(responses)
    options = {**SHORT, "chains": 1, "idata_kwargs": {"log_likelihood": True}}
    own = ppm.sample(model, gather=False, nuts_sampler=sampler, **options)
    check_rows(own, OWN)
    check_rows(whole := ppm.gather(own, model), ALL)
    WORKER.assert_replicated(whole["posterior"]["ability"].values)
    assert_same(ppm.compute_log_likelihood(whole, model)["y"], whole["log_likelihood"]["y"])

    # Each person's ability is so far from the others' that a prediction shows whose it is.
    draws = whole["posterior"].to_dataset()
    draws["ability"] = 0 * draws["ability"] + 100 * np.arange(PEOPLE)
    trace = xr.DataTree.from_dict({"posterior": draws})
    found = ppm.sample_posterior_predictive(trace, model, **QUIET)["posterior_predictive"]["y"]
    assert ((found / 100).round() == np.arange(PEOPLE)[:, None]).all()
    assert list(found["person"].values) == NAMES
    with pytest.raises(PlatoonError, match="is local, so the distributed model cannot draw it"):
        pm.draw(model["ability"])


@pytest.mark.slow
def test_discrete_latents_get_the_serial_steps_and_draws():
    options = {"draws": 3, "tune": 0, "chains": 1, "random_seed": 3, "quiet": True}
    model, serial = both(discrete)
    found = ppm.gather(pm.sample(model=model, **options), model)["posterior"]
    for name, wanted in pm.sample(model=serial, **options)["posterior"].items():
        assert_same(found[name], wanted, 1e-8)


@pytest.mark.parametrize(
    "build",
    [
        long_format,
        *(pytest.param(x, marks=pytest.mark.slow) for x in (all_local, imputed, bounded)),
    ],
)
def test_the_mode_is_the_serial_one(build):
    model, serial = both(build)
    options = {"return_inferencedata": True, "random_seed": 1, "jitter": False, **QUIET}
    found, wanted = ppm.find_MAP(model, **options), pm.find_MAP(model=serial, **options)
    for group in ("posterior", "observed_data"):
        xr.testing.assert_allclose(found[group].dataset, wanted[group].dataset, atol=1e-5)


def test_a_mode_in_a_dict_is_joined_or_stays():
    model, serial = both(all_local)
    options = {"return_inferencedata": False, "jitter": False, **QUIET}
    own, wanted = ppm.find_MAP(model, gather=False, **options), pm.find_MAP(model=serial, **options)
    whole = ppm.gather(own, model)
    for name, value in wanted.items():
        assert_same(own[name], value[OWN], 1e-5)
        assert_same(whole[name], value, 1e-5)


@pytest.mark.parametrize("sampler", ["pymc", pytest.param("nutpie", marks=pytest.mark.slow)])
def test_draws_keep_within_the_bounds_of_their_own_rows(sampler):
    with people(OWN) as own:
        low = 10.0 * np.arange(PEOPLE)[OWN]
        pm.Normal("y", pm.Uniform("a", low, low + 1, dims="person"), observed=low, dims="person")
    tree = ppm.sample(ppm.distribute(own, local="a"), chains=2, nuts_sampler=sampler, **SHORT)
    assert (np.floor(tree["posterior"]["a"]) == 10 * np.arange(PEOPLE)).all()


@pytest.mark.world(4)
def test_advi_is_the_serial_one():
    model, serial = both(responses)
    fitted = pm.fit(10, model=model, random_seed=5, **QUIET)
    assert_same(fitted.hist, pm.fit(10, model=serial, random_seed=5, **QUIET).hist, 1e-9)
    draws = ppm.gather(fitted.sample(2, random_seed=1), model)["posterior"]
    assert_same(draws["mu"], draws["ability"] - draws["difficulty"])


def test_exact_copies_stay_joined_and_changed_ones_are_refused():
    model, serial = both(responses)
    point = serial.initial_point() | {"ability": X}
    copy = freeze_dims_and_data(model)
    assert_same(copy.compile_logp()(point), serial.compile_logp()(point), 1e-9)
    changed = pm.do(model, {"slope": 1.0})
    with pytest.raises(PlatoonError, match="changed copy of a distributed model"):
        changed.compile_logp()(changed.initial_point())


@pytest.mark.min_ranks(4)
@pytest.mark.world(4)
def test_groups_run_chains_side_by_side():
    own, local = responses([slice(3), slice(3, None)][R % 2])
    model = ppm.distribute(own, local=local, shards=2)
    tree = ppm.sample(model, chains=2, idata_kwargs={"log_likelihood": True}, **SHORT)
    check_rows(tree, ALL)
    assert len(set(tree["posterior"]["ability"].values[:, -1, 0])) == 2


def centred_prior(count):
    first = pm.Normal("b", shape=count)
    return pm.Normal("a", first - first.mean(), shape=count)


ORDERED = {"transform": pm.distributions.transforms.ordered, "initval": np.arange(3.0)}


@pytest.mark.parametrize(
    "prior",
    [
        lambda n: pm.GaussianRandomWalk("a", init_dist=pm.Normal.dist(), shape=n),
        lambda n: pm.ZeroSumNormal("a", shape=n),
        lambda n: pm.Dirichlet("a", np.ones(n)),
        lambda n: pm.Normal("a", shape=n, **ORDERED),
        centred_prior,
    ],
)
def test_a_prior_that_ties_the_rows_is_refused(prior):
    with pm.Model() as model:
        pm.Normal("y", prior(3), observed=Y[R])
    with pytest.raises(PlatoonError, match="a cannot be local, since its prior ties the rows"):
        ppm.distribute(model, local=model.free_RVs)


def test_mistakes_are_named():
    with pm.Model(coords={"person": [f"person {R}", f"person {R + 1}"]}) as model:
        a = pm.Normal("a", pm.Normal("centre"), dims="person")
        pm.Normal("y", a[[0, 1, 1]], observed=Y[R])
        pm.Potential("pull", -pt.sum(a**2))
    for options, error, text in [
        ({"local": "y"}, ValueError, "local names 'y', which is not a free variable"),
        ({"local": "b"}, ValueError, "local names 'b', which is none of"),
        ({"local": "a", "shared": "a"}, ValueError, "a cannot be both"),
        ({"local": ["a"][:R]}, PlatoonError, "the list of local latents is"),
        ({"local": "a"}, PlatoonError, "pull counts once, but depends on the local a"),
        ({"local": "centre"}, PlatoonError, "If a belongs to a rank's rows too"),
        ({"local": ["centre", "a"], "sharded": "pull"}, PlatoonError, "centre, which has no axis"),
        ({"local": "a", "sharded": "pull"}, PlatoonError, "both have the person person 1"),
    ]:
        with pytest.raises(error, match=text):
            ppm.distribute(model, **options)
