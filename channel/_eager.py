"""The Worker's eager exchanges, which communicate arrays at once, outside any graph.

Each method checks its arguments into an ``Exchange``, converts its arrays to NumPy's or CuPy's,
runs the exchange, and converts the results back to the caller's kind of array.

All that can reject a collective's arguments comes before its first communication, in a ``try`` that
announces the rejection to the group. The other ranks then raise too, and all stay in step.
"""

import functools
import importlib
import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from channel._core.abi import ANYONE, Phase
from channel._core.errors import PlatoonError
from channel._core.exchange import Exchange, Purpose
from channel._core.frames import Route
from channel._core.group import Group
from channel._core.kinds import Flow, Kind
from channel._core.util import even_sizes, is_list
from channel._devices.arrays import cupy, give_back, is_on_gpu, take_in, writable_view
from channel._diagnostics.events import install_event_handler
from channel._diagnostics.labels import AxisLabels, labels_of, run_with_labels
from channel._diagnostics.rejection import announce_rejection
from channel._diagnostics.replica_check import compare_replicas
from channel._replay import replayed
from channel._runtime.callsites import CallSite
from channel._runtime.dispatch import run_collective, run_message

install_event_handler()

Arrays = Any  #: An array, or a list or tuple of arrays.


@functools.lru_cache(maxsize=256)
def _site_for(exchange: Exchange, where: str) -> CallSite:
    """Cache call sites. ``where`` is part of the key because exchanges compare equal without it."""
    return CallSite(exchange)


def _site(exchange: Exchange) -> CallSite:
    """Return the call site, which holds the runtime's state for an exchange.

    A non-blocking exchange keeps its request there, so each one gets a new call site.
    """
    return CallSite(exchange) if exchange.started else _site_for(exchange, exchange.where)


def _checked(
    kind: Kind,
    group: Group | None,
    name: str | None,
    started: bool,
    op: str = "sum",
    **root: int,
) -> Exchange:
    """Check the arguments that describe a collective."""
    try:
        return Exchange.checked(kind, op=op, group=group, name=name, started=started, **root)
    except Exception as error:
        if group is None or isinstance(group, Group):  # Otherwise there is no knowing whom to tell.
            announce_rejection(None if group is None else group.ranks, started, error)
        raise


def _reject(exchange: Exchange, error: Exception) -> None:
    announce_rejection(exchange.ranks, exchange.started, error)


def _as_arrays(exchange: Exchange, x: Arrays) -> list[np.ndarray]:
    """Convert an array or a list to a list of arrays, with the dtypes in which they travel.

    They are all CuPy's if any is on a GPU, and otherwise all NumPy's.
    """
    items = x if is_list(x) else [x]
    if any(hasattr(item, "filled") for item in items):
        raise TypeError(f"{exchange}: a masked array would lose its mask. Pass array.filled(...).")
    arrays = list(map(take_in, items))
    if any(map(is_on_gpu, arrays)):
        arrays = list(map(cupy().asarray, arrays))
    return [item.astype(exchange.result_dtype(item.dtype), copy=False) for item in arrays]


def _like(x: Arrays, results: list[np.ndarray]) -> Arrays:
    """Return results in the form of ``x``: a list or one array, of the same library and device."""
    return list(map(give_back, results, x)) if is_list(x) else give_back(results[0], x)


def _cuda() -> Any:
    """Import the GPU transports, which only programs with arrays on a GPU need."""
    return importlib.import_module("channel._gpu.execution")


class Handle:
    """A non-blocking exchange that is under way. The ``start_`` methods return one."""

    def __init__(self, exchange: Exchange, finish: Callable[[], Arrays]) -> None:
        self._exchange = exchange
        self._finish: Callable[[], Arrays] | None = finish

    def wait(self) -> Arrays:
        """Wait for the exchange and return its result. A handle can be waited for once."""
        finish = self._finish
        if finish is None:
            raise PlatoonError(f"{self._exchange} has already been waited for.")
        self._finish = None
        return finish()


