"""Normalisation layers."""

import torch
import torch.nn.functional as F
from torch import nn

from .common import first_order_only, rows, upcast
from .entry import FAULTY, SOUND, activations, module, tokens


class RMSNorm(nn.Module):
    def __init__(self, width=16, eps=1e-6):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x):
        return F.rms_norm(x, self.weight.shape, self.weight, self.eps)


class RecomputedRMS(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, eps):
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        wide = upcast(x)
        return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        x, weight = map(upcast, ctx.saved_tensors)
        rstd = torch.rsqrt(x.square().mean(-1, keepdim=True) + ctx.eps)
        unit, scaled = x * rstd, grad * weight
        grad_x = rstd * (scaled - unit * (scaled * unit).mean(-1, keepdim=True))
        return grad_x, rows(grad * unit).sum(0), None


class RecomputedRMSNorm(RMSNorm):
    def forward(self, x):
        return RecomputedRMS.apply(x, self.weight, self.eps)


class SavedRMS(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, eps):
        wide = upcast(x)
        rstd = torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
        ctx.save_for_backward(x, weight, rstd)
        return (wide * rstd * weight).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        x, weight, rstd = ctx.saved_tensors
        unit, scaled = x * rstd, upcast(grad) * weight
        grad_x = rstd * (scaled - unit * (scaled * unit).mean(-1, keepdim=True))
        return grad_x, rows(grad * unit).sum(0), None


class SavedRMSNorm(RMSNorm):
    def forward(self, x):
        return SavedRMS.apply(x, self.weight, self.eps)


class CompactRMSNorm(RMSNorm):
    def forward(self, x):
        return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + self.eps) * self.weight


class AddRMSNorm(RMSNorm):
    def forward(self, x, residual):
        total = x + residual
        return super().forward(total), total


class AddRMS(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, residual, weight, eps):
        total = x + residual
        wide = upcast(total)
        rstd = torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
        unit = wide * rstd
        ctx.save_for_backward(unit, rstd, weight)
        return (unit * weight).to(total.dtype), total

    @staticmethod
    @first_order_only
    def backward(ctx, grad, grad_total):
        unit, rstd, weight = ctx.saved_tensors
        scaled = upcast(grad) * weight
        grad_x = rstd * (scaled - unit * (scaled * unit).mean(-1, keepdim=True)) + grad_total
        return grad_x, grad_x.clone(), rows(grad * unit).sum(0), None


class FusedAddRMSNorm(RMSNorm):
    def forward(self, x, residual):
        return AddRMS.apply(*torch.broadcast_tensors(x, residual), self.weight, self.eps)


class LayerNorm(nn.LayerNorm):
    def __init__(self, width=16):
        super().__init__(width)


def standardise(x, eps):
    centred = upcast(x) - upcast(x).mean(-1, keepdim=True)
    rstd = torch.rsqrt(centred.square().mean(-1, keepdim=True) + eps)
    return centred * rstd, rstd


def layer_norm_grads(grad, unit, rstd, weight):
    grad = upcast(grad)
    scaled = grad * weight
    grad_x = rstd * (scaled - scaled.mean(-1, keepdim=True) - unit * (scaled * unit).mean(-1, keepdim=True))
    return grad_x, rows(grad * unit).sum(0), rows(grad).sum(0), None


class SavedLayerNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, eps):
        unit, rstd = standardise(x, eps)
        ctx.save_for_backward(unit, rstd, weight)
        return (unit * weight + bias).to(x.dtype)

    @staticmethod
    @first_order_only
    def backward(ctx, grad):
        return layer_norm_grads(grad, *ctx.saved_tensors)


class FusedLayerNorm(LayerNorm):
    def forward(self, x):
        return SavedLayerNormFunction.apply(x, self.weight, self.bias, self.eps)


class InvertedLayerNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, eps):
        unit, rstd = standardise(x, eps)
        out = (unit * weight + bias).to(x.dtype)
        ctx.save_for_backward(out, rstd, weight, bias)
        return out

    @staticmethod
    @first_order_only
    def backward(ctx, grad):
        out, rstd, weight, bias = ctx.saved_tensors
        return layer_norm_grads(grad, (upcast(out) - bias) / weight.clamp_min(1e-5), rstd, weight)


class MemoryEfficientLayerNorm(LayerNorm):
    def forward(self, x):
        return InvertedLayerNormFunction.apply(x, self.weight, self.bias, self.eps)


class GroupNorm(nn.GroupNorm):
    def __init__(self, groups=4, channels=16):
        super().__init__(groups, channels)

    def split(self, x):
        return upcast(x).unflatten(1, (self.num_groups, -1)).flatten(2)

    def rescale(self, unit, x):
        shape = (-1,) + (1,) * (x.dim() - 2)
        return (unit.reshape(x.shape) * self.weight.view(shape) + self.bias.view(shape)).to(x.dtype)


