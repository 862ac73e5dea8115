"""A survey of the PyMC models that people with large data fit, written as they write them.

Each function takes the number of rows or subjects, 5 or more, and makes its own seeded data.
``SPLIT`` holds those whose rows are independent given the shared parameters, and ``MIXING`` those
in which every row depends on the others. The dense ones in ``MIXING`` need memory for n x n.
"""

import warnings

import numpy as np
import pandas as pd
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytensor.sparse
import pytensor.tensor as pt
import scipy.interpolate
import scipy.sparse
from pymc.exceptions import ImputationWarning
from scipy.special import expit, softmax

SPLIT, MIXING = {}, {}
FEATURES = ["age", "income", "dose", "distance"]
EFFECTS = np.array([0.5, -0.3, 0.2, 0.1])
GROUPS = 8


def splits(build):
    SPLIT[build.__name__] = build
    return build


def mixes(build):
    MIXING[build.__name__] = build
    return build


def design(n):
    """A generator, n rows of predictors, and their true linear predictor."""
    rng = np.random.default_rng(n)
    X = rng.normal(size=(n, len(FEATURES)))
    return rng, X, X @ EFFECTS


def some(rng, n, share):
    """A random mask with about that share of true entries, and at least one of each kind."""
    return rng.permutation(n) < np.clip(round(share * n), 1, n - 1)


# Regressions


@splits
def linear(n):
    rng, X, eta = design(n)
    with pm.Model(coords={"obs": range(n), "feature": FEATURES}) as model:
        x = pm.Data("x", X, dims=("obs", "feature"))
        y = pm.Data("y_data", 1 + eta + rng.normal(size=n), dims="obs")
        intercept = pm.Normal("intercept", 0, 5)
        beta = pm.Normal("beta", 0, 2, dims="feature")
        mu = pm.Deterministic("mu", intercept + x @ beta, dims="obs")
        pm.Normal("y", mu, pm.HalfNormal("sigma"), observed=y, shape=x.shape[0], dims="obs")
    return model


@splits
def one_slope(n):
    rng = np.random.default_rng(n)
    x = rng.normal(size=n)
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("b") * x, 1, observed=x + rng.normal(size=n))
    return model


@splits
def logistic(n):
    rng, X, eta = design(n)
    with pm.Model() as model:
        alpha = pm.Normal("alpha", 0, 2)
        beta = pm.Normal("beta", 0, 1, shape=X.shape[1])
        p = pm.Deterministic("p", pm.math.invlogit(alpha + pm.math.dot(X, beta)))
        pm.Bernoulli("y", p, observed=rng.binomial(1, expit(eta)))
    return model


@splits
def poisson_with_offset(n):
    rng, X, eta = design(n)
    df = pd.DataFrame(X, columns=FEATURES).assign(exposure=rng.uniform(0.5, 3, n))
    df["claims"] = rng.poisson(df["exposure"] * np.exp(eta))
    with pm.Model(coords={"policy": df.index}) as model:
        b0, b_age, b_income, b_both = (pm.Normal(f"b{i}") for i in range(4))
        log_rate = (
            b0
            + b_age * df["age"]
            + b_income * df["income"]
            + b_both * df["age"] * df["income"]
            + np.log(df["exposure"])
        )
        pm.Poisson("claims", pm.math.exp(log_rate), observed=df["claims"], dims="policy")
    return model


@splits
def negative_binomial(n):
    rng, X, eta = design(n)
    counts = rng.negative_binomial(3, 3 / (3 + np.exp(eta)))
    with pm.Model(coords={"feature": FEATURES, "obs": range(n)}) as model:
        x = pm.Data("x", X, dims=("obs", "feature"))
        mu = pm.math.exp(pm.Normal("a") + (x * pm.Normal("beta", dims="feature")).sum(axis=-1))
        pm.NegativeBinomial("y", mu, pm.Exponential("alpha", 0.5), observed=counts, dims="obs")
    return model


@splits
def zero_inflated_poisson(n):
    rng, X, eta = design(n)
    counts = rng.poisson(np.exp(1 + eta)) * some(rng, n, 0.7)
    with pm.Model() as model:
        psi = pm.math.sigmoid(pm.Normal("g0") + X[:, :2] @ pm.Normal("gamma", shape=2))
        mu = pm.math.exp(pm.Normal("b0") + X @ pm.Normal("beta", 0, 0.5, shape=4))
        pm.ZeroInflatedPoisson("y", psi=psi, mu=mu, observed=counts)
    return model


@splits
def hurdle_lognormal(n):
    rng, X, eta = design(n)
    spend = rng.lognormal(eta, 0.5) * some(rng, n, 0.6)
    with pm.Model(coords={"customer": range(n), "feature": FEATURES}) as model:
        psi = pm.math.invlogit(X @ pm.Normal("gamma", dims="feature"))
        mu = X @ pm.Normal("beta", dims="feature")
        sigma = pm.HalfNormal("sigma")
        pm.HurdleLogNormal("spend", psi, mu, sigma, observed=spend, dims="customer")
    return model


@splits
def student_t(n):
    rng, X, eta = design(n)
    with pm.Model() as model:
        x = pm.Data("x", X)
        mu = pt.dot(x, pm.Laplace("beta", 0, 1, shape=4))
        sigma = pt.exp(pm.Normal("s0") + pm.Normal("s1", 0, 0.3) * x[:, 0])
        nu = pm.Gamma("nu", 2, 0.1)
        pm.StudentT("y", nu=nu, mu=mu, sigma=sigma, observed=eta + rng.standard_t(4, n))
    return model


