"""The pieces of a run's state: their names, and what this rank holds of each."""

import itertools
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pytensor.compile import SharedVariable

from channel import Worker
from channel.extend import DTYPES
from platoon_ops.sharding._annotations import (
    PER_RANK,
    REPLICATED,
    SPLIT,
    Block,
    block_of,
    mark_of,
)
from platoon_ops.sharding._storage import stored_part
from platoon_ops.training._averaging import PartialSum, partial_sum_of
from platoon_ops.training._checkpoint.boxes import whole_box
from platoon_ops.training._checkpoint.ranks import (
    Failures,
    all_gather_each,
    broadcast_json,
    together,
)


def _is_update(item: Any) -> bool:
    """Whether ``item`` is a pair of a variable and its new value, as in a list of updates.

    A pair of two shared variables, such as a layer's weight and bias, is not: both are state.
    """
    if not isinstance(item, tuple) or len(item) != 2:
        return False
    return hasattr(item[1], "owner") and not hasattr(item[1], "set_value")


def _flatten(name: str, item: Any) -> Iterator[tuple[str, Any]]:
    """Yield each piece of state in nested lists and dicts, with a dotted name like ``layers.0``."""
    if isinstance(item, Mapping) and any(hasattr(key, "set_value") for key in item):
        yield from _flatten(name, list(item.items()))  # A dict of updates.
    elif isinstance(item, Mapping):
        for key in sorted(item, key=lambda key: (str(key), repr(key))):
            yield from _flatten(f"{name}.{key}" if name else str(key), item[key])
    elif isinstance(item, list | tuple):
        for index, part in enumerate(item):
            yield from _flatten(f"{name}.{index}", part[0] if _is_update(part) else part)
    elif block_of(getattr(item, "local", None)):  # A distributed tensor.
        yield name, item.local
    elif isinstance(item, np.random.Generator) or hasattr(item, "set_value"):
        yield name, item
    else:
        raise TypeError(
            f"{name!r} cannot go into a checkpoint: it takes shared variables, lists of updates, "
            f"Batches and NumPy generators, not {type(item).__name__}."
        )


def name_items(state: Mapping[str, Any]) -> tuple[dict[str, Any], frozenset[str]]:
    """Return the pieces of state by unique names, and which of those names are numbered.

    ``{"a.b": x, "a": {"b": y}}`` gives both x and y the name ``a.b``. The last of such a set keeps
    it, because a file of an earlier release holds only that one. The others become ``a.b#2`` and so
    on.
    """
    # A ZIP file ends a name at a NUL.
    pairs = [(name.replace("\0", r"\0"), item) for name, item in _flatten("", state)]
    items = dict(pairs)
    numbered = set()
    for name, item in pairs:
        if items[name] is not item:
            candidates = (f"{name}#{number}" for number in itertools.count(2))
            unique = next(each for each in candidates if each not in items)
            items[unique] = item
            numbered.add(unique)
    return items, frozenset(numbered)


def json_array(value: Any) -> np.ndarray:
    """Encode a value as JSON, in an array of bytes that an archive can hold."""
    return np.frombuffer(json.dumps(value, default=np.ndarray.tolist).encode(), np.uint8)


def borrowed_value(item: Any) -> Any:
    """Return the current value of a piece of state, without copying it."""
    if isinstance(item, np.random.Generator):
        return item
    return item.get_value(borrow=True) if isinstance(item, SharedVariable) else item.get_value()


@dataclass
class Part:
    """What this rank holds of one piece of state."""

    name: str
    item: Any
    #: The item's own array, or a generator's state as JSON.
    value: np.ndarray
    #: The dtype to save. JAX without 64-bit types leaves narrower values in a variable.
    dtype: np.dtype
    mark: str
    axis: int = 0
    is_generator: bool = False

    @classmethod
    def of(cls, name: str, item: Any) -> "Part":
        value = borrowed_value(item)
        if isinstance(value, np.random.Generator):
            state = json_array(value.bit_generator.state)
            return cls(name, item, state, state.dtype, PER_RANK, is_generator=True)
        array = np.asarray(value)
        dtype = np.dtype(getattr(item, "dtype", array.dtype))
        part = cls(name, item, array, dtype, *mark_of(item))
        if array.dtype.name not in DTYPES:
            raise ValueError(f"{part} holds a {type(value).__name__}, which is no array of numbers")
        if part.mark == SPLIT and not -array.ndim <= part.axis < array.ndim:
            raise ValueError(f"{part} is split on axis {part.axis}, and has {array.ndim} axes")
        return part

    def __str__(self) -> str:
        """The name for messages. One like ``state.3`` says little without the variable's own."""
        own_name = getattr(self.item, "name", None)
        return f"{own_name} at {self.name}" if own_name and own_name != self.name else self.name

    @property
    def entry(self) -> dict[str, Any]:
        """The manifest's entry, which says how the piece of state lies on the ranks."""
        return {"mark": self.mark, "axis": self.axis, "generator": self.is_generator}

    @property
    def partial_sum(self) -> PartialSum | None:
        return partial_sum_of(self.item)

    @property
    def block(self) -> Block | None:
        """Where the value lies in a whole tensor, if it is a block of one."""
        return self.partial_sum.block if self.partial_sum else block_of(self.item)

    @property
    def edges(self) -> list[int]:
        """The start and stop of this rank's block on each axis. Without a block, it starts at 0."""
        box = self.block.slices if self.block else whole_box(self.value.shape)
        return [edge for part in box for edge in (part.start, part.stop)]

    @property
    def may_be_running_statistic(self) -> bool:
        """Whether this is unmarked state of pytensor-ml, whose batch norm sees one rank's rows."""
        kind = type(self.item)
        is_state = (
            f"{kind.__module__}.{kind.__name__}" == "pytensor_ml.params.NonTrainableParameter"
        )
        return is_state and self.mark == REPLICATED and self.dtype.kind == "f"

    def _common_description(self) -> str:
        """What all ranks must agree on. Only the lengths of their own arrays may differ."""
        if self.is_generator:
            return "a generator"
        if self.block and not self.partial_sum:
            return f"a block of {self.dtype} {self.block.whole}"
        mark = f"split on axis {self.axis}" if self.mark == SPLIT else self.mark
        kind = "a sum of an Accumulator" if self.partial_sum else mark
        return f"{kind}, {self.dtype} with {self.value.ndim} axes"


def local_parts(path: Path, items: Mapping[str, Any]) -> list[Part]:
    """Return this rank's parts, or raise on all ranks if they do not have the same state."""
    failures = Failures(path)
    parts = []
    for name in sorted(items):
        with failures.held_back():
            # A sharded function may split a variable at any time, so look for its block only now.
            parts.append(Part.of(name, stored_part(items[name])))
    failures.raise_on_all()

    here = {part.name: part._common_description() for part in parts}
    on_rank_0 = broadcast_json(here)
    with together(path):
        for name in sorted(here | on_rank_0):
            if here.get(name) != on_rank_0.get(name):
                raise ValueError(
                    "the names and marks in a checkpoint must be the same on all ranks, but "
                    f"{name} is {on_rank_0.get(name, 'missing')} on rank 0, and "
                    f"{here.get(name, 'missing')} on rank {Worker().global_rank}"
                )
    return parts


def count_terms(parts: list[Part]) -> dict[str, int]:
    """For each sum of an Accumulator, count the ranks whose values add up to its total.

    All ranks call this together.
    """
    own = {part.name: [int(record.counts)] for part in parts if (record := part.partial_sum)}
    tables = all_gather_each(list(own.values()))
    return {name: int(table.sum()) for name, table in zip(own, tables, strict=True)}
