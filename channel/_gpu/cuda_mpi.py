"""The transport on a CUDA-aware MPI."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from channel._core.errors import PlatoonError
from channel._core.pieces import pieces

Transfers = Sequence[tuple[int, Any]]  #: Pairs of a rank of the group and a contiguous array.

_TAG = 0  #: The handler's notices have tag 1 on the same communicator.


class MPITransport:
    """Transfers by MPI's non-blocking sends and receives, straight from the arrays' own memory.

    ``ranks`` gives the rank in ``comm`` of each member of the group. MPI knows nothing of CUDA
    streams, so ``synchronize`` must wait for the work that fills the arrays.
    """

    def __init__(
        self, comm: Any, ranks: Sequence[int], timeout: float, synchronize: Callable[[], Any]
    ) -> None:
        self._comm = comm
        self._ranks = ranks
        self._timeout = timeout
        self._synchronize = synchronize

    def transfer(self, sends: Transfers, receives: Transfers) -> None:
        """Do all of these sends and receives, and wait for them."""
        self._synchronize()
        pending = []
        for start, transfers in ((self._comm.Irecv, receives), (self._comm.Isend, sends)):
            for rank, x in transfers:
                peer = self._ranks[rank]
                # MPI keeps the order of messages between two ranks, so the pieces pair up.
                pending += [(peer, start(piece, peer, _TAG)) for piece in pieces(x)]
        deadline = time.monotonic() + self._timeout
        for peer, request in pending:
            while not request.Test():
                if time.monotonic() > deadline:
                    raise PlatoonError(
                        f"rank {self._comm.rank} has waited past PLATOON_TIMEOUT for rank {peer}."
                    )
