"""Loading, with no room for a second copy of the state.

All that can refuse a file comes first: its checksums, its match with the state, the memory that
is needed, and assigning the small values, which can be undone. Only then is the file read again,
into the large arrays. From there on, only a failure to read it can leave the state incomplete.
"""

import contextlib
import copy
import json
import mmap
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from pytensor.compile import SharedVariable

from channel import PlatoonError, Worker
from platoon_ops.training._checkpoint import archive, boxes, files
from platoon_ops.training._checkpoint.matching import Matcher, Recipe
from platoon_ops.training._checkpoint.ranks import EXCHANGE_NAME, together
from platoon_ops.training._checkpoint.reading import Reader
from platoon_ops.training._checkpoint.state import Part, borrowed_value, local_parts

#: The smallest arrays, up to this much in all, are read beside the values that they replace.
STAGING_BYTES = 32 << 20


@dataclass
class Target:
    """A piece of state, and the array that its saved value is read into."""

    item: Any
    is_generator: bool
    #: The item's dtype. A staged array may have a wider one.
    dtype: np.dtype
    recipe: Recipe
    array: np.ndarray
    #: Whether the array is read before it is assigned.
    is_staged: bool = False
    #: Whether the array is the one that the item has already.
    is_in_place: bool = False


def _may_overwrite(part: Part, shape: tuple[int, ...]) -> bool:
    array = part.value
    owner: object = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    # Writing to a memory map would change the user's file, or another process's array.
    if isinstance(owner, mmap.mmap | memoryview):
        return False
    fits = array.shape == shape and array.dtype == part.dtype
    is_own = array is borrowed_value(part.item)
    return fits and is_own and array.flags.writeable and array.flags.forc


def _disjoint(parts: list[Part]) -> set[str]:
    """Return the names of some parts that share no memory with each other."""
    names = set()
    taken_up_to = 0
    for (start, stop), name in sorted((byte_bounds(part.value), part.name) for part in parts):
        if start >= taken_up_to:
            names.add(name)
            taken_up_to = stop
    return names


def _reading_dtype(part: Part, recipe: Recipe) -> np.dtype:
    """A sum in float16 may overflow where the mean does not."""
    return np.dtype("float32") if recipe.divisor and part.dtype == "float16" else part.dtype


def _targets(recipes: list[tuple[Part, Recipe]]) -> list[Target]:
    """Choose the array that each value is read into."""

    def byte_count(pair: tuple[Part, Recipe]) -> int:
        return boxes.size_of(pair[1].wanted) * pair[0].dtype.itemsize

    staged, overwritable = set(), []
    total = 0
    for part, recipe in sorted(recipes, key=byte_count):
        total += byte_count((part, recipe))
        # Only a shared variable is known to keep the very array that it is given.
        keeps_array = isinstance(part.item, SharedVariable) and not part.is_generator
        if total <= STAGING_BYTES or not keeps_array or _reading_dtype(part, recipe) != part.dtype:
            staged.add(part.name)
        elif _may_overwrite(part, boxes.shape_of(recipe.wanted)):
            overwritable.append(part)
    in_place = _disjoint(overwritable)

    targets = []
    for part, recipe in recipes:
        is_staged, is_in_place = part.name in staged, part.name in in_place
        # A new array takes no memory until it is written to. If it is large, the old one is gone
        # by then.
        shape, dtype = boxes.shape_of(recipe.wanted), _reading_dtype(part, recipe)
        array = part.value if is_in_place else np.empty(shape, dtype)
        targets.append(
            Target(part.item, part.is_generator, part.dtype, recipe, array, is_staged, is_in_place)
        )
    return targets


def _plan(
    path: Path, reader: Reader, items: Mapping[str, Any], optional: frozenset[str]
) -> tuple[list[Target], list[str]]:
    """Match the file with the state, which stays as it is. Return the targets and any warnings."""
    parts = local_parts(path, items)
    matcher = Matcher(reader.index, parts)
    saved = reader.index.manifest["entries"]
    with together(path):
        if unmatched := (set(saved) ^ set(items)) - optional:
            name = min(unmatched)
            raise ValueError(f"{name} is only in {'the file' if name in saved else 'this run'}")
        # A variable that is listed twice is loaded once.
        recipes = {}
        for part in parts:
            if part.name in saved and (recipe := matcher.recipe(part)):
                recipes[id(getattr(part.item, "container", part.item))] = part, recipe
        targets = _targets(list(recipes.values()))
    return targets, matcher.warnings + [
        f"The checkpoint {path} lacks {part}, whose name collides with another, so it keeps its "
        "value. The next save will have both."
        for part in parts
        if part.name not in saved
    ]


def _read(reader: Reader, targets: list[Target]) -> None:
    sums = [target for target in targets if target.recipe.divisor]
    for target in sums:
        target.array[...] = 0
    reader.read([each for target in targets for each in target.recipe.copies(target.array)])
    for target in sums:
        np.divide(target.array, np.float64(target.recipe.divisor), out=target.array)


def _assign(target: Target, undo: contextlib.ExitStack) -> None:
    """Give a piece of state its new value, and tell ``undo`` how to take that back."""
    item = target.item
    value: Any = target.array.astype(target.dtype, copy=False)
    if target.is_generator:
        value = copy.deepcopy(borrowed_value(item))
        value.bit_generator.state = json.loads(target.array.tobytes())
    if isinstance(item, np.random.Generator):
        undo.callback(setattr, item.bit_generator, "state", item.bit_generator.state)
        item.bit_generator.state = value.bit_generator.state
    elif isinstance(item, SharedVariable):
        cell = item.container.storage
        undo.callback(cell.__setitem__, 0, cell[0])
        item.set_value(value, borrow=True)
        if not target.is_staged:
            target.array = item.get_value(borrow=True)  # In case its type has made a copy.
    else:
        undo.callback(item.set_value, copy.deepcopy(item.get_value()))
        item.set_value(value)


def _assign_all(path: Path, targets: list[Target]) -> None:
    """Assign the new arrays on all ranks, or on none. The old ones are dropped on return."""
    with contextlib.ExitStack() as undo:
        with together(path):
            for target in targets:
                if not target.is_in_place:
                    _assign(target, undo)
        undo.pop_all()


def load(path: Path, items: Mapping[str, Any], optional: frozenset[str]) -> list[str]:
    """Load the file at rank 0's ``path``. Return what the user should be warned of.

    The file may lack the items whose names are in ``optional``.
    """
    with contextlib.ExitStack() as cleanup:
        reader = Reader(path, cleanup)
        reader.verify()
        targets, warnings = _plan(path, reader, items, optional)
        _read(reader, [target for target in targets if target.is_staged])
        _assign_all(path, targets)
        large = [target for target in targets if not target.is_staged]
        if Worker().all_reduce(bool(large), "max", name=EXCHANGE_NAME):
            try:
                _read(reader, large)
            except PlatoonError as error:
                raise PlatoonError(
                    f"{error} The state is now only partly loaded, and must not be used until a "
                    "load succeeds."
                ) from error.__cause__
    if Worker().global_rank == 0:
        files.remember(path, archive.fingerprint(reader.index.members))
    return warnings