@splits
def ordinal(n):
    rng, X, eta = design(n)
    rating = np.digitize(eta + rng.logistic(size=n), [-1, 0, 1])
    with pm.Model(coords={"obs": range(n)}) as model:
        cutpoints = pm.Normal(
            "cutpoints", [-3, 0, 3], 2, transform=pm.distributions.transforms.ordered
        )
        eta = X @ pm.Normal("beta", 0, 0.5, shape=4)
        pm.OrderedLogistic("rating", eta=eta, cutpoints=cutpoints, observed=rating, dims="obs")
    return model


@splits
def softmax_choice(n):
    rng, X, _ = design(n)
    with pm.Model() as model:
        utility = pm.Normal("alpha", shape=2) + X @ pm.Normal("beta", shape=(4, 2))
        # The first choice is the reference.
        utility = pt.concatenate([pt.zeros((n, 1)), utility], axis=1)
        pm.Categorical("choice", pm.math.softmax(utility, axis=1), observed=rng.integers(3, size=n))
    return model


@splits
def multinomial(n):
    rng, X, _ = design(n)
    voters = rng.integers(20, 60, n)
    votes = rng.multinomial(voters, softmax(X[:, :3], axis=1))
    coords = {"precinct": range(n), "party": ["red", "green", "blue"], "feature": FEATURES}
    with pm.Model(coords=coords) as model:
        beta = pm.Normal("beta", 0, 0.5, dims=("feature", "party"))
        p = pm.math.softmax(X @ beta, axis=-1)
        pm.Multinomial("votes", voters, p, observed=votes, dims=("precinct", "party"))
    return model


@splits
def dirichlet_multinomial(n):
    rng = np.random.default_rng(n)
    counts = rng.multinomial(50, rng.dirichlet([3, 2, 1, 1, 0.5], n))
    with pm.Model(coords={"forest": range(n), "tree": range(5)}) as model:
        frac = pm.Dirichlet("frac", np.ones(5), dims="tree")
        conc = pm.LogNormal("conc", 1, 1)
        pm.DirichletMultinomial("counts", 50, frac * conc, observed=counts, dims=("forest", "tree"))
    return model


@splits
def beta_binomial(n):
    rng, X, eta = design(n)
    trials = rng.integers(5, 40, n)
    hits = rng.binomial(trials, expit(eta))
    with pm.Model() as model:
        p = pm.math.invlogit(X @ pm.Normal("beta", 0, 0.5, shape=4))
        kappa = pm.Gamma("kappa", 4, 0.5)
        pm.BetaBinomial("hits", alpha=p * kappa, beta=(1 - p) * kappa, n=trials, observed=hits)
    return model


@splits
def horseshoe(n):
    rng = np.random.default_rng(n)
    X = rng.normal(size=(n, 20))
    y = 2 * X[:, 0] - X[:, 1] + rng.normal(size=n)
    with pm.Model(coords={"predictor": range(20)}) as model:
        sigma = pm.HalfNormal("sigma", 2.5)
        tau = pm.HalfStudentT("tau", 2, 2 / 18 * sigma / np.sqrt(n))
        lam = pm.HalfStudentT("lam", 5, dims="predictor")
        c2 = pm.InverseGamma("c2", 1, 1)
        z = pm.Normal("z", dims="predictor")
        beta = pm.Deterministic(
            "beta", z * tau * lam * pt.sqrt(c2 / (c2 + tau**2 * lam**2)), dims="predictor"
        )
        pm.Normal("y", pm.Normal("beta0", 0, 5) + pt.dot(X, beta), sigma, observed=y)
    return model


@splits
def standardised_in_the_graph(n):
    rng, X, eta = design(n)
    with pm.Model(coords={"obs": range(n), "feature": FEATURES}) as model:
        x = pm.Data("x", 10 + 3 * X, dims=("obs", "feature"))
        z = (x - x.mean(axis=0)) / x.std(axis=0)
        mu = pm.Normal("a") + z @ pm.Normal("beta", dims="feature")
        pm.Normal(
            "y", mu, pm.Exponential("sigma", 1), observed=eta + rng.normal(size=n), dims="obs"
        )
    return model


@splits
def change_point(n):
    rng = np.random.default_rng(n)
    t = np.linspace(0, 1, n)
    with pm.Model() as model:
        switch = pm.Uniform("switch", 0, 1)
        early, late = pm.Exponential("early", 1), pm.Exponential("late", 1)
        rate = pm.math.switch(switch >= t, early, late)
        pm.Poisson("events", rate, observed=rng.poisson(np.where(t < 0.4, 3, 1)))
    return model


@splits
def multivariate_rows(n):
    rng, X, _ = design(n)
    Y = X[:, :3] + rng.normal(size=(n, 3)) + rng.normal(size=(n, 1))
    with pm.Model(coords={"obs": range(n), "outcome": range(3), "feature": FEATURES}) as model:
        chol, _, _ = pm.LKJCholeskyCov("cov", n=3, eta=2, sd_dist=pm.Exponential.dist(1, shape=3))
        mu = X @ pm.Normal("B", dims=("feature", "outcome"))
        pm.MvNormal("Y", mu, chol=chol, observed=Y, dims=("obs", "outcome"))
    return model


# Groups


