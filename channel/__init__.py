"""The runtime of platoon-ops: processes, groups and exchanges of arrays."""

import importlib as _importlib
import typing as _typing

from channel._environment import PlatoonError
from channel._exits import install_exception_hook as _install_exception_hook

if _typing.TYPE_CHECKING:
    from channel._control.controller import Controller
    from channel._run import run
    from channel._worker import Worker

__all__ = ["Controller", "PlatoonError", "Worker", "run"]

# Loaded on first use, so that the launcher's processes start without NumPy or ZeroMQ.
_HOMES = {"Controller": "_control.controller", "Worker": "_worker", "run": "_run"}


def __getattr__(name: str) -> _typing.Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'channel' has no attribute {name!r}")
    return getattr(_importlib.import_module(f"channel.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__


_install_exception_hook()
