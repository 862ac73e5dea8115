"""Gradient compressors. Each builds the graph of the approximate mean of all ranks' gradients.

With *error feedback*, a rank keeps the part of its gradient that compression dropped, the
*residual*, and adds it to its next gradient. Nothing is then lost, only delayed.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import truncated_graph_inputs

from channel import Group
from channel.extend import Exchange, Kind, integer
from platoon_ops.ops.gather_scatter import all_gather
from platoon_ops.ops.group_size import for_group_size
from platoon_ops.ops.numba_op import NumbaOp
from platoon_ops.ops.reductions import AllReduce, all_reduce
from platoon_ops.ops.shapes import GroupInfo
from platoon_ops.schedule.graphs import rebuild
from platoon_ops.sharding._annotations import RESIDUAL, marked, per_rank
from platoon_ops.training._compression import (
    jax_capacity,  # noqa: F401 (registers its rewrite)
    numba_dense,
    numba_packed,
)

_GRANULARITIES = ("layerwise", "entire-model")


@dataclass
class CompressionContext:
    """The settings of one call of ``average_gradients``, and the state that it creates.

    A checkpoint names the state by its position in ``updates``, so that order must not change.
    """

    group: Group | None
    seed: int
    error_feedback: bool
    updates: list[tuple[Any, Variable]] = field(default_factory=list)
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    def new_state(self, value: np.ndarray, role: str) -> Variable:
        """Return a shared variable with a name of its own, as pytensor-ml demands of all state."""
        return pytensor.shared(value, f"{role}_{next(self._numbers)}")

    def group_size(self) -> Variable:
        """Return the number of ranks that are averaged over, as a symbolic scalar."""
        return GroupInfo(self.group.ranks if self.group else None, "size")()

    @cached_property
    def _step(self) -> Variable:
        """The count of steps so far. It is created, with its update, on first use."""
        step = pytensor.shared(np.int64(0), "compression_step")
        self.updates.append((step, step + 1))
        return step

    def random_key(self, index: int) -> Variable:
        """Return the key of gradient ``index``'s random numbers, which differs by step and rank."""
        # JAX may have no 64-bit integers, so the seed goes as ``low + (high << 32)``.
        low = _as_int32(self.seed)
        high = _as_int32((self.seed - low) >> 32)
        return pt.stack([self._step, GroupInfo(None, "rank")(), index, low, high]).astype("int64")

    def new_residual(self, gradient: Variable) -> Variable | np.ndarray:
        """Return the residual for one gradient. The kernels take an empty one for zeros.

        With error feedback it is a shared variable. If the gradient's type does not tell its
        length, it gets that in the first step. Without, it is a constant and stays empty.
        """
        if not self.error_feedback:
            return np.zeros(0, gradient.dtype)
        shape = gradient.type.shape
        zeros = np.zeros(0 if None in shape else math.prod(shape), gradient.dtype)
        return marked(self.new_state(zeros, "residual"), RESIDUAL)

    def update_residual(self, residual: Variable | np.ndarray, unsent: Variable) -> None:
        """Make ``unsent`` the residual of the next step, if error feedback is on."""
        if self.error_feedback:
            self.updates.append((residual, unsent))


def _as_int32(number: int) -> int:
    """Return the low 32 bits of a number, read as a signed integer."""
    return (number + 2**31) % 2**32 - 2**31


def _vector(dtype: str) -> Any:
    return pt.TensorType(dtype, (None,))


def _matrix(dtype: str) -> Any:
    return pt.TensorType(dtype, (None, None))


