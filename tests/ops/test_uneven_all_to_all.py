"""``all_to_all`` with blocks of any lengths, against one process that holds all ranks' arrays."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.gradient import pushforward
from pytensor.graph.replace import vectorize_graph

import platoon_ops as po
from channel import PlatoonError
from linkers import PLAIN, run
from oracle import LAST, WORKER, N, R, assert_same, sample

pytestmark = [
    pytest.mark.world(1),
    pytest.mark.world(3, marks=pytest.mark.core),
    pytest.mark.world(5, node_size=3, marks=pytest.mark.extended),
]

#: Rank i sends SIZES[i, j] rows to rank j. Rank 1 sends nothing.
SIZES = np.random.default_rng(3).integers(0, 4, (N, N)) * (np.arange(N) != 1)[:, None]


def expected(xs, sizes, rank, axis=0, xp=np):
    before = (slice(None),) * axis
    pairs = zip(xs, sizes, strict=True)
    blocks = [x[(*before, slice(row[:rank].sum(), row[: rank + 1].sum()))] for x, row in pairs]
    return xp.concatenate(blocks, axis)


@pytest.mark.parametrize("longest", [0, 3, 1000, 150_000])
def test_eager_lists_and_handles(longest):
    sizes = np.random.default_rng(longest).integers(0, longest + 1, (N, N))
    sizes[LAST, 0] = 0
    xs = [sample(r, (2, sizes[r].sum())) for r in range(N)]
    ys = [sample(r, (1, sizes[r].sum(), 3), "int8") for r in range(N)]
    for given in (sizes[R].tolist(), sizes):
        arguments = {"x": [xs[R], ys[R]], "axis": 1, "sizes": given}
        for (x, y), received in (
            WORKER.all_to_all(**arguments),
            WORKER.start_all_to_all(**arguments).wait(),
        ):
            assert received.tolist() == sizes[:, R].tolist()
            assert_same(x, expected(xs, sizes, R, 1))
            assert_same(y, expected(ys, sizes, R, 1))


def test_the_default_sizes_are_array_splits():
    xs = [np.arange(4 + r) + 10 * r for r in range(N)]
    blocks = [np.array_split(x, N)[R] for x in xs]
    x = pt.lvector()
    for y, received in (WORKER.all_to_all(xs[R], 0), run([x], po.all_to_all(x, 0), xs[R])):
        assert y.tolist() == np.concatenate(blocks).tolist()
        assert received.tolist() == list(map(len, blocks))


@pytest.mark.world(2, linkers=["numba"])
@pytest.mark.world(2, linkers=["jax", "c"], marks=pytest.mark.extended)
def test_values_shape_and_derivatives(mode):
    def cost(y, rank):
        return pt.sin(y * (rank + 1)).sum()

    def outputs(y, total, xs, directions):
        slopes = pytensor.grad(total, xs)
        curvature = pytensor.grad(
            sum((g * v).sum() for g, v in zip(slopes, directions, strict=True)), xs
        )
        return y, slopes, curvature

    values, directions = (
        [sample(r, (SIZES[r].sum(), 2), seed=s) for r in range(N)] for s in (0, 1)
    )
    xs = [pt.dmatrix() for _ in range(N)]
    serial = [expected(xs, SIZES, r, xp=pt) for r in range(N)]
    y, slopes, curvature = outputs(serial[R], sum(map(cost, serial, range(N))), xs, directions)
    wanted = run(xs, [y, slopes[R], curvature[R], y.shape], *values, mode=PLAIN)
    wanted += [SIZES[:, R], expected(directions, SIZES, R)]

    x, own = xs[R], pt.lvector()
    y, received = po.all_to_all(x, 0, sizes=SIZES if mode == "JAX" else own)
    _, (slope,), (curvature,) = outputs(y, cost(y, R), [x], [directions[R]])
    tangent = pushforward(y, x, directions[R], use_op_pushforward=True)
    graph = [y, slope, curvature, y.shape, received, tangent]
    for result, value in zip(
        run([x, own], graph, values[R], SIZES[R], mode=mode), wanted, strict=True
    ):
        assert_same(result, value)


def test_there_and_back_started_and_batched():
    x, batch = pt.dvector(), pt.dmatrix()
    arrived, counts = po.wait(po.start_all_to_all(x, 0, sizes=SIZES[R].tolist()))
    back, _ = po.all_to_all(arrived * (R + 1), 0, sizes=counts)
    outputs = vectorize_graph([back, pytensor.grad(back.sum(), x)], {x: batch})
    value, experts = sample(R, (2, SIZES[R].sum())), np.repeat(np.arange(N) + 1, SIZES[R])
    result, slope = run([batch], outputs, value)
    assert_same(result, value * experts)
    assert_same(np.broadcast_to(slope, value.shape), [experts, experts])


@pytest.mark.min_ranks(2)
@pytest.mark.parametrize(
    ("odd", "words"),
    [
        (lambda: [2] + [1] * LAST, "has length .* but sizes"),
        (lambda: [-1, 3] + [1] * (N - 2), "has sizes .* 0 or more"),
        (lambda: [N], r"has int64 \(1,\). Shapes must agree"),
    ],
)
def test_one_ranks_bad_sizes_raise_on_all(odd, words):
    sizes, x = odd() if R == LAST else [1] * N, pt.dvector()
    with pytest.raises(PlatoonError, match=f"rank {LAST} {words}"):
        WORKER.all_to_all(np.ones(N), 0, sizes=sizes)
    with pytest.raises(PlatoonError, match=f"rank {LAST} {words}"):
        run([x], po.all_to_all(x, 0, sizes=sizes), np.ones(N))


@pytest.mark.min_ranks(2)
def test_matrices_must_agree():
    sizes = np.eye(N, dtype=int)
    sizes[0, 1] += R == LAST
    with pytest.raises(PlatoonError, match="Sizes must agree"):
        WORKER.all_to_all(np.ones(1), 0, sizes=sizes)


def test_sizes_that_are_refused_at_once():
    for build in (WORKER.all_to_all, po.all_to_all):
        with pytest.raises(TypeError, match="matrix of integers"):
            build(np.ones(N), 0, sizes=[1.0] * N)
        with pytest.raises(ValueError, match=f"for each of {N} rank"):
            build(np.ones(N), 0, sizes=np.ones((N + 1, N), int))
        with pytest.raises(ValueError, match="sizes needs an axis"):
            build(np.ones(N), sizes=[1] * N)
