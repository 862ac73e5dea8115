"""The stand-in moves data, is asynchronous, and refuses what NCCL's guide forbids."""

import ctypes
import shutil
import threading
import time
from ctypes import byref, c_int, c_size_t, c_void_p

import numpy as np
import pytest

import stand_in
from channel import Worker
from stand_in import Fault

pytestmark = [
    pytest.mark.world(3),
    pytest.mark.rank_timeout(180),
    pytest.mark.skipif(not shutil.which("g++"), reason="The stand-in needs g++."),
]

WORKER = Worker()
R, N = WORKER.global_rank, WORKER.global_size
NEXT, PREVIOUS = (R + 1) % N, (R - 1) % N
TYPES = ["int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64"]
FLOAT32, FLOAT64 = TYPES.index("float32"), TYPES.index("float64")
SUM, PROD, MAX, MIN = range(4)
SYSTEM_ERROR, INVALID_ARGUMENT, INVALID_USAGE, REMOTE_ERROR, NOT_READY = 2, 4, 5, 6, 600


class UniqueId(ctypes.Structure):
    _fields_ = [("data", ctypes.c_byte * 128)]


def status(name, *arguments):
    """Call a function of the library. Arrays pass as their addresses."""
    function = getattr(ctypes.CDLL(str(stand_in.library())), name)
    return function(*(x.ctypes if isinstance(x, np.ndarray) else x for x in arguments))


def call(name, *arguments):
    assert status(name, *arguments) == 0


def create(name, *arguments):
    handle = c_void_p()
    call(name, byref(handle), *arguments)
    return handle


def init():
    unique, comm = UniqueId(), c_void_p()
    call("ncclGetUniqueId", byref(unique))
    unique = UniqueId.from_buffer_copy(WORKER.broadcast(np.frombuffer(unique, "uint8")))
    return status("ncclCommInitRank", byref(comm), N, unique, R), comm


@pytest.fixture
def comm():
    result, comm = init()
    assert result == 0
    yield comm
    stand_in.inject(Fault.NONE)
    stand_in.delay(0)
    status("ncclCommAbort", comm)
    call("cuStreamSynchronize", None)


def finish(name, *arguments):
    """Run an operation on the null stream, and wait for it."""
    call(name, *arguments, None)
    call("cuStreamSynchronize", None)


def async_error(comm, patience=30):
    error, deadline = c_int(), time.monotonic() + patience
    while not error.value and time.monotonic() < deadline:
        time.sleep(0.01)
        call("ncclCommGetAsyncError", comm, byref(error))
    return error.value


def is_busy():
    event = create("cuEventCreate", 0)
    call("cuEventRecord", event, None)
    return status("cuEventQuery", event) == NOT_READY


def test_reductions_of_every_type(comm):
    for code, dtype in enumerate(TYPES):
        values = np.random.default_rng(0).uniform(0, 100, (N, 50)).astype(dtype)
        if dtype.startswith("float"):
            values[:, :6] *= np.array([-1, 1e-7, 0, 600, np.inf, 1e-4], dtype)
            values[1, -1] = np.nan
        for op, combine in enumerate([np.add, np.multiply, np.fmax, np.fmin]):
            out = np.zeros(50, dtype)
            finish("ncclAllReduce", values[R], out, c_size_t(50), code, op, comm)
            with np.errstate(all="ignore"):
                np.testing.assert_array_equal(out, combine(combine(*values[:0:-1]), values[0]))


@pytest.mark.parametrize("in_place", [False, True])
def test_collectives(comm, in_place):
    size = 40_000  # More than a socket holds.
    values = np.arange(N * N * size, dtype=float).reshape(N, N, size)
    whole, part, before = c_size_t(N * size), c_size_t(size), stand_in.count("in_place")

    def buffers():
        x = values[R].copy()
        return x, x if in_place else np.zeros_like(x)

    x, out = buffers()
    finish("ncclAllReduce", x, out, whole, FLOAT64, SUM, comm)
    assert (out == values.sum(0)).all()
    x, out = buffers()
    finish("ncclReduce", x, out, whole, FLOAT64, SUM, 1, comm)
    assert (out == (values.sum(0) if R == 1 else buffers()[1])).all()
    x, out = buffers()
    finish("ncclReduceScatter", x, out[R], part, FLOAT64, SUM, comm)
    assert (out[R] == values.sum(0)[R]).all()
    x, out = buffers()
    finish("ncclBroadcast", x, out, whole, FLOAT64, 2, comm)
    assert (out == values[2]).all()
    x, out = buffers()
    finish("ncclAllGather", x[R], out, part, FLOAT64, comm)
    assert (out == values[range(N), range(N)]).all()
    assert stand_in.count("in_place") - before == 5 * in_place


def test_a_group_progresses_together(comm):
    values = np.arange(N * N * 40_000, dtype=float).reshape(N, N, -1)
    out, before = np.zeros_like(values[R]), stand_in.count("groups")
    call("ncclGroupStart")
    for name, rows in ("ncclSend", values[R]), ("ncclRecv", out):
        for peer, row in enumerate(rows):
            call(name, row, c_size_t(row.size), FLOAT64, peer, comm, None)
    call("ncclGroupEnd")
    call("cuStreamSynchronize", None)
    assert (out == values[:, R]).all()
    assert stand_in.count("groups") == before + 1


