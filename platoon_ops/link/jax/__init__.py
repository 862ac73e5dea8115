"""The JAX forms of the Ops. This is imported when a graph first asks for them."""

from platoon_ops.link.jax import blocks, conv, exchanges, kernels, local, named_forms, pool  # noqa: F401
