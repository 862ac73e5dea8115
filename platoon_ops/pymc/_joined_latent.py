"""The random variable that has all ranks' rows of a local latent, and its transform."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.transforms import Transform
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.random.basic import BernoulliRV, CategoricalRV

from channel import PlatoonError
from platoon_ops._compat.pymc import MeasurableOp, register_logprob, register_support_point
from platoon_ops.ops.gather_scatter import all_gather
from platoon_ops.ops.perform_op import PerformOp
from platoon_ops.pymc._copying import Copier
from platoon_ops.pymc._groups import all_gather_objects
from platoon_ops.pymc._guards import NotDistributed
from platoon_ops.pymc._model import DistributedModel
from platoon_ops.pymc._row_graph import evaluate
from platoon_ops.pymc._total import copyable_exchanges
from platoon_ops.pymc._variables import array_digest, as_plain_tensor, typed_like


class JoinedLatent(MeasurableOp, PerformOp):
    """Stands for all ranks' rows of a local latent. It has values, but cannot be drawn.

    Its inputs are the initial value, transformed, and the variables that its transform depends on.
    """

    def __init__(
        self, name: str, output: pt.TensorType, ndim_supp: int, transform: Transform | None = None
    ) -> None:
        self.name, self.output, self.transform = name, output, transform
        #: Metropolis updates the entries one by one if this is 0.
        self.ndim_supp = ndim_supp

    def make_node(self, *inputs: Variable) -> Apply:
        return Apply(self, list(inputs), [self.output()])

    def output_shapes(self, node: Apply, shapes: Any) -> list[Any]:
        return [self.output.shape]

    def perform(self, *args: Any) -> NoReturn:
        raise PlatoonError(
            f"{self.name} is local, so the distributed model cannot draw it. Draw from the "
            "ordinary model, or use platoon_ops.pymc.sample_posterior_predictive."
        )


@register_support_point(JoinedLatent)
def _initial_value(op: JoinedLatent, rv: Variable, *inputs: Variable) -> Variable:
    """The transformed value is what is kept, so that it follows bounds that are parameters."""
    return op.transform.backward(inputs[0], *inputs) if op.transform else inputs[0]


@register_logprob(JoinedLatent)
def _refusing_logp(op: JoinedLatent, values: Sequence[Variable], *_: Any, **__: Any) -> Variable:
    """Only a changed copy of the model asks the variable itself for its log-probability."""
    return NotDistributed()(*values)


def _transformed(own: DistributedModel, rv: Variable, direction: str, x: Variable) -> Variable:
    """Apply a variable's transform, "forward" or "backward", to a plain tensor."""
    like = own.rvs_to_values[rv] if direction == "backward" else rv
    function = getattr(own.rvs_to_transforms[rv], direction)
    return as_plain_tensor(function(typed_like(like, x), *rv.owner.inputs))


def _treats_rows_alike(result: Variable, x: Variable) -> bool:
    """Whether all that goes into ``result`` besides ``x`` is single numbers."""
    derived = {x}
    for node in toposort([result]):
        if not derived.isdisjoint(node.inputs):
            derived.update(node.outputs)
            others = [each for each in node.inputs if each not in derived]
            if any(n != 1 for each in others for n in getattr(each.type, "shape", ())):
                return False
    return True


def _transform_needs_rows(own: DistributedModel, rv: Variable) -> bool:
    """Whether a variable's transform depends on the rank. All ranks call this together."""
    x = as_plain_tensor(own.rvs_to_values[rv]).type()
    result = _transformed(own, rv, "backward", x)
    behind = set(ancestors([result], blockers=own.basic_RVs)) - {x}
    is_alike = _treats_rows_alike(result, x) and own.sharded.isdisjoint(behind)
    # A bound that is one number may still be another on each rank.
    numbers = [each for each in behind if each.owner is None and hasattr(each, "dtype")]
    facts = is_alike, sorted(array_digest(evaluate(each)) for each in numbers)
    gathered = all_gather_objects(facts, "distribute", own.group)
    return not is_alike or any(each != facts for each in gathered)


def _count_categories(own: DistributedModel, rv: Variable, point: dict[str, np.ndarray]) -> int:
    (count,) = own.replace_rvs_by_values([rv.owner.inputs[-1].shape[-1]])
    options = {"inputs": own.value_vars, "on_unused_input": "ignore", "mode": "FAST_COMPILE"}
    return int(own.compile_fn(count, **options)(point))


