"""What is split of a finished model, what the user is told of it, and the corners of its values."""

import re

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr
from pytensor import sparse
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.traversal import graph_inputs
from scipy.sparse import csr_matrix

import platoon_ops.pymc as ppm
import survey
from oracle import WORKER, N, R, assert_same
from platoon_ops.pymc._launching import on_shards

pytestmark = [pytest.mark.extended, pytest.mark.filterwarnings("ignore::FutureWarning")]

Y = np.random.default_rng(0).normal(size=41)


@pytest.fixture(autouse=True)
def in_python():
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        yield


def explained(capsys, model, **options):
    """The whole text, and for each term its share of the work, its split part and its axis."""
    ppm.explain(model, **options)
    text = capsys.readouterr().out
    rows = re.findall(r"^  (\S+) +<?([\d.]+)% +<?([\d.]+)% *(.*)$", text, re.MULTILINE)
    return text, {name: (float(work), float(split), axis) for name, work, split, axis in rows}


def test_explain_gives_each_terms_share(capsys):
    with pm.Model(coords={"trial": range(1000), "registry": range(3000)}) as model:
        b = pm.Normal("b")
        for dim, labels in model.coords.items():
            x, y = np.random.default_rng(1).normal(size=(2, len(labels)))
            pm.Normal(f"in_{dim}", b * x, observed=y, dims=dim)
    text, terms = explained(capsys, model, ranks=8)
    assert text.startswith("On 8 ranks, 100.0% of the work")
    assert terms["in_trial"] == (25.0, 100.0, "trial (1,000)")
    assert terms["in_registry"] == (75.0, 100.0, "registry (3,000)")


def test_explain_says_what_is_repeated_and_why(capsys):
    text, _ = explained(capsys, survey.MIXING["exponential_smoothing"](300), ranks=4)
    assert re.search(r"\d+\.\d% in y: the 300 steps of a scan follow one another", text)
    with pm.Model() as model:
        pm.Normal("y", pt.sort(pm.Normal("z", shape=500)), observed=np.arange(500.0))
    assert "in y: SortOp needs all 500 rows at once" in explained(capsys, model)[0]
    with pytest.raises(ValueError, match="ranks must be 1 or more, not 0"):
        ppm.explain(model, ranks=0)


def test_explain_tells_of_uneven_rows_and_of_a_scan_over_subjects(capsys):
    with pm.Model() as model:
        z = pm.Flat("z", shape=8000)
        pm.Normal("y", pt.tanh(z[:4000]), observed=np.arange(4000.0))
    text, _ = explained(capsys, model, ranks=4)
    assert "100.0% of the work of a gradient is split, for up to 2.0 times" in text
    assert "one rank has 50.0% of the work, and another 0.0%" in text
    with pm.Model() as model:
        z = pm.Normal("z", shape=50)
        sums = pytensor.scan(lambda x: pt.exp(x * Y).sum(), [z], return_updates=False)
        pm.Normal("y", sums, observed=np.arange(50.0))
    assert explained(capsys, model)[1]["y"][1:] == (100.0, "50 rows")


@pytest.mark.world(2)
def test_a_lookup_that_marginalising_has_vectorised_is_split_by_rows(capsys):
    states, rows = pt.lvector(), np.tile(Y, 50)
    with pm.Model(coords={"obs": range(len(rows))}) as model:
        given = pm.logp(pm.Normal.dist(pm.Normal("mu", shape=2)[states]), rows)
        each = vectorize_graph(given, {states: pt.alloc(pt.arange(2)[:, None], 2, len(rows))})
        pm.Potential("y", pt.logsumexp(each, axis=0))
    point = {"mu": Y[:2]}
    assert_same(ppm.sharded(model).compile_dlogp()(point), model.compile_dlogp()(point))
    assert R or explained(capsys, model)[1]["y"][2] == "obs (2,050)"


def black_box():
    likelihood = pytensor.wrap_py([pt.dscalar], [pt.dscalar])(np.cos)
    pm.Potential("box", likelihood(pm.Normal("mu")))
    pm.Normal("y", pm.Normal("nu"), observed=np.arange(100_000.0))


def solver():
    decay = pm.ode.DifferentialEquation(lambda y, t, p: -p[0] * y[0], [1], n_states=1, n_theta=1)
    pm.Normal("y", decay([1.0], [pm.Normal("rate")])[0, 0], observed=np.arange(10_000.0))


def rows_picked_by_data():
    (picked,) = pm.Data("seen", np.arange(3000) % 3).nonzero()
    pm.Potential("y", -pt.exp(pm.Normal("mu") * picked))


def one_term_a_row():
    mu = pm.Normal("mu")
    for index, y in enumerate(Y):
        pm.Potential(f"y{index}", -pt.log1p(pt.exp(pt.tanh(pt.sin(mu * y)))))


@pytest.mark.world(2)
@pytest.mark.parametrize("build", [black_box, solver, rows_picked_by_data, one_term_a_row])
def test_repeated_work_that_sizes_do_not_show_is_warned_of(build, recwarn):
    with pm.Model() as model:
        build()
    ppm.sharded(model)
    assert sum("Every rank repeats" in str(each.message) for each in recwarn) == (R == 0)


def test_a_named_dimension_is_split_though_another_is_longer(capsys):
    with pm.Model(coords={"person": range(300), "item": range(8)}) as model:
        mu = pm.Normal("ability", dims="person")[:, None] - pm.Normal("hard", dims="item")
        answers = np.random.default_rng(0).normal(size=(300, 8))
        pm.Normal("y", mu, observed=answers, dims=("person", "item"))
    assert explained(capsys, model)[1]["y"][2] == "person (300)"
    assert explained(capsys, model, shard_dim="item")[1]["y"][2] == "item (8)"


