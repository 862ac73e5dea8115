"""Every model of the survey, spread over the ranks, against the serial model."""

import warnings

import numpy as np
import pytensor
import pytest
from pymc.initial_point import make_initial_point_fn
from pytensor.compile import Mode
from pytensor.link.vm import VMLinker
from pytensor.tensor.basic import Join

import platoon_ops.pymc as ppm
import survey
from channel import Group
from oracle import WORKER, N, R, assert_same
from platoon_ops.ops.base import ExchangeOp
from platoon_ops.pymc._launching import on_shards
from platoon_ops.pymc._sharded import likelihood_only, planned

pytestmark = [pytest.mark.extended, pytest.mark.filterwarnings("ignore::FutureWarning")]

MODELS = survey.SPLIT | survey.MIXING
ROWS = 1001


def evaluate(model, like, mode=None):
    """The log-probability and the gradient at a random point, and the entries that took."""
    entries = []

    def count(node, storage_map, **_):
        op = node.op
        if not (getattr(op, "view_map", None) or isinstance(op, ExchangeOp | Join)):
            entries.extend(np.size(storage_map[x][0]) for x in node.outputs)

    linker = VMLinker(use_cloop=False, c_thunks=False, allow_gc=False, callback=count)
    continuous = {like.values_to_rvs[x] for x in like.continuous_value_vars}
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        point = make_initial_point_fn(model=like, jitter_rvs=continuous)(3)
    function = model.logp_dlogp_function(
        ravel_inputs=True, initial_point=point, mode=mode or Mode(linker, "fast_compile")
    )
    flat = np.concatenate([np.ravel(point[x.name]) for x in like.continuous_value_vars])
    return np.append(*function(flat)), sum(entries)


def for_sampling(model):
    return on_shards(lambda own: own, model, None, None, None, ())


def entries_on_one_rank(model):
    """Not those of the plain model, or the work on the data alone would count as a gain."""
    alone = likelihood_only(model, planned(model, None, 1).frozen, None)
    alone.group = Group((R,))
    return evaluate(alone, model)[1]


def check(serial, spread, mode=None):
    """Compare with the serial model. Return this rank's count of entries, and the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = spread(serial)
    found, entries = evaluate(model, serial, mode)
    assert (WORKER.all_gather(found) == found).all()
    if R == 0:
        wanted, _ = evaluate(serial, serial)
        assert np.isfinite(wanted).all()
        assert_same(found, wanted, 1e-9)
    return entries, [str(each.message) for each in caught if "repeats" in str(each.message)]


def worlds(names, in_ci):
    """Every model runs on 1 to 4 ranks. CI runs those in ``in_ci``, on the ranks that it gives."""

    def world(name, count):
        marks = [] if in_ci.get(name) == count else [pytest.mark.slow]
        return pytest.mark.world(count, marks=marks)

    return [pytest.param(name, marks=[world(name, n) for n in (1, 2, 3, 4)]) for name in names]


IN_CI = {
    **dict.fromkeys(["ordinal", "standardised_in_the_graph", "weibull_with_masks"], 2),
    **dict.fromkeys(["item_response_long", "one_transformed_latent_a_row", "two_arms"], 2),
    **dict.fromkeys(["ode_by_subject", "ode_in_long_format", "autoregression_by_unit"], 2),
    "ode_mapped_over_subjects": 2,
    **dict.fromkeys(["several_data_sets", "weighted_potential", "einsum_choice"], 2),
    **dict.fromkeys(["named_dims", "sparse_design", "imputed_predictors", "dense_gp"], 2),
    **dict.fromkeys(["cox_partial_likelihood", "survival_with_masks_as_data"], 4),
    **dict.fromkeys(["one_latent_a_row", "stochastic_volatility"], 4),
}


@pytest.mark.parametrize("name", worlds(survey.SPLIT, IN_CI))
def test_nine_tenths_of_the_work_are_split(name):
    serial = MODELS[name](ROWS)
    entries, warned = check(serial, for_sampling)
    assert not warned
    whole = entries_on_one_rank(serial) if R == 1 else 0
    most, whole = WORKER.all_reduce(np.array([entries, whole]), op="max")
    if N > 1:
        assert 1 - most / whole >= 0.9 * (1 - 1 / N)


@pytest.mark.parametrize("name", worlds(survey.MIXING, IN_CI))
def test_models_that_mix_their_rows_are_right(name):
    _, warned = check(MODELS[name](201), for_sampling)
    if name in ("dense_gp", "correlated_rows") and N > 1 and R == 0:
        assert "in y: Cholesky needs all 201 rows at once" in warned[0]


@pytest.mark.parametrize(
    "name", worlds(MODELS, {"survival_with_masks_as_data": 2, "linear": 4, "named_dims_panel": 2})
)
def test_few_rows_and_data_that_may_change(name):
    """All dimensions are named, so that what can be split is split, however short."""
    check(MODELS[name](5), lambda model: ppm.sharded(model, list(model.coords)))


COMPILED = ["ode_in_long_format", "weibull_with_masks", "item_response_wide", "normal_mixture"]
COMPILED += ["ode_mapped_over_subjects"]


@pytest.mark.parametrize("name", worlds(COMPILED, {"item_response_wide": 2}))
def test_compiled_by_numba(name):
    check(MODELS[name](ROWS), for_sampling, mode="NUMBA")
