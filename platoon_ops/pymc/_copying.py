"""Copying a model's variables into another model one by one, so that some can be replaced."""

from typing import Any

import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import toposort

from platoon_ops._compat.pymc import (
    OBSERVED_SUFFIX,
    UNOBSERVED_SUFFIX,
    share_coords,
    split_with_none_missing,
)


class Copier:
    """Registers variables of ``source`` in ``target``, rebuilt on top of earlier replacements.

    Go through them in the order of ``source.named_vars``, which is that of their creation. A
    variable that depends on nothing replaced stays the same object.
    """

    def __init__(self, source: Any, target: Any) -> None:
        self.source, self.target = source, target
        #: What stands in the target for each variable of the source that has been visited.
        self.copies: dict[Variable, Variable] = {}

    def rebuilt(self, x: Variable) -> Variable:
        for node in list(toposort([x], blockers=list(self.copies))):
            inputs = [self.copies.get(each, each) for each in node.inputs]
            is_same = all(new is old for new, old in zip(inputs, node.inputs, strict=True))
            copy = node if is_same else node.clone_with_new_inputs(inputs, strict=False)
            for old, new in zip(node.outputs, copy.outputs, strict=True):
                new.name = old.name
                self.copies.setdefault(old, new)
        return self.copies.get(x, x)

    def add_random(
        self, listing: list[Variable], rv: Variable, value: Variable, transform: Any, dims: Any
    ) -> None:
        """Register a free or an observed variable in that listing of the target."""
        listing.append(rv)
        self.target.add_named_variable(rv, dims)
        self.target.rvs_to_values[rv] = value
        self.target.values_to_rvs[value] = rv
        self.target.rvs_to_transforms[rv] = transform

    def copy(self, x: Variable, dims: Any) -> None:
        source, target, new = self.source, self.target, self.rebuilt(x)
        if x in source.rvs_to_values:
            listing = target.free_RVs if x in source.free_RVs else target.observed_RVs
            value, transform = source.rvs_to_values[x], source.rvs_to_transforms[x]
            self.add_random(listing, new, value, transform, dims)
            if x in source.rvs_to_initial_values:
                target.rvs_to_initial_values[new] = source.rvs_to_initial_values[x]
            return
        for kind in ("potentials", "deterministics", "data_vars"):
            if x in getattr(source, kind):
                getattr(target, kind).append(new)
        target.add_named_variable(new, dims)


def with_imputed(source: Any, ndims: dict[str, int]) -> Any:
    """Return a model in which these observed variables are divided as if they had missing values.

    PyMC divides a variable only if some value is missing. That may be so on some ranks alone, and
    all must have the same variables. ``ndims`` has the number of axes of the missing values there.
    """
    complete = [rv for rv in source.observed_RVs if rv.name in ndims]
    if not complete:
        return source
    target = pm.Model(source.name, check_bounds=source.check_bounds, model=None)
    share_coords(target, source)
    copier = Copier(source, target)
    for name, x in source.named_vars.items():
        dims = source.named_vars_to_dims.get(name)
        if x not in complete:
            copier.copy(x, dims)
            continue
        data = source.rvs_to_values[x].eval(mode="FAST_COMPILE")
        present, missing, whole, data = split_with_none_missing(
            copier.rebuilt(x), data, as_vectors=ndims[name] == 1
        )
        present.name = name + OBSERVED_SUFFIX
        copier.add_random(target.observed_RVs, present, pt.constant(data), None, None)
        target.register_rv(missing, name + UNOBSERVED_SUFFIX)
        copier.copies[x] = pm.Deterministic(name, whole, target, dims)
    return target
