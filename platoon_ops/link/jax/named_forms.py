"""Linking a ``NumbaOp`` to a JAX function that has its kernel's name.

A module of kernels may name another in ``JAX_FORMS``, which has a function with the name, the
arguments and the results of each kernel. That is imported only here, so the layers above this one
can give their kernels JAX forms without importing JAX.
"""

import importlib
from collections.abc import Callable
from typing import Any

from pytensor.graph.basic import Apply
from pytensor.link.jax.dispatch import jax_funcify

from platoon_ops.link.jax import kernels  # noqa: F401 (registers the form of all other kernels)
from platoon_ops.link.jax.tracing import typed_arrays
from platoon_ops.ops.numba_op import NumbaOp

_link_other_kernel = jax_funcify.dispatch(NumbaOp)


@jax_funcify.register(NumbaOp)
def _link_named_form(op: NumbaOp, node: Apply, **kwargs: Any) -> Callable[..., Any]:
    forms = getattr(importlib.import_module(op.function.module), "JAX_FORMS", None)
    if forms is None:
        return _link_other_kernel(op, node=node, **kwargs)
    form = getattr(importlib.import_module(forms), op.function.name)
    return lambda *inputs: form(*typed_arrays(inputs, node.inputs), *op.settings)
