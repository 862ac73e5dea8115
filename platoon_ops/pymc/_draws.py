"""Dividing a trace's draws among ranks, for work that treats each draw by itself.

Every rank has the whole model, so this is right for any model, and it needs no exchange before
the results are joined.
"""

import hashlib
import logging
import traceback
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np
import pymc as pm
import xarray as xr

import channel
from channel.extend import even_slice, rank_and_size
from platoon_ops.pymc._groups import all_gather_objects
from platoon_ops.pymc._same_data import require_same_model
from platoon_ops.pymc._travel import as_if_here

Result = TypeVar("Result")
#: What PyMC takes as draws: a result, its posterior, or a list of points.
Trace: TypeAlias = xr.DataTree | xr.Dataset | list[dict[str, np.ndarray]]


class Draws:
    """A trace, and the dimension along which it is divided: the longest of ``sample_dims``.

    Attributes
    ----------
    coords : dict
        The labels of each sample dimension. A list of points has none.
    dim, axis, length
        The divided dimension's name, its position in PyMC's results, and its length.
    """

    def __init__(self, trace: Trace, sample_dims: Sequence[str] | None) -> None:
        self.trace = trace
        self.coords: dict[str, xr.DataArray] = {}
        if isinstance(trace, list):  # PyMC takes the points as one chain.
            self.dim, self.axis, self.length = "draw", 1, len(trace)
        else:
            posterior = self._posterior()
            dims = list(sample_dims or ("chain", "draw"))
            if missing := [dim for dim in dims if dim not in posterior.dims]:
                raise ValueError(
                    f"The draws have no dimension {missing}. Name theirs in sample_dims."
                )
            self.coords = {dim: posterior[dim] for dim in dims}
            self.dim = max(dims, key=lambda dim: posterior.sizes[dim])
            self.axis, self.length = dims.index(self.dim), posterior.sizes[self.dim]
        if not self.length:
            raise ValueError("The trace has no draws.")

    def _posterior(self) -> xr.Dataset:
        if isinstance(self.trace, xr.Dataset):
            return self.trace
        if not isinstance(self.trace, xr.DataTree):
            raise TypeError(
                "Only a DataTree, a Dataset or a list of points can be divided among ranks, and "
                f"the trace is a {type(self.trace).__name__}."
            )
        return self.trace.children.get("posterior", self.trace).to_dataset()

    def part(self, share: slice) -> Trace:
        """Return a trace of these draws alone.

        It keeps the data groups, from which PyMC tells what ``set_data`` has changed.
        """
        if isinstance(self.trace, list):
            return self.trace[share]
        groups = {"posterior": self._posterior().isel({self.dim: share})}
        for name, group in getattr(self.trace, "children", {}).items():
            if name in ("constant_data", "observed_data"):
                groups[name] = group.to_dataset()
        return xr.DataTree.from_dict(groups)

    def joined(self, parts: Sequence[xr.Dataset]) -> xr.Dataset:
        """Join PyMC's results for the parts, and label the draws as it would have for the whole."""
        whole = xr.concat(parts, self.dim)
        if np.array_equal(whole[self.dim], self.coords[self.dim]):
            return whole
        # Each part is numbered from 0: the draws had no labels, or PyMC 6.3 has dropped them.
        return whole.assign_coords({self.dim: np.arange(self.length)})

    def digest(self) -> str:
        """Return a fingerprint of the draws, for comparing between ranks."""
        digest = hashlib.sha256()
        for point in self.trace if isinstance(self.trace, list) else [self._posterior()]:
            for name in sorted(point, key=str):
                digest.update(np.ascontiguousarray(point[name]))
        return digest.hexdigest()


@dataclass
class _Outcome(Generic[Result]):
    """What came of one rank's share. A rank with no draws has neither a result nor an error."""

    result: Result | None = None
    error: Exception | None = None
    warned: list[tuple[str, type[Warning]]] = field(default_factory=list)


def _do_share(work: Callable[[Trace, int], Result], draws: Draws) -> _Outcome[Result]:
    """On a rank: do its share, and keep what PyMC raises and warns of for the caller."""
    rank, size = rank_and_size()
    share = even_slice(draws.length, rank, size)
    outcome: _Outcome[Result] = _Outcome()
    if share.start == share.stop:
        return outcome
    logger = logging.getLogger("pymc")
    level = logger.level
    if rank > 0:  # All ranks would log the same lines.
        logger.setLevel(logging.ERROR)
    with warnings.catch_warnings(record=True) as caught:
        try:
            outcome.result = work(draws.part(share), rank)
        except Exception as error:
            # It may come from one draw, and the other ranks would be left waiting for this one.
            error.add_note(f"On rank {rank}:\n{''.join(traceback.format_tb(error.__traceback__))}")
            outcome.error = error
        finally:
            logger.setLevel(level)
    outcome.warned = [(str(warning.message), warning.category) for warning in caught]
    return outcome


def _require_same_draws(draws: Draws) -> None:
    first, *others = all_gather_objects(draws.digest(), "the draws")
    for rank, other in enumerate(others, 1):
        if other != first:
            raise channel.PlatoonError(
                f"All ranks must hold the same trace, and the draws of rank {rank} differ from "
                "rank 0's. Sample with gather=True."
            )


def on_shares(
    work: Callable[[Trace, int], Result],
    draws: Draws,
    model: pm.Model,
    ranks: int | None,
    hosts: Sequence[str],
) -> list[Result]:
    """Call ``work(part, rank)`` on each rank that gets draws, and return the results in order.

    Under a launcher this uses the job's ranks, and otherwise ``ranks`` other processes.
    """
    outcomes: list[Any]
    if rank_and_size()[1] > 1:
        require_same_model(model)
        _require_same_draws(draws)
        outcomes = all_gather_objects(_do_share(work, draws), "the results for the draws")
    else:
        run, count = as_if_here(_do_share, work), int(ranks or len(hosts))
        outcomes = channel.run(run, count, (work, draws), hosts=hosts, warm=True)
    for text, category in dict.fromkeys(each for outcome in outcomes for each in outcome.warned):
        warnings.warn(text, category, stacklevel=4)
    for outcome in outcomes:
        if outcome.error is not None:
            raise outcome.error
    return [outcome.result for outcome in outcomes if outcome.result is not None]
