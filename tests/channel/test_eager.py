"""The Worker's exchanges against NumPy."""

import contextlib
import os
import pickle
import threading
import time

import numpy as np
import pytest

from channel import PlatoonError, Worker
from channel._core.abi import DTYPES, STATE
from oracle import CASES, LAST, NEXT, PREVIOUS, WORKER, N, R, assert_same, expected, sample

pytestmark = [
    pytest.mark.world(1),
    pytest.mark.world(3, marks=pytest.mark.core),
    pytest.mark.world(3, transport="mpi", marks=pytest.mark.extended),
    pytest.mark.world(5, node_size=3, marks=pytest.mark.extended),
    pytest.mark.world(4, hosts=2, marks=pytest.mark.extended),
]


def test_the_worker_is_a_singleton():
    assert Worker() is WORKER
    assert WORKER.all_gather(R).tolist() == list(range(N))
    assert 0 <= WORKER.local_rank < WORKER.local_size <= N


@pytest.mark.parametrize("case", CASES)
def test_values_lists_and_handles(case):
    name, options, shape = CASES[case]
    xs = [sample(r, shape(r)) for r in range(N)]
    ys = [sample(r, shape(r), "float32", seed=1) for r in range(N)]
    assert_same(getattr(WORKER, name)(xs[R], **options), expected(name, xs, R, **options))
    if name != "sendrecv":
        handle = getattr(WORKER, f"start_{name}")([ys[R], xs[R]], **options)
        first, second = WORKER.wait(handle)
        assert_same(first, expected(name, ys, R, **options), 1e-6)
        assert_same(second, expected(name, xs, R, **options))
        with pytest.raises(PlatoonError, match="already been waited"):
            handle.wait()


#: The larger worlds take one length only, for their time.
SMALL_WORLDS = [pytest.mark.not_on(ranks=4), pytest.mark.not_on(ranks=5)]


@pytest.mark.parametrize(
    "count", [33_000, *(pytest.param(count, marks=SMALL_WORLDS) for count in (9, 4099, 300_001))]
)
@pytest.mark.parametrize("case", [case for case in CASES if "prod" not in case])
def test_arrays_and_lists_longer_than_a_slot(case, count):
    name, options, shape = CASES[case]
    count = count if count < 100_000 or "-" not in case else 50_001
    xs = [sample(r, (*shape(r), count), "int16") for r in range(N)]
    ys = [sample(r, (*shape(r), 5)) for r in range(N)]
    results = getattr(WORKER, name)([ys[R], xs[R], ys[R]], **options)
    for result, inputs in zip(results, (ys, xs, ys), strict=True):
        assert_same(result, expected(name, inputs, R, **options))


