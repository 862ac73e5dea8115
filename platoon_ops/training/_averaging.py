"""Averaging gradients over ranks, and adding them up over batches."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from channel import Group
from channel.extend import all_on_gpus, spans_hosts
from platoon_ops._checks.gradients import note_average, note_sum_of
from platoon_ops.ops.nonblocking import start_all_reduce, wait
from platoon_ops.ops.numba_op import NumbaOp
from platoon_ops.ops.reductions import all_reduce
from platoon_ops.sharding._annotations import RESIDUAL, Block, block_of, layout_of, marked
from platoon_ops.training._batch_norm_weights import ready_for_weight
from platoon_ops.training._compression import numba_dense
from platoon_ops.training._compression.compressors import CompressionContext, Compressor

Updates = list[tuple[Any, Variable]]


def _join_by_dtype(gradients: list[Variable]) -> list[Variable]:
    """Flatten and concatenate the gradients into one vector for each dtype."""
    return [
        pt.concatenate([g.ravel() for g in gradients if g.dtype == dtype])
        for dtype in dict.fromkeys(g.dtype for g in gradients)
    ]


def _split_like(vectors: list[Variable], gradients: list[Variable]) -> list[Variable]:
    """Undo :func:`_join_by_dtype`: cut the vectors into tensors of the gradients' shapes."""
    vector_of = {vector.dtype: vector for vector in vectors}
    offsets = dict.fromkeys(vector_of, pt.constant(0, dtype="int64"))
    results = []
    for gradient in gradients:
        dtype = gradient.dtype
        extract = NumbaOp(numba_dense.extract_tensor, (), [gradient.type])
        results.append(extract(vector_of[dtype], offsets[dtype], gradient))
        offsets[dtype] += gradient.size
    return results


def _buckets(gradients: list[Variable], bucket_bytes: int) -> Iterator[slice]:
    """Divide the list into runs of at least ``bucket_bytes``, and yield their slices.

    The last run comes first, since the backward pass finishes its gradients first. The run at
    the start of the list takes what is left, and may be smaller.
    """
    end = len(gradients)
    size = 0
    for start in reversed(range(len(gradients))):
        gradient = gradients[start]
        if None not in gradient.type.shape:
            size += math.prod(gradient.type.shape) * np.dtype(gradient.dtype).itemsize
        elif gradient.ndim > 1:
            # The size is unknown. Assume that a matrix fills a bucket, and a vector adds nothing.
            size += bucket_bytes
        if size >= bucket_bytes or start == 0:
            yield slice(start, end)
            end = start
            size = 0


def _average_in_buckets(
    gradients: list[Variable], bucket_bytes: int, group: Group | None
) -> list[Variable]:
    """Average with one non-blocking all-reduce for each bucket."""
    started = []
    for bucket in _buckets(gradients, bucket_bytes):
        handle = start_all_reduce(_join_by_dtype(gradients[bucket]), "mean", group=group)
        started.append((bucket, handle))
    means = list(gradients)
    for bucket, handle in started:
        means[bucket] = _split_like(wait(handle), gradients[bucket])
    return means


def _should_overlap() -> bool:
    """Whether to overlap communication with the backward pass, if the user does not say.

    It pays between hosts, and on GPUs, where a started collective has a stream of its own. Within
    one host's processors, it would only take the cores from the computation.
    """
    return spans_hosts() or all_on_gpus()


def _scaled(gradient: Variable, weight: Variable, factor: Variable) -> Variable:
    """Return ``gradient * factor``, or zeros if ``weight`` is 0.

    The mean gradient of an empty batch is often NaN, which multiplying by 0 would not remove.
    """
    return pt.switch(pt.eq(weight, 0), 0, gradient * factor.astype(gradient.dtype))


