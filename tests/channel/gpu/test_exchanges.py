"""Eager exchanges of arrays on GPUs, by each transport, with the stand-in for CUDA and NCCL."""

import gc
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import stand_in
from channel import PlatoonError
from channel._core import pieces
from channel._core.abi import DTYPES
from channel._core.exchange import Exchange
from channel._core.kinds import Kind
from channel._gpu import execution, libraries, links, plans, transport
from channel._gpu.cuda_mpi import MPITransport
from channel._runtime.callsites import CallSite
from channel._runtime.dispatch import run_collective
from channel._runtime.runtime import get_runtime
from oracle import CASES, LAST, NEXT, PREVIOUS, WORKER, N, R, assert_same, expected, sample

pytestmark = [
    pytest.mark.world(3, stand_in=True, marks=[pytest.mark.extended, pytest.mark.core]),
    pytest.mark.world(4, stand_in=True, node_size=2, marks=pytest.mark.slow),
    pytest.mark.min_ranks(2),
]

OPS = ("sum", "mean", "prod", "max", "min")


def put(x):
    from stand_in import cupy

    return cupy.asarray(np.asarray(x))


def forget_transports():
    links.link_of.cache_clear()
    plans._by_arguments.clear()


@pytest.fixture(params=["nccl", "mpi", "staging", "no handler"])
def mover(request, monkeypatch):
    """Runs a test on each transport. In the last, one rank has no handler, and the others do."""
    if request.param != "nccl":
        forget_transports()
        request.addfinalizer(forget_transports)
    monkeypatch.setenv("PLATOON_GPU_TRANSPORT", request.param.replace("no handler", "staging"))
    if request.param == "mpi":  # The stand-in's memory is the host's, which any MPI can reach.
        monkeypatch.setattr(transport, "_has_cuda_mpi", lambda: True)
        monkeypatch.setattr(pieces, "PIECE_BYTES", 7)
    if request.param == "no handler" and R == LAST:
        monkeypatch.setattr(execution, "load_handler", lambda: None)
    return request.param


@pytest.fixture
def calls():
    """Counts this rank's calls of the stand-in from now on, once the world has its communicator."""
    assert transport.transport_name(tuple(range(N))) == "NCCL"
    names = ("ncclAllReduce", "ncclSend", "ncclRecv", "groups", "in_place")
    before = {name: stand_in.count(name) for name in names}
    return lambda name: stand_in.count(name) - before[name]


@pytest.fixture(autouse=True)
def nothing_is_refused():
    yield
    stand_in.delay(0)
    assert stand_in.count("refusals") == 0


def until_by_nccl(exchange, has_used_nccl):
    """On a busy machine, a rank can be so late that a start or a message is staged."""
    for _ in range(20):
        links.link_of(tuple(range(N))).record.lateness = 0
        WORKER.barrier()
        exchange()
        if WORKER.all_reduce(has_used_nccl(), "min"):
            return
    pytest.fail("NCCL was never used.")


def test_values(mover):
    for name, options, shape in CASES.values():
        values = [sample(r, shape(r)) for r in range(N)]
        x, wanted = put(values[R]), expected(name, values, R, **options)
        assert_same(getattr(WORKER, name)(x, **options).get(), wanted)
        if name != "sendrecv":
            for result in getattr(WORKER, f"start_{name}")([x, x], **options).wait():
                assert_same(result.get(), wanted)
        assert_same(x.get(), values[R])


@pytest.mark.parametrize("name", ["all_reduce", "reduce", "reduce_scatter", "prefix"])
def test_every_dtype_and_op(mover, name):
    options = {"axis": 0} if name == "reduce_scatter" else {}
    for op in OPS:
        dtypes = [d for d in DTYPES if not (op in ("max", "min") and d.startswith("complex"))]
        for listed in (dtypes, [d for d in dtypes if not d.startswith("complex")]):
            results = getattr(WORKER, name)(
                [put(sample(R, (N + 1, 2), dtype)) for dtype in listed], op, **options
            )
            for dtype, result in zip(listed, results, strict=True):
                values = [sample(r, (N + 1, 2), dtype) for r in range(N)]
                wanted = expected(name, values, R, op, **options)
                assert result.dtype == wanted.dtype
                assert_same(result.get(), wanted, 1e-3 if op == "mean" else 1e-12)


