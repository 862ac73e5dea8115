"""Assembling results: joining the shards' rows and the groups' chains, and adding the data."""

import hashlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from platoon_ops._compat.pymc import as_dataset, constant_data, observed_data
from platoon_ops.pymc._groups import all_gather_objects
from platoon_ops.pymc._joined import JoinedModel
from platoon_ops.pymc._model import DistributedModel, LocalRows
from platoon_ops.pymc._variables import input_arrays

_SAMPLE_DIMS = ("chain", "draw")
#: The groups of a result that describe the sampler or optimiser, and so have no rows.
_SAMPLER_GROUPS = ("sample_stats", "warmup_sample_stats", "optimizer_result", "fit")


def _latent_rows(model: DistributedModel, name: Any) -> LocalRows | None:
    """Return how a variable is divided, if it is a local latent or the transformed value of one."""
    for latent, rows in model.local.items():
        if name in (latent, model.rvs_to_values[model[latent]].name):
            return rows
    return None


def _latent_dim(array: xr.DataArray, rows: LocalRows) -> Any:
    return [dim for dim in array.dims if dim not in _SAMPLE_DIMS][rows.axis]


def _own_array(array: xr.DataArray, model: JoinedModel) -> xr.DataArray:
    if rows := _latent_rows(model, array.name):
        dim = _latent_dim(array, rows)
        if array.sizes[dim] == sum(rows.sizes):
            # A copy, so that the other ranks' rows can be freed.
            array = array.isel({dim: rows.own}).copy()
            if dim == rows.dim and rows.own_labels is not None:
                array = array.assign_coords({dim: list(rows.own_labels)})
    names = {each.own_dim: each.dim for each in model.local.values() if each.own_dim in array.dims}
    return array.rename(names)


def own_rows(result: Any, model: Any) -> Any:
    """Cut the local latents in a result down to this rank's rows, unless that has been done.

    The result is then labelled as one of the rank's ordinary model would be.
    """
    if not isinstance(model, JoinedModel):
        return result
    if isinstance(result, xr.DataTree):
        return _map_groups(result, lambda data: own_rows(data, model))
    if isinstance(result, xr.Dataset):
        arrays = {name: _own_array(array, model) for name, array in result.data_vars.items()}
        return xr.Dataset(arrays, attrs=result.attrs)
    own = dict(result)
    for name, value in result.items():
        if (rows := _latent_rows(model, name)) and np.shape(value)[rows.axis] == sum(rows.sizes):
            own[name] = rows.of(value)
    return own


def _map_groups(tree: xr.DataTree, function: Callable[[xr.Dataset], xr.Dataset]) -> xr.DataTree:
    """Apply a function to each group of a result that may have rows."""
    groups = {}
    for node in tree.subtree:
        data = node.to_dataset(inherit=False)
        has_rows = data and node.name not in _SAMPLER_GROUPS
        groups[node.relative_to(tree)] = function(data) if has_rows else data
    return xr.DataTree.from_dict(groups)


def _shape_and_hash(array: xr.DataArray) -> tuple[tuple[int, ...], str]:
    values = array.values
    raw = repr(values.tolist()).encode() if values.dtype.hasobject else values.tobytes()
    return array.shape, hashlib.sha256(raw).hexdigest()


def _gather_array(
    array: xr.DataArray, model: DistributedModel, lengths: Sequence[Any]
) -> xr.DataArray:
    """Return one variable of a result with the rows of all ranks, or unchanged if it has no rows.

    ``lengths`` has, for each sharded observed variable and local latent, the tuple of every rank's
    number of rows. All ranks must take the same branch here, since the branches communicate.
    """

    def joined(dim: Any) -> xr.DataArray:
        return _concatenate_shards(all_gather_objects(array, "gather", model.group), dim)

    if rows := _latent_rows(model, array.name):
        return joined(_latent_dim(array, rows))
    for dim in array.dims:
        if dim in model.shard_dims:
            return joined(dim)
    variable = model.named_vars.get(array.name)
    if variable is None or variable in model.free_RVs:
        return array
    is_observed = variable in model.observed_RVs
    if is_observed and variable not in model.sharded:
        return all_gather_objects(array, "gather", model.group)[0]

    # No dimension is labelled as the rows, so compare the ranks' arrays to find out which it is.
    own_data_lengths = {n for x in input_arrays([variable], model.free_RVs) for n in x.shape}
    summaries = all_gather_objects(
        (*_shape_and_hash(array), own_data_lengths), "gather", model.group
    )
    shapes, hashes, data_lengths = zip(*summaries, strict=True)
    values_differ = len(set(shapes)) > 1 or len(set(hashes)) > 1
    for axis, dim in enumerate(array.dims):
        if dim in _SAMPLE_DIMS:
            continue
        sizes = tuple(shape[axis] for shape in shapes)
        if is_observed or len(set(sizes)) > 1:
            return joined(dim)
        # An unnamed axis as long as the shards may be so by chance. It holds rows if the values
        # differ between ranks, or if they are computed from data of that length.
        if sizes in lengths and dim not in model.coords:
            from_data = all(n in each for n, each in zip(sizes, data_lengths, strict=True))
            if values_differ or from_data:
                return joined(dim)
    return joined(None) if values_differ else array


