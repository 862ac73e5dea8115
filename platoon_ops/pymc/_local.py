"""Finding the axis along which each local latent is divided, and checking that it can be."""

from collections.abc import Sequence
from typing import Any

from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from channel import PlatoonError
from platoon_ops._compat.pymc import untransformed_shapes
from platoon_ops.pymc._groups import all_gather_objects
from platoon_ops.pymc._merged import lookups
from platoon_ops.pymc._mixing import mixings
from platoon_ops.pymc._model import DistributedModel, LocalRows
from platoon_ops.pymc._row_graph import Axis, RowGraph


def _tied(name: str, how: str) -> PlatoonError:
    return PlatoonError(
        f"distribute: {name} cannot be local, since its prior ties the rows together ({how}). Give "
        "it an entry for every row of the whole data and index that, or pass the model of all rows "
        "to sample."
    )


def _raise_first(errors: list[PlatoonError]) -> None:
    """Raise on all ranks the first error that any has found."""
    for of_rank in all_gather_objects(errors, "distribute"):
        for error in of_rank:
            raise error


def _axes_along_rows(graph: RowGraph, name: str, tables: set[Axis]) -> list[int]:
    """Return the axes of a parameter that lie along the rows, or that the rows index."""
    parameter = graph.parameters[name]
    indexed = [k for k in range(parameter.ndim) if graph.class_of(parameter, k) in tables]
    return graph.own_axes(parameter) or indexed


def _choose_axis(
    model: DistributedModel,
    name: str,
    shapes: Sequence[tuple[int, ...]],
    labels: Sequence[list[Any]],
    along_rows: Sequence[list[int]],
) -> int:
    """Choose a latent's axis from each rank's shape, coordinates and axes along the rows."""
    ndims = {len(shape) for shape in shapes}
    if ndims == {0} or len(ndims) > 1:
        raise PlatoonError(
            f"distribute: local names {name}, which has no axis for a rank's rows. Its shapes are "
            f"{list(shapes)}."
        )
    axes = range(len(shapes[0]))
    dims = model.named_vars_to_dims.get(name, ())
    differing = [
        k for k in axes if len({(s[k], own[k]) for s, own in zip(shapes, labels, strict=True)}) > 1
    ]
    if len(differing) > 1:
        raise PlatoonError(
            f"distribute: the local {name} may differ between the ranks on one axis, and differs "
            f"in length or coordinates on the axes {differing}. Its shapes are {list(shapes)}."
        )
    named = [k for k, dim in enumerate(dims) if dim in model.shard_dims]
    # Of several that the rows index, as in ``effect[item, person]``, the people's is the longest.
    used = sorted({k for own in along_rows for k in own}, key=lambda k: (-shapes[0][k], k))
    return [*differing, *named, *used, 0][0]


def _joined_labels(name: str, dim: str, parts: Sequence[Any], is_rows: bool) -> Any:
    """Join the ranks' coordinates. If each rank counts from 0, the whole is numbered anew."""
    if any(part is None for part in parts):
        return None
    whole = tuple(label for part in parts for label in part)
    if all(part == tuple(range(len(part))) for part in parts):
        return tuple(range(len(whole)))
    holders: dict[Any, int] = {}
    for rank, part in enumerate(() if is_rows else parts):
        for label in part:
            if holders.setdefault(label, rank) != rank:
                raise PlatoonError(
                    f"distribute: {name} is local, but ranks {holders[label]} and {rank} both have "
                    f"the {dim} {label}, which would get two entries. Keep all its rows on one "
                    f"rank, or take the codes from platoon_ops.pymc.factorize and share {name}."
                )
    return whole


def mark_local(model: DistributedModel, latents: Sequence[Variable], graph: RowGraph) -> None:
    """Work out how each latent is divided, and note that in the model and in its graph."""
    _require_summed(model, latents)
    shapes = untransformed_shapes(model)
    tables = {lookup.table for lookup in lookups(graph)}
    own = {}
    for rv in latents:
        dims = model.named_vars_to_dims.get(rv.name) or [None] * rv.ndim
        labels = [model.coords.get(dim) for dim in dims]
        own[rv.name] = shapes[rv.name], labels, _axes_along_rows(graph, rv.name, tables)
    gathered = all_gather_objects(own, "distribute", model.group)
    found = {}
    for name in own:
        all_shapes, all_labels, along_rows = zip(*(each[name] for each in gathered), strict=True)
        axis = _choose_axis(model, name, all_shapes, all_labels, along_rows)
        dims = model.named_vars_to_dims.get(name)
        dim = dims[axis] if dims else None
        parts = [labels[axis] for labels in all_labels]
        found[name] = LocalRows(
            axis=axis,
            sizes=tuple(int(shape[axis]) for shape in all_shapes),
            shape=own[name][0],
            rank=model.group.rank or 0,
            dim=dim,
            own_labels=own[name][1][axis],
            labels=_joined_labels(name, dim, parts, dim in model.shard_dims) if dim else None,
        )
    model.local = found
    model.shard_dims |= {rows.dim for rows in found.values() if rows.dim}
    graph.add_own([(graph.parameters[name], rows.axis) for name, rows in found.items()])


def require_separable(model: DistributedModel, graph: RowGraph) -> None:
    """Raise unless each local latent's prior is a sum over its rows."""
    errors = []
    latents = [model[name] for name in model.local]
    for rv, logp in zip(latents, model.logp(latents, sum=False), strict=True):
        rows = model.local[rv.name]
        # A log-probability has no entries along the last axes, on which the distribution is joint.
        dims = getattr(logp.type, "dims", None)
        if rows.axis >= logp.ndim if dims is None else rows.dim not in dims:
            errors.append(_tied(rv.name, "it is one distribution of all of them"))
        for mixing in mixings(graph, rv.name):
            if not model.local.keys().isdisjoint(graph.parameters_behind(mixing.operand)):
                errors.append(_tied(rv.name, f"by {mixing.how}"))
    _raise_first(errors)


def _require_summed(model: DistributedModel, latents: Sequence[Variable]) -> None:
    """Raise if a term that counts once depends on a local latent, of which a rank sees a part."""
    errors = []
    for term in model.terms:
        if term in model.sharded:
            continue
        blockers = [rv for rv in model.basic_RVs if rv is not term]
        for rv in (x for x in ancestors([term], blockers) if x in latents):
            if term in model.free_RVs:
                cure = f"If {term.name} belongs to a rank's rows too, name it in local=."
            else:
                cure = "If it is a sum over the rows, name it in sharded=."
            errors.append(
                PlatoonError(
                    f"distribute: {term.name} counts once, but depends on the local {rv.name}, of "
                    f"which a rank has only its own rows. {cure}"
                )
            )
    _raise_first(errors)
