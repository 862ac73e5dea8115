"""Giving a compressor's state its shape before XLA compiles a step.

If a gradient's type does not tell its shape, its residual and its basis are empty until the first
step. XLA would then compile the whole step twice, once for each shape of the state. So the first
call only traces the step to learn the shapes, and runs it on zeros, which mean the same as empty.
"""

from typing import Any

import jax
import numpy as np
from pytensor.graph.fg import FunctionGraph

from platoon_ops._compat.jax import Function, patch_jit
from platoon_ops.ops.numba_op import NumbaOp
from platoon_ops.training._compression import numba_dense, numba_packed

_KERNEL_MODULES = (numba_dense.__name__, numba_packed.__name__)


def _state_of_compressors(fgraph: FunctionGraph) -> dict[int, int]:
    """Map the position of each updated input that a compressor reads to that of its new value."""
    read = {
        variable
        for node in fgraph.apply_nodes
        if isinstance(node.op, NumbaOp) and node.op.function.module in _KERNEL_MODULES
        for variable in node.inputs[1:]  # The first is the gradient.
    }
    updates = fgraph.update_mapping or {}
    return {old: new for new, old in updates.items() if fgraph.inputs[old] in read}


def _with_sized_state(fgraph: FunctionGraph, jitted: Function) -> Function:
    state = _state_of_compressors(fgraph)
    if not state:
        return jitted
    # The basis of a matrix that PowerSGD sends whole stays empty, and is no reason to trace again.
    final_shapes: dict[int, tuple[int, ...]] = {}

    def step(*arguments: Any) -> Any:
        values = list(arguments)
        unsized = [
            i for i in state if not values[i].size and values[i].shape != final_shapes.get(i)
        ]
        if unsized:
            results = jax.eval_shape(lambda: jitted(*arguments))
            for i in unsized:
                final_shapes[i] = results[state[i]].shape
                values[i] = np.zeros(final_shapes[i], values[i].dtype)
        return jitted(*values)

    return step


patch_jit(_with_sized_state)