@pytest.mark.parametrize("op", ["sum", "prod", "max", "min", "mean"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.not_on(hosts=2)
def test_every_dtype(dtype, op):
    xs = [sample(r, (131,), dtype) for r in range(N)]
    if dtype.startswith("int"):
        xs = [x - 2 for x in xs]
    if dtype.startswith("complex") and op in ("max", "min"):
        with pytest.raises(TypeError, match="no order"):
            WORKER.all_reduce(xs[R], op)
        return
    result, wanted = WORKER.all_reduce(xs[R], op), expected("all_reduce", xs, R, op)
    assert result.dtype == wanted.dtype
    assert_same(result, wanted, 1e-3 if op == "mean" else 1e-14)


@pytest.mark.min_ranks(2)
@pytest.mark.parametrize("op", ["sum", "prod", "max", "min", "mean"])
def test_long_ragged_lists_between_two_ranks(op):
    """Two ranks reduce halves, which must meet wherever an array or a slot ends."""
    if R not in (0, LAST):
        return
    rng, pair = np.random.default_rng(0), WORKER.group([LAST, 0])
    dtypes = [d for d in DTYPES if op not in ("max", "min") or "complex" not in d]
    for dtype in dtypes:
        edges = np.array([0, 64, 128, 8 << 10, 512 << 10, 1 << 20]) // np.dtype(dtype).itemsize
        counts = np.maximum(0, rng.permutation([*edges, *edges]) + rng.integers(-1, 2, 12))
        kinds = [dtype if index % 4 else rng.choice(dtypes) for index in range(12)]
        arrays = [
            [sample(r, count, kind, seed) for r in pair.ranks]
            for seed, (count, kind) in enumerate(zip(counts, kinds, strict=True))
        ]
        results = WORKER.all_reduce([xs[pair.rank] for xs in arrays], op, group=pair)
        for result, xs in zip(results, arrays, strict=True):
            np.testing.assert_array_equal(result, expected("all_reduce", xs, pair.rank, op))


@pytest.mark.parametrize("count", [3, 70_001])
def test_all_ranks_get_the_same_bits(count):
    results = WORKER.all_gather(WORKER.all_reduce(sample(R, count).astype("float32") * 10.0**R))
    assert (results == results[0]).all()


@pytest.mark.parametrize("op", ["max", "min"])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_a_nan_on_any_rank_reaches_all(op, dtype):
    x = np.ones((N, 37), dtype)
    x[R] = np.nan
    assert np.isnan(WORKER.all_reduce(x, op)).all()


@pytest.mark.parametrize("count", [2, 20_000])
def test_float16_means_near_the_top_of_the_range(count):
    xs = np.float16([np.full((N, count), 65504 - 4000 * r) for r in range(N)])
    mean = xs.mean(0)
    halves, others = WORKER.all_reduce([xs[R], np.ones(1)], "mean")
    np.testing.assert_array_equal(halves, mean, strict=True)
    assert others.tolist() == [1]
    np.testing.assert_array_equal(WORKER.start_reduce(xs[R], "mean").wait(), mean * (R == 0))
    np.testing.assert_array_equal(WORKER.reduce_scatter(xs[R], "mean"), mean[R], strict=True)
    np.testing.assert_array_equal(WORKER.prefix(xs[R], "mean"), xs[: R + 1].mean(0), strict=True)
    WORKER.all_reduce(xs[R], "mean", dest=xs[R])
    np.testing.assert_array_equal(xs[R], mean)


def layouts(rank):
    x = sample(rank, (4, 6))
    frozen = x.copy()
    frozen.flags.writeable = False
    return [
        np.asfortranarray(x), x[::2, ::-3], np.broadcast_to(x[0], (3, 6)), frozen, x[:0],
        np.array(x[0, 0]), x.astype(">f8"),
    ]  # fmt: skip


def test_layouts_and_inputs_left_alone():
    for index, x in enumerate(layouts(R)):
        before = x.copy()
        assert_same(WORKER.all_reduce(x), sum(layouts(r)[index] for r in range(N)))
        assert_same(WORKER.broadcast(x, LAST), layouts(LAST)[index])
        assert_same(WORKER.sendrecv(x, NEXT, PREVIOUS), layouts(PREVIOUS)[index])
        assert_same(x, before)


@pytest.mark.parametrize("count", [5, 200_000])
def test_dest(count):
    total = sum(sample(r, count) for r in range(N))
    x = sample(R, count)
    assert WORKER.all_reduce(x, "+", x) is None
    assert_same(x, total)
    strided = np.zeros(2 * count)[::2]
    WORKER.all_reduce(sample(R, count), "add", strided)
    assert_same(strided, total)
    overlapping = np.append(sample(R, count), 0)
    WORKER.all_reduce(overlapping[:-1], "sum", overlapping[1:])
    assert_same(overlapping[1:], total)
    with pytest.raises(TypeError, match="dest must be a float64 array"):
        WORKER.all_reduce(x, "sum", x.astype("float32"))
    with pytest.raises(ValueError, match="shape"):
        WORKER.all_reduce(x, "sum", x[1:])


def test_bad_arguments():
    with pytest.raises(ValueError, match="no reduction"):
        WORKER.all_reduce(1.0, "median")
    with pytest.raises(ValueError, match=f"root {N} is out of range"):
        WORKER.broadcast(1.0, N)
    with pytest.raises(TypeError, match="cannot travel"):
        WORKER.all_reduce(np.array(["a"]))
    with pytest.raises(ValueError, match="twice"):
        WORKER.group([0, 0])
    with pytest.raises(ValueError, match="does not fit"):
        WORKER.mesh(data=N, model=2)
    with pytest.raises(PlatoonError, match="needs a row for each"):
        WORKER.all_to_all(np.ones((N + (R == LAST), 2)))


def test_overlapping_groups_in_any_order():
    rng = np.random.default_rng(0)
    for _ in range(60):
        ranks = rng.permutation(N)[: rng.integers(1, N + 1)].tolist()
        count = rng.choice([1, 500, 70_000])
        if R in ranks:
            group = pickle.loads(pickle.dumps(WORKER.group(ranks)))
            assert (group.rank, group.size) == (ranks.index(R), len(ranks))
            assert (WORKER.all_reduce(np.full(count, R), group=group) == sum(ranks)).all()
            assert WORKER.all_gather(R, group=group).tolist() == ranks
            assert WORKER.broadcast(R, len(ranks) - 1, group=group) == ranks[-1]


def test_mesh():
    width = 2 if N % 2 == 0 else 1
    mesh = WORKER.mesh(data=N // width, model=width)
    assert mesh.data.ranks == tuple(range(R % width, N, width))
    assert mesh["model"].ranks == tuple(range(R - R % width, R - R % width + width))


@pytest.mark.parametrize("count", [1, 3000, 400_000])
def test_sends_never_wait_and_keep_their_order(count):
    repeats = 40 if count < 10_000 else 3
    for index in range(repeats):
        x = np.full(count, 100.0 * R + index)
        WORKER.send(x, NEXT, tag=index % 2)
        x[:] = -1
    WORKER.barrier()
    for index in [*range(1, repeats, 2), *range(0, repeats, 2)]:
        message = WORKER.recv(np.empty(count), PREVIOUS, tag=index % 2)
        assert (message == 100 * PREVIOUS + index).all()


def test_any_source_with_any_shape():
    WORKER.send([np.arange(R * 30_000), np.float32(R)], 0, tag=3)
    senders = []
    for _ in range(N * (R == 0)):
        like = [np.arange(0), np.float32(0)]
        (values, mark), sender = WORKER.recv(like, None, tag=3, dynamic_shape=True)
        assert mark == sender
        assert_same(values, np.arange(sender * 30_000))
        senders.append(sender)
    assert sorted(senders) == list(range(N * (R == 0)))


def test_nobody_sends_zeros():
    result = WORKER.sendrecv(np.full(2, R + 1), R + 1 if R < LAST else None, R - 1 if R else None)
    assert result.tolist() == [R, R]


@pytest.mark.min_ranks(2)
def test_a_start_does_not_wait_and_copies_its_input():
    x = np.full(100_000, 1.0)
    if R == 1:
        WORKER.recv(0, 0)
    handles = [WORKER.start_all_reduce(x), WORKER.start_all_gather(R)]
    x[:] = 0
    if R == 0:
        WORKER.send(0, 1)
    results = [handle.wait() for handle in (handles if R else handles[::-1])]
    total, ranks = results if R else results[::-1]
    assert (total == N).all() and ranks.tolist() == list(range(N))


@pytest.mark.min_ranks(2)
def test_mpi4py_runs_beside():
    from mpi4py import MPI

    request = MPI.COMM_WORLD.isend(R, NEXT, tag=0)
    assert WORKER.sendrecv(-R, NEXT, PREVIOUS) == -PREVIOUS
    assert MPI.COMM_WORLD.recv(source=MPI.ANY_SOURCE, tag=MPI.ANY_TAG) == PREVIOUS
    request.wait()


@pytest.mark.min_ranks(2)
def test_counters():
    WORKER.barrier()
    WORKER.counters(reset=True)
    time.sleep(0.2 * (R == 0))
    for _ in range(3):
        WORKER.all_reduce(np.ones(10), name="counted")
    ((title, traffic),) = WORKER.counters().items()
    assert title == "all_reduce(sum, name='counted')"
    assert (traffic.calls, traffic.bytes) == (3, 240)
    assert R == 0 or traffic.wait_seconds > 0


@pytest.mark.min_ranks(2)
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "complex64"])
def test_a_large_entry_hides_no_difference(dtype):
    large = 1e4 if dtype == "float16" else 1e18
    for count in (1, 70_000):
        x = np.array([large] * count + [0.5 * (R == LAST)], dtype)
        with pytest.raises(PlatoonError, match=r"by up to 0\.5"):
            WORKER.assert_replicated(x)


@pytest.mark.parametrize("scale", [1e-10, 1, 1e10])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_sums_in_another_order_count_as_replicated(dtype, scale):
    terms = (scale * sample(0, (2000, 50))).astype(dtype)
    terms[:, :5] -= terms[:, :5].mean(0)  # Of these sums only rounding errors are left.
    WORKER.assert_replicated(np.random.default_rng(R).permutation(terms).sum(0))
    WORKER.assert_replicated(np.array([1, R * np.finfo(dtype).eps], dtype))


@pytest.mark.min_ranks(2)
def test_assert_replicated():
    x = np.append(sample(0, 100_000), [np.nan, np.inf])
    WORKER.assert_replicated({"a": x * (1 + 1e-15 * R), "b": 3})
    x[70_000] += 1e-3 * (R == LAST)
    with pytest.raises(PlatoonError, match=f"value 1 .* on rank {LAST} differs"):
        WORKER.assert_replicated([1, x])
    with pytest.raises(PlatoonError, match="differs"):
        WORKER.assert_replicated(2**60 + R)


@pytest.mark.min_ranks(2)
def test_two_threads_at_once_are_refused():
    from mpi4py import MPI

    if R == 0:
        thread = threading.Thread(target=WORKER.barrier)
        thread.start()
        time.sleep(0.5)
        with pytest.raises(PlatoonError, match="another thread"):
            WORKER.all_reduce(1)
    MPI.COMM_WORLD.barrier()
    thread.join() if R == 0 else WORKER.barrier()
    assert WORKER.all_reduce(1) == N


def test_one_array_twice_in_a_list():
    x, other = np.full(2, R + 1.0), np.zeros(2)
    WORKER.all_reduce([x, x, x], "sum", [x, x, other])
    assert x[0] == other[0] == N * (N + 1) / 2
    with pytest.raises(ValueError, match="too many for one message"):
        WORKER.send([np.ones((1, 1))] * 100_000, NEXT)


def test_a_long_list_with_overlaps_in_dest():
    memory = np.arange(4000.0)
    sources = list(memory[:3000].reshape(1000, 3))
    targets = [*sources[:500], *memory[1501:3001].reshape(500, 3)]
    WORKER.all_reduce(sources, "sum", targets)
    assert_same(np.concatenate(targets), N * np.arange(3000.0))


@pytest.mark.parametrize("shape", [(1, 0), (1, 1000)])
def test_nothing_travels_in_a_group_of_one(shape):
    alone, x = WORKER.group([R]), np.ones(shape)
    WORKER.counters(reset=True)
    for name in ("all_reduce", "reduce", "broadcast", "prefix", "all_to_all"):
        assert_same(getattr(WORKER, name)(x, group=alone), x)
        assert_same(getattr(WORKER, f"start_{name}")(x, group=alone).wait(), x)
    assert_same(WORKER.all_gather(x, axis=1, group=alone), x)
    assert_same(WORKER.scatter(x, group=alone), x[0])
    assert_same(WORKER.sendrecv(x, 0, 0, group=alone), x)
    assert {(each.calls, each.bytes) for each in WORKER.counters().values()} == {(1, 0)}


@pytest.mark.min_ranks(2)
def test_more_starts_than_the_pipe_holds_wake_ups():
    """Rank 0's thread is held up by the first request, while its pipe fills."""
    if R:
        WORKER.barrier()
    first = WORKER.start_barrier()
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(STATE.wake_writer, bytes(4096))
    handles = [WORKER.start_all_reduce(index) for index in range(5)]
    if not R:
        WORKER.barrier()
    first.wait()
    assert [handle.wait() for handle in handles] == [index * N for index in range(5)]