def _concatenate_shards(parts: list[xr.DataArray], dim: Any) -> xr.DataArray:
    """Join the ranks' arrays along ``dim``, or along a new dimension "shard" if that is None."""
    if dim is None:
        warnings.warn(
            f"{parts[0].name} is worked out from each rank's own rows, and has no entry for each "
            "row. It gets the dimension 'shard'.",
            stacklevel=4,
        )
        return xr.concat(parts, "shard", join="outer").transpose(..., "shard")
    # If each rank has numbered its rows from 0, the joined rows are numbered anew.
    numbered = all(np.array_equal(part[dim], np.arange(part.sizes[dim])) for part in parts)
    whole = xr.concat([part for part in parts if part.sizes[dim]] or parts, dim, join="outer")
    return whole.assign_coords({dim: np.arange(whole.sizes[dim])}) if numbered else whole


def _gather_dataset(
    data: xr.Dataset, model: DistributedModel, lengths: Sequence[Any]
) -> xr.Dataset:
    # Sorted, so that all ranks exchange the variables in the same order.
    arrays = {
        name: _gather_array(data[name], model, lengths) for name in sorted(data.data_vars, key=str)
    }
    return xr.Dataset({name: arrays[name] for name in data.data_vars}, attrs=data.attrs)


def gather(result: Any, model: Any = None) -> Any:
    """Join the ranks' rows in a result of a distributed model, in the order of the ranks.

    All ranks call this together, and all get the whole result.

    Parameters
    ----------
    result : xarray.DataTree, xarray.Dataset or dict of arrays
        This rank's part, such as what :func:`sample` returns with ``gather=False``.
    model : pymc.Model, optional
        The model that :func:`distribute` returned. By default, the one in context.

    Examples
    --------
    >>> import pymc as pm
    >>> import platoon_ops.pymc as ppm
    >>> y = ppm.shard(np.array([1.0, 2, 3, 4]))
    >>> with pm.Model(coords={"obs": range(len(y))}) as own:
    ...     _ = pm.Normal("y", pm.Normal("mu"), observed=y, dims="obs")
    >>> ppm.gather({"y": y}, ppm.distribute(own))
    {'y': array([1., 2., 3., 4.])}
    """
    model = pm.modelcontext(model)
    if not isinstance(model, DistributedModel):
        raise TypeError("gather needs the model that distribute returned.")
    if isinstance(model, JoinedModel):
        result, model = own_rows(result, model), model.own
    observations = observed_data(model)
    own = [len(x) for name, x in observations.items() if x.ndim and model[name] in model.sharded]
    lengths = list(zip(*all_gather_objects(own, "gather", model.group), strict=True))
    lengths += [rows.sizes for rows in model.local.values()]
    if isinstance(result, xr.DataTree):
        return _map_groups(result, lambda data: _gather_dataset(data, model, lengths))
    if isinstance(result, xr.Dataset):
        return _gather_dataset(result, model, lengths)
    whole = _gather_dataset(as_dataset(result, model), model, lengths)
    return {name: whole[name].values for name in result}


def with_data(tree: xr.DataTree, model: Any, *, observed: bool = True) -> xr.DataTree:
    """Set a result's ``constant_data`` and ``observed_data`` groups to a model's, in place.

    With ``observed=False``, the result is left with no ``observed_data``.
    """
    found = {
        "observed_data": observed_data(model) if observed else {},
        "constant_data": constant_data(model),
    }
    for group, arrays in found.items():
        if arrays:
            tree[group] = xr.DataTree(as_dataset(arrays, model))
        elif group in tree:
            del tree[group]
    return tree


def with_deterministics(
    tree: xr.DataTree, model: Any, var_names: Any, **options: Any
) -> xr.DataTree:
    """Add an unsharded model's deterministics to the draws, in place.

    Unless ``var_names`` is None, only the variables that it names are kept.
    """
    names = [x.name for x in model.deterministics if var_names is None or x.name in var_names]
    dropped = [x.name for x in model.free_RVs if var_names is not None and x.name not in var_names]
    for group in {"posterior", "warmup_posterior"}.intersection(tree.children):
        draws = tree[group].to_dataset()
        if names:
            found = pm.compute_deterministics(
                draws, var_names=names, model=model, progressbar=False, **options
            )
            draws = draws.assign(found.data_vars)
        tree[group] = xr.DataTree(draws.drop_vars(dropped))
    return tree


def joined_chains(trees: Sequence[xr.DataTree]) -> xr.DataTree:
    """Concatenate the chains of several results, and number them from 0."""
    groups = {}
    for node in trees[0].subtree:
        data = node.to_dataset(inherit=False)
        if "chain" in data.dims:
            parts = [tree[node.path].to_dataset(inherit=False) for tree in trees]
            data = xr.concat(
                parts, "chain", data_vars="minimal", coords="minimal", compat="override"
            )
            data = data.assign_coords(chain=np.arange(data.sizes["chain"]))
        groups[node.path] = data
    return xr.DataTree.from_dict(groups)
