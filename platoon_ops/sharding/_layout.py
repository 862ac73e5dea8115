"""Which rank holds which block of a tensor, and redistribution from any layout to any other.

A :class:`Partition` arranges ranks on a grid, also called a mesh. A :class:`Layout` adds a
``Sharding``, which says what each mesh axis splits, and where the blocks start and stop. Along a
mesh axis that splits nothing, the ranks hold copies (replicas) of the same block.

For example, take a tensor of shape (5, 4) on a 2 x 2 grid, with only its rows split::

    Sharding((Shard(0), Replicate()))
    Axis(length=5, extents=[[0, 3], [3, 5]])     ranks 0 and 1 hold x[0:3, :]
    Axis(length=4, extents=[[0, 4]])             ranks 2 and 3 hold x[3:5, :]

Lengths and extents are static (numbers and arrays) if the tensor's shape is known when the graph is
built, and symbolic otherwise.
"""

import math
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from channel.extend import Exchange, Kind, rank_and_size, renamed_attributes, source_line
from platoon_ops.ops.consume import after
from platoon_ops.ops.redistribute import Redistribute, redistribution_table
from platoon_ops.ops.shape_kernels import StaticOrSymbolic, eval_or_apply
from platoon_ops.sharding import _extents
from platoon_ops.sharding._partition import Partition
from platoon_ops.sharding._spec import REPLICATE, Shard, Sharding


def known(length: StaticOrSymbolic) -> int | None:
    """Return a static length as an integer, and None for a symbolic one."""
    return None if isinstance(length, Variable) else int(length)


def lengths_of(x: Variable) -> list[StaticOrSymbolic]:
    """Return a tensor's shape, with integers for the lengths that its type fixes."""
    return [x.shape[k] if n is None else n for k, n in enumerate(x.type.shape)]


@dataclass(frozen=True, eq=False)
class Axis:
    """How one axis of a tensor is split into blocks."""

    #: The length of the whole axis.
    length: StaticOrSymbolic
    #: A row of (start, stop) for each block. With a halo they overlap, and may pass the ends.
    extents: StaticOrSymbolic
    #: Whether the blocks are those of ``numpy.array_split``. Two balanced axes with the same length
    #: and number of blocks are known to have equal extents, even if those are symbolic.
    balanced: bool = False

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(renamed_attributes(state, spans="extents"))

    @classmethod
    def even(cls, length: StaticOrSymbolic, count: int = 1) -> "Axis":
        """Split an axis into ``count`` balanced blocks. By default it stays in one piece."""
        extents = eval_or_apply(_extents.balanced, length, settings=(count,))
        return cls(length, extents, balanced=True)

    @property
    def is_static(self) -> bool:
        """Whether the extents are known when the graph is built."""
        return not isinstance(self.extents, Variable)

    def is_split_like(self, other: "Axis") -> bool:
        """Whether the extents are known to be equal, assuming equal lengths and block counts."""
        if self.is_static and other.is_static:
            return np.array_equal(self.extents, other.extents)
        return self.extents is other.extents or (self.balanced and other.balanced)


