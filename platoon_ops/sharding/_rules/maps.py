"""The rule for a scan whose steps are independent, as those of ``pytensor.map`` are.

Each rank takes the steps of its own block. ``Analysis`` decides which scans come here. Any other is
opened up, and is split within its step.
"""

import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.scan.op import Scan

from platoon_ops.schedule.graphs import open_graph
from platoon_ops.sharding._analysis import Analysis
from platoon_ops.sharding._lowering import Lowering
from platoon_ops.sharding._prepare import inline_inner_graphs, is_dense
from platoon_ops.sharding._signature import Label, Labels, Signature, rule, unlabelled

_STEP = "step"


@rule.register
def _map(op: Scan, node: Apply, graph: Analysis) -> Signature:
    """The inputs are the number of steps, the sequences, each output's length, and the rest."""
    sequences = range(1, 1 + op.info.n_seqs)
    fixed = range(sequences.stop + op.info.n_nit_sot, len(node.inputs))
    shapes = [graph.shape(node.inputs[k])[1:] for k in sequences]
    shapes += [graph.shape(node.inputs[k]) for k in fixed]
    inner_inputs, inner_outputs = open_graph(op)
    assumed = {}
    for x, shape in zip(inner_inputs, shapes, strict=True):
        known = [graph.equalities.key(n).known for n in shape]
        if is_dense(x) and None not in known:
            assumed[x] = tuple(n or 0 for n in known)
    inner_outputs = inline_inner_graphs(inner_outputs, differentiable=True)
    step = graph.steps[node] = Analysis(inner_outputs, assumed)

    inputs: list[Labels | None] = [None] * len(node.inputs)
    for k in sequences:
        inputs[k] = [_STEP, *unlabelled(node.inputs[k])[1:]]
    for k in fixed:
        inputs[k] = unlabelled(node.inputs[k])
    signature = Signature(inputs, [], lengths={_STEP: graph.scalar(node.inputs[0])})
    for number, x in enumerate(inner_outputs):
        labels: list[Label] = [(number, axis) for axis in range(x.type.ndim)]
        signature.outputs = [*signature.outputs, [_STEP, *labels]]
        signature.whole.update(labels)
        for label, length in zip(labels, map(step.equalities.key, step.shape(x)), strict=True):
            if length.known is not None:
                signature.lengths[label] = length

    def lower(here: Lowering) -> list[Variable]:
        cut = here.split.get(_STEP)
        if cut is None or cut.may_be_empty:  # After no step, a scan's results lack their shape.
            wholes = [here.block_of(k, {}) for k in range(len(node.inputs))]
            results = op(*wholes, return_list=True)
            return [x[cut.start : cut.start + cut.size] for x in results] if cut else results
        count = pt.constant(cut.size, dtype="int64")
        blocks = [count if labels is None else here.input(k) for k, labels in enumerate(inputs)]
        return op(*blocks, return_list=True)

    signature.lower, signature.is_built_once = lower, True
    return signature
