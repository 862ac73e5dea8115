"""The one set of ranks that this process keeps between calls."""

import atexit
import contextlib
import os
import threading
from collections.abc import Iterator, Mapping, Sequence

from ._ranks import Ranks, Shape

#: How long idle ranks have to run their exit handlers.
_EXIT_SECONDS = 5.0

_ranks: Ranks | None = None
_lock = threading.RLock()  #: Calls from several threads take turns.


@contextlib.contextmanager
def warm_ranks(shape: Shape) -> Iterator[Ranks]:
    """The warm ranks, for this thread alone. They are new ones unless those at hand suit."""
    global _ranks
    with _lock:
        if _ranks is None or not _ranks.suit(shape):
            stop_ranks()
            _ranks = Ranks(shape)
        yield _ranks


def must_start_ranks(
    n: int, *, hosts: Sequence[str] = (), env: Mapping[str, str] | None = None
) -> bool:
    """Whether a call on warm ranks with these arguments would have to start them."""
    with _lock:
        return _ranks is None or not _ranks.suit(Shape.checked(n, (), hosts, env))


def stop_ranks() -> None:
    """End the ranks that are being kept warm, if there are any, and free their memory.

    The next call that needs ranks starts new ones. They also end when this process does.

    Examples
    --------
    >>> import os, channel
    >>> first = channel.run(os.getpid, 2, warm=True)
    >>> channel.run(os.getpid, 2, warm=True) == first
    True
    >>> channel.stop_ranks()
    >>> channel.run(os.getpid, 2, warm=True) == first
    False
    """
    global _ranks
    with _lock:
        if _ranks is not None:
            _ranks.stop(_EXIT_SECONDS)
            _ranks = None


def _stop_at_exit() -> None:
    # A daemon thread may be in a call for ever. The launcher then ends when this process has.
    if _ranks is not None and _lock.acquire(blocking=False):
        _ranks.stop(_EXIT_SECONDS)
        _lock.release()


def _forget_in_child() -> None:
    global _ranks, _lock
    if _ranks is not None:
        _ranks.disown()
    _ranks, _lock = None, threading.RLock()


atexit.register(_stop_at_exit)
os.register_at_fork(after_in_child=_forget_in_child)