def test_a_send_waits_for_its_receive(comm):
    x, out = np.ones(1), np.zeros(1)
    call("ncclSend", x, c_size_t(1), FLOAT64, NEXT, comm, None)
    call("ncclRecv", out, c_size_t(1), FLOAT64, PREVIOUS, comm, None)
    assert async_error(comm, patience=0.2) == 0 and is_busy()
    WORKER.barrier()
    threading.Timer(0.05, status, ["ncclCommAbort", comm]).start()
    call("cuStreamSynchronize", None)
    assert out == 0


@pytest.mark.parametrize("waits", [False, True])
def test_a_missing_wait_gives_old_data(comm, waits):
    stream, event = create("cuStreamCreateWithPriority", 1, 0), create("cuEventCreate", 0)
    x, copy = np.zeros(4, "uint32"), np.ones(4, "uint32")
    stand_in.delay(0.5)
    call("cuMemsetD32Async", x, 7, c_size_t(4), stream)
    stand_in.delay(0)
    call("cuEventRecord", event, stream)
    if waits:
        call("cuStreamWaitEvent", None, event, 0)
    finish("cuMemcpyAsync", copy, x, c_size_t(16))
    call("cuStreamSynchronize", stream)
    assert (copy == 7 * waits).all() and (x == 7).all()


def test_bad_calls_are_refused(comm, capfd):
    x, two = np.zeros(4 * N), c_size_t(2)

    def refused(code, reason, name, *arguments):
        assert status(name, *arguments) == code
        assert reason in capfd.readouterr().err

    for reason, name, *arguments in [
        ("no rank 3", "ncclBroadcast", x, x, two, FLOAT64, N),
        ("no rank -1", "ncclSend", x, two, FLOAT64, -1),
        ("invalid type", "ncclAllReduce", x, x, two, 12, SUM),
        ("invalid reduction", "ncclAllReduce", x, x, two, FLOAT64, 5),
        ("null", "ncclAllReduce", x, None, two, FLOAT64, SUM),
        ("overlap", "ncclAllReduce", x, x[1:], two, FLOAT64, SUM),
        ("overlap", "ncclAllGather", x[2 * NEXT :], x, two, FLOAT64),
        ("overlap", "ncclReduceScatter", x, x[2 * NEXT :], two, FLOAT64, SUM),
    ]:
        refused(INVALID_ARGUMENT, reason, name, *arguments, comm, None)
    refused(INVALID_USAGE, "to itself", "ncclSend", x, two, FLOAT64, R, comm, None)
    refused(INVALID_USAGE, "no group is open", "ncclGroupEnd")
    call("ncclGroupStart")
    call("ncclSend", x, two, FLOAT64, NEXT, comm, None)
    call("ncclRecv", x, two, FLOAT64, PREVIOUS, comm, None)
    refused(1, "still open", "cuStreamSynchronize", None)
    refused(INVALID_USAGE, "same group", "ncclGroupEnd")
    call("ncclCommAbort", comm)
    refused(INVALID_ARGUMENT, "aborted", "ncclAllReduce", x, x, two, FLOAT64, SUM, comm, None)


@pytest.mark.parametrize("odd", [(1, FLOAT64, SUM), (2, FLOAT32, SUM), (2, FLOAT64, MAX)], ids=str)
def test_calls_that_disagree_never_complete(comm, odd):
    x = np.ones(2)
    count, dtype, op = odd if R == 1 else (2, FLOAT64, SUM)
    call("ncclAllReduce", x, x, c_size_t(count), dtype, op, comm, None)
    assert async_error(comm) == INVALID_USAGE and is_busy()


def test_ranks_share_a_gpu_only_as_different_hosts(monkeypatch):
    monkeypatch.setenv("STAND_IN_BUS_ID", f"0000:0{R % 2}:00.0")
    assert init()[0] == INVALID_USAGE
    monkeypatch.setenv("NCCL_HOSTID", f"host{R}")
    result, comm = init()
    assert result == 0
    call("ncclCommAbort", comm)


@pytest.mark.parametrize("fault", [Fault.ASYNC_ERROR, Fault.HANG], ids=["error", "hang"])
def test_a_fault_holds_up_every_rank(comm, fault):
    x = np.ones(2)
    if R == 1:
        stand_in.inject(fault)
    call("ncclAllReduce", x, x, c_size_t(2), FLOAT64, SUM, comm, None)
    if R == 1 and fault == Fault.ASYNC_ERROR:
        assert async_error(comm) == SYSTEM_ERROR
    else:
        assert async_error(comm, patience=0.2) == 0
    assert is_busy()
    WORKER.barrier()
    if R == 1:
        call("ncclCommAbort", comm)
    else:
        assert async_error(comm) == REMOTE_ERROR and is_busy()


def test_wrong_sums_and_failed_starts(comm):
    x = np.ones(2)
    stand_in.inject(Fault.WRONG_SUMS if R == 1 else Fault.NONE)
    finish("ncclAllReduce", x, x, c_size_t(2), FLOAT64, SUM, comm)
    assert (x == N + (R == 1)).all()
    stand_in.inject(Fault.INIT_FAILS)
    assert init()[0] == SYSTEM_ERROR
    stand_in.inject(Fault.INIT_HANGS)
    start = time.monotonic()
    threading.Timer(0.3, stand_in.inject, [Fault.INIT_FAILS]).start()
    assert init()[0] == SYSTEM_ERROR and time.monotonic() - start >= 0.3
