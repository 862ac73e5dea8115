"""Small helpers for a model's variables, which may be tensors or xtensors."""

import hashlib
import importlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import graph_inputs


def as_plain_tensor(x: Variable) -> Variable:
    """Return ``x`` as an ordinary tensor, dropping the names of its axes if it is an xtensor."""
    return pt.as_tensor(x, allow_xtensor_conversion=True)


def as_list(items: Any) -> list[Any]:
    """Return a list, tuple or set as a list, and anything else as a list of one item."""
    return list(items) if isinstance(items, list | tuple | set) else [items]


def input_arrays(
    variables: Iterable[Variable], blockers: Iterable[Variable] = ()
) -> list[np.ndarray]:
    """Return the constant and shared arrays that the variables depend on, leaving out scalars.

    The search does not go past the variables in ``blockers``.
    """
    values = [
        x.get_value(borrow=True) if hasattr(x, "get_value") else getattr(x, "data", None)
        for x in graph_inputs(list(variables), list(blockers))
    ]
    return [x for x in values if isinstance(x, np.ndarray) and x.ndim]


def array_digest(x: np.ndarray) -> str:
    """Return a hash of an array's entries, for comparing between ranks."""
    return hashlib.sha256(np.ascontiguousarray(x)).hexdigest()


def typed_like(value: Variable, x: Variable) -> Variable:
    """Return the tensor ``x`` with the named axes of ``value``, if that is an xtensor."""
    if not hasattr(value.type, "dims"):
        return x
    return importlib.import_module("pytensor.xtensor").as_xtensor(x, dims=value.type.dims)