@dataclass(frozen=True, eq=False)
class Layout:
    """A partition, and how a tensor is split over it.

    At most one mesh axis splits each axis of the tensor, and one of a single rank splits nothing.
    """

    partition: Partition
    sharding: Sharding
    axes: tuple[Axis, ...]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"pickled_on": rank_and_size()[0]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        rank, size = rank_and_size()
        origin = state.pop("pickled_on", rank)
        # A single process may well read a rank's block. On another rank it would pass for its own.
        if origin != rank and size > 1 and not state["sharding"].is_replicated:
            warnings.warn(
                f"A distributed tensor that rank {origin} pickled is loaded on rank {rank}, and "
                f"still holds rank {origin}'s block. Build it on each rank, and save it with "
                "training.Checkpoint.",
                RuntimeWarning,
                stacklevel=2,
            )
        if "sharding" not in state:  # In an earlier release's pickle, each axis has its mesh axis.
            old = [renamed_attributes(vars(axis), along="mesh_axis") for axis in state["axes"]]
            mesh_axes = [axis["mesh_axis"] for axis in old]
            state = vars(Layout.of(state["partition"], state["axes"], mesh_axes))
        vars(self).update(state)

    @classmethod
    def of(
        cls,
        partition: Partition,
        axes: Sequence[Axis],
        mesh_axes: Iterable[int | None] | None = None,
    ) -> "Layout":
        """Put each axis on its mesh axis, or on none. By default, axis k is on mesh axis k."""
        sharding = Sharding((REPLICATE,) * len(partition.shape))
        for k, m in enumerate(range(len(axes)) if mesh_axes is None else mesh_axes):
            if m is not None and partition.shape[m] > 1:
                sharding = sharding.replace([m], Shard(k))
        return cls(partition, sharding, tuple(axes))

    @classmethod
    def regrouped(cls, mesh: Partition, sharding: Sharding, axes: Sequence[Axis]) -> "Layout":
        """Return the layout of any sharding, in which several mesh axes may split one axis.

        The ranks are regrouped so that axis k of the grid splits axis k of the tensor. If ranks
        hold copies, the grid has one more axis for them, at its end.
        """
        groups = [sharding.where(Shard(k)) for k in range(len(axes))] + [sharding.where(REPLICATE)]
        shape = [math.prod(mesh.shape[m] for m in group) for group in groups]
        if shape[-1] == 1:
            shape.pop()
        return cls.of(mesh.transpose(*(m for group in groups for m in group)).grid(shape), axes)

    @classmethod
    def even(cls, partition: Partition, lengths: Sequence[StaticOrSymbolic]) -> "Layout":
        """Split axis k of a tensor into balanced blocks over axis k of the grid, for every k."""
        partition._check_fit(tuple(map(known, lengths)))
        return cls.of(partition, list(map(Axis.even, lengths, partition.shape)))

    @classmethod
    def replicated(cls, within: Partition, lengths: Sequence[StaticOrSymbolic]) -> "Layout":
        """Return the layout in which every rank of a partition's group holds the whole tensor."""
        everyone = Partition(within.group.size, group=within.group)
        return cls(everyone, Sharding((REPLICATE,)), tuple(map(Axis.even, lengths)))

    def with_axes(self, axes: Iterable[Axis]) -> "Layout":
        """Return a layout with the same sharding, and other lengths or extents."""
        return replace(self, axes=tuple(axes))

    def rearranged(self, items: Sequence[int | Axis]) -> "Layout":
        """Return a layout on the same partition, with its axes reordered, dropped or added.

        A number stands for that axis of this layout. An ``Axis`` is a new one, which is not split.
        """
        axes = [each if isinstance(each, Axis) else self.axes[each] for each in items]
        mesh_axes = [None if isinstance(each, Axis) else self.mesh_axis(each) for each in items]
        return Layout.of(self.partition, axes, mesh_axes)

    def squeezed(self) -> "Layout":
        """Return the same blocks on a grid that has no axes of one rank, unless it is one rank."""
        kept = [m for m, count in enumerate(self.partition.shape) if count > 1] or [0]
        partition = self.partition.grid([self.partition.shape[m] for m in kept])
        return Layout(partition, Sharding(tuple(self.sharding[m] for m in kept)), self.axes)

    @property
    def lengths(self) -> tuple[StaticOrSymbolic, ...]:
        """The shape of the whole tensor."""
        return tuple(axis.length for axis in self.axes)

    @property
    def replicated_axes(self) -> list[int]:
        """The mesh axes along which several ranks hold copies of the same block."""
        return [m for m in self.sharding.where(REPLICATE) if self.partition.shape[m] > 1]

    def mesh_axis(self, axis: int) -> int | None:
        """Return the mesh axis that splits an axis of the tensor, or None if that is whole."""
        mesh_axes = self.sharding.where(Shard(axis))
        return mesh_axes[0] if mesh_axes else None

    def count(self, axis: int) -> int:
        """Return the number of blocks along an axis of the tensor."""
        mesh_axis = self.mesh_axis(axis)
        return 1 if mesh_axis is None else self.partition.shape[mesh_axis]

    def position(self, axis: int) -> int:
        """Return this rank's row in an axis's extents, or -1 if it is not on the grid."""
        index = self.partition.index
        if index is None:
            return -1
        mesh_axis = self.mesh_axis(axis)
        return 0 if mesh_axis is None else index[mesh_axis]

    def extent(self, axis: int) -> tuple[int, int]:
        """Return the start and stop of this rank's block on an axis whose extents are static."""
        at = self.position(axis)
        return tuple(self.axes[axis].extents[at].tolist()) if at >= 0 else (0, 0)

    def indices(self, axis: int) -> StaticOrSymbolic:
        """Return the indices of the whole tensor that this rank's block covers on an axis."""
        return eval_or_apply(_extents.indices, self.axes[axis].extents, self.position(axis))

    def static_block_shape(self) -> tuple[int | None, ...]:
        """Return the shape of this rank's block, with None for the lengths that are symbolic."""
        shape: list[int | None] = []
        for k, axis in enumerate(self.axes):
            if axis.is_static:
                start, stop = self.extent(k)
                shape.append(stop - start)
            else:
                shape.append(None)
        return tuple(shape)

    def with_static_shape(self, x: Variable) -> Variable:
        """Return this rank's block ``x`` with the layout's static lengths added to its type."""
        shape = self.static_block_shape()
        if x.ndim != len(shape) or any(
            wanted is not None and actual is not None and wanted != actual
            for wanted, actual in zip(shape, x.type.shape, strict=True)
        ):
            raise ValueError(
                f"Rank {self.partition.group.rank}'s block has the shape {x.type.shape}, where "
                f"its place in the tensor has {shape}."
            )
        return pt.specify_shape(x, shape)

    def checked(self, x: Variable, result: Variable) -> Variable:
        """Return ``result``, after a run-time check that the block ``x`` has the right shape.

        A redistribution checks its input itself. This is for results that need none, such as a sum.
        """
        checks = [
            eval_or_apply(
                _extents.check_block, x.shape[k], axis.extents, self.position(k), settings=(k,)
            )
            for k, axis in enumerate(self.axes)
            if not axis.is_static
        ]
        return after(result, *checks) if checks else result

    def first_copy(self, x: Variable) -> tuple[Variable, "Layout"]:
        """Drop all copies of each block but the first, and return this rank's block and the layout.

        In the new layout, axis k of the tensor lies on axis k of the grid. Ranks that held a
        further copy are no longer on the grid, and get an empty block. In the module's example, the
        new grid has the shape (2, 1) and the ranks 0 and 2.
        """
        # Put the mesh axes that split the tensor first, and take index 0 on all the others.
        split = [m for (m,) in self.sharding.split_axes.values()]
        grid = np.moveaxis(self.partition._grid, split, range(len(split)))
        grid = grid.reshape(*grid.shape[: len(split)], -1)[..., 0]
        shape = [self.count(k) for k in range(len(self.axes))]
        partition = self.partition._on(grid.reshape(shape))
        if self.partition.active and not partition.active:
            x = empty_slice(x)
        return x, Layout.of(partition, self.axes)

    def rank_table(self, matched_axes: Sequence[int]) -> np.ndarray:
        """Return a matrix that says which block each rank of the group holds.

        A rank's row has its replica group, and then its position on each axis of the tensor. The
        row of a rank that is not on the grid is all -1. Ranks are in the same replica group if
        they have the same coordinates on the mesh axes ``matched_axes``, and a redistribution
        sends data only within a replica group.

        In the module's example, with ``matched_axes=[1]`` and a group of five ranks::

                    replica group   axis 0   axis 1
            rank 0        0            0        0
            rank 1        1            0        0
            rank 2        0            1        0
            rank 3        1            1        0
            rank 4       -1           -1       -1
        """
        partition = self.partition
        coordinates = np.indices(partition.shape).reshape(len(partition.shape), -1)
        replica_groups = np.zeros(partition.size, int)
        for k in matched_axes:
            replica_groups = replica_groups * partition.shape[k] + coordinates[k]

        on_grid = list(partition.ranks)
        table = np.full((partition.group.size, 1 + len(self.axes)), -1)
        table[on_grid, 0] = replica_groups
        for k in range(len(self.axes)):
            mesh_axis = self.mesh_axis(k)
            table[on_grid, 1 + k] = 0 if mesh_axis is None else coordinates[mesh_axis]
        return table


