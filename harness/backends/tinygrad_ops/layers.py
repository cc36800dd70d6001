"""Convolutions, pooling, norms, attention and losses."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from tinygrad import Context, Tensor, nn

from harness.backends.array_ops.arguments import Binding, Bindings, Sizes
from harness.backends.array_ops.layers import normalized_axes
from harness.backends.array_ops.windows import each_axis
from harness.backends.tinygrad_ops._arguments import lacking


def _holding(layer: Any, **tensors: Any) -> Any:
    vars(layer).update(tensors)
    return layer


def _affine(layer: Any, weight: Any, bias: Any) -> Any:
    """A norm of `tinygrad.nn` uses both of these, or neither."""
    if weight is not None or bias is not None:
        weight = bias.ones_like() if weight is None else weight
        bias = weight.zeros_like() if bias is None else bias
    return _holding(layer, weight=weight, bias=bias)


def _spatial(function: Binding, rank: int) -> Binding:
    """tinygrad's "2d" ops take any number of axes. They want a batch, and an entry for each axis."""

    def binding(x: Any, *tensors: Any, **options: Any) -> Any:
        for name in options.keys() & {"kernel_size", "stride", "padding", "output_padding", "dilation"}:
            if options[name] and not isinstance(options[name], str):
                options[name] = each_axis(options[name], rank)
        if x.ndim == rank + 2:
            return function(x, *tensors, **options)
        result = function(x.unsqueeze(0), *tensors, **options)
        return [y.squeeze(0) for y in result] if isinstance(result, tuple) else result.squeeze(0)

    return binding


def conv(x: Any, weight: Any, bias: Any = None, **options: Any) -> Any:
    """Through the layer, as only that knows the padding "same"."""
    if options.get("padding") == "valid":
        del options["padding"]
    if set(options.get("stride", ())) == {1}:
        del options["stride"]
    layer = nn.Conv2d(x.shape[1], weight.shape[0], weight.shape[2:], **options)
    return _holding(layer, weight=weight, bias=bias)(x)


def _pool(
    function: Binding, x: Any, *, stride: Any = None, divisor_override: Any = None, **options: Any
) -> Any:
    lacking(divisor_override is not None, "other divisor for an average")
    return function(x, stride=stride or None, **options)


def interpolate(
    x: Any,
    *,
    size: Sizes | None = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    lacking(antialias or mode in ("bicubic", "area"), "bicubic, area or antialiased interpolation")
    if size is None:
        exact = [old * factor for old, factor in zip(x.shape[2:], each_axis(scale_factor, x.ndim - 2))]
        size = [int(new) for new in exact]
        lacking(size != exact and not recompute_scale_factor, "scale other than the ratio of the sizes")
    mode = "linear" if mode.endswith("linear") else mode
    return x.interpolate(each_axis(size, x.ndim - 2), mode, bool(align_corners))


def batch_norm(
    x: Any,
    mean: Any,
    var: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    training: bool = False,
    **options: Any,
) -> Any:
    layer = nn.BatchNorm(x.shape[1], track_running_stats=not training, **options)
    with Context(TRAINING=training):
        return _holding(layer, running_mean=mean, running_var=var, weight=weight, bias=bias)(x)


def instance_norm(
    x: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    *,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    lacking(not use_input_stats, "instance norm by running statistics")
    return _affine(nn.InstanceNorm(x.shape[1], eps), weight, bias)(x)


def group_norm(x: Any, *, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    return _affine(nn.GroupNorm(num_groups, x.shape[1], eps), weight, bias)(x)


def layer_norm(
    x: Any, *, normalized_shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    return _affine(nn.LayerNorm(tuple(normalized_shape), eps), weight, bias)(x)


def rms_norm(x: Any, *, normalized_shape: Sequence[int], weight: Any = None, eps: float | None = None) -> Any:
    rows = x.flatten(normalized_axes(x, normalized_shape, weight)[0])
    layer = nn.RMSNorm(rows.shape[-1], math.ulp(1.0) if eps is None else eps)
    return _holding(layer, weight=None if weight is None else weight.flatten())(rows).reshape(x.shape)


def embedding(
    x: Any, weight: Any, *, padding_idx: int | None = None, scale_grad_by_freq: bool = False
) -> Any:
    lacking(padding_idx is not None or scale_grad_by_freq, "lookup that changes its gradient")
    return _holding(nn.Embedding(*weight.shape), weight=weight)(x)


def lstm_cell(x: Any, hx: Any, w_ih: Any, w_hh: Any, b_ih: Any = None, b_hh: Any = None) -> Any:
    layer = nn.LSTMCell(w_ih.shape[1], w_hh.shape[1])
    return _holding(layer, weight_ih=w_ih, weight_hh=w_hh, bias_ih=b_ih, bias_hh=b_hh)(x, hx)


def attention(
    query: Any, key: Any, value: Any, attn_mask: Any = None, *, scale: Any = None, **options: Any
) -> Any:
    lacking(scale is not None, "other scale for attention")
    if attn_mask is not None:
        seen = attn_mask != -math.inf if attn_mask.is_floating_point() else attn_mask
        # A softmax over no keys is undefined. PyTorch's convention is a row of zeros.
        lacking(not seen.numpy().any(-1).all(), "result for a query that sees no key")
    return query.scaled_dot_product_attention(key, value, attn_mask, **options)


def cross_entropy(
    x: Any, target: Any, weight: Any = None, *, ignore_index: int = -100, **options: Any
) -> Any:
    lacking(weight is not None, "class weights for cross_entropy")
    if target.is_floating_point() or ignore_index not in target.numpy():
        return x.cross_entropy(target, **options)
    lacking(ignore_index == -1, "way to ignore the label -1")
    rows = x.permute(0, *range(2, x.ndim), 1) if x.ndim > 2 else x
    return rows.sparse_categorical_crossentropy(target, ignore_index, **options)


def nll_loss(x: Any, target: Any, weight: Any = None, *, ignore_index: int = -100, **options: Any) -> Any:
    lacking(x.ndim == 1, "nll_loss without a batch")
    return x.nll_loss(target, weight, ignore_index, **options)


def _unweighted(loss: Binding, x: Any, target: Any, weight: Any = None, **options: Any) -> Any:
    lacking(weight is not None, "weights for a binary cross-entropy")
    return loss(x, target, **options)


_SPATIAL: Bindings = {
    "avg_pool": partial(_pool, Tensor.avg_pool2d),
    "conv": conv,
    "conv_transpose": Tensor.conv_transpose2d,
    "max_pool": partial(_pool, Tensor.max_pool2d),
}

OPS: Bindings = {
    **{f"{name}{rank}d": _spatial(own, rank) for name, own in _SPATIAL.items() for rank in (1, 2, 3)},
    "batch_norm": batch_norm,
    "binary_cross_entropy": partial(_unweighted, Tensor.binary_crossentropy),
    "binary_cross_entropy_with_logits": partial(_unweighted, Tensor.binary_crossentropy_logits),
    "cross_entropy": cross_entropy,
    "embedding": embedding,
    "group_norm": group_norm,
    "instance_norm": instance_norm,
    "interpolate": interpolate,
    "layer_norm": layer_norm,
    # Given a vector for a weight, `Tensor.linear` scales by it.
    "linear": lambda x, weight, bias=None: x.linear(weight.T, bias) if weight.ndim > 1 else x.dot(weight),
    "lstm_cell": lstm_cell,
    "nll_loss": nll_loss,
    "rms_norm": rms_norm,
    "scaled_dot_product_attention": attention,
}
