"""Joining the ranks' models of their own rows, and checking that they fit together."""

import hashlib
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import pymc as pm
from pytensor.graph.basic import Variable

from channel import PlatoonError
from platoon_ops._compat.pymc import UNOBSERVED_SUFFIX, jittered_initial_point
from platoon_ops.pymc._groups import all_gather_objects, own_group
from platoon_ops.pymc._model import DistributedModel
from platoon_ops.pymc._pymc_functions import adapt_pymc_functions
from platoon_ops.pymc._variables import as_list, as_plain_tensor, input_arrays

_CURE = "Use platoon_ops.pymc's factorize, mean and std in place of a shard's own."


def _terms_named(model: Any, names: Iterable[Any], argument: str) -> set[Variable]:
    """Look up random variables and potentials. ``argument`` is for the error message."""
    terms = {term.name: term for term in (*model.basic_RVs, *model.potentials)}
    found = set()
    for item in as_list(names):
        name = getattr(item, "name", item)
        # A model that has a name prefixes it to those of its variables.
        term = terms.get(name, terms.get(model.name_for(name)))
        if term is None:
            raise ValueError(
                f"{argument} names {name!r}, which is none of the terms {list(terms)}."
            )
        found.add(term)
    return found


def _equal(a: Any, b: Any) -> bool:
    """Compare two values, allowing floats to differ by rounding."""
    if isinstance(a, float) and isinstance(b, float):
        return bool(np.isclose(a, b, rtol=1e-9, atol=1e-9, equal_nan=True))
    return a == b


def _require_equal(facts: dict[str, Any], cure: str) -> None:
    """Raise on every rank unless all ranks have the same ``facts``.

    The keys describe the values for the error message, which ends with the advice in ``cure``.
    """
    first, *others = all_gather_objects(facts, "distribute")
    for rank, other in enumerate(others, 1):
        for what in dict.fromkeys([*first, *other]):
            a, b = first.get(what), other.get(what)
            if not _equal(a, b):
                raise PlatoonError(
                    f"distribute: {what} is {str(a)[:200]} on rank 0, and {str(b)[:200]} on rank "
                    f"{rank}. {cure}"
                )


def _compare_parameters(model: DistributedModel, point: dict[str, np.ndarray]) -> None:
    """Check that all ranks have the same terms, and parameters of equal shapes and coordinates."""
    dims = {rv.name: model.named_vars_to_dims.get(rv.name, ()) for rv in model.free_RVs}
    imputed = [name for name in dims if name.endswith(UNOBSERVED_SUFFIX)]
    per_row = [name for name in dims if model.shard_dims.intersection(dims[name])]
    gathered = all_gather_objects(imputed + per_row, "distribute")
    unshared = [name for names in gathered for name in names]
    if unshared:
        raise PlatoonError(
            f"distribute: the parameter {unshared[0]} has an entry for each of a rank's rows or "
            "missing values, and all ranks must share all parameters. Give it an entry for every "
            "row of the whole data and index it, or pass the unsharded model to sample with "
            "shard_dim. If the rows lie on another dimension, name that in shard_dim."
        )
    facts = {
        "the list of terms": [term.name for term in model.terms],
        "the list of sharded terms": sorted(term.name for term in model.sharded),
        "the number of shards": model.group.size,
        **{f"the shape of {name}": value.shape for name, value in point.items()},
    }
    _require_equal(facts, _CURE)
    used = sorted({dim for each in dims.values() for dim in each if dim and model.coords[dim]})
    _require_equal(
        {f"the coordinate {dim!r}": tuple(map(str, model.coords[dim])) for dim in used}, _CURE
    )


def _compare_priors(model: DistributedModel, point: dict[str, np.ndarray]) -> None:
    """Check that the terms that count once have equal values on all ranks, at rank 0's point."""
    terms = [term for term in model.terms if term not in model.sharded]
    sums = [as_plain_tensor(term).sum() for term in model.logp(terms, sum=False)] if terms else []
    options = {"inputs": model.value_vars, "on_unused_input": "ignore", "mode": "FAST_COMPILE"}
    function = model.compile_fn(sums, **options)
    values = function(all_gather_objects(point, "distribute")[0])
    _require_equal(
        {f"the log-probability of {t.name}": float(v) for t, v in zip(terms, values, strict=True)},
        f"It counts once, so it must not depend on a rank's rows. {_CURE} If it is a sum over "
        "rows, name it in sharded=.",
    )


