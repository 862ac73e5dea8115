"""Every patch of PyMC, and every name that is private to it or outside its documented API.

PyMC is optional, so only ``platoon_ops.pymc`` may import this module.
"""

import contextlib
import sys
import time
from collections.abc import Container, Iterable, Iterator
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pymc.backends import arviz
from pymc.initial_point import make_initial_point_fn
from pymc.logprob.utils import CheckParameterValue
from pymc.pytensorf import rewrite_pregrad
from pymc.sampling import mcmc
from pymc.stats.convergence import log_warnings, run_convergence_checks
from pytensor.graph.basic import Variable
from rich import progress
from rich.console import Console

# Models

#: PyMC divides a variable with missing values into two, and adds these to their names.
OBSERVED_SUFFIX = "_observed"
UNOBSERVED_SUFFIX = "_unobserved"


def share_coords(model: pm.Model, source: pm.Model) -> None:
    """Make ``model`` use the very coordinates and dimension lengths of ``source``.

    ``add_coord`` would create new variables for the lengths, while the graphs that the two models
    share refer to the existing ones.
    """
    model._coords = source._coords
    model._dim_lengths = source._dim_lengths


def keep_coords(model: pm.Model, dims: Container[str]) -> None:
    """Drop all coordinates but those of ``dims``. A model that shared them is not affected."""
    model._coords = {dim: values for dim, values in model.coords.items() if dim in dims}


def jittered_initial_point(
    model: pm.Model, jittered: Iterable[Variable], seed: int
) -> dict[str, np.ndarray]:
    """Return the model's initial point, with noise added to the ``jittered`` random variables."""
    return make_initial_point_fn(model=model, jitter_rvs=set(jittered))(seed)


def is_parameter_check(op: object) -> bool:
    """Whether an op checks a distribution's parameters, and gives ``-inf`` if they are invalid."""
    return isinstance(op, CheckParameterValue) and op.can_be_replaced_by_ninf


def stabilized_for_gradient(logp: Variable) -> Variable:
    """Apply the rewrites that PyMC applies to a log-probability before differentiating it."""
    return rewrite_pregrad(logp)


# Results


def observed_data(model: pm.Model) -> dict[str, np.ndarray]:
    """Return the arrays that PyMC puts in a result's ``observed_data`` group."""
    return arviz.find_observations(model)


def constant_data(model: pm.Model) -> dict[str, np.ndarray]:
    """Return the arrays that PyMC puts in a result's ``constant_data`` group."""
    return arviz.find_constants(model)


def as_dataset(arrays: dict[str, np.ndarray], model: pm.Model) -> xr.Dataset:
    """Label arrays that have no chain or draw axis with the model's dimensions and coordinates."""
    coords, dims = arviz.coords_and_dims_for_inferencedata(model)
    return arviz.dict_to_dataset(
        arrays, inference_library=pm, coords=coords, dims=dims, sample_dims=[]
    )


def log_convergence_warnings(trace: xr.DataTree, model: pm.Model) -> None:
    """Run the checks with which ``pymc.sample`` ends, and log what they find."""
    log_warnings(run_convergence_checks(trace, model))


# The progress bar

_PROGRESS_MANAGERS = ("MCMCProgressBarManager", "NutpieProgressBarManager")


class _ProgressLine:
    """A bar on standard error that is redrawn with a carriage return alone.

    rich only lays it out. Its live display draws nothing into a pipe until the end.
    """

    def __init__(self, total: int) -> None:
        self._console = Console(width=78, color_system=None, force_jupyter=False, stderr=True)
        self._progress = progress.Progress(
            "Sampling:",
            progress.BarColumn(20),
            progress.MofNCompleteColumn(),
            "draws in",
            progress.TimeElapsedColumn(),
            "ETA",
            progress.TimeRemainingColumn(),
            console=self._console,
        )
        self._task = self._progress.add_task("", total=total)
        self.draw()

    def update(self, **counts: Any) -> None:
        """Take ``advance``, or ``completed`` and ``total``. Redraws at most four times a second."""
        self._progress.update(self._task, **counts)
        if time.monotonic() - self._drawn_at > 0.25:
            self.draw()

    def draw(self, end: str = "") -> None:
        with self._console.capture() as capture:
            self._console.print(self._progress.get_renderable())
        print("\r" + capture.get().rstrip("\n"), end=end, file=sys.stderr, flush=True)
        self._drawn_at = time.monotonic()


def _with_one_line(manager: Any) -> type:
    """Return a subclass of a progress manager that draws one line in place of its table."""

    class OneLineManager(manager):
        def __init__(self, **options: Any) -> None:
            super().__init__(**options | {"progressbar": False})
            total = options["chains"] * (options["draws"] + options.get("tune", 0))
            self._line = _ProgressLine(total)

        def __exit__(self, *error: Any) -> Any:
            self._line.draw(end="\n")
            return super().__exit__(*error)

        def update(self, chains: Any = None, *, is_last: bool = False, **_: Any) -> None:
            if chains is not None:  # nutpie reports the totals of all chains.
                self._line.update(
                    total=sum(chain.total_draws for chain in chains),
                    completed=sum(chain.finished_draws for chain in chains),
                )
            elif not is_last:  # PyMC's samplers report each draw, and then the end of the chain.
                self._line.update(advance=1)

    return OneLineManager


@contextlib.contextmanager
def single_progress_bar() -> Iterator[None]:
    """Within this context, ``pymc.sample`` shows its progress on one line.

    PyMC's table redraws several lines, which a notebook cannot show when they come from a rank
    through a pipe. PyMC has no hook for nutpie's progress, so its progress managers are replaced,
    and restored on exit.
    """
    originals = {name: getattr(mcmc, name) for name in _PROGRESS_MANAGERS if hasattr(mcmc, name)}
    for name, manager in originals.items():
        setattr(mcmc, name, _with_one_line(manager))
    try:
        yield
    finally:
        for name, manager in originals.items():
            setattr(mcmc, name, manager)
