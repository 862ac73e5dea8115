"""In a job, a reduction is compiled without code that it does not need, for any layout."""

import pytest

PRELUDE = """
import numpy as np, pytensor, pytensor.tensor as pt, platoon_ops
from numba.core import event
from channel import Worker

Worker()
value = np.random.default_rng(0).normal(size=(3, 4, 5))
x = pt.dtensor3()
"""

# The sorting of strides is the slow part to compile.
ONLY_C_ORDER = """
function = pytensor.function([x], x.sum(), mode="NUMBA")

def sorts_strides(argument):
    with event.install_recorder("numba:compile") as recorder:
        total = function(argument)
    np.testing.assert_allclose(total, argument.sum())
    names = [each.data["dispatcher"].py_func.__name__ for _, each in recorder.buffer]
    return "_is_non_reversed_dense" in names

assert not sorts_strides(value)
assert sorts_strides(value[:, ::2])
"""

ALL_LAYOUTS = """
import itertools
cases = [
    lambda x: x.sum(axis=(0, 2)),
    lambda x: x.prod(axis=0),
    lambda x: x.max(axis=1),
    lambda x: x.sum() * x.min(),
    lambda x: (x > 0).any(axis=2),
]
function = pytensor.function([x], [case(x) for case in cases], mode="NUMBA")
repeated = np.lib.stride_tricks.as_strided(value, strides=(0, 40, 8))
views = [value, value[::-1, 1:], value[:, ::2, :1], repeated]
for view, axes in itertools.product(views, itertools.permutations(range(3))):
    argument = view.transpose(axes)
    for result, case in zip(function(argument), cases, strict=True):
        np.testing.assert_allclose(result, case(argument), rtol=1e-12, strict=True)
"""


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(ONLY_C_ORDER, id="only C order", marks=pytest.mark.core),
        pytest.param(ALL_LAYOUTS, id="all layouts", marks=pytest.mark.extended),
    ],
)
def test_reductions_equal_numpys(text, run_cold):
    result = run_cold(1, PRELUDE + text)
    assert result.returncode == 0, result.stderr
