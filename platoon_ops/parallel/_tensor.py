"""The distributed tensor, and the conversions between it and ordinary tensors."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import pytensor.tensor as pt
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from pytensor.graph.basic import Constant, Variable

from channel.extend import Exchange, Kind, Purpose, integer, source_line
from platoon_ops._compat.pytensor import patch_operators, register_as_tensor
from platoon_ops.ops.consume import after, tie
from platoon_ops.ops.gather_scatter import AllGather
from platoon_ops.ops.markers import replicate
from platoon_ops.ops.perform_op import is_float
from platoon_ops.ops.reductions import all_reduce
from platoon_ops.ops.shape_kernels import StaticOrSymbolic, eval_or_apply
from platoon_ops.parallel._draws import warn_of_repeated_draws
from platoon_ops.parallel._serial_graph import Blocks, SerialGraph, map_nested
from platoon_ops.parallel._serial_ops import apply_serial
from platoon_ops.sharding import _extents
from platoon_ops.sharding._annotations import MEANT_TO_DIFFER, layout_of
from platoon_ops.sharding._layout import (
    Axis,
    Layout,
    empty_slice,
    known,
    lengths_of,
    redistribute,
    redistribute_locally,
)
from platoon_ops.sharding._partition import Partition, as_partition
from platoon_ops.sharding._partitioner import ranks_at


def _arithmetic(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    """Make a method such as ``__add__``, or with ``reflected`` one such as ``__radd__``."""
    if reflected:
        return lambda self, other: self._combine(lambda x, y: function(y, x), other)
    return lambda self, other: self._combine(function, other)


def _unwrapped(x: Any) -> Any:
    """Return ``Blocks`` for a distributed tensor or a layer's parameter, and else ``x``."""
    layout = x._layout if isinstance(x, DistributedTensor) else layout_of(x)
    return Blocks(getattr(x, "local", x), layout) if layout else x


def _wrapped(x: Any) -> Any:
    return DistributedTensor(x.local, x.layout) if isinstance(x, Blocks) else x


def _by_rules(function: Callable[..., Variable], *arguments: Any, replicated: bool = False) -> Any:
    """Apply a serial function to whole tensors, with the exchanges that the partitioner places."""
    serial = SerialGraph(function, map_nested(_unwrapped, arguments))
    return _wrapped(apply_serial(serial, replicated))


def _reduction(name: str) -> Callable[..., Variable]:
    """Make a method such as ``max``, which takes the arguments of an ordinary tensor's."""

    def method(self: "DistributedTensor", axis: Any = None, **options: Any) -> Variable:
        return _by_rules(operator.methodcaller(name, axis, **options), self, replicated=True)

    method.__name__ = name
    method.__doc__ = f"Like NumPy's ``{name}``. The result is a replicated ordinary tensor."
    return method


