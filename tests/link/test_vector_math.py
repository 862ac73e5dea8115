"""The vectorised exponentials and logarithms, against NumPy's in extended precision."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

from platoon_ops.link.numba.vector_loops import WithVectorMath
from platoon_ops.ops.numba_op import NumbaOp

pytestmark = pytest.mark.extended

EDGES = [0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 5e-324, 1e-310, 1.7e308, 709.7, 709.8, -745, -746]
FUNCTIONS = {
    pt.exp: np.exp,
    pt.log: np.log,
    pt.log1p: np.log1p,
    pt.softplus: lambda x: np.logaddexp(0, x),
    pt.sigmoid: lambda x: 1 / (1 + np.exp(-x)),
}


def kernels(function):
    nodes = function.maker.fgraph.apply_nodes
    return sorted(str(node.op) for node in nodes if isinstance(node.op, NumbaOp))


def test_they_are_within_three_ulp_and_right_at_the_edges():
    rng, count = np.random.default_rng(0), 20_000
    normal, wide = rng.normal(size=count), rng.uniform(-750, 709, count)
    values = np.r_[EDGES, normal, wide, np.exp(wide), 1 + normal / 1e3, normal / 1e9]
    values = values.reshape(2, -1).T  # Not contiguous.
    x = pt.dmatrix()
    function = pytensor.function([x], [WithVectorMath()(f(x)) for f in FUNCTIONS], mode="NUMBA")
    assert kernels(function) == ["exp", "exp", "log", "log1p", "log1p"]
    for found, reference in zip(function(values), FUNCTIONS.values(), strict=True):
        with np.errstate(all="ignore"):
            wanted = reference(values.astype(np.longdouble)).astype(float)
        finite = np.isfinite(wanted)
        np.testing.assert_array_equal(found[~finite], wanted[~finite])
        assert (abs(found[finite] - wanted[finite]) <= 3 * np.spacing(abs(wanted[finite]))).all()


def test_other_functions_keep_pytensors_own():
    x = pt.dvector()
    assert kernels(pytensor.function([x], pt.exp(x), mode="NUMBA")) == []
