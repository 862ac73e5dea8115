"""What convolution and pooling share: the geometry of sliding windows, and argument checks.

Tensors have the axes (batch, channels, space…), with any number of spatial axes. A *geometry* is
the triple ``(stride, padding, dilation)``, each a tuple with an integer for each spatial axis.
"""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import pytensor.tensor as pt
from numba.extending import register_jitable
from pytensor.graph.basic import Variable

from channel.extend import integer

Ints = tuple[int, ...]
StaticShape = Sequence[int | None]


@register_jitable
def count_windows(length: int, window: int, stride: int, padding: int, dilation: int) -> int:
    """Return the number of windows along an axis. It is less than 1 if none fits.

    For example, a window of 3 with a dilation of 2 reaches over 5 entries. An axis of length 7
    with a padding of 1 has 9 entries, so with a stride of 2 it has 3 windows::

        0 a b c d e f g 0
        ^   ^   ^
            ^   ^   ^
                ^   ^   ^
    """
    return (length + 2 * padding - dilation * (window - 1) - 1) // stride + 1


def output_lengths(
    shape: StaticShape, window: StaticShape, geometry: Sequence[Ints]
) -> list[int | None]:
    """Return the number of windows along each spatial axis, or None where it is not yet known."""
    lengths: list[int | None] = []
    for length, size, stride, padding, dilation in zip(shape[2:], window, *geometry, strict=True):
        if length is None or size is None:
            lengths.append(None)
        elif length == 0 and padding == 0:
            lengths.append(0)  # This is no error, since a rank's block of a tensor may be empty.
        else:
            lengths.append(count_windows(length, size, stride, padding, dilation))
    return lengths


def per_axis(value: Any, x: Any, role: str, least: int) -> Ints:
    """Return the argument named ``role`` as one integer for each spatial axis of ``x``."""
    count = x.ndim - 2
    given = value if np.iterable(value) else [value] * count
    values = tuple(integer(v, role) for v in given)
    if len(values) != count or min(values) < least:
        raise ValueError(f"{role} needs {count} number(s) of {least} or more, not {value!r}.")
    return values


def as_images(x: Any) -> Variable:
    """Return ``x`` as a tensor, after checking that it is real and has a spatial axis."""
    x = pt.as_tensor_variable(x)
    if x.ndim < 3 or x.dtype not in ("float32", "float64"):
        raise TypeError(
            f"x must be float32 or float64, of (batch, channels, space…), not {x.type}."
        )
    return x


def window_geometry(x: Any, stride: Any, padding: Any, dilation: Any) -> tuple[Ints, ...]:
    """Check a user's arguments, and return them as a geometry.

    For images, ``stride=2, padding=(1, 0), dilation=1`` gives ``((2, 2), (1, 0), (1, 1))``.
    """
    return (
        per_axis(stride, x, "stride", 1),
        per_axis(padding, x, "padding", 0),
        per_axis(dilation, x, "dilation", 1),
    )


def check_window_fits(x: Variable, window: StaticShape, geometry: Sequence[Ints]) -> None:
    """Raise an error if the static shape of ``x`` shows that no window fits into it."""
    counts = output_lengths(x.type.shape, window, geometry)
    for length, count in zip(x.type.shape[2:], counts, strict=True):
        if length != 0 and count is not None and count < 1:
            raise ValueError(
                f"The window {tuple(window)} is larger than the padded input {x.type.shape[2:]}."
            )


def result_shape(shape: Ints, channels: int, window: Ints, geometry: Sequence[Ints]) -> Ints:
    """Return the output's shape for an input whose shape is known, or raise if no window fits."""
    counts = cast(list[int], output_lengths(shape, window, geometry))
    for length, padding, count in zip(shape[2:], geometry[1], counts, strict=True):
        if count < 1 and (length or padding):
            raise ValueError("The window is larger than the padded input.")
    return (shape[0], channels, *counts)
