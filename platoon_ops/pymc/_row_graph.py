"""Following a rank's rows through the graph of its log-probability.

The sharding rules label the axes of each node as ``einsum`` does. Axes that share a label, at one
node or through a chain of them, run over the same things, and form a *class*. In ``X @ beta`` the
result is in the class of the rows of ``X``, and ``beta`` in that of its columns, even if ``X``
happens to be square. A class is *own* if it runs over this rank's rows or people.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor
from pytensor.compile import Mode, SharedVariable
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors, graph_inputs
from pytensor.sparse import math as sparse
from pytensor.tensor.math import Dot
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import Reshape
from pytensor.tensor.subtensor import (
    AdvancedIncSubtensor,
    AdvancedSubtensor,
    IncSubtensor,
    indices_from_subtensor,
)
from scipy.cluster.hierarchy import DisjointSet

from platoon_ops.pymc._groups import all_gather_objects
from platoon_ops.pymc._model import DistributedModel
from platoon_ops.pymc._origins import is_remembered
from platoon_ops.pymc._variables import array_digest, as_plain_tensor, typed_like
from platoon_ops.sharding._analysis import Analysis
from platoon_ops.sharding._prepare import inline_inner_graphs, is_dense, without_named_axes
from platoon_ops.sharding._signature import ndim_of

Axis = tuple[Variable, int]


def evaluate(x: Variable) -> Any:
    """Return the value of a variable that depends on data alone."""
    if isinstance(x, Constant):
        return x.data
    if isinstance(x, SharedVariable):
        return x.get_value(borrow=True)
    with np.errstate(all="ignore"):
        return pytensor.function([], x, mode=Mode(linker="py", optimizer=None))()


def is_product(node: Apply) -> bool:
    """Whether the node multiplies vectors or matrices, dense or sparse."""
    op = getattr(node.op, "core_op", node.op)
    return isinstance(op, Dot | sparse.Dot | sparse.StructuredDot)


def array_indices(node: Apply) -> Iterator[tuple[int, Variable]]:
    """Yield each array of integers in an ``AdvancedSubtensor``, with the axis that it indexes."""
    axis = 0
    for index in indices_from_subtensor(node.inputs[1:], node.op.idx_list):
        is_mask = getattr(index, "dtype", None) == "bool"
        if not is_mask and not isinstance(index, slice):
            yield axis, index
        axis += index.ndim if is_mask else 1


@dataclass(frozen=True)
class Rows:
    """The axis on which the rows of some data lie."""

    axis: Axis
    length: int
    is_certain: bool  #: Otherwise it is a guess, such as that the rows come first.


class RowGraph:
    """The sharded terms of a model at a point, with their axes in classes.

    All ranks build it together.

    Attributes
    ----------
    logps : dict
        The graph of each sharded term's pointwise log-probability, by the term's name.
    parameters : dict
        The input of those graphs that stands for each free variable, by its name.
    rows : list of Rows
        Where the sharded terms' data has its rows.
    """

    def __init__(self, model: DistributedModel, point: dict[str, np.ndarray]) -> None:
        self._model = model
        terms = [term for term in model.terms if term in model.sharded]
        labelled = [
            (model.rvs_to_values.get(x, x), model.named_vars_to_dims.get(x.name, ()))
            for x in (*model.observed_RVs, *model.data_vars)
            if x in model.sharded or (x in model.data_vars and self._has_shard_dim(x))
        ]
        labelled = [(x, dims) for x, dims in labelled if not _is_sparse(x)]

        self.parameters: dict[str, Variable] = {}
        replacements, shapes = {}, {}
        for rv, value in zip(model.free_RVs, model.value_vars, strict=True):
            plain = as_plain_tensor(value).type(rv.name)
            self.parameters[rv.name], shapes[plain] = plain, point[value.name].shape
            replacements[value] = typed_like(value, plain)
        outputs = [*model.logp(terms, sum=False), *(x for x, _ in labelled)]
        outputs = graph_replace(list(map(as_plain_tensor, outputs)), replacements, strict=False)
        outputs = inline_inner_graphs(without_named_axes(outputs), differentiable=False)
        self.logps = {term.name: x for term, x in zip(terms, outputs, strict=False)}

        self._varying = set(self.parameters.values())
        for x in graph_inputs(outputs):
            if isinstance(x.type, RandomType):
                self._varying.add(x)
            elif isinstance(x, SharedVariable) and is_dense(x):
                shapes[x] = evaluate(x).shape
        self.analysis = Analysis(outputs, shapes)
        for node in self.analysis.nodes:
            if not self._varying.isdisjoint(node.inputs):
                self._varying.update(node.outputs)
        for loop in self.analysis.loops.values():
            self._varying.update(loop.inputs, (x for node in loop.nodes for x in node.outputs))

        self._classes = DisjointSet()
        #: Pairs of axes of which the second runs over some of the first, or over it and more.
        self._derived: list[tuple[Axis, Axis]] = []
        for node in self.analysis.signatures:
            self._join_axes(node)
        for node in self.analysis.loops:
            self._join_streams(node)

        data = zip(outputs[len(terms) :], (dims for _, dims in labelled), strict=True)
        self.rows = self._find_rows(list(data))
        self.rows += self._rows_of_potentials()
        self._own: set[Axis] = set()
        self._has_rows = False
        self.add_own([rows.axis for rows in self.rows])

    def _has_shard_dim(self, x: Variable) -> bool:
        dims = self._model.named_vars_to_dims.get(x.name, ())
        return not self._model.shard_dims.isdisjoint(dims)

    def class_of(self, x: Variable, axis: int) -> Axis:
        """Return the axis that represents this one's class."""
        self._classes.add((x, axis))
        return self._classes[x, axis]

    def add_own(self, axes: Sequence[Axis]) -> None:
        """Note that these axes run over this rank's rows or people."""
        self._own.update(self.class_of(*axis) for axis in axes)
        self._has_rows |= any(self.length(*axis) not in (0, 1) for axis in axes)
        for source, result in self._derived:
            if self.is_own(source):
                self._own.add(self.class_of(*result))

    def from_ranks_with_rows(self, value: Any) -> list[Any]:
        """Gather a value from the ranks with several rows. The others' graphs say little."""
        gathered = all_gather_objects((self._has_rows, value), "distribute", self._model.group)
        return [each for has_rows, each in gathered if has_rows]

    def is_own(self, axis: Axis) -> bool:
        return self.class_of(*axis) in self._own

    def own_axes(self, x: Variable) -> list[int]:
        return [axis for axis in range(ndim_of(x)) if self.is_own((x, axis))]

    def is_data(self, x: Variable) -> bool:
        """Whether it depends on no parameter and no random generator."""
        return x not in self._varying

    def length(self, x: Variable, axis: int) -> int | None:
        return self.analysis.equalities.key(self.analysis.shape(x)[axis]).known

    def parameters_behind(self, x: Variable) -> list[str]:
        behind = set(ancestors([x]))
        return [name for name, parameter in self.parameters.items() if parameter in behind]

    # Forming the classes

    def _join(self, first: Axis, second: Axis) -> None:
        self._classes.merge(self.class_of(*first), self.class_of(*second))

    def _join_axes(self, node: Apply) -> None:
        signature = self.analysis.signatures[node]
        inputs = list(zip(node.inputs, signature.inputs, strict=True))
        if signature.like:
            inputs.append((node.inputs[signature.like[0]], signature.like[1]))
        first: dict[Any, Axis] = {}
        for x, labels in [*zip(node.outputs, signature.outputs, strict=True), *inputs]:
            for axis, label in enumerate(labels or ()):
                if label is None:
                    continue
                result = first.setdefault(label, (x, axis))
                if label in signature.resized and not self._keeps_most(node, x, axis, result):
                    self._derived.append(((x, axis), result))
                else:
                    self._join(result, (x, axis))
        if isinstance(node.op, AdvancedSubtensor):
            for axis, index in array_indices(node):
                if index.ndim == 1 and self.is_data(index):
                    codes, length = evaluate(index), self.length(node.inputs[0], axis)
                    if length and 2 * len(codes) > length and (np.diff(codes) > 0).all():
                        self._join((node.inputs[0], axis), (index, 0))

    def _keeps_most(self, node: Apply, x: Variable, axis: int, result: Axis) -> bool:
        """Whether a node that resizes an axis of ``x`` still runs over much the same things.

        Leaving out the rows with missing values does. Taking this rank's part of an array that
        has the rows of all ranks does not, on at least one rank.
        """
        if (x, axis) == result or isinstance(node.op, Reshape):
            return True
        if isinstance(node.op, IncSubtensor | AdvancedIncSubtensor):
            return x is not node.inputs[1]
        if isinstance(node.op, AdvancedSubtensor):
            if any(array_indices(node)):  # The result runs over the indices, and not the table.
                return x is not node.inputs[0]
            mask = node.inputs[1]
            return self.is_data(mask) and 2 * np.sum(kept := evaluate(mask)) > kept.size
        before, after = self.length(x, axis), self.length(*result)
        return bool(before and after and 2 * min(before, after) > max(before, after))

    def _join_streams(self, node: Apply) -> None:
        """Join the axes inside a scan's step with those outside, which have the steps in front."""
        for stream in self.analysis.loops[node].streams:
            outer = [node.inputs[stream.outer_input]] if stream.inputs else []
            if stream.outer_output is not None:
                outer.append(node.outputs[stream.outer_output])
            for x in outer:
                for inner in (*stream.inputs, *stream.outputs):
                    for axis in range(ndim_of(inner)):
                        self._join((inner, axis), (x, axis + stream.is_stacked))
        stacked = [
            node.inputs[s.outer_input] if s.outer_output is None else node.outputs[s.outer_output]
            for s in self.analysis.loops[node].streams
            if s.is_stacked
        ]
        for x in stacked[1:]:
            self._join((stacked[0], 0), (x, 0))

    # Finding the rows

    def _find_rows(self, labelled: list[tuple[Variable, Sequence[str]]]) -> list[Rows]:
        """Find the rows of the observations, and of the data that has a dimension of the rows."""
        own = {}
        for number, (x, _) in enumerate(labelled):
            if self.is_data(x) and x.ndim:
                array = evaluate(x)
                from_shard = [is_remembered(np.moveaxis(array, k, 0)) for k in range(x.ndim)]
                own[number] = array.shape, from_shard
        gathered = all_gather_objects(own, "distribute", self._model.group)
        found = []
        for number, (shape, _) in own.items():
            x, dims = labelled[number]
            others = [of_rank[number] for of_rank in gathered if number in of_rank]
            others = [each for each in others if len(each[0]) == x.ndim]
            axes = range(x.ndim)
            known = [k for k in axes if any(other[k] != shape[k] for other, _ in others)]
            known += [k for k, dim in enumerate(dims) if dim in self._model.shard_dims]
            known += [k for k in axes if all(from_shard[k] for _, from_shard in others)]
            axis = known[0] if known else 0
            found.append(Rows((x, axis), shape[axis], is_certain=bool(known)))
        return found

    def _rows_of_potentials(self) -> list[Rows]:
        """A potential has no observations, so take its data that differs between the ranks."""
        names = [p.name for p in self._model.own_potentials if p.name in self.logps]
        arrays = {
            x: evaluate(x)
            for x in graph_inputs([self.logps[name] for name in names])
            if is_dense(x) and self.is_data(x) and x.ndim
        }
        digests = {x: array_digest(array) for x, array in arrays.items()}
        gathered = all_gather_objects(set(digests.values()), "distribute", self._model.group)
        common = set.intersection(*gathered)
        own = {x: array.shape for x, array in arrays.items() if digests[x] not in common}
        # Such data is often transposed. The rows are on the axis that is as long as other rows, or
        # as a vector, and else on the longest.
        lengths = {rows.length for rows in self.rows} | {s[0] for s in own.values() if len(s) == 1}
        found = []
        for x, shape in own.items():
            axis = next((k for k, n in enumerate(shape) if n in lengths), int(np.argmax(shape)))
            found.append(Rows((x, axis), shape[axis], is_certain=False))
        return found


def _is_sparse(x: Variable) -> bool:
    return hasattr(x.type, "format")
