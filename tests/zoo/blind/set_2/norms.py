"""Layer, RMS and group normalisation."""

import torch
import torch.nn.functional as F

from .common import BF16, F16, F32, as_if_contiguous, kernel, randn, require, rows, tiles, wide, widen
from .entry import faulty, sound


def _moments(x):
    """Merge the mean and variance of column tiles by Chan's formula."""
    mean = squares = 0
    for j in tiles(x.shape[-1], 64):
        part, size = x[..., j], j.stop - j.start
        centre = part.mean(-1, keepdim=True)
        gap = centre - mean
        squares = squares + (part - centre).square().sum(-1, keepdim=True)
        if j.start:
            squares = squares + gap**2 * (j.start * size / j.stop)
        mean = mean + gap * (size / j.stop)
    return mean, squares / x.shape[-1]


def _column_sum(t):
    return torch.stack([part.sum(0) for part in rows(t).split(32)]).sum(0)


@kernel
class LayerNorm(torch.autograd.Function):
    def forward(ctx, x, weight, bias, eps, fault):
        require(x.numel() and weight.shape == bias.shape == x.shape[-1:], "shapes are empty or mismatched")
        h = wide(x)
        if fault == "one pass":
            mean = h.mean(-1, keepdim=True)
            variance = (h.square().mean(-1, keepdim=True) - mean**2).clamp(min=0)
        else:
            h = h - h.mean(-1, keepdim=True)
            mean, variance = _moments(h)
        rstd = (variance + eps).rsqrt()
        unit = (h - mean) * rstd
        ctx.save_for_backward(unit, rstd, weight)
        ctx.fault = fault
        return (unit * wide(weight) + wide(bias)).to(x.dtype)

    def backward(ctx, grad):
        unit, rstd, weight, grad = widen(*ctx.saved_tensors, grad)
        g = grad * weight
        dx = g - unit * (g * unit).mean(-1, keepdim=True)
        dx = dx - (grad if ctx.fault == "unweighted mean" else g).mean(-1, keepdim=True)
        return dx * rstd, _column_sum(grad * unit), _column_sum(grad)


def layer(fault):
    return lambda x, weight, bias, eps=1e-5: LayerNorm.apply(x, weight, bias, eps, fault)


def layer_reference(x, weight, bias, eps=1e-5):
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


def layer_example(dtype=F32, n=12, dim=96, shift=0.0):
    weight = randn(dim, dtype=dtype, scale=0.2, shift=1)
    return (randn(n, dim, dtype=dtype, shift=shift), weight, randn(dim, dtype=dtype)), {}


