"""Ops that stop a distributed model from silently giving a wrong answer.

Every rank runs its own copy of the sampler, and the sum of their log-probabilities means something
only if all evaluate the same point. To detect ranks that have drifted apart, a checksum of the
point goes along in the all-reduce of the log-probability.
"""

from types import ModuleType
from typing import Any, NoReturn

import numba
import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable

from channel import PlatoonError
from channel.extend import abort_if_uncatchable, rank_and_size
from platoon_ops.ops.check_op import CheckOp
from platoon_ops.ops.consume import after
from platoon_ops.ops.numba_op import kernel
from platoon_ops.ops.perform_op import PerformOp


def _raise_drifted(own: float, mean: float) -> None:
    """Raise the error for drifted ranks, or end the job if the sampler would swallow it."""
    error = PlatoonError(
        f"The ranks have drifted out of step: the model's parameters sum to {own} on rank "
        f"{rank_and_size()[0]}, and to {mean} on average. All ranks must evaluate the same "
        "points in the same order. Use platoon_ops.pymc.sample, or pass one random_seed and "
        "cores=1."
    )
    abort_if_uncatchable(error)
    raise error


@kernel
def _in_step(own: np.ndarray, total: np.ndarray, count: int, tolerance: float) -> np.ndarray:
    """Raise unless this rank's checksum equals the mean and the weighted checksums cancel.

    ``own`` is from :func:`drift_terms`, and ``total`` is its sum over ``count`` ranks.
    """
    mine = float(own[0])
    mean = float(total[0]) / count
    drift = max(abs(mean - mine), abs(total[1]))
    if np.isfinite(mean) and drift > tolerance * (abs(mean) + 1):
        with numba.objmode():
            _raise_drifted(mine, mean)
    return np.array(True)


class _InStep(CheckOp):
    def fails(self, xp: ModuleType, *inputs: Any) -> Any:
        (own, total), (count, tolerance) = inputs, self.settings
        mean = total[0] / count
        drift = xp.maximum(abs(mean - own[0]), abs(total[1]))
        return xp.isfinite(mean) & (drift > tolerance * (abs(mean) + 1))


def drift_terms(checksum: Variable, rank: int, count: int) -> Variable:
    """Return the two numbers that this rank adds to the sum that :func:`checked_in_step` reads.

    The first is the checksum, which each rank compares with the mean. But a rank can sit on the
    mean while others have drifted. So the second is the checksum times a weight. The weights
    differ and sum to zero, so all ranks notice when the weighted checksums do not cancel.
    """
    weights = np.sqrt(np.arange(count))
    weight = -1 if rank == 0 else weights[rank] / weights.sum()
    return checksum * np.array([1, weight], checksum.dtype)


def checked_in_step(x: Variable, own: Variable, total: Variable, count: int) -> Variable:
    """Return ``x``, made to depend on a check that the ranks' checksums agree up to rounding.

    ``own`` is from :func:`drift_terms`, and ``total`` is its sum over ``count`` ranks.
    """
    tolerance = float(np.finfo(own.dtype).eps) ** 0.6
    return after(x, _InStep(_in_step, (count, tolerance))(own, total))


class NotDistributed(PerformOp):
    """A potential that raises when it is evaluated or differentiated.

    Every distributed model has one, and leaves it out of its log-probability. When PyMC makes a
    changed copy of the model, that is an ordinary one that would see only this rank's rows. It does
    evaluate the potential, and so fails.
    """

    __props__ = ()

    def make_node(self, *parameters: Variable) -> Apply:
        """It takes all free variables, so that it is in the gradient of whichever stay free."""
        return Apply(self, list(parameters), [pt.scalar()])

    def output_shapes(self, node: Apply, shapes: Any) -> list[Any]:
        return [()]

    def perform(self, *args: Any) -> NoReturn:
        error = PlatoonError(
            "This is a changed copy of a distributed model, which would see one rank's rows only. "
            "Change the ordinary model, and then call distribute on the result."
        )
        abort_if_uncatchable(error)
        raise error

    pullback = pushforward = perform
