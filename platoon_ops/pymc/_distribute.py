"""Joining the ranks' models of their own rows, and checking that they fit together."""

import hashlib
import warnings
from collections import ChainMap
from collections.abc import Iterable
from typing import Any

import numpy as np
import pymc as pm
from pytensor.graph.basic import Variable

from channel import PlatoonError
from platoon_ops._compat.pymc import OBSERVED_SUFFIX, UNOBSERVED_SUFFIX, jittered_initial_point
from platoon_ops.pymc._centring import centred_data
from platoon_ops.pymc._copying import with_imputed
from platoon_ops.pymc._groups import all_gather_objects, own_group
from platoon_ops.pymc._joined import JoinedModel
from platoon_ops.pymc._local import mark_local, require_separable
from platoon_ops.pymc._merged import lookups, merged_parameters
from platoon_ops.pymc._mixing import mixed_rows
from platoon_ops.pymc._model import DistributedModel
from platoon_ops.pymc._pymc_functions import adapt_pymc_functions
from platoon_ops.pymc._row_graph import RowGraph
from platoon_ops.pymc._summed import SummedModel
from platoon_ops.pymc._variables import array_digest, as_list, as_plain_tensor, input_arrays

_CURE = "Use platoon_ops.pymc's factorize, mean and std in place of a shard's own."


def _terms_named(model: Any, names: Iterable[Any], argument: str) -> set[Variable]:
    """Look up random variables and potentials. ``argument`` is for the error message."""
    terms = {term.name: term for term in (*model.basic_RVs, *model.potentials)}
    # A variable with missing values is known to its user by its undivided name.
    terms |= {name: terms[name + OBSERVED_SUFFIX] for name in _imputed(model)}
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


def _parameters_named(model: Any, names: Iterable[Any], argument: str) -> set[Variable]:
    """Look up free variables. A variable with missing values stands for those values."""
    missing = {name + OBSERVED_SUFFIX: name + UNOBSERVED_SUFFIX for name in _imputed(model)}
    found = {model[missing.get(x.name, x.name)] for x in _terms_named(model, names, argument)}
    if others := sorted(x.name for x in found if x not in model.free_RVs):
        raise ValueError(f"{argument} names {others[0]!r}, which is not a free variable.")
    return found


def _local_latents(model: Any, names: Iterable[Any], observed: set[Variable]) -> list[Variable]:
    """Return the named latents and the missing values of ``observed``, in the model's order."""
    imputed = [name for name in _imputed(model) if model[name + OBSERVED_SUFFIX] in observed]
    latents = _parameters_named(model, [*as_list(names), *imputed], "local")
    return [rv for rv in model.free_RVs if rv in latents]


def _first_dims(model: Any, observed: set[Variable]) -> list[str]:
    """Return the first dimension of each of these observed variables that has dimensions."""
    undivided = {name + OBSERVED_SUFFIX: name for name in _imputed(model)}
    all_dims = [model.named_vars_to_dims.get(undivided.get(x.name, x.name)) for x in observed]
    return [dims[0] for dims in all_dims if dims and dims[0]]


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


def _imputed(source: Any) -> set[str]:
    """Return the names of the observed variables that PyMC has divided for their missing values."""
    free, observed = ({rv.name for rv in each} for each in (source.free_RVs, source.observed_RVs))
    return {
        x.name
        for x in source.deterministics
        if x.name + UNOBSERVED_SUFFIX in free and x.name + OBSERVED_SUFFIX in observed
    }


def _compare_terms(model: DistributedModel, latents: list[Variable], shared: set[Variable]) -> None:
    """Check that all ranks have the same terms, and say the same of them."""
    facts = {
        "the list of terms": [term.name for term in model.terms],
        "the list of local latents": [rv.name for rv in latents],
        "the list of sharded terms": sorted(term.name for term in model.sharded),
        "the list in shared=": sorted(rv.name for rv in shared),
        "the number of shards": model.group.size,
    }
    _require_equal(facts, "All ranks must build the same model, and pass the same arguments.")


def _compare_parameters(model: DistributedModel, point: dict[str, np.ndarray]) -> None:
    """Check that the parameters that are not local have equal shapes and coordinates."""
    common = [rv for rv in model.free_RVs if rv.name not in model.local]
    dims = {rv.name: model.named_vars_to_dims.get(rv.name, ()) for rv in common}
    per_row = [name for name in dims if model.shard_dims.intersection(dims[name])]
    for names in all_gather_objects(per_row, "distribute"):
        if names:
            raise PlatoonError(
                f"distribute: the parameter {names[0]} has an entry for each of a rank's rows. "
                f"Pass local={names}, so that each rank has its own. If the rows lie on another "
                "dimension, name that in shard_dim."
            )
    cure = f"{_CURE} If a parameter belongs to a rank's own rows or people, name it in local=."
    values = [model.rvs_to_values[rv].name for rv in common]
    _require_equal({f"the shape of {name}": point[name].shape for name in values}, cure)
    used = sorted({dim for each in dims.values() for dim in each if dim and model.coords[dim]})
    _require_equal(
        {f"the coordinate {dim!r}": tuple(map(str, model.coords[dim])) for dim in used}, cure
    )


