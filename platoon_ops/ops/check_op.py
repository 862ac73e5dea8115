"""The base class of kernels that only check their inputs."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import pytensor.tensor as pt

from platoon_ops.ops.numba_op import NumbaOp


class CheckOp(NumbaOp):
    """An Op whose function raises an error, or else returns True.

    Under JAX the device evaluates :meth:`fails`, and the host runs the function only if that holds.
    """

    def output_types(self, inputs: Sequence[Any]) -> Sequence[Any]:
        return [pt.TensorType("bool", ())]

    def fails(self, xp: ModuleType, *inputs: Any) -> Any:
        """Whether the function would raise, worked out with the array library ``xp``."""
        raise NotImplementedError
