"""Minimisation over distributed variables, with an optimiser that runs on rank 0 only.

The optimiser sees one flat vector. For each evaluation, rank 0 broadcasts a command and scatters
the vector, all ranks evaluate the cost together, and rank 0 gathers the gradient. The other ranks
loop on these commands until rank 0 tells them to stop.
"""

import functools
import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
import scipy.optimize
from pytensor.compile import SharedVariable
from pytensor.graph.basic import Variable

from channel import PlatoonError, Worker
from channel.extend import source_line
from platoon_ops._checks.marking import with_marks
from platoon_ops._checks.warning import warn
from platoon_ops._gradient import grad, value_and_grad
from platoon_ops.ops.reductions import all_reduce
from platoon_ops.sharding._annotations import Block, block_of, spread_of

# The commands that rank 0 broadcasts. The last two end the other ranks' loop.
_VALUE, _GRADIENT, _HESSIAN, _DONE, _FAILED = range(5)
_NEED_NO_GRADIENT = ("nelder-mead", "powell", "cobyla", "cobyqa")
_NEED_HESSIAN = ("newton-cg", "trust-ncg", "trust-krylov")


class _Service:
    """The part of the optimisation that all ranks run together.

    The flat vector holds the whole variables one after another. It exists on rank 0 only: on the
    other ranks, every argument or result that stands for it is an empty array.
    """

    def __init__(self, cost: Variable, variables: list[SharedVariable], mode: Any) -> None:
        self.worker = Worker()
        self.cost = with_marks(cost, variables, [x for x in variables if spread_of(x)])
        self.where = source_line()
        self.has_warned = False
        self.largest_slope = 0.0
        self.rounding = np.finfo(np.result_type(cost.dtype, np.float32)).eps ** 0.6
        self.variables = variables
        self.mode = mode
        values = [variable.get_value(borrow=True) for variable in variables]
        self.shapes = [value.shape for value in values]
        self.sizes = self.worker.all_gather(sum(value.size for value in values)).tolist()

        indices_by_rank: list[list[np.ndarray]] = [[] for _ in self.sizes]
        self.length = 0
        for variable, shape in zip(variables, self.shapes, strict=True):
            block = self._block(variable, shape)
            slices_by_rank = block.gather_slices()
            if slices_by_rank:  # Only rank 0 gets them.
                whole = self.length + np.arange(math.prod(block.whole)).reshape(block.whole)
                self.length += whole.size
                for indices, slices in zip(indices_by_rank, slices_by_rank, strict=True):
                    indices.append(whole[slices].ravel())
        pieces = [piece for indices in indices_by_rank for piece in indices]
        #: The index in the flat vector of each entry that rank 0 holds, then of rank 1's, etc.
        #: With a split variable of length 4 and a replicated scalar, it is [0, 1, 4, 2, 3, 4].
        self.indices = np.concatenate([np.zeros(0, int), *pieces])
        self.start = self.gather(values)

    def _block(self, variable: SharedVariable, shape: tuple[int, ...]) -> Block:
        """Return this rank's part of a variable's entries in the flat vector."""
        if block := block_of(variable):
            return block
        if not spread_of(variable):  # Every rank's block of a replicated variable is the whole.
            return Block(shape, tuple(slice(0, n) for n in shape))
        # It is marked as each rank's own, so the ranks' entries follow each other.
        sizes = self.worker.all_gather(math.prod(shape), name="optimize").tolist()
        start = sum(sizes[: self.worker.global_rank])
        return Block((sum(sizes),), (slice(start, start + math.prod(shape)),))

    def _gather_entries(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        own = np.concatenate([np.ravel(x) for x in arrays], dtype=float)
        return self.worker.gather(own, axis=0, sizes=self.sizes, name="optimize")

    def _flat(self, entries: np.ndarray) -> np.ndarray:
        vector = np.empty(self.length)
        vector[self.indices] = entries
        return vector

    def gather(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        """Return the flat vector, given this rank's block for each variable."""
        return self._flat(self._gather_entries(arrays))

    def _check_costs(self, cost: float) -> None:
        """Every evaluation is checked, since at a start of zeros all ranks' terms may be equal."""
        costs = self.worker.gather(cost, name="optimize")
        is_close = np.isclose(costs, cost, rtol=self.rounding, atol=0, equal_nan=True)
        if not is_close.all():
            rank = np.argmin(is_close)
            self._warn(
                f"the cost is {cost:.6g} on rank 0 and {costs[rank]:.6g} on rank {rank}, and only "
                "rank 0's is minimised. Sum all terms that differ between ranks with all_reduce."
            )

    def _gather_gradient(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        entries = self._gather_entries(arrays)
        vector = self._flat(entries)
        sizes = np.abs(entries[np.isfinite(entries)])
        self.largest_slope = max(self.largest_slope, sizes.max(initial=0))
        tolerance = self.rounding * self.largest_slope
        if not np.allclose(vector[self.indices], entries, 0, tolerance, equal_nan=True):
            self._warn(
                "the ranks get different gradients for a variable that they share. Wrap it in "
                "replicate(...) where it enters a rank's own work."
            )
        return vector

    def _warn(self, text: str) -> None:
        if not self.has_warned:
            self.has_warned = True
            warn(f"optimize at {self.where}: {text}", self.where)

    def scatter(self, vector: np.ndarray) -> list[np.ndarray]:
        """Return this rank's block for each variable, given the flat vector."""
        own = self.worker.scatter(vector[self.indices], axis=0, sizes=self.sizes, name="optimize")
        parts = np.split(own, np.cumsum(list(map(math.prod, self.shapes)))[:-1])
        triples = zip(parts, self.shapes, self.variables, strict=True)
        return [part.reshape(shape).astype(v.dtype) for part, shape, v in triples]

    @functools.cached_property
    def value(self) -> Any:
        """The compiled function that returns ``[cost]``."""
        return pytensor.function([], [self.cost], mode=self.mode)

    @functools.cached_property
    def gradient(self) -> Any:
        """The compiled function that returns ``[cost, *gradients]``."""
        cost, gradients = value_and_grad(self.cost, self.variables)
        return pytensor.function([], [cost, *gradients], mode=self.mode)

    @functools.cached_property
    def hessian(self) -> Any:
        """The compiled function from a direction's blocks to ``[0, *Hessian-vector products]``.

        The product is the gradient of the cost's slope in that direction. The zero takes the cost's
        place, so that all three functions return the same kind of list.
        """
        directions = [variable.type() for variable in self.variables]
        gradients = grad(self.cost, self.variables)
        # A split variable's terms are summed over the ranks, and a replicated one's count once.
        split_terms = [pt.zeros(())]
        replicated_terms = [pt.zeros(())]
        for variable, gradient, direction in zip(
            self.variables, gradients, directions, strict=True
        ):
            term = (gradient * direction).sum()
            if spread_of(variable):
                split_terms.append(term)
            else:
                replicated_terms.append(term)
        slope = all_reduce(pt.add(*split_terms), replicated=True) + pt.add(*replicated_terms)
        outputs = [pt.zeros(()), *grad(slope, self.variables)]
        return pytensor.function(directions, outputs, mode=self.mode, on_unused_input="ignore")

    def step(self, command: int, x: np.ndarray, direction: np.ndarray) -> tuple[int, float, Any]:
        """Set the variables to ``x``, and carry out a command. Only rank 0's arguments count.

        Return the command, the cost, and the gradient or the Hessian-vector product or None.
        """
        command = int(self.worker.broadcast(command, name="optimize"))
        for variable, value in zip(self.variables, self.scatter(x), strict=True):
            variable.set_value(value, borrow=True)
        if command in (_DONE, _FAILED):
            return command, 0.0, None
        if command == _HESSIAN:
            return command, 0.0, self.gather(self.hessian(*self.scatter(direction))[1:])
        cost, *arrays = self.gradient() if command == _GRADIENT else self.value()
        self._check_costs(float(cost))
        vector = self._gather_gradient(arrays) if arrays else None
        return command, float(cost), vector

    def broadcast_json(self, message: Any) -> Any:
        """Return rank 0's message on every rank."""
        raw = np.frombuffer(json.dumps(message).encode(), np.uint8)
        return json.loads(self.worker.broadcast(raw, dynamic_shape=True, name="optimize").tobytes())


class Problem:
    """The cost as a function of one flat vector, which :func:`optimize` passes to a driver.

    The vector holds the whole variables, flattened, one after another. The driver runs on rank 0
    only, and each method has all ranks evaluate the cost together.

    Attributes
    ----------
    x0 : array
        The variables' values at the start.

    Examples
    --------
    >>> from platoon_ops import parallel as par
    >>> def gradient_step(problem: par.Problem):
    ...     print(problem.x0, problem.value(problem.x0))
    ...     return problem.x0 - 0.5 * problem.gradient(problem.x0)
    >>> w = par.shared(np.array([1.0, 2.0]), par.Partition(2))
    >>> result = par.optimize(((w - 3) ** 2).sum(), w, gradient_step)
    [1. 2.] 5.0
    >>> par.assemble(w).eval()
    array([3., 3.])
    """

    __module__ = "platoon_ops.parallel"

    def __init__(self, service: _Service) -> None:
        self._service = service
        #: Whether the other ranks are waiting for a command. If an evaluation raises, it stays
        #: false: they may then be anywhere within it, and cannot be told to stop.
        self._others_waiting = True
        self.x0 = service.start.copy()

    def _request(self, command: int, *given: Any) -> tuple[int, float, Any]:
        """Have all ranks carry out a command. ``given`` is the point, and perhaps a direction."""
        vectors = [np.asarray(vector, float) for vector in given]
        for vector in vectors:
            if vector.shape != self.x0.shape:
                raise ValueError(
                    f"A vector of shape {self.x0.shape} is needed, not {vector.shape}."
                )
        self._others_waiting = False
        answer = self._service.step(command, vectors[0], vectors[-1])
        self._others_waiting = True
        return answer

    def value(self, x: Any) -> float:
        """Return the cost at ``x``."""
        return self._request(_VALUE, x)[1]

    def value_and_gradient(self, x: Any) -> tuple[float, np.ndarray]:
        """Return the cost and its gradient at ``x``, as SciPy expects with ``jac=True``."""
        return self._request(_GRADIENT, x)[1:]

    def gradient(self, x: Any) -> np.ndarray:
        """Return the cost's gradient at ``x``."""
        return self._request(_GRADIENT, x)[2]

    def hessp(self, x: Any, p: Any) -> np.ndarray:
        """Return the product of the cost's Hessian at ``x`` with the vector ``p``."""
        return self._request(_HESSIAN, x, p)[2]


def _minimize(problem: Problem, **options: Any) -> Any:
    """The default driver: SciPy's ``minimize``, with the derivatives that the method needs."""
    method = str(options.get("method")).lower()
    if method in _NEED_NO_GRADIENT:
        return scipy.optimize.minimize(problem.value, problem.x0, **options)
    defaults = {"method": "L-BFGS-B", "jac": True}
    if method in _NEED_HESSIAN:
        defaults["hessp"] = problem.hessp
    return scipy.optimize.minimize(problem.value_and_gradient, problem.x0, **defaults | options)


def _serve(service: _Service) -> scipy.optimize.OptimizeResult:
    """Carry out rank 0's commands until it has finished, and return the result that it sends."""
    command = _VALUE
    while command not in (_DONE, _FAILED):
        command, _, _ = service.step(command, service.start, service.start)
    message = service.broadcast_json(None)
    if command == _FAILED:
        raise PlatoonError(f"optimize: the optimiser on rank 0 raised {message}")
    x = service.worker.broadcast(service.start, dynamic_shape=True, name="optimize")
    return scipy.optimize.OptimizeResult(message, x=x)


def optimize(
    cost: Variable,
    variables: Any,
    driver: Callable[..., Any] | None = None,
    *,
    mode: Any = None,
    **options: Any,
) -> Any:
    """Minimise a replicated cost, and leave the best values in the variables. All ranks call it.

    Rank 0 runs the optimiser on the whole vector, so it needs the memory for that. The cost counts
    once, so any ``replicate`` or ``replicated=True`` that it lacks is added.

    Parameters
    ----------
    cost : scalar tensor
    variables : one or a list
        Results of :func:`shared`, layers' parameters, or ordinary shared variables. Those are
        replicated, unless ``training.split`` or ``training.per_rank`` has marked them.
    driver : callable, optional
        ``driver(problem, **options)`` runs any optimiser on a :class:`Problem`, and returns its
        result or the best vector. By default, ``scipy.optimize.minimize`` with L-BFGS-B.
    mode : optional
        PyTensor's compile mode.

    Returns
    -------
    scipy.optimize.OptimizeResult
        Rank 0 gets all of it. The other ranks get ``x``, and its scalars and strings.

    Examples
    --------
    >>> from platoon_ops import parallel as par
    >>> w = par.shared(np.zeros(4), par.Partition(2))
    >>> cost = par.mean_squared_error(w, np.array([1.0, 2.0, 3.0, 4.0]))
    >>> par.optimize(cost, w).success
    True
    >>> par.assemble(w).eval().round(3)
    array([1., 2., 3., 4.])
    """
    listed = variables if isinstance(variables, list | tuple) else [variables]
    found = [getattr(variable, "local", variable) for variable in listed]
    if not found or not all(isinstance(variable, SharedVariable) for variable in found):
        raise TypeError(f"optimize needs shared variables, as from shared(), not {variables!r}.")
    service = _Service(pt.as_tensor_variable(cost, ndim=0), found, mode)
    if service.worker.global_rank != 0:
        return _serve(service)

    problem = Problem(service)
    try:
        result = (driver or _minimize)(problem, **options)
        if not hasattr(result, "x"):
            result = scipy.optimize.OptimizeResult(x=result)
        problem._request(_DONE, result.x)
    except Exception as error:
        if problem._others_waiting:
            problem._request(_FAILED, service.start)
            service.broadcast_json(f"{type(error).__name__}: {error}")
        raise
    fields = (result if isinstance(result, dict) else vars(result)).items()
    plain = {k: v.item() if isinstance(v, np.generic) else v for k, v in fields}
    service.broadcast_json({k: v for k, v in plain.items() if isinstance(v, int | float | str)})
    service.worker.broadcast(np.asarray(result.x, float), dynamic_shape=True, name="optimize")
    return result