def _compare_priors(model: DistributedModel, point: dict[str, np.ndarray]) -> None:
    """Check that the terms that count once have equal values on all ranks, at rank 0's point."""
    terms = [term for term in model.terms if term not in model.sharded]
    sums = [as_plain_tensor(term).sum() for term in model.logp(terms, sum=False)] if terms else []
    options = {"inputs": model.value_vars, "on_unused_input": "ignore", "mode": "FAST_COMPILE"}
    function = model.compile_fn(sums, **options)
    own = {model.rvs_to_values[model[name]].name for name in model.local}
    common = {name: value for name, value in point.items() if name not in own}
    values = function(point | all_gather_objects(common, "distribute")[0])
    _require_equal(
        {f"the log-probability of {t.name}": float(v) for t, v in zip(terms, values, strict=True)},
        f"It counts once, so it must not depend on a rank's rows. {_CURE} If it is a sum over "
        "rows, name it in sharded=, and if it is a latent of a rank's rows, in local=.",
    )


def data_digest(variables: Iterable[Variable]) -> tuple[int, str]:
    """Return the size of the largest array that the variables depend on, and a hash of them all."""
    arrays = input_arrays(variables)
    hashes = sorted(map(array_digest, arrays))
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
    local: Iterable[Any] = (),
    shared: Iterable[Any] = (),
) -> Any:
    """Join the ordinary models that the ranks have built on their own rows into one model.

    The observed variables' log-probability is summed over the ranks, while priors and potentials
    count once. All ranks call this together. It raises ``PlatoonError`` if their parameters differ
    in shape, coordinates or prior, or if one has an entry for each of a rank's rows and is not in
    ``local``. It warns if ranks seem to number their own people, if a shard seems centred on its
    own mean, and if a term mixes a rank's rows.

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
    local : list of names or variables
        Latents that belong to this rank's rows or people. In the distributed model and its results
        they have all ranks' entries, in the order of the ranks. Imputed values are always local.
    shared : list of names or variables
        Parameters whose entries mean the same on all ranks, though they look like a rank's own.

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

    A local latent has two entries in each rank's model, and all four in the distributed one.

    >>> with own:
    ...     rate = pm.Gamma("rate", 2, 1, shape=2)
    ...     _ = pm.Poisson("count", rate, observed=ppm.shard([0, 3, 1, 5]))
    >>> ppm.distribute(own, local=["rate"]).initial_point()["rate_log__"].shape
    (4,)
    """
    source = pm.modelcontext(model)
    adapt_pymc_functions()
    if isinstance(source, SummedModel):
        raise ValueError("The model is distributed already.")
    if shard_dim is not None and shard_dim not in source.coords:
        raise ValueError(f"shard_dim is {shard_dim!r}, and the model has {list(source.coords)}.")
    imputed = {name: source[name + UNOBSERVED_SUFFIX].ndim for name in _imputed(source)}
    source = with_imputed(source, dict(ChainMap(*all_gather_objects(imputed, "distribute"))))
    model = DistributedModel.of(
        source, source.observed_RVs, source.potentials, source.deterministics, source.data_vars
    )
    observed = set(source.observed_RVs) - _terms_named(source, replicated, "replicated")
    latents = _local_latents(source, local, observed)
    common = _parameters_named(source, shared, "shared")
    if both := [rv.name for rv in latents if rv in common]:
        raise ValueError(f"{both[0]} cannot be both local and shared.")
    model.sharded = observed | _terms_named(source, sharded, "sharded") | set(latents)
    model.source = source
    model.group = own_group(shards)
    model.shard_dims = frozenset([shard_dim] if shard_dim else _first_dims(source, observed))
    _compare_terms(model, latents, common)
    _compare_rows(model)

    # The priors are compared at a jittered point, since different ones can agree at their centres.
    continuous = {model.values_to_rvs[value] for value in model.continuous_value_vars}
    point = jittered_initial_point(model, continuous, seed=0)
    graph = RowGraph(model, point)
    if latents:
        mark_local(model, latents, graph)
    _compare_parameters(model, point)
    _compare_priors(model, point)
    if model.group.size == 1:
        return model
    if latents:
        require_separable(model, graph)
    unnamed = [rv.name for rv in model.free_RVs if rv not in common and rv not in latents]
    found = lookups(graph)
    doubts = merged_parameters(model, graph, found, unnamed)
    for doubt in [*doubts, *mixed_rows(graph), *centred_data(model, graph, found)]:
        warnings.warn(doubt, stacklevel=2)
    return JoinedModel.around(model) if latents else model
