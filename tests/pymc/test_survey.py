"""Every model of the survey, spread over the ranks, against the serial model."""

import warnings

import numpy as np
import pytensor
import pytest
from pymc.initial_point import make_initial_point_fn
from pytensor.compile import Mode
from pytensor.link.vm import VMLinker
from pytensor.tensor.basic import Join

import survey
from oracle import WORKER, N, assert_same
from platoon_ops.ops.base import ExchangeOp
from platoon_ops.pymc._launching import on_shards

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


def check(name, rows, spread, mode=None):
    """Return the part of the entries that is split, as counted in both runs, and the warnings."""
    serial = MODELS[name](rows)
    wanted, whole = evaluate(serial, serial)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = spread(serial)
    found, own = evaluate(model, serial, mode)
    assert np.isfinite(wanted).all()
    assert_same(found, wanted, 1e-9)
    assert (WORKER.all_gather(found) == found).all()
    most = WORKER.all_reduce(own, op="max")
    split = (1 - most / whole) / (1 - 1 / N) if N > 1 else 1
    return split, [str(each.message) for each in caught if "repeats" in str(each.message)]


def for_sampling(model):
    return on_shards(lambda own: own, model, None, None, None, ())


@pytest.mark.world(2)
@pytest.mark.parametrize("name", survey.SPLIT)
def test_the_rows_are_split(name):
    split, warned = check(name, ROWS, for_sampling)
    print(name, split)
    assert split >= 0.9 and not warned
