"""The ``trace`` argument of ``sample``: a directory, or one of PyMC's ``ZarrTrace`` objects."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import xarray as xr
from pymc.backends.zarr import ZarrTrace
from zarr.storage import LocalStore, MemoryStore

from channel import Worker
from platoon_ops._compat.pymc import mark_as_split
from platoon_ops.pymc._calls import is_rank_zero
from platoon_ops.pymc._groups import all_gather_objects
from platoon_ops.pymc._store import Store, write_tree


class Destination:
    """Where a call's result is stored. All ranks of a job call each method together.

    Attributes
    ----------
    store : Store or None
        The directory that the ranks stream to, if the trace is one. Rank 0's is used on all ranks.
    """

    def __init__(self, trace: Any) -> None:
        self._trace = trace
        self.store = _directory_of(trace)
        Worker().barrier(name="trace")  # To construct a ZarrTrace, on any rank, clears its store.
        error = None
        if self.store is not None and is_rank_zero():
            try:
                self.store.claim()
            except OSError as caught:
                error = caught
        self.store, error = all_gather_objects((self.store, error), "trace")[0]
        if error is not None:
            raise error

    def release_if_unused(self) -> None:
        """Free the directory for another run if no draw has reached it. A rank may do so alone."""
        if self.store is not None and is_rank_zero():
            self.store.release()

    def save(self, tree: xr.DataTree, left_over: Mapping[int, xr.DataTree]) -> bool:
        """Store the result, and return whether it is on disk. A failure only warns.

        ``left_over`` has the chains that the result lacks draws of.
        """
        is_on_disk = False
        try:
            if self.store is None:
                if is_rank_zero() or isinstance(self._trace.root.store, MemoryStore):
                    write_tree(tree, self._trace.root.store)
                    mark_as_split(self._trace)
            elif is_rank_zero():
                self.store.finish(tree, left_over)
                is_on_disk = True
                if isinstance(self._trace, ZarrTrace):
                    mark_as_split(self._trace)
        except Exception as error:
            warnings.warn(f"The result is returned, but was not stored: {error!r}", stacklevel=4)
        return bool(Worker().broadcast(is_on_disk, name="trace"))


def _directory_of(trace: Any) -> Store | None:
    if isinstance(trace, str | os.PathLike):
        if "://" in str(trace):
            raise ValueError(f"trace must be a directory on a file system, not the URL {trace}.")
        return Store(Path(trace).expanduser().resolve())
    if not isinstance(trace, ZarrTrace):
        raise ValueError(f"trace must be a path or a ZarrTrace, not a {type(trace).__name__}.")
    store = trace.root.store
    if isinstance(store, LocalStore):
        return Store(store.root.resolve(), trace.draws_per_chunk, trace.compressors)
    if trace.groups():
        raise FileExistsError("This ZarrTrace holds another run's draws. Pass a new one.")
    if not isinstance(store, MemoryStore):
        warnings.warn(
            f"Draws stream only to a directory. A {type(store).__name__} gets them at the end.",
            stacklevel=5,
        )
    return None