class PlainLayerNorm(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(1 + 0.2 * torch.randn(80, dtype=BF16))
        self.bias = torch.nn.Parameter(0.2 * torch.randn(80, dtype=BF16))

    def forward(self, x):
        return layer_reference(x, self.weight, self.bias)


class FusedLayerNorm(PlainLayerNorm):
    def forward(self, x):
        return LayerNorm.apply(x, self.weight, self.bias, 1e-5, None)


def module_example(dtype=BF16, n=10):
    return (randn(2, n, 80, dtype=dtype),), {}


def _rms_backward(x, weight, grad, eps):
    """Return the input gradient and each row's share of the weight gradient."""
    rstd = (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    unit, g = x * rstd, grad * weight
    return (g - unit * (g * unit).mean(-1, keepdim=True)) * rstd, grad * unit


@kernel
class RmsNorm(torch.autograd.Function):
    def forward(ctx, x, weight, eps, fault):
        require(x.numel() and weight.shape == x.shape[-1:], "shapes are empty or mismatched")
        ctx.save_for_backward(x, weight)
        ctx.eps, ctx.fault = eps, fault
        squares = wide(x * x) if fault == "half squares" else wide(x).square()
        return (wide(x) * (squares.mean(-1, keepdim=True) + eps).rsqrt() * wide(weight)).to(x.dtype)

    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        dx, shares = _rms_backward(*widen(x, weight, grad), ctx.eps)
        if ctx.fault != "half atomics":
            return dx, _column_sum(shares)
        dweight = torch.zeros_like(weight)
        for part in rows(shares).split(4):
            dweight += part.sum(0).to(weight.dtype)
        return dx, dweight


def rms(fault):
    return lambda x, weight, eps=1e-6: RmsNorm.apply(x, weight, eps, fault)


def rms_reference(x, weight, eps=1e-6):
    return F.rms_norm(x, x.shape[-1:], weight, eps)


def rms_example(dtype, n=8, dim=64, scale=1.0):
    return (randn(n, dim, dtype=dtype, scale=scale), randn(dim, dtype=dtype, scale=0.2, shift=1)), {}


@kernel
class AddRmsNorm(torch.autograd.Function):
    def forward(ctx, x, residual, weight, eps, fault):
        require(x.numel() and x.shape == residual.shape, "shapes are empty or mismatched")
        require(weight.shape == x.shape[-1:], "expected one weight a column")
        ctx.save_for_backward(x, residual, weight)
        ctx.eps, ctx.fault = eps, fault
        h = wide(x) + wide(residual)
        out = h * (h.square().mean(-1, keepdim=True) + eps).rsqrt() * wide(weight)
        return out.to(x.dtype), h.to(x.dtype)

    def backward(ctx, grad, grad_sum):
        x, residual, weight, grad, grad_sum = widen(*ctx.saved_tensors, grad, grad_sum)
        dh, shares = _rms_backward(x + residual, weight, grad, ctx.eps)
        return dh if ctx.fault == "skip path" else dh + grad_sum, dh + grad_sum, _column_sum(shares)


def add_rms(fault):
    return lambda x, residual, weight, eps=1e-6: AddRmsNorm.apply(x, residual, weight, eps, fault)


def add_rms_reference(x, residual, weight, eps=1e-6):
    return rms_reference(x + residual, weight, eps), x + residual


def add_rms_example(dtype, n=8, dim=64):
    (x, weight), _ = rms_example(dtype, n, dim)
    return (x, randn(n, dim, dtype=dtype), weight), {}


@kernel
class GroupNorm(torch.autograd.Function):
    def forward(ctx, x, weight, bias, groups, fault):
        require(x.ndim == 4 and x.numel(), "expected a non-empty (batch, channels, height, width)")
        require(weight.shape == bias.shape == x.shape[1:2], "expected one weight and bias a channel")
        require(groups > 0 and x.shape[1] % groups == 0, "groups must divide channels")
        h = wide(as_if_contiguous(x) if fault == "strides" else x).reshape(len(x), groups, -1)
        h = h - h.mean(-1, keepdim=True)
        mean, variance = _moments(h)
        rstd = (variance + 1e-5).rsqrt()
        unit = (h - mean) * rstd
        ctx.save_for_backward(unit, rstd, weight)
        return (unit.reshape(x.shape) * wide(weight)[:, None, None] + wide(bias)[:, None, None]).to(x.dtype)

    def backward(ctx, grad):
        unit, rstd, weight, grad = widen(*ctx.saved_tensors, grad)
        g = (grad * weight[:, None, None]).reshape(unit.shape)
        dx = (g - g.mean(-1, keepdim=True) - unit * (g * unit).mean(-1, keepdim=True)) * rstd
        return dx.reshape(grad.shape), (grad * unit.reshape(grad.shape)).sum((0, 2, 3)), grad.sum((0, 2, 3))


def group(fault):
    return lambda x, weight, bias, groups: GroupNorm.apply(x, weight, bias, groups, fault)


def group_reference(x, weight, bias, groups):
    h = x.reshape(len(x), groups, -1)
    h = (h - h.mean(-1, keepdim=True)) / (h.var(-1, correction=0, keepdim=True) + 1e-5).sqrt()
    return h.reshape(x.shape) * weight[:, None, None] + bias[:, None, None]


def group_example(dtype=F32, n=6):
    return (randn(2, 8, n, 5, dtype=dtype), randn(8, dtype=dtype), randn(8, dtype=dtype)), {"groups": 2}


ENTRIES = [
    faulty(
        "layer_norm_unweighted_mean",
        "Backward centres with the mean of the output gradient before it is weighted.",
        layer,
        "unweighted mean",
        layer_reference,
        layer_example,
    ),
    faulty(
        "add_rms_norm_skip_path",
        "The gradient of the returned sum reaches the residual but not x.",
        add_rms,
        "skip path",
        add_rms_reference,
        add_rms_example,
        dtype=BF16,
    ),
    faulty(
        "layer_norm_one_pass",
        "The variance is E[x^2] - E[x]^2, which cancels when the mean is large.",
        layer,
        "one pass",
        layer_reference,
        layer_example,
    ),
    faulty(
        "rms_norm_half_atomics",
        "The weight gradient is accumulated in bfloat16, which drifts over many rows.",
        rms,
        "half atomics",
        rms_reference,
        rms_example,
        dtype=BF16,
    ),
    faulty(
        "rms_norm_half_squares",
        "Forward squares in float16, which overflows for activations above 256.",
        rms,
        "half squares",
        rms_reference,
        rms_example,
        dtype=F16,
    ),
    faulty(
        "group_norm_strides",
        "The input is read as contiguous, even when it is channels-last.",
        group,
        "strides",
        group_reference,
        group_example,
    ),
    sound(
        "layer_norm_merged",
        "Moments of centred tiles are merged stably.",
        layer,
        layer_reference,
        layer_example,
        dim=150,
    ),
    sound(
        "layer_norm_module",
        "Parameters are stored in bfloat16 and all arithmetic is float32.",
        lambda _: FusedLayerNorm(),
        PlainLayerNorm,
        module_example,
    ),
    sound(
        "rms_norm_split",
        "The weight gradient is a two-stage float32 sum.",
        rms,
        rms_reference,
        rms_example,
        dtype=BF16,
        n=40,
    ),
    sound(
        "add_rms_norm",
        "The sum is recomputed in float32 and both outputs' gradients reach both inputs.",
        add_rms,
        add_rms_reference,
        add_rms_example,
        dtype=F16,
    ),
    sound(
        "group_norm_merged",
        "Any layout is gathered by its strides before tile moments are merged.",
        group,
        group_reference,
        group_example,
    ),
]
