"""The JAX form of each compression kernel against the Numba kernel, on seeded random inputs.

XLA compiles once for each size and setting, so each of those is tried on many vectors.
"""

import functools

import numpy as np
import pytest

from lowering import python_callbacks
from platoon_ops.training._compression import numba_dense, numba_packed
from platoon_ops.training._compression.numba_packed import (
    ADAPTIVE,
    RANDOM,
    RANDOM_SCALED,
    THRESHOLD,
    TOP,
)

jax = pytest.importorskip("jax")

from platoon_ops.training._compression import jax_dense, jax_packed  # noqa: E402

pytestmark = pytest.mark.extended


@pytest.fixture(
    params=[
        pytest.param(("float32", False), id="float32-x32"),
        pytest.param(("float32", True), id="float32-x64", marks=pytest.mark.slow),
        pytest.param(("float64", True), id="float64-x64", marks=pytest.mark.slow),
    ]
)
def dtype(request):
    """The gradient's dtype. The test runs with JAX's 64-bit mode as its id says."""
    name, has_64_bits = request.param
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", has_64_bits)
    yield np.dtype(name)
    jax.config.update("jax_enable_x64", before)


def jitted(form, *settings):
    function = jax.jit(lambda *arrays: form(*arrays, *settings))
    return lambda *arrays: jax.tree.map(np.array, function(*arrays))


def vectors(rng, size, dtype):
    """Ordinary vectors, ones full of ties, and ones with few or many NaNs and infinities."""
    normal = functools.partial(rng.normal, size=size)
    yield np.zeros(size, dtype)
    for _ in range(4):
        yield normal().astype(dtype)
        yield (normal() * 10 ** rng.uniform(-8, 8, size)).astype(dtype)
        yield normal().round().astype(dtype)
        for share in (2 / max(size, 1), 0.5):
            for bad in ([np.inf, -np.inf], [np.nan, np.inf], [np.inf, np.finfo(dtype).max]):
                yield np.where(rng.random(size) < share, rng.choice(bad, size), normal()).astype(
                    dtype
                )


def encoder_inputs(size, dtype):
    rng = np.random.default_rng(size)
    for gradient in vectors(rng, size, dtype):
        residual = rng.integers(-1, 2, size) * gradient.any()
        yield gradient, residual.astype(dtype), rng.integers(-(2**31), 2**31, 5)


def assert_equal(actual, wanted):
    np.testing.assert_array_equal(actual, wanted, strict=True)


def assert_close(actual, wanted, scale=None, roundings=32):
    """Equal but for a few roundings of numbers as large as ``scale``, with the same NaNs."""
    scale = wanted if scale is None else scale
    largest = float(abs(scale[np.isfinite(scale)]).max(initial=0))
    tolerance = roundings * float(np.finfo(wanted.dtype).eps) * largest
    np.testing.assert_allclose(actual, wanted, rtol=0, atol=tolerance, strict=True)


def check_decoding(packets, like, levels):
    decode = jitted(jax_packed.mean_of_packets, levels)
    ranks = 6  # More than the decoder unrolls.
    for first in range(len(packets) - ranks):
        stack = np.stack(packets[first : first + ranks])
        terms = np.stack([numba_packed.mean_of_packets(packet, like, levels) for packet in stack])
        assert_close(decode(stack, like), numba_packed.mean_of_packets(stack, like, levels), terms)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


SPARSE = [(TOP, 0.1), (TOP, 0.97), (RANDOM, 0.3), (RANDOM, 1.0), (RANDOM_SCALED, 0.7)]
SPARSE += [(THRESHOLD, 2.0, 0.1), (THRESHOLD, 0.0, 0.5), (ADAPTIVE, 0.0, 0.05)]


