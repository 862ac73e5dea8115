"""The warning that all the checks give."""

import warnings
from typing import Any


class ReplicaWarning(RuntimeWarning):
    """The ranks seem to compute something else than one process would. It names the cure.

    Examples
    --------
    To make every such warning an error:

    >>> import warnings
    >>> from platoon_ops import ReplicaWarning
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", ReplicaWarning)
    """

    __module__ = "platoon_ops"


#: Python's record of what it has shown, so that a loop that repeats a slip is warned once.
_shown: dict[Any, Any] = {}


def warn(text: str, where: str) -> None:
    """``where`` is the user's file and line, whose code may have returned long ago."""
    file, _, line = where.rpartition(":")
    number = int(line) if line.isdigit() else 0
    warnings.warn_explicit(text, ReplicaWarning, file or where, number, registry=_shown)
