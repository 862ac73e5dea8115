"""The back ends. Importing this registers them with PyTensor."""

import platoon_ops.link.numba
import platoon_ops.link.static  # noqa: F401
