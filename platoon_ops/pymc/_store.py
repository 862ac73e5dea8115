"""Streaming draws to a Zarr directory that ArviZ can read at any moment.

Chains grow at different rates, and a (chain, draw) array of them all would need fill values. So
each chain is a store of its own, ``chains/<number>``, written by the first rank of its group. From
those, rank 0 copies to the top level the block that has no gaps.

A reader goes by a store's consolidated metadata, one file that is replaced in one step after the
arrays have grown. So a writer that is killed leaves the store as it was after its last append.
"""

import contextlib
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
import zarr
from zarr.errors import ZarrUserWarning

_METADATA = "zarr.json"
_GROUPS = ("posterior", "sample_stats")
#: Each array makes an append slower, so until the end only these statistics are written.
_STREAMED_STATS = (
    "diverging", "energy", "step_size", "n_steps",
    "lp", "tree_depth", "acceptance_rate",  # PyMC's names.
    "logp", "depth", "mean_tree_accept",  # The same in nutpie.
)  # fmt: skip
_CHUNK_BYTES = 2**18  #: An append rewrites the last chunk, so chunks are small.


@contextlib.contextmanager
def _without_format_warnings() -> Iterator[None]:
    """Zarr warns of strings and of consolidated metadata, which other languages may not read."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ZarrUserWarning)
        warnings.filterwarnings("ignore", "The data type .* does not have a Zarr V3 specification")
        yield


def _storable(data: xr.Dataset) -> xr.Dataset:
    """Turn the samplers' messages, which are objects or None, into strings."""
    texts = {
        name: x.copy(data=np.where(x.isnull(), "", x.values).astype(str))
        for name, x in data.data_vars.items()
        if x.dtype.hasobject
    }
    return data.assign(texts)


@_without_format_warnings()
def write_tree(tree: xr.DataTree, store: Any) -> None:
    """Write a whole result to an empty Zarr store."""
    tree.map_over_datasets(_storable).to_zarr(store, mode="w", zarr_format=3)


@dataclass(frozen=True)
class Store:
    """Where a run's draws go, and how. It travels to the ranks.

    Attributes
    ----------
    draws_per_chunk, compressors
        As for ``ZarrTrace``, while sampling; by default, chosen here and by Zarr.
    """

    path: Path
    draws_per_chunk: int | None = None
    compressors: Any = "auto"

    def chain_path(self, chain: int) -> Path:
        return self.path / "chains" / str(chain)

    def claim(self) -> None:
        """Make the directory this run's own, unless it holds anything but an empty Zarr group."""
        self.path.mkdir(parents=True, exist_ok=True)
        if {entry.name for entry in self.path.iterdir()} - {_METADATA}:
            raise FileExistsError(
                f"{self.path} is not empty, and may hold another run's draws. Remove it, or pass "
                "another trace."
            )
        (self.path / "chains").mkdir()  # Of two runs that start together, this fails for one.

    def release(self) -> None:
        """Undo :meth:`claim`. Whatever has been stored still keeps another run out."""
        with contextlib.suppress(OSError):
            (self.path / "chains").rmdir()

    def finish(self, tree: xr.DataTree, left_over: Mapping[int, xr.DataTree]) -> None:
        """Replace the top level with the run's result, which is written aside first.

        Of the chains' own stores, only those in ``left_over`` stay.
        """
        for chain, draws in left_over.items():
            if not self.chain_path(chain).exists():  # It could not be streamed.
                write_tree(draws, self.chain_path(chain))
        with tempfile.TemporaryDirectory(prefix=".", dir=self.path) as name:
            new, old = Path(name, "new"), Path(name)
            write_tree(tree, new)
            for group in tree.children:
                if (self.path / group).exists():
                    os.rename(self.path / group, old / group)
                os.rename(new / group, self.path / group)
            os.replace(new / _METADATA, self.path / _METADATA)
        for path in set(self.path.glob("chains/*")) - set(map(self.chain_path, left_over)):
            shutil.rmtree(path)
        self.release()


