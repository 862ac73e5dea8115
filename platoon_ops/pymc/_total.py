"""Summing the ranks' shares of a log-probability, so that its gradient is the whole one too."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import pytensor
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad, disconnected_type
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.replace import graph_replace

from channel import Group
from platoon_ops.ops.consume import Consume, connected, tie_both_ways
from platoon_ops.ops.gather_scatter import all_gather
from platoon_ops.ops.markers import Replicate, replicate
from platoon_ops.ops.reductions import all_reduce
from platoon_ops.ops.sequence import SequenceKey, derived, new_sequence_key, sequence_scope
from platoon_ops.pymc._guards import checked_in_step, drift_terms
from platoon_ops.pymc._variables import as_plain_tensor, typed_like

_CHECKED_ROWS = 1024


@dataclass(frozen=True)
class Block:
    """This rank's rows of a parameter, which no other rank uses."""

    variable: Variable  #: What stands for these rows in this rank's share.
    axis: int
    sizes: tuple[int, ...]  #: The number of rows of each rank of the group.


class _OwnRows(Consume):
    """Takes this rank's rows of a parameter and the whole parameter, and returns the former.

    Its gradient joins the ranks' rows. A plain slice's would be padded with zeros and then summed,
    which moves twice as much. Like any scaffold, the node is gone once a function is compiled.
    """

    __props__ = (*Consume.__props__, "axis", "sizes", "group", "sequence")  # type: ignore[assignment]
    exchanges_gradient = True

    def __init__(
        self, axis: int, sizes: tuple[int, ...], group: Group, sequence: SequenceKey
    ) -> None:
        super().__init__(scaffold=True)
        #: The axis counts from the end, since vectorising adds axes in front.
        self.axis, self.sizes, self.group, self.sequence = axis, sizes, group, sequence

    def _rows(self, whole: Variable) -> Variable:
        rank = self.group.rank or 0
        start = sum(self.sizes[:rank])
        before = [slice(None)] * (whole.ndim + self.axis)
        return whole[(*before, slice(start, start + self.sizes[rank]))]

    def of(self, whole: Variable) -> Variable:
        return self(self._rows(whole), whole)

    def through_replicate(self, mark: type[Replicate], rows: Variable, whole: Variable) -> Variable:
        """The plain slice, whose gradient is summed. JAX cannot see this op's own gradient."""
        op = mark(group=self.group, name="a latent's rows").changed(count=1, sequence=self.sequence)
        return rows.type.filter_variable(self._rows(op(whole)))

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[False], [True]]

    def pullback(
        self, inputs: Sequence[Variable], outputs: Any, cotangents: Sequence[Variable]
    ) -> list[Variable]:
        with sequence_scope(derived(self.sequence, reverse=True)):
            joined = all_gather(
                cotangents[0],
                axis=self.axis,
                sizes=self.sizes,
                replicated=True,
                group=self.group,
                name="the gradient of a latent's rows",
            )
        return [disconnected_type(), joined]

    def pushforward(
        self, inputs: Sequence[Variable], outputs: Any, tangents: Sequence[Variable]
    ) -> list[Variable]:
        return [self.of(tangents[1] if connected(tangents[1]) else pt.zeros_like(inputs[1]))]


def copyable_exchanges(key: SequenceKey | None = None) -> AbstractContextManager[None]:
    """Allow copies of the exchanges that are built in this context. Metropolis steps make some."""
    return sequence_scope(replace(key or new_sequence_key(), rank_invariant=True))


def _sample(value: Variable, block: Block) -> Variable:
    """Some rows of a latent for the checksum. To read all would be work that no rank is spared."""
    rows = slice(None, None, max(1, sum(block.sizes) // _CHECKED_ROWS))
    return disconnected_grad(as_plain_tensor(value)[(*[slice(None)] * block.axis, rows)])


def summed_over_ranks(
    shares: Sequence[Variable],
    values: Sequence[Variable],
    group: Group,
    blocks: Mapping[Variable, Block] | None = None,
    before: SequenceKey | None = None,
) -> list[Variable]:
    """Return the sum of each scalar in ``shares`` over the group, with one all-reduce.

    The shares are graphs of the value variables in ``values``, which are whole on all ranks. Of
    those in ``blocks`` they use only this rank's rows, through the block's variable. If the
    shares have exchanges of their own, ``before`` is a key that was taken before those were built.

    Each sum and each gradient comes straight out of an exchange. So all ranks' samplers get
    identical bits, even if their graphs or their processors round differently.
    """
    blocks = blocks or {}
    shared = [value for value in values if value not in blocks]
    with copyable_exchanges(before):
        # Marking the parameters as replicated makes their gradient a sum over the ranks.
        marked = replicate(
            list(map(as_plain_tensor, shared)), name="the model's parameters", group=group
        )
        replacements = {v: typed_like(v, x) for v, x in zip(shared, marked, strict=True)}
        own_rows = []
        for value, block in blocks.items():
            op = _OwnRows(block.axis - value.ndim, block.sizes, group, new_sequence_key())
            rows = op.of(as_plain_tensor(value))
            replacements[block.variable] = typed_like(block.variable, rows)
            own_rows.append(rows)
        shares = graph_replace(list(shares), replacements, strict=False)
    # Where a block is empty, or meets only zeros in the data, rewrites may find no use of it,
    # while the other ranks await its gradient.
    if own_rows:
        shares = [tie_both_ways(share, *own_rows) for share in shares]
    with copyable_exchanges():
        # The checksum depends on every parameter, so it also makes a rank that has no rows take
        # part in the gradient's all-reduce.
        checked = [*marked, *(_sample(value, block) for value, block in blocks.items())]
        dtype = pytensor.config.floatX
        checksum = pt.add(*(x.sum().astype(dtype) for x in checked), 0).astype(dtype)
        own_drift = drift_terms(checksum, group.rank or 0, group.size)
        *totals, total_drift = all_reduce(
            [*shares, own_drift], replicated=True, group=group, name="logp"
        )
    return [checked_in_step(x, own_drift, total_drift, group.size) for x in totals]
