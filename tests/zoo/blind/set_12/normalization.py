"""Normalization layers and running statistics."""

import torch
import torch.nn.functional as F
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from .entry import faulty, sound
from .helpers import randn, require, require_full_precision, uniform, widen


def _standardize(x, dims, eps):
    centred = x - x.mean(dims, keepdim=True)
    rstd = (centred.square().mean(dims, keepdim=True) + eps).rsqrt()
    return centred * rstd, rstd


def _standardize_vjp(grad, unit, rstd, dims):
    return rstd * (grad - grad.mean(dims, keepdim=True) - unit * (grad * unit).mean(dims, keepdim=True))


@sound("Layer norm recomputes its two-pass statistics in the backward.")
def layer_norm():
    class LayerNorm(Function):
        @staticmethod
        def forward(ctx, x, weight, bias):
            require(weight.shape == bias.shape == x.shape[-1:], "expected a weight and bias per feature")
            ctx.save_for_backward(x, weight)
            return (_standardize(widen(x), -1, 1e-5)[0] * weight + bias).to(x.dtype)

        @staticmethod
        def backward(ctx, grad):
            x, weight = ctx.saved_tensors
            grad, (unit, rstd) = widen(grad), _standardize(widen(x), -1, 1e-5)
            dx = _standardize_vjp(grad * weight, unit, rstd, -1)
            return dx, (grad * unit).sum_to_size(weight.shape), grad.sum_to_size(weight.shape)

    def reference(x, weight, bias):
        return F.layer_norm(x, x.shape[-1:], weight, bias)

    return LayerNorm.apply, reference, (randn(2, 5, 16), randn(16), randn(16)), {}


@faulty("Instance norm takes the variance as E[x^2] - E[x]^2, which cancels when the mean is large.")
def one_pass_instance_norm():
    def candidate(x):
        mean = x.mean((2, 3), keepdim=True)
        variance = (x * x).mean((2, 3), keepdim=True) - mean * mean
        return (x - mean) * (variance.clamp_min(0) + 1e-5).rsqrt()

    return candidate, lambda x: F.instance_norm(x), (randn(2, 3, 6, 6),), {}


