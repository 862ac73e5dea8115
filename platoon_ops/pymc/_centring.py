"""Finding data that each rank has centred or scaled by its own rows.

Such a column gives itself away: its mean is zero, say, to rounding and on every rank.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from platoon_ops.pymc._groups import all_gather_objects
from platoon_ops.pymc._merged import Lookup
from platoon_ops.pymc._model import DistributedModel
from platoon_ops.pymc._origins import subtracted_mean
from platoon_ops.pymc._row_graph import RowGraph, evaluate
from platoon_ops.pymc._variables import array_digest
from platoon_ops.sharding._prepare import is_dense

#: This allows for single precision, and for the rounding of a large mean that was subtracted.
_TOLERANCE = 1e-6
_CENTRED = "has mean 0"
_ARITHMETIC = ps.Add | ps.Sub | ps.Mul | ps.TrueDiv


@dataclass(frozen=True)
class _Finding:
    """What is suspect about one column on one rank."""

    array: str  #: A description of the data that it is a column of.
    signs: list[str]
    levels: str  #: A hash of the column's distinct values.
    subtracted: float | None  #: The mean that was taken from it, if that is known.


def _is_near(value: float, target: float, scale: float = 1.0) -> bool:
    return abs(value - target) <= _TOLERANCE * scale


def _signs(column: np.ndarray) -> list[str]:
    """Name the statistics of a column that have the value which scaling would give them."""
    low, high = column.min(), column.max()
    if low == high or not np.isfinite([low, high]).all():
        return []
    spread, count = column.std(), len(column)
    signs = []
    if _is_near(column.mean(), 0, spread):
        signs.append(_CENTRED)
    if _is_near(spread, 1) or _is_near(spread * np.sqrt(count / (count - 1)), 1):
        signs.append("has standard deviation 1")
    is_symmetric, ends_at_one = _is_near(low, -high, spread), _is_near(max(high, -low), 1)
    if is_symmetric or ends_at_one:
        # Indicators, proportions and clipped values reach their bounds honestly, and often.
        levels, counts = np.unique(column, return_counts=True)
        at_bound = counts[-1] if high >= -low else counts[0]
        if len(levels) > 3 and at_bound <= 2 * np.median(counts) - 1:
            signs.append("has its midpoint at 0" if is_symmetric else "reaches exactly 1")
    return signs


def _is_centred_within(column: np.ndarray, codes: np.ndarray) -> bool:
    """Whether the column has mean zero for each person, which does not depend on the shards."""
    if len(codes) != len(column):
        return False
    _, groups, counts = np.unique(codes, return_inverse=True, return_counts=True)
    means = np.bincount(groups, column) / counts
    return len(means) > 1 and _is_near(np.abs(means).max(), 0, column.std())


def _columns(rows: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each column of an array with its rows first, and then all of its entries."""
    matrix = rows.reshape(len(rows), -1)
    if matrix.shape[1] == 1:
        yield "", matrix[:, 0]
        return
    # An array that is centred within each row is so whatever the shards.
    if not _is_near(np.abs(matrix.mean(1)).max(), 0, matrix.std()):
        yield "", matrix.ravel()
    for number, column in enumerate(matrix.T):
        yield f"column {number} of ", column


def _candidates(graph: RowGraph, logp: Variable) -> Iterator[Variable]:
    """Yield the floating-point data with rows in a term, as given and as shifted or scaled."""
    for x in ancestors([logp]):
        is_real = is_dense(x) and x.dtype.startswith("float")
        if not (is_real and graph.is_data(x) and graph.own_axes(x)):
            continue
        is_given = x.owner is None or hasattr(x.owner.inputs[0].type, "dims")
        if is_given or isinstance(getattr(x.owner.op, "scalar_op", None), _ARITHMETIC):
            yield x


def _describe(graph: RowGraph, x: Variable, term: str) -> str:
    """Name some data. An unnamed array is known by the parameters that it meets first."""
    names = [each.name for each in ancestors([x]) if each.name and each.owner is None]
    if names:
        return f"the data {names[0]}"
    waiting = [x]
    while waiting:
        for node, _ in graph.analysis.readers[waiting.pop(0)]:
            if parameters := graph.parameters_behind(node.outputs[0]):
                return f"the data that {term} combines with {', '.join(parameters)}"
            waiting += node.outputs
    return f"the data of {term}"


def _own_findings(
    graph: RowGraph, found: list[Lookup]
) -> dict[tuple[str, int, str], _Finding | None]:
    """Examine each column with several values. The keys identify a column on all ranks."""
    findings: dict[tuple[str, int, str], _Finding | None] = {}
    seen = set()
    for term, logp in graph.logps.items():
        for place, x in enumerate(_candidates(graph, logp)):
            axis = graph.own_axes(x)[0]
            if x in seen or graph.length(x, axis) == 0:
                continue
            seen.add(x)
            rows = np.moveaxis(evaluate(x), axis, 0)
            for part, column in _columns(rows) if len(rows) > 1 and rows.size else ():
                column = np.ascontiguousarray(column, float)
                if column.min() == column.max():
                    continue
                findings[term, place, part] = None
                signs = _signs(column)
                if _CENTRED in signs and any(_is_centred_within(column, k.codes) for k in found):
                    signs = []
                if signs:
                    levels = np.unique(np.round(column, 9)) + 0.0  # The sum turns -0 into 0.
                    # Contrasts are the same coding on all ranks, though one may lack a level.
                    is_contrast = np.isin(levels, [-1, 0, 1]).all()
                    findings[term, place, part] = _Finding(
                        _describe(graph, x, term),
                        signs,
                        "contrast" if is_contrast else array_digest(levels),
                        subtracted_mean(column) if _CENTRED in signs else None,
                    )
    return findings


def _is_common_scale(findings: list[_Finding]) -> bool:
    """Whether the ranks have the same values, as in a balanced design, and not by centring."""
    means = [each.subtracted for each in findings if each.subtracted is not None]
    if len(means) == len(findings) and not np.allclose(means, means[0]):
        return False
    return len({each.levels for each in findings}) == 1


def centred_data(model: DistributedModel, graph: RowGraph, found: list[Lookup]) -> list[str]:
    """Describe the data that seems scaled by each shard's own statistics, once for each array.

    All ranks call this together, and get the same answer. ``found`` are the graph's lookups.
    """
    with np.errstate(all="ignore"):
        own = _own_findings(graph, found)
    gathered = all_gather_objects(own, "distribute", model.group)
    doubts: dict[str, str] = {}
    for key in dict.fromkeys(key for of_rank in gathered for key in of_rank):
        examined = [of_rank[key] for of_rank in gathered if key in of_rank]
        findings = [each for each in examined if each is not None]
        if len(findings) < max(len(examined), 2) or _is_common_scale(findings):
            continue
        signs = [sign for sign in findings[0].signs if all(sign in f.signs for f in findings)]
        if signs:
            doubts.setdefault(
                findings[0].array,
                f"On every rank, {key[-1]}{findings[0].array} {' and '.join(signs)}. If each "
                "shard was centred or scaled by its own rows, the ranks' values do not mean the "
                "same, and the posterior is wrong. Use platoon_ops.pymc's mean and std, or fixed "
                "numbers. Bambi centres its predictors unless center_predictors=False, and "
                "pm.gp.HSGP always centres its inputs. A model of all rows, passed to sample, is "
                "centred as a whole.",
            )
    return list(doubts.values())
