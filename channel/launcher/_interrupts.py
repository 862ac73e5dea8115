"""A call on warm ranks that Ctrl-C or SIGTERM cuts short without losing its results."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

from channel._core.errors import PlatoonError

from ._ranks import Ranks, RemoteTraceback, Shape, task_of
from ._warm import warm_ranks

#: Wrappers such as timeout(1) send SIGTERM twice in a row, and mean it once.
_ECHO_SECONDS = 1.0


class _TooEarly(BaseException):
    """A signal has come before the ranks had their function."""


class _Interrupts:
    def __init__(self, ranks: Ranks, on_signal: Callable[[signal.Signals], object] | None) -> None:
        self.first: signal.Signals | None = None
        self._first_time = 0.0
        self._ranks, self._on_signal = ranks, on_signal
        self._calls_before = ranks.calls

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self.first is not None:
            is_recent = time.monotonic() < self._first_time + _ECHO_SECONDS
            if number == self.first == signal.SIGTERM and is_recent:
                return
            raise KeyboardInterrupt
        self.first, self._first_time = signal.Signals(number), time.monotonic()
        if self._ranks.calls == self._calls_before:
            raise _TooEarly
        self._ranks.pass_on(number)
        if self._on_signal is not None:
            self._on_signal(self.first)

    @contextlib.contextmanager
    def handled(self) -> Iterator[None]:
        previous = {}
        if threading.current_thread() is threading.main_thread():  # No other gets signals.
            for number in (signal.SIGINT, signal.SIGTERM):
                # None stands for a handler in C, which could not be put back.
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    previous[number] = signal.signal(number, self._handle)
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)


def run_interruptible(
    fn: Callable[..., Any],
    n: int,
    args: Sequence[Any] = (),
    *,
    hosts: Sequence[str] = (),
    env: Mapping[str, str] | None = None,
    on_signal: Callable[[signal.Signals], object] | None = None,
) -> list[Any]:
    """As ``channel.run`` on warm ranks, for a function that handles SIGINT and SIGTERM itself.

    The first of these signals that this process gets is passed on to every rank, and the call goes
    on until they return. ``on_signal`` is called with it, from within a signal handler. A second
    one stops the ranks and raises KeyboardInterrupt.

    A signal kills a rank on which ``fn`` has no handler for it. The signal then takes its usual
    course here: KeyboardInterrupt, or for SIGTERM the end of the process. So ``fn`` should leave
    its handlers in place when it returns; they are removed for it.
    """
    shape = Shape.checked(n, (), hosts, env)
    task = task_of(fn, args)
    with warm_ranks(shape) as ranks:
        interrupts = _Interrupts(ranks, on_signal)
        try:
            with interrupts.handled():
                return ranks.call(task, is_interruptible=True)
        except _TooEarly:
            ranks.kill()
        except PlatoonError as error:
            if interrupts.first is None or isinstance(error.__cause__, RemoteTraceback):
                raise
    if interrupts.first == signal.SIGTERM:
        signal.raise_signal(signal.SIGTERM)
    raise KeyboardInterrupt