@splits
def hierarchical_centred(n):
    rng = np.random.default_rng(n)
    radon = pd.DataFrame(
        {"county": rng.choice(list("abcdefgh"), n), "floor": rng.integers(2, size=n)}
    )
    radon["log_radon"] = 1.3 - 0.6 * radon["floor"] + rng.normal(0, 0.7, n)
    county, counties = radon["county"].factorize()
    with pm.Model(coords={"county": counties}) as model:
        floor = pm.Data("floor", radon["floor"].to_numpy(), dims="obs_id")
        county_idx = pm.Data("county_idx", county, dims="obs_id")
        a = pm.Normal("a", pm.Normal("mu_a", 0, 10), pm.Exponential("sigma_a", 1), dims="county")
        b = pm.Normal("b", pm.Normal("mu_b", 0, 10), pm.Exponential("sigma_b", 1), dims="county")
        mu = a[county_idx] + b[county_idx] * floor
        pm.Normal("y", mu, pm.Exponential("sigma", 1), observed=radon["log_radon"], dims="obs_id")
    return model


@splits
def hierarchical_noncentred(n):
    rng, X, eta = design(n)
    schools = max(2, n // 100)
    school = rng.integers(schools, size=n)
    with pm.Model() as model:
        z = pm.Normal("z", shape=schools)
        level = pm.Deterministic("level", pm.Normal("mu") + pm.HalfNormal("tau") * z)
        logit = level[school] + X @ pm.Normal("beta", shape=4)
        pm.Bernoulli("passed", logit_p=logit, observed=rng.binomial(1, expit(eta)))
    return model


@splits
def crossed_effects(n):
    rng = np.random.default_rng(n)
    age, state = rng.integers(4, size=n), rng.integers(GROUPS, size=n)
    asked = rng.integers(1, 30, n)
    with pm.Model(coords={"age": range(4), "state": range(GROUPS), "cell": range(n)}) as model:
        by_age = pm.Normal("by_age", 0, pm.HalfNormal("sd_age"), dims="age")
        by_state = pm.Normal("by_state", 0, pm.HalfNormal("sd_state"), dims="state")
        by_both = pm.Normal("by_both", 0, pm.HalfNormal("sd_both"), dims=("age", "state"))
        logit = pm.Normal("base") + by_age[age] + by_state[state] + by_both[age, state]
        pm.Binomial("yes", asked, logit_p=logit, observed=rng.binomial(asked, 0.4), dims="cell")
    return model


@splits
def lkj_varying_slopes(n):
    rng = np.random.default_rng(n)
    cafe, afternoon = rng.integers(GROUPS, size=n), rng.integers(2, size=n)
    wait = 3.5 - afternoon + rng.normal(0, 0.5, n)
    with pm.Model(coords={"cafe": range(GROUPS), "effect": ["intercept", "slope"]}) as model:
        chol, _, _ = pm.LKJCholeskyCov("cov", n=2, eta=2, sd_dist=pm.Exponential.dist(1, shape=2))
        z = pm.Normal("z", dims=("effect", "cafe"))
        ab = pm.Deterministic(
            "ab",
            pm.Normal("mean", 0, 5, dims="effect") + pt.dot(chol, z).T,
            dims=("cafe", "effect"),
        )
        mu = ab[cafe, 0] + ab[cafe, 1] * afternoon
        pm.Normal("wait", mu, pm.Exponential("sigma", 1), observed=wait)
    return model


@splits
def zero_sum_teams(n):
    rng = np.random.default_rng(n)
    home, away = rng.integers(GROUPS, size=(2, n))
    with pm.Model(coords={"team": range(GROUPS), "match": range(n)}) as model:
        attack = pm.ZeroSumNormal("attack", pm.HalfNormal("sd_attack"), dims="team")
        defence = pm.ZeroSumNormal("defence", pm.HalfNormal("sd_defence"), dims="team")
        base, advantage = pm.Normal("base"), pm.Normal("advantage")
        home_rate = pt.exp(base + advantage + attack[home] - defence[away])
        away_rate = pt.exp(base + attack[away] - defence[home])
        pm.Poisson("home_goals", home_rate, observed=rng.poisson(1.5, n), dims="match")
        pm.Poisson("away_goals", away_rate, observed=rng.poisson(1.1, n), dims="match")
    return model


# Smooth functions


@splits
def splines(n):
    rng = np.random.default_rng(n)
    x = rng.uniform(size=n)
    knots = np.r_[0, 0, 0, np.linspace(0, 1, 8), 1, 1, 1]
    B = scipy.interpolate.BSpline.design_matrix(x, knots, 3).toarray()
    with pm.Model(coords={"spline": range(B.shape[1])}) as model:
        steps = pm.Normal("steps", dims="spline")
        w = pm.Deterministic("w", pm.HalfNormal("tau") * steps.cumsum(), dims="spline")
        mu = pm.Normal("a") + pm.math.dot(np.asarray(B, order="F"), w.T)
        pm.Normal("y", mu, pm.Exponential("sigma", 1), observed=rng.normal(np.sin(6 * x), 0.3))
    return model


@splits
def hsgp(n):
    rng = np.random.default_rng(n)
    x = np.sort(rng.uniform(0, 10, n))
    with pm.Model(coords={"obs": range(n)}) as model:
        X = pm.Data("X", x[:, None])
        ell, eta = pm.InverseGamma("ell", mu=2, sigma=1), pm.Exponential("eta", 1)
        gp = pm.gp.HSGP(m=[20], c=1.5, cov_func=eta**2 * pm.gp.cov.Matern52(1, ls=ell))
        f = gp.prior("f", X=X, gp_dims="obs")
        pm.Normal("y", f, pm.HalfNormal("sigma"), observed=rng.normal(np.sin(x), 0.3), dims="obs")
    return model


@splits
def neural_network(n):
    rng, X, eta = design(n)
    coords = {"obs": range(n), "feature": FEATURES, "first": range(8), "second": range(6)}
    with pm.Model(coords=coords) as model:
        x = pm.Data("x", X, dims=("obs", "feature"))
        y = pm.Data("labels", rng.binomial(1, expit(eta**2 - 0.4)), dims="obs")
        hidden = pm.math.tanh(pm.math.dot(x, pm.Normal("w1", dims=("feature", "first"))))
        hidden = pm.math.tanh(pm.math.dot(hidden, pm.Normal("w2", dims=("first", "second"))))
        p = pm.math.sigmoid(pm.math.dot(hidden, pm.Normal("w3", dims="second")))
        pm.Bernoulli("out", p, observed=y, dims="obs")
    return model


# Mixtures


@splits
def normal_mixture(n):
    rng = np.random.default_rng(n)
    x = rng.normal(rng.choice([-4, 0, 4], n))
    with pm.Model(coords={"cluster": range(3)}) as model:
        mu = pm.Normal(
            "mu", [-3, 0, 3], 5, transform=pm.distributions.transforms.ordered, dims="cluster"
        )
        sigma = pm.HalfNormal("sigma", dims="cluster")
        w = pm.Dirichlet("w", np.ones(3), dims="cluster")
        pm.NormalMixture("x", w=w, mu=mu, sigma=sigma, observed=x)
    return model


@splits
def mixture_of_regressions(n):
    rng, X, eta = design(n)
    y = np.where(some(rng, n, 0.1), rng.normal(0, 5, n), rng.normal(eta))
    with pm.Model(coords={"obs": range(n)}) as model:
        inlier = pm.Normal.dist(X @ pm.Normal("beta", shape=4), pm.HalfNormal("sigma"))
        outlier = pm.StudentT.dist(nu=3, mu=0, sigma=pm.HalfNormal("wide", 5))
        p = pm.Beta("p", 1, 9)
        pm.Mixture("y", pt.stack([1 - p, p]), [inlier, outlier], observed=y, dims="obs")
    return model


@splits
def discrete_latent_a_row(n):
    rng = np.random.default_rng(n)
    x = rng.normal(rng.choice([-4, 0, 4], n))
    with pm.Model(coords={"obs": range(n), "cluster": range(3)}) as model:
        mu = pm.Normal("mu", [-3, 0, 3], 5, dims="cluster")
        z = pm.Categorical("z", pm.Dirichlet("w", np.ones(3), dims="cluster"), dims="obs")
        pm.Normal("x", mu[z], pm.HalfNormal("sigma"), observed=x, dims="obs")
    return model


# Censoring and survival


@splits
def censored(n):
    rng, X, eta = design(n)
    y = np.clip(rng.normal(eta), -1, 1)
    with pm.Model() as model:
        latent = pm.Normal.dist(X @ pm.Normal("beta", shape=4), pm.HalfNormal("sigma", 2))
        pm.Censored("y", latent, lower=-1, upper=1, observed=y)
    return model


@splits
def truncated(n):
    rng, X, eta = design(n)
    y = 0.5 + rng.lognormal(eta, 0.5)
    with pm.Model(coords={"obs": range(n)}) as model:
        latent = pm.LogNormal.dist(X @ pm.Normal("beta", shape=4), pm.HalfNormal("sigma", 2))
        pm.Truncated("loss", latent, lower=0.5, observed=y, dims="obs")
    return model


@splits
def weibull_with_masks(n):
    rng, X, eta = design(n)
    time, lost = np.exp(eta) * rng.weibull(1.5, n), some(rng, n, 0.7)
    with pm.Model() as model:
        shape = pm.Gamma("shape", 6, 4)
        scale = pm.math.exp(pm.Normal("b0") + X @ pm.Normal("beta", 0, 0.5, shape=4))
        pm.Weibull("events", shape, scale[~lost], observed=time[~lost])
        pm.Potential("censored", -((time[lost] / scale[lost]) ** shape))
    return model


@splits
def survival_with_masks_as_data(n):
    rng, X, eta = design(n)
    with pm.Model(coords={"patient": range(n), "feature": FEATURES}) as model:
        x = pm.Data("x", X, dims=("patient", "feature"))
        log_time = rng.gumbel(eta)
        lost = some(rng, n, 0.4)
        mask = pm.Data("lost", lost, dims="patient").astype("bool")
        eta = x @ pm.Normal("beta", 0, 0.5, dims="feature")
        s = pm.HalfNormal("s", 2)
        pm.Gumbel("events", eta[~mask], s, observed=log_time[~lost])
        survival = 1 - pt.exp(-pt.exp(-(log_time[lost] - eta[mask]) / s))
        pm.Potential("censored", pt.log(survival))
    return model


@splits
def piecewise_exponential(n):
    rng, X, _ = design(n)
    last = rng.integers(6, size=n)
    exposure = 1.0 * (np.arange(6) <= last[:, None])
    death = (np.arange(6) == last[:, None]) & some(rng, n, 0.6)[:, None]
    with pm.Model(coords={"interval": range(6)}) as model:
        baseline = pm.Gamma("baseline", 1, 1, dims="interval")
        hazard = pt.outer(pt.exp(X @ pm.Normal("beta", 0, 0.5, shape=4)), baseline)
        pm.Poisson("death", exposure * hazard + 1e-9, observed=death.astype(int))
    return model


# Latents that belong to rows


@splits
def item_response_wide(n):
    rng = np.random.default_rng(n)
    answers = rng.binomial(1, expit(rng.normal(size=(n, 1)) - rng.normal(size=10)))
    with pm.Model(coords={"person": range(n), "item": range(10)}) as model:
        ability = pm.Normal("ability", dims="person")
        difficulty = pm.Normal("difficulty", dims="item")
        discrimination = pm.LogNormal("discrimination", 0, 0.5, dims="item")
        logit = discrimination * (ability[:, None] - difficulty)
        pm.Bernoulli("y", logit_p=logit, observed=answers, dims=("person", "item"))
    return model


@splits
def rasch_without_dims(n):
    answers = np.random.default_rng(n).integers(2, size=(n, 7))
    with pm.Model() as model:
        logit = pm.Normal("ability", shape=n)[:, None] - pm.Normal("difficulty", shape=7)
        pm.Bernoulli("y", logit_p=logit, observed=answers)
    return model


@splits
def item_response_long(n):
    rng = np.random.default_rng(n)
    person = np.repeat(np.arange(n), rng.integers(5, 15, n))
    item = rng.integers(20, size=len(person))
    correct = rng.integers(2, size=len(person))
    coords = {"person": range(n), "item": range(20), "response": range(len(person))}
    with pm.Model(coords=coords) as model:
        ability = pm.Normal("ability", 0, pm.HalfNormal("spread"), dims="person")
        difficulty = pm.Normal("difficulty", dims="item")
        logit = ability[person] - difficulty[item]
        pm.Bernoulli("correct", logit_p=logit, observed=correct, dims="response")
    return model


@splits
def one_latent_a_row(n):
    rng, X, eta = design(n)
    counts = rng.poisson(np.exp(rng.normal(eta, 0.5)))
    with pm.Model(coords={"obs": range(n)}) as model:
        noise = pm.HalfNormal("sigma") * pm.Normal("z", dims="obs")
        rate = pm.math.exp(X @ pm.Normal("beta", 0, 0.5, shape=4) + noise)
        pm.Poisson("y", rate, observed=counts, dims="obs")
    return model


@splits
def one_transformed_latent_a_row(n):
    rng = np.random.default_rng(n)
    at_bats = rng.integers(10, 100, n)
    with pm.Model() as model:
        phi = pm.Uniform("phi", 0, 1)
        kappa = pm.Deterministic("kappa", pt.exp(pm.Exponential("log_kappa", 1.5)))
        theta = pm.Beta("theta", phi * kappa, (1 - phi) * kappa, shape=n)
        pm.Binomial("hits", at_bats, theta, observed=rng.binomial(at_bats, 0.27))
    return model


@splits
def one_simplex_a_row(n):
    rng = np.random.default_rng(n)
    counts = rng.multinomial(40, rng.dirichlet([3, 2, 1, 1], n))
    with pm.Model(coords={"site": range(n), "species": range(4)}) as model:
        a = pm.Gamma("a", 2, 1, dims="species")
        p = pm.Dirichlet("p", a, dims=("site", "species"))
        pm.Multinomial("counts", 40, p, observed=counts, dims=("site", "species"))
    return model


@splits
def measurement_error(n):
    rng = np.random.default_rng(n)
    truth, error = rng.normal(size=n), rng.uniform(0.1, 0.5, n)
    with pm.Model() as model:
        x = pm.Normal("x", pm.Normal("mu_x"), pm.HalfNormal("sd_x"), shape=n)
        pm.Normal("x_measured", x, error, observed=rng.normal(truth, error))
        mu = pm.Normal("a") + pm.Normal("b") * x
        pm.Normal("y", mu, pm.HalfNormal("sigma"), observed=rng.normal(1 + 2 * truth))
    return model


@splits
def factor_analysis(n):
    rng = np.random.default_rng(n)
    Y = rng.normal(size=(8, 2)) @ rng.normal(size=(2, n)) + rng.normal(0, 0.5, (8, n))
    # The rows are the last axis.
    with pm.Model(coords={"factor": range(2), "column": range(8), "row": range(n)}) as model:
        W = pm.Normal("W", dims=("column", "factor"))
        F = pm.Normal("F", dims=("factor", "row"))
        pm.Normal("Y", W @ F, pm.HalfNormal("psi"), observed=Y, dims=("column", "row"))
    return model


@splits
def matrix_factorisation(n):
    rng = np.random.default_rng(n)
    # The ratings are in order of time, not of user.
    user, film = rng.integers(n, size=10 * n), rng.integers(15, size=10 * n)
    stars = rng.integers(1, 6, 10 * n).astype(float)
    with pm.Model(coords={"user": range(n), "film": range(15), "taste": range(3)}) as model:
        U = pm.Normal("U", dims=("user", "taste"))
        V = pm.Normal("V", dims=("film", "taste"))
        mu = 3 + (U[user] * V[film]).sum(axis=1)
        pm.Normal("stars", mu, pm.HalfNormal("sigma"), observed=stars)
    return model


# An ODE or a time series for each subject


@splits
def ode_by_subject(n):
    rng = np.random.default_rng(n)
    with pm.Model(coords={"subject": range(n), "time": range(12)}) as model:
        ke = pm.math.exp(pm.Normal("log_ke", -1) + 0.2 * pm.Normal("eta", dims="subject"))
        level = pytensor.scan(
            lambda c, ke: c - 0.1 * ke * c,
            outputs_info=[pt.full(n, 7.0, "float64")],
            non_sequences=[ke],
            n_steps=12,
            return_updates=False,
        )
        pm.Normal("y", level.T, 1, observed=rng.normal(6, size=(n, 12)), dims=("subject", "time"))
    return model


@splits
def ode_in_long_format(n):
    rng = np.random.default_rng(n)
    subject = np.repeat(np.arange(n), rng.integers(3, 8, n))
    visit = rng.integers(20, size=len(subject))
    dose = rng.choice([5.0, 10.0], n)
    measured = rng.lognormal(np.log(dose[subject]) - 0.03 * visit, 0.2)
    with pm.Model(coords={"subject": range(n), "sample": range(len(subject))}) as model:
        vmax = pm.LogNormal(
            "vmax", pm.Normal("mu", -1, 0.5), pm.HalfNormal("omega"), dims="subject"
        )
        km = pm.LogNormal("km", 1, 0.5)
        level = pytensor.scan(
            lambda c, vmax, km: c * pt.exp(-0.25 * vmax / (km + c)),
            outputs_info=[pm.Data("dose", dose, dims="subject")],
            non_sequences=[vmax, km],
            n_steps=20,
            return_updates=False,
        )
        mu = pt.log(level[visit, subject])
        pm.LogNormal("y", mu, pm.HalfNormal("sigma"), observed=measured, dims="sample")
    return model


@splits
def ode_rk4_two_compartments(n):
    rng = np.random.default_rng(n)
    steps, dt = 16, 0.25
    dose = rng.uniform(50, 150, n)
    measured = rng.lognormal(np.log(dose / 10) - 0.1 * np.arange(steps // 2)[:, None], 0.2)

    def slope(amount, k10, k12, k21):
        central, peripheral = amount[0], amount[1]
        exchange = k12 * central - k21 * peripheral
        return pt.stack([-k10 * central - exchange, exchange])

    def step(amount, *rates):
        k1 = slope(amount, *rates)
        k2 = slope(amount + dt / 2 * k1, *rates)
        k3 = slope(amount + dt / 2 * k2, *rates)
        k4 = slope(amount + dt * k3, *rates)
        return amount + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)

    with pm.Model(coords={"subject": range(n), "rate": ["k10", "k12", "k21"]}) as model:
        typical = pm.Normal("typical", -2, 0.5, dims="rate")
        omega = pm.HalfNormal("omega", 0.2, dims="rate")
        rates = pt.exp(typical + omega * pm.Normal("eta", dims=("subject", "rate")))
        amounts = pytensor.scan(
            step,
            outputs_info=[pt.stack([dose, np.zeros(n)])],
            non_sequences=[rates[:, 0], rates[:, 1], rates[:, 2]],
            n_steps=steps,
            return_updates=False,
        )
        concentration = amounts[1::2, 0] / pm.LogNormal("volume", np.log(10), 0.3)
        pm.LogNormal("y", pt.log(concentration), pm.HalfNormal("sigma"), observed=measured)
    return model


@splits
def ode_mapped_over_subjects(n):
    # As with Stan's map_rect, one function solves one subject.
    rng = np.random.default_rng(n)
    dose = rng.uniform(5, 10, n)
    measured = rng.lognormal(np.log(dose[:, None]) - 0.05 * np.arange(3), 0.2)

    def solve(dose, vmax, km):
        return pytensor.scan(
            lambda c, vmax, km: c * pt.exp(-vmax / (km + c)),
            outputs_info=[dose],
            non_sequences=[vmax, km],
            n_steps=3,
            return_updates=False,
        )

    with pm.Model() as model:
        vmax = pm.LogNormal("vmax", pm.Normal("mu", -1, 0.5), 0.3, shape=n)
        km = pm.LogNormal("km", 1, 0.5)
        subjects = [pt.as_tensor(dose), vmax]
        levels = pytensor.scan(solve, subjects, non_sequences=[km], return_updates=False)
        pm.LogNormal("y", pt.log(levels), pm.HalfNormal("sigma"), observed=measured)
    return model


@splits
def likelihood_mapped_over_indices(n):
    rng = np.random.default_rng(n)
    times, measured = pt.as_tensor(rng.random((n, 4))), pt.as_tensor(rng.normal(size=(n, 4)))

    def one_subject(i, rates, sigma):
        return pm.logp(pm.Normal.dist(pt.exp(-rates[i] * times[i]), sigma), measured[i]).sum()

    with pm.Model() as model:
        shared = [pm.LogNormal("rate", 0, 0.3, shape=n), pm.HalfNormal("sigma")]
        each = pytensor.scan(one_subject, pt.arange(n), non_sequences=shared, return_updates=False)
        pm.Potential("fit", each)
    return model


@splits
def autoregression_by_unit(n):
    series = np.random.default_rng(n).normal(size=(n, 15))
    with pm.Model(coords={"unit": range(n), "time": range(15), "lag": range(2)}) as model:
        rho = pm.Normal("rho", pm.Normal("rho_mu", 0, 0.3, dims="lag"), 0.1, dims=("unit", "lag"))
        pm.AR(
            "y",
            rho,
            pm.HalfNormal("sigma"),
            ar_order=2,
            init_dist=pm.Normal.dist(0, 2),
            observed=series,
            dims=("unit", "time"),
        )
    return model


@splits
def random_walk_by_unit(n):
    sales = np.random.default_rng(n).poisson(3, (n, 12))
    with pm.Model(coords={"shop": range(n), "month": range(12)}) as model:
        level = pm.GaussianRandomWalk(
            "level",
            mu=pm.Normal("drift", 0, 0.1),
            sigma=pm.HalfNormal("sigma", 0.5),
            init_dist=pm.Normal.dist(1, 1),
            dims=("shop", "month"),
        )
        pm.Poisson("sales", pt.exp(level), observed=sales, dims=("shop", "month"))
    return model


@splits
def cumulated_steps_by_unit(n):
    series = np.random.default_rng(n).normal(size=(12, n)).cumsum(axis=0)
    with pm.Model() as model:
        trend = (pm.HalfNormal("tau") * pm.Normal("steps", shape=(12, n))).cumsum(axis=0)
        pm.Normal("y", trend, pm.HalfNormal("sigma"), observed=series)
    return model


@splits
def hidden_markov_by_unit(n):
    rng = np.random.default_rng(n)
    tracks = rng.normal(rng.choice([-1, 2], (n, 10)))

    def forward(log_emission, log_alpha, log_P):
        return log_emission + pt.logsumexp(log_alpha[:, :, None] + log_P, axis=1)

    with pm.Model() as model:
        P = pm.Dirichlet("P", np.ones(2) + 3 * np.eye(2))
        emission = pm.Normal.dist(pm.Normal("mu", [-1, 2]), pm.HalfNormal("sigma"))
        log_emission = pm.logp(emission, tracks.T[:, :, None])
        log_alpha = pytensor.scan(
            forward,
            sequences=[log_emission[1:]],
            outputs_info=[np.log(0.5) + log_emission[0]],
            non_sequences=[pt.log(P)],
            return_updates=False,
        )
        pm.Potential("tracks", pt.logsumexp(log_alpha[-1], axis=-1).sum())
    return model


# Several data sets, and likelihoods written out


@splits
def several_data_sets(n):
    rng = np.random.default_rng(n)
    trial, registry = max(2, n // 10), 2 * n + 1
    dose, exposure = rng.normal(size=trial), rng.normal(size=registry)
    with pm.Model(coords={"trial": range(trial), "registry": range(registry)}) as model:
        b = pm.Normal("b")
        pm.Normal("y1", b * dose, 1, observed=rng.normal(dose), dims="trial")
        pm.Normal("y2", b * exposure, 1, observed=rng.normal(exposure), dims="registry")
        pm.Potential("survey", -((rng.normal(size=n) - b) ** 2).sum())
    return model


@splits
def two_arms(n):
    rng = np.random.default_rng(n)
    df = pd.DataFrame({"treated": some(rng, n, 0.4), "value": rng.normal(100, 5, n)})
    with pm.Model() as model:
        nu = 1 + pm.Exponential("nu_minus_one", 1 / 29)
        for name, arm in df.groupby(df["treated"].map({True: "drug", False: "placebo"})):
            mean, sd = pm.Normal(f"{name}_mean", 100, 10), pm.Uniform(f"{name}_sd", 1, 10)
            pm.StudentT(name, nu=nu, mu=mean, sigma=sd, observed=arm["value"])
    return model


@splits
def summed_potential(n):
    rng = np.random.default_rng(n)
    x, y, weight = rng.normal(size=n), rng.normal(size=n), rng.random(n)
    with pm.Model(coords={"obs": range(n)}) as model:
        pm.Potential("ll", (weight * pm.logp(pm.Normal.dist(pm.Normal("b") * x, 1), y)).sum())
    return model


@splits
def weighted_potential(n):
    rng, X, eta = design(n)
    with pm.Model() as model:
        weight = pm.Data("weight", rng.gamma(2, size=n))
        likelihood = pm.Bernoulli.dist(logit_p=X @ pm.Normal("beta", shape=4))
        pointwise = pm.logp(likelihood, rng.binomial(1, expit(eta)))
        pm.Potential("ll", pt.dot(weight / weight.mean(), pointwise))
    return model


@splits
def custom_density(n):
    rng, X, eta = design(n)

    def logp(time, rate, failed):
        return failed * pt.log(rate) - rate * time

    with pm.Model() as model:
        rate = pt.exp(X @ pm.Normal("beta", 0, 0.5, shape=4))
        failed = some(rng, n, 0.6).astype(float)
        pm.CustomDist("time", rate, failed, logp=logp, observed=rng.exponential(np.exp(-eta)))
    return model


@splits
def custom_generative(n):
    rng, X, eta = design(n)

    def shifted_lognormal(mu, sigma, shift, size):
        return shift + pt.exp(pm.Normal.dist(mu, sigma, size=size))

    with pm.Model(coords={"trial": range(n)}) as model:
        pm.CustomDist(
            "reaction",
            X @ pm.Normal("beta", 0, 0.5, shape=4),
            pm.HalfNormal("sigma"),
            pm.Uniform("shift", 0, 0.2),
            dist=shifted_lognormal,
            observed=0.2 + rng.lognormal(eta, 0.4),
            dims="trial",
        )
    return model


# Other ways to write a linear predictor


@splits
def einsum_choice(n):
    rng = np.random.default_rng(n)
    attributes = rng.normal(size=(n, 3, 4))
    with pm.Model(coords={"trip": range(n), "attribute": range(4)}) as model:
        utility = pt.einsum("nak,k->na", attributes, pm.Normal("beta", dims="attribute"))
        pm.Categorical("mode", logit_p=utility, observed=rng.integers(3, size=n), dims="trip")
    return model


@splits
def named_dims(n):
    rng, X, eta = design(n)
    with pm.Model(coords={"obs": range(n), "feature": FEATURES}) as model:
        x = pmd.Data("x", X, dims=("obs", "feature"))
        y = pmd.Data("y_data", rng.normal(eta), dims=("obs",))
        mu = x.dot(pmd.Normal("beta", dims=("feature",)))
        pmd.Normal("y", mu, pmd.HalfNormal("sigma"), observed=y)
    return model


@splits
def named_dims_panel(n):
    rng = np.random.default_rng(n)
    with pm.Model(coords={"child": range(n), "visit": range(6), "clinic": range(3)}) as model:
        age = pmd.Data("age", np.arange(6.0), dims=("visit",))
        clinic = pmd.Data("clinic_idx", rng.integers(3, size=n), dims=("child",))
        height = pmd.Data("height", rng.normal(np.arange(6), size=(n, 6)), dims=("child", "visit"))
        start = pmd.Normal("start", dims=("clinic",)).isel(clinic=clinic)
        growth = pmd.LogNormal("growth", 0, pmd.HalfNormal("spread"), dims=("child",))
        pmd.Normal("y", start + growth * age, 1, observed=height, dims=("child", "visit"))
    return model


@splits
def sparse_design(n):
    rng = np.random.default_rng(n)
    X = scipy.sparse.csr_matrix(rng.normal(size=(n, 30)) * (rng.random((n, 30)) < 0.15))
    with pm.Model(coords={"obs": range(n)}) as model:
        beta = pm.Normal("beta", shape=(30, 1))
        mu = pytensor.sparse.structured_dot(pytensor.sparse.as_sparse_variable(X), beta)[:, 0]
        pm.Normal("y", mu, 1, observed=rng.normal(size=n), dims="obs")
    return model


# Missing values


@splits
def imputed_responses(n):
    rng, X, eta = design(n)
    y = np.where(some(rng, n, 0.2), np.nan, rng.normal(eta))
    with pm.Model(coords={"obs": range(n)}) as model, imputing():
        mu = X @ pm.Normal("beta", shape=4)
        pm.Normal("y", mu, pm.HalfNormal("sigma"), observed=y, dims="obs")
    return model


@splits
def imputed_predictors(n):
    rng, X, eta = design(n)
    age = np.ma.masked_array(X[:, 0], some(rng, n, 0.2))
    with pm.Model() as model, imputing():
        age = pm.Normal("age", pm.Normal("age_mu"), pm.HalfNormal("age_sd"), observed=age)
        logit = pm.Normal("b_age") * age + X[:, 1:] @ pm.Normal("beta", shape=3)
        pm.Bernoulli("y", logit_p=logit, observed=rng.binomial(1, expit(eta)))
    return model


def imputing():
    return warnings.catch_warnings(action="ignore", category=ImputationWarning)


# Models that mix their rows


@mixes
def dense_gp(n):
    rng = np.random.default_rng(n)
    x = np.sort(rng.uniform(0, 10, n))
    with pm.Model() as model:
        cov = pm.HalfNormal("eta") ** 2 * pm.gp.cov.Matern52(1, ls=pm.Gamma("ell", 2, 1))
        pm.gp.Marginal(cov_func=cov).marginal_likelihood(
            "y", X=x[:, None], y=rng.normal(np.sin(x), 0.3), sigma=pm.HalfNormal("sigma")
        )
    return model


@mixes
def correlated_rows(n):
    rng, X, eta = design(n)
    kinship = 0.5 ** abs(np.subtract.outer(np.arange(n), np.arange(n)))
    with pm.Model(coords={"animal": range(n)}) as model:
        cov = pm.HalfNormal("genetic") * kinship + pm.HalfNormal("residual") * np.eye(n)
        mu = X @ pm.Normal("beta", shape=4)
        pm.MvNormal("y", mu, cov=cov, observed=rng.normal(eta), dims="animal")
    return model


@mixes
def exponential_smoothing(n):
    y = np.random.default_rng(n).normal(size=n).cumsum()
    with pm.Model(coords={"day": range(n)}) as model:
        level = pytensor.scan(
            lambda seen, level, alpha: level + alpha * (seen - level),
            sequences=[pt.as_tensor(np.r_[0, y[:-1]])],
            outputs_info=[pm.Normal("start")],
            non_sequences=[pm.Beta("alpha", 2, 2)],
            return_updates=False,
        )
        pm.Normal("y", level, pm.HalfNormal("sigma"), observed=y, dims="day")
    return model


@mixes
def cox_partial_likelihood(n):
    # The rows are in order of falling time, so that a row's risk set is the rows up to it.
    rng, X, _ = design(n)
    died = some(rng, n, 0.6)
    with pm.Model() as model:
        risk = X @ pm.Normal("beta", 0, 0.5, shape=4)
        pm.Potential("partial", (died * (risk - pt.log(pt.cumsum(pt.exp(risk))))).sum())
    return model


@mixes
def stochastic_volatility(n):
    returns = np.random.default_rng(n).standard_t(5, n)
    with pm.Model(coords={"day": range(n)}) as model:
        volatility = pm.GaussianRandomWalk(
            "volatility", sigma=pm.Exponential("step", 10), init_dist=pm.Normal.dist(), dims="day"
        )
        nu = pm.Exponential("nu", 0.1)
        pm.StudentT("returns", nu=nu, lam=pt.exp(-2 * volatility), observed=returns, dims="day")
    return model
