"""Finding parameters that all ranks share, though each rank means its own rows or people by them.

Entry ``i`` of such a parameter would stand for one person on rank 0 and for another on rank 1.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
import scipy.sparse
from pytensor.graph.traversal import ancestors
from pytensor.tensor.subtensor import AdvancedSubtensor

from channel import PlatoonError
from platoon_ops.pymc._groups import all_gather_objects
from platoon_ops.pymc._model import DistributedModel
from platoon_ops.pymc._origins import is_remembered
from platoon_ops.pymc._row_graph import Axis, RowGraph, array_indices, evaluate, is_product

#: So few levels are taken for groups or items, even if each has only a few rows.
_FEW_LEVELS = 12
#: The order of the codes is suspect if chance would give it less often than this.
_CHANCE = 0.05


@dataclass(frozen=True)
class Lookup:
    """Each of this rank's rows picks an entry of a table."""

    table: Axis  #: The class of the table's axis.
    rows: Axis  #: The class of the rows.
    codes: np.ndarray


def lookups(graph: RowGraph) -> list[Lookup]:
    """Find the indexing by data along the rows, and the products with matrices of indicators."""
    found = []
    for node in graph.analysis.signatures:
        if isinstance(node.op, AdvancedSubtensor):
            for axis, index in array_indices(node):
                if graph.is_data(index) and (own := graph.own_axes(index)):
                    table, rows = (
                        graph.class_of(node.inputs[0], axis),
                        graph.class_of(index, own[0]),
                    )
                    if table != rows:
                        found.append(Lookup(table, rows, np.ravel(evaluate(index))))
        elif is_product(node) and graph.is_data(design := node.inputs[0]):
            if design.ndim != 2 or 0 not in graph.own_axes(design):
                continue
            matrix = evaluate(design)
            is_sparse = scipy.sparse.issparse(matrix)
            if (matrix.count_nonzero() if is_sparse else np.count_nonzero(matrix)) > matrix.shape[
                0
            ]:
                continue
            picking, codes = matrix.nonzero()
            if len(np.unique(picking)) == len(picking):
                table, rows = graph.class_of(design, 1), graph.class_of(design, 0)
                found.append(Lookup(table, rows, codes[np.argsort(picking)]))
    return [lookup for lookup in found if lookup.codes.size]


@dataclass(frozen=True)
class _Numbering:
    """What the ranks tell each other about one lookup's codes."""

    used: np.ndarray  #: The distinct codes, sorted.
    rows: int
    is_sorted: bool
    is_by_first_appearance: bool  #: As ``pandas.factorize`` numbers them.
    starts_with_each: bool  #: The first rows have each code once, as when a person has all items.
    is_remembered: bool

    @classmethod
    def of(cls, codes: np.ndarray) -> "_Numbering":
        appearing = pd.unique(codes)
        in_order = np.arange(len(appearing))
        return cls(
            used=np.sort(appearing),
            rows=len(codes),
            is_sorted=bool((codes[1:] >= codes[:-1]).all()),
            is_by_first_appearance=np.array_equal(appearing, in_order),
            starts_with_each=np.array_equal(codes[: len(appearing)], in_order),
            is_remembered=is_remembered(codes),
        )


def _are_disjoint(numberings: list[_Numbering]) -> bool:
    """Whether the ranks use different codes, except for one at each border between shards."""
    used = np.concatenate([each.used for each in numberings])
    return len(used) - len(np.unique(used)) < len(numberings)


def _sign_of_own_numbering(numberings: list[_Numbering], levels: int) -> str | None:
    """Say why these codes, one set for each rank, look as if each rank had made its own."""
    if _are_disjoint(numberings) or all(each.is_remembered for each in numberings):
        return None
    if all(each.is_sorted for each in numberings):
        return "count upwards and start again on each rank"
    orders = sum(math.lgamma(len(each.used) + 1) for each in numberings)
    if (
        all(each.is_by_first_appearance for each in numberings)
        and not all(each.starts_with_each for each in numberings)
        and -orders < math.log(_CHANCE)
    ):
        return "are in the order of their first appearance on each rank"
    if levels > _FEW_LEVELS and all(
        len(each.used) == levels and each.rows < levels**2 for each in numberings
    ):
        return f"run through all {levels} entries on each rank, with few rows for each"
    return None


def _are_crossed(first: Lookup, second: Lookup) -> bool:
    """Whether each of two factors varies within levels of the other, as people and items do."""
    if first.rows != second.rows or len(first.codes) != len(second.codes):
        return False
    pairs = pd.DataFrame({"first": first.codes, "second": second.codes}).drop_duplicates()
    return len(pairs) > pairs.nunique().max()


def _has_labels(model: DistributedModel, name: str, axis: int) -> bool:
    """Whether the axis has coordinates that are more than a count. All ranks have the same."""
    dims = model.named_vars_to_dims.get(name, ())
    labels = tuple(model.coords.get(dims[axis]) or ()) if axis < len(dims) else ()
    return all(labels != tuple(range(start, start + len(labels))) for start in (0, 1))