def empty_slice(x: Variable) -> Variable:
    """Return a slice of ``x`` with length 0 on every axis.

    Unlike a new empty array it depends on ``x``, so this rank's gradient still reaches the
    exchanges that produced ``x``, in which the other ranks expect it to take part.
    """
    return x[(slice(0, 0),) * x.ndim]


def _needs_no_exchange(
    source: Layout, target: Layout, senders: np.ndarray, receivers: np.ndarray
) -> bool:
    """Whether every rank can make its target block out of its own source block.

    ``senders`` and ``receivers`` are the rank tables of the two layouts. The answer is the same
    on all ranks.
    """
    receiving = receivers[:, 1] >= 0
    held, wanted = senders[receiving], receivers[receiving]
    if (held[:, 1] < 0).any():  # A receiver holds nothing yet.
        return False
    if (held[:, 0] != wanted[:, 0]).any():  # A receiver changes its replica group.
        return False
    # Of an axis that is not split, each rank can take any part.
    for k in source.sharding.split_axes:
        keeps_its_blocks = (
            source.count(k) == target.count(k)
            and source.axes[k].is_split_like(target.axes[k])
            and (held[:, 1 + k] == wanted[:, 1 + k]).all()
        )
        if not keeps_its_blocks:
            return False
    return True


def redistribute(
    x: Variable,
    source: Layout,
    target: Layout,
    role: str,
    *,
    matched: Sequence[tuple[int, int]] | None = None,
    periodic: Sequence[bool] = (),
    replicated: bool = False,
) -> Variable:
    """Return this rank's block in the layout ``target``, given its block ``x`` in ``source``.

    Each rank receives the parts of its target block from the ranks that hold them, in at most one
    exchange. Entries beyond the ends of the tensor are zeros. For ``[a, b, c, d]`` on two ranks::

        source extents    target extents      rank 0 gets     rank 1 gets
        [[0, 2], [2, 4]]  [[0, 3], [3, 4]]    [a, b, c]       [d]             (a repartition)
        [[0, 2], [2, 4]]  [[-1, 3], [1, 5]]   [0, a, b, c]    [b, c, d, 0]    (a halo exchange)
        [[0, 2], [2, 4]]  [[0, 4]]            [a, b, c, d]    [a, b, c, d]    (an all-gather)

    Parameters
    ----------
    role : str
        The name of the operation in error messages. It must be the same on all ranks.
    matched : list of (source mesh axis, target mesh axis), optional
        Data is sent only between ranks that have the same coordinate on each of these pairs. Along
        the source's other replicated axes the blocks are taken as partial sums, and added up, so
        ``matched=[]`` adds up all of them. By default nothing is added: if both layouts are
        replicated in the same way, each replica is redistributed by itself, and otherwise only the
        first is read.
    periodic : list of bool, optional
        For each axis, whether indices beyond its ends wrap around.
    replicated : bool
        Whether all ranks receive the same block and treat it as one value. Its gradient then counts
        once, and is not summed over the ranks.
    """
    union = source.partition.union(target.partition)
    if matched is None:
        if (
            source.partition == target.partition
            and source.replicated_axes == target.replicated_axes
        ):
            matched = [(k, k) for k in source.replicated_axes]
        else:
            x, source = source.first_copy(x)
            matched = []
    source_matched = [pair[0] for pair in matched]
    target_matched = [pair[1] for pair in matched]
    senders = source.rank_table(source_matched)
    receivers = target.rank_table(target_matched)

    # Where blocks of one replica group overlap, data from them must be added and not just copied.
    # That holds for the source's blocks in the forward pass, and for the target's in the gradient.
    source_overlaps = any(k not in source_matched for k in source.replicated_axes)
    target_overlaps = any(k not in target_matched for k in target.replicated_axes)
    if not all(axis.balanced for axis in target.axes):
        target_overlaps = True  # The blocks may have halos.

    is_plain_copy = not (source_overlaps or replicated or any(periodic))
    if is_plain_copy and _needs_no_exchange(source, target, senders, receivers):
        return redistribute_locally(x, source, target, role)
    if not union.active:
        return target.with_static_shape(x)

    ranks = sorted(union.ranks)
    rank_table = np.vstack([senders[ranks], receivers[ranks]])
    flags = [source_overlaps, target_overlaps, *(periodic or [False] * x.ndim)]
    return _apply(x, (source, target), rank_table, flags, ranks, role, replicated)