@pytest.mark.world(2)
def test_the_warning_is_at_the_users_line(recwarn):
    ppm.sharded(survey.MIXING["correlated_rows"](100))
    found = [each for each in recwarn if "Every rank repeats" in str(each.message)]
    assert [each.filename for each in found] == [__file__] * (R == 0)


@pytest.mark.world(2)
def test_a_check_that_fails_on_one_ranks_rows_needs_no_exchange_of_its_own():
    with pm.Model() as model:
        pm.Normal("y", 0, pm.Normal("s") + np.linspace(5, 0, len(Y)), observed=Y)
    logp = ppm.sharded(model).compile_logp()
    assert_same(logp({"s": 1.0}), model.compile_logp()({"s": 1.0}))
    WORKER.counters(reset=True)
    assert logp({"s": -0.2}) == -np.inf
    assert sum(traffic.calls for traffic in WORKER.counters().values()) == 1


@pytest.mark.world(2)
def test_rows_that_one_rank_has_no_use_for_and_a_term_without_rows():
    with pm.Model(coords={"obs": range(6)}) as model:
        effect, mu = pm.Flat("effect", dims="obs"), pm.Normal("mu")
        pm.Normal("y", mu + effect * np.repeat([0.0, 1], 3), observed=Y[:6], dims="obs")
        pm.Normal("none", 0, mu, observed=Y[:0])
    split, point = ppm.sharded(model, "obs"), {"effect": Y[6:12], "mu": -0.5}
    for name in ("compile_logp", "compile_dlogp"):
        assert_same(getattr(split, name)()(point), getattr(model, name)()(point))


@pytest.mark.world(2)
def test_a_sparse_matrix_that_has_no_entry_for_one_ranks_rows():
    regions = sparse.as_sparse(csr_matrix(np.eye(2, 6, k=4)))
    with pm.Model(coords={"obs": range(6)}) as model:
        totals = sparse.structured_dot(regions, pt.exp(pm.Normal("z", dims="obs"))[:, None])
        pm.Normal("y", totals[:, 0], observed=Y[:2])
    found, wanted = (
        np.append(*each.logp_dlogp_function(ravel_inputs=True)(Y[:6]))
        for each in (ppm.sharded(model, "obs"), model)
    )
    assert_same(found, wanted)


@pytest.mark.world(2)
def test_a_compiled_function_follows_the_data_or_says_that_it_cannot():
    with pm.Model() as model:
        y = pm.Data("seen", Y)
        pm.Normal("y", pm.Normal("mu"), observed=y - y.mean(), shape=y.shape)
    split, point = ppm.sharded(model), {"mu": 0.3}
    logp, serial = split.compile_logp(), model.compile_logp()
    pm.set_data({"seen": Y**2}, model)
    assert_same(logp(point), serial(point))
    pm.set_data({"seen": np.tile(Y, 2)}, model)
    with pytest.raises(ValueError, match="Compile the function again"):
        logp(point)
    assert_same(split.compile_logp()(point), serial(point))


@pytest.mark.world(2)
def test_a_latents_rows_have_all_derivatives_and_each_term_its_value():
    with pm.Model(coords={"obs": range(5)}) as model:
        rate = pm.Gamma("rate", pm.HalfNormal("shape"), 1, shape=(2, 5))
        pm.Poisson("y", rate.sum(0) * (1 + rate.mean()), observed=np.arange(5), dims="obs")
    split = ppm.sharded(model, "obs")
    point = {"shape_log__": 0.2, "rate_log__": Y[:10].reshape(2, 5)}
    for name in ("compile_dlogp", "compile_d2logp"):
        assert_same(getattr(split, name)()(point), getattr(model, name)()(point), 1e-10)
    assert split.point_logps(point) == model.point_logps(point)
    options = {"vars": [rate], "jacobian": False}
    assert_same(split.compile_logp(**options)(point), model.compile_logp(**options)(point))


@pytest.mark.world(2)
def test_a_rank_keeps_only_its_rows_of_the_data():
    model = on_shards(lambda own: own, survey.SPLIT["linear"](4000), None, None, None, ())
    inputs = graph_inputs([model.logp()])
    arrays = [x.get_value() if hasattr(x, "get_value") else getattr(x, "data", 0) for x in inputs]
    assert max(length for array in arrays for length in np.shape(array)) == 4000 // N


@pytest.mark.world(2)
def test_variables_may_have_the_names_of_a_spread_models_attributes():
    def build(y):
        with pm.Model() as model:
            mu = sum(pm.Normal(name) for name in ("group", "source", "sharded", "own", "terms"))
            pm.Normal("y", mu, observed=y)
        return model

    serial = build(Y)
    point = dict.fromkeys(serial.initial_point(), 0.1)
    for model in (ppm.sharded(serial), ppm.distribute(build(ppm.shard(Y)))):
        assert_same(model.compile_logp()(point), serial.compile_logp()(point))
    draws = xr.Dataset({name: (("chain", "draw"), [[0.1]]) for name in point})
    trace = xr.DataTree.from_dict({"posterior": draws.assign_coords(chain=[0], draw=[0])})
    found = ppm.compute_log_likelihood(trace, serial)["y"].values.ravel()
    assert_same(found, -((Y - 0.5) ** 2) / 2 - np.log(2 * np.pi) / 2)