class FlatGroupNorm(GroupNorm):
    def forward(self, x):
        return self.rescale(standardise(self.split(x), self.eps)[0], x)


class MomentGroupNorm(GroupNorm):
    def forward(self, x):
        groups = self.split(x)
        mean = groups.mean(-1, keepdim=True)
        variance = (groups.square().mean(-1, keepdim=True) - mean.square()).clamp_min(0)
        return self.rescale((groups - mean) * torch.rsqrt(variance + self.eps), x)


class BatchNormReLU(nn.Module):
    def __init__(self, channels=8):
        super().__init__()
        self.norm = nn.BatchNorm2d(channels)

    def forward(self, x):
        return F.relu(self.norm(x))


def normalise_relu(x, mean, variance, norm):
    scale = norm.weight * torch.rsqrt(upcast(variance) + norm.eps)
    out = (upcast(x) - mean[:, None, None]) * scale[:, None, None] + norm.bias[:, None, None]
    return out.relu_().to(x.dtype)


def batch_statistics(x):
    count = x.numel() // x.shape[1]
    if x.dim() != 4 or count < 2:
        raise ValueError("Training needs a 4D input with more than one value per channel.")
    variance, mean = torch.var_mean(upcast(x), (0, 2, 3), correction=0)
    return mean, variance, count


@torch.no_grad()
def track(norm, mean, variance):
    norm.num_batches_tracked += 1
    rate = 1 / int(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
    norm.running_mean.mul_(1 - rate).add_(mean, alpha=rate)
    norm.running_var.mul_(1 - rate).add_(variance, alpha=rate)


class FusedBatchNormReLU(BatchNormReLU):
    def forward(self, x):
        norm = self.norm
        if not norm.training:
            return normalise_relu(x, norm.running_mean, norm.running_var, norm)
        mean, variance, count = batch_statistics(x)
        track(norm, mean, variance * (count / (count - 1)))
        return normalise_relu(x, mean, variance, norm)


class ActivatedBatchNorm(BatchNormReLU):
    def forward(self, x):
        norm = self.norm
        if not norm.training:
            return normalise_relu(x, norm.running_mean, norm.running_var, norm)
        mean, variance, _ = batch_statistics(x)
        track(norm, mean, variance)
        return normalise_relu(x, mean, variance, norm)


def images(channels):
    return lambda: (activations(2, channels, 4, 4),)


def with_residual():
    return activations(2, 6, 16), activations(2, 6, 16)


ENTRIES = [
    module(
        "rms_norm_recomputed",
        SOUND,
        RecomputedRMSNorm,
        RMSNorm,
        tokens,
        "RMSNorm whose backward recomputes the statistics from the input.",
    ),
    module(
        "rms_norm_saved_rstd",
        FAULTY,
        SavedRMSNorm,
        RMSNorm,
        tokens,
        "The backward treats the saved rstd as a constant, so second derivatives are silently wrong.",
    ),
    module(
        "rms_norm_compact",
        FAULTY,
        CompactRMSNorm,
        RMSNorm,
        tokens,
        "The squares are taken without upcasting, so float16 activations above 256 give zeros.",
    ),
    module(
        "add_rms_norm",
        SOUND,
        FusedAddRMSNorm,
        AddRMSNorm,
        with_residual,
        "A residual addition fused with RMSNorm that returns both results.",
    ),
    module(
        "layer_norm_fused",
        SOUND,
        FusedLayerNorm,
        LayerNorm,
        tokens,
        "LayerNorm with a fused backward that refuses double backward.",
    ),
    module(
        "layer_norm_from_output",
        FAULTY,
        MemoryEfficientLayerNorm,
        LayerNorm,
        tokens,
        "The backward inverts the output with a clamped weight, which is wrong for a negative weight.",
    ),
    module(
        "group_norm_flat",
        SOUND,
        FlatGroupNorm,
        GroupNorm,
        images(16),
        "GroupNorm computed as a LayerNorm over each flattened group.",
    ),
    module(
        "group_norm_moments",
        FAULTY,
        MomentGroupNorm,
        GroupNorm,
        images(16),
        "The variance comes from raw moments, which cancel when the mean is far above the spread.",
    ),
    module(
        "batch_norm_relu",
        SOUND,
        FusedBatchNormReLU,
        BatchNormReLU,
        images(8),
        "BatchNorm and ReLU in one pass, with running statistics.",
    ),
    module(
        "batch_norm_activated",
        FAULTY,
        ActivatedBatchNorm,
        BatchNormReLU,
        images(8),
        "The running variance is updated with the biased estimate.",
    ),
]