def _launch(
    exchange: Exchange,
    arrays: list[np.ndarray],
    deliver: Callable[[list[np.ndarray]], Arrays],
    sizes: Sequence[np.ndarray] | None = None,
    out: list[np.ndarray] | None = None,
    labels: Sequence[AxisLabels] = (),
) -> Any:
    """Run a collective and return ``deliver(results)``, or start it and return a Handle for that.

    ``sizes`` has, for each array, the rows of each rank's block. ``out`` has host arrays to write
    the results to, or for arrays on a GPU is ``arrays`` itself if they may be overwritten.
    """

    def run(site: CallSite, phase: Phase = Phase.WHOLE) -> list[Any]:
        if arrays and is_on_gpu(arrays[0]):
            return _cuda().run_gpu_collective(site, arrays, sizes, phase, overwrites=out is arrays)
        return run_collective(site, arrays, sizes, out, phase)

    def start(site: CallSite) -> Handle:
        run(site, Phase.START)
        return Handle(exchange, lambda: deliver(run(site, Phase.WAIT)))

    if exchange.started:
        return run_with_labels(_site(exchange), labels, start)
    return deliver(run_with_labels(_site(exchange), labels, run))


def _exchange_metadata(
    exchange: Exchange, kind: Kind, purpose: Purpose, numbers: Sequence[int]
) -> np.ndarray:
    """Run the small collective of lengths or shapes that an exchange needs first."""
    helper = exchange.metadata_exchange(kind, purpose)
    result = _launch(helper, [np.array(numbers, np.int64)], lambda results: results[0])
    return result.wait() if helper.started else result


def _axis_first(
    exchange: Exchange, x: Arrays, axis: Any
) -> tuple[list[np.ndarray], Callable[[list[np.ndarray]], Arrays]]:
    """The arrays with ``axis`` moved to the front, and the function that moves it back."""
    arrays = _as_arrays(exchange, x)
    axes = [exchange.check_axis(axis, item.ndim) for item in arrays]

    def restore(results: list[np.ndarray]) -> Arrays:
        return _like(x, [np.moveaxis(item, 0, k) for item, k in zip(results, axes, strict=True)])

    return [np.moveaxis(item, k, 0) for item, k in zip(arrays, axes, strict=True)], restore


def _collective(exchange: Exchange, x: Arrays, axis: Any = None, sizes: Any = None) -> Any:
    """Run a collective on the user's arrays: on whole rows, or on blocks along ``axis``.

    Without ``sizes``, a gather first all-gathers the blocks' lengths, and a scatter broadcasts the
    root's lengths and divides them evenly.
    """
    try:
        if axis is None:
            arrays = _as_arrays(exchange, x)
            if sizes is not None:
                raise ValueError(f"{exchange}: sizes needs an axis to split.")
            exchange.check_rows(item.ndim for item in arrays)
        else:
            arrays, restore = _axis_first(exchange, x, axis)
            if sizes is not None:
                sizes = exchange.check_sizes(sizes)
        labels = labels_of(exchange, x, axis)
    except Exception as error:
        _reject(exchange, error)
        raise
    if axis is None:
        return _launch(exchange, arrays, lambda results: _like(x, results), labels=labels)
    lengths = [len(item) for item in arrays]
    if sizes is not None:
        rows = [sizes] * len(arrays)
    elif exchange.collective.joins:
        rows = list(_exchange_metadata(exchange, Kind.ALL_GATHER, Purpose.LENGTHS, lengths).T)
    else:
        if exchange.collective.flow == Flow.ROOT_TO_ALL:
            root_lengths = _exchange_metadata(exchange, Kind.BROADCAST, Purpose.LENGTHS, lengths)
            lengths = root_lengths.tolist()
        rows = [even_sizes(length, _site(exchange).size) for length in lengths]
    return _launch(exchange, arrays, restore, rows, labels=labels)


def _uneven_all_to_all(exchange: Exchange, x: Arrays, axis: Any, sizes: Any) -> Any:
    """The transports take the whole matrix of lengths, so each rank's row is gathered first."""
    site = _site(exchange)
    try:
        arrays, restore = _axis_first(exchange, x, axis)
        if sizes is None:
            sizes = even_sizes(len(arrays[0]) if arrays else 0, site.size)
        matrix = exchange.check_size_matrix(sizes)
        labels = labels_of(exchange, x, axis)
    except Exception as error:
        _reject(exchange, error)
        raise
    if matrix.ndim == 1:
        matrix = _exchange_metadata(exchange, Kind.ALL_GATHER, Purpose.LENGTHS, matrix.tolist())

    def deliver(results: list[np.ndarray]) -> tuple[Arrays, np.ndarray]:
        return restore(results), matrix[:, site.rank].copy()

    return _launch(exchange, arrays, deliver, [matrix.ravel()] * len(arrays), labels=labels)


