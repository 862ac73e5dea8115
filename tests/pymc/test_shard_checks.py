"""What ``distribute`` says of models that are wrong on shards, and that it lets right ones be."""

import warnings

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.sparse
import pytensor.tensor as pt
import pytest
import scipy.sparse

import platoon_ops.pymc as ppm
from channel import PlatoonError
from oracle import N, R
from platoon_ops.pymc import _origins

pytestmark = [
    pytest.mark.extended,
    pytest.mark.world(2),
    pytest.mark.world(3, marks=pytest.mark.slow),
]

PEOPLE, ITEMS = 20, 3
ROWS = PEOPLE * ITEMS
_rng = np.random.default_rng(R)
X, Y = _rng.normal(R, size=(2, ROWS))
WIDE = Y.reshape(PEOPLE, ITEMS)
PERSON, ITEM = np.repeat(np.arange(PEOPLE), ITEMS), np.tile(np.arange(ITEMS), PEOPLE)
SHUFFLE, SITE = _rng.permutation(ROWS), _rng.integers(5, size=ROWS)
ALL_ROWS = np.random.default_rng(9).normal(size=(N * PEOPLE, ITEMS))


@pytest.fixture(autouse=True)
def afresh():
    _origins._RETURNED.clear()
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        yield


def messages(mean, observed=Y, **options):
    """The warnings for a normal model with this mean."""
    with pm.Model(coords={"name": [f"site {k}" for k in range(PEOPLE)]}) as model:
        pm.Normal("y", mean(), pm.HalfNormal("noise"), observed=observed)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ppm.distribute(model, **options)
    return [str(w.message) for w in caught if w.category is UserWarning]


def a(*shape):
    return pm.Normal("a", shape=shape)


def b(*shape):
    return pm.Normal("b", shape=shape)


def states(start, steps):
    return pytensor.scan(
        lambda shock, state: state / 2 + shock, pt.as_tensor(steps), start, return_updates=False
    )


def indicators(codes):
    return pytensor.sparse.as_sparse_variable(scipy.sparse.csr_matrix(np.eye(PEOPLE)[codes]))


def black_box(x):
    return pytensor.wrap_py(itypes=[pt.dvector], otypes=[pt.dvector])(np.sin)(x)


MERGED = {
    "a row each": lambda: a(ROWS),
    "not centred": lambda: b() + pt.exp(pm.Normal("s")) * a(ROWS),
    "arange": lambda: a(ROWS)[np.arange(ROWS)],
    "repeat": lambda: pt.repeat(a(PEOPLE), ITEMS),
    "long format": lambda: a(PEOPLE)[PERSON] - b(ITEMS)[ITEM],
    "codes as data": lambda: (2 * a(PEOPLE, 2))[pm.Data("person", PERSON), 0],
    "by wave": lambda: a(PEOPLE)[np.tile(np.arange(PEOPLE), ITEMS)],
    "pandas.factorize": lambda: a(5)[pd.factorize(SITE)[0]],
    "numpy.unique": lambda: a(PEOPLE)[PERSON[SHUFFLE]],
    "indicators": lambda: pt.dot(np.eye(PEOPLE)[PERSON], a(PEOPLE)),
    "sparse": lambda: pytensor.sparse.structured_dot(indicators(PERSON), a(PEOPLE, 1))[:, 0],
    "scan": lambda: states(a(ROWS), np.ones((2, ROWS)))[-1],
    "unknown op": lambda: black_box(a(ROWS)),
}


@pytest.mark.parametrize("case", MERGED)
def test_a_parameter_of_each_ranks_own_people_is_named(case):
    (text,) = messages(MERGED[case])
    assert text.startswith("a ") and "local=['a']" in text and "shared=['a']" in text


def test_it_is_refused_if_the_rows_are_known_and_either_cure_works():
    def mean():
        return a(PEOPLE)[:, None] - b(ITEMS)

    own = ppm.shard(ALL_ROWS)
    for observed, model in [(own, mean), (own.T, lambda: mean().T)]:
        with pytest.raises(PlatoonError, match=r"the parameter a has an entry .* local=\['a'\]"):
            messages(model, observed)
    assert messages(mean, own, local=["a"]) == messages(mean, own, shared=["a"]) == []


def test_a_summed_potential_is_checked_too():
    def mean():
        pm.Potential("fit", -pt.sum((X - a(ROWS)) ** 2) / 2)
        return b()

    (text,) = messages(mean, sharded="fit")
    assert "local=['a']" in text
    assert messages(mean, sharded="fit", local="a") == []


def test_a_potential_may_have_its_rows_last():
    def mean():
        pm.Potential("fit", -pt.sum(states(a() * WIDE[:, 0], WIDE.T)[-1] ** 2))
        return b()

    assert messages(mean, sharded="fit") == []


def centred(x):
    return x - x.mean()


