"""The JAX forms of the Ops that are Numba kernels, unless their class has one of its own.

A module of kernels may name another in ``JAX_FORMS``, which has a function with the name, the
arguments and the results of each kernel. That is imported only here, so the layers above this one
can give their kernels JAX forms without importing JAX.
"""

import importlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from pytensor.graph.basic import Apply
from pytensor.link.jax.dispatch import jax_funcify

from platoon_ops.link.jax.tracing import concrete_integers, typed_arrays
from platoon_ops.ops.numba_op import NumbaOp
from platoon_ops.ops.shape_kernels import ShapeKernel


def _on_host(op: NumbaOp, node: Apply) -> Callable[..., Any]:
    """Call the kernel on the host. JAX needs its results' shapes, so it first runs on zeros."""

    def kernel(*inputs: Any) -> Any:
        arrays = typed_arrays(inputs, node.inputs)
        trial = op.compute(*(np.zeros(x.shape, x.dtype) for x in arrays))
        types = [jax.ShapeDtypeStruct(y.shape, jnp.result_type(y.dtype)) for y in trial]

        def compute(*values: Any) -> list[np.ndarray]:
            return [
                y.astype(t.dtype, copy=False)
                for y, t in zip(op.compute(*values), types, strict=True)
            ]

        results = jax.pure_callback(compute, types, *arrays)
        return results if len(results) > 1 else results[0]

    return kernel


@jax_funcify.register(NumbaOp)
def _link_kernel(op: NumbaOp, node: Apply, **kwargs: Any) -> Callable[..., Any]:
    forms = getattr(importlib.import_module(op.function.module), "JAX_FORMS", None)
    if forms is None:  # A graph that an earlier release pickled may have such a kernel.
        return _on_host(op, node)
    form = getattr(importlib.import_module(forms), op.function.name)
    return lambda *inputs: form(*typed_arrays(inputs, node.inputs), *op.settings)


@jax_funcify.register(ShapeKernel)
def _link_shape_kernel(op: ShapeKernel, **kwargs: Any) -> Callable[..., Any]:
    """Evaluate the kernel while JAX traces, so that shapes can depend on its results."""

    def evaluate(*inputs: Any) -> Any:
        results = op.compute(*(concrete_integers(x, "A distributed tensor") for x in inputs))
        return results if len(results) > 1 else results[0]

    return evaluate