def test_the_edges_of_each_range(mover):
    x = np.array([np.nan if R == 0 else 1.0, np.nan if R == LAST else -np.inf, R])
    np.testing.assert_array_equal(WORKER.all_reduce(put(x), "max").get(), [np.nan, np.nan, LAST])
    np.testing.assert_array_equal(WORKER.all_reduce(put(x), "min").get(), [np.nan, np.nan, 0])
    high = np.float16([65504, 60000])
    np.testing.assert_array_equal(WORKER.all_reduce(put(high), "mean").get(), high, strict=True)
    narrow = np.full((N, 1), 30000, np.int16)
    assert WORKER.all_reduce(put(narrow[R])).get() == narrow.sum(dtype=np.int16)
    lowest = WORKER.prefix(put(np.int8(R)), "max", exclusive=True).get()
    assert lowest == (R - 1 if R else -128)
    assert WORKER.all_reduce(put(np.ones((0, 3)))).shape == (0, 3)
    assert np.signbit(WORKER.broadcast(put([-0.0]).reshape(())).get())


def test_uneven_all_to_all(mover):
    sizes = np.random.default_rng(1).integers(0, 3, (N, N))
    xs = [sample(r, (sizes[r].sum(), 2)) for r in range(N)]
    blocks = [np.split(x, row.cumsum()[:-1])[R] for x, row in zip(xs, sizes, strict=True)]
    result, _ = WORKER.all_to_all(put(xs[R]), axis=0, sizes=sizes[R])
    assert_same(result.get(), np.concatenate(blocks))


@pytest.mark.parametrize("seed", range(12))
def test_random_boxes_arrive_as_on_the_host(seed):
    """Overlapping, empty and periodic boxes in two replica groups, against the host's own code."""
    rng = np.random.default_rng(seed)
    ndim = rng.integers(1, 4)
    table = [ndim, 1, 1, *rng.choice([0, 4], ndim)]
    starts, lengths = rng.integers(-3, 4, (2, N, ndim)), rng.integers(0, 7, (2, N, ndim))
    for start, length in zip(starts.reshape(-1, ndim), lengths.reshape(-1, ndim), strict=True):
        table += [rng.random() < 0.2, *np.stack([start, start + length], axis=1).ravel()]
    side = seed % 2
    site = CallSite(replace(Exchange(Kind.REDISTRIBUTE), side=side))
    x, tables = sample(R, (*lengths[side, R], 2)), [np.array(table, np.int64)]
    (result,) = execution.run_gpu_collective(site, [put(x)], tables)
    assert_same(result.get(), run_collective(site, [x], tables)[0])


def test_groups(mover):
    group = WORKER.group([LAST, 0]) if R in (0, LAST) else WORKER.group([R])
    wanted = [LAST, 0] if R in (0, LAST) else [R]
    assert WORKER.all_gather(put(R), group=group).get().tolist() == wanted
    assert WORKER.start_all_reduce(put(R), group=group).wait().get() == sum(wanted)


def test_mismatches_read_as_on_the_host(mover):
    with pytest.raises(PlatoonError, match=r"rank 0 has float64 \(2,\), rank 1 has float64 \(3,\)"):
        WORKER.all_reduce(put(np.ones(2 + R)))
    with pytest.raises(PlatoonError, match=f"rank {LAST} has shape .* needs a row for each"):
        WORKER.all_to_all(put(np.ones(N + (R == LAST))))
    with pytest.raises(PlatoonError, match=r"rank 0 is in all_reduce\(sum\) at .*\[on GPU\]"):
        WORKER.all_reduce(put(np.ones(2)) if R else np.ones(2))
    with pytest.raises(PlatoonError, match=rf"sent float64 \({2 + PREVIOUS},\)"):
        WORKER.sendrecv(put(np.ones(2 + R)), NEXT, PREVIOUS)
    assert WORKER.all_reduce(put(1)).get() == N


def test_a_list_is_one_group_and_dest_is_reduced_in_place(calls):
    WORKER.all_reduce([put(np.ones(3)), put(np.ones(2, "int32")), put(1.0)])
    assert (calls("groups"), calls("ncclAllReduce"), calls("in_place")) == (1, 3, 0)
    x = put(np.arange(3.0))
    WORKER.all_reduce(x, "sum", x)
    assert calls("in_place") == 1
    assert_same(x.get(), N * np.arange(3.0))


def test_a_thread_that_has_not_used_the_gpu(calls):
    x = put(np.arange(3.0))

    def exchange():
        libraries.driver().cuCtxSetCurrent(None)  # As it is on a new thread with real CUDA.
        return WORKER.all_reduce(x)

    with ThreadPoolExecutor(1) as pool:
        assert_same(pool.submit(exchange).result().get(), N * np.arange(3.0))


