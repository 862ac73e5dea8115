"""What all models whose log-probability is a sum over ranks have in common."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from channel import Group
from platoon_ops._compat.pymc import share_coords, stabilized_for_gradient
from platoon_ops.link.numba.vector_loops import WithVectorMath
from platoon_ops.pymc._guards import NotDistributed
from platoon_ops.pymc._variables import as_list, as_plain_tensor


class SummedModel(pm.Model):
    """A model that has another model's variables, and computes its log-probability with a group.

    A *term* is a random variable or a potential: something that adds to the log-probability.
    Build it with :meth:`of`, and then set ``group``.
    """

    #: The ranks that together hold all rows.
    group: Group
    #: The ordinary model that the user gave, or None if only its log-probability was kept.
    source: Any = None
    #: The public function that makes such a model, for messages.
    _made_by: ClassVar[str]
    #: Whether each rank holds all the data, so that an ordinary copy is the right serial model.
    has_all_rows: ClassVar[bool] = False

    @classmethod
    def of(
        cls,
        source: Any,
        observed: Sequence[Variable] = (),
        potentials: Sequence[Variable] = (),
        deterministics: Sequence[Variable] = (),
        data: Sequence[Variable] = (),
    ) -> Self:
        """Return a model with all free variables of ``source``, and the other variables given."""
        if not source.free_RVs:
            raise ValueError("The model has no free variable.")
        model = cls(source.name, check_bounds=source.check_bounds, model=None)
        share_coords(model, source)

        def register(listing: list[Variable], variables: Iterable[Variable]) -> None:
            for variable in variables:
                listing.append(variable)
                # A shard's potential has the name of the term that it replaces, but not its dims.
                in_source = source.named_vars.get(variable.name) is variable
                dims = source.named_vars_to_dims.get(variable.name) if in_source else None
                model.add_named_variable(variable, dims)

        register(model.free_RVs, source.free_RVs)
        register(model.observed_RVs, observed)
        register(model.potentials, [*potentials, *model._guards(source)])
        register(model.deterministics, deterministics)
        register(model.data_vars, data)
        needed = set(ancestors(model.named_vars.values()))
        for rv, value in source.rvs_to_values.items():
            if rv in needed:
                model.rvs_to_values[rv] = value
                model.values_to_rvs[value] = rv
                model.rvs_to_transforms[rv] = source.rvs_to_transforms[rv]
        model.rvs_to_initial_values.update(source.rvs_to_initial_values)
        return model

    def spread_alike(self, copy: pm.Model) -> "SummedModel":
        """Spread an ordinary copy of this model as this one is. Nothing is checked or sent."""
        raise NotImplementedError

    def _guards(self, source: Any) -> list[Variable]:
        """Return the potentials that stop a plain copy of the model from being evaluated."""
        return []

    def _needs_exchange(self, terms: Sequence[Variable]) -> bool:
        """Whether the sum of these terms takes the other ranks' help."""
        raise NotImplementedError

    def _total_logps(
        self, sets: Iterable[Sequence[Variable]], jacobian: bool = True
    ) -> list[Variable]:
        """Return the log-probability of each set of terms over all ranks, with one all-reduce."""
        raise NotImplementedError

    def add_named_variable(self, var: Variable, dims: Any = None) -> None:
        """Refuse new variables once the model is complete, which is when ``group`` is set."""
        # PyMC makes each variable an attribute, and one may be called "group".
        if isinstance(vars(self).get("group"), Group):
            # PyMC has listed the variable already, so take it out again.
            for listing in (self.free_RVs, self.observed_RVs, self.potentials, self.deterministics):
                if var in listing:
                    listing.remove(var)
            raise ValueError(
                f"Add {var.name} to the ordinary model, and then {self._made_by} that."
            )
        super().add_named_variable(var, dims)

    @property
    def terms(self) -> list[Variable]:
        """The random variables and potentials that make up the log-probability."""
        return [*self.basic_RVs, *self.own_potentials]

    @property
    def own_potentials(self) -> list[Variable]:
        """The potentials, without the :class:`NotDistributed` guard."""
        return [
            p
            for p in self.potentials
            if not isinstance(getattr(p.owner, "op", None), NotDistributed)
        ]

    def logp(self, vars: Any = None, jacobian: bool = True, sum: bool = True) -> Any:
        """Return the log-probability of all ranks' rows. The arguments are those of PyMC's method.

        With ``sum=False`` nothing is exchanged, and the result covers this rank's rows only.
        """
        terms = (
            self.terms if vars is None else [self.values_to_rvs.get(v, v) for v in as_list(vars)]
        )
        # Leave out the guard, which PyMC passes along with the other potentials.
        terms = [t for t in terms if t not in self.potentials or t in self.own_potentials]
        if not (sum and terms):
            return super().logp(terms, jacobian, sum) if terms else pt.zeros(())
        if self._needs_exchange(terms):
            (total,) = self._total_logps([terms], jacobian)
        else:
            total = super().logp(terms, jacobian)
        total = WithVectorMath()(total)
        total.name = "__logp"
        return total

    def dlogp(self, vars: Any = None, jacobian: bool = True) -> Variable:
        """Return the gradient of the log-probability as one vector, as PyMC's method does.

        PyMC's takes one backward pass for each variable, and each would need an all-reduce.
        """
        if vars is None:
            values = self.continuous_value_vars
        else:
            values = [self.rvs_to_values[v] for v in as_list(vars)]
        gradients = pytensor.grad(stabilized_for_gradient(self.logp(jacobian=jacobian)), values)
        return pt.concatenate([as_plain_tensor(gradient).ravel() for gradient in gradients])

    @property
    def datalogp(self) -> Variable:
        """The log-probability of the observed variables and potentials, over all ranks' rows."""
        return self.logp([*self.observed_RVs, *self.own_potentials])

    @property
    def potentiallogp(self) -> Variable:
        """The log-probability of the potentials, over all ranks' rows."""
        return self.logp(self.own_potentials)

    def point_logps(
        self, point: Any = None, round_vals: int = 2, **kwargs: Any
    ) -> Mapping[str, Any]:
        """Return each term's log-probability at a point, over all ranks' rows.

        PyMC checks a starting point with this, and all ranks must accept or refuse it alike.
        """
        sums = self._total_logps([term] for term in self.terms)
        function = self.compile_fn(sums, inputs=self.value_vars, **kwargs)
        values = function(self.initial_point() if point is None else point)
        return {t.name: np.round(v, round_vals) for t, v in zip(self.terms, values, strict=True)}


def ordinary_model(model: pm.Model) -> pm.Model:
    """Return the model that the user built, whether or not this one is spread over ranks."""
    return model.source if isinstance(model, SummedModel) else model