def approximate_gp():
    gp = pm.gp.HSGP(m=[4], L=[9.0], cov_func=pm.gp.cov.ExpQuad(1, 1.0))
    return gp.prior("f", X=X[:, None])


SCALED = {
    "centred": (lambda: b() * centred(X), "combines with b has mean 0"),
    "named": (lambda: b() * pm.Data("dose", centred(X + 1e6)), "the data dose has mean 0"),
    "single": (lambda: b() * centred(X.astype("float32")), "has mean 0"),
    "column": (lambda: np.c_[np.ones(ROWS), X, centred(Y)] @ b(3), "column 2 of the data"),
    "scaled": (lambda: b() * (X / X.std(ddof=1)), "has standard deviation 1"),
    "min-max": (lambda: b() * ((X - X.min()) / np.ptp(X)), "reaches exactly 1"),
    "indicator": (lambda: b() * centred(np.arange(ROWS) > 9 + R), "has mean 0"),
    "times": (lambda: b() * centred(ppm.shard(np.arange(N * ROWS))), "has mean 0"),
    "HSGP": (approximate_gp, "has its midpoint at 0"),
    "in the graph": (lambda: b() * centred(pm.Data("x", X)), "by a sum or mean of x"),
    "prediction": (lambda: centred(b() * X), "y mixes a rank's rows, by a sum or mean of b"),
    "maximum": (lambda: (b() * X).max() * X, "y mixes a rank's rows, by Max"),
    "softmax": (lambda: pm.math.softmax(b() * X, axis=0), "by a softmax"),
    "running sum": (lambda: pt.cumsum(b() * X), "by a running sum"),
    "lag": (lambda: pt.concatenate([[0], b() * pm.Data("x", X)[:-1]]), "by a lag of x"),
    "recurrence": (lambda: states(b(), X), "by a scan"),
}


@pytest.mark.parametrize("case", SCALED)
def test_what_sees_one_shard_only_is_named(case):
    mean, text = SCALED[case]
    found = messages(mean)
    assert any(text in each and "platoon_ops.pymc's mean and std" in each for each in found), found


def test_a_standardised_response_is_named():
    (text,) = messages(b, centred(Y) / Y.std())
    assert "the data y has mean 0 and has standard deviation 1" in text


def test_bambi_centres_by_default():
    bambi = pytest.importorskip("bambi")
    priors = {name: bambi.Prior("Normal", mu=0, sigma=9) for name in ("Intercept", "x")}
    frame = pd.DataFrame({"x": X, "y": Y > 0})
    model = bambi.Model("y ~ x", frame, family="bernoulli", priors=priors)
    model.build()
    with pytest.warns(UserWarning, match="with x has mean 0.*center_predictors=False"):
        ppm.distribute(model.backend.model)


HONEST = {
    "factorize": lambda: a(PEOPLE)[ppm.factorize(PERSON)[0]],
    "codes from shard": lambda: a(PEOPLE)[ppm.shard(np.tile(PERSON, N))],
    "labels": lambda: pm.Normal("a", dims="name")[PERSON],
    "random groups": lambda: a(5)[SITE],
    "numbered globally": lambda: a(N * PEOPLE)[R * PEOPLE + PERSON] - b(ITEMS)[ITEM],
    "items in runs": lambda: a(N * ITEMS)[R * ITEMS + ITEM] - b(PEOPLE)[PERSON],
    "own part of a walk": lambda: a(N * ROWS).cumsum()[R * ROWS : (R + 1) * ROWS],
    "own part by mask": lambda: a(N * ROWS)[np.arange(N * ROWS) % N == R],
    "square design": lambda: np.random.default_rng(R).normal(size=(ROWS, ROWS)) @ b(ROWS),
    "balanced": lambda: np.c_[np.zeros(ROWS), (-1.0) ** SHUFFLE, ITEM - 1, SITE > 2] @ b(4),
    "grid": lambda: b() * np.linspace(-1, 1, ROWS) + a() * np.linspace(0, 1, ROWS),
    "over all rows": lambda: b() * ((X - ppm.mean(X)) / ppm.std(X)),
    "clipped": lambda: b() * np.clip(X - R, -1, 1),
    "within people": lambda: (
        a(N * PEOPLE)[R * PEOPLE + PERSON] + b() * (WIDE - WIDE.mean(1, keepdims=True)).ravel()
    ),
    "scan by row": lambda: states(b() * X, np.ones((2, ROWS)))[-1],
}


@pytest.mark.parametrize("case", HONEST)
def test_right_models_pass_in_silence(case):
    assert messages(HONEST[case]) == []


def test_as_many_coefficients_or_items_as_rows_pass_in_silence():
    design = ppm.shard(ALL_ROWS[: 3 * N])
    assert messages(lambda: design @ b(3), ppm.shard(ALL_ROWS[: 3 * N, 0])) == []
    assert messages(lambda: b(3) + a() * X[:3, None], design) == []
