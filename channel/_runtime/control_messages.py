"""Small JSON messages between ranks, apart from the exchanges, about endings, errors, progress."""

import json
import threading
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

Content = dict[str, Any]


class ControlMessages:
    """Sending never waits, and a message is read only when its receiver asks for its topic.

    ``mpi`` and ``comm`` are None in a world of one.
    """

    def __init__(self, mpi: Any, comm: Any) -> None:
        self._mpi = mpi
        self._comm = comm
        self._inbox: defaultdict[str, list[tuple[int, Content]]] = defaultdict(list)
        self._sending: list[Any] = []
        self._unconfirmed: list[Any] = []
        self._barrier: Any = None
        # A thread may report progress while another, in an exchange, runs the watchdog.
        self._lock = threading.RLock()

    def send(
        self, ranks: Iterable[int], topic: str, content: Content, *, confirmed: bool = False
    ) -> None:
        """With ``confirmed``, the job does not end before the receivers have the message."""
        data = json.dumps([topic, content]).encode()
        with self._lock:
            for rank in ranks:
                if confirmed:
                    self._unconfirmed.append(self._comm.Issend(data, rank))
                else:
                    self._sending.append(self._comm.Isend(data, rank))

    def take(self, topic: str) -> list[tuple[int, Content]]:
        """The sender and the content of each message on a topic that has come since last time."""
        with self._lock:
            if self._comm is not None:
                self._sending = [request for request in self._sending if not request.Test()]
                status = self._mpi.Status()
                while (message := self._comm.Improbe(status=status)) is not None:
                    data = bytearray(status.Get_count())
                    message.Recv(data)
                    its_topic, content = json.loads(data)
                    self._inbox[its_topic].append((status.source, content))
            return self._inbox.pop(topic, [])

    def all_have_ended(self) -> bool:
        """Call this at the end, until it is true. All confirmed messages have then arrived."""
        if self._comm is None:
            return True
        if self._barrier is None and self._mpi.Request.Testall(self._unconfirmed):
            self._barrier = self._comm.Ibarrier()
        return self._barrier is not None and bool(self._barrier.Test())

    def begin_again(self) -> None:
        """After ``all_have_ended`` was true, make it wait for the next end."""
        self._barrier = None
        self._unconfirmed.clear()
