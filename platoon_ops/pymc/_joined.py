"""The distributed model whose local latents are joined from the ranks' blocks.

Every rank runs the whole sampler, so the point has all ranks' rows of a local latent. The
log-probability is still that of the rank's own model, evaluated on its block of the point.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.transforms import Transform
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.random.basic import BernoulliRV, CategoricalRV

from channel import Group, PlatoonError
from platoon_ops._compat.pymc import overlay_coords, register_support_point
from platoon_ops.ops.gather_scatter import all_gather
from platoon_ops.ops.perform_op import PerformOp
from platoon_ops.pymc._copying import Copier
from platoon_ops.pymc._groups import all_gather_objects
from platoon_ops.pymc._model import DistributedModel, LocalRows
from platoon_ops.pymc._row_graph import evaluate
from platoon_ops.pymc._total import Block, copyable_exchanges, summed_over_ranks
from platoon_ops.pymc._variables import array_digest, as_list, as_plain_tensor, typed_like


class JoinedLatent(PerformOp):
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


class JoinedTransform(Transform):
    """A local latent's transform, for all ranks' rows. All ranks build it together.

    Most transforms are the same function of every row, and are applied to the whole. If the bounds
    depend on a rank's rows, each rank transforms its block, and the blocks are exchanged.
    """

    def __init__(self, own: DistributedModel, rv: Variable) -> None:
        self._transform, self._value = own.rvs_to_transforms[rv], own.rvs_to_values[rv]
        self.name = self._transform.name
        self._rv, self._rows = rv, own.local[rv.name]
        self._group: Group = own.group
        x = as_plain_tensor(self._value).type()
        result = self._apply("backward", x)
        behind = set(ancestors([result], blockers=own.basic_RVs))
        #: The random variables that the bounds depend on.
        self.parents = [each for each in own.basic_RVs if each in behind]
        is_alike = _treats_rows_alike(result, x) and own.sharded.isdisjoint(self.parents)
        # A bound that is one number may still be another on each rank.
        numbers = [each for each in behind if each.owner is None and each is not x]
        facts = is_alike, sorted(array_digest(evaluate(n)) for n in numbers if hasattr(n, "dtype"))
        gathered = all_gather_objects(facts, "distribute", own.group)
        self._is_rowwise = not is_alike or any(each != facts for each in gathered)

    def _apply(self, direction: str, x: Variable) -> Variable:
        like = self._value if direction == "backward" else self._rv
        function = getattr(self._transform, direction)
        return as_plain_tensor(function(typed_like(like, x), *self._rv.owner.inputs))

    def _of_whole(self, direction: str, x: Variable, parents: Sequence[Variable]) -> Variable:
        x = pt.as_tensor(x)
        operand = self._rows.of(x) if self._is_rowwise else x
        # The operand's own graph may hold the parents too, and must keep them.
        placeholder = operand.type()
        replacements = {placeholder: operand, **dict(zip(self.parents, parents, strict=True))}
        result = graph_replace(self._apply(direction, placeholder), replacements, strict=False)
        if not self._is_rowwise:
            return result
        with copyable_exchanges():
            return all_gather(
                result,
                axis=self._rows.axis,
                sizes=self._rows.sizes,
                replicated=True,
                group=self._group,
                name=f"the transform of {self._rv.name}",
            )

    def forward(self, value: Variable, *inputs: Variable) -> Variable:
        return self._of_whole("forward", value, inputs[1:])

    def backward(self, value: Variable, *inputs: Variable) -> Variable:
        return self._of_whole("backward", value, inputs[1:])


def _joined_variable(
    own: DistributedModel, rv: Variable, shape: Sequence[int], start: np.ndarray, copier: Copier
) -> tuple[Variable, JoinedTransform | None]:
    """Return the random variable of all ranks' rows, and its transform."""
    transform = JoinedTransform(own, rv) if own.rvs_to_transforms[rv] else None
    if isinstance(rv.owner.op, BernoulliRV | CategoricalRV):
        # PyMC chooses its Gibbs steps by the distribution, and reads the number of categories off
        # the probabilities. Those cannot be evaluated, so that nothing is drawn from them.
        if isinstance(rv.owner.op, BernoulliRV):
            levels: tuple[int, ...] = ()
        else:
            (count,) = own.replace_rvs_by_values([rv.owner.inputs[-1].shape[-1]])
            options = {
                "inputs": own.value_vars,
                "on_unused_input": "ignore",
                "mode": "FAST_COMPILE",
            }
            levels = (int(own.compile_fn(count, **options)(own.initial_point(0))),)
        p = JoinedLatent(rv.name, pt.TensorType("floatX", levels), 0)()
        family = pm.Categorical if levels else pm.Bernoulli
        return family.dist(p=p, shape=tuple(shape)), transform
    output = pt.TensorType(rv.dtype, tuple(shape))
    op = JoinedLatent(rv.name, output, getattr(rv.owner.op, "ndim_supp", 0) or 0, transform)
    parents = [copier.rebuilt(parent) for parent in transform.parents] if transform else []
    return op(pt.constant(start), *parents), transform


