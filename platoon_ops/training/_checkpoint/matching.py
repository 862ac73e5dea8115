"""Which entries of the file a rank gets for each piece of its state, on any number of ranks."""

from typing import Any, NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from channel import Worker
from platoon_ops.sharding._annotations import PER_RANK, REPLICATED, RESIDUAL, SPLIT
from platoon_ops.training._checkpoint import archive, boxes
from platoon_ops.training._checkpoint.boxes import Box
from platoon_ops.training._checkpoint.ranks import all_gather_each
from platoon_ops.training._checkpoint.reading import Copy
from platoon_ops.training._checkpoint.state import Part, count_terms


class Recipe(NamedTuple):
    """How to make one value: lay members out in a whole tensor, and cut a box from it."""

    #: The box of the whole tensor that each member covers.
    places: dict[str, Box]
    wanted: Box
    #: If there is one, members that overlap add up, and their sum is divided by it.
    divisor: float | None = None

    def copies(self, value: np.ndarray) -> list[Copy]:
        """Return the copies that fill ``value``, which has the shape of the wanted box."""
        return [
            Copy(
                member,
                boxes.relative(common, place),
                boxes.view(value, boxes.relative(common, self.wanted)),
                adds=self.divisor is not None,
            )
            for member, place in self.places.items()
            if (common := boxes.overlap(place, self.wanted)) is not None
        ]


def _check_compatible(
    part: Part, dtype: str, saved: tuple[int, ...], current: tuple[int, ...], may_resize: bool
) -> None:
    """Raise ``ValueError`` unless the saved array has the current one's dtype and shape."""
    # A compressor's state is empty until its first step, so an empty array matches any shape.
    is_unsized = may_resize and 0 in (*saved, *current) and len(saved) == len(current)
    if dtype != part.dtype or not (saved == current or is_unsized):
        raise ValueError(
            f"{part} is {np.dtype(dtype)} {saved} in the file, "
            f"and {part.dtype} {current} in this run"
        )