def average_gradients(
    grads: Sequence[Variable],
    compressor: Compressor | None = None,
    *,
    weight: Any = None,
    group: Group | None = None,
    bucket_bytes: int = 1 << 19,
    overlap: bool | None = None,
) -> tuple[list[Variable], Updates]:
    """Average each rank's gradients over a group. All ranks get bit-identical results.

    Parameters
    ----------
    grads : list of tensors
        The gradients of this rank's own cost, in the order of the layers. Each is float32 or
        float64.
    compressor : Compressor, optional
        How to compress the gradients before they are sent. By default the mean is exact.
    weight : scalar tensor, optional
        The number of rows in this rank's batch, which makes the mean a weighted one. Pass it if
        the ranks' batches differ in size. It may be 0.
    group : Group, optional
        The ranks to average over. By default, all.
    bucket_bytes : int
        With ``overlap`` and no compressor, gradients are sent in buckets of at least this size.
    overlap : bool, optional
        Send each bucket while the backward pass goes on. This is the default if the job has
        several hosts, or if all ranks have GPUs. On one host's processors, a single in-place
        all-reduce is faster.

    Returns
    -------
    grads : list of tensors
        The mean gradients.
    updates : list of pairs
        The updates of the compressor's state. Pass them to ``pytensor.function`` with your own.

    Examples
    --------
    Rank 0 has the gradient ``[1, 2]``, and rank 1 has ``[3, 4]``.

    >>> from channel import Worker
    >>> from platoon_ops.training import average_gradients
    >>> w, x = pytensor.shared(np.zeros(2)), pt.dvector("x")
    >>> (mean,), updates = average_gradients(pytensor.grad(w @ x, [w]))
    >>> step = pytensor.function([x], mean, updates=[*updates, (w, w - 0.1 * mean)])
    >>> step(np.array([1.0, 2.0]) + 2 * Worker().global_rank)
    array([2., 3.])
    >>> w.get_value()
    array([-0.2, -0.3])
    """
    if not isinstance(grads, list | tuple):
        raise TypeError("grads must be a list of tensors.")
    if compressor is not None and not isinstance(compressor, Compressor):
        raise TypeError(f"compressor must be an instance such as TopK(0.01), not {compressor!r}.")
    gradients = list(map(pt.as_tensor_variable, grads))
    for gradient in gradients:
        if gradient.dtype not in ("float32", "float64"):
            raise TypeError(f"Gradients must be float32 or float64, not {gradient.dtype}.")
    weighted = gradients
    if weight is not None:
        weight = pt.as_tensor_variable(weight).astype("float64")
        if weight.ndim:
            raise TypeError("weight must be a scalar.")
        share = weight / all_reduce(weight, "mean", group=group, name="weight")
        weighted = [_scaled(g, weight, share) for g in ready_for_weight(gradients, weight)]
    means, updates = _average(weighted, compressor, group, bucket_bytes, overlap)
    note_average(gradients, means, group, is_compressed=compressor is not None)
    return means, updates


def _average(
    gradients: list[Variable],
    compressor: Compressor | None,
    group: Group | None,
    bucket_bytes: int,
    overlap: bool | None,
) -> tuple[list[Variable], Updates]:
    if compressor is None or not gradients:
        if overlap is None:
            overlap = _should_overlap()
        if overlap:
            return _average_in_buckets(gradients, bucket_bytes, group), []
        return all_reduce(gradients, "mean", group=group), []
    context = CompressionContext(group, compressor.seed, compressor.error_feedback)
    if compressor.granularity == "layerwise":
        return compressor._average(gradients, context), context.updates
    means = compressor._average(_join_by_dtype(gradients), context)
    return _split_like(means, gradients), context.updates


class PartialSum(NamedTuple):
    """What a checkpoint needs to share out an Accumulator's variable among other ranks."""

    #: The part of the parameter whose gradient the variable sums, if the parameter is split.
    block: Block | None = None
    #: Whether to count this rank. Ranks that split one model between them work on the same rows,
    #: so only the first of them counts.
    counts: bool = True


