"""Interrupted and streamed runs of ``sample``, against unbroken runs with the same seed."""

import contextlib
import os
import signal
import threading
import time
from pathlib import Path

import arviz as az
import numpy as np
import pymc as pm
import pytensor
import pytest
import xarray as xr
from pymc.backends.zarr import ZarrTrace

import platoon_ops.pymc as ppm
from oracle import LAST, WORKER, N, R, assert_same
from platoon_ops.pymc._groups import all_gather_objects

pytestmark = [
    pytest.mark.extended,
    pytest.mark.world(2),
    pytest.mark.world(4, marks=pytest.mark.slow),
    pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:The .* ranks of a chain waited"),
]

Y = np.array([0.3, 1.2, -0.4, 2.0, 0.9, 1.1, 0.2, 1.6])
OPTIONS = {"tune": 3, "random_seed": 1, "quiet": True, "nuts": {"max_treedepth": 1}}
ENDLESS = 10**6


@pytest.fixture(autouse=True)
def in_python():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        yield
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler


@pytest.fixture
def path(tmp_path_factory):
    """A path that is the same on all ranks. They leave the test together."""
    yield all_gather_objects(R == 0 and tmp_path_factory.mktemp("run"), "path")[0] / "run.zarr"
    WORKER.barrier()


def build(rows=slice(None)):
    with pm.Model(coords={"obs": np.arange(8)[rows], "k": ["a", "b"]}) as model:
        mu = pm.Normal("mu", dims="k")
        pm.Deterministic("residual", Y[rows] - mu[0], dims="obs")
        design = pm.Data("design", np.tile([1, 0], (8, 1))[rows], dims=("obs", "k"))
        pm.Normal("y", (design * mu).sum(1), pm.Data("noise", 1.0), observed=Y[rows], dims="obs")
    return model


def signal_at(chain, draw, number=signal.SIGINT):
    """A callback that signals the last rank alone. It is slow, so that the ranks meet each draw."""
    wanted = chain, OPTIONS["tune"] + draw - 1

    def callback(trace, draw):
        if draw.chain == chain:
            time.sleep(0.06)
        if R == LAST and (draw.chain, draw.draw_idx) == wanted:
            signal.raise_signal(number)

    return callback


def warns_on_rank_zero(text):
    return pytest.warns(UserWarning, match=text) if R == 0 else contextlib.nullcontext()