class _GrowingTree:
    """A store of the groups ``posterior`` and ``sample_stats``, to which blocks are appended."""

    def __init__(self, path: Path, settings: Store, draws: int) -> None:
        self._path = path
        self._settings = settings
        self._most_draws = draws
        self._arrays: dict[tuple[str, str], zarr.Array] = {}

    @_without_format_warnings()
    def append(self, block: dict[str, xr.Dataset], dim: str) -> None:
        if not self._arrays:
            self._create(block)
        else:
            for (group, name), array in self._arrays.items():
                x = block[group].variables[name]
                if dim in x.dims:
                    array.append(x.values, axis=x.get_axis_num(dim))
        zarr.consolidate_metadata(self._path)

    def _create(self, block: dict[str, xr.Dataset]) -> None:
        # Until the groups are whole, readers see an empty store.
        zarr.open_group(self._path, zarr_format=3)
        zarr.consolidate_metadata(self._path)
        for group, data in block.items():
            encoding = {name: self._encoding(x) for name, x in data.data_vars.items()}
            encoding["draw"] = {"chunks": (min(self._most_draws, _CHUNK_BYTES // 8),)}
            data.to_zarr(self._path / group, encoding=encoding, consolidated=False, zarr_format=3)
            for name in (*data.data_vars, "chain", "draw"):
                self._arrays[group, name] = zarr.open_array(self._path / group, path=name)

    def _encoding(self, x: xr.DataArray) -> dict[str, Any]:
        shape = [max(length, 1) for length in x.shape[2:]]
        fitting = _CHUNK_BYTES // (x.dtype.itemsize * int(np.prod(shape)))
        draws = self._settings.draws_per_chunk or max(1, min(fitting, self._most_draws))
        return {"chunks": (1, draws, *shape), "compressors": self._settings.compressors}


class ChainWriter:
    """Appends one chain's draws to its own store.

    Attributes
    ----------
    length : int
        The number of draws stored.
    """

    def __init__(self, store: Store, chain: int, draws: int, names: Sequence[str]) -> None:
        if not store.chain_path(chain).parent.is_dir():
            raise FileNotFoundError(f"{store.path} is not on a file system that all hosts share.")
        self._tree = _GrowingTree(store.chain_path(chain), store, draws)
        self._chain = chain
        self._names = names
        self.length = 0

    def append(self, tree: xr.DataTree) -> None:
        posterior, stats = (tree[group].to_dataset() for group in _GROUPS)
        block = {
            "posterior": posterior[[name for name in self._names if name in posterior]],
            "sample_stats": stats[[name for name in _STREAMED_STATS if name in stats]],
        }
        end = self.length + posterior.sizes["draw"]
        labels = {"chain": [self._chain], "draw": np.arange(self.length, end)}
        self._tree.append({group: x.assign_coords(labels) for group, x in block.items()}, "draw")
        self.length = end


class BlockWriter:
    """Keeps the top level of the store: chains of one length, which only ever grows.

    It has the ``side_by_side`` chains that start first, as far as the slowest has come. The others
    join when they are complete.
    """

    def __init__(self, store: Store, side_by_side: int, draws: int) -> None:
        self._store = store
        self._tree = _GrowingTree(store.path, store, draws)
        self._draws = draws
        self._chains, self._length = side_by_side, 0

    def is_behind(self, stored: Sequence[int]) -> bool:
        """Whether there is anything to copy, given how many draws of each chain are stored."""
        if self._length < self._draws:
            return min(stored[: self._chains]) > self._length
        return self._chains < len(stored) and stored[self._chains] == self._draws

    def update(self, stored: Sequence[int]) -> None:
        while self.is_behind(stored):
            if self._length < self._draws:
                length = min(stored[: self._chains])
                self._tree.append(self._read(range(self._chains), self._length, length), "draw")
                self._length = length
            else:
                self._tree.append(self._read([self._chains], 0, self._draws), "chain")
                self._chains += 1

    def _read(self, chains: Sequence[int], start: int, stop: int) -> dict[str, xr.Dataset]:
        block = {}
        for group in _GROUPS:
            parts = [
                xr.open_zarr(self._store.chain_path(chain), group=group, chunks=None)
                .isel(draw=slice(start, stop))
                .drop_encoding()
                for chain in chains
            ]
            block[group] = xr.concat(parts, "chain", coords="minimal", compat="override")
        return block
