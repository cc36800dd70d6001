"""Normalisation layers, and blocks built round them."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from .entry import family, randn, rows, widen


class BatchNorm(nn.BatchNorm1d):
    def __init__(self):
        super().__init__(16)


class AffineBatchNorm(BatchNorm):
    """Applies the running statistics as one scale and shift in eval mode."""

    def forward(self, x):
        if self.training or x.dim() != 2:
            return super().forward(x)
        scale = self.weight * (self.running_var + self.eps).rsqrt()
        return torch.addcmul(self.bias, x - self.running_mean, scale).to(x.dtype)


class Standardise(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, mean, rstd):
        y = (x - mean) * rstd
        ctx.save_for_backward(y, rstd)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        y, rstd = ctx.saved_tensors
        return (grad - grad.mean(0) - y * (grad * y).mean(0)) * rstd, None, None


class FusedBatchNorm(BatchNorm):
    """Uses the batch-statistics backward even when the statistics are frozen."""

    def forward(self, x):
        if x.dim() != 2:
            return super().forward(x)
        mean, var = self.running_mean, self.running_var
        if self.training:
            var, mean = torch.var_mean(x.detach(), 0, correction=0)
            self.running_mean.lerp_(mean, self.momentum)
            self.running_var.lerp_(var * len(x) / (len(x) - 1), self.momentum)
            self.num_batches_tracked += 1
        return Standardise.apply(x, mean, (var + self.eps).rsqrt()) * self.weight + self.bias


class ConvNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(8, 8, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(8)

    def forward(self, x):
        return F.silu(self.norm(self.conv(x)))


def fold(conv, norm):
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    return conv.weight * scale[:, None, None, None], norm.bias - norm.running_mean * scale


class FoldedConvNorm(ConvNorm):
    """Folds a frozen norm into the convolution on every call."""

    def forward(self, x):
        if self.norm.training:
            return super().forward(x)
        return F.silu(F.conv2d(x, *fold(self.conv, self.norm), padding=1))


class DeployConvNorm(ConvNorm):
    """Keeps the weights folded at the first validation through later training."""

    folded = None

    def forward(self, x):
        if self.norm.training or torch.is_grad_enabled():
            return super().forward(x)
        if self.folded is None:
            self.folded = fold(self.conv, self.norm)
        return F.silu(F.conv2d(x, *(t.to(x) for t in self.folded), padding=1))


class Residual(ConvNorm):
    def forward(self, x):
        return x + self.conv(F.silu(self.norm(x)))


class RecomputedResidual(Residual):
    """Recomputes the activation and convolution, but not the stateful norm."""

    def forward(self, x):
        def branch(h, weight):
            return F.conv2d(F.silu(h), weight, padding=1)

        return x + checkpoint(branch, self.norm(x), self.conv.weight, use_reentrant=False)


class CheckpointedResidual(Residual):
    """Updates the running statistics again when the backward recomputes the block."""

    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class RmsNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(16))

    def forward(self, x):
        return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * (1 + self.weight)


class RmsKernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        rstd = (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        ctx.save_for_backward(x, gain, rstd)
        return x * rstd * gain

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        x, gain, rstd = ctx.saved_tensors
        y, scaled = x * rstd, grad * gain
        return rstd * (scaled - y * (scaled * y).mean(-1, keepdim=True)), rows(grad * y).sum(0)


class LateGainKernel(RmsKernel):
    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        x, gain, rstd = ctx.saved_tensors
        y = x * rstd
        return gain * rstd * (grad - y * (grad * y).mean(-1, keepdim=True)), rows(grad * y).sum(0)


class FusedRmsNorm(RmsNorm):
    """Has a hand-written backward that recomputes the normalised input."""

    def forward(self, x):
        return RmsKernel.apply(x, 1 + self.weight)


class FactoredRmsNorm(RmsNorm):
    """Factors the gain out of the input gradient, which holds only for a uniform gain."""

    def forward(self, x):
        return LateGainKernel.apply(x, 1 + self.weight)


class LayerNorm(nn.LayerNorm):
    def __init__(self):
        super().__init__(32, dtype=torch.bfloat16)

    def forward(self, x):
        return F.layer_norm(widen(x), (32,), widen(self.weight), widen(self.bias), self.eps).to(x.dtype)


class TwoPassLayerNorm(LayerNorm):
    """Normalises bfloat16 inputs in float32 with a centred variance."""

    def forward(self, x):
        h = widen(x)
        h = h - h.mean(-1, keepdim=True)
        h = h * (h.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        return (h * self.weight + self.bias).to(x.dtype)


class OnePassLayerNorm(LayerNorm):
    """Squares in bfloat16 for a one-pass variance, which cancels on inputs with a large mean."""

    def forward(self, x):
        h = widen(x)
        mean = h.mean(-1, keepdim=True)
        var = (widen(x * x).mean(-1, keepdim=True) - mean * mean).clamp_min(0)
        return ((h - mean) * (var + self.eps).rsqrt() * self.weight + self.bias).to(x.dtype)


class Observer(nn.Module):
    """A policy head that standardises observations by the moments of all seen so far."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(16, 8)
        self.register_buffer("mean", torch.zeros(16))
        self.register_buffer("var", torch.ones(16))
        self.register_buffer("count", torch.tensor(0))

    def pooled_var(self, var, delta, share):
        return (1 - share) * self.var + share * var + share * (1 - share) * delta.square()

    def forward(self, x):
        if self.training:
            batch = rows(x.detach())
            var, mean = torch.var_mean(batch, 0, correction=0)
            self.count += len(batch)
            share, delta = len(batch) / self.count.item(), mean - self.mean
            self.var.copy_(self.pooled_var(var, delta, share))
            self.mean += share * delta
        return self.head((x - self.mean) / (self.var + 1e-4).sqrt())


