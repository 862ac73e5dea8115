"""Distributed tensors: each movement's values against NumPy's slices, and its adjoint."""

import os
import pickle

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.graph.replace import vectorize_graph

from channel import PlatoonError
from grids import on_random_ranks, random_partition, random_shape, uneven_slices, variable
from linkers import PLAIN, run
from lowering import lowered_text
from oracle import LAST, WORKER, N, R, assert_same, sample
from platoon_ops import parallel as par

pytestmark = [
    pytest.mark.extended,
    pytest.mark.world(6),
    pytest.mark.linkers("plain"),
    pytest.mark.world(2, linkers=["jax"]),
    pytest.mark.world(3, stand_in=True, linkers=["jax"]),
]

SEEDS = range(int(os.environ.get("PLATOON_TEST_GRIDS", 4)))
ROWS = par.Partition((N, 1))
COLUMNS = par.Partition((1, N))


def nothing(whole):
    return np.zeros((0,) * whole.ndim)


def repartition(rng, d, whole, own):
    to = random_partition(rng, whole.ndim)
    return par.repartition(d, to).local, whole[to.block(whole.shape)]


def halo(rng, d, whole, own):
    widths, wraps = rng.integers(0, 9, (whole.ndim, 2)), rng.random(whole.ndim) < 0.5
    widths[rng.integers(whole.ndim), rng.integers(2)] = rng.choice([-1, 1])
    for k, wrap in enumerate(wraps):
        at, n = np.arange(own[k].start - widths[k, 0], own[k].stop + widths[k, 1]), whole.shape[k]
        whole = whole.take(at % n, k)
        np.moveaxis(whole, k, 0)[(at != at % n) & ~wrap] = 0
    return par.halo(d, widths, periodic=wraps), whole if d.partition.active else nothing(whole)


def pad(rng, d, whole, own):
    widths = rng.integers(0, 3, (whole.ndim, 2))
    widths[0, 0] = -1
    wanted = np.pad(whole[1:], np.maximum(widths, 0))
    return par.repartition(par.pad(d, widths), d.partition).local, wanted[
        d.partition.block(wanted.shape)
    ]


def flatten(rng, d, whole, own):
    if whole.ndim == 1:
        return repartition(rng, d.transpose(), whole, own)
    wanted = whole.T.reshape(whole.shape[-1], -1)
    return par.repartition(par.flatten(d.transpose()), ROWS).local, wanted[ROWS.block(wanted.shape)]


def check_linear(x, y, value, wanted, mode, seed):
    """The values, ⟨Fx, c⟩ = ⟨x, F*c⟩ over all ranks, and that the adjoint's adjoint is F."""
    c, cotangent = y.type(), sample(R, wanted.shape, seed=seed)
    back = pytensor.grad((y * c).sum(), x)
    again = pytensor.grad((back * x).sum(), c)
    forward, backward, twice = run([x, c], [y, back, again], value, cotangent, mode=mode)
    assert_same(forward, wanted)
    assert_same(twice, wanted)
    assert backward.shape == value.shape
    assert_same(
        *WORKER.all_reduce(np.array([(forward * cotangent).sum(), (value * backward).sum()]))
    )


def check_movement(movement, seed, mode, static):
    rng = np.random.default_rng(seed)
    whole = rng.normal(size=rng.integers(1, 8, rng.integers(1, 4)))
    partition = random_partition(rng, whole.ndim)
    own = partition.block(whole.shape) if static else uneven_slices(rng, whole.shape, partition)
    x = variable(whole[own], static)
    y, wanted = movement(
        rng, par.from_block(x, partition, whole.shape if static else None), whole, own
    )
    check_linear(x, y, whole[own], wanted, mode, seed)


@pytest.mark.parametrize("movement", [repartition, halo, pad, flatten])
def test_adjoint_on_random_grids(movement):
    for seed in SEEDS:
        check_movement(movement, seed, PLAIN, static=seed % 3 == 0)


@pytest.mark.world(2, linkers=["numba"])
def test_halo_under_each_linker(mode):
    check_movement(halo, 4, mode, static=mode == "JAX")


