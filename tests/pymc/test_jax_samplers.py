"""Models that JAX differentiates and samples, against the serial model and known posteriors."""

import contextlib
import os
import signal
import threading
import time
from importlib.util import find_spec

import arviz as az
import numpy as np
import pymc as pm
import pytensor
import pytest

import models
import platoon_ops.pymc as ppm
import survey
from models import LENGTH, X, Y
from oracle import LAST, WORKER, N, R, assert_same, sample
from platoon_ops.pymc._groups import all_gather_objects

pytestmark = [
    pytest.mark.extended,
    pytest.mark.world(2, linkers=["jax"]),
    pytest.mark.world(3, jax_callbacks=True, linkers=["jax"], marks=pytest.mark.slow),
    pytest.mark.world(3, stand_in=True, linkers=["jax"], marks=pytest.mark.slow),
    pytest.mark.usefixtures("mode"),
    pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:The .* ranks of a chain waited"),
    pytest.mark.filterwarnings("ignore:Skipping .* as JAX tracing would remove it"),
]

ALL = slice(None)
OWN = slice(R * LENGTH // N, (R + 1) * LENGTH // N)
slow = pytest.mark.slow
#: The posterior of ``line`` is normal, with this covariance and mean.
COVARIANCE = np.linalg.inv(X.T @ X + np.eye(3))
MEAN = COVARIANCE @ X.T @ Y


def needing(package, *values, marks=()):
    missing = pytest.mark.skipif(find_spec(package) is None, reason=f"It needs {package}.")
    return pytest.param(*(values or [package]), marks=[missing, *marks])


@pytest.fixture(autouse=True)
def in_python():
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        yield


def line(rows=ALL):
    with pm.Model(coords={"obs": np.arange(LENGTH)[rows], "k": list("abc")}) as model:
        mu = pm.Deterministic("mu", X[rows] @ pm.Normal("beta", dims="k"), dims="obs")
        pm.Normal("y", mu, observed=Y[rows], dims="obs")
    return model


def line_logp(beta):
    squares = (beta**2).sum(-1) + ((Y - beta @ X.T) ** 2).sum(-1)
    return -squares / 2 - (LENGTH + 3) / 2 * np.log(2 * np.pi)


def measured(rows):
    with pm.Model(coords={"obs": np.arange(LENGTH)[rows]}) as model:
        exact = pm.Normal("exact", X[rows, 0], pm.HalfNormal("error"), dims="obs")
        pm.Normal("y", pm.Normal("slope") * exact, observed=Y[rows], dims="obs")
    return model


def assert_jax_agrees(spread, serial):
    """The log-probability and its gradient at two points, as one batch."""
    import jax
    from pymc.sampling.jax import get_jaxified_logp

    start = serial.initial_point()
    batch = {name: x + sample(0, (2, *x.shape)) / 4 for name, x in start.items()}
    function = jax.jit(jax.vmap(jax.value_and_grad(get_jaxified_logp(spread))))
    logps, gradients = jax.block_until_ready(function([batch[x.name] for x in spread.value_vars]))
    by_name = dict(zip((x.name for x in spread.value_vars), gradients, strict=True))
    wanted = serial.compile_fn([serial.logp(), serial.dlogp()], inputs=serial.value_vars)
    for index in range(2):
        logp, gradient = wanted({name: x[index] for name, x in batch.items()})
        assert_same(logps[index], logp, 1e-9)
        found = [np.ravel(by_name[x.name][index]) for x in serial.value_vars]
        assert_same(np.concatenate(found), gradient, 1e-9)


@pytest.mark.parametrize(
    "build",
    [
        measured,
        *(pytest.param(x, marks=slow) for x in (models.regression, models.mixture)),
        *(pytest.param(x, marks=slow) for x in (models.with_scan, models.categories)),
        pytest.param(models.mixing, marks=slow),
    ],
)
def test_a_sharded_models_gradient(build):
    assert_jax_agrees(ppm.sharded(build(ALL), "obs"), build(ALL))


@slow
@pytest.mark.parametrize(("build", "local"), [(measured, ["exact"]), (models.regression, [])])
def test_a_distributed_models_gradient(build, local):
    assert_jax_agrees(ppm.distribute(build(OWN), local=local), build(ALL))


@slow
@pytest.mark.not_on(jax_callbacks=True)
@pytest.mark.not_on(stand_in=True)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", survey.SPLIT | survey.MIXING)
def test_the_survey(name):
    import jax
    from pymc.sampling.jax import get_jaxified_logp

    serial = (survey.SPLIT | survey.MIXING)[name](1001)
    try:
        jax.eval_shape(jax.grad(get_jaxified_logp(serial)), list(serial.initial_point().values()))
    except Exception as error:
        pytest.skip(f"JAX cannot differentiate the serial model: {type(error).__name__}")
    assert_jax_agrees(ppm.sharded(serial), serial)


def test_ranks_that_drift_apart_are_stopped():
    import jax
    from pymc.sampling.jax import get_jaxified_logp

    function = jax.jit(jax.vmap(jax.grad(get_jaxified_logp(ppm.distribute(line(OWN))))))
    points = np.ones((3, 3))
    assert_same(function([points])[0][1], X.T @ (Y - X.sum(1)) - 1, 1e-9)
    points[1, 0] += R == LAST
    with pytest.raises(Exception, match="The ranks have drifted out of step"):
        jax.block_until_ready(function([points]))
    with contextlib.suppress(Exception):  # JAX would report it again.
        jax.effects_barrier()


def assert_posterior_of_line(tree, logp_name="lp", sign=1):
    beta = tree["posterior"]["beta"].values
    WORKER.assert_replicated(beta)
    assert_same(sign * tree["sample_stats"][logp_name], line_logp(beta), 1e-9)
    assert not np.allclose(beta[0], beta[1])
    scale = np.sqrt(np.diag(COVARIANCE))
    assert_same((beta.mean((0, 1)) - MEAN) / scale, np.zeros(3), 0.35)
    assert_same(beta.std((0, 1)) / scale, np.ones(3), 0.15)


@pytest.mark.parametrize(
    ("sampler", "options"),
    [
        needing("numpyro", "numpyro", {}),
        needing("blackjax", "blackjax", {}),
        ("nutpie", {"backend": "jax", "compile_kwargs": {"gradient_backend": "jax"}}),
        pytest.param("nutpie", {"backend": "jax"}, marks=slow),
        needing("numpyro", "numpyro", {"shards": 1, "nuts": {"dense_mass": True}}, marks=[slow]),
    ],
    ids=["numpyro", "blackjax", "nutpie-jax", "nutpie-pytensor", "numpyro-groups"],
)
def test_sample(sampler, options):
    options = {"shards": N, "nuts_sampler": sampler, "random_seed": 1, "quiet": True} | options
    tree = ppm.sample(line(), 150, tune=100, chains=2, shard_dim="obs", **options)
    assert_posterior_of_line(tree, "logp" if sampler == "nutpie" else "lp")
    assert_same(tree["posterior"]["mu"], tree["posterior"]["beta"].values @ X.T)
    assert list(tree["posterior"]["k"]) == list("abc")


@slow
@pytest.mark.parametrize("sampler", [needing("numpyro"), needing("blackjax")])
def test_a_distributed_models_results_are_joined(sampler):
    model = ppm.distribute(measured(OWN), local=["exact"])
    tree = ppm.sample(model, 5, tune=5, chains=1, nuts_sampler=sampler, quiet=True)
    assert_same(tree["observed_data"]["y"], Y)
    last = {name: x.values[0, -1] for name, x in tree["posterior"].items()}
    last["error_log__"] = np.log(last.pop("error"))
    assert_same(tree["sample_stats"]["lp"][0, -1], measured(ALL).compile_logp()(last), 1e-9)


@slow
@pytest.mark.parametrize(
    ("sampler", "nuts"),
    [
        needing("numpyro", "numpyro", {}),
        needing("numpyro", "numpyro", {"chain_method": "vectorized"}),
        needing("blackjax", "blackjax", {}),
    ],
    ids=["numpyro", "numpyro-vectorized", "blackjax"],
)
def test_pymcs_own_sample(sampler, nuts):
    if sampler == "blackjax":
        import blackjax

        if not hasattr(blackjax.progress_bar, "gen_scan_fn"):
            pytest.skip("PyMC cannot drive this release of BlackJAX, even for a serial model.")
    with ppm.sharded(line(), "obs"):
        tree = pm.sample(150, tune=100, chains=2, nuts_sampler=sampler, nuts=nuts, random_seed=1)
    assert_posterior_of_line(tree, sign=-1 if sampler == "numpyro" else 1)


@slow
@pytest.mark.parametrize("sampler", [needing("numpyro"), needing("blackjax")])
def test_a_run_streams_and_stops(sampler, tmp_path):
    path = all_gather_objects(tmp_path, "path")[0] / "run.zarr"
    seen = []

    def read_and_interrupt():
        try:
            while not (path / "posterior").exists() or "posterior" not in az.from_zarr(path):
                time.sleep(0.2)
            seen.append(az.from_zarr(path)["posterior"]["beta"].values)
        finally:
            os.kill(os.getpid(), signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    if R == LAST:
        threading.Thread(target=read_and_interrupt, daemon=True).start()
    options = {"tune": 20, "chains": 1, "nuts_sampler": sampler, "quiet": True, "trace": path}
    with pytest.warns(UserWarning, match="SIGINT ended") if R == 0 else contextlib.nullcontext():
        tree = ppm.sample(line(), 10**6, shard_dim="obs", **options)
    signal.signal(signal.SIGINT, previous)
    beta = tree["posterior"]["beta"].values
    WORKER.assert_replicated(beta)
    assert_same(tree["sample_stats"]["lp"], line_logp(beta), 1e-9)
    if R == LAST:
        assert_same(seen[0], beta[:, : seen[0].shape[1]], 0)


@slow
@pytest.mark.parametrize("sampler", [needing("blackjax")])
def test_blackjax_is_tuned_as_by_its_own_loop(sampler, monkeypatch):
    import blackjax
    import jax

    from platoon_ops._compat.jax_kernels import BlackJAXKernel

    def logp(position):
        return -((position[0] / np.array([0.1, 3.0], "float32")) ** 2).sum() / 2

    # The two loops split their keys differently, so each step gets the same one here.
    def build_kernel(*args, **kwargs):
        plain = build_plain(*args, **kwargs)
        return lambda key, *rest, **more: plain(jax.random.PRNGKey(4), *rest, **more)

    build_plain = blackjax.mcmc.nuts.build_kernel
    monkeypatch.setattr(blackjax.mcmc.nuts, "build_kernel", build_kernel)
    monkeypatch.setattr(blackjax.nuts, "build_kernel", build_kernel)
    key, position = jax.random.PRNGKey(0), [np.ones(2)]
    (_, tuned), _ = blackjax.window_adaptation(blackjax.nuts, logp).run(key, position, 30)
    kernel = BlackJAXKernel(logp, 30, 0.8)
    state, step = kernel.start(key, position), jax.jit(kernel.step)
    for _ in range(31):
        state, _, stats = step(state)
    assert_same(stats["step_size"], tuned["step_size"], 1e-6)
    assert_same(state[-1].inverse_mass_matrix, tuned["inverse_mass_matrix"], 1e-6)
