"""In a graph with a halo, Numba writes slices by rows. The values and errors must stay NumPy's."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

from platoon_ops import parallel as par
from platoon_ops.link.numba.stencils import AllocByRows, IncSubtensorByRows

pytestmark = [pytest.mark.world(1), pytest.mark.extended]


def with_a_halo(inputs, outputs):
    """Return the compiled function, and how many of its nodes work by rows."""
    ring = par.halo(par.shared(np.ones(4), par.Partition(1)), 1, periodic=True)
    f = pytensor.function(inputs, [ring, *outputs], mode="NUMBA")
    nodes = f.maker.fgraph.apply_nodes
    count = sum(isinstance(node.op, IncSubtensorByRows | AllocByRows) for node in nodes)
    return (lambda *values: f(*values)[1:]), count


@pytest.mark.core
def test_writes_equal_numpys():
    x, y, i = pt.dtensor3(), pt.dmatrix(), pt.lscalar()
    outputs = [
        x[i, 1:-1, 2:].inc(y),
        x[::-2, 1:-1, :-2].set(y),  # The value is broadcast.
        (2 * x)[:, i:, 1:].set(np.float64(0.5)),  # In place.
        pt.alloc(y[0, 0], i + 3, x.shape[2]),
    ]
    f, count = with_a_halo([x, y, i], outputs)
    assert count == len(outputs)

    rng = np.random.default_rng(0)
    for order, width in [("C", 37), ("F", 37), ("C", 3)]:
        a, b = (
            np.asarray(rng.normal(size=s), order=order) for s in [(3, 5, width), (3, width - 2)]
        )
        for at in (-3, 2):
            expected = [a.copy(), a.copy(), 2 * a, np.full((at + 3, width), b[0, 0])]
            expected[0][at, 1:-1, 2:] += b
            expected[1][::-2, 1:-1, :-2] = b
            expected[2][:, at:, 1:] = 0.5
            for got, wanted in zip(f(a, b, at), expected, strict=True):
                np.testing.assert_array_equal(got, wanted, strict=True)
    with pytest.raises(IndexError):
        f(a, b, 3)
    with pytest.raises(ValueError, match="shape of the slice"):
        f(a, b[:2], 0)


def test_the_gradient_of_a_last_state_needs_one_buffer():
    x = pt.dvector()
    states = pytensor.scan(pt.sin, outputs_info=[x], n_steps=3, return_updates=False)
    f, count = with_a_halo([x], [pytensor.grad(states[-1].sum(), x)])
    a = np.linspace(0, 1, 20)
    expected = np.cos(a) * np.cos(np.sin(a)) * np.cos(np.sin(np.sin(a)))
    np.testing.assert_allclose(f(a)[0], expected)
    assert count <= 3  # The buffer, its last row, and the initial state.