def redistribute_locally(x: Variable, source: Layout, target: Layout, role: str) -> Variable:
    """Crop this rank's block, and pad it with zeros, to its extents in ``target``.

    Nothing is sent, so entries that only other ranks hold come out as zeros.
    """
    if not target.partition.active:
        return target.with_static_shape(empty_slice(x) if source.partition.active else x)
    slices = _cropping_slices(source, target)
    if slices is not None:
        if any(part != slice(None) for part in slices):
            x = x[slices]
        return target.with_static_shape(x)

    # Padding and symbolic extents take the general Op, with this rank as its only member.
    me = source.partition.group.rank
    assert me is not None
    rank_table = np.array([[0, *map(side.position, range(x.ndim))] for side in (source, target)])
    flags = [False] * (2 + x.ndim)  # Nothing overlaps, and no axis is periodic.
    return _apply(x, (source, target), rank_table, flags, [me], role, replicated=False)


def _cropping_slices(source: Layout, target: Layout) -> tuple[slice, ...] | None:
    """Return constant slices that cut this rank's target block from its source block, or None."""
    if not source.partition.active:
        return None
    slices = []
    for k, (old, new) in enumerate(zip(source.axes, target.axes, strict=True)):
        if old.is_static and new.is_static:
            low, high = source.extent(k)
            start, stop = target.extent(k)
            if (low, high) == (start, stop):
                slices.append(slice(None))
            elif low <= start <= stop <= high:
                slices.append(slice(start - low, stop - low))
            else:
                return None
        elif source.count(k) == target.count(k) and old.is_split_like(new):
            slices.append(slice(None))
        else:
            return None
    return tuple(slices)


def _apply(
    x: Variable,
    sides: tuple[Layout, Layout],
    rank_table: np.ndarray,
    flags: Sequence[bool],
    ranks: Sequence[int],
    role: str,
    replicated: bool,
) -> Variable:
    """Apply the Redistribute Op among ``ranks``, from the layout ``sides[0]`` to ``sides[1]``.

    ``redistribution_table`` describes ``rank_table`` and ``flags``.
    """
    members = tuple(sides[0].partition.group.ranks[rank] for rank in ranks)
    exchange = Exchange(Kind.REDISTRIBUTE, ranks=members, label=role, where=source_line())
    extents = [axis.extents for side in sides for axis in side.axes]
    table: Any = pt.as_tensor_variable(
        eval_or_apply(redistribution_table, rank_table, flags, *extents)
    )
    op = Redistribute.of(exchange, ndim=x.ndim, replicated=replicated)
    return sides[1].with_static_shape(op.apply([x], [table])[0])
