"""Ctrl-C during a call on warm ranks."""

# The signal module's wrappers of these functions would double the time of a call in this process.
import _signal  # type: ignore[import-not-found]
import signal
import threading
from types import FrameType
from typing import Any

#: After Ctrl-C, how long a call has to finish before the ranks are stopped.
_FINISH_SECONDS = 1.0


class DeferredInterrupt:
    """Holds back Ctrl-C for a moment, so that a short call ends with all its updates made."""

    def __init__(self) -> None:
        self._previous: Any = None  #: The user's handler, if we have taken its place.
        self._timer: threading.Timer | None = None
        self._is_held = False

    def __enter__(self) -> None:
        if threading.current_thread() is threading.main_thread():
            handler = _signal.getsignal(_signal.SIGINT)
            if callable(handler):
                self._previous = handler
                _signal.signal(_signal.SIGINT, self._handle)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self._timer is None:
            self._is_held = True
            arguments = threading.get_ident(), number
            self._timer = threading.Timer(_FINISH_SECONDS, signal.pthread_kill, arguments)
            self._timer.start()
        else:  # A second one, from the user or from the timer.
            self._is_held = False
            self._previous(number, frame)

    def __exit__(self, *exception: object) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self._previous is not None:
            _signal.signal(_signal.SIGINT, self._previous)
        if self._is_held:
            self._previous(signal.SIGINT, None)
