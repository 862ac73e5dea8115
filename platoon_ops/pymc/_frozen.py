"""A model's terms as plain graphs with static shapes, which the partitioner can plan."""

from collections.abc import Sequence
from dataclasses import dataclass

import pymc as pm
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.replace import clone_replace
from pytensor.graph.rewriting.basic import in2out, node_rewriter
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import graph_inputs, toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.scan.op import Scan
from pytensor.tensor.basic import Alloc
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.math import All
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.subtensor import AdvancedSubtensor

from platoon_ops._compat.pymc import stabilized_for_gradient
from platoon_ops.pymc._variables import as_plain_tensor, typed_like
from platoon_ops.sharding._partitioner import prepared

_UNCHANGED = CheckAndRaise(
    ValueError,
    "The model's data has another shape than when this function was compiled, and the ranks' rows "
    "were fixed then. Compile the function again.",
)


@dataclass
class Frozen:
    """The pointwise log-probability of some terms, as graphs of stand-ins and constants."""

    graphs: dict[Variable, Variable]
    #: For each value variable, the plain tensor with a static shape that the graphs have instead.
    parameters: dict[Variable, Variable]
    #: For each stand-in of shared data that may still be set, its current value as a graph.
    data: dict[Variable, Variable]


@node_rewriter([All])
def _all_of_one_value(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """A check of the data alone is folded only to a filled array, which each call would read."""
    (x,) = node.inputs
    is_filled = x.owner and isinstance(x.owner.op, Alloc) and all(x.type.shape)
    return [x.owner.inputs[0].all()] if is_filled and not node.outputs[0].ndim else None


@node_rewriter([Blockwise])
def _lookup_in_one_table(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Marginalising vectorises ``table[index]``, which could then not be split by its rows."""
    core, (table, *indices) = node.op.core_op, node.inputs
    if not isinstance(core, AdvancedSubtensor) or core.idx_list != tuple(range(len(indices))):
        return None
    batch = tuple(range(node.op.batch_ndim(node)))
    is_one_table = all(table.type.broadcastable[axis] for axis in batch)
    is_mask = any(index.dtype == "bool" for index in indices)
    if is_mask or not is_one_table or len({index.ndim for index in indices}) != 1:
        return None
    return [table.squeeze(batch)[tuple(indices)]]


def freeze(
    model: pm.Model, terms: Sequence[Variable], jacobian: bool = True, live: bool = False
) -> Frozen:
    """Return the terms' graphs, simplified and stabilised as PyMC would before a gradient.

    Shared data becomes constant, and whatever depends on the data alone, such as its mean, is
    computed here over all rows. If the data is ``live``, only its shape is fixed.
    """
    logps = pm.Model.logp(model, list(terms), jacobian, sum=False)
    graphs = list(map(as_plain_tensor, logps))
    for term, graph in zip(terms, graphs, strict=True):
        if any(isinstance(x.type, RandomType) for x in graph_inputs([graph])):
            raise ValueError(
                f"{term.name} has a random log-probability, as a minibatch or a simulator "
                "gives it, so it cannot be split. Use distribute on each rank's rows."
            )
    parameters = _static_parameters(model)
    replacements = {value: typed_like(value, x) for value, x in parameters.items()}
    data, unchanged = {}, []
    lengths = set(model.dim_lengths.values())
    for x in graph_inputs(graphs):
        if not isinstance(x, SharedVariable) or not hasattr(x.type, "shape"):
            continue
        value = x.get_value(borrow=True)
        if hasattr(x.type, "format"):  # Sparse. Its rows are cut out once, and not at each call.
            replacements[x] = x if live else x.type.make_constant(value)
        elif live and x not in lengths:
            stand_in = pt.TensorType(x.dtype, value.shape)(x.name)
            replacements[x], data[stand_in] = typed_like(x, stand_in), as_plain_tensor(x)
            unchanged += [pt.eq(data[stand_in].shape[k], n) for k, n in enumerate(value.shape)]
        else:
            replacements[x] = typed_like(x, pt.constant(value, dtype=x.dtype, name=x.name))
            if live:
                unchanged.append(pt.eq(as_plain_tensor(x), value))
    if unchanged:
        for stand_in, x in data.items():
            data[stand_in] = pt.specify_shape(_UNCHANGED(x, *unchanged), stand_in.type.shape)

    graphs = clone_replace(graphs, replacements, rebuild_strict=False)
    graphs = prepared(graphs, {}, {}, differentiable=True)  # So that an einsum's data folds too.
    if any(isinstance(node.op, Scan) for node in toposort(graphs)):
        # This merges equal parts of a step, each of which would else get a gradient of its own.
        graphs = stabilized_for_gradient(graphs)
    rewrites = ["canonicalize", "stabilize", "ShapeOpt"]
    if not model.check_bounds:
        rewrites.append("local_remove_check_parameter")
    graphs = rewrite_graph(
        graphs,
        include=rewrites,
        exclude=["local_view_op"],
        custom_rewrite=in2out(_all_of_one_value, _lookup_in_one_table),
    )
    return Frozen(dict(zip(terms, graphs, strict=True)), parameters, data)


def _static_parameters(model: pm.Model) -> dict[Variable, Variable]:
    values = model.value_vars
    shapes = {value.name: value.type.shape for value in values}
    if any(None in shape for shape in shapes.values()):
        shapes = model.eval_rv_shapes()
    # Not pt.tensor, which parses the name as a dtype, and fails on "double" or Bambi's "f(x, y)".
    return {
        value: pt.TensorType(value.dtype, tuple(map(int, shapes[value.name])))(value.name)
        for value in values
    }
