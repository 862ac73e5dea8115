"""The runtime of platoon-ops: processes, groups and exchanges of arrays."""

import importlib as _importlib
import typing as _typing

from channel._core.errors import PlatoonError
from channel._core.old_paths import serve_old_paths as _serve_old_paths
from channel._runtime.abort import install_exception_hook as _install_exception_hook

if _typing.TYPE_CHECKING:
    from channel._controller import Controller
    from channel._core.group import Group, Mesh
    from channel._worker import Worker
    from channel.launcher._api import run
    from channel.launcher._warm import stop_ranks

__all__ = ["Controller", "Group", "Mesh", "PlatoonError", "Worker", "run", "stop_ranks"]

# Loaded on first use, so that the launcher's processes start without NumPy or ZeroMQ.
_HOMES = {
    "Controller": "_controller",
    "Group": "_core.group",
    "Mesh": "_core.group",
    "Worker": "_worker",
    "run": "launcher._api",
    "stop_ranks": "launcher._warm",
}


def __getattr__(name: str) -> _typing.Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'channel' has no attribute {name!r}")
    return getattr(_importlib.import_module(f"channel.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__


_install_exception_hook()
_serve_old_paths()
