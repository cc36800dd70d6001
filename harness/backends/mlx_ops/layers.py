"""Normalisation and attention, on `mx.fast` and the layers of `mlx.nn`."""

import math
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
from mlx import nn

from harness.backends.array_ops.arguments import Bindings, Tensor, per_channel, require
from harness.backends.array_ops.layers import attention, normalized_axes
from harness.backends.mlx_ops._arguments import lacking


def _rows(x: Tensor, normalized_shape: Sequence[int], *parameters: Tensor | None) -> list[Tensor | None]:
    """The input and its parameters, with the normalised axes merged into one."""
    first = normalized_axes(x, normalized_shape, *parameters)[0]
    return [None if tensor is None else tensor.flatten(first) for tensor in (x, *parameters)]


def layer_norm(
    x: Tensor,
    *,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    return mx.fast.layer_norm(*_rows(x, normalized_shape, weight, bias), eps).reshape(x.shape)


def rms_norm(
    x: Tensor, *, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    eps = mx.finfo(x.dtype).eps if eps is None else eps
    return mx.fast.rms_norm(*_rows(x, normalized_shape, weight), eps).reshape(x.shape)


def _channels_first(
    layer: nn.Module, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    rows = mx.moveaxis(x, 1, -1).reshape(len(x), math.prod(x.shape[2:]), x.shape[1])
    y = mx.moveaxis(layer(rows), -1, 1).reshape(x.shape)
    y = y if weight is None else y * per_channel(weight, x)
    return y if bias is None else y + per_channel(bias, x)


def group_norm(
    x: Tensor, *, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    layer = nn.GroupNorm(num_groups, x.shape[1], eps, affine=False, pytorch_compatible=True)
    return _channels_first(layer, x, weight, bias)


def batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    *affine: Tensor | None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    layer = nn.BatchNorm(x.shape[1], eps, affine=False, track_running_stats=not training).train(training)
    if training:
        require(x.size != x.shape[1], "there is only one value per channel")
    else:
        require(running_mean is not None and running_var is not None, "the running statistics are needed")
        layer.running_mean, layer.running_var = (
            per_channel(statistic, x).flatten() for statistic in (running_mean, running_var)
        )
    return _channels_first(layer, x, *affine)


def instance_norm(
    x: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    *affine: Tensor | None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if not use_input_stats:
        return batch_norm(x, running_mean, running_var, *affine, eps=eps)
    require(math.prod(x.shape[2:]) != 1, "there is only one value per channel")
    return _channels_first(nn.InstanceNorm(x.shape[1], eps), x, *affine)


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Any, is_causal: bool, scale: Any) -> Tensor:
    lacking(is_causal and mask is not None, "attention with two masks")
    mask = "causal" if is_causal else mask
    scale = 1 / math.sqrt(max(query.shape[-1], 1)) if scale is None else scale
    return mx.fast.scaled_dot_product_attention(query, key, value, scale=scale, mask=mask)


OPS: Bindings = {
    "batch_norm": batch_norm,
    "group_norm": group_norm,
    "instance_norm": instance_norm,
    "layer_norm": layer_norm,
    "rms_norm": rms_norm,
    "scaled_dot_product_attention": attention(mx, mx.stop_gradient, _attend),
}
