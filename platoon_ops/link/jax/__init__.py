"""The JAX forms of the Ops. This is imported when a graph first asks for them."""

from platoon_ops.link.jax import (  # noqa: F401
    blocks,
    checks,
    conv,
    derivatives,
    exchanges,
    kernels,
    local,
    pool,
)
