"""Small JSON notes between ranks, beside the exchanges, for when something is wrong."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

Note = dict[str, Any]


class Notes:
    """Posting never waits, and a note is read only when its receiver looks."""

    def __init__(self, mpi: Any, comm: Any) -> None:
        self._mpi = mpi
        self._comm = comm
        self._sending: list[Any] = []

    def post(self, ranks: Iterable[int], **note: Any) -> None:
        data = json.dumps(note).encode()
        self._sending += [self._comm.Isend(data, rank) for rank in ranks]

    def read(self) -> Iterator[tuple[int, Note]]:
        if self._comm is None:
            return
        self._sending = [request for request in self._sending if not request.Test()]
        status = self._mpi.Status()
        while (message := self._comm.Improbe(status=status)) is not None:
            data = bytearray(status.Get_count())
            message.Recv(data)
            yield status.source, json.loads(data)
