"""``platoon-launcher``: start a script on several ranks, and end them all when one fails.

The launcher (`_job`) starts mpiexec, which starts one supervisor (`_supervisor`) per rank, which
starts the script (`_runner`). mpiexec alone does not say which rank failed or why, overlooks a
rank that fails before MPI has started, and leaves the ranks' children running.
"""

from ._cli import main

__all__ = ["main"]
