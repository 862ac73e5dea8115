"""The one interface through which PyMC's samplers and nutpie are watched and stopped."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import xarray as xr

#: How often a supervisor gets to look at a chain.
POLL_SECONDS = 0.05


@dataclass
class ChainProgress:
    """How far a chain has come."""

    total: int  #: The draws that it is to make, with those of tuning.
    tune: int
    done: int = 0
    divergences: int = 0  #: After tuning.
    gradients: int = 0
    step_size: float | None = None


#: Returns a chain's draws from a number on, not counting tuning; None if there are none yet.
DrawsFrom = Callable[[int], xr.DataTree | None]


class Supervisor(Protocol):
    """What decides whether chains go on. It counts only the chains of one call, from 0."""

    def begin(self, index: int) -> None:
        """A chain is about to start."""

    def draws_allowed(self) -> int:
        """Return how many draws to make before asking again, or 0 to stop.

        This is called on the sampler's thread and between its draws, so it may communicate.
        """

    def poll(self, progress: ChainProgress, draws_from: DrawsFrom) -> None:
        """Look at the running chain. This is called on the caller's thread."""

    def end(self, progress: ChainProgress, draws_from: DrawsFrom) -> None:
        """The chain has finished or been stopped."""
