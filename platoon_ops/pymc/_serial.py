"""A finished model for a group of one rank, which has nothing to divide."""

from collections.abc import Iterable, Sequence

import pymc as pm
from pytensor.graph.basic import Variable

from platoon_ops._compat.pymc import keep_coords
from platoon_ops.pymc._summed import SummedModel


class SerialModel(SummedModel):
    """Its log-probability is the one that PyMC builds for the ordinary model, with no plan."""

    _made_by = "sample"

    def spread_alike(self, copy: pm.Model) -> "SerialModel":
        model = SerialModel.of(copy, copy.observed_RVs, copy.potentials, copy.deterministics)
        model.group = self.group
        return model

    def _needs_exchange(self, terms: Sequence[Variable]) -> bool:
        return False

    def _total_logps(
        self, sets: Iterable[Sequence[Variable]], jacobian: bool = True
    ) -> list[Variable]:
        return [pm.Model.logp(self, list(terms), jacobian) for terms in sets]


def without_deterministics(model: pm.Model) -> SerialModel:
    """Return a model of the terms alone, as a sampler needs it. The caller sets ``group``."""
    serial = SerialModel.of(model, model.observed_RVs, model.potentials)
    # The rows' coordinates may be as large as the data, and the ranks do not need them.
    for term in (*model.observed_RVs, *model.potentials):
        serial.named_vars_to_dims.pop(term.name, None)
    keep_coords(serial, {dim for dims in serial.named_vars_to_dims.values() for dim in dims})
    return serial
