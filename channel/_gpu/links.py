"""What this rank holds for each group whose arrays are on GPUs."""

import ctypes
import functools

from channel._gpu import abi
from channel._gpu.cuda_mpi import MPITransport


class Link:
    """A group's transport. Its ranks choose that together, in their first collective."""

    def __init__(self, ranks: tuple[int, ...]) -> None:
        self.ranks = ranks
        self.record = abi.Link()
        self.address = ctypes.addressof(self.record)
        self.transport = ""  #: Its name, once it is chosen.
        self.mpi: MPITransport | None = None  #: If that is a CUDA-aware MPI.


@functools.cache
def link_of(ranks: tuple[int, ...]) -> Link:
    """Links last as long as the process: destroying a communicator would need all its ranks."""
    return Link(ranks)
