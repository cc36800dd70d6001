"""Normalisation layers."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.function import once_differentiable

from .common import param, twins, wide


class GemmaRmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, eps):
        rstd = torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
        ctx.save_for_backward(x, weight, rstd)
        return x * rstd * (1 + weight)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        x, weight, rstd = ctx.saved_tensors
        unit, scaled = x * rstd, grad * weight
        dx = rstd * (scaled - unit * (scaled * unit).mean(-1, keepdim=True))
        return dx, (grad * unit).sum_to_size(weight.shape), None


def gemma_rms_norm(x, weight, eps=1e-6):
    return GemmaRmsNorm.apply(x, weight, eps)


def gemma_rms_norm_reference(x, weight, eps=1e-6):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * (1 + weight)


def build_gemma_rms_norm():
    return gemma_rms_norm, gemma_rms_norm_reference, (param(4, 16), param(16)), {}


class WelfordLayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, eps):
        shifted = x - x[..., :1]
        count, mean, m2 = 0, 0.0, 0.0
        for tile in shifted.split(16, -1):
            size, centre = tile.shape[-1], tile.mean(-1, keepdim=True)
            delta, share = centre - mean, size / (count + size)
            m2 = m2 + (tile - centre).square().sum(-1, keepdim=True) + delta.square() * (count * share)
            mean = mean + delta * share
            count += size
        rstd = torch.rsqrt(m2 / count + eps)
        unit = (shifted - mean) * rstd
        ctx.save_for_backward(unit, weight, rstd)
        return unit * weight + bias

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        unit, weight, rstd = ctx.saved_tensors
        scaled = grad * weight
        dx = scaled - scaled.mean(-1, keepdim=True) - unit * (scaled * unit).mean(-1, keepdim=True)
        return dx * rstd, grad * unit, grad, None


def welford_layer_norm(x, weight, bias, eps=1e-5):
    return WelfordLayerNorm.apply(x, weight, bias, eps)


def welford_layer_norm_reference(x, weight, bias, eps=1e-5):
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


def build_welford_layer_norm():
    return welford_layer_norm, welford_layer_norm_reference, (param(5, 24), param(24), param(24)), {}


class GroupNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, groups, eps):
        rows = x.reshape(x.shape[0], groups, -1)
        mean = rows.mean(-1, keepdim=True)
        var = (rows.square().mean(-1, keepdim=True) - mean.square()).clamp_min(0)
        rstd = torch.rsqrt(var + eps)
        unit = (rows - mean) * rstd
        ctx.save_for_backward(unit, rstd)
        return unit.reshape(x.shape).clone()

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        unit, rstd = ctx.saved_tensors
        rows = grad.reshape(unit.shape)
        dx = rows - rows.mean(-1, keepdim=True) - unit * (rows * unit).mean(-1, keepdim=True)
        return (dx * rstd).reshape(grad.shape), None, None


def group_norm(x, groups, eps=1e-5):
    return GroupNorm.apply(x, groups, eps)


def group_norm_reference(x, groups, eps=1e-5):
    return F.group_norm(x, groups, eps=eps)


def build_group_norm():
    return group_norm, group_norm_reference, (param(2, 6, 4, 4), 3), {}


class LlamaRmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, eps):
        rstd = torch.rsqrt(wide(x).square().mean(-1, keepdim=True) + eps)
        ctx.save_for_backward(x, weight, rstd)
        return (wide(x) * rstd * weight).to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        x, weight, rstd = ctx.saved_tensors
        unit, scaled = wide(x) * rstd, wide(grad) * weight
        dx = rstd * (scaled - unit * (scaled * unit).mean(-1, keepdim=True))
        return dx, (grad * unit).sum_to_size(weight.shape), None


def llama_rms_norm(x, weight, eps=1e-6):
    return LlamaRmsNorm.apply(x, weight, eps)


def llama_rms_norm_reference(x, weight, eps=1e-6):
    return (wide(x) / (wide(x).square().mean(-1, keepdim=True) + eps).sqrt() * weight).to(x.dtype)


def build_llama_rms_norm():
    return (
        llama_rms_norm,
        llama_rms_norm_reference,
        (param(2, 3, 32, dtype=torch.bfloat16), param(32, dtype=torch.bfloat16)),
        {},
    )


class FoldedBatchNorm(nn.BatchNorm1d):
    def forward(self, x):
        mean, var = self.running_mean, self.running_var
        if self.training:
            var, mean = torch.var_mean(x, [0, *range(2, x.ndim)], correction=0)
            with torch.no_grad():
                self.num_batches_tracked += 1
                self.running_mean.lerp_(mean, self.momentum)
                self.running_var.lerp_(var, self.momentum)
        shape = (-1,) + (1,) * (x.ndim - 2)
        gain = self.weight * torch.rsqrt(var + self.eps)
        return torch.addcmul(self.bias.view(shape), x - mean.view(shape), gain.view(shape))


def build_batch_norm():
    return *twins(FoldedBatchNorm(6), nn.BatchNorm1d(6)), (param(8, 6),), {}


class WeightNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v, gain):
        norm = torch.linalg.vector_norm(v, dim=-1, keepdim=True)
        unit = v / norm
        ctx.save_for_backward(unit, norm, gain)
        return unit * gain[..., None]

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        unit, norm, gain = ctx.saved_tensors
        along = (grad * unit).sum(-1, keepdim=True)
        return (grad - along * unit) * (gain[..., None] / norm), along.squeeze(-1)


def weight_norm(v, gain):
    return WeightNorm.apply(v, gain)


def weight_norm_reference(v, gain):
    return gain[..., None] * v / v.square().sum(-1, keepdim=True).sqrt()


def build_weight_norm():
    return weight_norm, weight_norm_reference, (param(6, 10), param(6)), {}


class ResidualLayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, residual, weight, eps):
        total = x + residual
        var, mean = torch.var_mean(total, -1, correction=0, keepdim=True)
        rstd = torch.rsqrt(var + eps)
        unit = (total - mean) * rstd
        ctx.save_for_backward(unit, weight, rstd)
        return unit * weight

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        unit, weight, rstd = ctx.saved_tensors
        scaled = grad * weight
        dx = rstd * (scaled - scaled.mean(-1, keepdim=True) - unit * (scaled * unit).mean(-1, keepdim=True))
        rows = (grad * unit).reshape(-1, unit.shape[-1])
        programs = min(4, len(rows))
        step = len(rows) // programs
        partial = [rows[p * step : (p + 1) * step].sum(0) for p in range(programs)]
        return dx, dx.clone(), torch.stack(partial).sum(0), None


def residual_layer_norm(x, residual, weight, eps=1e-5):
    return ResidualLayerNorm.apply(x, residual, weight, eps)


def residual_layer_norm_reference(x, residual, weight, eps=1e-5):
    return F.layer_norm(x + residual, x.shape[-1:], weight, None, eps)


def build_residual_layer_norm():
    return residual_layer_norm, residual_layer_norm_reference, (param(8, 12), param(8, 12), param(12)), {}


class PooledScaler(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.register_buffer("count", torch.ones(()))
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("var", torch.ones(width))

    def update(self, rows):
        total = self.count + len(rows)
        mean = (self.count * self.mean + rows.sum(0)) / total
        squares = self.count * (self.var + (self.mean - mean).square()) + (rows - mean).square().sum(0)
        self.mean.copy_(mean)
        self.var.copy_(squares / total)
        self.count.copy_(total)

    def forward(self, x):
        if self.training and x.numel():
            self.update(x.detach().reshape(-1, len(self.mean)))
        return (x - self.mean) / (self.var + 1e-8).sqrt()


class StreamingScaler(PooledScaler):
    def update(self, rows):
        var, mean = torch.var_mean(rows, 0, correction=0)
        total = self.count + len(rows)
        new, old, delta = len(rows) / total, self.count / total, mean - self.mean
        self.var.mul_(old).add_(new * (var + old * delta.square()))
        self.mean.add_(delta * new)
        self.count.copy_(total)


def build_observation_scaler():
    return StreamingScaler(5), PooledScaler(5), (param(8, 5),), {}
