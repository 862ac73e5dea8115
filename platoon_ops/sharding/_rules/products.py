"""Rules for dense and sparse products, and for ops that are batched over leading axes."""

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.sparse import basic as sparse
from pytensor.sparse import math as sparse_math
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.fft import IRFFTOp, RFFTOp
from pytensor.tensor.math import Dot
from pytensor.tensor.subtensor import AdvancedSubtensor

from platoon_ops.ops.consume import after
from platoon_ops.sharding._analysis import Analysis
from platoon_ops.sharding._lengths import where
from platoon_ops.sharding._lowering import Lowering, padded
from platoon_ops.sharding._prepare import is_dense
from platoon_ops.sharding._signature import Label, Signature, broadcast_labels, no_split, rule


@rule.register(Dot)
@rule.register(sparse_math.Dot)
@rule.register(sparse_math.StructuredDot)
def _dot(op: Op, node: Apply, graph: Analysis) -> Signature:
    left, right = node.inputs
    if not is_dense(node.outputs[0]):
        return no_split(node, "its result is sparse")
    rows, columns = ["i"][: left.ndim - 1], ["k"][: right.ndim - 1]
    return Signature([[*rows, "j"], ["j", *columns]], [rows + columns])


@rule.register
def _sparse_transpose(op: sparse.Transpose, node: Apply, graph: Analysis) -> Signature:
    return Signature([[0, 1]], [[1, 0]], is_built_once=True)


@rule.register
def _blockwise(op: Blockwise, node: Apply, graph: Analysis) -> Signature:
    batch = range(op.batch_ndim(node))

    def labels(x: Variable, core: tuple[str, ...]) -> list[Label | None]:
        return [*broadcast_labels(x, [*batch, *core])[: len(batch)], *core]

    inputs = list(map(labels, node.inputs, op.inputs_sig))
    outputs = list(map(labels, node.outputs, op.outputs_sig))
    if isinstance(op.core_op, Dot):
        return Signature(inputs, outputs)
    is_lookup = isinstance(op.core_op, AdvancedSubtensor)

    def lower(here: Lowering) -> list[Variable]:
        """Except under Numba an empty batch is an error, so a rank without work gets a dummy."""
        blocks, index = here.inputs(), [slice(None)] * len(batch)
        for axis in batch:
            if axis not in here.split or not here.split[axis].may_be_empty:
                continue
            size = here.split[axis].size
            index[axis] = slice(size)
            for k, x in enumerate(blocks):
                if inputs[k][axis] is not None:
                    dummy = 0 if is_lookup else _harmless(x, len(op.inputs_sig[k]))
                    blocks[k] = padded(x, axis, dummy, where(size < 1, 1, 0))
        results = op.make_node(*blocks).outputs
        if all(part.stop is None for part in index):
            return results
        # Without ``after``, PyTensor would rewrite the slice to come first, and drop the dummy.
        return [after(out)[tuple(index)] for out in results]

    core = {label for names in (*op.inputs_sig, *op.outputs_sig) for label in names}
    given = {label for names in op.inputs_sig for label in names}
    batched = [x for x, own in zip(node.inputs, inputs, strict=True) if set(own) & set(batch)]
    # A mask decides a shape by its values. So may integers, unless they are indices.
    deciding = ("bool",) if is_lookup else ("bool", "int", "uint")
    if core - given and any(x.dtype.startswith(deciding) for x in batched):
        return no_split(node, "its inputs' values may decide the shape of its result")
    return Signature(inputs, outputs, whole=core, lower=lower)


def _harmless(x: Variable, core_ndim: int) -> Variable:
    """An operand that factorisations and solvers accept."""
    if core_ndim >= 2:
        return pt.eye(x.shape[-2], x.shape[-1], dtype=x.dtype)
    return pt.constant(np.array("int" not in x.dtype, x.dtype))


@rule.register(RFFTOp)
@rule.register(IRFFTOp)
def _fft(op: Op, node: Apply, graph: Analysis) -> Signature:
    """The first axis is the batch."""
    x, out = node.inputs[0], node.outputs[0]
    return Signature([[0, *[None] * (x.ndim - 1)], [None]], [[0, *[None] * (out.ndim - 1)]])
