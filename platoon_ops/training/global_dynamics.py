"""Rules for synchronous training. Each is one compiled function, which all workers call together.

Construct a rule, give its ``make_rule`` shared variables or lists of them, and then call the rule
with no arguments whenever the workers should synchronise.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pytensor
from pytensor.compile import SharedVariable

from channel import Worker
from channel.extend import PeerEnded, dismissed_ranks, report
from platoon_ops.ops.markers import replicate
from platoon_ops.ops.reductions import all_reduce
from platoon_ops.sharding._annotations import MEANT_TO_DIFFER

__all__ = ["EASGD", "SGD", "AverageSGD", "Downpour", "GlobalDynamics", "Stopped", "SumSGD"]

_Shared = Any  #: A shared variable, or a list of them.


class Stopped(SystemExit):
    """Raised by a rule when the controller has stopped another worker, which closed its Worker.

    Uncaught, it ends the script with exit code 0. Catch it to save the model first.

    Examples
    --------
    >>> from platoon_ops.training.global_dynamics import AverageSGD, Stopped
    >>> w = pytensor.shared(np.ones(2))
    >>> rule = AverageSGD()
    >>> rule.make_rule(w)
    >>> try:
    ...     rule()
    ... except Stopped:
    ...     np.save("w.npy", w.get_value())
    ...     raise
    """


class GlobalDynamics:
    """The base class of synchronous rules.

    For a rule of your own, pass a function to :meth:`register_fn`, directly or from a subclass's
    :meth:`make_rule`.

    Parameters
    ----------
    worker : channel.Worker, optional
        Not needed, since a process has only one Worker.

    Examples
    --------
    A rule that keeps the largest of the workers' values:

    >>> from platoon_ops import all_reduce
    >>> from platoon_ops.training.global_dynamics import GlobalDynamics
    >>> rule = GlobalDynamics()
    >>> w = pytensor.shared(np.array([0.5, rule.worker.global_rank]))
    >>> rule.register_fn(pytensor.function([], [], updates=[(w, all_reduce(w, "max"))]))
    >>> rule()
    >>> w.get_value()
    array([0.5, 1. ])
    """

    def __init__(self, worker: Worker | None = None) -> None:
        if worker is not None:
            self.worker = worker
        self._fn: Callable[[], Any] | None = None

    @property
    def worker(self) -> Worker:
        """This process's :class:`channel.Worker`."""
        return Worker()

    @worker.setter
    def worker(self, worker: Worker) -> None:
        # There is nothing to store, since a process has only one Worker.
        if not isinstance(worker, Worker):
            raise TypeError(f"worker must be a channel.Worker, not {worker!r}.")

    def register_fn(self, fun: Callable[[], Any]) -> None:
        """Make ``fun``, a function of no arguments, the one that calling the rule runs."""
        if not callable(fun):
            raise TypeError(f"A rule must be callable, not {fun!r}.")
        self._fn = fun

    def make_rule(self, *args: Any, **kwargs: Any) -> None:
        """Compile the rule for some shared variables. Each subclass defines the arguments."""
        raise NotImplementedError(f"{type(self).__name__} has no rule: call register_fn.")

    def __call__(self) -> None:
        """Apply the rule once. All workers must call it together."""
        if self._fn is None:
            raise NotImplementedError("Call make_rule or register_fn before the rule itself.")
        try:
            self._fn()
        except PeerEnded:
            dismissed = dismissed_ranks()
            if not dismissed:
                raise
            report(f"platoon-ops: worker {dismissed[0]} has closed, so this one stops too.")
            raise Stopped(0) from None

    def _compile(
        self, *changes: tuple[list[Any], Sequence[Any]], centre: Sequence[Any] = ()
    ) -> None:
        """Compile and register the rule. A change is a list of variables and their new values.

        The variables in ``centre`` take rank 0's values at the first call. It cannot be done here,
        since the user may still set them, and workers need not call ``make_rule`` together.
        """
        updates = [
            (old, new.astype(old.dtype))
            for variables, values in changes
            for old, new in zip(variables, values, strict=True)
        ]
        MEANT_TO_DIFFER.update(old for old, _ in updates)
        function = pytensor.function([], [], updates=updates)
        unshared = list(centre)

        def rule() -> None:
            if unshared:
                _take_from_rank_zero(unshared, type(self).__name__)
                unshared.clear()
            function()

        self.register_fn(rule)