class JoinedModel(DistributedModel):
    """A distributed model with local latents. Build it with :meth:`around`.

    The latents have all ranks' rows, and their dimension has all ranks' coordinates. Other
    variables on that dimension have this rank's rows, and so lie on ``LocalRows.own_dim``.
    """

    #: The model of this rank's rows, whose latents are this rank's blocks.
    own: DistributedModel

    @classmethod
    def around(cls, own: DistributedModel) -> "JoinedModel":
        """Join the latents in ``own.local``. All ranks call this together."""
        source = own.source
        model = cls(source.name, check_bounds=source.check_bounds, model=None)
        named = [rows for rows in own.local.values() if rows.dim]
        coords = {rows.dim: (rows.labels, sum(rows.sizes)) for rows in named}
        coords |= {rows.own_dim: (rows.own_labels, rows.sizes[rows.rank]) for rows in named}
        overlay_coords(model, source, coords)
        own_dims = {rows.dim: rows.own_dim for rows in named}

        # Initial values that are drawn from the prior must differ between the shards.
        point = source.initial_point(own.group.rank or 0)
        copier = Copier(source, model)
        for name, x in source.named_vars.items():
            dims = source.named_vars_to_dims.get(name)
            if name not in own.local:
                copier.copy(x, dims and tuple(own_dims.get(dim, dim) for dim in dims))
                continue
            rows, own_value = own.local[name], source.rvs_to_values[x]
            blocks = all_gather_objects(point[own_value.name], "distribute", own.group)
            start = np.concatenate(blocks, rows.axis)
            shape = list(rows.shape)
            shape[rows.axis] = sum(rows.sizes)
            whole, transform = _joined_variable(own, x, shape, start, copier)
            whole.name = name
            value = pt.tensor(own_value.name, dtype=own_value.dtype, shape=start.shape)
            copier.add_random(model.free_RVs, whole, value, transform, dims)
            is_stand_in = not isinstance(whole.owner.op, JoinedLatent)
            model.rvs_to_initial_values[whole] = start if is_stand_in else None
            copier.copies[x] = typed_like(x, rows.of(whole))
        for guard in model._guards(model):
            model.potentials.append(guard)
            model.add_named_variable(guard)

        model.own, model.source, model.local = own, source, own.local
        model.sharded = {model[term.name] for term in own.sharded}
        model.shard_dims = own.shard_dims
        model.group = own.group
        return model

    def _own_terms(self, terms: Iterable[Variable]) -> list[Variable]:
        return [self.own[self.values_to_rvs.get(term, term).name] for term in terms]

    def _own_values(self) -> Iterable[tuple[Variable, Variable, LocalRows]]:
        """Yield each latent's whole value variable, that of this rank's block, and the rows."""
        for name, rows in self.local.items():
            yield self.rvs_to_values[self[name]], self.own.rvs_to_values[self.own[name]], rows

    def _total_logps(
        self, sets: Iterable[Sequence[Variable]], jacobian: bool = True
    ) -> list[Variable]:
        shares = self.own.shares(map(self._own_terms, sets), jacobian)
        blocks = {
            whole: Block(own, rows.axis, rows.sizes) for whole, own, rows in self._own_values()
        }
        return summed_over_ranks(shares, self.value_vars, self.group, blocks)

    def logp(self, vars: Any = None, jacobian: bool = True, sum: bool = True) -> Any:
        terms = self._own_terms(self.terms if vars is None else as_list(vars))
        if sum and self.own._needs_exchange(terms):
            return super().logp(vars, jacobian)
        blocks = {own: typed_like(own, rows.of(whole)) for whole, own, rows in self._own_values()}
        return graph_replace(self.own.logp(terms, jacobian, sum), blocks, strict=False)

    def set_data(self, name: str, values: Any, coords: Any = None) -> None:
        """Set data of this rank's rows, whose dimensions are those of the ordinary model."""
        self.source.set_data(name, values, coords)
