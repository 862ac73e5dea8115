"""How messages pass between the caller of ``channel.run`` and its ranks.

On one host each rank has a Unix socket, over which a large message passes as an open file. Other
hosts share only the working directory, so there each message is a file that its reader looks for.
"""

import contextlib
import itertools
import os
import pickle
import socket
import struct
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from channel._core.memory_files import memory_file

from ._parcels import Parcel, read_parcel

#: The length of the pickle that follows. It is 0 if the message is in the file that comes along.
_HEADER = struct.Struct("=I")
_LONGEST_PAUSE_SECONDS = 0.2
_IGNORING_HANG_UPS = contextlib.suppress(ConnectionError)


def pause_after(waited: float) -> float:
    """How long to sleep before looking for a file again."""
    return min(0.001 + waited / 20, _LONGEST_PAUSE_SECONDS)


def send(connections: Sequence[socket.socket], parcel: Parcel) -> None:
    """Send one message to all. Whoever has hung up is noticed by `receive`."""
    if parcel.is_small:
        data = _HEADER.pack(len(parcel.pickled)) + parcel.pickled
        for connection in connections:
            with _IGNORING_HANG_UPS:
                connection.sendall(data)
        return
    with memory_file("platoon") as file:
        parcel.write(file)
        for connection in connections:
            with _IGNORING_HANG_UPS:
                socket.send_fds(connection, [_HEADER.pack(0)], [file.fileno()])


class HungUp(Exception):
    """The process at the other end of a socket has closed it, or has ended."""


def receive(connection: socket.socket, *, mapped: bool) -> Any:
    try:
        header, files, _, _ = socket.recv_fds(connection, _HEADER.size, 1)
    except ConnectionError:
        raise HungUp from None
    if not header:
        raise HungUp
    if not files:
        (length,) = _HEADER.unpack(header)
        return pickle.loads(connection.recv(length, socket.MSG_WAITALL))
    try:
        return read_parcel(files[0], mapped=mapped)
    finally:
        os.close(files[0])


class Mailbox:
    """A series of messages from one writer, as numbered files. Each process has its own object."""

    def __init__(self, folder: Path, name: str) -> None:
        self._paths = (folder / f"{name}-{number}" for number in itertools.count())
        self._next = next(self._paths)
        self._passed: list[Path] = []

    def _advance(self) -> Path:
        self._passed.append(self._next)
        self._next = next(self._paths)
        return self._passed[-1]

    def put(self, parcel: Parcel) -> None:
        draft = self._next.with_suffix(".draft")
        with open(draft, "wb") as file:
            parcel.write(file)
        draft.rename(self._advance())

    def has_message(self) -> bool:
        # NFS remembers for up to a minute that a file was missing, but not once a folder is listed.
        return self._next.name in os.listdir(self._next.parent)

    def take(self, *, mapped: bool) -> Any:
        began = time.monotonic()
        while not self.has_message():
            time.sleep(pause_after(time.monotonic() - began))
        with open(self._advance(), "rb") as file:
            return read_parcel(file.fileno(), mapped=mapped)

    def remove_passed(self) -> None:
        """Delete the messages so far, which all their readers must have taken."""
        while self._passed:
            self._passed.pop().unlink()
