"""Collectives that join or split the ranks' blocks.

The Ops work on the first axis. For ``axis=k``, the functions below move that axis to the front and
back again. They also give each array an aux input with the number of rows in each rank's block,
which the backward exchange reuses.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable

from channel import Group
from channel.extend import Exchange, Flow, Kind, Purpose
from platoon_ops.ops.base import ExchangeOp, Operands, as_list, like
from platoon_ops.ops.reduction_gradients import ReductionOp
from platoon_ops.ops.reductions import Broadcast
from platoon_ops.ops.shapes import EvenSizes, zeros_if_shape_differs

Sizes: TypeAlias = Sequence[int] | Variable | None


class Gather(ExchangeOp):
    """The Op behind :func:`gather`, which describes its arguments.

    Examples
    --------
    >>> from channel import Worker
    >>> from platoon_ops import Gather
    >>> Gather(root=0)(pt.constant(10 + Worker().global_rank)).eval().tolist()
    [10, 11]
    """

    kinds = (Kind.GATHER,)

    def __init__(
        self, root: int = 0, *, group: Group | None = None, name: str | None = None
    ) -> None:
        self.exchange = Exchange.checked(Kind.GATHER, root=root, group=group, name=name)


class Scatter(ExchangeOp):
    """The Op behind :func:`scatter`, which describes its arguments.

    Examples
    --------
    >>> from platoon_ops import Scatter
    >>> Scatter(root=0)(pt.constant([[1.0, 2.0], [3.0, 4.0]])).eval()
    array([1., 2.])
    """

    kinds = (Kind.SCATTER,)

    def __init__(
        self, root: int = 0, *, group: Group | None = None, name: str | None = None
    ) -> None:
        self.exchange = Exchange.checked(Kind.SCATTER, root=root, group=group, name=name)

    def backward(self, operands: Operands) -> list[Variable]:
        """Gather the cotangents. Off the root that gives no rows, and the gradient is zeros."""
        return list(map(zeros_if_shape_differs, super().backward(operands), operands.inputs))


class AllGather(ExchangeOp):
    """The Op behind :func:`all_gather`, which describes its arguments.

    Examples
    --------
    >>> from channel import Worker
    >>> from platoon_ops import AllGather
    >>> AllGather()(pt.constant(10 + Worker().global_rank)).eval().tolist()
    [10, 11]
    """

    kinds = (Kind.ALL_GATHER,)

    def __init__(
        self, *, replicated: bool = False, group: Group | None = None, name: str | None = None
    ) -> None:
        self.exchange = Exchange.checked(Kind.ALL_GATHER, group=group, name=name)
        self.replicated = bool(replicated)

    def backward(self, operands: Operands) -> list[Variable]:
        """If the result is replicated, so is its cotangent, and each rank takes its own block."""
        if not self.replicated:
            return super().backward(operands)
        shared = self.related(Kind.REPLICATE).apply(operands.derivatives)
        rank = self.rank()
        if not operands.aux_inputs:
            return [g[rank] for g in shared]
        pairs = zip(shared, operands.aux_inputs, strict=True)
        return [g[sizes[:rank].sum() : sizes[: rank + 1].sum()] for g, sizes in pairs]


class ReduceScatter(ReductionOp):
    """The Op behind :func:`reduce_scatter`, which describes its arguments.

    Examples
    --------
    >>> from platoon_ops import ReduceScatter
    >>> ReduceScatter("sum")(pt.constant([[1.0, 2.0], [3.0, 4.0]])).eval()
    array([2., 4.])
    """

    kinds = (Kind.REDUCE_SCATTER,)

    def __init__(
        self, op: str = "sum", *, group: Group | None = None, name: str | None = None
    ) -> None:
        self.exchange = Exchange.checked(Kind.REDUCE_SCATTER, op=op, group=group, name=name)


class AllToAll(ExchangeOp):
    """The Op behind :func:`all_to_all`, which describes its arguments.

    Examples
    --------
    >>> from channel import Worker
    >>> from platoon_ops import AllToAll
    >>> x = pt.constant([1.0, 2.0]) + 10 * Worker().global_rank
    >>> AllToAll()(x).eval()
    array([ 1., 11.])
    """

    kinds = (Kind.ALL_TO_ALL,)

    def __init__(self, *, group: Group | None = None, name: str | None = None) -> None:
        self.exchange = Exchange.checked(Kind.ALL_TO_ALL, group=group, name=name)

    def backward(self, operands: Operands) -> list[Variable]:
        """Each block returns to its sender, so the matrix of lengths is transposed."""
        transposed = [self._transposed(sizes) for sizes in operands.aux_inputs]
        return self.related(Kind.ALL_TO_ALL).apply(operands.derivatives, transposed)

    def _transposed(self, flat: Variable) -> Variable:
        if isinstance(flat, Constant):  # JAX needs it to stay a constant.
            return pt.constant(flat.data.reshape(math.isqrt(flat.data.size), -1).T.ravel())
        return flat.reshape((self.size(), self.size())).T.ravel()


def _is_symbolic(sizes: Any) -> bool:
    """Whether ``sizes`` is a PyTensor variable, or a list that holds one."""
    items = sizes if isinstance(sizes, list | tuple) else [sizes]
    return any(isinstance(item, Variable) for item in items)


def _rows(op: ExchangeOp, arrays: list[Variable], sizes: Sizes) -> list[Variable]:
    """Return, for each array, a vector of the number of rows in each rank's block.

    Without ``sizes``, a gather first all-gathers the lengths. A scatter broadcasts the root's
    lengths and divides them evenly. A reduce-scatter needs no exchange, since all ranks have the
    same lengths.
    """
    if _is_symbolic(sizes):
        vector = pt.as_tensor_variable(sizes)
        if vector.ndim != 1 or "int" not in vector.dtype:
            raise TypeError(
                f"{op.exchange}: sizes must be a vector of integers, not {vector.type}."
            )
        return [vector.astype("int64")] * len(arrays)
    if sizes is not None:
        return [pt.constant(op.exchange.check_sizes(sizes))] * len(arrays)
    lengths: Any = [x.shape[0] for x in arrays]
    if op.exchange.collective.joins:
        gather_lengths = op.exchange.metadata_exchange(Kind.ALL_GATHER, Purpose.LENGTHS)
        table = AllGather.of(gather_lengths).build(pt.stack(lengths))
        return [table[:, index] for index in range(len(arrays))]
    if op.exchange.collective.flow == Flow.ROOT_TO_ALL:
        broadcast_lengths = Broadcast.of(
            op.exchange.metadata_exchange(Kind.BROADCAST, Purpose.LENGTHS)
        )
        lengths = broadcast_lengths.build(pt.stack(lengths))
    return [EvenSizes(op.exchange.ranks)(lengths[index]) for index in range(len(arrays))]


def _axis_first(
    op: ExchangeOp, x: Any, axis: int
) -> tuple[list[Variable], Callable[[list[Variable]], Any]]:
    """The tensors with ``axis`` moved to the front, and the function that moves it back."""
    arrays = as_list(x)
    axes = [op.exchange.check_axis(axis, item.ndim) for item in arrays]

    def restore(results: list[Variable]) -> Any:
        return like(x, [pt.moveaxis(item, 0, k) for item, k in zip(results, axes, strict=True)])

    return [pt.moveaxis(item, k, 0) for item, k in zip(arrays, axes, strict=True)], restore


def build_blocks(op: ExchangeOp, x: Any, axis: int | None, sizes: Sizes = None) -> Any:
    """Apply a collective that joins or splits: by whole rows, or in blocks along ``axis``."""
    if axis is None and sizes is not None:
        raise ValueError(f"{op.exchange}: sizes needs an axis to split.")
    if axis is None or not as_list(x):
        return op.build(x)
    arrays, restore = _axis_first(op, x, axis)
    return restore(op.apply(arrays, _rows(op, arrays, sizes)))


def gather(
    x: Any,
    root: int = 0,
    axis: int | None = None,
    *,
    sizes: Sizes = None,
    group: Group | None = None,
    name: str | None = None,
) -> Any:
    """Collect all ranks' ``x`` on the root. On the other ranks the result has length 0.

    Parameters
    ----------
    x : tensor or list of tensors
        This rank's contribution. A list goes in one exchange, and gives a list.
    root : int
        The rank that gets the result.
    axis : int, optional
        Concatenate along this axis, on which the ranks' lengths may differ. By default the arrays
        are stacked on a new first axis.
    sizes : sequence of int or integer tensor, optional
        All ranks' lengths along ``axis``. It saves exchanging them.
    group : Group, optional
        The ranks that take part; by default, all. Roots, sources and destinations count within it.
    name : str, optional
        Shows in errors and counters, and must be the same on all ranks that take part.

    Examples
    --------
    >>> from channel import Worker
    >>> from platoon_ops import gather
    >>> x = pt.constant([1.0, 2.0]) + 10 * Worker().global_rank
    >>> gather(x, root=0).eval()
    array([[ 1.,  2.],
           [11., 12.]])
    """
    return build_blocks(Gather(root, group=group, name=name), x, axis, sizes)


def all_gather(
    x: Any,
    axis: int | None = None,
    *,
    sizes: Sizes = None,
    replicated: bool = False,
    group: Group | None = None,
    name: str | None = None,
) -> Any:
    """Collect all ranks' ``x`` on every rank.

    Parameters
    ----------
    x : tensor or list of tensors
        This rank's contribution. A list goes in one exchange, and gives a list.
    axis : int, optional
        Concatenate along this axis, on which the ranks' lengths may differ. By default the arrays
        are stacked on a new first axis.
    sizes : sequence of int or integer tensor, optional
        All ranks' lengths along ``axis``. It saves exchanging them.
    replicated : bool
        Whether the result is one value, which all ranks go on using in the same way and which
        counts once in the objective. Otherwise each rank's copy is its own, and their gradients add
        up.
    group : Group, optional
        The ranks that take part; by default, all. Roots, sources and destinations count within it.
    name : str, optional
        Shows in errors and counters, and must be the same on all ranks that take part.

    Examples
    --------
    >>> from channel import Worker
    >>> from platoon_ops import all_gather
    >>> block = pt.constant([[1.0], [2.0, 3.0]][Worker().global_rank])
    >>> all_gather(block, axis=0).eval()
    array([1., 2., 3.])
    """
    return build_blocks(AllGather(replicated=replicated, group=group, name=name), x, axis, sizes)


def scatter(
    x: Any,
    root: int = 0,
    axis: int | None = None,
    *,
    sizes: Sizes = None,
    group: Group | None = None,
    name: str | None = None,
) -> Any:
    """Split the root's ``x``, and give row or block r to rank r.

    Parameters
    ----------
    x : tensor or list of tensors
        Only the root's values are used. On the other ranks it gives the type and the shape, apart
        from the length along ``axis``.
    root : int
        The rank whose ``x`` is split.
    axis : int, optional
        Split along this axis into blocks. By default the first axis has one row for each rank, and
        the result lacks that axis.
    sizes : sequence of int or integer tensor, optional
        The blocks' lengths along ``axis``, the same on all ranks. The default is that of
        ``numpy.array_split``.
    group : Group, optional
        The ranks that take part; by default, all. Roots, sources and destinations count within it.
    name : str, optional
        Shows in errors and counters, and must be the same on all ranks that take part.

    Examples
    --------
    >>> from platoon_ops import scatter
    >>> scatter(pt.arange(5), root=0, axis=0).eval()  # Rank 1 gets [3, 4].
    array([0, 1, 2])
    """
    return build_blocks(Scatter(root, group=group, name=name), x, axis, sizes)


def reduce_scatter(
    x: Any,
    op: str = "sum",
    axis: int | None = None,
    *,
    sizes: Sizes = None,
    group: Group | None = None,
    name: str | None = None,
) -> Any:
    """Reduce ``x`` over the ranks, and give row or block r of the result to rank r.

    Parameters
    ----------
    x : tensor or list of tensors
        This rank's contribution. A list goes in one exchange, and gives a list.
    op : {"sum", "mean", "prod", "max", "min"}
        How the ranks' values are combined, entry by entry.
    axis : int, optional
        Split along this axis into blocks. By default the first axis has one row for each rank, and
        the result lacks that axis.
    sizes : sequence of int or integer tensor, optional
        The blocks' lengths along ``axis``, the same on all ranks. The default is that of
        ``numpy.array_split``.
    group : Group, optional
        The ranks that take part; by default, all. Roots, sources and destinations count within it.
    name : str, optional
        Shows in errors and counters, and must be the same on all ranks that take part.

    Examples
    --------
    >>> from platoon_ops import reduce_scatter
    >>> reduce_scatter(pt.arange(4), "sum", axis=0).eval()  # Rank 1 gets [4, 6].
    array([0, 2])
    """
    return build_blocks(ReduceScatter(op, group=group, name=name), x, axis, sizes)


def _size_matrix(op: AllToAll, first: Variable, sizes: Any) -> Variable:
    """Return the matrix whose entry (s, r) is the number of rows that rank s sends to rank r."""
    if sizes is None:
        sizes = EvenSizes(op.exchange.ranks)(first.shape[0])
    if not _is_symbolic(sizes):
        sizes = op.exchange.check_size_matrix(sizes)
    lengths = pt.as_tensor_variable(sizes)
    if lengths.ndim not in (1, 2) or "int" not in lengths.dtype:
        raise TypeError(
            f"{op.exchange}: sizes must be a vector or a matrix of integers, not {lengths.type}."
        )
    if lengths.ndim == 2:
        return lengths.astype("int64")
    gather_rows = AllGather.of(op.exchange.metadata_exchange(Kind.ALL_GATHER, Purpose.LENGTHS))
    return gather_rows.build(lengths.astype("int64"))


def all_to_all(
    x: Any,
    axis: int | None = None,
    *,
    sizes: Any = None,
    group: Group | None = None,
    name: str | None = None,
) -> Any:
    """Send each rank its row of ``x``, and stack the rows that come from all ranks.

    With ``axis``, the blocks may have any lengths, as in MPI's Alltoallv. They are joined along
    that axis in the order of the senders.

    Parameters
    ----------
    x : tensor or list of tensors
        The tensors of a list are all cut by the same ``sizes``.
    axis : int, optional
        Split and join along this axis. By default the first axis has one row for each rank.
    sizes : sequence of int or integer tensor, optional
        How long a block this rank sends to each rank; by default, ``numpy.array_split``'s lengths.
        The ranks gather each other's first. If all know them, pass the same matrix on every rank,
        with a row for each sender. That saves the exchange. Under JAX they cannot depend on data.
    group : Group, optional
        The ranks that take part; by default, all.
    name : str, optional
        Shows in errors and counters, and must be the same on all ranks that take part.

    Returns
    -------
    y : tensor or list of tensors
    received : int64 vector
        Only with ``axis``: the length of the block from each rank. As the ``sizes`` of a second
        call, it sends every block back to where it came from.

    Examples
    --------
    A mixture of experts sends each token to its expert's rank, and the results back:

    >>> from channel import Worker
    >>> from platoon_ops import all_to_all
    >>> rank = Worker().global_rank
    >>> tokens = pt.constant([1.0, 2.0, 3.0])  # sorted by expert
    >>> arrived, counts = all_to_all(tokens, axis=0, sizes=[[1, 2], [3, 0]][rank])
    >>> results, _ = all_to_all(arrived * 10 ** (rank + 1), axis=0, sizes=counts)
    >>> counts.eval(), results.eval()
    (array([1, 3]), array([ 10., 200., 300.]))
    """
    op = AllToAll(group=group, name=name)
    if axis is None:
        return build_blocks(op, x, axis, sizes)
    arrays, restore = _axis_first(op, x, axis)
    matrix = _size_matrix(op, arrays[0] if arrays else pt.zeros(0), sizes)
    flat = pt.constant(matrix.data.ravel()) if isinstance(matrix, Constant) else matrix.ravel()
    return restore(op.apply(arrays, [flat] * len(arrays))), matrix[:, op.rank()]