@pytest.mark.linkers()
def test_copies_within_a_rank_are_no_exchange_under_jax(mode):
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        whole = rng.normal(size=rng.integers(1, 8, 2))
        partition = par.Partition((1, 1), ranks=[R])
        x = variable(whole, static=True)
        d = par.from_block(x, partition, whole.shape)
        y, wanted = halo(rng, d, whole, partition.block(whole.shape))
        function = pytensor.function([x], [y, pytensor.grad((y**2).sum(), x)], mode=mode)
        assert "custom_call" not in lowered_text(function, whole)
        forward, backward = function(whole)
        assert_same(forward, wanted)
        assert_same(backward, run([x], pytensor.grad((y**2).sum(), x), whole, mode=PLAIN))


def grid_pair(rng):
    """A grid, one that broadcasts to it, and the transpositions that make them line up."""
    large = random_shape(rng, rng.integers(1, 4))
    small = tuple(n if rng.random() < 0.5 else 1 for n in large)[rng.integers(len(large)) :]
    flips = rng.random(2) < 0.4
    few, many = on_random_ranks(rng, small), on_random_ranks(rng, large)
    turned = [p.transpose() if flip else p for p, flip in zip((few, many), flips, strict=True)]
    sources = np.broadcast_to(np.reshape(few.ranks, small), large).ravel()
    return *turned, flips, dict(zip(many.ranks, sources, strict=True))


def test_broadcast_and_sum_reduce():
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        few, many, flips, source_of = grid_pair(rng)
        whole = rng.normal(size=rng.integers(1, 6, len(few.shape)))
        own = uneven_slices(rng, whole.shape, few)
        x = variable(whole[own], False)
        options = {"transpose_source": flips[0], "transpose_destination": flips[1]}
        copies = par.broadcast(par.from_block(x, few), many, **options)
        boxes = WORKER.all_gather(np.array([(part.start, part.stop) for part in own]))
        block = (
            whole[tuple(slice(*e) for e in boxes[source_of[R]])] if many.active else nothing(whole)
        )
        check_linear(x, copies.local, whole[own], block, PLAIN, seed)
        assert_same(run([x], par.assemble(copies), whole[own], mode=PLAIN), whole)

        options = {"transpose_source": flips[1], "transpose_destination": flips[0]}
        total = par.sum_reduce(copies * 1.0, few, **options).local
        check_linear(x, total, whole[own], whole[own] * many.size / few.size, PLAIN, seed)


def test_blocks_add_up():
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        few, many, flips, source_of = grid_pair(rng)
        shape = tuple(rng.integers(1, 4, len(many.shape)))
        value = sample(R, shape if many.active else [0] * len(shape))
        x = variable(value, False)
        d = par.from_block(x, many)
        total = par.sum_reduce(d, few, transpose_source=flips[1], transpose_destination=flips[0])
        wanted = sum(sample(rank, shape) for rank, to in source_of.items() if to == R)
        check_linear(x, total.local, value, wanted if few.active else nothing(value), PLAIN, seed)

        axes = np.flatnonzero(rng.random(len(shape)) < 0.6)
        terms = np.reshape([sample(rank, shape) for rank in many.ranks], many.shape + shape)
        sums = np.broadcast_to(terms.sum(tuple(axes), keepdims=True), terms.shape)
        wanted = sums[many.index] if many.active else nothing(value)
        check_linear(x, par.all_sum_reduce(d, axes).local, value, wanted, PLAIN, seed)


def test_whole_tensors_get_the_serial_derivatives(mode):
    """Through split, a loop of halos, arithmetic, sums and assemble, in one function."""

    def derivatives(cost):
        slope = pytensor.grad(cost, x)
        return [cost, slope, pytensor.grad((slope**2).sum(), x)]

    def smooth(u):
        return pt.tanh(u[:-2, 1:-1] - u[1:-1, 2:] / 2 + u[2:, :-2])

    value = sample(0, (5, 4))
    x = variable(value, static=mode == "JAX")
    d = par.split(x, ROWS)
    states = pytensor.scan(
        lambda u: smooth(par.halo(d.like(u), 1, periodic=(True, False))),
        outputs_info=d.local, n_steps=3, return_updates=False,
    )  # fmt: skip
    e = par.repartition(d.like(states[-1]), COLUMNS) * x[0] - 1 / (2 + d**2)
    found = derivatives(pt.sin(par.assemble(e)).sum() + (e.mean(0) ** 2).sum())
    u = x
    for _ in range(3):
        u = smooth(pt.concatenate([pt.zeros((7, 1)), u[[4, *range(5), 0]], pt.zeros((7, 1))], 1))
    u = u * x[0] - 1 / (2 + x**2)
    wanted = derivatives(pt.sin(u).sum() + (u.mean(0) ** 2).sum())
    count = 2 if mode in ("NUMBA", "JAX") else 3
    pairs = run([x], found[:count], value, mode=mode), run([x], wanted[:count], value, mode=PLAIN)
    for a, b in zip(*pairs, strict=True):
        assert_same(a, b, 1e-10)


