"""Dividing an unsharded model into one model for each shard of its rows."""

import functools
import warnings
from typing import Any

import pytensor.tensor as pt
from pytensor.compile import SharedVariable, optdb
from pytensor.graph.basic import Variable
from pytensor.graph.replace import clone_replace
from pytensor.graph.rewriting.db import RewriteDatabaseQuery
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors, graph_inputs
from pytensor.tensor.random.type import RandomType

from channel.extend import even_slice
from platoon_ops._compat.pymc import OBSERVED_SUFFIX, keep_coords
from platoon_ops.pymc._distribute import data_digest
from platoon_ops.pymc._model import DistributedModel
from platoon_ops.pymc._rows import Rows, shape_of
from platoon_ops.pymc._variables import as_plain_tensor, typed_like


def _frozen_terms(model: Any) -> dict[Variable, Variable]:
    """Return the graph of the pointwise log-probability of each observed variable and potential.

    Shared data becomes constant and the parameters get static shapes. Constant folding then
    computes whatever depends on the data alone, such as its mean, over all rows.
    """
    terms = [*model.observed_RVs, *model.potentials]
    graphs = list(map(as_plain_tensor, model.logp(terms, sum=False))) if terms else []
    point = model.initial_point(0)
    fixed = {}
    for term, graph in zip(terms, graphs, strict=True):
        for x in graph_inputs([graph]):
            if isinstance(x.type, RandomType):
                raise ValueError(
                    f"{term.name} has a random log-probability, as a minibatch or a simulator "
                    "gives it, so it cannot be split. Use distribute on each rank's rows."
                )
            if x not in fixed and (isinstance(x.type, pt.TensorType) or hasattr(x.type, "dims")):
                if isinstance(x, SharedVariable):
                    fixed[x] = typed_like(x, pt.constant(x.get_value(borrow=True), dtype=x.dtype))
                elif x in model.values_to_rvs and x.name in point and None in x.type.shape:
                    fixed[x] = typed_like(
                        x, pt.specify_shape(as_plain_tensor(x), point[x.name].shape)
                    )
    graphs = clone_replace(graphs, fixed, rebuild_strict=False)
    if any(hasattr(x.type, "dims") for x in ancestors(graphs)):
        # Slices are pushed through ordinary ops only, so xtensor ops are lowered to those.
        lowering = optdb["lower_xtensor"].query(RewriteDatabaseQuery(["fast_run"]))
        graphs = rewrite_graph(graphs, include=(), custom_rewrite=lowering)
    if graphs:
        graphs = rewrite_graph(
            graphs, include=("canonicalize", "ShapeOpt"), exclude=["local_view_op"]
        )
    return dict(zip(terms, graphs, strict=True))


class ModelSharder:
    """Finds the axis of the rows in each term of a model, and builds the model of any shard.

    Attributes
    ----------
    terms : dict
        The graph of each observed variable's and potential's pointwise log-probability.
    axes : dict
        For each term that can be sharded, the axis of that graph on which the rows lie.
    """

    def __init__(self, model: Any, dim: str) -> None:
        if dim not in model.coords:
            raise ValueError(f"shard_dim is {dim!r}, and the model has {list(model.coords)}.")
        self.model = model
        self.terms = _frozen_terms(model)
        self.axes: dict[Variable, int] = {}
        length = int(model.dim_lengths[dim].eval(mode="FAST_COMPILE"))
        mixing, imputed = [], []
        for term, graph in self.terms.items():
            dims = list(model.named_vars_to_dims.get(term.name, ()))
            shape = shape_of(graph)
            if dim in dims:
                axis = dims.index(dim)
            elif not any(dims) and length in shape:
                axis = shape.index(length)  # With no labels, the rows are known by their number.
            elif term.name.endswith(OBSERVED_SUFFIX) and term in model.observed_RVs and not dims:
                # These are the entries that are present of a variable with missing values, as a
                # vector. The dims are those of the variable that has all entries.
                full_name = term.name.removesuffix(OBSERVED_SUFFIX)
                if dim not in model.named_vars_to_dims.get(full_name, [dim]):
                    continue
                axis = 0
                imputed.append(term.name)
            else:
                continue
            if axis < len(shape) and shape[axis] is not None:
                self.axes[term] = axis
            else:
                # The variable has rows but its log-probability does not, as for a time series.
                mixing.append(term.name)
        if not self.axes:
            names = ", ".join(mixing or [term.name for term in self.terms])
            raise ValueError(
                f"No term of the model factors along {dim!r}: the log-probability of "
                f"{names or 'its data'} has no entry for each row."
            )
        # The reasons why some work is not divided, for the warning.
        self._notes = [f"{name} mixes the rows" for name in mixing]
        self._notes += [f"{name} needs all rows for its missing values" for name in imputed]

    def shard(self, index: int, count: int) -> DistributedModel:
        """Return the model of shard ``index`` out of ``count``. The caller sets its ``group``.

        Each observed variable and potential becomes a potential of the same name.
        """

        @functools.cache
        def rows_of(length: int) -> Rows:
            return Rows(length, even_slice(length, index, count))

        potentials = []
        sharded = set()
        for term, graph in self.terms.items():
            length = shape_of(graph)[self.axes[term]] if term in self.axes else None
            if length is not None and length > 1:
                rows = rows_of(length)
                potential = rows(graph, self.axes[term]).copy(name=term.name)
                sharded.add(potential)
                self._notes += [f"{term.name} needs all rows for {op}" for op in rows.whole]
                rows.whole.clear()
            else:
                potential = graph.copy(name=term.name)
            potentials.append(potential)
        if self._notes and index == 0:
            notes = "; ".join(dict.fromkeys(self._notes))
            warnings.warn(f"Every rank repeats a part of the model: {notes}.", stacklevel=6)
        model = DistributedModel.of(self.model, potentials=potentials)
        model.sharded = sharded
        # The rows' coordinates may be as large as the data, and a shard does not need them.
        keep_coords(model, {dim for dims in model.named_vars_to_dims.values() for dim in dims})
        return model

    def digest(self) -> tuple[int, str]:
        """Return a fingerprint of the model's data, for comparing between ranks."""
        return data_digest(self.terms.values())