class Compressor:
    """The base class of compressors, which :func:`average_gradients` takes.

    For one of your own, override :meth:`compress` and :meth:`decompress` with tensor code.

    Parameters
    ----------
    granularity : {"layerwise", "entire-model"}
        Compress each gradient alone, or all gradients of one dtype as one vector.
    error_feedback : bool, optional
        Keep what compression dropped (the residual), and add it to the next gradient. By
        default it is on if the method is ``biased``.
    seed : int
        The seed of the method's random numbers, which also differ by rank, step and gradient.

    Attributes
    ----------
    biased : bool
        Whether the expected value of a compressed gradient differs from the gradient.

    Examples
    --------
    Send only the signs, and the mean magnitude:

    >>> from platoon_ops.training import Compressor, average_gradients
    >>> class Sign(Compressor):
    ...     def compress(self, vector, uniform):
    ...         return [vector > 0, abs(vector).mean()]
    ...     def decompress(self, message, length):
    ...         positive, magnitude = message
    ...         return pt.switch(positive, magnitude, -magnitude)
    >>> g = pt.dvector("g")
    >>> (mean,), updates = average_gradients([g], Sign())
    >>> pytensor.function([g], mean, updates=updates)([1.0, -3.0])
    array([ 2., -2.])
    """

    biased = True

    def __init__(
        self, *, granularity: str = "layerwise", error_feedback: bool | None = None, seed: int = 0
    ) -> None:
        if granularity not in _GRANULARITIES:
            raise ValueError(f"granularity must be one of {_GRANULARITIES}, not {granularity!r}.")
        self.granularity = granularity
        self.seed = integer(seed, "seed")
        self.error_feedback = self.biased if error_feedback is None else bool(error_feedback)

    def compress(self, vector: Variable, uniform: Variable) -> Sequence[Variable]:
        """Return the list of tensors to send. Their shapes must be the same on all ranks.

        Parameters
        ----------
        vector : tensor
            The flattened gradient, with the residual added.
        uniform : tensor
            One random number in [0, 1) for each entry of ``vector``, new in every step.
        """
        raise NotImplementedError(f"{type(self).__name__} must override compress and decompress.")

    def decompress(self, message: Sequence[Variable], length: Variable) -> Variable:
        """Return the vector that one rank's message stands for.

        Parameters
        ----------
        message : list of tensors
            What :meth:`compress` returned on that rank.
        length : scalar tensor
            The length of the vector that was compressed.
        """
        raise NotImplementedError(f"{type(self).__name__} must override compress and decompress.")

    def _average(self, gradients: list[Variable], context: CompressionContext) -> list[Variable]:
        """Return the approximate mean of each gradient, and add any updates to ``context``.

        This version all-gathers the messages of :meth:`compress`, and every rank decompresses
        them all. The built-in compressors override it.
        """
        messages, corrected_vectors = [], []
        for index, gradient in enumerate(gradients):
            residual = context.new_residual(gradient)
            add_residual = NumbaOp(numba_dense.plus_residual, (), [_vector(gradient.dtype)])
            corrected = add_residual(gradient, residual)
            draw_uniform = NumbaOp(numba_packed.uniform, (), [_vector("float64")])
            noise = draw_uniform(corrected, context.random_key(index))
            message = list(map(pt.as_tensor_variable, self.compress(corrected, noise)))
            sent = self.decompress(message, corrected.shape[0]).astype(corrected.dtype)
            keep_finite = NumbaOp(numba_dense.finite_part, (), [corrected.type])
            context.update_residual(residual, keep_finite(corrected - sent))
            # A flag goes along, so that no method can hide a NaN or an infinity.
            not_finite = (pt.isnan(corrected) | pt.isinf(corrected)).any()
            messages.append([*message, not_finite])
            corrected_vectors.append(corrected)

        # One all-gather carries all messages. Each result has the ranks on its first axis.
        all_parts = [part for message in messages for part in message]
        gathered = iter(all_gather(all_parts, group=context.group))
        ranks = context.group.ranks if context.group else None
        means = []
        for gradient, corrected, message in zip(
            gradients, corrected_vectors, messages, strict=True
        ):
            *stacks, not_finite = [next(gathered) for _ in message]
            vector = _vector(gradient.dtype)
            build, others = _MeanOfMessages.of(self, stacks, corrected)
            mean = for_group_size(build, ranks, vector, *stacks, *others)
            mean = NumbaOp(numba_dense.nan_if_any, (), [vector])(not_finite, mean)
            means.append(mean.reshape(gradient.shape))
        return means


