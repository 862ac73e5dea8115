"""What happens when NCCL or the compiler fails, with the stand-in for CUDA and NCCL."""

import textwrap

import pytest

import stand_in
from channel._gpu.build import handler_code
from jobs import ROOT, run_job

pytestmark = pytest.mark.extended

PRELUDE = """
import sys
from dataclasses import replace
import numpy as np
import stand_in
from stand_in import Fault, cupy
from stand_in.install import install
from channel import PlatoonError, Worker
from channel._runtime.runtime import get_runtime

install(jax={jax})
worker = Worker()
rank = worker.global_rank


def total():
    return worker.all_reduce(cupy.asarray(np.full(2, rank + 1.0))).get().tolist()


def set_timeout(seconds):
    worker.barrier()  # PLATOON_TIMEOUT would limit the start too.
    get_runtime().settings = replace(get_runtime().settings, timeout=seconds)


def attempt(function):
    try:
        sys.stdout.write(f"rank {{rank}} got {{function()}}\\n")
    except PlatoonError as error:
        sys.stdout.write(f"rank {{rank}} raised {{error!r}}\\n")
"""

JITTED = """
import jax
from channel.extend import Exchange, Kind, Phase
from channel._link import xla
from channel._runtime.callsites import CallSite

site = CallSite(Exchange(Kind.ALL_REDUCE, where="step.py:1"))
step = jax.jit(lambda x: xla.exchange(site, Phase.WHOLE, xla.first_token(), [x], returns=True)[1])
assert step(np.ones(2))[0].tolist() == [2, 2]
"""


@pytest.fixture
def job(tmp_path):
    """Run a script, and return the job's result and each rank's line."""
    stand_in.library()
    handler_code()

    def run(body, ranks=2, jax=False, prologue="", **env):
        script = tmp_path / "job.py"
        parts = [prologue, PRELUDE.format(jax=jax), JITTED if jax else "", textwrap.dedent(body)]
        script.write_text("".join(parts))
        env["PYTHONPATH"] = f"{ROOT}:{ROOT / 'tests' / 'support'}"
        result = run_job(ranks, script, env=env, timeout=120)
        return result, sorted(result.stdout.splitlines())

    return run


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("WRONG_SUMS", "on rank 1, a trial all-reduce gave [3.0, 2.0, 2.0, -5.0], and the host's"),
        ("INIT_FAILS", "on rank 1, ncclCommInitRank gave error"),
        ("HANG", "a trial all-reduce did not end within 2 s"),
    ],
)
def test_a_failed_check_falls_back_with_one_warning(job, fault, words):
    body = f"""
        set_timeout(4)
        if rank == 1:
            stand_in.inject(Fault.{fault})
        total()
        worker.all_reduce(cupy.asarray([1]), group=worker.group([1, 0]))
        attempt(total)
    """
    result, lines = job(body)
    assert lines == ["rank 0 got [3.0, 3.0]", "rank 1 got [3.0, 3.0]"] and result.returncode == 0
    assert words in result.stderr and "go by staging" in result.stderr
    assert result.stderr.count("RuntimeWarning:") == 1


def test_a_failed_check_is_an_error_if_nccl_was_asked_for(job):
    body = "stand_in.inject(Fault.WRONG_SUMS); attempt(total)"
    _, lines = job(body, PLATOON_GPU_TRANSPORT="nccl")
    assert len(lines) == 2 and all("NCCL is ruled out because on rank 0" in x for x in lines)


def test_without_a_compiler_a_callback_serves(job):
    # With other flags, the cached handler is of no use.
    prologue = "from channel._gpu import build; build._FLAGS += ('-O0',)"
    body = """
        assert "callback" in step.lower(np.ones(2)).as_text()
        attempt(total)
    """
    result, lines = job(body, jax=True, prologue=prologue, CXX="no-such-compiler")
    assert lines == ["rank 0 got [3.0, 3.0]", "rank 1 got [3.0, 3.0]"], result.stderr
    assert result.stderr.count("RuntimeWarning:") == 1
    assert "there is no C++ compiler 'no-such-compiler'" in result.stderr


def test_ranks_that_share_a_gpu_stage_in_silence(job):
    result, lines = job("attempt(total)", STAND_IN_BUS_ID="0000:01:00.0")
    assert lines == ["rank 0 got [3.0, 3.0]", "rank 1 got [3.0, 3.0]"] and not result.stderr


def test_an_asynchronous_error_is_raised_on_all_ranks(job):
    body = """
        total()
        if rank == 2:
            stand_in.inject(Fault.ASYNC_ERROR)
        attempt(total)
        assert stand_in.count("ncclCommAbort") == 1
        try:
            total()
        except PlatoonError as error:
            assert "an earlier exchange failed" in str(error)
        else:
            raise AssertionError
    """
    result, lines = job(body, ranks=3)
    assert len(lines) == 3 and result.returncode == 0, result.stderr
    for line in lines:
        assert "all_reduce(sum) [on GPU] at job.py:" in line and "NCCL has failed on rank 2" in line


