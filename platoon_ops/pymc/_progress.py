"""One line of progress. PyMC's tables redraw several, which a notebook cannot show from a pipe."""

import contextlib
from collections.abc import Iterator
from typing import Any

from pymc.sampling import mcmc
from tqdm import tqdm

_MANAGERS = ("MCMCProgressBarManager", "NutpieProgressBarManager")


def _feeding(manager: Any) -> Any:
    """One of PyMC's managers, which shows nothing itself."""

    class Feeder(manager):
        def __init__(self, **options: Any) -> None:
            super().__init__(**options | {"progressbar": False})
            total = options["chains"] * (options["draws"] + options.get("tune", 0))
            self._bar = tqdm(desc="Sampling", total=total, unit=" draws", mininterval=0.25)

        def __exit__(self, *error: Any) -> Any:
            self._bar.close()
            return super().__exit__(*error)

        def update(self, chains: Any = None, *, is_last: bool = False, **_: Any) -> None:
            bar = self._bar
            if chains is not None:
                bar.total = sum(chain.total_draws for chain in chains)
                bar.update(sum(chain.finished_draws for chain in chains) - bar.n)
            elif not is_last:
                bar.update()

    return Feeder


@contextlib.contextmanager
def one_bar(shown: bool) -> Iterator[None]:
    """PyMC has no hook for nutpie's progress, so its managers are replaced for the while."""
    managers = {name: getattr(mcmc, name) for name in _MANAGERS if shown and hasattr(mcmc, name)}
    vars(mcmc).update({name: _feeding(manager) for name, manager in managers.items()})
    try:
        yield
    finally:
        vars(mcmc).update(managers)
