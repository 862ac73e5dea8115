"""Saving a run's state, and resuming it on the same or another number of ranks."""

import os
import warnings
from pathlib import Path
from typing import Any

from channel import Worker
from platoon_ops.training._checkpoint import files, loading, saving
from platoon_ops.training._checkpoint.ranks import broadcast_json, together
from platoon_ops.training._checkpoint.state import local_parts, name_items


def _warn(texts: list[str]) -> None:
    """Warn on rank 0. This comes after the last collective, since a filter may make it raise."""
    if Worker().global_rank == 0:
        for text in texts:
            warnings.warn(text, RuntimeWarning, stacklevel=3)


class Checkpoint:
    """A file that holds a run's state. All ranks call its methods together.

    Only rank 0 needs to reach the path. The state passes in small pieces, so it may be larger than
    one rank's memory. A run may resume on another number of ranks.

    Parameters
    ----------
    path : str or path
        The file, which is an ``.npz`` archive. Missing folders are created, and a symbolic link is
        followed.
    **state
        What to save, by name: shared variables, :class:`Batches` and NumPy generators, alone or
        in lists and dicts. A list of updates stands for the variables that it updates. A variable
        must be equal on all ranks unless :func:`per_rank` or :func:`split` has marked it; each
        rank's generators are saved separately. A distributed tensor's shared block is saved as
        the whole tensor, so it loads on any grid.

    Examples
    --------
    >>> from platoon_ops.training import Checkpoint
    >>> w = pytensor.shared(np.array([1.0, 2.0]))
    >>> checkpoint = Checkpoint("first_run.npz", weights=w)
    >>> checkpoint.load()  # There is nothing to resume yet.
    False
    >>> checkpoint.save()
    >>> w.set_value(np.zeros(2))
    >>> checkpoint.load()
    True
    >>> w.get_value()
    array([1., 2.])
    """

    #: The names that were numbered to make them unique. An earlier release's pickle has none.
    _numbered: frozenset[str] = frozenset()

    def __init__(self, path: str | os.PathLike[str], **state: Any) -> None:
        self.path = Path(path)
        self._state, self._numbered = name_items(state)

    def save(self) -> None:
        """Write the state atomically. The file that it replaces is kept as ``PATH.previous``.

        A failure on any rank, such as a full disk, raises ``PlatoonError`` on every rank.
        """
        _warn(saving.save(self.path, local_parts(self.path, self._state)))

    def load(self) -> bool:
        """Restore the state and return True, or return False if there is no file yet.

        If only ``PATH.previous`` is there, that is loaded, with a warning. Large arrays are
        overwritten in place, so an array that a variable has borrowed may change with it.

        A file that is damaged, from a later release or of another model raises ``PlatoonError`` on
        every rank, as a lack of memory does, and the state stays as it was. Only a failure to read
        a file that has just been checked can leave it partly loaded, and the error then says so.
        """
        found = None
        with together(self.path):
            if Worker().global_rank == 0:
                found = files.newest(self.path)
        location = broadcast_json(found and str(found))
        if location is None:
            return False
        texts = loading.load(Path(location), self._state, optional=self._numbered)
        if Path(location) != self.path:
            texts.append(
                f"The checkpoint {self.path} is missing, so the one before it, {location}, was "
                "loaded. To start afresh, delete that too."
            )
        _warn(texts)
        return True
