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
    """

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self._is_deferring = False
        self._has_had_ctrl_c = False

    def defer(self) -> None:
        """From now on there are draws to lose. Until now, a signal ends the call at once."""
        self._is_deferring = True

    def note(self, number: signal.Signals | None) -> None:
        """Record a signal, which may have come to another rank."""
        if number is not None and self.received != signal.SIGTERM:
            self.received = number

    def handle(self, number: int, frame: FrameType | None) -> None:
        self.note(signal.Signals(number))
        if not self._is_deferring:
            raise _Interrupted
        # A second Ctrl-C gives the draws up. SIGTERM does not, since wrappers send it repeatedly.
        if number == signal.SIGINT:
            if self._has_had_ctrl_c:
                raise _Interrupted
            self._has_had_ctrl_c = True


_active: Interrupts | None = None
_owes_sigterm = False


def _is_main_thread() -> bool:
    """Whether handlers can be set here."""
    return threading.current_thread() is threading.main_thread()


@contextlib.contextmanager
def caught_interrupts() -> Iterator[Interrupts]:
    """Handle SIGINT and SIGTERM within this context, in the process that calls ``sample``."""
    global _active, _owes_sigterm
    interrupts = Interrupts()
    if not _is_main_thread():
        yield interrupts
        return
    if _owes_sigterm:
        _owes_sigterm = False
        report("This process has had SIGTERM, so it ends instead of sampling again.")
        signal.raise_signal(signal.SIGTERM)
    previous = {}
    try:
        try:
            _active = interrupts
            for number in SIGNALS:
                # None stands for a handler in C, which could not be put back.
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    previous[number] = signal.signal(number, interrupts.handle)
            yield interrupts
        finally:
            _active = None
            for number, handler in previous.items():
                signal.signal(number, handler)
    except (_Interrupted, KeyboardInterrupt):
        give_up(interrupts.received, "Sampling was interrupted before it had a result.")


def note_signal(number: signal.Signals) -> None:
    """Tell the call under way of a signal that another handler has taken for it."""
    if _active is not None:
        _active.note(number)


class _OnStartedRank(Interrupts):
    """A rank that was started for the call has no handlers until it samples.

    So a signal ends it at once, even inside a compiler. The launcher removes the handlers later.
    """

    def defer(self) -> None:
        super().defer()
        for number in SIGNALS:
            signal.signal(number, self.handle)


def interrupts_of_rank() -> Interrupts:
    """Return the record of this rank's signals, which under a launcher is the caller's."""
    if not _is_main_thread():
        return Interrupts()
    return _active or _OnStartedRank()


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
