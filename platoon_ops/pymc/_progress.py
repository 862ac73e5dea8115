"""One line of progress. PyMC's tables redraw several, which a notebook cannot show from a pipe."""

import contextlib
from collections.abc import Iterator
from typing import Any, Self

from pymc.sampling import mcmc
from tqdm import tqdm

_MANAGERS = ("MCMCProgressBarManager", "NutpieProgressBarManager")


class _Bar:
    """Stands in for either of PyMC's managers."""

    def __init__(self, *, chains: int, draws: int, tune: int = 0, **_: Any) -> None:
        self.bar = tqdm(
            desc="Sampling", total=chains * (draws + tune), unit=" draws", mininterval=0.25
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.bar.close()

    def update(self, chain_progresses: Any = None, *_: Any, **__: Any) -> None:
        if isinstance(chain_progresses, list):
            self.bar.total = sum(chain.total_draws for chain in chain_progresses)
            self.bar.update(sum(chain.finished_draws for chain in chain_progresses) - self.bar.n)
        else:
            self.bar.update()


@contextlib.contextmanager
def one_bar(shown: bool) -> Iterator[None]:
    """PyMC has no hook for nutpie's progress, so its managers are replaced for the while."""
    managers = {name: getattr(mcmc, name) for name in _MANAGERS if shown and hasattr(mcmc, name)}
    vars(mcmc).update(dict.fromkeys(managers, _Bar))
    try:
        yield
    finally:
        vars(mcmc).update(managers)