def _take_from_rank_zero(centre: Sequence[Any], rule_name: str) -> None:
    """Give the variables rank 0's values. Rank 0 warns if any differed by more than rounding."""
    worker = Worker()
    name = f"the centre of {rule_name}"
    differs = False
    for variable in centre:
        own = np.asarray(variable.get_value(borrow=True))
        first = np.asarray(worker.broadcast(own, name=name))
        if not np.array_equal(own, first, equal_nan=True):
            differs = differs or not np.allclose(own, first, equal_nan=True)
            variable.set_value(first)
    if worker.all_reduce(differs, "max", name=name) and worker.global_rank == 0:
        warnings.warn(
            f"{rule_name}: the workers' central values differ, so all take rank 0's. To start them "
            "equal, draw them from one seed, or broadcast them.",
            stacklevel=4,
        )


def _as_lists(**arguments: _Shared) -> list[list[Any]]:
    """Return each argument as a list of shared variables, and check that all are equally long."""
    lists = [list(v) if isinstance(v, list | tuple) else [v] for v in arguments.values()]
    for name, variables in zip(arguments, lists, strict=True):
        if not all(isinstance(variable, SharedVariable) for variable in variables):
            raise TypeError(f"{name} must be a shared variable or a list of them.")
        if len(variables) != len(lists[0]):
            raise ValueError(f"{' and '.join(arguments)} must be equally long.")
    return lists


class SGD(GlobalDynamics):
    """Synchronous SGD: replaces each variable by its sum, or its mean, over all workers.

    Parameters
    ----------
    average : bool
        Take the mean instead of the sum.
    worker : channel.Worker, optional
        Not needed, since a process has only one Worker.

    Examples
    --------
    >>> from platoon_ops.training.global_dynamics import SGD
    >>> rule = SGD(average=True)
    >>> update = pytensor.shared(np.array([1.0, 2.0]) + rule.worker.global_rank)
    >>> rule.make_rule(update)
    >>> rule()
    >>> update.get_value()
    array([1.5, 2.5])
    """

    def __init__(self, average: bool = False, worker: Worker | None = None) -> None:
        super().__init__(worker)
        self.average = average

    def make_rule(self, local_updates: _Shared) -> None:
        """Compile the rule.

        Parameters
        ----------
        local_updates : shared variable, or list of them
            The variables to sum or average, such as this worker's gradients or parameters.
        """
        (updates,) = _as_lists(local_updates=local_updates)
        self._compile((updates, all_reduce(updates, "mean" if self.average else "sum")))


class SumSGD(SGD):
    """Replaces each variable by its sum over all workers. It is ``SGD(average=False)``.

    Parameters
    ----------
    worker : channel.Worker, optional
        Not needed, since a process has only one Worker.

    Examples
    --------
    >>> from platoon_ops.training.global_dynamics import SumSGD
    >>> rule = SumSGD()
    >>> update = pytensor.shared(np.array([1.0, 2.0]) + rule.worker.global_rank)
    >>> rule.make_rule(update)
    >>> rule()
    >>> update.get_value()
    array([3., 5.])
    """

    def __init__(self, worker: Worker | None = None) -> None:
        super().__init__(False, worker)


class AverageSGD(SGD):
    """Replaces each variable by its mean over all workers. It is ``SGD(average=True)``.

    Parameters
    ----------
    worker : channel.Worker, optional
        Not needed, since a process has only one Worker.

    Examples
    --------
    >>> from platoon_ops.training.global_dynamics import AverageSGD
    >>> rule = AverageSGD()
    >>> w = pytensor.shared(np.array([1.0, 2.0]) + rule.worker.global_rank)
    >>> rule.make_rule(w)
    >>> rule()
    >>> w.get_value()
    array([1.5, 2.5])
    """

    def __init__(self, worker: Worker | None = None) -> None:
        super().__init__(True, worker)


