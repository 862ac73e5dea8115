"""What has been registered for a graph's Ops, on its way to other processes.

A pickle has an Op's class, but not what a notebook has told a dispatcher about that class.
"""

import sys
from collections.abc import Callable, Container, Iterable
from typing import Any

from platoon_ops.sharding._signature import rule

#: The functions, by module, with which a user teaches a back end an Op.
_BACK_ENDS = {
    "pytensor.link.numba.dispatch.basic": ("numba_funcify", "numba_funcify_and_cache_key"),
    "pytensor.link.jax.dispatch.basic": ("jax_funcify",),
}

#: A function from ``functools.singledispatch``, a class of Ops, and what is registered for it.
Registration = tuple[Any, type, Callable[..., Any]]


def users_registrations(op_classes: Container[type]) -> list[Registration]:
    """What the user has registered for these classes, and importing them would not register."""
    found: list[Registration] = [
        (rule, kind, function)
        for kind, function in rule.registry.items()
        if kind in op_classes and function.__qualname__.startswith("register_rule.")
    ]
    for module, names in _BACK_ENDS.items():
        for name in names if module in sys.modules else ():
            dispatcher = getattr(sys.modules[module], name)
            found += [
                (dispatcher, kind, function)
                for kind, function in dispatcher.registry.items()
                if kind in op_classes and "__main__" in (kind.__module__, function.__module__)
            ]
    return found


def register(registrations: Iterable[Registration]) -> None:
    for dispatcher, kind, function in registrations:
        dispatcher.register(kind, function)