def test_batches_tangents_and_pickles():
    x, batch, values = pt.dmatrix(), pt.dtensor3(), sample(0, (2, 5, 3))
    y = par.assemble(par.pad(par.repartition(par.split(x, ROWS) ** 2, COLUMNS), 1))
    wanted = np.pad(values**2, [(0, 0), (1, 1), (1, 1)])
    assert_same(run([batch], vectorize_graph(y, {x: batch}), values), wanted)
    function = pytensor.function([x], pytensor.gradient.pushforward(y, x, x), mode=PLAIN)
    assert_same(pickle.loads(pickle.dumps(function))(values[0]), 2 * wanted[0])


def test_more_data_than_the_window_holds_in_any_dtype():
    for dtype in ("int8", "complex128", "bool"):
        whole = sample(0, (701, 903), dtype)
        x = variable(whole, False)
        y = par.repartition(par.split(x, ROWS), COLUMNS).local
        assert np.array_equal(run([x], y, whole, mode=PLAIN), whole[COLUMNS.block(whole.shape)])


def test_one_ranks_shape_changes_between_calls():
    x = pt.dvector()
    d = par.from_block(x, par.Partition(N))
    y = par.assemble(d.like(par.halo(d, [(1, -1)])))
    function = pytensor.function([x], [y, pytensor.grad((y**2).sum(), x)], mode=PLAIN)
    for last in (2, 5, 0, 2):
        blocks = [sample(rank, last if rank == LAST else 3) for rank in range(N)]
        shifted, slope = function(blocks[R])
        whole = np.concatenate(blocks)
        assert_same(shifted, np.append(0, whole)[:-1])
        assert_same(
            slope, (2 * whole * (np.arange(len(whole)) < len(whole) - 1))[3 * R :][: len(blocks[R])]
        )


def test_what_is_in_place_is_not_sent():
    x = pt.dmatrix()
    d = par.split(x, ROWS)
    assert par.repartition(d, ROWS).local is d.local
    function = pytensor.function(
        [x], par.repartition(par.from_block(x, ROWS), ROWS).local, mode=PLAIN
    )
    WORKER.counters(reset=True)
    function(np.ones((3, 4)))
    assert not any(t.bytes for title, t in WORKER.counters().items() if "repartition" in title)


def test_partitions_and_owners():
    backwards = par.Partition((N, 1), range(N)[::-1])
    assert (backwards.rank, backwards.index, backwards.size) == (LAST - R, (LAST - R, 0), N)
    assert backwards[0].ranks == (LAST,) and backwards[0].active == (R == LAST)
    assert backwards.subset([0]).union(ROWS).ranks == (LAST, *range(LAST))
    assert backwards.transpose().along(1).ranks == backwards.ranks
    owners = np.concatenate(
        [[LAST - r] * len(b) for r, b in enumerate(np.array_split(range(7), N))]
    )
    d, x = par.split(np.ones((7, 2)), backwards), pt.dmatrix()
    assert [d.owner((i, 1)) for i in range(7)] == owners.tolist()
    assert run([x], par.split(x, backwards).owner((-1, 0)), np.ones((7, 2))) == owners[-1]
    assert_same(run([], d.indices(0)), np.flatnonzero(owners == R))


def test_copies_count_once():
    a, b = sample(0, (4, 3)), sample(1, 5)
    copies = par.broadcast(par.split(a, par.Partition((1, 1))), ROWS)
    found = run(
        [], [par.dot([copies, b], [a, b]), par.norm([copies, par.split(b, par.Partition(N))])]
    )
    assert_same(found, (np.sum(a * a) + b @ b) ** np.array([1, 0.5]))