@sound("A fused residual add and RMS norm returns both results and adds their gradients.")
def residual_rms_norm():
    class AddNorm(Function):
        @staticmethod
        def forward(ctx, x, residual, weight):
            require_full_precision(x, residual, weight)
            h = x + residual
            require(weight.shape == h.shape[-1:], "expected one weight per feature")
            ctx.save_for_backward(h, weight)
            return h * (h.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight, h

        @staticmethod
        def backward(ctx, grad, grad_h):
            h, weight = ctx.saved_tensors
            rstd = (h.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
            unit, g = h * rstd, grad * weight
            dh = rstd * (g - unit * (g * unit).mean(-1, keepdim=True)) + grad_h
            return dh, dh, (grad * unit).sum_to_size(weight.shape)

    def reference(x, residual, weight):
        return F.rms_norm(x + residual, weight.shape, weight, 1e-6), x + residual

    return AddNorm.apply, reference, (randn(6, 16), randn(6, 16), randn(16)), {}


@faulty("RMS norm splits its weight gradient over at most 32 workers and drops the leftover rows.")
def split_rms_norm():
    class RmsNorm(Function):
        @staticmethod
        def forward(ctx, x, weight):
            rstd = (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
            ctx.save_for_backward(x * rstd, rstd, weight)
            return x * rstd * weight

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            unit, rstd, weight = ctx.saved_tensors
            g, rows = grad * weight, (grad * unit).reshape(-1, len(weight))
            workers = min(32, len(rows))
            share = len(rows) // workers
            dweight = sum(rows[i * share : (i + 1) * share].sum(0) for i in range(workers))
            return rstd * (g - unit * (g * unit).mean(-1, keepdim=True)), dweight

    return (
        RmsNorm.apply,
        lambda x, weight: F.rms_norm(x, weight.shape, weight, 1e-6),
        (randn(8, 32), randn(32)),
        {},
    )


@sound("Group norm works on a flattened view of each group.")
def group_norm():
    class GroupNorm(Function):
        @staticmethod
        def forward(ctx, x, groups):
            require(x.numel() > 0 and x.shape[1] % groups == 0, "channels must form equal, nonempty groups")
            ctx.save_for_backward(x)
            ctx.shape = (len(x), groups, -1)
            return _standardize(widen(x).reshape(ctx.shape), -1, 1e-5)[0].reshape(x.shape).to(x.dtype).clone()

        @staticmethod
        def backward(ctx, grad):
            unit, rstd = _standardize(widen(ctx.saved_tensors[0]).reshape(ctx.shape), -1, 1e-5)
            return _standardize_vjp(widen(grad).reshape(ctx.shape), unit, rstd, -1).reshape(grad.shape), None

    def reference(x, groups):
        grouped = x.reshape(len(x), groups, -1)
        return F.layer_norm(grouped, grouped.shape[-1:]).reshape(x.shape)

    return GroupNorm.apply, reference, (randn(2, 8, 5, 5), 2), {}


@faulty("Batch norm's backward uses the training formula in evaluation mode too.")
def batch_norm():
    class BatchNorm(Function):
        @staticmethod
        def forward(ctx, x, mean, variance, training):
            if training:
                variance, mean = torch.var_mean(x, 0, correction=0)
            rstd = (variance + 1e-5).rsqrt()
            ctx.save_for_backward((x - mean) * rstd, rstd)
            return (x - mean) * rstd

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            return _standardize_vjp(grad, *ctx.saved_tensors, 0), None, None, None

    def reference(x, mean, variance, training):
        return F.batch_norm(x, mean.clone(), variance.clone(), training=training)

    return BatchNorm.apply, reference, (randn(12, 6), torch.zeros(6), torch.ones(6), True), {}


@sound("A streaming variance merges the moments of tiles by Chan's formula.")
def streaming_variance():
    def candidate(x):
        require(x.dim() > 0 and x.shape[-1] > 1, "expected at least two samples")
        count, mean, squares = 0, 0, 0
        for part in (widen(x) - x[..., :1].detach()).split(8, -1):
            size, part_mean = part.shape[-1], part.mean(-1)
            delta, total = part_mean - mean, count + size
            squares = squares + (part - part_mean[..., None]).square().sum(-1)
            squares = squares + delta.square() * (count * size / total)
            count, mean = total, mean + delta * (size / total)
        return (squares / (count - 1)).to(x.dtype)

    return candidate, lambda x: x.var(-1), (randn(4, 30),), {}


@faulty("L2 normalization clamps the norm in the forward only, so a zero row gets a NaN gradient.")
def l2_normalize():
    class Normalize(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x / x.norm(dim=-1, keepdim=True).clamp_min(1e-6)

        @staticmethod
        def backward(ctx, grad):
            (x,) = ctx.saved_tensors
            norm = x.norm(dim=-1, keepdim=True)
            return (grad - x / norm * (grad * x / norm).sum(-1, keepdim=True)) / norm

    return Normalize.apply, lambda x: F.normalize(x, dim=-1, eps=1e-6), (randn(6, 12),), {}


@sound("Weight norm projects the gradient off each row's direction.")
def weight_norm():
    class WeightNorm(Function):
        @staticmethod
        def forward(ctx, v, gain):
            require_full_precision(v, gain)
            ctx.save_for_backward(v, gain)
            return v / v.norm(dim=1, keepdim=True) * gain

        @staticmethod
        def backward(ctx, grad):
            v, gain = ctx.saved_tensors
            norm = v.norm(dim=1, keepdim=True)
            unit, g = v / norm, (grad * gain).sum_to_size(v.shape)
            return (g - unit * (g * unit).sum(1, keepdim=True)) / norm, (grad * unit).sum_to_size(gain.shape)

    def reference(v, gain):
        return gain * v / v.square().sum(1, keepdim=True).sqrt()

    return WeightNorm.apply, reference, (randn(6, 10), randn(6, 1)), {}


@faulty("Weight standardization adds eps to the standard deviation instead of the variance.")
def weight_standardization():
    def candidate(weight, eps=1e-5):
        std, mean = torch.std_mean(weight, (1, 2, 3), correction=0, keepdim=True)
        return (weight - mean) / (std + eps)

    def reference(weight, eps=1e-5):
        return F.layer_norm(weight, weight.shape[1:], eps=eps)

    return candidate, reference, (randn(4, 3, 3, 3),), {}


@sound("Dynamic tanh replaces normalization with a learned squashing.")
def dynamic_tanh():
    class DynamicTanh(Function):
        @staticmethod
        def forward(ctx, x, alpha, weight):
            require_full_precision(x, alpha, weight)
            ctx.save_for_backward(x, alpha, weight)
            return (x * alpha).tanh_() * weight

        @staticmethod
        def backward(ctx, grad):
            x, alpha, weight = ctx.saved_tensors
            t = (x * alpha).tanh()
            dz = grad * weight * (1 - t * t)
            return dz * alpha, (dz * x).sum_to_size(alpha.shape), (grad * t).sum_to_size(weight.shape)

    def reference(x, alpha, weight):
        return weight * torch.tanh(alpha * x)

    return DynamicTanh.apply, reference, (randn(6, 12), uniform(0.4, 0.6, 1), randn(12)), {}


@faulty("Query-key norm squares its input before widening it, so float16 overflows above 256.")
def half_qk_norm():
    def candidate(x, weight):
        mean_square = widen(x * x).mean(-1, keepdim=True)
        return (widen(x) * (mean_square + 1e-6).rsqrt() * weight).to(x.dtype)

    def reference(x, weight):
        return F.rms_norm(widen(x), weight.shape, widen(weight), 1e-6).to(x.dtype)

    args = (torch.randn(2, 6, 16).half().requires_grad_(), torch.ones(16).half().requires_grad_())
    return candidate, reference, args, {}