class EASGD(GlobalDynamics):
    """Synchronous elastic averaging SGD: pulls each worker's parameters and a centre together.

    Each worker computes ``pull = alpha * (local - central)`` and subtracts it from ``local``. The
    sum of all workers' pulls is added to ``central``.

    Parameters
    ----------
    worker : channel.Worker, optional
        Not needed, since a process has only one Worker.

    Examples
    --------
    Rank 0 starts at 4 and rank 1 at 8, so their pulls are 1 and 2.

    >>> from platoon_ops.training.global_dynamics import EASGD
    >>> rule = EASGD()
    >>> local = pytensor.shared(np.array([4.0 + 4 * rule.worker.global_rank]))
    >>> central = pytensor.shared(np.zeros(1))
    >>> rule.make_rule(local, central, alpha=0.25)
    >>> rule()
    >>> local.get_value(), central.get_value()
    (array([3.]), array([3.]))
    """

    def make_rule(self, local_particle: _Shared, central_particle: _Shared, alpha: Any) -> None:
        """Compile the rule.

        Parameters
        ----------
        local_particle : shared variable, or list of them
            This worker's parameters.
        central_particle : shared variable, or list of them
            This worker's copy of the centre. At the first call of the rule all workers take rank
            0's values, with a warning if theirs differed.
        alpha : float or scalar shared variable
            The moving rate: the fraction of its distance to the centre that a worker moves.
        """
        local, central = _as_lists(local_particle=local_particle, central_particle=central_particle)
        common = replicate(central, name="central_particle")
        pulls = [(alpha * (w - c)).astype(w.dtype) for w, c in zip(local, common, strict=True)]
        self._compile(
            (local, [w - d for w, d in zip(local, pulls, strict=True)]),
            (central, [c + d for c, d in zip(central, all_reduce(pulls), strict=True)]),
            centre=central,
        )


class Downpour(GlobalDynamics):
    """Synchronous Downpour: applies all workers' accumulated updates to the global parameters.

    The sum of the accumulated updates is added to the global parameters. Each worker then sets its
    local parameters to the global ones, and its accumulated updates to zero.

    Parameters
    ----------
    average : bool
        Add the mean of the workers' updates instead of their sum.
    worker : channel.Worker, optional
        Not needed, since a process has only one Worker.

    Examples
    --------
    Both workers started at 10, and have each moved by 1.

    >>> from platoon_ops.training.global_dynamics import Downpour
    >>> local, accumulated, central = (pytensor.shared(np.array([x])) for x in (11.0, 1.0, 10.0))
    >>> rule = Downpour()
    >>> rule.make_rule(local, accumulated, central)
    >>> rule()
    >>> local.get_value(), accumulated.get_value(), central.get_value()
    (array([12.]), array([0.]), array([12.]))
    """

    def __init__(self, average: bool = False, worker: Worker | None = None) -> None:
        super().__init__(worker)
        self.average = average

    def make_rule(
        self, local_particle: _Shared, local_acc_updates: _Shared, global_particle: _Shared
    ) -> None:
        """Compile the rule.

        Parameters
        ----------
        local_particle : shared variable, or list of them
            This worker's parameters.
        local_acc_updates : shared variable, or list of them
            The sum of this worker's updates since the last call of the rule.
        global_particle : shared variable, or list of them
            This worker's copy of the global parameters. At the first call of the rule all workers
            take rank 0's values, with a warning if theirs differed.
        """
        local, accumulated, central = _as_lists(
            local_particle=local_particle,
            local_acc_updates=local_acc_updates,
            global_particle=global_particle,
        )
        totals = all_reduce(accumulated, "mean" if self.average else "sum")
        new_central = [g + total for g, total in zip(central, totals, strict=True)]
        self._compile(
            (central, new_central),
            (local, new_central),
            (accumulated, [a.zeros_like() for a in accumulated]),
            centre=central,
        )
