"""Convolutions and pooling. MLX has its channels last."""

from typing import Any

import mlx.core as mx
from mlx import nn

from harness.backends.array_ops.arguments import Binding, Bindings, Sizes, Tensor, require
from harness.backends.array_ops.windows import batched, conv_geometry, each_axis, transposed_geometry
from harness.backends.mlx_ops._arguments import lacking


def _channels_last(binding: Binding) -> Binding:
    """`binding` for [batch, ..., channels], made to take and give [batch, channels, ...]."""
    return lambda x, *args, **options: mx.moveaxis(binding(mx.moveaxis(x, 1, -1), *args, **options), -1, 1)


def _biased(y: Tensor, bias: Tensor | None) -> Tensor:
    require(bias is None or bias.shape == y.shape[-1:], "the bias does not fit the channels")
    return y if bias is None else y + bias


def conv(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, groups: int = 1, **geometry: Any
) -> Tensor:
    rank = x.ndim - 2
    strides, padding, gaps = conv_geometry(rank, **geometry)
    if padding == "same":
        totals = [gap * (width - 1) for gap, width in zip(gaps, weight.shape[2:])]
        edges = [total // 2 for total in totals], [total - total // 2 for total in totals]
    else:
        edges = (list(each_axis(0 if padding == "valid" else padding, rank)),) * 2
    y = mx.conv_general(x, mx.moveaxis(weight, 1, -1), strides, edges, gaps, groups=groups)
    return _biased(y, bias)


def conv_transpose(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, groups: int = 1, **geometry: Any
) -> Tensor:
    rank = x.ndim - 2
    inputs, outputs, *kernel = weight.shape
    filters = mx.moveaxis(weight.reshape(groups, inputs // groups, outputs, *kernel), 1, -1).flatten(0, 1)
    sizes = [by_axis if rank > 1 else by_axis[0] for by_axis in transposed_geometry(rank, **geometry)]
    return _biased(getattr(mx, f"conv_transpose{rank}d")(x, filters, *sizes, groups), bias)


def _pooled(
    kind: str, x: Tensor, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0
) -> Tensor:
    rank = x.ndim - 2
    kernel, strides, pads = (each_axis(n, rank) for n in (kernel_size, stride or kernel_size, padding))
    require(all(0 <= 2 * pad <= width for pad, width in zip(pads, kernel)), "the padding does not fit")
    return getattr(nn, f"{kind}Pool{rank}d")(kernel, strides, pads)(x)


def max_pool(
    x: Tensor, *, dilation: Sizes = 1, ceil_mode: bool = False, return_indices: bool = False, **window: Any
) -> Tensor:
    dilated = set(each_axis(dilation, x.ndim - 2)) != {1}
    lacking(dilated or ceil_mode or return_indices, "pooling with dilation, ceil mode or indices")
    return _pooled("Max", x, **window)


def avg_pool(
    x: Tensor,
    *,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    **window: Any,
) -> Tensor:
    other_divisor = divisor_override is not None or not count_include_pad
    lacking(ceil_mode or other_divisor, "pooling with ceil mode or another divisor")
    return _pooled("Avg", x, **window)


_OF_EVERY_RANK: Bindings = {
    "avg_pool": avg_pool,
    "conv": conv,
    "conv_transpose": conv_transpose,
    "max_pool": max_pool,
}

OPS: Bindings = {
    f"{name}{rank}d": batched(_channels_last(binding), rank)
    for name, binding in _OF_EVERY_RANK.items()
    for rank in (1, 2, 3)
}
