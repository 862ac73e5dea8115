"""Ops that stop a distributed model from giving a wrong answer in silence."""

from typing import Any, NoReturn

import numba
import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable

from channel import PlatoonError
from channel._exits import abort_if_uncatchable
from channel._sites import place
from platoon_ops.ops.kernel import KernelOp, kernel
from platoon_ops.ops.local import after
from platoon_ops.ops.python_op import PythonOp


def _drifted(own: float, mean: float) -> None:
    error = PlatoonError(
        f"The ranks have drifted out of step: the model's parameters sum to {own} on rank "
        f"{place()[0]}, and to {mean} on average. All ranks must evaluate the same points in the "
        "same order. Use platoon_ops.pymc.sample, or pass one random_seed and cores=1."
    )
    abort_if_uncatchable(error)
    raise error


@kernel
def _in_step(own: np.ndarray, total: np.ndarray, count: int, tolerance: float) -> np.ndarray:
    mine, mean = float(own.item()), total.item() / count
    if np.isfinite(mean) and abs(mean - mine) > tolerance * (abs(mine) + 1):
        with numba.objmode():
            _drifted(mine, mean)
    return np.array(True)


def checked_in_step(x: Variable, own: Variable, total: Variable, count: int) -> Variable:
    """``x``, once this rank's number has turned out to be the ranks' mean, to rounding."""
    tolerance = float(np.finfo(own.dtype).eps) ** 0.6
    check = KernelOp(_in_step, (count, tolerance), [pt.TensorType("bool", ())])
    return after(x, check(own, total))


class NotDistributed(PythonOp):
    """A potential that a distributed model skips. A copy that PyMC makes of it cannot."""

    __props__ = ()

    def make_node(self, x: Variable) -> Apply:
        return Apply(self, [x], [pt.scalar()])

    def output_shapes(self, node: Apply, shapes: Any) -> list[Any]:
        return [()]

    def perform(self, *args: Any) -> NoReturn:
        error = PlatoonError(
            "This is a copy of a distributed model, which would see one rank's rows only. Copy, "
            "freeze or change the ordinary model, and then call distribute on the result."
        )
        abort_if_uncatchable(error)
        raise error

    pullback = pushforward = perform
