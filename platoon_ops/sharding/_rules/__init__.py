"""The sharding rules for PyTensor's ops and ours. Importing a module registers its rules."""

from platoon_ops.sharding._rules import (  # noqa: F401
    advanced_indexing,
    creation,
    elementwise,
    maps,
    nn,
    products,
    reductions,
    reshaping,
    slicing,
)
