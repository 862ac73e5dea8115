"""Checking that all ranks hold the same finished model, where each does a share of its work."""

import hashlib

import numpy as np
import pymc as pm
from pytensor.compile import SharedVariable
from pytensor.graph.traversal import graph_inputs
from scipy import sparse

from channel import PlatoonError
from platoon_ops.pymc._groups import all_gather_objects


def require_same_model(model: pm.Model) -> None:
    """Raise on all ranks unless their models have the same arrays and numbers, as they are now."""
    hashes = []
    for x in graph_inputs([*model.named_vars.values(), *model.rvs_to_values.values()]):
        value = (
            x.get_value(borrow=True) if isinstance(x, SharedVariable) else getattr(x, "data", None)
        )
        if sparse.issparse(value):
            value = sparse.csr_array(value).data
        if isinstance(value, np.ndarray):
            hashes.append(hashlib.sha256(np.ascontiguousarray(value)).digest())
    first, *others = all_gather_objects(sorted(hashes), "the model's data")
    for rank, other in enumerate(others, 1):
        if other != first:
            raise PlatoonError(
                f"All ranks must hold the same finished model, and the data of rank {rank} differs "
                "from rank 0's. Give every rank all the data, also in set_data, do and observe. If "
                "each has its own rows, use distribute."
            )
