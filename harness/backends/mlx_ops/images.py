"""Convolutions and pooling. MLX has its channels last."""

from typing import Any

import mlx.core as mx
from mlx import nn

from harness.backends.mlx_ops._arguments import Binding, Bindings, Sizes, Tensor, each_axis, lacking, require


def _channels_last(binding: Binding, rank: int) -> Binding:
    """`binding` for [batch, ..., channels], extended to channels first, with or without a batch."""

    def either(x: Tensor, *args: Any, **options: Any) -> Tensor:
        require(x.ndim in (rank + 1, rank + 2), f"shape {x.shape} does not have {rank} spatial axes")
        y = binding(mx.moveaxis(x if x.ndim == rank + 2 else x[None], 1, -1), *args, **options)
        require(all(y.shape[1:-1]), "the kernel does not fit the padded input")
        return mx.moveaxis(y, -1, 1) if x.ndim == rank + 2 else mx.moveaxis(y[0], -1, 0)

    return either


def _biased(y: Tensor, bias: Tensor | None) -> Tensor:
    require(bias is None or bias.shape == y.shape[-1:], "the bias does not fit the channels")
    return y if bias is None else y + bias


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    rank = x.ndim - 2
    strides, gaps = each_axis(stride, rank), each_axis(dilation, rank)
    if padding == "same":
        require(max(strides) == 1, "padding 'same' needs a stride of 1")
        totals = [gap * (width - 1) for gap, width in zip(gaps, weight.shape[2:])]
        edges = [each // 2 for each in totals], [each - each // 2 for each in totals]
    else:
        edges = (list(each_axis(0 if padding == "valid" else padding, rank)),) * 2
    y = mx.conv_general(x, mx.moveaxis(weight, 1, -1), strides, edges, gaps, groups=groups)
    return _biased(y, bias)


def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    rank = x.ndim - 2
    strides, pads, gaps, extras = (
        each_axis(each, rank) for each in (stride, padding, dilation, output_padding)
    )
    require(min(pads) >= 0, f"the padding is {padding}")
    require(all(extra < max(pair) for extra, *pair in zip(extras, strides, gaps)), "too much output_padding")
    inputs, outputs, *kernel = weight.shape
    filters = mx.moveaxis(weight.reshape(groups, inputs // groups, outputs, *kernel), 1, -1).flatten(0, 1)
    sizes = [each if rank > 1 else each[0] for each in (strides, pads, gaps, extras)]
    return _biased(getattr(mx, f"conv_transpose{rank}d")(x, filters, *sizes, groups), bias)


def _pooled(kind: str, x: Tensor, kernel_size: Sizes, stride: Sizes | None, padding: Sizes) -> Tensor:
    rank = x.ndim - 2
    kernel, strides, pads = (each_axis(each, rank) for each in (kernel_size, stride or kernel_size, padding))
    require(all(0 <= 2 * pad <= width for pad, width in zip(pads, kernel)), "the padding does not fit")
    return getattr(nn, f"{kind}Pool{rank}d")(kernel, strides, pads)(x)


def max_pool(
    x: Tensor,
    *,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    dilated = set(each_axis(dilation, x.ndim - 2)) != {1}
    lacking(dilated or ceil_mode or return_indices, "pooling with dilation, ceil mode or indices")
    return _pooled("Max", x, kernel_size, stride, padding)


def avg_pool(
    x: Tensor,
    *,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    other_divisor = divisor_override is not None or not count_include_pad
    lacking(ceil_mode or other_divisor, "pooling with ceil mode or another divisor")
    return _pooled("Avg", x, kernel_size, stride, padding)


_OF_EVERY_RANK: Bindings = {
    "avg_pool": avg_pool,
    "conv": conv,
    "conv_transpose": conv_transpose,
    "max_pool": max_pool,
}

OPS: Bindings = {
    f"{name}{rank}d": _channels_last(each, rank)
    for name, each in _OF_EVERY_RANK.items()
    for rank in (1, 2, 3)
}
