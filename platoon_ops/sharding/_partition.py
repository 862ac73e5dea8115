"""Ordered sets of ranks on Cartesian grids."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from channel import Group
from channel.extend import even_slice, integer, make_group, rank_and_size
from platoon_ops.sharding._spec import Grid


def _lengths(shape: Any, role: str) -> tuple[int, ...]:
    """Return an integer or a sequence of integers as a tuple. ``role`` names them in errors."""
    return tuple(integer(n, role) for n in (shape if np.iterable(shape) else [shape]))


class Partition:
    """Ranks arranged on a row-major grid (a process mesh), over which tensors are split.

    It is a plain value: making one sends nothing, and there is nothing to release.

    All ranks of the group run the same program. Those that are not on the grid are inactive,
    and hold tensors of zero volume. Indexing gives a sub-grid, as in ``partition[0, :]``, and
    keeps the number of axes.

    Parameters
    ----------
    grid_shape : int or tuple of int
        The number of blocks along each axis of a tensor.
    ranks : list of int, optional
        The ranks on the grid, counted within the group. By default, the first ones.
    group : Group, optional
        The ranks that run the program; by default, all.

    Attributes
    ----------
    shape : tuple of int
    ranks : tuple of int

    Examples
    --------
    >>> from platoon_ops import parallel as par
    >>> rows = par.Partition((2, 1))  # two blocks of rows; the columns stay whole
    >>> rows.index  # on rank 0
    (0, 0)
    >>> rows.block((5, 3))
    (slice(0, 3, None), slice(0, 3, None))
    >>> rows[1, :]
    Partition((1, 1), ranks=[1])
    >>> rows[1, :].active
    False
    """

    __module__ = "platoon_ops.parallel"

    def __init__(
        self, grid_shape: Any, ranks: Iterable[int] | None = None, *, group: Group | None = None
    ) -> None:
        if group is not None and not isinstance(group, Group):
            raise TypeError(f"group must come from worker.group() or worker.mesh(), not {group!r}.")
        if group is None:
            _, world_size = rank_and_size()
            group = Group(tuple(range(world_size)))
        self.group = group
        self.shape = _lengths(grid_shape, "each extent of a grid")
        if not self.shape or min(self.shape) < 1:
            raise ValueError(f"A grid needs extents of 1 or more, not {self.shape}.")
        if ranks is None:
            ranks = range(min(self.size, group.size))
        ranks = list(ranks)
        if len(ranks) != self.size:
            raise ValueError(
                f"The grid {self.shape} needs {self.size} rank(s), and has {len(ranks)}."
            )
        self.ranks = make_group(ranks, group.size).ranks

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Partition) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.shape, self.ranks, self.group))

    def __repr__(self) -> str:
        return f"Partition({self.shape}, ranks={list(self.ranks)})"

    @property
    def size(self) -> int:
        """The number of ranks on the grid."""
        return math.prod(self.shape)

    @property
    def active(self) -> bool:
        """Whether this rank is on the grid."""
        return self.rank is not None

    @property
    def rank(self) -> int | None:
        """This rank's position in ``ranks``, or None if it is not on the grid."""
        me = self.group.rank
        return self.ranks.index(me) if me in self.ranks else None

    @property
    def index(self) -> tuple[int, ...] | None:
        """This rank's coordinates on the grid, or None if it is not on it."""
        rank = self.rank
        return None if rank is None else tuple(map(int, np.unravel_index(rank, self.shape)))

    @property
    def _grid(self) -> np.ndarray:
        return np.reshape(self.ranks, self.shape)

    def _as_mesh(self) -> Grid:
        """Return the same grid as the partitioner takes it, with named axes and global ranks."""
        names = tuple(f"axis {m}" for m in range(len(self.shape)))
        return Grid(names, self.shape, tuple(self.group.ranks[rank] for rank in self.ranks))

    def _on(self, grid: np.ndarray) -> "Partition":
        """Return the partition of the same group that an array of ranks describes."""
        return Partition(grid.shape, grid.ravel().tolist(), group=self.group)

    def __getitem__(self, index: Any) -> "Partition":
        grid = self._grid
        for axis, part in enumerate(index if isinstance(index, tuple) else [index]):
            kept = np.atleast_1d(np.arange(self.shape[axis])[part])
            grid = grid.take(kept, axis)
        return self._on(grid)

    def subset(self, positions: Iterable[int]) -> "Partition":
        """Return a one-dimensional partition of the ranks at these positions in ``ranks``."""
        return self._on(self._grid.ravel()[list(positions)])

    def union(self, other: "Partition") -> "Partition":
        """Return a one-dimensional partition of these ranks and then the other's, each once."""
        if other.group != self.group:
            raise ValueError(
                f"One partition is among the ranks {list(self.group.ranks)}, and the other among "
                f"{list(other.group.ranks)}. Give both the same group."
            )
        return self._on(np.array(list(dict.fromkeys(self.ranks + other.ranks))))

    def grid(self, grid_shape: Any) -> "Partition":
        """Return the same ranks, in the same order, on a grid of another shape."""
        return Partition(grid_shape, self.ranks, group=self.group)

    def transpose(self, *axes: int) -> "Partition":
        """Return the grid with its axes in this order, or by default reversed."""
        return self._on(self._grid.transpose(axes or None))

    def along(self, *axes: int) -> Group | None:
        """Return the group of ranks whose coordinates differ from this rank's only on ``axes``.

        On a two-dimensional grid, ``along(1)`` is this rank's row, as ``MPI_Cart_sub`` would give
        it. An inactive rank gets None.
        """
        free = [self._axis(axis) for axis in axes]
        if self.index is None:
            return None
        line = self[tuple(slice(None) if k in free else i for k, i in enumerate(self.index))]
        return Group(tuple(self.group.ranks[rank] for rank in line.ranks))

    def block(self, shape: Iterable[int]) -> tuple[slice, ...]:
        """This rank's slices of an array of this shape, which is split as ``array_split`` does."""
        lengths = _lengths(shape, "each length")
        self._check_fit(lengths)
        if self.index is None:
            return (slice(0, 0),) * len(lengths)
        return tuple(map(even_slice, lengths, self.index, self.shape))

    def _axis(self, axis: int) -> int:
        """Check the number of a grid axis, and return it counted from the front."""
        if not -len(self.shape) <= integer(axis, "axis") < len(self.shape):
            raise ValueError(f"The grid {self.shape} has no axis {axis}.")
        return int(axis) % len(self.shape)

    def _check_fit(self, shape: tuple[int | None, ...]) -> None:
        """Raise an error unless a tensor of this shape has as many axes as the grid."""
        if len(shape) != len(self.shape):
            raise ValueError(
                f"The grid {self.shape} has {len(self.shape)} axes, and the tensor of shape "
                f"{shape} has {len(shape)}. An axis that stays whole needs an extent of 1."
            )


def as_partition(partition: Any) -> Partition:
    """Return a user's argument, after checking that it is a partition."""
    if not isinstance(partition, Partition):
        raise TypeError(f"A Partition is needed, not {partition!r}.")
    return partition
