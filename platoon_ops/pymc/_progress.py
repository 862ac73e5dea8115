"""Showing the chains' progress on standard error, in a terminal, a notebook or a log file."""

import math
import shutil
import sys
import time
from dataclasses import dataclass
from enum import Enum, auto

from platoon_ops._compat.supervisor import ChainProgress

_FIRST_LOG_SECONDS = 2
_LONGEST_LOG_SECONDS = 60


class Medium(Enum):
    """Where the text ends up, which decides how it can be redrawn."""

    TERMINAL = auto()  #: Several lines can be.
    NOTEBOOK = auto()  #: The last line can be.
    LOG = auto()  #: Nothing can be.


@dataclass(frozen=True)
class Screen:
    """What the user looks at. Ranks that were started for a call see only a pipe."""

    medium: Medium
    columns: int

    @classmethod
    def of_this_process(cls) -> "Screen":
        if "ipykernel" in sys.modules:
            medium = Medium.NOTEBOOK
        else:
            medium = Medium.TERMINAL if sys.stderr.isatty() else Medium.LOG
        return cls(medium, shutil.get_terminal_size().columns)


def describe(chain: int, now: ChainProgress, before: ChainProgress, seconds: float) -> str:
    """Return a chain's line. Its rates are those of the ``seconds`` since ``before``."""
    phase = "tuning" if now.done < now.tune else "draws"
    parts = [f"chain {chain}: {now.done}/{now.total} {phase}"]
    draws = now.done - before.done
    if now.step_size is not None:
        parts += [f"{now.divergences} divergences", f"step size {now.step_size:.3g}"]
        if draws:
            parts.append(f"{(now.gradients - before.gradients) / draws:.1f} gradients/draw")
    if draws:
        rate = draws / seconds
        parts.append(f"{rate:.0f} draws/s" if rate >= 100 else f"{rate:.3g} draws/s")
    return ", ".join(parts)


class Display:
    """The lines of the running chains, below what has been said for good.

    With no ``screen`` it shows nothing.
    """

    def __init__(self, screen: Screen | None) -> None:
        self._screen = screen
        self._running: dict[int, str] = {}
        self._shown: list[str] = []
        self._log_seconds = _FIRST_LOG_SECONDS
        self._next_log = math.inf

    def say(self, text: str) -> None:
        """Print a line that stays."""
        self._write(self._erase() + text + "\n")

    def update(self, chain: int, line: str, has_ended: bool) -> None:
        """Take a chain's new line, which the next :meth:`redraw` shows."""
        if has_ended:
            self._running.pop(chain, None)
            self.say(line)
        else:
            self._running[chain] = line
            self._next_log = min(self._next_log, time.monotonic() + self._log_seconds)

    def redraw(self) -> None:
        lines = [self._running[chain] for chain in sorted(self._running)]
        if self._screen is None or not lines or lines == self._shown:
            return
        if self._screen.medium is Medium.NOTEBOOK:
            self._write(self._erase() + " | ".join(lines))
            self._shown = lines
        elif self._screen.medium is Medium.TERMINAL:
            self._write(self._erase() + "\n".join(lines) + "\n")
            self._shown = lines
        elif time.monotonic() > self._next_log:
            self._write("\n".join(lines) + "\n")
            self._log_seconds = min(2 * self._log_seconds, _LONGEST_LOG_SECONDS)
            self._next_log = math.inf

    def _erase(self) -> str:
        """Return the text that removes the running chains' lines."""
        lines, self._shown = self._shown, []
        if self._screen is None or not lines:
            return ""
        if self._screen.medium is Medium.NOTEBOOK:
            return "\r" + " " * len(" | ".join(lines)) + "\r"
        rows = sum(math.ceil(len(line) / self._screen.columns) for line in lines)
        return f"\r\x1b[{rows}A\x1b[J"  # Go up, and clear from there.

    def _write(self, text: str) -> None:
        if self._screen is not None:
            print(text, end="", file=sys.stderr, flush=True)
