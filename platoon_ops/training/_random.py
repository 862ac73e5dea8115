"""Random numbers that differ by rank, as dropout needs when each rank has its own rows."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from channel import Group
from channel.extend import integer, rank_and_size
from platoon_ops.ops.generators import SeededGenerator


def rank_seed(seed: int, *, group: Group | None = None) -> int:
    """Derive this rank's own seed from one that all ranks share.

    The streams of different ranks and seeds are independent. With ``seed + rank``, rank 1 of one
    run would repeat rank 0 of the run with the next seed. A rank's seed does not depend on the
    number of ranks.

    Parameters
    ----------
    seed : int
        The run's seed, 0 or more.
    group : Group, optional
        The ranks that must differ; by default, all. The seed follows the position in the group.
        With a mesh's data axis, ranks that work on the same rows thus draw the same numbers.

    Examples
    --------
    >>> from channel import Worker
    >>> from platoon_ops.training import rank_seed
    >>> rng = pytensor.shared(np.random.default_rng(rank_seed(0)))
    >>> next_rng, mask = pt.random.bernoulli(0.5, size=20, rng=rng, return_next_rng=True)
    >>> draw = pytensor.function([], mask, updates=[(rng, next_rng)])
    >>> first, second = Worker().all_gather(draw())
    >>> np.array_equal(first, second)
    False
    """
    if integer(seed, "seed") < 0:
        raise ValueError(f"seed must be 0 or more, not {seed}.")
    rank = rank_and_size()[0]
    if group is not None:
        if not isinstance(group, Group):
            raise TypeError(f"group must come from worker.group() or worker.mesh(), not {group!r}.")
        if rank not in group.ranks:
            raise ValueError(f"rank {rank} is not in the group {list(group.ranks)}.")
        rank = group.ranks.index(rank)
    (word,) = np.random.SeedSequence(int(seed), spawn_key=(rank,)).generate_state(1, np.uint64)
    return int(word) >> 2  # This leaves room in an int64 for rank_generator to add the step.


def rank_generator(seed: int, step: Any, *, group: Group | None = None) -> Variable:
    """Return a symbolic random generator that depends on the seed, the step and the rank alone.

    Its only state is the step, which is the same on all ranks. Use it under JAX, where a function
    draws from a private copy of a shared generator, which a checkpoint neither saves nor restores.
    Under Numba prefer :func:`rank_seed`, since a function with this generator is not cached.

    Parameters
    ----------
    seed, group
        As for :func:`rank_seed`.
    step : integer scalar tensor
        A count, 0 or more, that is new in each call: usually a shared variable that goes up by one.

    Examples
    --------
    >>> from channel import Worker
    >>> from platoon_ops.training import rank_generator
    >>> step = pytensor.shared(0)
    >>> _, noise = pt.random.normal(rng=rank_generator(0, step), return_next_rng=True)
    >>> draw = pytensor.function([], noise, updates=[(step, step + 1)])
    >>> np.unique([Worker().all_gather(draw()) for _ in range(3)]).size  # 3 steps on 2 ranks
    6
    """
    if not isinstance(step, Variable) or step.ndim or "int" not in step.dtype:
        raise TypeError(
            f"step must be an integer scalar tensor that counts the calls, not {step!r}."
        )
    return SeededGenerator()(np.int64(rank_seed(seed, group=group)) + pt.cast(step, "int64"))