def _as_targets(exchange: Exchange, arrays: list[np.ndarray], dest: Arrays) -> list[Any]:
    """Convert ``dest`` to a list of arrays that can take the results for ``arrays``."""
    targets = list(dest) if is_list(dest) else [dest]
    if len(targets) != len(arrays):
        raise ValueError(f"{exchange}: {len(arrays)} array(s) in src, but {len(targets)} in dest.")
    views = list(map(writable_view, targets))
    targets = [t if view is None else view for t, view in zip(targets, views, strict=True)]
    for x, target in zip(arrays, targets, strict=True):
        if target.dtype != x.dtype:
            raise TypeError(f"{exchange}: dest must be a {x.dtype} array, not {target.dtype}.")
        if target.shape != x.shape or (
            isinstance(target, np.ndarray) and not target.flags.writeable
        ):
            raise ValueError(f"{exchange}: dest must be writable and have the shape {x.shape}.")
    return targets


def _all_reduce_into(exchange: Exchange, src: Arrays, dest: Arrays) -> Any:
    """Run an all-reduce that writes to ``dest``: directly where that is safe, or else by a copy."""
    try:
        arrays = _as_arrays(exchange, src)
        targets = _as_targets(exchange, arrays, dest)
        labels = labels_of(exchange, src)
    except Exception as error:
        _reject(exchange, error)
        raise

    def deliver(results: list[Any]) -> None:
        for target, result in zip(targets, results, strict=True):
            if is_on_gpu(result) != is_on_gpu(target):
                result = result.get() if is_on_gpu(result) else cupy().asarray(result)
            if result is not target:
                target[...] = result
        if any(map(is_on_gpu, targets)):  # Another library reads them on a stream of its own.
            cupy().cuda.get_current_stream().synchronize()

    on_host = all(isinstance(x, np.ndarray) for x in (*arrays, *targets))
    out = _safe_outputs(arrays, targets) if on_host else None
    if len(arrays) == 1 and is_on_gpu(arrays[0]) and targets[0] is arrays[0]:
        out = arrays
    return _launch(exchange, arrays, deliver, out=out, labels=labels)


def _safe_outputs(arrays: list[np.ndarray], targets: list[np.ndarray]) -> list[np.ndarray]:
    """Choose the array that the transport writes each result to.

    That is the target itself if it is contiguous and overlaps no other target and no input, except
    by being its own input. Otherwise it is a new array, which is copied to the target afterwards.
    """
    inputs = [x for x, target in zip(arrays, targets, strict=True) if x is not target]
    shared = _overlapping([*targets, *inputs])
    return [
        target if target.flags.c_contiguous and index not in shared else np.empty(x.shape, x.dtype)
        for index, (x, target) in enumerate(zip(arrays, targets, strict=True))
    ]


def _span(x: np.ndarray) -> tuple[int, int]:
    """NumPy's ``byte_bounds``, which moved in NumPy 2, while pygpu needs NumPy 1."""
    start = x.ctypes.data
    if not x.size:
        return start, start
    reaches = [(length - 1) * stride for length, stride in zip(x.shape, x.strides, strict=True)]
    below, above = sum(n for n in reaches if n < 0), sum(n for n in reaches if n > 0)
    return start + below, start + above + x.itemsize


def _overlapping(arrays: list[np.ndarray]) -> set[int]:
    """The indices of the arrays whose span of memory meets that of another."""
    if len(arrays) <= 2:  # The usual case, for which finding the bounds would take far longer.
        return {0, 1} if len(arrays) == 2 and np.may_share_memory(arrays[0], arrays[1]) else set()
    shared = set()
    furthest_end = furthest = 0
    for (start, end), index in sorted((_span(x), index) for index, x in enumerate(arrays)):
        if start < furthest_end:
            shared |= {index, furthest}
        if end > furthest_end:
            furthest_end, furthest = end, index
    return shared


_START_DOCSTRING = """Start :meth:`{name}` without blocking, and return a handle for :meth:`wait`.

It takes the same arguments as :meth:`{name}`.

Examples
--------
>>> from channel import Worker
>>> worker = Worker()
>>> handle = worker.start_{name}(np.array([1, 2]))  # Both ranks have these values.
>>> worker.wait(handle).tolist()
{result}
"""


