"""Convolution and pooling against NumPy's sliding windows, and their derivatives."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from lowering import assert_no_python_callback
from platoon_ops import training as tr

MODE = pytensor.compile.Mode("py", None)


def windows(x, window, stride, padding, dilation, fill):
    padded = np.pad(x, [(0, 0)] * 2 + [(p, p) for p in padding], constant_values=fill)
    reach = [d * (k - 1) + 1 for k, d in zip(window, dilation, strict=True)]
    view = sliding_window_view(padded, reach, range(2, x.ndim))
    view = view[(..., *(slice(None, None, step) for step in (*stride, *dilation)))]
    return view.reshape(*view.shape[: x.ndim], -1)


@pytest.mark.parametrize(
    ("seed", "mode"),
    [
        *((seed, MODE) for seed in range(9)),
        pytest.param(1, "JAX", marks=pytest.mark.extended),
        *(pytest.param(seed, "JAX", marks=pytest.mark.slow) for seed in (0, *range(2, 9))),
    ],
    ids=lambda value: "py" if value is MODE else None,
)
def test_random_geometry(seed, mode):
    rng, ndim = np.random.default_rng(seed), seed % 3 + 1
    window, stride, dilation = (
        rng.integers(low, high, ndim) for low, high in ((2, 5), (1, 4), (1, 3))
    )
    padding = rng.integers(0, window // 2 + 1)
    point = [rng.normal(size=(2, 3, *rng.integers(7, 11, ndim))), rng.normal(size=(4, 3, *window))]
    geometry = {"stride": stride, "padding": padding, "dilation": dilation}

    def oracle(x, w):
        columns = windows(x, window, stride, padding, dilation, 0)
        return [
            np.einsum("bc...k,fck->bf...", columns, w.reshape(4, 3, -1)),
            windows(x, window, stride, padding, dilation, -np.inf).max(-1),
            windows(x, window, stride, padding, [1] * ndim, 0).mean(-1),
        ]

    x, w = (pt.tensor(shape=(None,) * (ndim + 2)) for _ in point)
    outputs = [tr.conv(x, w, **geometry), tr.max_pool(x, window, **geometry)]
    outputs.append(tr.average_pool(x, window, stride=stride, padding=padding))
    direction = [rng.normal(size=value.shape) for value in point]
    cost = sum(pt.sin(y / 5).sum() for y in outputs)
    for _ in range(2):
        cost = sum(
            (g * d).sum() for g, d in zip(pytensor.grad(cost, [x, w]), direction, strict=True)
        )
        outputs.append(cost)
    function = pytensor.function([x, w], outputs, mode=mode)
    if mode == "JAX":
        assert_no_python_callback(function, *point, platform="cuda")
    *values, slope, curvature = function(*point)
    for value, wanted in zip(values, oracle(*point), strict=True):
        np.testing.assert_allclose(value, wanted, atol=1e-12)
    behind, here, ahead = (
        sum(
            np.sin(y / 5).sum()
            for y in oracle(*(p + h * d for p, d in zip(point, direction, strict=True)))
        )
        for h in (-1e-5, 0, 1e-5)
    )
    assert slope == pytest.approx((ahead - behind) / 2e-5, rel=1e-5, abs=1e-6)
    assert curvature == pytest.approx((ahead - 2 * here + behind) / 1e-10, rel=1e-3, abs=1e-2)


def test_shapes_that_do_not_fit():
    x = pt.tensor(shape=(None, 3, 5))
    assert tr.conv(x, np.ones((4, 3, 2)), stride=2).type.shape == (None, 4, 2)
    assert tr.conv(x, np.ones((4, 3, 2))).eval({x: np.ones((0, 3, 5))}, mode=MODE).shape == (
        0,
        4,
        4,
    )
    with pytest.raises(ValueError, match="do not fit"):
        tr.conv(x, np.ones((4, 2, 2)))
    with pytest.raises(ValueError, match="larger than the padded input"):
        tr.max_pool(x, 6)
    with pytest.raises(ValueError, match="stride needs"):
        tr.max_pool(x, 2, stride=0)


@pytest.mark.parametrize("mode", ["JAX", "NUMBA"])
@pytest.mark.extended
def test_read_only_inputs_under_the_compiling_linkers(mode):
    x, value = pt.dtensor3(), np.arange(8.0).reshape(1, 2, 4)
    value.flags.writeable = False
    result = pytensor.function([x], tr.average_pool(x, 2), mode=mode)(value)
    np.testing.assert_allclose(result, [[[0.5, 2.5], [4.5, 6.5]]])


def compare_jax_with_numba(layer, *values):
    """Compare ``layer`` and its gradients under JAX with the Numba kernels."""
    inputs = [pt.tensor(dtype=value.dtype, shape=(None,) * value.ndim) for value in values]
    y = layer(*inputs)
    shape = y.eval(dict(zip(inputs, values, strict=True)), mode=MODE).shape
    cotangent = np.random.default_rng(0).normal(size=shape).astype(y.dtype)
    outputs = [y, *pytensor.grad(None, inputs, known_grads={y: pt.as_tensor(cotangent)})]
    function = pytensor.function(inputs, outputs, mode="JAX")
    assert_no_python_callback(function, *values)
    expected = pytensor.function(inputs, outputs, mode=MODE)(*values)
    for value, wanted in zip(function(*values), expected, strict=True):
        np.testing.assert_allclose(np.asarray(value), wanted, atol=1e-12, strict=True)


@pytest.mark.extended
@pytest.mark.parametrize(
    "options",
    [
        {"window": 2},
        {"window": (3, 2)},
        {"window": 3, "stride": 2, "padding": 1},
        {"window": 2, "stride": 1, "padding": 1, "dilation": 2},
    ],
    ids=str,
)
def test_jax_breaks_ties_between_maxima_as_numba_does(options):
    choices = [-np.inf, 0, 1, np.inf, np.nan]
    x = np.random.default_rng(0).choice(choices, (4, 3, 7, 5), p=[0.4, 0.2, 0.2, 0.05, 0.15])
    x[0, 0] = -np.inf  # The padding must not win even here.
    compare_jax_with_numba(lambda x: tr.max_pool(x, **options), x)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("x_shape", "w_shape", "groups"),
    [
        ((2, 4, 6, 5), (6, 2, 3, 2), 2),
        ((2, 3, 6, 5), (3, 1, 2, 2), 3),
        ((0, 2, 6, 5), (3, 2, 2, 2), 1),
        ((2, 0, 6, 5), (3, 0, 2, 2), 1),
        ((2, 2, 0, 5), (3, 2, 2, 2), 1),
        ((2, 2, 6, 5), (0, 2, 2, 2), 1),
    ],
    ids=["groups", "depthwise", "no rows", "no channels", "no points", "no filters"],
)
def test_jax_convolves_groups_and_empty_blocks(x_shape, w_shape, groups):
    rng = np.random.default_rng(0)
    compare_jax_with_numba(
        lambda x, w: tr.conv(x, w, stride=(2, 1), padding=(0, 1), groups=groups),
        rng.normal(size=x_shape),
        rng.normal(size=w_shape),
    )


@pytest.mark.extended
@pytest.mark.parametrize("shape", [(0, 2, 4, 4), (2, 0, 4, 4), (2, 2, 0, 4)], ids=str)
def test_jax_pools_empty_blocks(shape):
    compare_jax_with_numba(lambda x: tr.max_pool(x, 2) + tr.average_pool(x, 2), np.ones(shape))


@pytest.mark.parametrize(
    "mode", [MODE, pytest.param("JAX", marks=pytest.mark.extended)], ids=["py", "JAX"]
)
def test_shapes_that_turn_out_not_to_fit(mode):
    x = pt.dtensor3()
    for y, message in [
        (tr.conv(x, np.ones((4, 2, 2))), "do not fit in their channels"),
        (tr.conv(x, np.ones((4, 3, 6))), "larger than the padded input"),
        (tr.max_pool(x, 6), "larger than the padded input"),
        (tr.max_pool(x, 2, padding=2), "wholly in the padding"),
    ]:
        with pytest.raises(ValueError, match=message):
            y.eval({x: np.ones((1, 3, 5))}, mode=mode)


@pytest.mark.extended
def test_reductions_of_float32_stay_float32_under_jax():
    x, value = pt.ftensor3(), np.arange(8, dtype="float32").reshape(1, 2, 4)
    y = tr.max_pool(x, 2)
    outputs = [y.sum(), y.mean(1), y.prod(), y.var(), y.max(), y.sum(dtype="float64")]
    outputs.append(pytensor.grad(pt.prod(y, no_zeros_in_input=True), x))
    expected = pytensor.function([x], outputs, mode=MODE)(value)
    found = pytensor.function([x], outputs, mode="JAX")(value)
    for result, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(np.asarray(result), wanted, rtol=1e-6, strict=True)