def partial_sum_of(variable: Any) -> PartialSum | None:
    """Return the record on a variable of an Accumulator, or None for anything else."""
    return getattr(getattr(variable, "tag", None), "platoon_partial_sum", None)


def _is_first_of_its_model(params: Sequence[Any]) -> bool:
    """Whether this rank holds the first block of the first split parameter, or none is split."""
    layout = next(filter(None, map(layout_of, params)), None)
    return layout is None or all(layout.position(k) == 0 for k in range(len(layout.axes)))


class Accumulator:
    """Adds up gradients over several batches, with no communication until they are averaged.

    Compile one function with the updates of :meth:`add`, and another that uses :meth:`average`.

    Parameters
    ----------
    params : list of shared variables
        The model's parameters, which give the sums their shapes and dtypes.

    Attributes
    ----------
    state : list of shared variables
        The sums and their total weight. Pass it to a :class:`Checkpoint` to save them. On other
        ranks, they resume with the same totals.

    Examples
    --------
    >>> from platoon_ops.training import Accumulator
    >>> w, x = pytensor.shared(np.zeros(2)), pt.dvector("x")
    >>> accumulator = Accumulator([w])
    >>> add = pytensor.function([x], [], updates=accumulator.add(pytensor.grad(w @ x, [w])))
    >>> (mean,), updates = accumulator.average()
    >>> average = pytensor.function([], mean, updates=updates)
    >>> for batch in ([1.0, 2.0], [3.0, 6.0]):
    ...     _ = add(batch)
    >>> average()
    array([2., 4.])
    """

    def __init__(self, params: Sequence[Any]) -> None:
        params = list(params)
        counts = _is_first_of_its_model(params)

        def accumulated(name: str, zeros: np.ndarray, block: Block | None) -> Variable:
            variable = pytensor.shared(zeros, name, shape=zeros.shape, borrow=True)
            variable.tag.platoon_partial_sum = PartialSum(block, counts)
            return marked(variable, RESIDUAL)

        # The names differ, since pytensor-ml refuses two shared variables of one name.
        self._sums = [
            accumulated(f"accumulated{k}", np.zeros_like(x.get_value()), block_of(x))
            for k, x in enumerate(params)
        ]
        self._weight = accumulated("accumulated_weight", np.zeros(()), None)
        self.state = [*self._sums, self._weight]

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        for variable in self.state:  # Those in an earlier release's pickle have no record.
            variable.tag.platoon_partial_sum = partial_sum_of(variable) or PartialSum()

    def add(self, grads: Sequence[Variable], weight: Any = 1) -> Updates:
        """Return the updates that add one batch's gradients to the sums.

        Parameters
        ----------
        grads : list of tensors
            One gradient for each parameter.
        weight : scalar or scalar tensor
            The batch's weight in the mean, usually its number of rows. It may be 0.
        """
        weight = pt.as_tensor_variable(weight).astype("float64")
        grads = ready_for_weight(list(map(pt.as_tensor_variable, grads)), weight)
        updates = [
            (total, total + _scaled(gradient, weight, weight))
            for total, gradient in zip(self._sums, grads, strict=True)
        ]
        for total, new in updates:
            note_sum_of(total, new)
        updates.append((self._weight, self._weight + weight))
        return updates

    def average(
        self, compressor: Compressor | None = None, **options: Any
    ) -> tuple[list[Variable], Updates]:
        """Return the weighted mean of what all ranks have added, and updates that reset the sums.

        Parameters
        ----------
        compressor : Compressor, optional
            How to compress the gradients. The updates then include those of its state.
        **options
            ``group``, ``bucket_bytes`` and ``overlap``, as for :func:`average_gradients`.
        """
        means = [total / self._weight.astype(total.dtype) for total in self._sums]
        grads, updates = average_gradients(means, compressor, weight=self._weight, **options)
        return grads, updates + [(variable, variable.zeros_like()) for variable in self.state]
