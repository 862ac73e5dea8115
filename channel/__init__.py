"""The runtime of platoon-ops: processes, groups and exchanges of arrays."""

from channel._environment import PlatoonError
from channel._exits import install_exception_hook as _install_exception_hook
from channel._worker import Worker

__all__ = ["PlatoonError", "Worker"]

_install_exception_hook()