@pytest.mark.parametrize(
    ("size", "settings"),
    [
        *((300, settings) for settings in SPARSE),
        (0, (TOP, 0.5)),
        (1, (RANDOM, 0.5)),
        (15, (TOP, 0.9)),
        (9, (TOP, 0.9)),  # In float32, a sparse packet would be just as long as a dense one.
        (20000, (TOP, 0.01)),  # Numba estimates its threshold from a sample.
        *(slow(size, settings) for size in (0, 1, 2, 17, 256, 70001) for settings in SPARSE),
    ],
    ids=str,
)
def test_sparse_packets(size, settings, dtype):
    encode, packets = jitted(jax_packed.sparsify, *settings), []
    like = np.zeros(size, dtype)
    for inputs in encoder_inputs(size, dtype):
        packet, residual = encode(*inputs)
        wanted, wanted_residual = numba_packed.sparsify(*inputs, *settings)
        assert packet.shape == wanted.shape
        assert_equal(*(numba_packed.mean_of_packets(p, like, 0) for p in (packet, wanted)))
        assert_close(residual, wanted_residual)
        packets.append(packet)
    check_decoding(packets, like, 0)


QUANTISED = [(True, 1), (False, 3), (False, 255), (False, 2**30 - 1)]


@pytest.mark.parametrize(
    ("size", "settings"),
    [
        *((301, settings) for settings in QUANTISED),
        (0, (True, 1)),
        (1, (False, 255)),
        *(slow(size, settings) for size in (2, 8, 70001) for settings in QUANTISED[:3]),
        *(slow(45, (False, 2**bits - 1)) for bits in range(1, 30)),
    ],
    ids=str,
)
def test_quantised_packets(size, settings, dtype):
    encode, packets = jitted(jax_packed.quantise, *settings), []
    like, levels = np.zeros(size, dtype), settings[1]
    for inputs in encoder_inputs(size, dtype):
        packet, residual = encode(*inputs)
        wanted, wanted_residual = numba_packed.quantise(*inputs, *settings)
        sent, wanted_sent = (
            numba_packed.mean_of_packets(p, like, levels) for p in (packet, wanted)
        )
        if dtype == "float32" and np.isfinite(wanted_sent).all():
            assert_equal(packet, wanted)
        # Otherwise the step may differ in the sign of its NaN, or in the rounding of a float64 sum.
        codes_start = numba_packed.HEADER + dtype.itemsize
        assert_equal(packet[: numba_packed.HEADER], wanted[: numba_packed.HEADER])
        assert_equal(packet[codes_start:], wanted[codes_start:])
        scale, roundings = np.append(inputs[0], wanted_sent), 32 + size // 30
        assert_close(sent, wanted_sent, scale, roundings)
        assert_close(residual, wanted_residual, scale, roundings)
        packets.append(packet)
    check_decoding(packets, like, levels)


def test_uniform_numbers(dtype):
    like, key = np.zeros(1000, dtype), np.array([3, 1, 0, -7])
    numbers = jitted(jax_packed.uniform)(like, key)
    assert_equal(numbers, numba_packed.uniform(like, key).astype(numbers.dtype))


def test_a_uniform_number_is_never_rounded_to_one(dtype):
    like = np.zeros(2**16, dtype)
    keys = (np.array([step, 0, 0, 0]) for step in range(10000))
    key = next(key for key in keys if np.float32(numba_packed.uniform(like, key).max()) == 1)
    assert jitted(jax_packed.uniform)(like, key).max() < 1


def test_float16(dtype):
    encode, decode = jitted(jax_dense.to_float16), jitted(jax_dense.from_float16)
    for gradient, residual, _ in encoder_inputs(300, dtype):
        bits, unsent = encode(gradient, 0 * residual, np.array(4.0))
        wanted, wanted_unsent = numba_dense.to_float16(gradient, 0 * residual, np.array(4.0))
        assert_equal(bits.view(np.float16), wanted.view(np.float16))
        assert_equal(unsent, wanted_unsent)
    every_value, like = np.arange(2**16, dtype=np.uint16), np.zeros((256, 256), dtype)
    for factor in ([], [np.array(1.0)], [np.array(4 / 3)]):
        wanted = numba_dense.from_float16(every_value, like, *factor)
        assert_equal(decode(every_value, like, *factor), wanted)


