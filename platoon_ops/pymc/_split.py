"""The plan by which ranks divide a model's log-probability, and one rank's share under it."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile import ViewOp
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.op import Op
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import graph_inputs, toposort
from pytensor.tensor.basic import MakeVector, ScalarFromTensor
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.math import All, Dot, Sum

from channel import Group
from platoon_ops._compat.pymc import is_parameter_check
from platoon_ops.ops.sequence import new_sequence_key
from platoon_ops.pymc._frozen import Frozen
from platoon_ops.pymc._total import Block, copyable_exchanges, summed_over_ranks
from platoon_ops.pymc._variables import as_plain_tensor
from platoon_ops.sharding._analysis import Analysis
from platoon_ops.sharding._emitter import Emitter
from platoon_ops.sharding._partitioner import finish_graph, prepared
from platoon_ops.sharding._plan import Plan
from platoon_ops.sharding._prepare import is_dense
from platoon_ops.sharding._search import choose_axes
from platoon_ops.sharding._spec import SUM, Grid, Partial, Sharding
from platoon_ops.sharding._work import time_of_exchanges

#: Data with this many entries is kept in a shared variable. Numba would copy a constant into the
#: compiled code, which could then not be cached.
_LARGE = 1024


@dataclass
class _Summand:
    """A scalar that adds to a term, with the checks of parameters that can make it ``-inf``.

    A check that fails on one rank's rows makes that rank's share ``-inf``, and so the sum. It
    therefore needs no exchange of its own.
    """

    total: Variable
    checks: list[tuple[Op, list[Variable]]] = field(default_factory=list)

    def variables(self) -> list[Variable]:
        return [self.total, *(x for _, conditions in self.checks for x in conditions)]


def _is_elemwise(x: Variable, scalar_op: type) -> bool:
    op = x.owner.op if x.owner else None
    return isinstance(op, Elemwise) and isinstance(op.scalar_op, scalar_op)


def _conjuncts(condition: Variable) -> Iterator[Variable]:
    """Scalars that are all true exactly if all entries of the condition are."""
    op = condition.owner.op if condition.owner else None
    is_and = _is_elemwise(condition, ps.AND) and condition.dtype == "bool" and not condition.ndim
    if is_and or isinstance(op, All | MakeVector | ScalarFromTensor):
        for x in condition.owner.inputs:
            yield from _conjuncts(x)
    else:
        yield pt.as_tensor(condition).all()


def _summand(logp: Variable) -> _Summand:
    """Sum a pointwise log-probability, with its outermost checks moved after the sum."""
    checks: list[tuple[Op, list[Variable]]] = []

    def unchecked(x: Variable) -> Variable:
        op = x.owner.op if x.owner else None
        if 0 in x.type.shape:  # With no entries to make -inf, a check has no effect.
            return x
        if is_parameter_check(op):
            checks.append((op, [part for each in x.owner.inputs[1:] for part in _conjuncts(each)]))
            return unchecked(x.owner.inputs[0])
        if isinstance(op, ViewOp):
            return unchecked(x.owner.inputs[0])
        # A transform adds its Jacobian, and a potential may be summed already.
        if _is_elemwise(x, ps.Add) or isinstance(op, Sum):
            inputs = list(map(unchecked, x.owner.inputs))
            return x if inputs == x.owner.inputs else x.owner.op(*inputs)
        return x

    return _Summand(unchecked(logp).sum(), checks)


def _as_shared_data(outputs: Sequence[Variable]) -> dict[Variable, Variable]:
    """Return what is to replace each large constant."""
    factors = {x for node in toposort(outputs) if isinstance(node.op, Dot) for x in node.inputs}
    found = {}
    for x in graph_inputs(outputs):
        is_large = isinstance(x, Constant) and is_dense(x) and x.data.size >= _LARGE
        if not is_large or x.dtype == "bool":  # A constant mask is turned into indices only once.
            continue
        if x in factors and x.ndim == 2 and x.data.shape[0] > x.data.shape[1]:
            # BLAS multiplies a tall matrix by a vector twice as fast if it is stored by columns.
            columns = np.ascontiguousarray(x.data.T)
            found[x] = pytensor.shared(columns, shape=columns.shape, borrow=True).T
        else:
            found[x] = pytensor.shared(x.data, shape=x.type.shape, borrow=True)
    return found


class Split:
    """How ``count`` ranks divide some terms. Making one needs no ranks, and sends nothing.

    Axes with a length in ``wanted`` are split if they can be, and others if that pays.
    """

    def __init__(self, frozen: Frozen, count: int, wanted: Collection[int] = ()) -> None:
        self.frozen = frozen
        self._summands = {term: _summand(graph) for term, graph in frozen.graphs.items()}
        self._serial = [x for each in self._summands.values() for x in each.variables()]
        grid = Grid(("ranks",), (count,))
        shardings: dict[Variable, Sharding] = {}
        #: The parameters whose rows only their own rank reads.
        self._in_blocks: dict[Variable, Sharding] = {}
        #: The estimated time of the exchanges within the terms, in units of work.
        self.exchanges = 0.0
        outputs = prepared(self._serial, {}, {}, differentiable=True)
        graph = Analysis(outputs, {}, differentiable=True, long_maps=True)
        if count > 1:
            leaves = [x for x in graph_inputs(outputs) if hasattr(x.type, "shape")]
            shardings = choose_axes(graph, outputs, leaves, grid, wanted)
            trial = Plan(graph, grid, shardings, [(x, None) for x in outputs])
            self.exchanges = time_of_exchanges(trial, free=shardings)
            for x in frozen.parameters.values():
                if x in shardings and set(trial.wants(x)) == {shardings[x]}:
                    self._in_blocks[x] = shardings.pop(x)
            outputs = prepared(outputs, shardings, {}, differentiable=True)
            graph = Analysis(outputs, {}, differentiable=True, long_maps=True)
        self._outputs = outputs
        self.plan = Plan(graph, grid, self._in_blocks, [(x, None) for x in outputs])

    def planned(self, term: Variable) -> list[Variable]:
        """The variables of the plan's graph that make up a term."""
        outputs = dict(zip(self._serial, self._outputs, strict=True))
        return [outputs[x] for x in self._summands[term].variables()]

    def totals(self, sets: Sequence[Sequence[Variable]], group: Group) -> list[Variable]:
        """Build this rank's graph of the log-probability of each set of terms, over all ranks."""
        before = new_sequence_key()
        blocks: dict[Variable, Block] = {}
        if group.size == 1:
            parts = self._outputs
        else:
            with copyable_exchanges():
                parts = self._own_parts(group, blocks)
        own = dict(zip(self._serial, parts, strict=True))
        shares = []
        for terms in sets:
            addends = []
            for summand in (self._summands[term] for term in terms):
                share = own[summand.total]
                for check, conditions in summand.checks:
                    share = check(share, *(own[x] for x in conditions))
                addends.append(share)
            shares.append(pt.add(*addends) if len(addends) > 1 else addends[0])

        replacements = dict(self.frozen.data)
        for value, x in self.frozen.parameters.items():
            replacements[x] = pt.specify_shape(as_plain_tensor(value), x.type.shape)
        replacements |= _as_shared_data(shares)
        shares = graph_replace(shares, replacements, strict=False)
        if group.size == 1:
            return shares
        return summed_over_ranks(shares, list(self.frozen.parameters), group, blocks, before)

    def emitted(self, blocks: dict[Variable, Block]) -> Emitter:
        """Cut the split axes and build this rank's nodes. It fills in ``blocks``."""
        emitter = Emitter(self.plan, differentiable=True, summed=True)
        for value, x in self.frozen.parameters.items():
            if x in self._in_blocks:
                spread = emitter.usual(x, self._in_blocks[x])
                ((axis, cut),) = spread.cuts.items()
                rows = pt.tensor(dtype=x.dtype, shape=spread.block_shape(x.type.shape))
                emitter.give(x, rows, spread)
                blocks[value] = Block(rows, axis, tuple(np.diff(cut.extents).ravel().tolist()))
        emitter.emit(self.plan.graph.nodes)
        return emitter

    def _own_parts(self, group: Group, blocks: dict[Variable, Block]) -> list[Variable]:
        """This rank's share of each sum and of each condition. It fills in ``blocks``."""
        plan = self.plan
        plan.grid = Grid(plan.grid.names, plan.grid.shape, group.ranks)
        emitter = self.emitted(blocks)
        totals = {each.total for each in self._summands.values()}
        parts = []
        for serial, x in zip(self._serial, self._outputs, strict=True):
            (placement,) = plan.sharding(x).placements
            if placement == (SUM if serial in totals else Partial("min")):
                parts.append(emitter.block(x, emitter.spread(x)))
            elif serial in totals:
                # What all ranks compute alike is summed too, so that all get identical bits.
                parts.append(emitter.whole(x) / np.array(group.size, pytensor.config.floatX))
            else:
                parts.append(emitter.whole(x))
        return finish_graph(emitter, parts)[0]