class DistributedTensor:
    """A tensor that is split into blocks, one on each rank of a partition.

    It comes from :func:`split`, :func:`from_block` or :func:`shared`. Operators, indexing and
    methods mean what they do in NumPy, for the whole tensor. Another operand may be a distributed
    tensor on any partition, or a replicated ordinary tensor.

    Reductions and scalars are replicated ordinary tensors, and all other results are distributed.
    ``pytensor.grad`` and ``pytensor.scan`` take and return distributed tensors.

    Attributes
    ----------
    local : tensor
        This rank's block. Use it in ``updates``.

    Examples
    --------
    >>> from platoon_ops import parallel as par
    >>> d = par.split(np.arange(5.0), par.Partition(2))
    >>> d.shape
    (5,)
    >>> (2 * d + 1).local.eval()  # rank 0's block
    array([1., 3., 5.])
    >>> d.map(pt.square).sum().eval()  # over all ranks
    array(30.)
    >>> par.assemble(d.map(pt.cumsum)).eval()  # the function sees the whole tensor
    array([ 0.,  1.,  3.,  6., 10.])
    >>> d.owner(4)
    1
    >>> par.assemble(d[1:].reshape(2, 2).T @ d[:2]).eval()
    array([3., 4.])
    >>> pytensor.grad(d.var(), d).local.eval()
    array([-0.8, -0.4,  0. ])
    """

    __module__ = "platoon_ops.parallel"
    __array_ufunc__ = None
    __iter__ = None  # Python would otherwise iterate by indexing, with an exchange for each row.

    def __init__(self, local: Variable, layout: Layout) -> None:
        self.local, self._layout = layout.with_static_shape(local), layout
        MEANT_TO_DIFFER.add(self.local)

    def __repr__(self) -> str:
        return f"<DistributedTensor: {self.dtype} {self._static_shape} on {self.partition}>"

    @property
    def partition(self) -> Partition:
        """The ranks that hold it."""
        return self._layout.partition

    @property
    def shape(self) -> tuple[Any, ...]:
        """The whole tensor's shape: integers for static lengths, and variables for the others."""
        return tuple(n if known(n) is None else int(n) for n in self._layout.lengths)

    @property
    def _static_shape(self) -> tuple[int | None, ...]:
        return tuple(map(known, self._layout.lengths))

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self.local.ndim

    @property
    def size(self) -> Any:
        """The number of entries of the whole tensor."""
        return math.prod(self.shape)

    @property
    def dtype(self) -> str:
        """The type of its entries."""
        return self.local.dtype

    def like(self, local: Any) -> "DistributedTensor":
        """Return a tensor that is split like this one, with ``local`` as this rank's block."""
        local = pt.as_tensor_variable(local)
        result = self._with_block(local)
        warn_of_repeated_draws(local, self.local, self._layout)
        return result

    def _with_block(self, local: Variable) -> "DistributedTensor":
        return DistributedTensor(local, self._layout)

    def map(self, function: Callable[..., Any], *others: Any) -> Any:
        """Apply a function of PyTensor's, as in ``d.map(pt.tanh)`` or ``d.map(pt.maximum, other)``.

        The function gets the whole tensors, and may do with them whatever a serial program can. An
        elementwise one sends nothing. A result that is known to have this tensor's shape is split
        like it. Variables that the function refers to from outside must be replicated.
        """
        operands = self._with(others)
        lead = _leading(operands)
        serial = SerialGraph(function, list(map(_unwrapped, operands)))
        placeholder = serial.placeholder_of(Blocks(lead.local, lead._layout))
        if serial.is_elementwise_in(placeholder):
            # Each rank can work on the block that it has, which holds for copies and any grid too.
            return lead._with_block(serial.on_blocks(lead._blocks_for(serial, placeholder)))
        result = _wrapped(apply_serial(serial, like=placeholder))
        # Symbolic lengths are equal here only if they are one variable.
        if isinstance(result, DistributedTensor) and result.shape == lead.shape:
            return lead._with_block(reshard(result, lead._layout, "map"))
        return result

    def _blocks_for(self, serial: SerialGraph, own: Variable) -> dict[Variable, Variable]:
        """Return this rank's block of all that an elementwise graph reads. ``own`` is ``self``."""
        blocks = {own: self.local}
        for x, value in (serial.split | serial.ordinary).items():
            if x is not own:
                blocks[x] = self._matching_block(_wrapped(value), "map")
        for x in (*serial.captured, *serial.constants):
            blocks[x] = x if all(x.type.broadcastable) else self._matching_block(x, "map")
        # In d.map(lambda x: a * x), each rank multiplies only its own block by the scalar a, so the
        # gradient for a must be summed over the ranks. All such scalars share one exchange.
        scalars = [x for x in serial.captured if blocks[x] is x and is_float(x)]
        blocks.update(zip(scalars, replicate(scalars, group=self.partition.group), strict=True))
        return blocks

    def _with(self, others: Sequence[Any]) -> list[Any]:
        """Return this tensor and the other operands. A Python number stays one, for its dtype."""
        return [self, *(x if isinstance(x, int | float) else as_operand(x) for x in others)]

    def _combine(self, function: Callable[..., Any], *others: Any) -> "DistributedTensor":
        """Bring all operands into one layout, and apply an elementwise function to their blocks."""
        operands = self._with(others)
        lead = _leading(operands)
        if any(map(lead._is_broadcast_by, operands)):  # As in an outer product.
            return _by_rules(function, *operands)
        blocks = [x.local if x is lead else lead._matching_block(x, "arithmetic") for x in operands]
        return lead._with_block(function(*blocks))

    def _is_broadcast_by(self, other: Any) -> bool:
        """Whether another operand has more axes, or may be longer on an axis of length 1."""
        if isinstance(other, int | float):
            return False
        pairs = zip(reversed(self.shape), reversed(lengths(other)), strict=False)
        return other.ndim > self.ndim or any(known(a) == 1 and known(b) != 1 for a, b in pairs)

    def _matching_block(self, other: Any, role: str) -> Any:
        """Return the part of another operand that lines up with this rank's block.

        NumPy's broadcasting applies: axes line up from the right, and one of length 1 is not split.
        """
        if isinstance(other, int | float):
            return other
        pairs = enumerate(lengths(other), self.ndim - other.ndim)
        axes = [Axis.even(1) if known(n) == 1 else k for k, n in pairs]
        return reshard(other, self._layout.rearranged(axes), role)

    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, True)
    __pow__, __rpow__ = _arithmetic(operator.pow), _arithmetic(operator.pow, True)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv), _arithmetic(operator.truediv, True)
    __mod__, __rmod__ = _arithmetic(operator.mod), _arithmetic(operator.mod, True)
    __floordiv__ = _arithmetic(operator.floordiv)
    __rfloordiv__ = _arithmetic(operator.floordiv, True)
    __and__ = __rand__ = _arithmetic(operator.and_)
    __or__ = __ror__ = _arithmetic(operator.or_)
    __xor__ = __rxor__ = _arithmetic(operator.xor)
    __lt__, __le__ = _arithmetic(operator.lt), _arithmetic(operator.le)
    __gt__, __ge__ = _arithmetic(operator.gt), _arithmetic(operator.ge)

    def __bool__(self) -> bool:
        if self.dtype == "bool":  # Otherwise "if d > 0" would always hold.
            raise TypeError(f"{self} has no truth value while the graph is being built.")
        return True

    def __invert__(self) -> "DistributedTensor":
        return self._combine(operator.invert)

    def __neg__(self) -> "DistributedTensor":
        return self._combine(operator.neg)

    def __abs__(self) -> "DistributedTensor":
        return self._combine(operator.abs)

    def astype(self, dtype: Any) -> "DistributedTensor":
        """Convert the entries to another type."""
        return self._with_block(self.local.astype(dtype))

    def clip(self, low: Any, high: Any) -> "DistributedTensor":
        """Limit the entries to a range."""
        return self._combine(pt.clip, low, high)

    def __matmul__(self, other: Any) -> Any:
        return _by_rules(operator.matmul, self, as_operand(other))

    def __rmatmul__(self, other: Any) -> Any:
        return _by_rules(operator.matmul, as_operand(other), self)

    def dot(self, other: Any) -> Any:
        """Like NumPy's ``dot``. For the sum of the elementwise products, see :func:`dot`."""
        return _by_rules(pt.dot, self, as_operand(other))

    def __getitem__(self, index: Any) -> Any:
        return _by_rules(operator.getitem, self, index)

    def reshape(self, *shape: Any) -> Any:
        """Give the whole tensor another shape. Only entries that change their rank are sent."""
        # Both reshape(2, 3) and reshape((2, 3)) work.
        is_packed = len(shape) == 1 and (isinstance(shape[0], Sequence) or np.ndim(shape[0]) > 0)
        return _by_rules(pt.reshape, self, shape[0] if is_packed else shape)

    def flatten(self) -> "DistributedTensor":
        """Join all axes into one. The function :func:`flatten` keeps the first axis."""
        return self.reshape(-1)

    ravel = flatten

    def squeeze(self, axis: Any = None) -> Any:
        """Drop these axes of length 1, or all that are known to have that length."""
        return _by_rules(pt.squeeze, self, axis)

    def cumsum(self, axis: int | None = None) -> "DistributedTensor":
        """Return the running sums along an axis, or of the flattened tensor."""
        return _by_rules(pt.cumsum, self, axis)

    def cumprod(self, axis: int | None = None) -> "DistributedTensor":
        """Return the running products along an axis, or of the flattened tensor."""
        return _by_rules(pt.cumprod, self, axis)

    max, argmax = _reduction("max"), _reduction("argmax")
    min, argmin = _reduction("min"), _reduction("argmin")
    var, std = _reduction("var"), _reduction("std")
    any, all = _reduction("any"), _reduction("all")
    prod = _reduction("prod")

    def _first_copy(self) -> "DistributedTensor":
        """Return the tensor without further copies of its blocks. See ``Layout.first_copy``."""
        return DistributedTensor(*self._layout.first_copy(self.local))

    def _axes(self, axis: Any) -> tuple[int, ...]:
        """Return an ``axis`` argument as a tuple of non-negative axes. None means all of them."""
        return normalize_axis_tuple(range(self.ndim) if axis is None else axis, self.ndim)

    def _term_of_sum(self, axes: Sequence[int]) -> Variable:
        """Return this rank's term of a sum over some axes, padded with zeros to the sum's shape.

        One all-reduce completes it on any grid, together with the terms of tensors on other grids.
        The sharding rules need all operands on one mesh, and gather the kept axes in a further
        exchange for each that is split.
        """
        d = self._first_copy()
        term = d._layout.checked(d.local, d.local.sum(axes))
        kept = d._layout.rearranged([k for k in range(d.ndim) if k not in axes])
        if not kept.axes:
            return term
        return redistribute_locally(term, kept, Layout.replicated(d.partition, kept.lengths), "sum")

    def sum(self, axis: Any = None, *, keepdims: bool = False) -> Variable:
        """Return the sum over some axes or all, as a replicated ordinary tensor.

        A block that several ranks hold, as after :func:`broadcast`, counts once.
        """
        axes = self._axes(axis)
        total = all_reduce(self._term_of_sum(axes), replicated=True, group=self.partition.group)
        return pt.expand_dims(total, axes) if keepdims else total

    def mean(self, axis: Any = None, *, keepdims: bool = False) -> Variable:
        """Return the mean over some axes or all, as a replicated ordinary tensor."""
        if self.dtype == "float16":  # Its sum and its count would overflow above 65504.
            return self.astype("float32").mean(axis, keepdims=keepdims).astype(self.dtype)
        total = self.sum(axis, keepdims=keepdims)
        dtype = total.dtype if np.dtype(total.dtype).kind in "fc" else "float64"
        return total / pt.cast(math.prod(self.shape[k] for k in self._axes(axis)), dtype)

    def transpose(self, *axes: Any) -> "DistributedTensor":
        """Put the axes in this order, or reverse them. Nothing is sent."""
        given = np.ravel(axes).tolist()  # Both transpose(1, 0) and transpose((1, 0)) work.
        order = self._axes(given if given else range(self.ndim)[::-1])
        return DistributedTensor(self.local.transpose(order), self._layout.rearranged(order))

    @property
    def T(self) -> "DistributedTensor":
        """The tensor with its axes reversed."""
        return self.transpose()

    def swapaxes(self, first: int, second: int) -> "DistributedTensor":
        """Let two axes change places. Nothing is sent."""
        order = list(range(self.ndim))
        first, second = (normalize_axis_index(k, self.ndim) for k in (first, second))
        order[first], order[second] = second, first
        return self.transpose(order)

    def indices(self, axis: int) -> Variable:
        """Return the indices of the whole tensor that this rank's block covers on an axis."""
        return pt.as_tensor_variable(self._layout.indices(normalize_axis_index(axis, self.ndim)))

    def owner(self, point: Any) -> Any:
        """Return the rank that holds the entry at ``point``, which has an index for each axis.

        If several ranks hold copies, it is the first. It is symbolic if the shape or the point is.
        """
        point = list(point) if isinstance(point, Sequence | np.ndarray) else [point]
        if len(point) != self.ndim:
            raise ValueError(f"A point of {self} needs {self.ndim} indices, not {len(point)}.")
        layout = self._first_copy()._layout
        ranks: StaticOrSymbolic = layout.partition.ranks
        for k, (axis, at) in enumerate(zip(layout.axes, point, strict=True)):
            ranks = eval_or_apply(
                _extents.owner, ranks, axis.extents, as_length(at, "index"), settings=(k,)
            )
        return ranks[0] if isinstance(ranks, Variable) else int(ranks[0])