@dataclass(frozen=True)
class Joining:
    """What it takes to join one latent. Copies of the model use it again, with no exchange."""

    start: np.ndarray  #: The initial value of all ranks' rows, transformed.
    transform_needs_rows: bool
    categories: int | None  #: Their number, if the latent is categorical.

    @classmethod
    def of(cls, own: DistributedModel, rv: Variable, point: dict[str, np.ndarray]) -> "Joining":
        """All ranks call this together, each with the initial point of its own model."""
        blocks = all_gather_objects(point[own.rvs_to_values[rv].name], "distribute", own.group)
        is_categorical = isinstance(rv.owner.op, CategoricalRV)
        return cls(
            np.concatenate(blocks, own.local[rv.name].axis),
            own.rvs_to_transforms[rv] is not None and _transform_needs_rows(own, rv),
            _count_categories(own, rv, point) if is_categorical else None,
        )


class JoinedTransform(Transform):
    """A local latent's transform, for all ranks' rows.

    Most transforms are the same function of every row, and are applied to the whole. If the bounds
    depend on a rank's rows, each rank transforms its block, and the blocks are exchanged. The
    log-probability needs neither, since it transforms the rank's block only.
    """

    def __init__(self, own: DistributedModel, rv: Variable, needs_rows: bool) -> None:
        self._own, self._rv, self._needs_rows = own, rv, needs_rows
        self.name = own.rvs_to_transforms[rv].name
        result = _transformed(own, rv, "backward", as_plain_tensor(own.rvs_to_values[rv]).type())
        behind = set(ancestors([result], blockers=own.basic_RVs))
        #: The random variables that the bounds depend on.
        self.parents = [each for each in own.basic_RVs if each in behind]

    def _of_whole(self, direction: str, x: Variable, parents: Sequence[Variable]) -> Variable:
        rows = self._own.local[self._rv.name]
        operand = rows.of(pt.as_tensor(x)) if self._needs_rows else pt.as_tensor(x)
        # The operand's own graph may hold the parents too, and must keep them.
        placeholder = operand.type()
        replacements = {placeholder: operand, **dict(zip(self.parents, parents, strict=True))}
        result = _transformed(self._own, self._rv, direction, placeholder)
        result = graph_replace(result, replacements, strict=False)
        if not self._needs_rows:
            return result
        with copyable_exchanges():
            return all_gather(
                result,
                axis=rows.axis,
                sizes=rows.sizes,
                replicated=True,
                group=self._own.group,
                name=f"the transform of {self._rv.name}",
            )

    def forward(self, value: Variable, *inputs: Variable) -> Variable:
        return self._of_whole("forward", value, inputs[1:])

    def backward(self, value: Variable, *inputs: Variable) -> Variable:
        return self._of_whole("backward", value, inputs[1:])

    def log_jac_det(self, value: Variable, *inputs: Variable) -> Variable:
        return NotDistributed()(value)  # As with the log-probability, only a changed copy asks.


def joined_variable(
    own: DistributedModel, rv: Variable, joining: Joining, copier: Copier
) -> tuple[Variable, JoinedTransform | None]:
    """Return the random variable of all ranks' rows, and its transform."""
    rows = own.local[rv.name]
    shape = (*rows.shape[: rows.axis], sum(rows.sizes), *rows.shape[rows.axis + 1 :])
    if isinstance(rv.owner.op, BernoulliRV | CategoricalRV):
        # PyMC chooses its Gibbs steps by the distribution, and reads the number of categories off
        # the probabilities. Those cannot be evaluated, so that nothing is drawn from them.
        levels = (joining.categories,) if joining.categories else ()
        p = JoinedLatent(rv.name, pt.TensorType("floatX", levels), 0)()
        return (pm.Categorical if levels else pm.Bernoulli).dist(p=p, shape=shape), None
    transform = None
    if own.rvs_to_transforms[rv] is not None:
        transform = JoinedTransform(own, rv, joining.transform_needs_rows)
    ndim_supp = getattr(rv.owner.op, "ndim_supp", None) or 0
    op = JoinedLatent(rv.name, pt.TensorType(rv.dtype, shape), ndim_supp, transform)
    parents = [copier.rebuilt(parent) for parent in transform.parents] if transform else []
    return op(pt.constant(joining.start), *parents), transform