class Matcher:
    """Matches a file with this run's state. All ranks make it together; its methods are local."""

    def __init__(self, index: archive.Index, parts: list[Part]) -> None:
        self._manifest, self._members = index
        self._rank, self._size = Worker().global_rank, Worker().global_size
        self._terms = count_terms(parts)
        spread = [part for part in parts if part.mark == SPLIT or part.partial_sum]
        tables = all_gather_each([part.edges for part in spread])
        self._held = {
            part.name: boxes.from_table(table) for part, table in zip(spread, tables, strict=True)
        }
        generators = [part for part in parts if part.is_generator]
        crcs = all_gather_each([[crc32(part.value)] for part in generators])
        self._seeded_alike = {
            part.name for part, table in zip(generators, crcs, strict=True) if np.ptp(table) == 0
        }
        self.warnings: list[str] = []

    def recipe(self, part: Part) -> Recipe | None:
        """Return how to make a part's value, or None if it keeps the one that it has."""
        entry = self._manifest["entries"][part.name]
        mark = entry["mark"]
        if entry != part.entry and not (part.may_be_running_statistic and mark == RESIDUAL):
            raise ValueError(f"{part} is {entry} in the file, and {part.entry} in this run")
        names = archive.member_names(part.name, mark, self._manifest["ranks"])
        if mark == REPLICATED:
            return self._block(part, names[0]) if part.block else self._whole(part, names[:1])
        if mark == SPLIT:
            return self._joined(part, names)
        if mark == PER_RANK:
            return self._own(part, names)
        if part.partial_sum:
            return self._share_of_sum(part, names)
        if len(names) == self._size:
            return self._whole(part, [names[self._rank]])
        # Residuals enter later steps through their mean over the ranks, so preserve that.
        return self._whole(part, names, divisor=len(names))

    def _whole(self, part: Part, names: list[str], divisor: float | None = None) -> Recipe:
        """Take one member, or the sum of several."""
        shape = self._members[names[0]].shape
        for name in names:
            member = self._members[name]
            if member.shape != shape:
                raise ValueError(
                    f"{part} has a shape for each rank, so it needs as many as saved it"
                )
            if not part.is_generator:  # Its JSON may have any length.
                _check_compatible(part, member.dtype, shape, part.value.shape, may_resize=True)
        box = boxes.whole_box(shape)
        return Recipe(dict.fromkeys(names, box), box, divisor)

    def _own(self, part: Part, names: list[str]) -> Recipe | None:
        """Take this rank's member. A rank that the saved run did not have keeps its own value.

        The exception is a generator that is the same on all ranks, in this run and in the saved
        one. It must stay so, as a sharded function or a common shuffle needs.
        """
        if self._rank < len(names):
            return self._whole(part, [names[self._rank]])
        if part.name in self._seeded_alike and len({self._members[n].crc for n in names}) == 1:
            return self._whole(part, names[:1])
        return None

    def _block(self, part: Part, name: str) -> Recipe:
        assert part.block
        member = self._members[name]
        _check_compatible(part, member.dtype, member.shape, part.block.whole, may_resize=False)
        return Recipe({name: boxes.whole_box(member.shape)}, part.block.slices)

    def _joined(self, part: Part, names: list[str]) -> Recipe:
        """Join the saved blocks of a split variable, and cut this rank's of its current length."""
        axis = part.axis % part.value.ndim

        def along_axis(shape: tuple[int, ...], start: int, stop: int) -> Box:
            box = boxes.whole_box(shape)
            return (*box[:axis], slice(start, stop), *box[axis + 1 :])

        lengths = [box[axis].stop for box in self._held[part.name]]
        current = boxes.shape_of(along_axis(part.value.shape, 0, sum(lengths)))
        members = [self._members[name] for name in names]
        if any(len(member.shape) != len(current) for member in members):
            _check_compatible(part, members[0].dtype, members[0].shape, current, may_resize=False)
        saved_length = sum(member.shape[axis] for member in members)
        places = {}
        start = 0
        for name, member in zip(names, members, strict=True):
            saved = boxes.shape_of(along_axis(member.shape, 0, saved_length))
            _check_compatible(part, member.dtype, saved, current, may_resize=False)
            places[name] = along_axis(member.shape, start, start + member.shape[axis])
            start += member.shape[axis]
        start = sum(lengths[: self._rank])
        return Recipe(places, along_axis(current, start, start + lengths[self._rank]))

    def _share_of_sum(self, part: Part, names: list[str]) -> Recipe:
        """Share out what an Accumulator has added up, so that its total stays the same."""
        saved: dict[str, Any] | None = self._manifest.get("sums", {}).get(part.name)
        if saved is None:  # An earlier release's file has only each rank's array.
            if len(names) == self._size:
                return self._whole(part, [names[self._rank]])
            if part.block:
                self.warnings.append(
                    f"The checkpoint does not say which blocks of {part} its ranks held, so these "
                    "sums are right only if they were zero. Load and save it once on its own grid."
                )
            return self._whole(part, names, divisor=self._size)

        saved_boxes = list(map(boxes.from_edges, saved["blocks"]))
        terms = self._terms[part.name]
        if saved_boxes == self._held[part.name] and saved["terms"] == terms:
            return self._whole(part, [names[self._rank]])
        # The mean of an entry's copies, times the number of terms, is its total.
        copies = saved_boxes.count(max(saved_boxes, key=boxes.size_of))
        divisor = copies * terms / saved["terms"]
        if not (saved["whole"] or part.block):
            return self._whole(part, names, divisor)
        first = self._members[names[0]]
        saved_shape = tuple(saved["whole"] or first.shape)
        shape = part.block.whole if part.block else part.value.shape
        _check_compatible(part, first.dtype, saved_shape, shape, may_resize=False)
        places = dict(zip(names, saved_boxes, strict=True))
        return Recipe(places, self._held[part.name][self._rank], divisor)