def _leading(operands: Sequence[Any]) -> DistributedTensor:
    """Return the distributed operand that is broadcast least, whose layout the result takes.

    It is the one with the most axes, and among those the first with the fewest axes of length 1.
    """
    distributed = [x for x in operands if isinstance(x, DistributedTensor)]
    return max(distributed, key=lambda x: (x.ndim, -x._static_shape.count(1)))


def as_length(value: Any, role: str) -> StaticOrSymbolic:
    """Return a user's length or index as an integer, or as an int64 scalar if it is symbolic."""
    if isinstance(value, Variable) and value.ndim == 0 and "int" in value.dtype:
        return int(value.data) if isinstance(value, Constant) else pt.cast(value, "int64")
    return integer(value, f"each {role}")


def as_distributed(d: Any, caller: str) -> DistributedTensor:
    """Return ``d``, after checking that it is distributed. ``caller`` is named in the error."""
    if not isinstance(d, DistributedTensor):
        raise TypeError(
            f"{caller} takes a distributed tensor, from split or from_block, not {d!r}."
        )
    return d


def as_operand(x: Any) -> Any:
    """Return ``x`` as a distributed tensor if it is one, and otherwise as an ordinary tensor.

    A shared variable that holds a block, such as a layer's parameter, stands for its whole tensor.
    """
    if layout := layout_of(x):
        return DistributedTensor(x, layout)
    return x if isinstance(x, DistributedTensor) else pt.as_tensor_variable(x)