@dataclass(frozen=True)
class _MeanOfMessages:
    """Builds the mean of all ranks' decompressed messages, for any number of ranks.

    It holds the graph of one call of ``decompress``, so the compressor itself is never pickled.
    """

    parts: list[Variable]  #: The graph's inputs for the message.
    others: list[Variable]  #: Those for the length, and for whatever else ``decompress`` reads.
    vector: Variable
    dtype: str

    @classmethod
    def of(
        cls, compressor: Compressor, stacks: list[Variable], corrected: Variable
    ) -> tuple["_MeanOfMessages", list[Variable]]:
        """Return the builder, and the values of its other inputs."""
        parts = [stack[0].type() for stack in stacks]
        # JAX knows the length of an axis while it traces, but not a product of several.
        vector = pt.as_tensor_variable(compressor.decompress(parts, corrected.shape[0]))
        others = [
            x
            for x in truncated_graph_inputs([vector], parts)
            if x not in parts and not isinstance(x, Constant)
        ]
        stand_ins = [x.type() for x in others]
        (vector,) = rebuild([vector], dict(zip(others, stand_ins, strict=True)))
        return cls(parts, stand_ins, vector, corrected.dtype), others

    def __call__(self, count: int, *inputs: Variable) -> Variable:
        stacks, others = inputs[: len(self.parts)], inputs[len(self.parts) :]
        terms = []
        for rank in range(count):
            values = [*(stack[rank] for stack in stacks), *others]
            replacements = dict(zip([*self.parts, *self.others], values, strict=True))
            terms += rebuild([self.vector], replacements)
        return (sum(terms[1:], terms[0]) / count).astype(self.dtype).ravel()


class _Packed(Compressor):
    """The base of the compressors that encode a gradient as a packet of bytes.

    The packets are all-gathered, and every rank decodes and averages them. ``numba_packed``
    describes their format.
    """

    #: The kernel that makes a packet, and its arguments after the gradient, residual and key.
    _encoder: Any = staticmethod(numba_packed.sparsify)
    _settings: tuple[Any, ...]
    #: The number of quantisation levels, or 0 for sparse packets.
    _levels = 0
    #: The all-gather's axis. None stacks packets of one length; 0 joins those of any lengths.
    _axis: int | None = None

    def _average(self, gradients: list[Variable], context: CompressionContext) -> list[Variable]:
        packets = []
        for index, gradient in enumerate(gradients):
            output_types = [_vector("uint8"), _vector(gradient.dtype)]
            encode = NumbaOp(self._encoder, self._settings, output_types)
            residual = context.new_residual(gradient)
            packet, unsent = encode(gradient, residual, context.random_key(index))
            context.update_residual(residual, unsent)
            packets.append(packet)
        gathered = all_gather(packets, self._axis, group=context.group)
        means = []
        for all_packets, gradient in zip(gathered, gradients, strict=True):
            decode = NumbaOp(numba_packed.mean_of_packets, (self._levels,), [gradient.type])
            means.append(decode(all_packets, gradient))
        return means


def _fraction(value: float, name: str = "fraction") -> float:
    if not 0 < value <= 1:
        raise ValueError(f"{name} must be above 0 and at most 1, not {value!r}.")
    return float(value)


class TopK(_Packed):
    """Send only the entries of largest magnitude.

    Parameters
    ----------
    fraction : float
        The fraction of the entries to send, above 0 and at most 1. At least one is sent.
    **options
        As for :class:`Compressor`. Error feedback is on by default.

    Examples
    --------
    The 3 is not sent in the first step. Error feedback adds it to the second.

    >>> from platoon_ops.training import TopK, average_gradients
    >>> g = pt.dvector("g")
    >>> (mean,), updates = average_gradients([g], TopK(0.25))
    >>> step = pytensor.function([g], mean, updates=updates)
    >>> step([1.0, -4.0, 3.0, 0.5])
    array([ 0., -4.,  0.,  0.])
    >>> step([1.0, -4.0, 3.0, 0.5])
    array([0., 0., 6., 0.])
    """

    def __init__(self, fraction: float, **options: Any) -> None:
        super().__init__(**options)
        self._settings = numba_packed.TOP, _fraction(fraction)


