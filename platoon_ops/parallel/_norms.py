"""Dot products and norms of whole tensors, in which each entry counts once."""

from collections import defaultdict
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.graph.basic import Variable

from channel import Group
from platoon_ops.ops.consume import tie
from platoon_ops.ops.markers import replicate
from platoon_ops.ops.reductions import all_reduce
from platoon_ops.parallel._tensor import DistributedTensor, as_operand


def _operands(tensors: Any, like: Any) -> list[Any]:
    """Return a tensor or a list of them as a list, with bare blocks split as those in ``like``."""
    if not isinstance(tensors, list | tuple):
        return _operands([tensors], None if like is None else [like])
    found = list(map(as_operand, tensors))
    for index, model in enumerate(map(as_operand, like or ())):
        if isinstance(model, DistributedTensor) and not isinstance(found[index], DistributedTensor):
            found[index] = model.like(found[index])
    return found


def _product(x: Any, y: Any) -> Any:
    """Multiply two tensors. Integers first get the type of their sum, so that they do not wrap."""
    dtype = np.result_type(x.dtype, y.dtype)
    if dtype.kind in "biu":
        wide = "uint64" if dtype.kind == "u" else "int64"
        x, y = x.astype(wide), y.astype(wide)
    return x * y


def _squared(x: Any) -> Any:
    """Return the squared magnitudes, as floats."""
    kind = np.dtype(x.dtype).kind
    if kind != "f":
        x = abs(x) if kind == "c" else x.astype("float64")
    return x * x


def _added(scalars: list[Variable]) -> Variable:
    return pt.stack(scalars).sum()  # Under the Python linker, add takes at most 32 operands.


def _total(tensors: list[Any], group: Group | None) -> Variable:
    """Return the sum of all entries of all tensors, with one all-reduce."""
    terms: defaultdict[Group, list[Variable]] = defaultdict(list)
    ordinary = []
    for x in tensors:
        if isinstance(x, DistributedTensor):
            terms[x.partition.group].append(x._term_of_sum(tuple(range(x.ndim))))
        else:
            ordinary.append(x.sum())
    sums = [all_reduce(_added(own), replicated=True, group=at) for at, own in terms.items()]
    # A bare block that was passed without like= would give each rank a different result. Here
    # replicate serves only to catch that, by comparing the ordinary sums on the first call.
    checked = replicate(
        list(map(disconnected_grad, ordinary)), group=next(iter(terms), group),
        name="ordinary tensors in dot or norm; blocks need like=",
    )  # fmt: skip
    return tie(_added(sums + ordinary), *checked)


def dot(a: Any, b: Any, *, like: Any = None, group: Group | None = None) -> Variable:
    """Return the sum of the elementwise products of ``a`` and ``b``, as a replicated scalar.

    Each entry counts once, however many ranks hold a copy of it. As in NumPy's ``dot``, complex
    entries are not conjugated. A list takes one exchange.

    Parameters
    ----------
    a, b : tensor, or list of tensors
        Distributed tensors, layers' parameters, or ordinary tensors, which must be replicated.
    like : tensor, or list of tensors, optional
        The gradient for a distributed parameter is a bare block, which does not know how it is
        split. If ``a`` or ``b`` has such blocks, pass the parameters here.
    group : Group, optional
        The ranks that run the program, if no tensor is distributed; by default, all.

    Examples
    --------
    >>> from platoon_ops import parallel as par
    >>> d = par.split(np.array([1.0, 2.0, 3.0]), par.Partition(2))
    >>> par.dot(d, np.array([1.0, 10.0, 100.0])).eval()
    array(321.)
    """
    pairs = zip(_operands(a, like), _operands(b, like), strict=True)
    return _total([_product(x, y) for x, y in pairs], group)


def norm(a: Any, *, like: Any = None, group: Group | None = None) -> Variable:
    """Return the Euclidean norm of a tensor, or of all tensors in a list together.

    The arguments are those of :func:`dot`.

    Examples
    --------
    >>> from platoon_ops import parallel as par
    >>> w = par.shared(np.array([3.0, 4.0]), par.Partition(2))
    >>> par.norm(w).eval()
    array(5.)
    >>> gradient = pytensor.grad((w**2).sum(), w.local)  # this rank's block of 2 * w
    >>> par.norm(gradient, like=w).eval()
    array(10.)
    """
    return pt.sqrt(_total(list(map(_squared, _operands(a, like))), group))
