"""Pooling and upsampling, in any number of dimensions. The result stays on the input's grid.

These place their own exchange. The sharding rules would gather the spatial axes for a maximum, and
for the indexing that upsampling is, where a halo is enough.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from platoon_ops.nn import pool, windows
from platoon_ops.ops.shape_kernels import eval_or_apply
from platoon_ops.parallel._products import as_distributed_images, window_axes
from platoon_ops.parallel._tensor import DistributedTensor, as_length
from platoon_ops.sharding import _extents
from platoon_ops.sharding._layout import Axis, Layout, redistribute


def _with_spatial_axes(d: DistributedTensor, axes: Sequence[Axis]) -> Layout:
    """Return the layout of ``d`` with its spatial axes replaced."""
    return d._layout.with_axes([*d._layout.axes[:2], *axes])


def _on_axis(vector: Any, axis: int, ndim: int) -> Variable:
    """Reshape a vector so that it broadcasts along one axis of a tensor with ``ndim`` axes."""
    return pt.shape_padright(pt.as_tensor_variable(vector), ndim - 1 - axis)


def max_pool(
    d: DistributedTensor, window: Any, *, stride: Any = None, padding: Any = 0, dilation: Any = 1
) -> DistributedTensor:
    """Return the maximum of each window, on the same grid as ``d``.

    If a window has its maximum several times, the first occurrence gets the whole gradient.

    Parameters
    ----------
    d : distributed tensor of (batch, channels, space…)
    window, stride, padding, dilation : int, or one for each spatial axis
        By default the stride equals the window. The padding counts as minus infinity.

    Examples
    --------
    >>> from platoon_ops import parallel as par
    >>> d = par.split(np.array([[[1.0, 3.0, 2.0, 8.0, 5.0, 4.0]]]), par.Partition((1, 1, 2)))
    >>> par.assemble(par.max_pool(d, 2)).eval()  # the middle window lies on both ranks
    array([[[3., 8., 5.]]])
    """
    d = as_distributed_images(d, "max_pool")
    window = windows.per_axis(window, d, "window", 1)
    geometry = windows.window_geometry(d, window if stride is None else stride, padding, dilation)

    input_axes, output_axes = window_axes(d, d.partition, window, geometry)
    needs = _with_spatial_axes(d, input_axes)
    result = _with_spatial_axes(d, output_axes)
    x = redistribute(d.local, d._layout, needs, "max_pool")

    # The redistribution has padded with zeros, which must become minus infinity.
    strides, margins, dilations = geometry
    for k, (size, margin, step) in enumerate(zip(window, margins, dilations, strict=True), 2):
        if margin > (size - 1) * step:
            raise ValueError(f"With padding {margin}, a window of {size} lies wholly in it.")
        if margin:
            at = _on_axis(needs.indices(k), k, d.ndim)
            x = pt.switch((at >= 0) & (at < d.shape[k]), x, np.array(-np.inf, x.dtype))
    y = pool.max_pool(x, window, stride=strides, dilation=dilations)
    return DistributedTensor(y, result)


def average_pool(
    d: DistributedTensor, window: Any, *, stride: Any = None, padding: Any = 0
) -> DistributedTensor:
    """Return the mean of each window, on the same grid as ``d``.

    Parameters
    ----------
    d : distributed tensor of (batch, channels, space…)
    window, stride, padding : int, or one for each spatial axis
        By default the stride equals the window. The padding is zeros, which count in the mean.

    Examples
    --------
    >>> from platoon_ops import parallel as par
    >>> d = par.split(np.array([[[1.0, 3.0, 2.0, 8.0, 5.0, 4.0]]]), par.Partition((1, 1, 2)))
    >>> par.assemble(par.average_pool(d, 2)).eval()
    array([[[2. , 5. , 4.5]]])
    """
    d = as_distributed_images(d, "average_pool")
    window = windows.per_axis(window, d, "window", 1)
    geometry = windows.window_geometry(d, window if stride is None else stride, padding, 1)

    input_axes, output_axes = window_axes(d, d.partition, window, geometry)
    needs = _with_spatial_axes(d, input_axes)
    result = _with_spatial_axes(d, output_axes)
    x = redistribute(d.local, d._layout, needs, "average_pool")
    return DistributedTensor(pool.average_pool(x, window, stride=geometry[0]), result)


def upsample(
    d: DistributedTensor,
    size: Any = None,
    *,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool = False,
) -> DistributedTensor:
    """Resample the spatial axes to other lengths, on the same grid as ``d``.

    Parameters
    ----------
    d : distributed tensor of (batch, channels, space…)
    size, scale_factor : number, or one for each spatial axis
        Give one of them. A factor makes the length ``floor(length * factor)``.
    mode : {"nearest", "linear"}
        How to interpolate.
    align_corners : bool
        For "linear" only. If true, the centres of the first and last entries of the input and the
        output line up. Otherwise their outer edges do.

    Examples
    --------
    >>> from platoon_ops import parallel as par
    >>> d = par.split(np.array([[[0.0, 4.0]]]), par.Partition((1, 1, 2)))
    >>> par.assemble(par.upsample(d, scale_factor=2)).eval()
    array([[[0., 0., 4., 4.]]])
    >>> par.assemble(par.upsample(d, 5, mode="linear", align_corners=True)).eval()
    array([[[0., 1., 2., 3., 4.]]])
    """
    d = as_distributed_images(d, "upsample")
    given = scale_factor if size is None else size
    if (size is None) == (scale_factor is None):
        raise ValueError("upsample needs one of size and scale_factor.")
    if mode not in ("nearest", "linear") or (align_corners and mode == "nearest"):
        raise ValueError(f"mode is 'linear', or without align_corners 'nearest', not {mode!r}.")
    values = list(given) if isinstance(given, Sequence | np.ndarray) else [given] * (d.ndim - 2)
    if len(values) != d.ndim - 2 or not all(
        isinstance(value, Variable) or 0 < value < math.inf for value in values
    ):
        raise ValueError(f"upsample needs {d.ndim - 2} positive number(s), not {given!r}.")
    if mode == "nearest":
        rule = _extents.NEAREST
    elif align_corners:
        rule = _extents.ALIGNED
    else:
        rule = _extents.LINEAR

    # Split the output evenly, and find the inputs that each rank's outputs are interpolated from.
    needs, results, sources = [], [], []
    for k, value in enumerate(values, 2):
        if size is None:
            scale = float(value)
            length = eval_or_apply(_extents.upsampled_length, d.shape[k], settings=(scale,))
        else:
            scale = 0.0  # This tells the kernel to use the ratio of the lengths.
            length = as_length(value, "size")
        axis = Axis.even(length, d.partition.shape[k])
        position = d._layout.position(k)
        extents, lower, upper, weights = eval_or_apply(
            _extents.samples, axis.extents, d.shape[k], position, settings=(rule, scale)
        )
        results.append(axis)
        needs.append(Axis(d.shape[k], extents))
        sources.append((lower, upper, weights))

    # Fetch those inputs, and interpolate along one axis after another.
    x = redistribute(d.local, d._layout, _with_spatial_axes(d, needs), "upsample")
    for k, (lower, upper, weights) in enumerate(sources, 2):
        if mode == "nearest":
            x = pt.take(x, lower, k)
        else:
            weights = _on_axis(weights, k, d.ndim).astype(x.dtype)
            x = pt.take(x, lower, k) * (1 - weights) + pt.take(x, upper, k) * weights
    return DistributedTensor(x, _with_spatial_axes(d, results))
