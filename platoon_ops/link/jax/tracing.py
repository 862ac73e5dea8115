"""Getting a node's inputs into the form that is needed while JAX traces."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from pytensor.graph.basic import Variable
from pytensor.link.jax.dispatch import jax_typify

from channel import PlatoonError


def concrete_integers(x: Any, user: object) -> np.ndarray:
    """Return ``x`` as a NumPy array. If JAX only traces it, raise an error that names ``user``."""
    if isinstance(x, jax.core.Tracer):
        raise PlatoonError(
            f"{user} needs a dynamic shape, and JAX has none. Give the inputs static shapes, as in "
            "pt.tensor(shape=(64, 64)), or use the Numba linker."
        )
    return np.array(x, np.int64)


def as_constant(x: Any) -> Any:
    """Return a NumPy value in the form of a graph's constants, which JAX does not trace."""
    with jax.ensure_compile_time_eval():
        return jax_typify(np.asarray(x))


def typed_arrays(values: Sequence[Any], variables: Sequence[Variable]) -> list[Any]:
    """Cast each value to its variable's dtype, as PyTensor passes constants as Python numbers."""
    pairs = zip(values, variables, strict=True)
    return [jnp.asarray(x).astype(jnp.result_type(variable.dtype)) for x, variable in pairs]
