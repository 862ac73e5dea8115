"""The first pass over a serial graph: each node's signature, and each variable's whole shape."""

import operator
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import toposort
from pytensor.scan.op import Scan
from pytensor.tensor.basic import Alloc, Join, MakeVector, ScalarFromTensor, TensorFromScalar
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Prod
from pytensor.tensor.shape import Shape, Shape_i, SpecifyShape
from pytensor.tensor.subtensor import Subtensor, indices_from_subtensor

from platoon_ops._compat.pytensor import is_lazy
from platoon_ops.ops.perform_op import is_float
from platoon_ops.sharding._lengths import AxisOf, Equalities, Length, ValueOf, product
from platoon_ops.sharding._lines import fill_in_lines
from platoon_ops.sharding._loop import Loop
from platoon_ops.sharding._signature import Label, Signature, ndim_of, no_split, rule

_LONGEST_SHAPE = 32  #: Longer vectors of integers are data, and are not followed.
_ARITHMETIC = {ps.Add: operator.add, ps.Sub: operator.sub, ps.IntDiv: operator.floordiv}


class Analysis:
    """What is known of a graph before anything is split.

    ``assumed`` has the shapes that some of the graph's leaves are taken to keep. ``watched`` are
    the leaves whose shapes the caller looks at before each run, so that guesses about them can be
    tested. With ``long_maps``, a scan with many independent steps is split by those steps.
    """

    def __init__(
        self,
        outputs: Sequence[Variable],
        assumed: Mapping[Variable, tuple[int, ...]],
        watched: Collection[Variable] = (),
        independent_draws: bool = False,
        differentiable: bool = False,
        long_maps: bool = False,
    ) -> None:
        self.independent_draws, self.differentiable = independent_draws, differentiable
        self.in_loop = False  #: Whether the node that is being visited is in a scan.
        self.equalities = Equalities()
        self.signatures: dict[Apply, Signature] = {}
        self.loops: dict[Apply, Loop] = {}
        #: For each scan that is split by its steps, what is known of one step.
        self.steps: dict[Apply, Analysis] = {}
        self._long_maps = long_maps
        #: The nodes that read each variable's entries, each with the number of that input.
        self.readers: defaultdict[Variable, list[tuple[Apply, int]]] = defaultdict(list)
        #: The pairs of lengths that each node needs to be equal, where that is not known already.
        self.demands: defaultdict[Apply, list[tuple[Length, Length]]] = defaultdict(list)
        #: The pairs of lengths that the plan takes to be equal, though the serial graph need not.
        self.guesses: list[tuple[Length, Length]] = []
        self.has_misfit = False  #: Whether some node needs two different numbers to be equal.
        self.label_lengths: dict[Apply, dict[Label, Length]] = {}
        self._watched = watched
        self._inert: set[Variable] = set()
        self._shapes = {x: tuple(map(Length, shape)) for x, shape in assumed.items()}
        self._entries: dict[Variable, list[Length]] = {}
        self._zeros: set[Variable] = set()
        self.nodes = list(toposort(outputs))
        #: The nodes that run only if an ``ifelse`` takes their branch.
        self._in_branch = _in_branches(self.nodes, outputs)
        #: Those of them that may fail, or that read the result of one that may.
        self._doubtful: set[Apply] = set()
        fill_in_lines(self.nodes)
        self._visit(self.nodes)

    def shape(self, x: Variable) -> tuple[Length, ...]:
        if x not in self._shapes:
            self._set_shape(x, [None] * ndim_of(x))
        return self._shapes[x]

    def size(self, x: Variable) -> float:
        """A guess at the number of entries."""
        return self.equalities.estimate(self.shape(x))

    def scalar(self, x: Variable) -> Length:
        """The value of an integer scalar."""
        return self.entries(x, 1)[0]

    def entries(self, x: Variable, count: int) -> list[Length]:
        """The values of an integer vector of ``count`` entries."""
        if self._followed(x) is None:
            indices = range(count) if ndim_of(x) else [None]
            self._entries[x] = [Length.of(ValueOf(x, index)) for index in indices]
        return self._entries[x]

    def constant_value(self, x: Variable) -> np.ndarray | None:
        """The value of an integer scalar or vector that follows from static shapes alone."""
        entries = self._entries.get(x)
        if entries is None or any(entry.known is None for entry in entries):
            return None
        values = np.array([entry.known for entry in entries], x.dtype)
        return values if ndim_of(x) else values.reshape(())

    def is_zero(self, x: Variable) -> bool:
        if isinstance(x, Constant) and isinstance(x.data, np.ndarray):
            return not x.data.any()
        return x in self._zeros

    def demand_equal(self, node: Apply, first: Length, second: Length) -> bool:
        """Note that a node fails unless two lengths are equal. False if they cannot be.

        A branch that is not taken demands nothing, so there the lengths can only be guessed to be
        equal. False if that guess could not be tested.
        """
        if node in self._in_branch:
            if not self.guess_equal(first, second):
                self._doubtful.add(node)
            return node not in self._doubtful
        return self._demand(node, first, second)

    def _demand(self, node: Apply, first: Length, second: Length) -> bool:
        if self.equalities.same(first, second):
            return True
        if all(self.equalities.key(each).known is not None for each in (first, second)):
            self.has_misfit = True
            return False
        self.demands[node].append((first, second))
        self.equalities.equate(first, second)
        return True

    def guess_equal(self, first: Length, second: Length) -> bool:
        """Whether two lengths are equal, or can be taken to be until a call shows otherwise."""
        if self.equalities.same(first, second):
            return True
        keys = self.equalities.key(first), self.equalities.key(second)
        if all(key.known is not None for key in keys):
            return False
        if not (
            first.follows_from_shapes(self._watched) and second.follows_from_shapes(self._watched)
        ):
            return False
        self.guesses.append((first, second))
        self.equalities.equate(first, second)
        return True

    def is_inert(self, x: Variable) -> bool:
        """Whether it is made of plain numbers and integers, so that no gradient passes it."""
        return (
            x in self._inert
            or not is_float(x)
            or (isinstance(x, Constant) and np.size(x.data) == 1)
        )

    def _set_shape(self, x: Variable, lengths: Sequence[Length | None]) -> None:
        static = getattr(x.type, "shape", (None,) * ndim_of(x))
        self._shapes[x] = tuple(
            Length(n) if n is not None else length or Length.of(AxisOf(x, axis))
            for axis, (n, length) in enumerate(zip(static, lengths, strict=True))
        )

    def _visit(self, nodes: Iterable[Apply]) -> None:
        for node in nodes:
            if node in self._in_branch and any(x.owner in self._doubtful for x in node.inputs):
                self._doubtful.add(node)
            if isinstance(node.op, Scan) and not (self._long_maps and self._is_long_map(node)):
                self._visit_loop(node)
                continue
            signature, lengths = self._signature(node)
            self.signatures[node], self.label_lengths[node] = signature, lengths
            read = (
                x
                for x, labels in zip(node.inputs, signature.inputs, strict=True)
                if labels is not None
            )
            if all(map(self.is_inert, read)):
                self._inert.update(node.outputs)
            for out, labels in zip(node.outputs, signature.outputs, strict=True):
                self._set_shape(out, [lengths.get(label) for label in labels])
            for index, own in enumerate(signature.inputs):
                if own is not None:
                    self.readers[node.inputs[index]].append((node, index))
            self._follow_values(node)

    def _signature(self, node: Apply) -> tuple[Signature, dict[Label, Length]]:
        """A node's signature, and the length of each of its labels."""
        if node not in self._doubtful:
            signature = rule(node.op, node, self)
            lengths = self._lengths_by_label(node, signature)
        if node in self._doubtful:  # Either call above may have made it so.
            # No exchange may wait for it, or it would run whichever branch is taken.
            return no_split(node, "the shapes in its branch of an ifelse may not fit"), {}
        if lengths is None:  # The op itself will say what is wrong.
            return no_split(node, "its shapes do not fit"), {}
        return signature, lengths

    def _lengths_by_label(self, node: Apply, signature: Signature) -> dict[Label, Length] | None:
        lengths = dict(signature.lengths)
        for x, labels in zip(node.inputs, signature.inputs, strict=True):
            for label, length in zip(labels or (), self.shape(x), strict=False):
                if label is None or label in signature.resized:
                    continue
                if not self.demand_equal(node, lengths.setdefault(label, length), length):
                    return None
                if length.known is not None:
                    lengths[label] = length
        return lengths

    def _is_long_map(self, node: Apply) -> bool:
        """Whether a scan has no state, and more steps than one of them has rows to work on."""
        info, key = node.op.info, self.equalities.key
        steps = key(self.scalar(node.inputs[0])).known
        if not steps or not info.n_seqs or info.as_while or len(node.outputs) > info.n_nit_sot:
            return False
        sequences = node.inputs[1 : 1 + info.n_seqs]
        records = node.inputs[1 + info.n_seqs :][: info.n_nit_sot]
        counts = [*(self.shape(x)[0] for x in sequences), *map(self.scalar, records)]
        widths = [n for x in sequences for n in self.shape(x)[1:]]
        if not any(x.dtype.startswith(("int", "uint")) for x in sequences):
            # No step picks its own part of the other arrays, so each goes through all of them.
            widths += [n for x in node.inputs[1 + info.n_seqs :] for n in self.shape(x)]
        is_long = steps >= max((key(n).known or 0 for n in widths), default=0)
        return is_long and all(key(n).known == steps for n in counts)

    def _visit_loop(self, node: Apply) -> None:
        loop = self.loops[node] = Loop(node, self.differentiable)
        fill_in_lines(loop.nodes, node)
        is_in_branch = node in self._in_branch
        self._in_branch.update(
            loop.nodes if is_in_branch else _in_branches(loop.nodes, loop.outputs)
        )
        if node in self._doubtful:
            self._doubtful.update(loop.nodes)
        for index in loop.own_inputs:
            self.readers[node.inputs[index]].append((node, index))
        for stream in loop.streams:
            for x in stream.inputs:
                if stream.is_stacked:
                    self._set_shape(x, self.shape(node.inputs[stream.outer_input])[1:])
        outside, self.in_loop = self.in_loop, True
        self._visit(loop.nodes)
        self.in_loop = outside
        if is_in_branch and not self._doubtful.isdisjoint(loop.nodes):
            self._doubtful.add(node)
        for x in loop.outputs:
            self.readers[x].append((node, -1))
        for stream in loop.streams:
            if stream.outer_output is None or not stream.is_stacked:
                continue
            buffer = node.inputs[stream.outer_input]
            if stream.inputs:  # A state has the shape of its buffer.
                steps, *rest = self.shape(buffer)
                for x in stream.outputs:
                    for first, second in zip(rest, self.shape(x), strict=True):
                        self._demand(node, first, second)  # It is checked within the step.
            else:
                steps, rest = self.scalar(buffer), list(self.shape(stream.outputs[0]))
            lengths = [None if loop.varies(n) else n for n in rest]
            stops_early = node.op.info.as_while
            self._set_shape(
                node.outputs[stream.outer_output], [None if stops_early else steps, *lengths]
            )

    # Following the integers from which shapes are made, and tensors of zeros

    def _followed(self, x: Variable) -> list[Length] | None:
        if x not in self._entries and isinstance(x, Constant) and _is_short_integers(x):
            self._entries[x] = [Length(int(n)) for n in np.ravel(x.data)]
        return self._entries.get(x)

    def _follow_values(self, node: Apply) -> None:
        op, out = node.op, node.outputs[0]
        is_fill = isinstance(getattr(op, "scalar_op", None), ps.Second)
        if (is_fill or isinstance(op, Alloc | DimShuffle)) and self.is_zero(node.inputs[is_fill]):
            self._zeros.add(out)
        if _is_short_integers(out) and (entries := self._integer_result(node)) is not None:
            self._entries[out] = entries

    def _integer_result(self, node: Apply) -> list[Length] | None:
        op, inputs = node.op, node.inputs
        if isinstance(op, Shape):
            return list(self.shape(inputs[0]))
        if isinstance(op, Shape_i):
            return [self.shape(inputs[0])[op.i]]
        if isinstance(op, MakeVector):
            return (
                [self.scalar(x) for x in inputs] if all(map(_is_short_integers, inputs)) else None
            )
        if isinstance(op, Join):
            parts = [self._followed(x) for x in inputs if x.ndim]
            return None if None in parts else [n for part in parts for n in part or ()]
        if isinstance(op, Elemwise) and not node.outputs[0].ndim:
            return self._scalar_result(node) if all(map(_is_short_integers, inputs)) else None
        first = self._followed(inputs[0]) if inputs else None
        if first is None:
            return None
        if isinstance(op, ScalarFromTensor | TensorFromScalar | DimShuffle | SpecifyShape):
            return first
        if isinstance(getattr(op, "scalar_op", None), ps.Cast) and node.outputs[0].dtype == "int64":
            return first
        if isinstance(op, Prod) and not node.outputs[0].ndim:
            return [product(first)]
        if isinstance(op, Subtensor) and all(isinstance(x, Constant) for x in inputs[1:]):
            for index in indices_from_subtensor([int(x.data) for x in inputs[1:]], op.idx_list):
                if isinstance(index, slice):
                    return first[index]
                return [first[index]] if -len(first) <= index < len(first) else None
        return None

    def _scalar_result(self, node: Apply) -> list[Length] | None:
        scalar_op, values = node.op.scalar_op, list(map(self.scalar, node.inputs))
        if node.outputs[0].dtype != "int64":  # A narrower type could wrap around.
            return None
        if isinstance(scalar_op, ps.Cast | ps.Identity):
            return values
        if isinstance(scalar_op, ps.Mul):
            return [product(values)]
        if isinstance(scalar_op, ps.Neg):
            return [values[0] * Length(-1)]
        if isinstance(scalar_op, ps.IntDiv) and (quotient := values[0].over(values[1])):
            return [quotient]
        if type(scalar_op) in _ARITHMETIC and len(values) == 2 and values[1].known != 0:
            return [self.equalities.computed(_ARITHMETIC[type(scalar_op)], *values)]
        if isinstance(scalar_op, ps.Add | ps.Sub) and len(values) == 2:  # The second is zero.
            return values[:1]
        return None


def _in_branches(nodes: Sequence[Apply], outputs: Sequence[Variable]) -> set[Apply]:
    """The nodes that the outputs need only through a branch of an ``ifelse``."""
    certain = {x.owner for x in outputs}
    for node in reversed(nodes):
        if node in certain:
            certain.update(x.owner for x in (node.inputs[:1] if is_lazy(node.op) else node.inputs))
    return set(nodes) - certain


def _is_short_integers(x: Variable) -> bool:
    if not str(getattr(x.type, "dtype", "")).startswith(("int", "uint")) or ndim_of(x) > 1:
        return False
    return not isinstance(x, Constant) or np.size(x.data) <= _LONGEST_SHAPE
