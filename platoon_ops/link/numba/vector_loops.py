"""Giving a marked function the exponentials and logarithms of ``vector_math``.

Each is a loop of its own. Within one of PyTensor's fused loops the compiler does not vectorise
them, and they are then slower than the library's.
"""

import ctypes
import functools
import math
import platform
from collections.abc import Callable, Sequence
from typing import Any

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile import optdb
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import GraphRewriter, MergeOptimizer
from pytensor.tensor.elemwise import Elemwise

from platoon_ops.link.numba import vector_math
from platoon_ops.ops.consume import Consume
from platoon_ops.ops.numba_op import NumbaOp

_SHORTEST = 128  #: For fewer entries, one more loop and its array cost more than they save.
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3  # From malloc.h.


class WithVectorMath(Consume):
    """Returns its input, and marks the function that computes it."""


class _Entrywise(NumbaOp):
    def output_types(self, inputs: Sequence[Variable]) -> Sequence[Any]:
        return [inputs[0].type]

    def output_shapes(self, node: Apply, shapes: Sequence[Any]) -> list[Any]:
        return [shapes[0]]


_exp, _log, _log1p = map(_Entrywise, (vector_math.exp, vector_math.log, vector_math.log1p))


def _scalar_op(x: Variable) -> type:
    return type(getattr(x.owner and x.owner.op, "scalar_op", None))


def _exp_of_minus_abs(x: Variable) -> Variable:
    """It is the same for ``-x``, so both outcomes of a logit and their gradients share it."""
    while _scalar_op(x) is ps.Neg:
        (x,) = x.owner.inputs
    return _exp(-abs(x))


def _softplus(x: Variable) -> Variable:
    return pt.maximum(x, 0) + _log1p(_exp_of_minus_abs(x))


def _sigmoid(x: Variable) -> Variable:
    small = _exp_of_minus_abs(x)
    return pt.switch(x >= 0, 1, small) / (1 + small)


_FORMS: dict[type, Callable[[Variable], Variable]] = {
    ps.Exp: _exp,
    ps.Log: _log,
    ps.Log1p: _log1p,
    ps.Softplus: _softplus,
    ps.Sigmoid: _sigmoid,
}


@functools.cache
def _keep_freed_memory() -> None:
    """Let this process keep the arrays of one call for the next.

    The loops need arrays between them. glibc would hand those back to the system after each call,
    and to fault them in again takes several times as long as the arithmetic.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # The most that all versions accept.
        mallopt(_M_TRIM_THRESHOLD, 512 << 20)
        mallopt(_M_TOP_PAD, 64 << 20)  # A whole heap of a thread, such as nutpie's.


class UseVectorMath(GraphRewriter):
    def apply(self, fgraph: FunctionGraph) -> None:
        if not any(isinstance(node.op, WithVectorMath) for node in fgraph.apply_nodes):
            return
        _keep_freed_memory()
        for node in fgraph.toposort():
            out = node.outputs[0]
            if not isinstance(node.op, Elemwise) or _scalar_op(out) not in _FORMS:
                continue
            (x,) = node.inputs
            is_long = None in x.type.shape or math.prod(x.type.shape) >= _SHORTEST
            if is_long and x.dtype == "float64":
                fgraph.replace(out, _FORMS[_scalar_op(out)](x), reason="vector math")
        MergeOptimizer().rewrite(fgraph)


# After ops such as a softmax have been replaced by their parts, and before the fusion itself.
optdb["elemwise_fusion"].register("platoon_vector_math", UseVectorMath(), "numba", position=0.75)
