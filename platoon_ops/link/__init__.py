"""The back ends. Importing this registers them with PyTensor."""

import platoon_ops.link.numba  # noqa: F401
