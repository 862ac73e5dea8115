"""The exceptions of platoon-ops, and the advice that several of them give."""

BACKWARD_ADVICE = (
    "A backward exchange is missing on some rank: pytensor.grad leaves out those that do not "
    "lie between its wrt and its cost. Use platoon_ops.grad or value_and_grad on every rank, "
    "and tie unused results into the cost with consume."
)


class PlatoonError(Exception):
    """An exchange or a job went wrong. The message names the ranks and the cause.

    Examples
    --------
    >>> from channel import PlatoonError, Worker
    >>> try:
    ...     Worker().all_reduce(np.ones(2 + Worker().global_rank))
    ... except PlatoonError as error:
    ...     print(error)
    all_reduce(sum) at ...: rank 0 has float64 (2,), rank 1 has float64 (3,). Shapes must agree.
    """

    __module__ = "channel"


class PeerEnded(PlatoonError):
    """A rank waited for one that has left the job."""


class PeerTypeError(PlatoonError, TypeError):
    """Another rank's call raised a TypeError. One ``except`` clause then serves all ranks."""


class PeerValueError(PlatoonError, ValueError):
    """Another rank's call raised a ValueError."""
