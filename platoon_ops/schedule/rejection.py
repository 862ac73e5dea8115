"""Telling the other ranks that this rank's call of a compiled function had a bad argument.

If the rank only raised, and its caller went on, its next call would meet the one that the others
are still in, and the ranks would combine the values of different steps.
"""

from pytensor.compile.executor import Function

from channel.extend import Kind, announce_rejection
from platoon_ops._compat.functions import patch_bad_arguments
from platoon_ops.schedule.printing import begin_ops


def _announce(function: Function, error: Exception) -> None:
    """Take the place of the function's first collective, if that stops the call on all its ranks.

    It does if they all form one group, and wait for that collective before they begin another.
    """
    for begin in begin_ops(function):
        sites = [site for site in begin.program.sites if not site.record.compared]
        groups = {site.ranks for site in sites}
        if len(groups) != 1 or any(site.exchange.kind == Kind.MESSAGE for site in sites):
            return
        first = sites[0].exchange
        if not first.started or len(sites) == 1:
            announce_rejection(first.ranks, first.started, error)


def install() -> None:
    """Patch PyTensor's check of arguments. Functions without exchanges are not affected."""
    patch_bad_arguments(_announce)