class RandomK(_Packed):
    """Send entries chosen at random. Each rank chooses its own, anew in every step.

    Parameters
    ----------
    fraction : float
        The fraction of the entries to send, above 0 and at most 1. At least one is sent.
    scaled : bool
        Divide the entries by the fraction that is sent, which makes the result unbiased.
    **options
        As for :class:`Compressor`. Error feedback is on by default, unless ``scaled``.

    Examples
    --------
    Each rank sends two of the eight entries, multiplied by four, so the sum is preserved.

    >>> from platoon_ops.training import RandomK, average_gradients
    >>> g = pt.dvector("g")
    >>> (mean,), updates = average_gradients([g], RandomK(0.25, scaled=True))
    >>> pytensor.function([g], mean.sum(), updates=updates)(np.ones(8))
    array(8.)
    """

    def __init__(self, fraction: float, *, scaled: bool = False, **options: Any) -> None:
        self.biased = not scaled
        super().__init__(**options)
        method = numba_packed.RANDOM_SCALED if scaled else numba_packed.RANDOM
        self._settings = method, _fraction(fraction)


class _Thresholded(_Packed):
    """The base of the thresholds. Without a capacity, a packet's length depends on the data."""

    _axis: int | None = 0

    def _set_capacity(self, capacity: float) -> None:
        self._settings = (*self._settings, _fraction(capacity, "capacity"))
        self._axis = None


class Threshold(_Thresholded):
    """Send the entries whose magnitude is at least a fixed threshold.

    Parameters
    ----------
    value : float
        The threshold, 0 or more.
    capacity : float, optional
        The largest fraction of the entries to send, above 0 and at most 1. If more pass the
        threshold, the largest go and the rest stay in the residual. The message is then always as
        long as that of ``TopK(capacity)``. JAX needs a capacity, since it has no dynamic shapes.
    **options
        As for :class:`Compressor`. Error feedback is on by default.

    Examples
    --------
    >>> from platoon_ops.training import Threshold, average_gradients
    >>> g = pt.dvector("g")
    >>> (mean,), updates = average_gradients([g], Threshold(1.0))
    >>> pytensor.function([g], mean, updates=updates)([1.0, -4.0, 3.0, 0.5])
    array([ 1., -4.,  3.,  0.])

    With room for two entries, the 1 waits for a later step.

    >>> (mean,), updates = average_gradients([g], Threshold(1.0, capacity=0.5))
    >>> step = pytensor.function([g], mean, updates=updates)
    >>> step([1.0, -4.0, 3.0, 0.5])
    array([ 0., -4.,  3.,  0.])
    >>> step([0.0, 0.0, 0.0, 0.0])
    array([1., 0., 0., 0.])
    """

    def __init__(self, value: float, *, capacity: float | None = None, **options: Any) -> None:
        super().__init__(**options)
        if not 0 <= value < math.inf:
            raise ValueError(f"The threshold must be a finite number, 0 or more, not {value!r}.")
        self._settings = numba_packed.THRESHOLD, float(value)
        if capacity is not None:
            self._set_capacity(capacity)


