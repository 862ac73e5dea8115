"""What the launcher has been asked to run."""

import collections
import dataclasses
import shlex
import socket
import sys

from ._mpiexec import mpiexec_command
from ._placement import Place


@dataclasses.dataclass
class Request:
    command: list[str]  #: The ranks' script and its arguments.
    places: list[Place]
    logs: str = ""  #: The folder for the processes' output; empty for the terminal.
    mpi_args: list[str] = dataclasses.field(default_factory=list)
    is_experiment: bool = False
    controller: list[str] = dataclasses.field(default_factory=list)  #: Its script and arguments.
    control_address: str = ""

    @property
    def leaves_this_host(self) -> bool:
        here = ("", "localhost", socket.gethostname(), socket.gethostname().partition(".")[0])
        return any(place.host not in here for place in self.places)

    def mpiexec(self) -> list[str]:
        """The words that start a program on every place."""
        if len(self.places) == 1 and not self.leaves_this_host:
            return []
        slots = collections.Counter(place.host for place in self.places if place.host)
        return mpiexec_command(len(self.places), slots) + self.mpi_args

    def name_of(self, rank: int) -> str:
        if rank < 0:
            return "the controller"
        host = self.places[rank].host
        name = f"worker {rank} (rank {rank})" if self.is_experiment else f"rank {rank}"
        return f"{name} on {host}" if host else name

    def describe(self) -> str:
        """The commands, less the supervisor that stands before each script."""
        lines = [
            f"# rank {rank}: {place.device or 'cpu'} on {place.host or socket.gethostname()}"
            for rank, place in enumerate(self.places)
        ]
        if self.controller:
            lines.append(shlex.join([sys.executable, *self.controller]))
        return "\n".join([*lines, shlex.join([*self.mpiexec(), sys.executable, *self.command])])
