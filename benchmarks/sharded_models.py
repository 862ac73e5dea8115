"""Gradients a second of PyMC models on 2 ranks, against plain PyMC on one core and against peers.

Run it with plain Python. Both sides call the function that PyMC's NUTS calls, in turns. The peers,
on both cores, are PyMC through JAX and Stan with reduce_sum. For Stan, set CMDSTAN to CmdStan's
folder, and CXX to the compiler that it was built with; activating its conda environment sets both.
The case "sweep" varies the rows of the regression, and has ``distribute`` too.
"""

import argparse
import importlib.util
import math
import os
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pymc as pm
from pytensor.graph.traversal import graph_inputs

import channel
import platoon_ops.pymc as ppm
import pymc_cases as models
import pymc_peers as peers
from platoon_ops.pymc._launching import on_shards
from timing import ONE_THREAD, take_turns

RANKS = 2
#: About how long plain PyMC takes over one round, and over its whole run of nutpie, in seconds.
ROUND, NUTPIE_RUN = 0.08, 5
TREE_DEPTH = 6
#: Rows and groups.
SWEEP = [(rows, 0) for rows in (250, 500, 1000, 2000, 5000, 20_000, 1_000_000)]
SWEEP += [(1_000_000, 100_000), (100_000, 100_000)]


class Case(NamedTuple):
    size: int
    unit: str
    make_data: Callable
    build: Callable
    #: Stan's grainsizes, of which 1 leaves the choice to Stan. A case with none has no peers.
    grainsizes: tuple[int, ...] = ()


REGRESSION = "rows", models.regression_data, models.regression
CASES = {
    "small-regression": Case(20_000, *REGRESSION, (1, 1250, 10_000)),
    "regression": Case(1_000_000, *REGRESSION, (1, 2000, 20_000)),
    "ode": Case(1000, "subjects", models.ode_data, models.ode, (1, 4, 32)),
    "survival": Case(200_000, "patients", models.survival_data, models.survival),
    "item-response": Case(200_000, "people", models.item_response_data, models.item_response),
    "latent": Case(200_000, "rows", models.latent_data, models.latent),
}


def time_gradients(whole, spread, rounds):
    """Check the ``spread`` models against ``whole``, and time them all in turns.

    Return plain PyMC's results, and seconds a gradient: a row a round, ``whole`` first.
    """
    worker = channel.Worker()
    serial, *others = (
        model.logp_dlogp_function(ravel_inputs=True, trust_input=True) for model in [whole, *spread]
    )
    size = sum(value.size for value in whole.initial_point().values())
    points = np.random.default_rng(1).normal(0, 0.1, (2, size))

    def results(function):
        values, gradients = zip(*(map(np.array, function(point)) for point in points), strict=True)
        return np.array(values), np.array(gradients)

    reference = peers.Reference(points, *results(serial))
    for function in others:
        values, gradients = results(function)
        np.testing.assert_allclose(values, reference.values, rtol=1e-9)
        np.testing.assert_allclose(gradients, reference.gradients, rtol=1e-9, atol=1e-8)

    point = points[0]
    calls = [lambda function=function: function(point) for function in [serial, *others]]
    if worker.global_rank:
        calls[0] = lambda: None
    repeats = repeats_for(take_turns(calls[:1], 5).min())
    return reference, take_turns(calls, rounds, repeats)


def repeats_for(seconds):
    return max(3, round(ROUND / seconds))


def nutpie_rate(model, seconds):
    """Gradients a second over one chain, with tuning. ``seconds`` sets the chain's length."""
    draws = max(10, math.ceil(NUTPIE_RUN / seconds / 2**TREE_DEPTH / 2))
    trace = pm.sample(
        draws,
        tune=draws,
        model=model,
        chains=1,
        cores=1,
        random_seed=0,
        nuts_sampler="nutpie",
        nuts={"max_treedepth": TREE_DEPTH},
        discard_tuned_samples=False,
        compute_convergence_checks=False,
        quiet=True,
    )
    steps = sum(trace[group]["n_steps"].sum() for group in ("warmup_sample_stats", "sample_stats"))
    return steps.item() / trace["posterior"].attrs["sampling_time"]


def as_sampled(model):
    """The model that ``ppm.sample`` gives its ranks. Unlike in ``ppm.sharded``, data is fixed."""
    return on_shards(lambda own: own, model, None, None, None, ())


