"""Running a function on the shards of a finished model, on new ranks if need be."""

from collections.abc import Callable, Sequence
from typing import Any

from channel.extend import rank_and_size, run_interruptible
from platoon_ops.pymc._groups import count_shards, own_group
from platoon_ops.pymc._interrupts import note_signal
from platoon_ops.pymc._report import Report
from platoon_ops.pymc._same_data import require_same_model
from platoon_ops.pymc._serial import without_deterministics
from platoon_ops.pymc._sharded import (
    ShardDim,
    ShardedModel,
    count_ranks,
    likelihood_only,
    named_dims,
    planned,
)
from platoon_ops.pymc._summed import SummedModel
from platoon_ops.pymc._travel import as_if_here

#: What each rank runs on a model that is spread over its group, such as a sampler.
Job = Callable[[Any], Any]


def _run_shard(job: Job, model: SummedModel, shards: int) -> Any:
    """On a rank that was started for it, run the job. Rank 0 has the result."""
    model.group = own_group(shards)
    result = job(model)
    rank, _ = rank_and_size()
    return result if rank == 0 else None


def on_shards(
    job: Job,
    model: Any,
    dim: ShardDim,
    ranks: int | None,
    shards: int | None,
    hosts: Sequence[str],
) -> Any:
    """Spread a finished model over ranks, call ``job`` with it on each, and return its result.

    Under a launcher this uses the job's ranks. Otherwise it starts ``ranks`` new ones, unless this
    process alone is enough. The other arguments are those of ``sample``.
    """
    rank, size = rank_and_size()
    asked = max(len(hosts), 1) if ranks is None else count_ranks(ranks)
    starts_ranks = size == 1 and (asked > 1 or bool(hosts))
    count = count_shards(shards, asked if starts_ranks else size)
    if dim is None and isinstance(model, ShardedModel):
        dim = model.shard_dims
    if size > 1:
        require_same_model(model)
    lean: SummedModel
    if count == 1:
        named_dims(model, dim)  # A wrong name is an error on any number of ranks.
        lean = without_deterministics(model.source if isinstance(model, ShardedModel) else model)
    else:
        split = planned(model, dim, count)
        if rank == 0:
            Report(model, split).warn()
        lean = likelihood_only(model, split.frozen, dim)
    if starts_ranks:
        # In one pickle, so that variables in the job's options stay the model's.
        args = (job, lean, count)
        run = as_if_here(_run_shard, args)
        return run_interruptible(run, asked, args, hosts=hosts, on_signal=note_signal)[0]
    lean.group = own_group(count)
    return job(lean)
