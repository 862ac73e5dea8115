"""The back ends. Importing this registers them with PyTensor."""

from platoon_ops.link import jax_rewrites, jax_sums, numba  # noqa: F401
