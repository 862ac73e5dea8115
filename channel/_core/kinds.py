"""What each collective does: one table, and the rules that follow from it.

Every collective fits one description. A rank's input is one block, or with ``splits`` a block for
each receiver. Its result is made from the blocks that a range of senders have for it. With
``reduces`` they are combined entry by entry, and with ``joins`` they are put side by side.

Blocks are equal unless the call has ``sizes``, the number of rows in each block.

The transports, the checks, the shapes and the derivatives all read this file. Numba compiles
``sender_range`` and ``sizes_strides`` as they stand, so they may use only integers and the columns.
"""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from channel._core.boxes import box_shape


class Kind(enum.IntEnum):
    """Which exchange it is. Pickled graphs hold these numbers, so new ones go at the end."""

    BARRIER = 0
    ALL_REDUCE = 1
    REDUCE = 2
    REDUCE_SCATTER = 3
    BROADCAST = 4
    GATHER = 5
    ALL_GATHER = 6
    SCATTER = 7
    ALL_TO_ALL = 8
    MESSAGE = 9
    REPLICATE = 10
    REDISTRIBUTE = 11
    PREFIX = 12
    EXCLUSIVE_PREFIX = 13
    SUFFIX = 14
    EXCLUSIVE_SUFFIX = 15


class ReduceOp(enum.IntEnum):
    """How a reduction combines two values."""

    SUM = 0
    PROD = 1
    MAX = 2
    MIN = 3
    MEAN = 4


class Flow(enum.IntEnum):
    """Whose blocks reach which rank."""

    ALL_TO_ALL = 0
    ALL_TO_ROOT = 1
    ROOT_TO_ALL = 2
    TO_SELF_AND_LATER = 3
    TO_LATER = 4
    TO_SELF_AND_EARLIER = 5
    TO_EARLIER = 6


@dataclass(frozen=True)
class Collective:
    """A row of the table."""

    name: str  #: That of its builder, for messages.
    adjoint: Kind  #: The collective that carries its gradient back.
    flow: Flow = Flow.ALL_TO_ALL
    reduces: bool = False
    splits: bool = False
    joins: bool = False

    @property
    def rooted(self) -> bool:
        return self.flow in (Flow.ALL_TO_ROOT, Flow.ROOT_TO_ALL)


COLLECTIVES = {
    Kind.ALL_REDUCE: Collective("all_reduce", Kind.ALL_REDUCE, reduces=True),
    Kind.REDUCE: Collective("reduce", Kind.BROADCAST, Flow.ALL_TO_ROOT, reduces=True),
    Kind.BROADCAST: Collective("broadcast", Kind.REDUCE, Flow.ROOT_TO_ALL),
    Kind.GATHER: Collective("gather", Kind.SCATTER, Flow.ALL_TO_ROOT, joins=True),
    Kind.SCATTER: Collective("scatter", Kind.GATHER, Flow.ROOT_TO_ALL, splits=True),
    Kind.ALL_GATHER: Collective("all_gather", Kind.REDUCE_SCATTER, joins=True),
    Kind.REDUCE_SCATTER: Collective("reduce_scatter", Kind.ALL_GATHER, reduces=True, splits=True),
    Kind.ALL_TO_ALL: Collective("all_to_all", Kind.ALL_TO_ALL, splits=True, joins=True),
    Kind.PREFIX: Collective("prefix", Kind.SUFFIX, Flow.TO_SELF_AND_LATER, reduces=True),
    Kind.SUFFIX: Collective("suffix", Kind.PREFIX, Flow.TO_SELF_AND_EARLIER, reduces=True),
    Kind.EXCLUSIVE_PREFIX: Collective(
        "exclusive_prefix", Kind.EXCLUSIVE_SUFFIX, Flow.TO_LATER, reduces=True
    ),
    Kind.EXCLUSIVE_SUFFIX: Collective(
        "exclusive_suffix", Kind.EXCLUSIVE_PREFIX, Flow.TO_EARLIER, reduces=True
    ),
    # The rest exchange no blocks. They are here for their names, adjoints and shapes.
    Kind.BARRIER: Collective("barrier", Kind.BARRIER),
    Kind.MESSAGE: Collective("sendrecv", Kind.MESSAGE),
    Kind.REPLICATE: Collective("replicate", Kind.ALL_REDUCE),
    Kind.REDISTRIBUTE: Collective("redistribute", Kind.REDISTRIBUTE),
}