def test_parameters_their_gradients_and_closures_are_whole():
    def results(grid):
        layer, t = par.Linear(3, 4, grid, seed=0), pt.dscalar()
        y = layer(par.split(sample(0, (5, 3)), ROWS)).map(lambda v: pt.tanh(t**2 * v))
        cost = y.sum() + par.dot(layer.parameters, layer.parameters)
        slope, *grads = pytensor.grad(cost, [t, *layer.parameters])
        return run([t], [cost, slope, par.norm(grads, like=layer.parameters)], 0.7), grads, t

    rng = np.random.SeedSequence(0).spawn(2)
    w, b = (
        np.random.default_rng(s).uniform(-1, 1, n) / 3**0.5
        for s, n in zip(rng, [(4, 3), 4], strict=True)
    )
    z = sample(0, (5, 3)) @ w.T + b
    back = 0.49 / np.cosh(0.49 * z) ** 2
    norm = np.linalg.norm(np.append(back.T @ sample(0, (5, 3)) + 2 * w, back.sum(0) + 2 * b))
    found, grads, t = results(ROWS)
    assert_same(
        found, [np.tanh(0.49 * z).sum() + np.sum(w**2) + b @ b, np.sum(back * z) * 2 / 0.7, norm]
    )
    if N > 1:
        with pytest.raises(PlatoonError, match="blocks need like="):
            run([t], par.norm(grads), 0.7)


def test_a_block_of_the_wrong_length_is_not_summed():
    x = pt.dvector()
    d = par.split(x, par.Partition(N))
    with pytest.raises(
        ValueError, match="has length 3 on axis 0, where its place in the tensor has 2"
    ):
        run([x], d.like(par.halo(d, 1)[1:]).mean(), np.ones(2 * N))


@pytest.mark.min_ranks(4)
def test_a_partition_within_a_group():
    half = WORKER.group(range(R % 2, N, 2))
    whole, x = sample(R % 2, (5, 3)), pt.dmatrix()
    d = par.repartition(
        par.split(x, par.Partition((2, 1), group=half)), par.Partition((1, 2), group=half)
    )
    total, slope = run([x], [cost := (d * d).sum(), pytensor.grad(cost, x)], whole)
    assert_same(total, np.sum(whole**2))
    assert_same(slope, 2 * whole)


@pytest.mark.parametrize(
    ("build", "text"),
    [
        (lambda: par.Partition((N, 2)), rf"needs {2 * N} rank\(s\), and has {N}"),
        (lambda: par.split(np.ones(3), ROWS), r"has 2 axes, and the tensor of shape \(3,\) has 1"),
        (lambda: par.split(np.ones((3, 2)), ROWS) + np.ones(3), "length 3 on axis 0, where 2"),
        (lambda: par.split(np.ones((3, 2)), ROWS).owner((3, 0)), "length 3, so no index 3"),
        (lambda: par.halo(par.split(np.ones((3, 2)), ROWS), [1]), "each of 2 axes"),
        (lambda: par.from_block(np.ones((9, 2)), ROWS, (4, 2)), r"has the shape \(9, 2\)"),
    ],
    ids=["ranks", "axes", "operand", "index", "widths", "block"],
)
def test_refused_when_built(build, text):
    with pytest.raises(ValueError, match=text):
        build()


@pytest.mark.min_ranks(2)
def test_blocks_that_do_not_fit_raise_on_every_rank():
    x = pt.dmatrix()
    with pytest.raises(ValueError, match="each extent of the grid"):
        par.broadcast(par.split(x, ROWS), COLUMNS)
    with pytest.raises(ValueError, match=f"rank 0 has length 3 and rank {LAST} has length 4"):
        run([x], par.assemble(par.from_block(x, ROWS)), np.ones((2, 3 + (R == LAST))))
    n = pt.lscalar()
    moved = par.repartition(par.from_block(x, ROWS, (n, n)), COLUMNS).local
    with pytest.raises(PlatoonError, match=rf"rank {LAST} has a block of shape \(2, {N}\)"):
        run([x, n], moved, np.ones((1 + (R == LAST), N)), N)
