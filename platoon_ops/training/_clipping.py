"""Clipping gradients by the norm that they have together, over all ranks."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from channel import Group
from channel.extend import rank_and_size
from platoon_ops.ops.reductions import all_reduce
from platoon_ops.sharding._annotations import REPLICATED, layout_of, mark_of


def _holders(param: Any, group: Group | None) -> Group | None:
    """Return the ranks that each have a part of a parameter, or None if all have the whole."""
    if layout := layout_of(getattr(param, "local", param)):
        return layout.partition.group
    if hasattr(param, "local"):
        raise TypeError(f"A distributed parameter must come from parallel.shared, unlike {param}.")
    if mark_of(param).kind == REPLICATED:
        return None
    return group or Group(tuple(range(rank_and_size()[1])))


def clip_by_global_norm(
    grads: Sequence[Any], params: Sequence[Any], max_norm: Any, *, group: Group | None = None
) -> tuple[list[Any], Variable]:
    """Scale gradients by one factor, so that the norm of all together is at most ``max_norm``.

    Each entry of the model counts once, so the result is that of one process. The gradients of
    replicated parameters take no exchange, and those of blocks take one all-reduce of one number.
    A NaN in any block makes all gradients NaN, on every rank.

    Parameters
    ----------
    grads : list of tensors
        The gradients. Those of replicated parameters must be the same on all ranks, so call this
        after :func:`average_gradients`.
    params : list of shared variables
        The parameter of each gradient, which tells whether the gradient is a block. It is if the
        parameter comes from ``parallel.shared`` or a split layer, or if :func:`split` or
        :func:`per_rank` has marked it.
    max_norm : float or scalar tensor
        The largest norm that is left as it is.
    group : Group, optional
        The ranks that hold the parts of the marked parameters. By default, all.

    Returns
    -------
    grads : list of tensors
        The clipped gradients.
    norm : scalar tensor
        The norm before clipping, in float64. It is the same on all ranks.

    Examples
    --------
    Rank 0 has the first entry of ``w``, rank 1 has the second, and both have ``b``.

    >>> from platoon_ops import parallel as par
    >>> from platoon_ops.training import clip_by_global_norm
    >>> w, b = par.shared(np.array([3.0, 4.0]), par.Partition(2)), pytensor.shared(12.0)
    >>> params = [w.local, b]
    >>> grads = pytensor.grad(((w**2).sum() + b**2) / 2, params)
    >>> grads, norm = clip_by_global_norm(grads, params, 6.5)
    >>> pytensor.function([], [*grads, norm])()
    [array([1.5]), array(6.), array(13.)]
    """
    if not isinstance(grads, list | tuple) or not isinstance(params, list | tuple):
        raise TypeError("grads and params must be lists of tensors.")
    if len(grads) != len(params):
        raise ValueError(f"There are {len(grads)} gradients, but {len(params)} parameters.")
    if not isinstance(max_norm, Variable) and not np.all(np.greater(max_norm, 0)):
        raise ValueError(f"max_norm must be above 0, not {max_norm!r}.")
    max_norm = pt.as_tensor_variable(max_norm, dtype=getattr(max_norm, "dtype", "float64"))
    if max_norm.ndim:
        raise TypeError("max_norm must be a scalar.")

    # A gradient by a distributed tensor is one too, and ``local`` is this rank's block of it.
    blocks = [pt.as_tensor_variable(getattr(grad, "local", grad)) for grad in grads]
    squares: defaultdict[Group | None, list[Variable]] = defaultdict(list)
    for block, param in zip(blocks, params, strict=True):
        if not block.dtype.startswith("float"):
            raise TypeError(f"Gradients must be real floats, not {block.dtype}.")
        # Gradients that explode are the ones to clip, and their squares would overflow float32.
        squares[_holders(param, group)].append(pt.square(block.astype("float64")).sum())

    total = pt.constant(0, dtype="float64")
    for holders, terms in squares.items():
        term = pt.add(*terms)
        if holders is not None:
            term = all_reduce(term, replicated=True, group=holders, name="clip_by_global_norm")
        total += term
    norm = pt.sqrt(total)
    factor = pt.switch(norm <= max_norm, 1, max_norm / norm)

    clipped = []
    for grad, block in zip(grads, blocks, strict=True):
        scaled = (block * factor).astype(block.dtype)
        clipped.append(grad.like(scaled) if hasattr(grad, "local") else scaled)
    return clipped, norm
