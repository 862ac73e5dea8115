"""Watching NCCL's operations, which have no timeout and never complete after an error.

A thread looks at the oldest operation that the GPU has not finished. If that can never end, it
aborts all communicators. The GPU then goes on with wrong data, so whoever waits for it must call
:func:`raise_if_failed` before using a result. So do the other ranks' GPUs, with no error from NCCL:
an aborted kernel stops copying, but still tells its peers that their data has come.
"""

import atexit
import functools
import threading
import time
from typing import NoReturn

from channel._core.abi import STATE
from channel._core.errors import PlatoonError
from channel._diagnostics.mismatch import name_ranks
from channel._gpu import libraries
from channel._gpu.abi import Progress
from channel._gpu.handler import Handler
from channel._gpu.links import Link
from channel._gpu.nccl import abort_communicator, asynchronous_error
from channel._runtime.abort import WAITING_FOR_XLA, abort_job, report
from channel._runtime.callsites import CallSite
from channel._runtime.mpi import WARN_SECONDS
from channel._runtime.runtime import get_runtime, in_child

_POLL_SECONDS = 0.05
#: One rank's failure makes the others fail too. They wait this long to hear what the cause was.
_GRACE_SECONDS = 1.0
_ABORT_SECONDS = 10  #: After this, NCCL's own abort counts as stuck.
_ABORT_TOPIC = "abort of NCCL"
_PROGRESS_SECONDS = 0.0002
_UNUSED_TAG = 1  #: On the communicator of messages.