@register_as_tensor(DistributedTensor)
def _refuse(d: DistributedTensor, *args: Any, **kwargs: Any) -> NoReturn:
    """Give a helpful error when a distributed tensor is passed to one of PyTensor's functions."""
    raise TypeError(f"{d} is no ordinary tensor. Use its map or its local, or assemble it.")


patch_operators(DistributedTensor)


def lengths(x: Any) -> Sequence[StaticOrSymbolic]:
    """Return the whole shape of a distributed or an ordinary tensor, static where it can be."""
    return x.shape if isinstance(x, DistributedTensor) else lengths_of(x)


def reshard(x: Any, target: Layout, role: str) -> Variable:
    """Return this rank's block of ``x`` in the layout ``target``, whose shape ``x`` must have.

    A distributed tensor is redistributed. An ordinary one must be replicated, and each rank cuts
    its block out of it. ``role`` names the operation in error messages.
    """
    wanted = target.lengths
    if x.ndim != len(wanted):
        raise ValueError(f"{role} needs a tensor of {len(wanted)} axes here, not of {x.ndim}.")
    checks = []
    for k, (has, needs) in enumerate(zip(lengths(x), wanted, strict=True)):
        if has is needs:
            continue
        message = f"{role}: a tensor has length {{}} on axis {k}, where {{}} is needed."
        check = eval_or_apply(_extents.same_length, has, needs, settings=(message,))
        if isinstance(check, Variable):  # Static lengths have been compared by now.
            checks.append(check)

    block = x.local if isinstance(x, DistributedTensor) else x
    if checks:
        block = after(block, *checks)
    if isinstance(x, DistributedTensor):
        return redistribute(block, x._layout, target, role)
    if not (isinstance(x, Constant) and x.ndim == 0):
        block = replicate(block, group=target.partition.group)
    if x.ndim == 0:
        return block
    return redistribute_locally(block, Layout.replicated(target.partition, wanted), target, role)