def _axes(graph: RowGraph, names: Collection[str]) -> Iterator[tuple[str, int, int]]:
    """Yield the name, number and length of these parameters' axes that have several entries."""
    for name in names:
        for axis in range(graph.parameters[name].ndim):
            if (length := graph.length(graph.parameters[name], axis) or 0) > 1:
                yield name, axis, length


def _cure(name: str) -> str:
    return (
        f"If the entries belong to a rank's own rows or people, pass local=[{name!r}]. If an entry "
        f"means the same on all ranks, pass shared=[{name!r}]."
    )


def _behind_unknown_ops(graph: RowGraph) -> set[str]:
    """Return the parameters that go into an Op whose axes cannot be followed."""
    inputs = [
        x
        for node, signature in graph.analysis.signatures.items()
        if signature.reason and not signature.labels() and not signature.whole
        for x in node.inputs
    ]
    behind = set(ancestors(inputs))
    return {name for name, parameter in graph.parameters.items() if parameter in behind}


def _used_directly(
    model: DistributedModel, graph: RowGraph, names: Collection[str]
) -> dict[str, str]:
    """Refuse a parameter that lies along the rows, or describe it if the rows are a guess."""
    unfollowed = _behind_unknown_ops(graph)
    is_certain = {}
    for name, axis, length in _axes(graph, names):
        own_class = graph.class_of(graph.parameters[name], axis)
        along = [rows for rows in graph.rows if graph.class_of(*rows.axis) == own_class]
        if along:
            is_certain[name, axis] = any(r.is_certain and r.length == length for r in along)
        elif name in unfollowed and any(rows.length == length for rows in graph.rows):
            is_certain[name, axis] = False
    gathered = graph.from_ranks_with_rows(is_certain)
    doubts = {}
    for name, axis in gathered[0] if len(gathered) > 1 else ():
        verdicts = [each.get((name, axis)) for each in gathered]
        if all(verdicts):
            raise PlatoonError(
                f"distribute: the parameter {name} has an entry for each of a rank's rows, so "
                f"different ranks' rows would share one. {_cure(name)}"
            )
        if None not in verdicts and not _has_labels(model, name, axis):
            doubts[name] = (
                f"{name} seems to have an entry for each of a rank's rows, and different ranks' "
                f"rows then share one. {_cure(name)}"
            )
    return doubts


def _used_through_codes(
    model: DistributedModel, graph: RowGraph, found: list[Lookup], names: Collection[str]
) -> dict[str, str]:
    """Describe the parameters that are indexed by codes which each rank seems to have made."""
    # A parameter's name and axis, and the lookup's place among those of that axis, identify a
    # lookup on all ranks.
    own: dict[tuple[str, int, int], Lookup] = {}
    for name, axis, _ in _axes(graph, names):
        own_class = graph.class_of(graph.parameters[name], axis)
        indexing = [lookup for lookup in found if lookup.table == own_class]
        own.update({(name, axis, place): lookup for place, lookup in enumerate(indexing)})
    summaries = {key: _Numbering.of(lookup.codes) for key, lookup in own.items()}
    numberings: dict[tuple[str, int, int], list[_Numbering]] = {}
    for of_rank in all_gather_objects(summaries, "distribute", model.group):
        for key, numbering in of_rank.items():
            numberings.setdefault(key, []).append(numbering)

    # What is crossed with people whom only one rank has, as items are, is common to the ranks.
    people = [lookup for lookup in found if graph.is_own(lookup.table)]
    people += [lookup for key, lookup in own.items() if _are_disjoint(numberings[key])]
    crossed = {key for key in own if any(_are_crossed(own[key], other) for other in people)}
    crossed = crossed.union(*all_gather_objects(crossed, "distribute", model.group))

    doubts = {}
    for key, of_ranks in numberings.items():
        name, axis, _ = key
        if key in crossed or _has_labels(model, name, axis):
            continue
        if sign := _sign_of_own_numbering(
            of_ranks, graph.length(graph.parameters[name], axis) or 0
        ):
            doubts[name] = (
                f"{name} is indexed by codes that {sign}. If each rank has numbered its own "
                "people or groups, different ones share an entry. Take the codes from "
                f"platoon_ops.pymc.factorize. {_cure(name)}"
            )
    return doubts


def merged_parameters(
    model: DistributedModel, graph: RowGraph, found: list[Lookup], names: Collection[str]
) -> list[str]:
    """Refuse those of the named parameters that are merged, and describe those that may be.

    All ranks call this together, and get the same answer. ``found`` are the graph's lookups.
    """
    doubts = _used_directly(model, graph, names)
    return list((_used_through_codes(model, graph, found, names) | doubts).values())