def test_all_ranks_know_of_a_failure_before_any_aborts(job):
    """Real NCCL would let rank 1's operation end with wrong data once rank 0 had aborted."""
    body = """
        import ctypes, time
        from channel._gpu import watchdog
        total()
        x, times = cupy.asarray(np.ones(2)), []

        def timed(function):
            return lambda *args: (times.append(time.monotonic()), function(*args))

        get_runtime().close = timed(get_runtime().close)
        watchdog.abort_communicator = timed(watchdog.abort_communicator)
        if rank == 0:
            stand_in.inject(Fault.ASYNC_ERROR)
        else:  # Its GPU is still busy with earlier work when rank 0 gives up.
            stand_in.delay(4)
            driver = ctypes.CDLL(stand_in.library())
            driver.cuMemsetD32Async(ctypes.c_void_p(x.data.ptr), 0, 1, None)
            stand_in.delay(0)
        try:
            worker.all_reduce(x)
        except PlatoonError as error:
            assert "NCCL has failed on rank 0" in str(error)
            sys.stdout.write(f"{times[0]} {times[1]}\\n")
        del get_runtime().close
    """
    result, lines = job(body)
    assert len(lines) == 2, result.stderr
    known, aborted = zip(*(map(float, line.split()) for line in lines), strict=True)
    assert max(known) < min(aborted)


def test_a_hang_on_a_second_communicator_can_be_caught(job):
    body = """
        import ctypes
        from channel._gpu import watchdog
        driver, abort = ctypes.CDLL(stand_in.library()), watchdog.abort_communicator

        def abort_and_free(comm):  # As NCCL does. Freeing memory waits for the whole GPU.
            abort(comm)
            memory = ctypes.c_void_p()
            driver.cuMemAlloc_v2(ctypes.byref(memory), ctypes.c_size_t(1))
            driver.cuMemFree_v2(memory)

        watchdog.abort_communicator = abort_and_free
        worker.all_reduce(cupy.asarray([1]), group=worker.group([1, 0]))
        total()
        set_timeout(0.5)
        stand_in.inject(Fault.HANG)
        attempt(total)
    """
    result, lines = job(body)
    assert len(lines) == 2 and all("past the timeout" in line for line in lines), result.stderr


def test_a_staged_send_moves_on_while_its_sender_waits_for_the_gpu(job):
    """Rank 1 is late, so it alone uses NCCL, and it launches once rank 0's message has come."""
    body = """
        import time
        total()
        x = cupy.asarray(np.full(1 << 21, rank))
        set_timeout(10)
        time.sleep(0.5 * rank)
        attempt(lambda: worker.sendrecv(x, 1 - rank, 1 - rank).get().mean())
    """
    # MPI must not be able to fetch the message without its sender, as between hosts.
    mpi = {"MPIR_CVAR_CH4_CMA_ENABLE": "0", "OMPI_MCA_smsc": "^cma"}
    result, lines = job(body, **mpi)
    assert lines == ["rank 0 got 1.0", "rank 1 got 0.0"], result.stderr


def test_a_receive_that_is_refused_does_not_invite_a_send(job):
    body = """
        import time
        total()
        x = cupy.asarray(np.ones(2))
        set_timeout(2)
        if rank == 0:
            time.sleep(0.3)
            attempt(lambda: (worker.send(x, 1), stand_in.count("ncclSend"))[1])
        else:
            worker.close()
            attempt(lambda: worker.recv(x, 0))
        sys.stdout.flush()
    """
    _, lines = job(body)
    assert lines[0] == "rank 0 got 0" and "its Worker is closed" in lines[1]


def test_the_timeout_names_the_rank_whose_gpu_never_came(job):
    body = """
        import ctypes
        total()
        x = cupy.asarray(np.ones(2))
        set_timeout(1)
        if rank == 1:  # Its stream gets a long task, and the exchange is queued behind that.
            stand_in.delay(4)
            driver = ctypes.CDLL(stand_in.library())
            driver.cuMemsetD32Async(ctypes.c_void_p(x.data.ptr), 0, 1, None)
            stand_in.delay(0)
        attempt(lambda: worker.all_reduce(x))
    """
    _, lines = job(body)
    assert len(lines) == 2 and "the GPU of rank 0 waits for rank 1, which has failed" in lines[0]
    assert all("the GPU of rank 1 has been busy with earlier work" in line for line in lines)


def test_a_hang_inside_a_jitted_function_ends_at_the_timeout(job):
    body = """
        set_timeout(1)
        if rank == 1:
            stand_in.inject(Fault.HANG)
        attempt(lambda: xla.raising_our_errors(step)(np.ones(2)))
    """
    _, lines = job(body, jax=True)
    assert len(lines) == 2
    assert all("at step.py:1" in line and "past the timeout" in line for line in lines)


def test_a_failure_that_no_caller_would_raise_ends_the_job(job):
    body = """
        if rank == 1:
            stand_in.inject(Fault.ASYNC_ERROR)
        print(step(np.ones(2)), flush=True)
    """
    result, lines = job(body, jax=True)
    assert result.returncode != 0 and not lines and "NCCL has failed on rank 1" in result.stderr


def test_a_rank_that_dies_during_an_exchange_is_named(job):
    body = """
        import signal
        total()
        if rank == 1:
            stand_in.delay(30)
            signal.alarm(1)
        total()
    """
    result, _ = job(body)
    assert result.returncode != 0 and "rank 1" in result.stderr and "SIGALRM" in result.stderr


def test_started_collectives_that_disagree(job):
    body = "attempt(lambda: worker.start_all_reduce(cupy.asarray(np.ones(2 + rank))).wait())"
    _, lines = job(body)
    assert len(lines) == 2
    assert all("rank 0 has float64 (2,), rank 1 has float64 (3,)" in line for line in lines)
