"""Convolutions, pooling and resampling."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from harness.backends.array_ops.arguments import Bindings, Sizes, Tensor, in_float32, per_channel, require
from harness.backends.array_ops.windows import batched, conv_geometry, each_axis, transposed_geometry

_RANK_OF_MODE = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}


def _biased(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + per_channel(bias, y)


def _both_sides(padding: Sizes, rank: int) -> list[tuple[int, int]]:
    widths = each_axis(padding, rank)
    require(min(widths) >= 0, f"the padding is {padding}")
    return [(width, width) for width in widths]


def conv(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, groups: int = 1, **geometry: Any
) -> Tensor:
    strides, padding, gaps = conv_geometry(x.ndim - 2, **geometry)
    edges = padding.upper() if isinstance(padding, str) else _both_sides(padding, x.ndim - 2)
    y = lax.conv_general_dilated(x, weight, strides, edges, rhs_dilation=gaps, feature_group_count=groups)
    return _biased(y, bias)


def conv_transpose(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, groups: int = 1, **geometry: Any
) -> Tensor:
    """A convolution of the spread-out input. `lax.conv_transpose` is the same call, without groups."""
    rank = x.ndim - 2
    strides, pads, gaps, extras = transposed_geometry(rank, **geometry)
    inputs, outputs, *kernel = weight.shape
    reaches = [gap * (width - 1) - pad for gap, width, pad in zip(gaps, kernel, pads)]
    filters = weight.reshape(groups, inputs // groups, outputs, *kernel).swapaxes(1, 2)
    filters = jnp.flip(lax.collapse(filters, 0, 2), range(2, x.ndim))
    edges = [(reach, reach + extra) for reach, extra in zip(reaches, extras)]
    y = lax.conv_general_dilated(x, filters, [1] * rank, edges, strides, gaps, feature_group_count=groups)
    return _biased(y, bias)


def unfold(
    x: Tensor, *, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
) -> Tensor:
    kernel, strides, gaps = (each_axis(sizes, 2) for sizes in (kernel_size, stride, dilation))
    patches = lax.conv_general_dilated_patches(x, kernel, strides, _both_sides(padding, 2), rhs_dilation=gaps)
    return lax.collapse(patches, 2, 4)


def _windows(
    x: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> dict[str, Any]:
    """The arguments of `lax.reduce_window`. Ceil mode is more padding at the far end."""
    rank = x.ndim - 2
    kernel, strides, gaps = (each_axis(n, rank) for n in (kernel_size, stride or kernel_size, dilation))
    edges = []
    for size, width, step, gap, (pad, _) in zip(
        x.shape[2:], kernel, strides, gaps, _both_sides(padding, rank)
    ):
        require(2 * pad <= width, "the padding is more than half of the kernel")
        room = size + 2 * pad - gap * (width - 1) - 1
        extra = -room % step if ceil_mode else 0
        edges.append((pad, pad + (extra if room + extra < size + pad else 0)))
    return {
        "window_dimensions": (1, 1, *kernel),
        "window_strides": (1, 1, *strides),
        "padding": ((0, 0), (0, 0), *edges),
        "window_dilation": (1, 1, *gaps),
    }


def max_pool(x: Tensor, *, return_indices: bool = False, **geometry: Any) -> Tensor:
    if return_indices:
        raise NotImplementedError("lax.reduce_window gives no indices")
    return lax.reduce_window(x, -np.inf, lax.max, **_windows(x, **geometry))


def avg_pool(
    x: Tensor, *, count_include_pad: bool = True, divisor_override: int | None = None, **geometry: Any
) -> Tensor:
    require(divisor_override != 0, "divisor_override is zero")
    windows = _windows(x, **geometry)
    sums = lax.reduce_window(x, 0.0, lax.add, **windows)
    if divisor_override:
        return sums / divisor_override
    counted = jnp.ones((1, 1, *x.shape[2:]), x.dtype)
    if count_include_pad:
        counted = jnp.pad(counted, [(low, low) for low, _ in windows["padding"]], constant_values=1)
        windows["padding"] = [(0, high - low) for low, high in windows["padding"]]
    return sums / lax.reduce_window(counted, 0.0, lax.add, **windows)


def interpolate(
    x: Tensor,
    *,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    rank = x.ndim - 2
    require((size is None) != (scale_factor is None), "give either size or scale_factor")
    require(_RANK_OF_MODE.get(mode, rank) == rank, f"mode {mode!r} does not fit shape {x.shape}")
    require(mode in _RANK_OF_MODE or align_corners is None, f"mode {mode!r} takes no align_corners")
    require(not antialias or _RANK_OF_MODE.get(mode) == 2, f"mode {mode!r} takes no antialias")
    source = np.array(x.shape[2:])
    counts = each_axis(size or [math.floor(n) for n in source * each_axis(scale_factor, rank)], rank)
    require(min(counts) > 0, "the output would be empty")
    shape, by_size = (*x.shape[:2], *counts), scale_factor is None or recompute_scale_factor
    if mode == "nearest-exact" and by_size:
        return jax.image.resize(x, shape, "nearest")
    # JAX's cubic kernel is the one that PyTorch uses only when it antialiases.
    if mode not in _RANK_OF_MODE or (mode == "bicubic" and not antialias):
        raise NotImplementedError(f"jax.image has no counterpart of mode {mode!r} with these arguments")
    method = "cubic" if mode == "bicubic" else "linear"
    if by_size and not align_corners:
        return jax.image.resize(x, shape, method, antialias)
    if align_corners and min(*counts, *source) == 1:
        raise NotImplementedError("jax.image cannot align the corners of a single pixel")
    scales = (
        (np.array(counts) - 1) / (source - 1) if align_corners else np.array(each_axis(scale_factor, rank))
    )
    shifts = (1 - scales) / 2 if align_corners else np.zeros(rank)
    placement = (jnp.asarray(factors, float) for factors in (scales, shifts))
    resized = jax.image.scale_and_translate(x, shape, range(2, x.ndim), *placement, method, antialias)
    return resized.astype(x.dtype)


_OF_EVERY_RANK: Bindings = {
    "avg_pool": in_float32(avg_pool),
    "conv": conv,
    "conv_transpose": conv_transpose,
    "max_pool": max_pool,
}

OPS: Bindings = {
    **{
        f"{name}{rank}d": batched(binding, rank)
        for name, binding in _OF_EVERY_RANK.items()
        for rank in (1, 2, 3)
    },
    "interpolate": interpolate,
    "unfold": batched(unfold, 2),
}