class GPUWatchdog:
    _handler: Handler

    def __init__(self) -> None:
        self.failure = ""
        self._links: dict[int, Link] = {}  #: Those with a communicator, by their record's address.
        self._lock = threading.RLock()  #: No communicator may be asked while it is aborted.
        self._exiting = threading.Event()
        self._number = 0  #: That of the oldest operation, which the next three are about.
        self._seen_at = 0.0
        self._error_seen_at: float | None = None
        self._warned = False

    def watch(self, link: Link, handler: Handler) -> None:
        """Take on a new communicator. The calling thread must have the GPU's context."""
        with self._lock:
            is_first = not self._links
            self._links[link.address] = link
        if is_first:
            self._handler, self._context = handler, libraries.current_context()
            self._thread = threading.Thread(target=self._run, name="platoon-gpu", daemon=True)
            self._thread.start()
            atexit.register(self._finish)  # It runs before the runtime's own, which is older.

    def _finish(self) -> None:
        """The other ranks need this one's part in a collective that it has started."""
        if not in_child():
            self._exiting.set()
            self._thread.join()

    def _run(self) -> None:
        libraries.driver().cuCtxSetCurrent(self._context)
        while not self.failure:
            progress = self._handler.poll()
            if not progress.number:
                if self._exiting.wait(_POLL_SECONDS) and not self._handler.poll().number:
                    return
                continue
            with self._lock:
                if not self.failure and (text := self._diagnose(progress)):
                    self.fail(text, has_catcher=bool(WAITING_FOR_XLA))
            _sleep_while_sending(_POLL_SECONDS)

    def _diagnose(self, progress: Progress) -> str:
        """Say why the oldest operation can never end, or nothing if it still may."""
        runtime, now = get_runtime(), time.monotonic()
        me, link = runtime.topology.rank, self._links[progress.link]
        exchange = _describe(progress.header_site)
        if aborts := runtime.control.take(_ABORT_TOPIC):
            rank, content = aborts[0]
            return _peer_has_failed(exchange, me, rank, content["cause"])
        if progress.number != self._number:
            self._number, self._seen_at = progress.number, now
            self._error_seen_at, self._warned = None, False
            return ""
        others = [rank for rank in link.ranks if rank != me]
        if progress.cuda_error:
            reason = libraries.describe_failure("cuEventQuery", progress.cuda_error)
            return f"{exchange}: the GPU of rank {me} has failed: {reason}."

        error = asynchronous_error(link.record.communicator)
        waited = now - self._seen_at
        if progress.has_begun and (error or waited > _GRACE_SECONDS / 2):
            runtime.exits.subscribe(others)
            runtime.exits.poll()
            for rank in others:
                notice = runtime.exits.received.get(rank)
                if notice and notice.cause:
                    return _peer_has_failed(exchange, me, rank, notice.cause)
        if error:
            # NCCL reports a peer's failure as an error of this rank's own.
            self._error_seen_at = self._error_seen_at or now
            if now < self._error_seen_at + _GRACE_SECONDS:
                return ""
            return (
                f"{exchange}: NCCL has failed on rank {me}, in an exchange with "
                f"{name_ranks(others)}: {error}. NCCL_DEBUG=WARN shows more."
            )

        timeout = runtime.settings.timeout
        if progress.has_begun:
            text = f"the GPU of rank {me} has waited {waited:.0f} s for {name_ranks(others)}"
            timeout += _GRACE_SECONDS  # A rank whose GPU never came is the one to speak first.
        else:
            text = f"the GPU of rank {me} has been busy with earlier work for {waited:.0f} s"
        if waited > timeout:
            runtime.timed_out = True
            return f"{exchange}: {text}. That is past the timeout, which PLATOON_TIMEOUT sets."
        if waited > min(WARN_SECONDS, timeout / 2) and not self._warned:
            self._warned = True
            report(f"platoon-ops warning: {exchange}: {text}.")
        return ""

    def fail(self, text: str, *, has_catcher: bool) -> None:
        """End all of this rank's communication.

        Unless some caller is going to raise the failure, wrong data could be taken for a result,
        so the whole job ends.
        """
        with self._lock:
            if self.failure:
                return
            self.failure = text
            runtime = get_runtime()
            runtime.close(text)
            if not self._links:
                return

            def end_job() -> NoReturn:
                # The other ranks raise too: give them the time to say so.
                abort_job(f"rank {runtime.topology.rank} failed: PlatoonError: {text}", linger=0.7)

            if not (has_catcher and self._handler.stop()):
                end_job()
            # The peers must know of the failure before the abort lets their operations end.
            peers = {rank for link in self._links.values() for rank in link.ranks}
            runtime.control.send(peers - {runtime.topology.rank}, _ABORT_TOPIC, {"cause": text})
            _sleep_while_sending(_GRACE_SECONDS, always=True)
            if not self._abort_communicators():
                end_job()

    def _abort_communicators(self) -> bool:
        """Abort all at once, and return whether that ended in time.

        An abort frees memory, which waits for the whole GPU, and so for the other communicators.
        """

        def abort(link: Link) -> None:
            libraries.driver().cuCtxSetCurrent(self._context)
            abort_communicator(link.record.communicator)

        links = self._links.values()
        threads = [threading.Thread(target=abort, args=(link,), daemon=True) for link in links]
        for thread in threads:
            thread.start()
        deadline = time.monotonic() + _ABORT_SECONDS
        for thread in threads:
            thread.join(deadline - time.monotonic())
        return not any(thread.is_alive() for thread in threads)


def _sleep_while_sending(seconds: float, *, always: bool = False) -> None:
    """Sleep, but let MPI make progress if a message is on its way out, or else ``always``.

    MPI may move a message only while its sender is inside MPI. A rank that waits for its GPU is
    not, and its GPU may be waiting for a peer that needs that message before it can launch.
    """
    comm, end = get_runtime().topology.comms.messages, time.monotonic() + seconds
    while (always or STATE.pending_sends) and time.monotonic() < end:
        comm.Iprobe(tag=_UNUSED_TAG)
        time.sleep(_PROGRESS_SECONDS)
    time.sleep(max(0, end - time.monotonic()))


def _peer_has_failed(exchange: str, me: int, rank: int, cause: str) -> str:
    return (
        f"{exchange}: the GPU of rank {me} waits for rank {rank}, which has failed.\n"
        f"The last error on rank {rank}: {cause}"
    )


def _describe(header_site: int) -> str:
    try:
        return str(CallSite.at(header_site).exchange)
    except KeyError:  # Its handle was dropped before anyone waited for it.
        return "a started collective"


@functools.cache
def get_gpu_watchdog() -> GPUWatchdog:
    return GPUWatchdog()


def raise_if_failed() -> None:
    """Call this after waiting for the GPU, and before using what an exchange has left there."""
    if failure := get_gpu_watchdog().failure:
        raise PlatoonError(failure)
