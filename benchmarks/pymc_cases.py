"""The models of ``sharded_models.py``: for each, a function that makes data and one that builds it.

The data's names, and the order of the parameters, are those of the programs in ``stan/``.
"""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from scipy.special import expit

FEATURES = 10
ITEMS = 20


def predictors(rng, rows):
    # Few digits keep Stan's JSON short.
    return rng.normal(size=(rows, FEATURES)).round(3)


def regression_data(rows):
    rng = np.random.default_rng(0)
    x = predictors(rng, rows)
    y = (x[:, 0] > rng.logistic(size=rows)).astype(int)
    return {"rows": rows, "features": FEATURES, "x": x, "y": y}


def regression(data):
    """A logistic regression, with group effects if the data has groups."""
    with pm.Model(coords={"obs": range(len(data["y"]))}) as model:
        beta = pm.Normal("beta", shape=FEATURES)
        logits = pm.Data("x", data["x"]) @ beta + pm.Normal("base")
        if data.get("groups"):
            effects = pm.HalfNormal("spread") * pm.Normal("z", shape=data["groups"])
            logits += effects[pm.Data("group", data["group"])]
        pm.Bernoulli("y", logit_p=logits, observed=pm.Data("seen", data["y"]), dims="obs")
    return model


def rk4_step(gut, blood, ka, vmax, km, dt):
    """Absorption from the gut, and Michaelis-Menten elimination, which has no closed form."""

    def slopes(gut, blood):
        absorbed = ka * gut
        return -absorbed, absorbed - vmax * blood / (km + blood)

    g1, b1 = slopes(gut, blood)
    g2, b2 = slopes(gut + dt / 2 * g1, blood + dt / 2 * b1)
    g3, b3 = slopes(gut + dt / 2 * g2, blood + dt / 2 * b2)
    g4, b4 = slopes(gut + dt * g3, blood + dt * b3)
    return (
        gut + dt / 6 * (g1 + 2 * (g2 + g3) + g4),
        blood + dt / 6 * (b1 + 2 * (b2 + b3) + b4),
    )


def ode_data(subjects):
    """One oral dose, and a sample each hour for 12 hours, with 4 steps an hour."""
    rng = np.random.default_rng(0)
    samples, stride, dt = 12, 4, 0.25
    centre = np.log([1.0, 0.8, 1.2])
    ka, vmax, volume = rng.lognormal(centre, 0.2, (subjects, 3)).T
    dose = rng.choice([10.0, 20.0, 40.0], subjects)
    gut, blood, levels = dose / volume, np.zeros(subjects), []
    for _ in range(samples * stride):
        gut, blood = rk4_step(gut, blood, ka, vmax, 2.5, dt)
        levels.append(blood)
    y = rng.lognormal(np.log(levels[stride - 1 :: stride]).T, 0.1)
    sizes = {"subjects": subjects, "samples": samples, "stride": stride}
    return {**sizes, "dt": dt, "centre": centre, "dose": dose, "y": y}


def ode(data):
    """Population pharmacokinetics, with three parameters for each subject."""
    subjects, stride = data["subjects"], data["stride"]
    coords = {
        "subject": range(subjects),
        "sample": range(data["samples"]),
        "parameter": ["ka", "vmax", "volume"],
    }
    with pm.Model(coords=coords) as model:
        typical = pm.Normal("typical", data["centre"], 0.5, dims="parameter")
        omega = pm.HalfNormal("omega", 0.3, dims="parameter")
        km = pm.LogNormal("km", 1, 0.5)
        sigma = pm.HalfNormal("sigma", 0.3)
        own = pt.exp(typical + omega * pm.Normal("eta", dims=("subject", "parameter")))
        ka, vmax, volume = own[:, 0], own[:, 1], own[:, 2]
        _, blood = pytensor.scan(
            lambda *state_and_rates: rk4_step(*state_and_rates, data["dt"]),
            outputs_info=[data["dose"] / volume, pt.zeros(subjects)],
            non_sequences=[ka, vmax, km],
            n_steps=data["samples"] * stride,
            return_updates=False,
        )
        predicted = blood[stride - 1 :: stride].T
        pm.LogNormal("y", pt.log(predicted), sigma, observed=data["y"], dims=("subject", "sample"))
    return model


def survival_data(patients):
    rng = np.random.default_rng(0)
    x = predictors(rng, patients)
    event = np.exp(0.5 * x[:, 0]) * rng.weibull(1.5, patients)
    dropout = rng.exponential(size=patients)
    return {"x": x, "time": np.minimum(event, dropout), "censored": dropout < event}


def survival(data):
    """Weibull failure times, with boolean masks for the events and the censored."""
    time, censored = data["time"], data["censored"]
    with pm.Model() as model:
        shape = pm.Gamma("shape", 6, 4)
        scale = pt.exp(pm.Normal("base") + data["x"] @ pm.Normal("beta", shape=FEATURES))
        pm.Weibull("events", shape, scale[~censored], observed=time[~censored])
        pm.Potential("censored", -((time[censored] / scale[censored]) ** shape))
    return model


def item_response_data(people):
    rng = np.random.default_rng(0)
    return {"y": rng.binomial(1, expit(rng.normal(size=(people, 1)) - rng.normal(size=ITEMS)))}


def item_response(data):
    """The two-parameter logistic model, in which everyone answers every item."""
    with pm.Model(coords={"person": range(len(data["y"])), "item": range(ITEMS)}) as model:
        ability = pm.Normal("ability", dims="person")
        difficulty = pm.Normal("difficulty", dims="item")
        discrimination = pm.LogNormal("discrimination", 0, 0.5, dims="item")
        logits = discrimination * (ability[:, None] - difficulty)
        pm.Bernoulli("y", logit_p=logits, observed=data["y"], dims=("person", "item"))
    return model


def latent_data(rows):
    rng = np.random.default_rng(0)
    x = predictors(rng, rows)
    return {"x": x, "y": rng.poisson(rng.lognormal(0.5 * x[:, 0], 0.5))}


def latent(data):
    """A Poisson regression that is overdispersed by one latent a row."""
    with pm.Model(coords={"obs": range(len(data["y"]))}) as model:
        noise = pm.HalfNormal("sigma") * pm.Normal("z", dims="obs")
        log_rate = pm.Normal("base") + data["x"] @ pm.Normal("beta", shape=FEATURES) + noise
        pm.Poisson("y", pt.exp(log_rate), observed=data["y"], dims="obs")
    return model
