"""Putting off Ctrl-C and SIGTERM until the draws are safe."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import NoReturn

from channel.extend import report

SIGNALS = (signal.SIGINT, signal.SIGTERM)


class _Interrupted(BaseException):
    """Not a KeyboardInterrupt, which PyMC would catch, to go on with the next chain."""


class Interrupts:
    """The signals that have come during one call.

    Attributes
    ----------
    received : signal.Signals or None
        SIGTERM if that has come, and else SIGINT if that has.
    is_deferring : bool
        Set this once there are draws to lose. Until then, a signal ends the call at once.
    """

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self.is_deferring = False
        self._has_had_ctrl_c = False

    def note(self, number: signal.Signals | None) -> None:
        """Record a signal, which may have come to another rank."""
        if number is not None and self.received != signal.SIGTERM:
            self.received = number

    def handle(self, number: int, frame: FrameType | None) -> None:
        self.note(signal.Signals(number))
        if not self.is_deferring:
            raise _Interrupted
        # A second Ctrl-C gives the draws up. SIGTERM does not, since wrappers send it repeatedly.
        if number == signal.SIGINT:
            if self._has_had_ctrl_c:
                raise _Interrupted
            self._has_had_ctrl_c = True


_active: Interrupts | None = None
_owes_sigterm = False


@contextlib.contextmanager
def caught_interrupts() -> Iterator[Interrupts]:
    """Handle SIGINT and SIGTERM within this context. One inside another shares its record."""
    global _active
    if threading.current_thread() is not threading.main_thread():
        yield Interrupts()  # Python runs handlers on the main thread alone.
        return
    if _active is not None:
        yield _active
        return
    if _owes_sigterm:
        signal.raise_signal(signal.SIGTERM)
    _active = interrupts = Interrupts()
    try:
        with contextlib.ExitStack() as stack:
            stack.callback(_forget_active)
            for number in SIGNALS:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    stack.callback(signal.signal, number, signal.signal(number, interrupts.handle))
            yield interrupts
    except _Interrupted:
        when = "again" if interrupts.is_deferring else "before its first draw"
        give_up(interrupts.received, f"Sampling was interrupted {when}, so there is no result.")


def _forget_active() -> None:
    global _active
    _active = None


def give_up(received: signal.Signals | None, reason: str) -> NoReturn:
    """End a call that has no draws to return, as the signal would have. Handlers are restored."""
    if received == signal.SIGTERM:
        report(reason)
        signal.raise_signal(signal.SIGTERM)
    raise KeyboardInterrupt(reason) from None


def pass_on_sigterm(are_draws_stored: bool) -> None:
    """Deliver a SIGTERM that was put off, to the program's own handler or to end the process.

    If it would take the only copy of the draws with it, it waits for the next call to sample, so
    that the program can save them but does not start on another long run.
    """
    global _owes_sigterm
    if are_draws_stored or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        signal.raise_signal(signal.SIGTERM)
    else:
        _owes_sigterm = True
