"""How the ranks of a group agree, between draws, on whether their chain goes on."""

import signal
import time

import numpy as np

from channel import Group, Worker
from platoon_ops.pymc._interrupts import SIGNALS, Interrupts

_SECONDS_BETWEEN_MEETINGS = 0.05


def _seconds_waited() -> float:
    return sum(traffic.wait_seconds for traffic in Worker().counters().values())


def agree_on_signal(interrupts: Interrupts) -> None:
    """Make every rank of the job note a signal that any has received."""
    came = Worker().all_reduce(np.array([interrupts.received == n for n in SIGNALS]), "max")
    for number, has_come in zip(SIGNALS, came, strict=True):
        if has_come:
            interrupts.note(number)


class Agreement:
    """The meetings of a group, at which its ranks pool their signals and their clocks.

    A rank that stopped by itself would leave the others in an exchange. So all stop at a meeting,
    and each meeting fixes the number of draws until the next.

    Attributes
    ----------
    stopped_by : signal.Signals or None
        The signal that the group has agreed to stop for.
    seconds, waited : float
        How long the chains have run, and how much of that the average rank has spent waiting.
    """

    def __init__(self, group: Group, interrupts: Interrupts) -> None:
        self._group = group
        self._interrupts = interrupts
        self.stopped_by: signal.Signals | None = None
        self.seconds = self.waited = 0.0
        self.restart()

    def restart(self) -> None:
        """Get ready for a new chain, whose draws may take any time."""
        self._draws = 0
        self._meetings = 0
        self._clocks = np.zeros(2)

    def draws_allowed(self) -> int:
        """Meet, and return the number of draws until the next meeting, or 0 to stop."""
        if self.stopped_by is not None:
            return 0
        clocks = np.array([time.monotonic(), _seconds_waited()])
        came = [self._interrupts.received == number for number in SIGNALS]
        own = np.append(clocks - self._clocks, came)
        if self._group.size > 1:
            own = Worker().all_reduce(own, "mean", group=self._group, name="whether to stop")
        seconds, waited, *shares = own
        self._clocks = clocks
        for number, share in zip(SIGNALS, shares, strict=True):
            if share > 0:
                self.stopped_by = number
        if self.stopped_by is not None:
            self._interrupts.note(self.stopped_by)
            return 0
        # In the first draws, the ranks may be compiling or waiting for one that is.
        self._meetings += 1
        if self._meetings > 3:
            self.seconds += seconds
            self.waited += waited
        fitting = int(self._draws * _SECONDS_BETWEEN_MEETINGS / seconds)
        self._draws = max(1, min(fitting, 2 * self._draws))
        return self._draws