def _nonblocking_form(method: Callable[..., Any], example_result: object) -> Callable[..., Handle]:
    """Make the ``start_`` form of a collective method.

    ``example_result`` goes into its docstring. It is what rank 0 of two gets if both pass
    ``[1, 2]``.
    """

    method = inspect.unwrap(method)  # A start is never replayed.

    def start(self: Any, *args: Any, **kwargs: Any) -> Handle:
        return method(self, *args, **kwargs, _started=True)

    start.__name__ = f"start_{method.__name__}"
    start.__doc__ = _START_DOCSTRING.format(name=method.__name__, result=example_result)
    return start


class EagerExchanges:
    """The methods of the Worker that exchange arrays.

    They compute what the graph ops of the same names do. The private argument ``_started`` is how
    the ``start_`` forms call them.
    """

    @replayed
    def all_reduce(
        self,
        src: Arrays,
        op: str = "sum",
        dest: Arrays = None,
        *,
        group: Group | None = None,
        name: str | None = None,
        _started: bool = False,
    ) -> Any:
        """Reduce ``src`` over the ranks. Every rank gets the same result, bit for bit.

        Parameters
        ----------
        src : array or list of arrays
            This rank's contribution. A list goes in one exchange, and gives a list.
        op : {"sum", "mean", "prod", "max", "min"}
            How the ranks' values are combined, entry by entry.
        dest : array or list of arrays, optional
            Write the result here, and return None. It may be ``src`` itself.
        group : Group, optional
            The ranks that take part; by default, all. Roots, sources and destinations count within
            it.
        name : str, optional
            Shows in errors and counters, and must be the same on all ranks that take part.

        Examples
        --------
        >>> from channel import Worker
        >>> worker = Worker()
        >>> x = np.array([1, 2]) + 10 * worker.global_rank
        >>> worker.all_reduce(x)
        array([12, 14])
        >>> worker.all_reduce(x, "max", dest=x)
        >>> x
        array([11, 12])
        """
        exchange = _checked(Kind.ALL_REDUCE, group, name, _started, op=op)
        return _collective(exchange, src) if dest is None else _all_reduce_into(exchange, src, dest)

    @replayed
    def reduce(
        self,
        x: Arrays,
        op: str = "sum",
        root: int = 0,
        *,
        group: Group | None = None,
        name: str | None = None,
        _started: bool = False,
    ) -> Any:
        """Reduce ``x`` over the ranks onto the root. The other ranks get zeros of that shape.

        Parameters
        ----------
        x : array or list of arrays
            This rank's contribution. A list goes in one exchange, and gives a list.
        op : {"sum", "mean", "prod", "max", "min"}
            How the ranks' values are combined, entry by entry.
        root : int
            The rank that gets the result.
        group : Group, optional
            The ranks that take part; by default, all. Roots, sources and destinations count within
            it.
        name : str, optional
            Shows in errors and counters, and must be the same on all ranks that take part.

        Examples
        --------
        >>> from channel import Worker
        >>> worker = Worker()
        >>> x = np.array([1, 2]) + 10 * worker.global_rank
        >>> worker.reduce(x, "sum", root=0)
        array([12, 14])
        """
        exchange = _checked(Kind.REDUCE, group, name, _started, op=op, root=root)
        return _collective(exchange, x)

    @replayed
    def broadcast(
        self,
        x: Arrays,
        root: int = 0,
        *,
        dynamic_shape: bool = False,
        group: Group | None = None,
        name: str | None = None,
        _started: bool = False,
    ) -> Any:
        """Return the root's ``x`` on every rank.

        Parameters
        ----------
        x : array or list of arrays
            Only the root's values are used. On the other ranks it gives the dtype and the shape.
        root : int
            The rank that sends.
        dynamic_shape : bool
            Take the shape from the sender. The dtype and the number of dimensions must still agree.
        group : Group, optional
            The ranks that take part; by default, all. Roots, sources and destinations count within
            it.
        name : str, optional
            Shows in errors and counters, and must be the same on all ranks that take part.

        Examples
        --------
        >>> from channel import Worker
        >>> worker = Worker()
        >>> x = np.array([1, 2]) + 10 * worker.global_rank
        >>> worker.broadcast(x, root=1)
        array([11, 12])
        """
        exchange = _checked(Kind.BROADCAST, group, name, _started, root=root)
        if dynamic_shape:
            try:
                arrays = _as_arrays(exchange, x)
            except Exception as error:
                _reject(exchange, error)
                raise
            dims = [n for item in arrays for n in item.shape]
            root_dims = _exchange_metadata(exchange, Kind.BROADCAST, Purpose.SHAPES, dims)
            lengths = iter(root_dims.tolist())
            for index, item in enumerate(arrays):
                shape = tuple(next(lengths) for _ in item.shape)
                if shape != item.shape:
                    arrays[index] = np.empty_like(item, shape=shape)
            x = _like(x, arrays)
        return _collective(exchange, x)

    @replayed
    def gather(
        self,
        x: Arrays,
        root: int = 0,
        axis: int | None = None,
        *,
        sizes: Sequence[int] | None = None,
        group: Group | None = None,
        name: str | None = None,
        _started: bool = False,
    ) -> Any:
        """Collect all ranks' ``x`` on the root. On the other ranks the result has length 0.

        Parameters
        ----------
        x : array or list of arrays
            This rank's contribution. A list goes in one exchange, and gives a list.
        root : int
            The rank that gets the result.
        axis : int, optional
            Concatenate along this axis, on which the ranks' lengths may differ. By default the
            arrays are stacked on a new first axis.
        sizes : sequence of int, optional
            All ranks' lengths along ``axis``. It saves exchanging them.
        group : Group, optional
            The ranks that take part; by default, all. Roots, sources and destinations count within
            it.
        name : str, optional
            Shows in errors and counters, and must be the same on all ranks that take part.

        Examples
        --------
        >>> from channel import Worker
        >>> worker = Worker()
        >>> x = np.array([1, 2]) + 10 * worker.global_rank
        >>> worker.gather(x, root=0)
        array([[ 1,  2],
               [11, 12]])
        """
        exchange = _checked(Kind.GATHER, group, name, _started, root=root)
        return _collective(exchange, x, axis, sizes)

    @replayed
    def all_gather(
        self,
        x: Arrays,
        axis: int | None = None,
        *,
        sizes: Sequence[int] | None = None,
        group: Group | None = None,
        name: str | None = None,
        _started: bool = False,
    ) -> Any:
        """Collect all ranks' ``x`` on every rank.

        Parameters
        ----------
        x : array or list of arrays
            This rank's contribution. A list goes in one exchange, and gives a list.
        axis : int, optional
            Concatenate along this axis, on which the ranks' lengths may differ. By default the
            arrays are stacked on a new first axis.
        sizes : sequence of int, optional
            All ranks' lengths along ``axis``. It saves exchanging them.
        group : Group, optional
            The ranks that take part; by default, all. Roots, sources and destinations count within
            it.
        name : str, optional
            Shows in errors and counters, and must be the same on all ranks that take part.

        Examples
        --------
        >>> from channel import Worker
        >>> worker = Worker()
        >>> worker.all_gather(np.arange(worker.global_rank + 2), axis=0)
        array([0, 1, 0, 1, 2])
        """
        exchange = _checked(Kind.ALL_GATHER, group, name, _started)
        return _collective(exchange, x, axis, sizes)

    @replayed
    def scatter(
        self,
        x: Arrays,
        root: int = 0,
        axis: int | None = None,
        *,
        sizes: Sequence[int] | None = None,
        group: Group | None = None,
        name: str | None = None,
        _started: bool = False,
    ) -> Any:
        """Split the root's ``x``, and return row or block r on rank r.

        Parameters
        ----------
        x : array or list of arrays
            Only the root's values are used. On the other ranks it gives the dtype and the shape,
            apart from the length along ``axis``.
        root : int
            The rank whose ``x`` is split.
        axis : int, optional
            Split along this axis into blocks. By default the first axis has one row for each rank,
            and the result lacks that axis.
        sizes : sequence of int, optional
            The blocks' lengths along ``axis``, the same on all ranks. The default is that of
            ``numpy.array_split``.
        group : Group, optional
            The ranks that take part; by default, all. Roots, sources and destinations count within
            it.
        name : str, optional
            Shows in errors and counters, and must be the same on all ranks that take part.

        Examples
        --------
        >>> from channel import Worker
        >>> worker = Worker()
        >>> worker.scatter(np.arange(5), root=0, axis=0)  # Rank 1 gets [3, 4].
        array([0, 1, 2])
        """
        exchange = _checked(Kind.SCATTER, group, name, _started, root=root)
        return _collective(exchange, x, axis, sizes)

    @replayed
    def reduce_scatter(
        self,
        x: Arrays,
        op: str = "sum",
        axis: int | None = None,
        *,
        sizes: Sequence[int] | None = None,
        group: Group | None = None,
        name: str | None = None,
        _started: bool = False,
    ) -> Any:
        """Reduce ``x`` over the ranks, and return row or block r of the result on rank r.

        Parameters
        ----------
        x : array or list of arrays
            This rank's contribution. A list goes in one exchange, and gives a list.
        op : {"sum", "mean", "prod", "max", "min"}
            How the ranks' values are combined, entry by entry.
        axis : int, optional
            Split along this axis into blocks. By default the first axis has one row for each rank,
            and the result lacks that axis.
        sizes : sequence of int, optional
            The blocks' lengths along ``axis``, the same on all ranks. The default is that of
            ``numpy.array_split``.
        group : Group, optional
            The ranks that take part; by default, all. Roots, sources and destinations count within
            it.
        name : str, optional
            Shows in errors and counters, and must be the same on all ranks that take part.

        Examples
        --------
        >>> from channel import Worker
        >>> worker = Worker()
        >>> worker.reduce_scatter(np.arange(4), "sum", axis=0)  # Rank 1 gets [4, 6].
        array([0, 2])
        """
        exchange = _checked(Kind.REDUCE_SCATTER, group, name, _started, op=op)
        return _collective(exchange, x, axis, sizes)

    @replayed
    def all_to_all(
        self,
        x: Arrays,
        axis: int | None = None,
        *,
        sizes: Any = None,
        group: Group | None = None,
        name: str | None = None,
        _started: bool = False,
    ) -> Any:
        """Send row or block r of ``x`` to rank r, and join what comes from all ranks.

        With ``axis``, it returns a pair: the result, and the length of the block from each rank.

        Parameters
        ----------
        x : array or list of arrays
            This rank's contribution. A list goes in one exchange, and gives a list.
        axis : int, optional
            Split and join along this axis, in blocks of any lengths. By default the first axis has
            one row for each rank.
        sizes : sequence of int or matrix of int, optional
            How long a block this rank sends to each rank; by default, ``numpy.array_split``'s
            lengths. A matrix with a row for each sender, the same on all ranks, saves exchanging
            them.
        group : Group, optional
            The ranks that take part; by default, all. Roots, sources and destinations count within
            it.
        name : str, optional
            Shows in errors and counters, and must be the same on all ranks that take part.

        Examples
        --------
        >>> from channel import Worker
        >>> worker = Worker()
        >>> tokens = 10 * worker.global_rank + np.arange(3)
        >>> worker.all_to_all(tokens, axis=0, sizes=[[1, 2], [3, 0]][worker.global_rank])
        (array([ 0, 10, 11, 12]), array([1, 3]))
        """
        exchange = _checked(Kind.ALL_TO_ALL, group, name, _started)
        if axis is None:
            return _collective(exchange, x, axis, sizes)
        return _uneven_all_to_all(exchange, x, axis, sizes)

    @replayed
    def prefix(
        self,
        x: Arrays,
        op: str = "sum",
        exclusive: bool = False,
        *,
        group: Group | None = None,
        name: str | None = None,
        _started: bool = False,
    ) -> Any:
        """Reduce over the ranks up to this one, as MPI's Scan and Exscan do.

        Parameters
        ----------
        x : array or list of arrays
            This rank's contribution. A list goes in one exchange, and gives a list.
        op : {"sum", "mean", "prod", "max", "min"}
            How the ranks' values are combined, entry by entry.
        exclusive : bool
            Leave out this rank's own ``x``. :func:`platoon_ops.prefix` says what the first rank
            then gets.
        group : Group, optional
            The ranks that take part; by default, all. Roots, sources and destinations count within
            it.
        name : str, optional
            Shows in errors and counters, and must be the same on all ranks that take part.

        Examples
        --------
        >>> from channel import Worker
        >>> worker = Worker()
        >>> rows = [3, 4][worker.global_rank]
        >>> first_row = worker.prefix(rows, exclusive=True)
        >>> worker.all_gather(first_row)
        array([0, 3])
        """
        kind = Kind.EXCLUSIVE_PREFIX if exclusive else Kind.PREFIX
        return _collective(_checked(kind, group, name, _started, op=op), x)

    @replayed
    def barrier(
        self,
        x: Any = None,
        *,
        group: Group | None = None,
        name: str | None = None,
        _started: bool = False,
    ) -> Any:
        """Wait until all ranks have called this, and return ``x``.

        Parameters
        ----------
        x : object, optional
            Any value. It is not sent.
        group : Group, optional
            The ranks that take part; by default, all. Roots, sources and destinations count within
            it.
        name : str, optional
            Shows in errors and counters, and must be the same on all ranks that take part.

        Examples
        --------
        >>> from channel import Worker
        >>> worker = Worker()
        >>> worker.barrier("all are here")
        'all are here'
        """
        exchange = _checked(Kind.BARRIER, group, name, _started)
        return _launch(exchange, [], lambda _: x)

    start_all_reduce = _nonblocking_form(all_reduce, example_result=[2, 4])
    start_reduce = _nonblocking_form(reduce, example_result=[2, 4])
    start_broadcast = _nonblocking_form(broadcast, example_result=[1, 2])
    start_gather = _nonblocking_form(gather, example_result=[[1, 2], [1, 2]])
    start_all_gather = _nonblocking_form(all_gather, example_result=[[1, 2], [1, 2]])
    start_scatter = _nonblocking_form(scatter, example_result=1)
    start_reduce_scatter = _nonblocking_form(reduce_scatter, example_result=2)
    start_all_to_all = _nonblocking_form(all_to_all, example_result=[1, 1])
    start_prefix = _nonblocking_form(prefix, example_result=[1, 2])
    start_barrier = _nonblocking_form(barrier, example_result=[1, 2])

    def wait(self, handle: Handle) -> Any:
        """Wait for a non-blocking collective to finish, and return its result.

        Parameters
        ----------
        handle : Handle
            What a ``start_`` method returned. Each handle can be waited for once.

        Examples
        --------
        >>> from channel import Worker
        >>> worker = Worker()
        >>> handle = worker.start_all_reduce(np.ones(2))
        >>> local = np.arange(2)  # This runs while the exchange is under way.
        >>> worker.wait(handle) + local
        array([2., 3.])
        """
        if not isinstance(handle, Handle):
            raise TypeError(f"wait takes the handle of an eager start, not {handle!r}.")
        return handle.wait()

    @replayed
    def send(
        self,
        x: Arrays,
        dest: int,
        tag: int = 0,
        *,
        dynamic_shape: bool = False,
        group: Group | None = None,
        name: str | None = None,
    ) -> Any:
        """Send ``x`` to ``dest``, and return ``x``. This never waits for the receiver.

        Parameters
        ----------
        x : array or list of arrays
            A list goes as one message.
        dest : int
            The rank that receives.
        tag : int
            A message matches only a receive with the same tag. Messages keep their order for each
            group, source and tag.
        dynamic_shape : bool
            Has no effect here, since the shape always travels with the message.
        group : Group, optional
            The ranks that take part; by default, all. Roots, sources and destinations count within
            it.
        name : str, optional
            Shows in errors and counters, and must be the same on all ranks that take part.

        Examples
        --------
        >>> from channel import Worker
        >>> worker = Worker()
        >>> other = 1 - worker.global_rank
        >>> x = np.array([1, 2]) + 10 * worker.global_rank
        >>> worker.send(x, dest=other)
        array([1, 2])
        >>> worker.recv(x, source=other)
        array([11, 12])
        """
        exchange = Exchange.checked(Kind.MESSAGE, dest=dest, tag=tag, group=group, name=name)
        _message(exchange, x, receives=False)
        return x

    @replayed
    def recv(
        self,
        like: Arrays,
        source: int | None,
        tag: int = 0,
        *,
        dynamic_shape: bool = False,
        group: Group | None = None,
        name: str | None = None,
    ) -> Any:
        """Wait for a message from ``source``, and return it.

        Parameters
        ----------
        like : array or list of arrays
            Gives the dtype and the shape. It is neither read nor written.
        source : int or None
            The rank that sends. With None, take any rank's message and return ``(message,
            sender)``.
        tag : int
            A message matches only a receive with the same tag. Messages keep their order for each
            group, source and tag.
        dynamic_shape : bool
            Take the shape from the sender. The dtype and the number of dimensions must still agree.
        group : Group, optional
            The ranks that take part; by default, all. Roots, sources and destinations count within
            it.
        name : str, optional
            Shows in errors and counters, and must be the same on all ranks that take part.

        Examples
        --------
        >>> from channel import Worker
        >>> worker = Worker()
        >>> if worker.global_rank == 0:
        ...     print(worker.recv(np.zeros(2), source=None))
        ... else:
        ...     worker.send(np.array([3.0, 4.0]), dest=0)
        (array([3., 4.]), 1)
        """
        exchange = Exchange.message(source=source, tag=tag, group=group, name=name)
        if source is None:
            exchange = replace(exchange, source=ANYONE)
        result, sender = _message(exchange, like, receives=True, dynamic=dynamic_shape)
        return (result, sender) if source is None else result

    @replayed
    def sendrecv(
        self,
        x: Arrays,
        dest: int | None,
        source: int | None,
        tag: int = 0,
        *,
        dynamic_shape: bool = False,
        group: Group | None = None,
        name: str | None = None,
    ) -> Any:
        """Send ``x`` to ``dest``, and return what ``source`` sent.

        Parameters
        ----------
        x : array or list of arrays
            What to send. It also gives the dtype and the shape of the result.
        dest : int or None
            The rank to send to. With None, nothing is sent.
        source : int or None
            The rank to receive from. With None, nothing is received and the result is zeros.
        tag : int
            A message matches only a receive with the same tag. Messages keep their order for each
            group, source and tag.
        dynamic_shape : bool
            Take the shape from the sender. The dtype and the number of dimensions must still agree.
        group : Group, optional
            The ranks that take part; by default, all. Roots, sources and destinations count within
            it.
        name : str, optional
            Shows in errors and counters, and must be the same on all ranks that take part.

        Examples
        --------
        >>> from channel import Worker
        >>> worker = Worker()
        >>> other = 1 - worker.global_rank
        >>> x = np.array([1, 2]) + 10 * worker.global_rank
        >>> worker.sendrecv(x, dest=other, source=other)
        array([11, 12])
        """
        exchange = Exchange.message(dest=dest, source=source, tag=tag, group=group, name=name)
        return _message(exchange, x, receives=True, dynamic=dynamic_shape)[0]

    def assert_replicated(
        self, values: Any, *, group: Group | None = None, name: str | None = None
    ) -> None:
        """Raise a PlatoonError on every rank unless all hold the same values, to rounding.

        Parameters
        ----------
        values : array or shared variable, or a list or dict of them
            The values to compare, such as a model's parameters.
        group : Group, optional
            The ranks that take part; by default, all. Roots, sources and destinations count within
            it.
        name : str, optional
            Shows in errors and counters, and must be the same on all ranks that take part.

        Examples
        --------
        >>> from channel import Worker
        >>> worker = Worker()
        >>> worker.assert_replicated(np.ones(3))
        >>> worker.assert_replicated(np.full(3, worker.global_rank))
        Traceback (most recent call last):
            ...
        channel.PlatoonError: assert_replicated at ...: value 0 ...
        """
        exchange = _checked(Kind.REPLICATE, group, name, started=False)
        label = f"assert_replicated({name})" if name else "assert_replicated"
        exchange = replace(exchange, label=label)
        try:
            if isinstance(values, dict):
                values = [values[key] for key in sorted(values)]
            items = values if isinstance(values, list | tuple) else [values]
            arrays = [take_in(v.get_value() if hasattr(v, "get_value") else v) for v in items]
            arrays = _as_arrays(exchange, [x.get() if is_on_gpu(x) else x for x in arrays])
            labels = [
                replace(each, array=index)
                for index, item in enumerate(items)
                for each in labels_of(exchange, item)
            ]
        except Exception as error:
            _reject(exchange, error)
            raise
        compare_replicas(CallSite(exchange), arrays, labels)


def _message(exchange: Exchange, x: Arrays, **options: bool) -> tuple[Arrays, int]:
    """Run a send, a receive or both. Return the result (``x`` for a send) and the actual source."""
    route = Route(exchange.dest, exchange.source)
    arrays = _as_arrays(exchange, x)
    run = _cuda().run_gpu_message if arrays and is_on_gpu(arrays[0]) else run_message
    results, route = run(_site(exchange), arrays, route, **options)
    result = _like(x, results) if options["receives"] else x
    return result, route.source
