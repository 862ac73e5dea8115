"""Making one result of chains that an interrupt has left with different lengths."""

from collections.abc import Mapping

import xarray as xr

from platoon_ops.pymc._results import joined_chains

_OF_DRAWS = ("posterior", "sample_stats")


def _length(tree: xr.DataTree) -> int:
    return tree["posterior"].sizes.get("draw", 0) if "posterior" in tree.children else 0


def largest_block(lengths: Mapping[int, int]) -> tuple[list[int], int]:
    """Return the chains and the common length that keep the most draws; if in doubt, long chains.

    For example, of chains with 1000, 1000 and 30 draws it keeps the first two, whole. Of chains
    with 1000 and 900 it keeps 900 of each.
    """

    def chains_of(length: int) -> list[int]:
        return [chain for chain, own in lengths.items() if own >= length]

    best = max(lengths.values(), key=lambda length: (length * len(chains_of(length)), length))
    return chains_of(best), best


def as_one_result(
    chains: Mapping[int, xr.DataTree],
) -> tuple[xr.DataTree, dict[int, xr.DataTree]]:
    """Return the largest block as one result, and the draws of each chain that it lacks any of."""
    lengths = {number: _length(tree) for number, tree in chains.items()}
    kept, length = largest_block(lengths)
    parts = []
    for number in kept:
        groups = chains[number].to_dict()
        if lengths[number] > length:
            for path, data in groups.items():
                if "draw" in data.dims and not path.startswith("/warmup_"):
                    groups[path] = data.isel(draw=slice(length))
        parts.append(xr.DataTree.from_dict(groups))
    left_over = {
        number: _numbered(xr.DataTree.from_dict({g: tree[g].dataset for g in _OF_DRAWS}), [number])
        for number, tree in chains.items()
        if lengths[number] != length
    }
    return _numbered(joined_chains(parts), kept), left_over


def _numbered(tree: xr.DataTree, numbers: list[int]) -> xr.DataTree:
    return tree.map_over_datasets(
        lambda data: data.assign_coords(chain=numbers) if "chain" in data.dims else data
    )


def describe_result(tree: xr.DataTree, left_over: Mapping[int, xr.DataTree]) -> str:
    """Say what a result of :func:`as_one_result` holds."""
    text = f"The posterior has {_length(tree)} draws of chains {tree['posterior']['chain'].values}."
    for number, chain in left_over.items():
        text += f" All {_length(chain)} draws of chain {number} are in the group 'chains/{number}'."
    return text