def measure_on_ranks(case, rounds, nutpie):
    worker = channel.Worker()
    whole = case.build(case.make_data(case.size))
    split = as_sampled(whole)
    reference, times = time_gradients(whole, [split, ppm.sharded(whole)], rounds)
    rates = None
    if nutpie:
        seconds = np.median(times[:, 0])
        split_rate = nutpie_rate(split, seconds)
        if not worker.global_rank:
            rates = nutpie_rate(whole, seconds), split_rate
        worker.barrier()
    return None if worker.global_rank else (reference, times, rates)


def show(contender, rate, ratio=None, note=""):
    shown = "" if ratio is None else f"{ratio:.2f}x"
    print(f"  {contender:<32}{rate:10.1f} / s{shown:>8}  {note}".rstrip(), flush=True)


def compare(case, name, rounds, nutpie):
    print(f"{name}, {case.size:,} {case.unit}", flush=True)
    found = channel.run(measure_on_ranks, RANKS, (case, rounds, nutpie), env=ONE_THREAD)
    reference, times, rates = found[0]
    serial = np.median(times[:, 0])
    show("PyMC on one core", 1 / serial)
    for name, own in zip(("ppm.sample", "ppm.sharded"), times.T[1:], strict=True):
        low, ratio, high = np.percentile(times[:, 0] / own, [25, 50, 75])
        note = f"quartiles {low:.2f} to {high:.2f}"
        show(f"{name} on {RANKS} ranks", 1 / np.median(own), ratio, note)
    if case.grainsizes:
        compare_peers(case, reference, serial, rounds)
    if nutpie:
        show("in nutpie, PyMC on one core", rates[0])
        show(f"in nutpie, sharded on {RANKS} ranks", rates[1], rates[1] / rates[0])


def compare_peers(case, reference, serial, rounds):
    """The ranks have ended by now, so each peer has both cores."""
    data, repeats = case.make_data(case.size), repeats_for(serial)
    if importlib.util.find_spec("jax"):
        seconds = peers.time_jax(case.build(data), reference, rounds, repeats)
        show("PyMC through JAX", 1 / seconds, serial / seconds)
    else:
        print("  without JAX, which is not installed")
    if os.environ.get("CMDSTAN"):
        program = case.build.__name__
        seconds, best = peers.time_stan(program, data, case.grainsizes, reference, rounds, repeats)
        show(f"Stan on {peers.THREADS} threads", 1 / seconds, serial / seconds, f"grainsize {best}")
    else:
        print("  without Stan, since CMDSTAN is not set to CmdStan's folder")


def data_bytes(model):
    inputs = graph_inputs([model.logp()])
    arrays = [x.get_value() if hasattr(x, "get_value") else getattr(x, "data", 0) for x in inputs]
    return sum(getattr(array, "nbytes", 0) for array in arrays)


def sweep_row(rows, groups, rounds):
    data = models.regression_data(rows)
    group = np.random.default_rng(2).integers(groups or 1, size=rows)

    def build(x, y, group):
        return models.regression({"x": x, "y": y, "group": group, "groups": groups})

    columns = data["x"], data["y"], group
    whole = build(*columns)
    spread = [as_sampled(whole), ppm.distribute(build(*ppm.shard(*columns)))]
    _, times = time_gradients(whole, spread, rounds)
    if not channel.Worker().global_rank:
        ratios = "".join(f"{r:12.2f}x" for r in np.median(times[:, :1] / times[:, 1:], 0))
        memory = "".join(f"{data_bytes(model) / data_bytes(whole):12.2f}x" for model in spread)
        rate = 1 / np.median(times[:, 0])
        print(f"{rows:10}{groups:8}{rate:12.0f}{ratios}{memory}", flush=True)


def sweep(sizes, rounds):
    print(
        f"{'rows':>10}{'groups':>8}{'serial / s':>12}{'finished':>13}{'distribute':>13}{'data':>13}"
    )
    channel.run(lambda: [sweep_row(*each, rounds) for each in sizes], RANKS, env=ONE_THREAD)


def main():
    names = [*CASES, "sweep"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=names, default=names)
    parser.add_argument("--size", type=int, help="rows or subjects, in place of each case's own")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument(
        "--nutpie",
        action="store_true",
        help="also time whole runs of nutpie, in which every rank repeats the sampler's arithmetic",
    )
    args = parser.parse_args()
    if args.rounds < 1 or (args.size is not None and args.size < RANKS):
        parser.error(f"--rounds must be 1 or more, and --size {RANKS} or more.")
    for name in args.cases:
        if name == "sweep":
            sweep([(args.size, 0)] if args.size else SWEEP, args.rounds)
        else:
            case = CASES[name]
            compare(case._replace(size=args.size or case.size), name, args.rounds, args.nutpie)


if __name__ == "__main__":
    main()
