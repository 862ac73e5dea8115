"""``channel.run``: a job from a script or a notebook."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ._ranks import Ranks, Shape, task_of
from ._warm import warm_ranks


def run(
    fn: Callable[..., Any],
    n: int,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    devices: Sequence[str] = (),
    hosts: Sequence[str] = (),
    env: Mapping[str, str] | None = None,
    warm: bool = False,
) -> list[Any]:
    """Start ``n`` ranks, call ``fn(*args, **kwargs)`` on each, and return their results in order.

    Call it from a script or a notebook that is not itself a rank. The ranks' output is printed in
    this process. If a rank raises, the others are stopped and its exception is raised here, with
    the rank's traceback as its cause. An interrupt stops them all.

    Parameters
    ----------
    fn : callable
        The function to run. It may be defined in a notebook or be a closure, since it is sent
        with cloudpickle.
    n : int
        The number of ranks.
    args : tuple, optional
        The positional arguments of ``fn``, the same on every rank.
    kwargs : dict, optional
        Its keyword arguments.
    devices : list of str, optional
        The ranks' devices, such as ``"cuda0"``, as for ``platoon-launcher -D``.
    hosts : list of str, optional
        The hosts to run on, as for ``platoon-launcher -H``. They must share the working
        directory. By default, all ranks run on this host, even inside a scheduler's job.
    env : dict, optional
        Variables to add to the ranks' environment.
    warm : bool
        Keep the ranks for the next such call, which then need not start processes or import
        modules. See :func:`stop_ranks`.

    Returns
    -------
    list
        What ``fn`` returned on each rank.

    Examples
    --------
    >>> import channel
    >>> def total(x):
    ...     worker = channel.Worker()
    ...     return worker.global_rank, int(worker.all_reduce(x + worker.global_rank))
    >>> channel.run(total, 2, args=(10,))
    [(0, 21), (1, 21)]
    """
    shape = Shape.checked(n, devices, hosts, env)
    task = task_of(fn, args, kwargs)
    if warm:
        with warm_ranks(shape) as ranks:
            return ranks.call(task)
    ranks = Ranks(shape)
    try:
        results = ranks.call(task)
        ranks.finish()
    finally:
        ranks.kill()
    return results