@pytest.mark.parametrize(("reached", "shape"), [(2, (1, 6)), (4, (2, 4))])
def test_ctrl_c_keeps_every_draw(path, reached, shape):
    model = ppm.distribute(build(slice(R * 8 // N, (R + 1) * 8 // N)))
    whole = ppm.sample(model, 6, chains=3, **OPTIONS)["posterior"]
    with warns_on_rank_zero(f"SIGINT ended sampling. The posterior has {shape[1]} draws"):
        tree = ppm.sample(model, 6, chains=3, trace=path, callback=signal_at(1, reached), **OPTIONS)
    assert tree["posterior"].attrs["interrupted_by"] == "SIGINT"
    for found in (tree, az.from_zarr(path)):
        for name in ("mu", "residual"):
            assert_same(found["posterior"][name], whole[name][: shape[0], : shape[1]], 0)
        assert_same(found["observed_data"]["y"], Y)
    chain, length = (1, reached) if shape[0] == 1 else (0, 6)
    for found in (tree[f"chains/{chain}"], az.from_zarr(path / "chains" / str(chain))):
        assert_same(found["posterior"]["mu"], whole["mu"][[chain], :length], 0)
    with pytest.raises(FileExistsError, match="may hold another run's draws"):
        ppm.sample(model, 6, trace=path, **OPTIONS)


def test_an_interrupt_in_tuning_leaves_the_path_free(path):
    with pytest.raises(KeyboardInterrupt, match="in tuning"):
        ppm.sample(build(), ENDLESS, chains=1, trace=path, callback=signal_at(0, -1), **OPTIONS)
    tree = ppm.sample(build(), 2, chains=N, trace=path, **OPTIONS)
    xr.testing.assert_equal(az.from_zarr(path), tree)


def test_sigterm_to_one_rank_reaches_every_group_and_the_scripts_handler():
    def slowly(trace, draw):
        time.sleep(0.01)
        if R == LAST and draw.draw_idx == 5:
            signal.raise_signal(signal.SIGTERM)

    seen = []
    previous = signal.signal(signal.SIGTERM, lambda number, frame: seen.append(number))
    try:
        with warns_on_rank_zero("SIGTERM ended sampling"):
            tree = ppm.sample(build(), ENDLESS, chains=N, callback=slowly, **OPTIONS)
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert seen == [signal.SIGTERM]
    assert 0 < tree["posterior"].sizes["draw"] < ENDLESS


def read_when(path: Path, is_ready):
    """Return a copy of what a reader of the store sees, once that satisfies ``is_ready``."""
    while True:
        if (path / "posterior").exists():
            tree = az.from_zarr(path)
            if "posterior" in tree and is_ready(tree["posterior"].sizes):
                return tree.load()
        time.sleep(0.2)


@pytest.mark.parametrize(
    "options",
    [
        {"nuts_sampler": "nutpie", "backend": "numba", "chains": 2, "shards": N},
        {"nuts_sampler": "pymc", "chains": N, "callback": lambda trace, draw: time.sleep(0.02)},
        pytest.param(
            {"nuts_sampler": "nutpie", "backend": "numba", "chains": N}, marks=pytest.mark.slow
        ),
        pytest.param(
            {"nuts_sampler": "nutpie", "backend": "jax", "chains": N}, marks=pytest.mark.slow
        ),
    ],
    ids=["nutpie-shards", "pymc-groups", "nutpie-groups", "jax-groups"],
)
def test_a_running_store_has_true_draws_only(path, options):
    seen = []

    def read_and_interrupt():
        try:
            seen.append(read_when(path, lambda sizes: True))
            seen.append(read_when(path, lambda n: n["draw"] > seen[0]["posterior"].sizes["draw"]))
        finally:
            os.kill(os.getpid(), signal.SIGINT)

    if R == LAST:
        threading.Thread(target=read_and_interrupt, daemon=True).start()
    with warns_on_rank_zero("SIGINT ended sampling"):
        tree = ppm.sample(build(), ENDLESS, shard_dim="obs", trace=path, **OPTIONS | options)
    WORKER.assert_replicated(tree["posterior"]["mu"].values)
    mu = tree["posterior"]["mu"].values
    squares = (mu**2).sum(-1) + ((Y - mu[..., :1]) ** 2).sum(-1)
    logp = tree["sample_stats"]["lp" if options["nuts_sampler"] == "pymc" else "logp"]
    assert_same(logp, -squares / 2 - 5 * np.log(2 * np.pi), 1e-9)
    assert len(seen) == (2 if R == LAST else 0)
    for early in seen:
        assert early["posterior"].sizes["chain"] == N // options.get("shards", 1)
        assert list(early["posterior"]["k"].values) == ["a", "b"]
        for chain in early["posterior"]["chain"].values:
            is_left_over = "chains" in tree and str(chain) in tree["chains"]
            final = tree[f"chains/{chain}"] if is_left_over else tree
            rows = {"chain": chain, "draw": early["posterior"]["draw"]}
            for name in ("posterior/mu", "sample_stats/energy", "sample_stats/diverging"):
                assert_same(early[name].sel(rows), final[name].sel(rows), 0)


def test_later_chains_join_the_store_when_complete(path):
    def fail_once_two_are_shown(trace, draw):
        if draw.chain == 2 and draw.draw_idx >= OPTIONS["tune"] - 1:
            time.sleep(0.3)
            shown = R == 0 and az.from_zarr(path)["posterior"].sizes["chain"] == 2
            if WORKER.agree_to_stop(shown):
                raise RuntimeError("crash")

    model = ppm.distribute(build(slice(R * 8 // N, (R + 1) * 8 // N)))
    with pytest.raises(RuntimeError, match="crash"):
        ppm.sample(model, 50, chains=3, trace=path, callback=fail_once_two_are_shown, **OPTIONS)
    whole = ppm.sample(model, 50, chains=3, **OPTIONS)
    stored = az.from_zarr(path)["posterior"]
    assert_same(stored["mu"], whole["posterior"]["mu"][:2], 0)
    assert "residual" not in stored  # A rank has it for its own rows only.


@pytest.mark.parametrize("on_disk", [False, True])
def test_zarr_traces_and_pymcs_order_of_arguments(path, on_disk):
    for rank in range(N):  # One at a time, since each clears the store.
        if rank == R:
            trace = ZarrTrace(path if on_disk else None)
        WORKER.barrier()
    with build():
        tree = ppm.sample(4, chains=N, trace=trace, gather=False, **OPTIONS)
        with pytest.raises(FileExistsError, match="another run's draws"):
            ppm.sample(4, trace=trace, **OPTIONS)
    assert tree["posterior"]["residual"].shape == (N, 4, 8 // N)
    if R == 0:
        stored = trace.to_inferencedata()["posterior"]
        assert_same(stored["residual"], Y - tree["posterior"]["mu"].values[..., :1])


def test_fits_in_pymcs_order_of_arguments():
    model = build()
    fitted = ppm.fit(3, "fullrank_advi", model, progressbar=False)
    assert isinstance(fitted, pm.FullRank) and len(fitted.hist) == 3
    with model:
        best = ppm.find_MAP("BFGS", progressbar=False)
        with pytest.raises(TypeError, match="After draws, sample takes keyword arguments only"):
            ppm.sample(100, 100)
    assert_same(best["mu"][0], Y.sum() / 9, 1e-5)


def test_waiting_ranks_are_warned_of():
    def hold_up(trace, draw):

        time.sleep(0.1 * (R == LAST))

    with warns_on_rank_zero("waited for each other"):
        ppm.sample(build(), 12, chains=1, shard_dim="obs", callback=hold_up, **OPTIONS)
