"""Showing a compiled function's schedule."""

from typing import IO, Any

from platoon_ops.schedule.debug_mode import RunOnce
from platoon_ops.schedule.tokens import Begin


def begin_ops(function: Any) -> list[Begin]:
    """The op that holds a compiled function's schedule, or none if it has no exchanges."""
    ops = [node.op for node in function.maker.fgraph.apply_nodes]
    ops += [op.hidden for op in ops if isinstance(op, RunOnce)]
    return [op for op in ops if isinstance(op, Begin)]


def print_schedule(function: Any, file: IO[str] | None = None) -> None:
    """Print the exchanges of a compiled function, in the order in which this rank runs them.

    Parameters
    ----------
    function : pytensor.compile.Function
        The result of ``pytensor.function``.
    file : file object, optional
        Where to print; by default, the standard output.

    Examples
    --------
    >>> from platoon_ops import all_reduce, print_schedule
    >>> x = pt.dvector()
    >>> cost = all_reduce(x).sum()
    >>> print_schedule(pytensor.function([x], pytensor.grad(cost, x)))
    all_reduce(sum) at ...: float64 (?,)
    backward all_reduce(sum) at ...: float64 (?,)
    """
    if not hasattr(function, "maker"):
        raise TypeError(f"print_schedule takes the result of pytensor.function, not {function!r}.")
    lines = [line for begin in begin_ops(function) for line in begin.lines]
    print("\n".join(lines) or "no exchanges", file=file)