# The table's columns as arrays, indexed by kind, which is a form that compiled code can read.
FLOWS = np.array([COLLECTIVES[kind].flow for kind in Kind])
REDUCES = np.array([COLLECTIVES[kind].reduces for kind in Kind])
SPLITS = np.array([COLLECTIVES[kind].splits for kind in Kind])
JOINS = np.array([COLLECTIVES[kind].joins for kind in Kind])


def sender_range(kind: int, root: int, size: int, receiver: int) -> tuple[int, int]:
    """The start and the stop of the ranks whose blocks make up a receiver's result."""
    flow = FLOWS[kind]
    if flow == Flow.ROOT_TO_ALL:
        return root, root + 1
    if flow == Flow.ALL_TO_ROOT and receiver != root:
        return 0, 0
    if flow == Flow.TO_SELF_AND_LATER:
        return 0, receiver + 1
    if flow == Flow.TO_LATER:
        return 0, receiver
    if flow == Flow.TO_SELF_AND_EARLIER:
        return receiver, size
    if flow == Flow.TO_EARLIER:
        return receiver + 1, size
    return 0, size


def sizes_strides(kind: int, size: int) -> tuple[int, int]:
    """The pair (a, b) for which ``sizes[a * sender + b * receiver]`` is a block's number of rows.

    ``sizes`` has an entry for each sender if the collective joins, and for each receiver if it
    splits. If it does both, ``sizes`` is a flattened matrix with a row for each sender.
    """
    if JOINS[kind] and SPLITS[kind]:
        return size, 1
    if JOINS[kind]:
        return 1, 0
    return 0, 1


def reduction_identity(dtype: np.dtype, reduce_op: ReduceOp) -> np.generic:
    """The value that a reduction of no terms gives."""
    lowest, highest = -np.inf, np.inf
    if dtype.kind in "iu":
        lowest, highest = np.iinfo(dtype).min, np.iinfo(dtype).max
    elif dtype.kind == "b":
        lowest, highest = False, True
    values = {ReduceOp.PROD: 1, ReduceOp.MAX: lowest, ReduceOp.MIN: highest}
    return dtype.type(values.get(reduce_op, 0))


class Arithmetic(Protocol):
    """The numbers that :func:`result_shape` works with: integers, symbols or source text.

    Whichever they are, they support ``+``, ``-`` and ``*``.
    """

    @property
    def rank(self) -> Any: ...

    @property
    def size(self) -> Any: ...

    @property
    def side(self) -> Any:
        """Of a redistribution: the side of its table that sends."""

    def total(self, sizes: Any, picked: slice) -> Any:
        """``sizes[picked].sum()``.

        Where that allocates a result, it is at least 0. Bad sizes then reach the header, which
        raises on all ranks.
        """

    def on_root(self, rows: Any) -> Any:
        """``rows`` on the root, and 0 elsewhere."""


@dataclass(frozen=True)
class Integers:
    """The arithmetic of a call whose arrays are at hand."""

    rank: int
    size: int
    root: int
    side: int

    def total(self, sizes: np.ndarray, picked: slice) -> int:
        return max(0, int(sizes[picked].sum()))

    def on_root(self, rows: int) -> int:
        return rows if self.rank == self.root else 0


def result_shape(
    kind: Kind, shape: Sequence[Any], sizes: Any, on: Arithmetic, box_axes: int = 0
) -> tuple[Any, ...]:
    """The shape of a result on this rank, from that of the input.

    ``sizes`` is None for equal blocks. For a redistribution it is the table of boxes, which cover
    the first ``box_axes`` axes.

    Examples
    --------
    >>> from channel.extend import Integers, Kind, result_shape
    >>> second_of_three = Integers(rank=1, size=3, root=0, side=0)
    >>> result_shape(Kind.ALL_GATHER, (2, 5), None, second_of_three)  # stacked
    (3, 2, 5)
    >>> result_shape(Kind.SCATTER, (7, 5), np.array([3, 4, 0]), second_of_three)
    (4, 5)
    """
    if kind == Kind.REDISTRIBUTE:
        return (*box_shape(sizes, box_axes, on.size, 1 - on.side, on.rank), *shape[box_axes:])
    collective = COLLECTIVES[kind]
    if sizes is None:
        if collective.splits == collective.joins:
            return tuple(shape)
        if collective.splits:
            return tuple(shape[1:])
        rows, rest = on.size, shape
    else:
        if collective.splits and collective.joins:
            picked = slice(on.rank, None, on.size)  # This rank's column of the matrix.
        elif collective.joins:
            picked = slice(None)
        else:
            picked = slice(on.rank, on.rank + 1)
        rows, rest = on.total(sizes, picked), shape[1:]
    return (on.on_root(rows) if collective.flow == Flow.ALL_TO_ROOT else rows, *rest)