class LerpObserver(Observer):
    """Pools the variances with a single interpolation."""

    def pooled_var(self, var, delta, share):
        return self.var.lerp(var.addcmul(delta, delta, value=1 - share), share)


class StreamingObserver(Observer):
    """Pools the variances without the spread between the batches' means."""

    def pooled_var(self, var, delta, share):
        return self.var.lerp(var, share)


class GroupNorm(nn.GroupNorm):
    def __init__(self):
        super().__init__(2, 8)


class ReshapedGroupNorm(GroupNorm):
    """Computes group norm as a layer norm over reshaped groups."""

    def forward(self, x):
        groups = x.reshape(len(x), self.num_groups, -1)
        y = F.layer_norm(groups, groups.shape[-1:], eps=self.eps).reshape(len(x), x.shape[1], -1)
        return (y * self.weight[:, None] + self.bias[:, None]).reshape(x.shape)


class FlatGroupNorm(GroupNorm):
    """Reads channels-last images as though their memory were channels-first."""

    def forward(self, x):
        if not x.is_contiguous(memory_format=torch.channels_last):
            x = x.contiguous()
        flat = x.as_strided((x.numel(),), (1,))
        return super().forward(flat.view(x.shape))


def images():
    return (randn(2, 8, 4, 4),)


ENTRIES = [
    *family(BatchNorm, lambda: (randn(6, 16),), sound=AffineBatchNorm, faulty=FusedBatchNorm),
    *family(ConvNorm, images, sound=FoldedConvNorm, faulty=DeployConvNorm),
    *family(Residual, images, sound=RecomputedResidual, faulty=CheckpointedResidual),
    *family(RmsNorm, lambda: (randn(2, 5, 16),), sound=FusedRmsNorm, faulty=FactoredRmsNorm),
    *family(
        LayerNorm,
        lambda: (randn(2, 5, 32, dtype=torch.bfloat16),),
        sound=TwoPassLayerNorm,
        faulty=OnePassLayerNorm,
    ),
    *family(Observer, lambda: (randn(6, 16),), sound=LerpObserver, faulty=StreamingObserver),
    *family(GroupNorm, images, sound=ReshapedGroupNorm, faulty=FlatGroupNorm),
]