class AdaptiveThreshold(_Thresholded):
    """Send the entries whose magnitude is at least half the largest.

    Parameters
    ----------
    capacity : float, optional
        The largest fraction of the entries to send, as for :class:`Threshold`. JAX needs it.
    granularity, error_feedback, seed
        As for :class:`Compressor`. Error feedback is on by default.

    Examples
    --------
    >>> from platoon_ops.training import AdaptiveThreshold, average_gradients
    >>> g = pt.dvector("g")
    >>> (mean,), updates = average_gradients([g], AdaptiveThreshold())
    >>> pytensor.function([g], mean, updates=updates)([1.0, -4.0, 3.0, 0.5])
    array([ 0., -4.,  3.,  0.])
    """

    _settings = numba_packed.ADAPTIVE, 0.0

    def __init__(
        self,
        *,
        capacity: float | None = None,
        granularity: str = "layerwise",
        error_feedback: bool | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(granularity=granularity, error_feedback=error_feedback, seed=seed)
        if capacity is not None:
            self._set_capacity(capacity)


class QSGD(_Packed):
    """Round each entry up or down at random, to a multiple of ``norm / levels``.

    ``norm`` is the gradient's 2-norm. The rounding is unbiased.

    Parameters
    ----------
    levels : int
        The number of levels on each side of zero. With 255, an entry takes 9 bits.
    **options
        As for :class:`Compressor`. Error feedback is off by default.

    Examples
    --------
    The norm is 5, so the error is less than 5 / 255.

    >>> from platoon_ops.training import QSGD, average_gradients
    >>> g = pt.dvector("g")
    >>> (mean,), updates = average_gradients([g], QSGD(levels=255))
    >>> pytensor.function([g], mean, updates=updates)([1.0, -2.0, 2.0, 4.0]).round(1)
    array([ 1., -2.,  2.,  4.])
    """

    biased = False
    _encoder = staticmethod(numba_packed.quantise)

    def __init__(self, levels: int = 255, **options: Any) -> None:
        super().__init__(**options)
        if not 1 <= integer(levels, "levels") < 2**30:
            raise ValueError(f"levels must be from 1 to 2**30 - 1, not {levels}.")
        self._levels = int(levels)
        self._settings = False, self._levels  # Scale by the 2-norm.


class TernGrad(_Packed):
    """Round each entry at random to zero or to the largest magnitude, keeping its sign.

    The rounding is unbiased, and an entry takes 2 bits.

    Parameters
    ----------
    granularity, error_feedback, seed
        As for :class:`Compressor`. Error feedback is off by default.

    Examples
    --------
    Each rank sends the 1 as 4 in a quarter of the steps, and as 0 in the others.

    >>> from platoon_ops.training import TernGrad, average_gradients
    >>> g = pt.dvector("g")
    >>> (mean,), updates = average_gradients([g], TernGrad())
    >>> step = pytensor.function([g], mean, updates=updates)
    >>> np.mean([step([1.0, -4.0]) for _ in range(100)], axis=0).round()
    array([ 1., -4.])
    """

    biased = False
    _encoder = staticmethod(numba_packed.quantise)
    _levels = 1
    _settings = True, 1  # Scale by the largest magnitude, with one level.


class Float16(Compressor):
    """Round the gradients to float16, and average them with a plain all-reduce.

    Parameters
    ----------
    granularity, error_feedback, seed
        As for :class:`Compressor`. Error feedback is on by default.

    Examples
    --------
    >>> from platoon_ops.training import Float16, average_gradients
    >>> g = pt.dvector("g")
    >>> (mean,), updates = average_gradients([g], Float16())
    >>> pytensor.function([g], mean, updates=updates)([1.0, 0.1])
    array([1.        , 0.09997559])
    """

    def _average(self, gradients: list[Variable], context: CompressionContext) -> list[Variable]:
        # The terms are divided before they are summed. Dividing by the number of ranks could round
        # them up, and their sum past the largest float16. The next power of two cannot.
        count = context.group_size()
        divisor = 2 ** pt.ceil(pt.log2(count))
        terms = []
        for gradient in gradients:
            output_types = [_vector("uint16"), _vector(gradient.dtype)]
            encode = NumbaOp(numba_dense.to_float16, (), output_types)
            residual = context.new_residual(gradient)
            term, unsent = encode(gradient, residual, divisor)
            context.update_residual(residual, unsent)
            terms.append(term)
        # The terms are uint16 in the graph. The flag makes the all-reduce add them as float16.
        exchange = Exchange.checked(Kind.ALL_REDUCE, group=context.group, name="float16")
        totals = AllReduce.of(replace(exchange, is_float16=True)).apply(terms)
        return [
            NumbaOp(numba_dense.from_float16, (), [gradient.type])(total, gradient, divisor / count)
            for total, gradient in zip(totals, gradients, strict=True)
        ]


class PowerSGD(Compressor):
    """Send each matrix as two low-rank factors, found by one step of power iteration.

    A tensor with more axes is treated as the matrix of its first axis by all the others. Vectors,
    scalars and matrices that are no larger than their factors are averaged exactly.

    Parameters
    ----------
    rank : int
        The rank of the approximation (not a rank of the job).
    **options
        As for :class:`Compressor`, but only layer-wise. Error feedback is on by default.

    Examples
    --------
    A matrix of rank 1 arrives intact, as 3 + 4 numbers in place of 12.

    >>> from platoon_ops.training import PowerSGD, average_gradients
    >>> g = pt.dmatrix("g")
    >>> (mean,), updates = average_gradients([g], PowerSGD(rank=1))
    >>> pytensor.function([g], mean, updates=updates)(np.outer([1.0, 2, 3], [1, 2, 3, 4]))
    array([[ 1.,  2.,  3.,  4.],
           [ 2.,  4.,  6.,  8.],
           [ 3.,  6.,  9., 12.]])
    """

    def __init__(self, rank: int = 2, **options: Any) -> None:
        super().__init__(**options)
        if integer(rank, "rank") < 1 or self.granularity != "layerwise":
            raise ValueError("PowerSGD needs a rank of 1 or more, and works layer-wise only.")
        self._rank = int(rank)

    def _zero_basis(self, gradient: Variable) -> np.ndarray:
        """Return the Q before the first step. It is empty if the gradient's shape is unknown."""
        if None in gradient.type.shape:
            return np.zeros((0, 0), gradient.dtype)
        rows, columns = gradient.type.shape[0], math.prod(gradient.type.shape[1:])
        is_sent_whole = self._rank * (rows + columns) >= rows * columns
        return np.zeros((0 if is_sent_whole else self._rank, columns), gradient.dtype)

    def _average(self, gradients: list[Variable], context: CompressionContext) -> list[Variable]:
        """Approximate the mean of each matrix M by P Qᵀ. ``numba_dense`` describes the steps."""
        tensors = [g for g in gradients if g.ndim > 1]
        vectors = [g for g in gradients if g.ndim <= 1]
        residuals = [context.new_residual(g) for g in tensors]
        bases = [context.new_state(self._zero_basis(g), "basis") for g in tensors]
        if context.group is not None:
            # Q is the same within a group but differs between groups, so it is not replicated.
            bases = list(map(per_rank, bases))

        # Step 1: P is the mean of M Q. The vectors go along in the same all-reduce.
        matrices, p_terms, old_qs = [], [], []
        for gradient, residual, basis in zip(tensors, residuals, bases, strict=True):
            project = NumbaOp(numba_dense.project, (self._rank,), [_matrix(gradient.dtype)] * 3)
            matrix, p_term, old_q = project(gradient, residual, basis)
            matrices.append(matrix)
            p_terms.append(p_term)
            old_qs.append(old_q)
        averaged = all_reduce(p_terms + vectors, "mean", group=context.group)
        mean_ps = averaged[: len(tensors)]
        vector_means = averaged[len(tensors) :]

        # Step 2: P is made orthonormal, and the new Q is the mean of Mᵀ P.
        ps, q_terms = [], []
        for matrix, mean_p, old_q in zip(matrices, mean_ps, old_qs, strict=True):
            back_project = NumbaOp(numba_dense.back_project, (), [matrix.type] * 2)
            p, q_term = back_project(matrix, mean_p, old_q)
            ps.append(p)
            q_terms.append(q_term)
        new_qs = all_reduce(q_terms, "mean", group=context.group)

        # Step 3: the result is P Qᵀ, and the next step starts from the new Q.
        tensor_means = []
        for i, gradient in enumerate(tensors):
            output_types = [gradient.type, _vector(gradient.dtype), matrices[i].type]
            expand = NumbaOp(numba_dense.expand, (), output_types)
            mean, unsent, next_q = expand(gradient, matrices[i], ps[i], new_qs[i], old_qs[i])
            tensor_means.append(mean)
            context.updates.append((bases[i], next_q))
            context.update_residual(residuals[i], unsent)

        # Put the results back in the order of the gradients.
        return [tensor_means.pop(0) if g.ndim > 1 else vector_means.pop(0) for g in gradients]
