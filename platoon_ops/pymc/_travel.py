"""Giving ranks that were started for a model all that its caller knows about it.

A distribution's log-probability is no part of its Op. It is registered with a dispatcher when the
distribution is defined, which for a ``CustomDist`` or in a notebook happens in the caller alone.
"""

import functools
import importlib
import io
import sys
from collections.abc import Callable
from typing import Any

import cloudpickle
from pytensor.graph.op import Op

from platoon_ops._compat.pymc import DISPATCHERS, REGISTERING_MODULES
from platoon_ops._compat.pytensor import with_present_flags
from platoon_ops.sharding._registrations import Registration, register, users_registrations


class _OpFinder(cloudpickle.Pickler):
    """Notes the classes of the Ops in what it dumps, be they in a graph, an Op or a closure."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO(), protocol=5, buffer_callback=lambda buffer: None)
        self.classes: set[type] = set()

    def reducer_override(self, item: object) -> Any:
        if isinstance(item, type) and issubclass(item, Op):
            self.classes.update(base for base in item.__mro__ if issubclass(base, Op))
        return super().reducer_override(item)


def _registrations(cargo: object) -> list[Registration]:
    finder = _OpFinder()
    finder.dump(cargo)
    found: list[Registration] = []
    known: set[type] = set()
    while new := finder.classes - known:  # A log-probability may use yet another distribution.
        known |= new
        more = users_registrations(new)
        for dispatcher in DISPATCHERS:
            more += [(dispatcher, k, f) for k, f in dispatcher.registry.items() if k in new]
        finder.dump(more)
        found += more
    return found


def _call(
    modules: list[str], registrations: list[Registration], function: Callable[..., Any], *args: Any
) -> Any:
    for name in modules:
        importlib.import_module(name)
    register(registrations)
    return function(*args)


def as_if_here(function: Callable[..., Any], cargo: object) -> Callable[..., Any]:
    """The function, to be called on a rank with arguments that have the models in ``cargo``."""
    modules = [name for name in REGISTERING_MODULES if name in sys.modules]
    return with_present_flags(functools.partial(_call, modules, _registrations(cargo), function))
