"""The record on a shared variable that says how its value is spread over the ranks.

It is kept in the variable's ``tag``, and is one of these:

- A ``Layout``: the variable holds this rank's block of a tensor that is split so.
- A ``Storage``: the variable stands for a whole tensor, whose block is in another variable.
- A ``Mark``: the ranks hold different values, which the user manages.

A variable without one is replicated, which means that all ranks hold the same value.
"""

import operator
import warnings
import weakref
from typing import Any, NamedTuple, TypeVar

import numpy as np
from pytensor.graph.basic import Variable

from channel import Worker
from platoon_ops.sharding._layout import Layout

V = TypeVar("V")

REPLICATED, PER_RANK, RESIDUAL, SPLIT = "replicated", "per-rank", "residual", "split"

#: Variables without a record that are meant to differ between the ranks, so that no check warns of
#: them: inputs that are blocks, and parameters that a rule brings together from time to time.
MEANT_TO_DIFFER: "weakref.WeakSet[Any]" = weakref.WeakSet()


class Block(NamedTuple):
    """This rank's part of an array: the whole array's shape, and the slices that the rank holds."""

    whole: tuple[int, ...]
    slices: tuple[slice, ...]

    def gather_slices(self) -> list[tuple[slice, ...]]:
        """Return every rank's slices on rank 0, and an empty list elsewhere. All ranks call it."""
        edges = np.array([(part.start, part.stop) for part in self.slices], np.int64)
        return [tuple(slice(*pair) for pair in box) for box in Worker().gather(edges).tolist()]


class Mark(NamedTuple):
    """How the ranks' values differ. Only ``SPLIT`` uses ``axis``."""

    kind: str
    axis: int = 0


def record_spread(variable: Any, record: object) -> None:
    """Say how a shared variable is spread. None means that it is replicated."""
    variable.tag.platoon_spread = record


def spread_of(variable: Any) -> object:
    """Return a variable's record. Anything that is no variable has none."""
    tag = getattr(variable, "tag", None)
    # The pickles of an earlier release have a tag for each kind of record.
    if layout := getattr(tag, "platoon_layout", None):
        return layout
    old_mark = getattr(tag, "platoon_mark", None)
    return getattr(tag, "platoon_spread", Mark(*old_mark) if old_mark else None)


def layout_of(variable: Any) -> Layout | None:
    """Return the layout of the tensor of which a shared variable holds a block, or None."""
    record = spread_of(variable)
    return record if isinstance(record, Layout) else None


def block_in(layout: Layout) -> Block:
    """Return this rank's part of a tensor whose layout is static."""
    slices = (slice(*layout.extent(k)) for k in range(len(layout.axes)))
    return Block(tuple(map(int, layout.lengths)), tuple(slices))


def block_of(variable: Any) -> Block | None:
    """Return the part of a split tensor that a shared variable holds, or None.

    A checkpoint saves such a tensor as one whole array, just as it saves a replicated variable.
    """
    layout = layout_of(variable)
    return block_in(layout) if layout else None


def marked(variable: V, mark: str, axis: int = 0) -> V:
    """Record a mark on a shared variable or an input, and return the variable."""
    is_input = isinstance(variable, Variable) and variable.owner is None
    if not hasattr(variable, "get_value") and not is_input:
        raise TypeError(f"Only a shared variable or an input can be marked, not {variable!r}.")
    if isinstance(spread_of(variable), Mark | None):
        record_spread(variable, Mark(mark, axis))
    else:
        warnings.warn(
            f"{variable} is stored in blocks already, which a checkpoint joins. The mark has no "
            "effect, and can be left out.",
            RuntimeWarning,
            stacklevel=3,
        )
    return variable


def mark_of(variable: Any) -> Mark:
    """Return a variable's mark. A checkpoint takes one that has none as replicated."""
    record = spread_of(variable)
    return record if isinstance(record, Mark) else Mark(REPLICATED)


def per_rank(variable: V) -> V:
    """Mark a shared variable as having a different value on each rank, and return it.

    A checkpoint then saves every rank's value. If it is loaded on more ranks than saved it, the
    additional ranks keep the values that they have.

    Examples
    --------
    >>> from channel import Worker
    >>> from platoon_ops.training import Checkpoint, per_rank
    >>> seen = per_rank(pytensor.shared(np.array(10 + Worker().global_rank)))
    >>> checkpoint = Checkpoint("per_rank.npz", seen=seen)
    >>> checkpoint.save()
    >>> seen.set_value(0)
    >>> checkpoint.load()
    True
    >>> Worker().all_gather(seen.get_value())
    array([10, 11])
    """
    return marked(variable, PER_RANK)


def split(variable: V, axis: int = 0) -> V:
    """Mark a shared variable as this rank's block of a larger array, and return it.

    A checkpoint joins the ranks' blocks along ``axis``, and splits them again when it is loaded.

    Examples
    --------
    >>> from channel import Worker
    >>> from platoon_ops.training import Checkpoint, split
    >>> rows = split(pytensor.shared(np.full(2, Worker().global_rank)), axis=0)
    >>> checkpoint = Checkpoint("split.npz", rows=rows)
    >>> checkpoint.save()
    >>> rows.set_value(np.full(2, -1))
    >>> checkpoint.load()
    True
    >>> Worker().all_gather(rows.get_value(), axis=0)
    array([0, 0, 1, 1])
    """
    return marked(variable, SPLIT, operator.index(axis))
