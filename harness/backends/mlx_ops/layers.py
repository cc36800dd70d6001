"""Normalisation and attention, on `mx.fast` and the layers of `mlx.nn`."""

import math
from collections.abc import Sequence

import mlx.core as mx
from mlx import nn

from harness.backends.mlx_ops._arguments import Bindings, Tensor, lacking, per_channel, require


def _rows(x: Tensor, normalized_shape: Sequence[int], *parameters: Tensor | None) -> list[Tensor | None]:
    """The input and its parameters, with the normalised axes merged into one."""
    shape = tuple(normalized_shape)
    given = [x.shape[-len(shape) :], *(each.shape for each in parameters if each is not None)]
    require(shape and set(given) == {shape}, f"the shapes {given} are not all normalized_shape {shape}")
    return [None if each is None else each.flatten(-len(shape)) for each in (x, *parameters)]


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


def _channels_first(layer: nn.Module, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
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
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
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
            per_channel(each, x).flatten() for each in (running_mean, running_var)
        )
    return _channels_first(layer, x, weight, bias)


def instance_norm(
    x: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if not use_input_stats:
        return batch_norm(x, running_mean, running_var, weight, bias, eps=eps)
    require(math.prod(x.shape[2:]) != 1, "there is only one value per channel")
    return _channels_first(nn.InstanceNorm(x.shape[1], eps), x, weight, bias)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    lacking(is_causal and attn_mask is not None, "attention with two masks")
    # Everything before [length, width], and before the heads too if they are grouped, broadcasts.
    own = 3 if enable_gqa else 2
    leading = mx.broadcast_shapes(*(each.shape[:-own] for each in (query, key, value)))
    query, key, value = (mx.broadcast_to(each, leading + each.shape[-own:]) for each in (query, key, value))
    mask, seeing = "causal" if is_causal else None, mx.array(True)
    if attn_mask is not None:
        full = mx.broadcast_to(attn_mask, (*query.shape[:-1], key.shape[-2]))
        # A softmax over no keys is undefined. PyTorch's convention is a row of zeros.
        seeing = mx.stop_gradient(full if full.dtype == mx.bool_ else full != -mx.inf).any(-1, keepdims=True)
        mask = _four_axes(mx.where(seeing, full, False))
    scale = 1 / math.sqrt(max(query.shape[-1], 1)) if scale is None else scale
    attended = mx.fast.scaled_dot_product_attention(
        *map(_four_axes, (query, key, value)), scale=scale, mask=mask
    )
    return mx.where(seeing, attended.reshape(*query.shape[:-1], value.shape[-1]), 0)


def _four_axes(x: Tensor) -> Tensor:
    """[batch, heads, length, width]"""
    return x.reshape(math.prod(x.shape[:-3]), *(1, *x.shape)[-3:])


OPS: Bindings = {
    each.__name__: each
    for each in (batch_norm, group_norm, instance_norm, layer_norm, rms_norm, scaled_dot_product_attention)
}