def test_a_finished_start_leaves_no_plan_behind():
    before = set(plans._by_address)
    WORKER.start_all_reduce(put(1)).wait()
    gc.collect()
    assert set(plans._by_address) <= before


def test_a_start_leaves_the_callers_stream_free(calls):
    def exchange():
        x = put(np.arange(3.0))
        stand_in.delay(0.02)
        first = WORKER.start_all_reduce(x)
        x[...] = -1  # The start has its own copy.
        second = WORKER.start_all_gather(x)
        assert WORKER.all_reduce(put(1)).get() == N
        assert_same(second.wait().get(), np.full((N, 3), -1))
        assert_same(first.wait().get(), N * np.arange(3.0))

    until_by_nccl(exchange, lambda: calls("in_place") > 0)


def test_a_start_never_waits_for_the_other_ranks(mover):
    """Rank 0 starts before a blocking collective, and the others after it."""
    handle = WORKER.start_all_reduce(put(R)) if R == 0 else None
    assert WORKER.all_reduce(put(2)).get() == 2 * N
    handle = handle or WORKER.start_all_reduce(put(R))
    assert handle.wait().get() == sum(range(N))


@pytest.mark.parametrize("is_ring", [True, False])
def test_a_shift_is_one_group_of_a_send_and_a_receive(calls, is_ring):
    dest = NEXT if is_ring or R < LAST else None
    source = PREVIOUS if is_ring or R else None

    def exchange():
        nonlocal groups
        groups = calls("groups")
        (result,) = WORKER.sendrecv([put(np.full(5, R + 1))], dest, source)
        assert result.get().tolist() == [0 if source is None else source + 1] * 5

    def has_used_nccl():
        halves = (dest is None or calls("ncclSend")) and (source is None or calls("ncclRecv"))
        return bool(halves) and calls("groups") == groups + 1

    groups = 0
    until_by_nccl(exchange, has_used_nccl)


def test_a_send_uses_nccl_if_its_receiver_is_waiting(calls):
    def exchange():
        if R == 0:
            time.sleep(0.05)
            WORKER.send(put(np.arange(4)), 1, tag=3)
        elif R == 1:
            assert WORKER.recv(put(np.zeros(4, int)), 0, tag=3).get().tolist() == [0, 1, 2, 3]

    until_by_nccl(exchange, lambda: R != 1 or calls("ncclRecv") > 0)


@pytest.mark.parametrize("seed", range(3))
def test_random_messages_keep_the_hosts_rules(calls, seed):
    """Each rank shifts in its own way: at once or by halves, late or not, on a GPU or the host."""
    common, own = np.random.default_rng(seed), np.random.default_rng([seed, R])
    for step in range(60):
        distance, tags = common.integers(0, N), common.permutation(2).tolist()
        dest, source = (R + distance) % N, (R - distance) % N
        place = put if own.random() < 0.8 else np.asarray
        xs = [place(np.full(3, 1000 * step + 10 * R + tag)) for tag in range(2)]
        time.sleep(own.choice([0, 0, 0.003]))
        way = own.choice(["whole", "whole", "halves", "plain"])
        if way == "whole":
            results = {tag: WORKER.sendrecv(xs[tag], dest, source, tag) for tag in tags}
        elif way == "halves":
            for tag in tags:
                WORKER.sendrecv(xs[tag], dest, None, tag)
            results = {tag: WORKER.sendrecv(xs[tag], None, source, tag) for tag in tags[::-1]}
        else:
            for tag in tags:
                WORKER.send(xs[tag], dest, tag)
            results = {tag: WORKER.recv(xs[tag], None, tag)[0] for tag in tags[::-1]}
        for tag, result in results.items():
            values = result.get() if place is put else result
            assert values.tolist() == [1000 * step + 10 * source + tag] * 3
        WORKER.barrier()  # A receive from any source must not meet the next step's message.


@pytest.mark.slow
def test_a_transfer_by_mpi_past_2_gib():
    mover = MPITransport(get_runtime().topology.comms.gpu, range(N), 60, lambda: None)
    x = np.zeros(2**28 + 3, np.int64)
    marks = [0, 2**27 - 1, 2**27, 2**28 - 1, 2**28, -1]
    if R == 0:
        x[marks] = range(1, 7)
        mover.transfer([(1, x)], [])
    elif R == 1:
        mover.transfer([], [(0, x)])
        assert x[marks].tolist() == [1, 2, 3, 4, 5, 6] and x.sum() == 21