def from_stack(blocks: Variable, layout: Layout, count: StaticOrSymbolic) -> DistributedTensor:
    """Join ``count`` tensors of one layout on a new first axis, given their stacked blocks."""
    blocks = blocks if layout.partition.active else empty_slice(blocks)
    return DistributedTensor(
        blocks, layout.rearranged([Axis.even(count), *range(len(layout.axes))])
    )


def stack_of(d: DistributedTensor) -> Variable:
    """Undo ``from_stack``. A rank that is not on the grid gets an empty block for each tensor."""
    return d.local if d.partition.active else d.local.reshape((d.shape[0], *[0] * (d.ndim - 1)))


def split(x: Any, partition: Partition) -> DistributedTensor:
    """Distribute a replicated tensor, of which each rank keeps one block.

    Each axis is split as ``numpy.array_split`` does. The gradient for ``x`` is the whole one, on
    every rank.

    Examples
    --------
    >>> from platoon_ops import parallel as par
    >>> x = np.arange(6).reshape(2, 3)
    >>> columns = par.split(x, par.Partition((1, 2)))
    >>> columns.local.eval()  # rank 1 has the last column
    array([[0, 1],
           [3, 4]])
    """
    if isinstance(x, DistributedTensor):
        raise TypeError(f"{x} is split already. Use repartition.")
    x = pt.as_tensor_variable(x)
    layout = Layout.even(as_partition(partition), lengths_of(x))
    block = replicate(x, group=partition.group)
    whole = Layout.replicated(partition, layout.lengths)
    return DistributedTensor(redistribute_locally(block, whole, layout, "split"), layout)


