"""What the functions that sample, fit and predict have in common."""

import functools
from collections.abc import Callable, Sequence
from numbers import Number
from typing import Any, TypeVar

import numpy as np

from channel.extend import even_slice, rank_and_size
from platoon_ops.pymc import _results
from platoon_ops.pymc._bambi import refuse_bambi
from platoon_ops.pymc._groups import own_group
from platoon_ops.pymc._launching import Job, on_shards
from platoon_ops.pymc._model import DistributedModel
from platoon_ops.pymc._variables import as_list

Result = TypeVar("Result")
#: The ``compile_kwargs`` of ``pymc.sample`` that only nutpie understands.
_FOR_NUTPIE = (
    *("backend", "gradient_backend", "freeze_model"),
    *("initial_points", "jitter_rvs", "default_initialization_strategy"),
)


def also_in_pymc_order(*names: str) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """Let a function whose first parameter is the model be called as its PyMC counterpart is.

    A call that begins with a number or a string has PyMC's positional parameters, ``names``.
    """

    def decorate(function: Callable[..., Result]) -> Callable[..., Result]:
        @functools.wraps(function)
        def in_either_order(*args: Any, **options: Any) -> Result:
            if not args or not isinstance(args[0], Number | str):
                return function(*args, **options)
            if len(args) > len(names):
                raise TypeError(
                    f"After {', '.join(names)}, {function.__name__} takes keyword arguments only."
                )
            return function(**dict(zip(names, args, strict=False)), **options)

        return in_either_order

    return decorate


def is_rank_zero() -> bool:
    rank, _ = rank_and_size()
    return rank == 0


def run_job(
    job: Job,
    model: Any,
    ranks: int | None,
    shard_dim: str | Sequence[str] | None,
    shards: int | None,
    hosts: Sequence[str],
) -> Any:
    """Call ``job`` on a distributed model, or on the shards of an unsharded one."""
    refuse_bambi(model)
    if not isinstance(model, DistributedModel):
        return on_shards(job, model, shard_dim, ranks, shards, hosts)
    _, size = rank_and_size()
    needs_new_ranks = size == 1 and ranks is not None and ranks > 1
    if hosts or needs_new_ranks:
        raise ValueError("A distributed model has its ranks already. Start them with a launcher.")
    if shards not in (None, model.group.size):
        raise ValueError(f"The model was distributed over {model.group.size} shards, not {shards}.")
    return job(model)


def child_seed(rng: np.random.Generator, index: int = 0) -> int:
    """Return an integer seed from the generator's independent child stream number ``index``."""
    return int(rng.spawn(index + 1)[index].integers(2**30))


def compile_options(options: dict[str, Any]) -> dict[str, Any]:
    """Pick out the options that say how PyMC should compile its functions."""
    keys: list[str] = ["backend", "compile_kwargs"]
    picked = {key: options[key] for key in keys if key in options}
    if given := picked.get("compile_kwargs"):
        picked["compile_kwargs"] = {k: v for k, v in given.items() if k not in _FOR_NUTPIE}
    return picked


def gather_or_slice(
    tree: Any, model: Any, gather: bool, shard_dim: Any = None, shards: Any = None
) -> Any:
    """Return a result with all rows if ``gather`` is true, and else with this rank's rows only.

    A distributed model's result comes in with this rank's rows, and an unsharded one's with all.
    """
    if isinstance(model, DistributedModel):
        return _results.gather(tree, model) if gather else _results.own_rows(tree, model)
    if gather or rank_and_size()[1] == 1:
        return tree
    group = own_group(shards)
    rows = {}
    for dim in _row_dims(model) if shard_dim is None else as_list(shard_dim):
        length = int(model.dim_lengths[dim].eval(mode="FAST_COMPILE"))
        rows[dim] = even_slice(length, group.rank or 0, group.size)
    return tree.map_over_datasets(
        lambda data: data.isel(rows, missing_dims="ignore").copy(deep=True)
    )


def _row_dims(model: Any) -> set[str]:
    """Return the first dimension of each observed variable, where that has a name."""
    dims = [model.named_vars_to_dims.get(rv.name) for rv in model.observed_RVs]
    return {each[0] for each in dims if each and each[0] is not None}