def powersgd_step(project, back_project, expand, gradient, residual, basis):
    """One step on one rank: the mean, the residual and the next basis."""
    matrix, image, start = project(gradient, residual, basis)
    factor, new = back_project(matrix, image, start)
    return expand(gradient, matrix, factor, new, start)


@pytest.mark.parametrize(
    ("shape", "rank"), [((12, 3, 5), 3), ((3, 4), 2), ((0, 4), 1), slow((40, 50), 8)], ids=str
)
def test_powersgd(shape, rank, dtype):
    def step_of(module):
        project = functools.partial(module.project, rank=rank)
        return functools.partial(powersgd_step, project, module.back_project, module.expand)

    ours, theirs = jitted(step_of(jax_dense)), step_of(numba_dense)
    rng = np.random.default_rng(0)
    residual, basis = np.zeros(0, dtype), np.zeros((0, 0), dtype)
    # The ones have rank 1, and so test rows that depend on each other.
    for scale, shift in [(0, 0), (1, 0), (1, 0), (1, np.nan), (0, 1), (1, np.inf), (1, 0)]:
        gradient = (scale * rng.normal(size=shape) + shift).astype(dtype)
        results, wanted = ours(gradient, residual, basis), theirs(gradient, residual, basis)
        tolerance = 1000 * np.finfo(dtype).eps
        for result, value in zip(results, wanted, strict=True):
            np.testing.assert_allclose(result, value, rtol=0, atol=tolerance, strict=True)
        _, residual, basis = wanted
    first = theirs(gradient, residual, np.zeros((0, 0), dtype))[0]
    for step in (ours, theirs):  # A basis of zeros means the same as an empty one.
        np.testing.assert_allclose(step(gradient, residual, 0 * basis)[0], first, atol=tolerance)


def test_small_kernels(dtype):
    vector = np.array([1, -np.inf, 2, np.nan, -3, 4, 5], dtype)
    calls = [
        ("plus_residual", vector[:6].reshape(2, 3), vector[1:]),
        ("plus_residual", vector, vector[:0]),
        ("finite_part", vector),
        ("nan_if_any", np.array([False, True]), vector),
        ("nan_if_any", np.array([False, False]), vector),
        ("extract_tensor", vector, np.array(3), np.zeros((2, 2), dtype)),
        ("extract_tensor", vector, np.array(6), np.zeros((), dtype)),
        ("extract_tensor", vector, np.array(7), np.zeros((0, 2), dtype)),
    ]
    for name, *arrays in calls:
        assert_equal(jitted(getattr(jax_dense, name))(*arrays), getattr(numba_dense, name)(*arrays))
    with pytest.raises(ValueError, match="changed its size"):
        jitted(jax_dense.plus_residual)(vector, vector[:1])


def test_the_forms_lower_for_a_gpu(dtype):
    def every_form(matrix, residual, key):
        packets = [(jax_packed.sparsify(matrix, residual, key, *each)[0], 0) for each in SPARSE]
        packets.append((jax_packed.quantise(matrix, residual, key, False, 255)[0], 255))
        means = [jax_packed.mean_of_packets(p[None], matrix, levels) for p, levels in packets]
        bits, _ = jax_dense.to_float16(matrix, residual, key[0])
        project = functools.partial(jax_dense.project, rank=2)
        steps = project, jax_dense.back_project, jax_dense.expand
        low_rank = powersgd_step(*steps, matrix, residual, matrix[:2])
        return means, jax_dense.from_float16(bits, matrix, key[1]), low_rank

    traced = jax.jit(every_form).trace(np.ones((9, 9), dtype), np.ones(81, dtype), np.arange(5))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "top_k" in text and not python_callbacks(text)