def assemble(d: DistributedTensor) -> Variable:
    """Gather a distributed tensor into a replicated ordinary one. This undoes :func:`split`.

    Examples
    --------
    >>> from platoon_ops import parallel as par
    >>> d = par.split(np.arange(4), par.Partition(2))
    >>> par.assemble(10 * d).eval()
    array([ 0, 10, 20, 30])
    """
    d = as_distributed(d, "assemble")._first_copy()
    whole = Layout.replicated(d.partition, d._layout.lengths)
    return redistribute(d.local, d._layout, whole, "assemble", replicated=True)


def from_block(local: Any, partition: Partition, shape: Any = None) -> DistributedTensor:
    """Make a distributed tensor out of a block from each rank.

    Parameters
    ----------
    local : tensor
        This rank's block. On a rank that is not on the grid, only its dtype and its number of axes
        matter.
    partition : Partition
    shape : tuple, optional
        The whole tensor's shape. The blocks must then be those of :meth:`Partition.block`. Without
        it the blocks may be unbalanced, and the ranks exchange their shapes on every call. JAX
        needs the shape.

    Examples
    --------
    >>> from platoon_ops import parallel as par
    >>> partition = par.Partition(2)
    >>> block = np.full(1 + 2 * partition.rank, partition.rank)  # [0] and [1, 1, 1]
    >>> par.assemble(par.from_block(block, partition)).eval()
    array([0, 1, 1, 1])
    """
    local = pt.as_tensor_variable(local)
    as_partition(partition)._check_fit(local.type.shape)
    MEANT_TO_DIFFER.add(local)
    if not partition.active:
        local = empty_slice(local)
    if shape is not None:
        return DistributedTensor(
            local, Layout.even(partition, [as_length(n, "length") for n in shape])
        )
    exchange = Exchange(
        Kind.ALL_GATHER,
        ranks=partition.group.ranks,
        purpose=Purpose.SHAPES,
        label="from_block [shapes]",
        where=source_line(),
    )
    shapes = AllGather.of(exchange).build(local.shape)
    axes = []
    for k, count in enumerate(partition.shape):
        holders = np.take(partition.ranks, ranks_at(partition._as_mesh(), (k,)))
        length, extents = eval_or_apply(_extents.of_blocks, shapes, holders, settings=(k,))
        axes.append(Axis(length, extents, balanced=count == 1))
    return DistributedTensor(tie(local, shapes), Layout.of(partition, axes))