def data_digest(variables: Iterable[Variable]) -> tuple[int, str]:
    """Return the size of the largest array that the variables depend on, and a hash of them all."""
    arrays = input_arrays(variables)
    hashes = sorted(hashlib.sha256(np.ascontiguousarray(x)).hexdigest() for x in arrays)
    whole = hashlib.sha256("".join(hashes).encode()).hexdigest()
    return max((x.size for x in arrays), default=0), whole


def _compare_rows(model: DistributedModel) -> None:
    """Check that each shard is the same in all groups, and warn if two shards are identical."""
    count = model.group.size
    own = {}
    for rv in model.observed_RVs:
        if rv in model.sharded:
            observations = model.rvs_to_values[rv]
            observed_size, _ = data_digest([observations])
            own[rv.name] = observed_size, data_digest([rv, observations])
    gathered = all_gather_objects(own, "distribute")
    for name in own:
        digests = [of_rank[name] for of_rank in gathered]
        for rank, digest in enumerate(digests):
            if digest != digests[rank % count]:
                raise PlatoonError(
                    f"distribute: with shards={count}, ranks {rank % count} and {rank} must hold "
                    f"the same rows of {name}. Pass the same shards= to shard."
                )
            observed_size, _ = digest
            first = digests.index(digest)
            if first < rank < count and observed_size > 0:
                warnings.warn(
                    f"Ranks {first} and {rank} hold the same rows of {name}, which then count "
                    "twice. Give each rank its own rows, pass the same shards= here as to shard, "
                    "or name it in replicated=.",
                    stacklevel=3,
                )
                break


def distribute(
    model: Any = None,
    *,
    sharded: Iterable[Any] = (),
    replicated: Iterable[Any] = (),
    shard_dim: str | None = None,
    shards: int | None = None,
) -> Any:
    """Join the ordinary models that the ranks have built on their own rows into one model.

    The observed variables' log-probability is summed over the ranks, while priors and potentials
    count once. All ranks call this together. It raises ``PlatoonError`` if their parameters differ
    in shape, coordinates or prior.

    Parameters
    ----------
    model : pymc.Model, optional
        The model of this rank's rows. By default, the one in context.
    sharded : list of names or variables
        Potentials and priors that should be summed over the ranks too.
    replicated : list of names or variables
        Observed variables that every rank holds whole, and that should count once.
    shard_dim : str, optional
        The dimension of the rows. By default, each observed variable's first.
    shards : int, optional
        As given to :func:`shard`.

    Returns
    -------
    pymc.Model
        The distributed model. All ranks must evaluate it together, at the same points.

    Examples
    --------
    The log-probability is that of the prior and all four rows, though a rank holds only two.

    >>> import pymc as pm
    >>> import platoon_ops.pymc as ppm
    >>> with pm.Model() as own:
    ...     _ = pm.Normal("y", pm.Normal("mu"), observed=ppm.shard(np.array([1.0, 2, 3, 4])))
    >>> model = ppm.distribute(own)
    >>> round(float(own.compile_logp()({"mu": 0.0})), 2)
    -5.26
    >>> round(float(model.compile_logp()({"mu": 0.0})), 2)
    -19.59
    """
    source = pm.modelcontext(model)
    adapt_pymc_functions()
    if isinstance(source, DistributedModel):
        raise ValueError("The model is distributed already.")
    if shard_dim is not None and shard_dim not in source.coords:
        raise ValueError(f"shard_dim is {shard_dim!r}, and the model has {list(source.coords)}.")
    model = DistributedModel.of(
        source, source.observed_RVs, source.potentials, source.deterministics, source.data_vars
    )
    observed = set(source.observed_RVs) - _terms_named(source, replicated, "replicated")
    model.sharded = observed | _terms_named(source, sharded, "sharded")
    model.source = source
    model.group = own_group(shards)
    if shard_dim:
        model.shard_dims = frozenset([shard_dim])
    else:
        all_dims = [source.named_vars_to_dims.get(rv.name) for rv in observed]
        model.shard_dims = frozenset(dims[0] for dims in all_dims if dims and dims[0])
    # The priors are compared at a jittered point, since different ones can agree at their centres.
    continuous = {model.values_to_rvs[value] for value in model.continuous_value_vars}
    point = jittered_initial_point(model, continuous, seed=0)
    _compare_parameters(model, point)
    _compare_priors(model, point)
    _compare_rows(model)
    return model
