"""Norms, and convolutional blocks that contain them."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from .entry import activations, modules


def channels(t):
    return t[:, None, None]


def widened(t):
    return t.to(torch.promote_types(t.dtype, torch.float32))


class BatchNorm(nn.BatchNorm2d):
    def __init__(self):
        super().__init__(8)


class AffineBatchNorm(BatchNorm):
    def statistics(self, x):
        if x.dim() != 4:
            raise ValueError("expected a batch of images")
        if not self.training:
            return self.running_var.clone(), self.running_mean.clone()
        count = x.numel() // x.shape[1]
        if count < 2:
            raise ValueError("training needs more than one value for each channel")
        var, mean = torch.var_mean(widened(x), (0, 2, 3), correction=0)
        with torch.no_grad():
            self.num_batches_tracked += 1
            rate = 1 / self.num_batches_tracked.item() if self.momentum is None else self.momentum
            self.running_mean += rate * (mean - self.running_mean)
            self.running_var += rate * (var * count / (count - 1) - self.running_var)
        return var, mean

    def forward(self, x):
        var, mean = self.statistics(x)
        gain = self.weight * torch.rsqrt(widened(var) + self.eps)
        return torch.addcmul(channels(self.bias), widened(x) - channels(mean), channels(gain)).to(x.dtype)


class Standardise(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, mean, rstd):
        y = (x - channels(mean)) * channels(rstd)
        ctx.save_for_backward(y, rstd)
        return y

    @staticmethod
    def backward(ctx, grad):
        y, rstd = ctx.saved_tensors
        centred = grad - grad.mean((0, 2, 3), keepdim=True) - y * (grad * y).mean((0, 2, 3), keepdim=True)
        return centred * channels(rstd), None, None


class FusedBatchNorm(AffineBatchNorm):
    def forward(self, x):
        var, mean = self.statistics(x.detach())
        y = Standardise.apply(x, mean, torch.rsqrt(var + self.eps))
        return (y * channels(self.weight) + channels(self.bias)).to(x.dtype)


class ConvBlock(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.conv = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(width)

    def forward(self, x):
        return F.silu(self.norm(self.conv(x)))


class FoldedConvBlock(ConvBlock):
    def folded_bias(self, rstd):
        return self.norm.bias - self.norm.running_mean.clone() * rstd * self.norm.weight

    def forward(self, x):
        if self.norm.training:
            return super().forward(x)
        rstd = torch.rsqrt(self.norm.running_var + self.norm.eps)
        weight = self.conv.weight * (self.norm.weight * rstd).view(-1, 1, 1, 1)
        return F.silu(F.conv2d(x, weight, self.folded_bias(rstd), padding=1))


class DeployedConvBlock(FoldedConvBlock):
    def folded_bias(self, rstd):
        return self.norm.bias - self.norm.running_mean * rstd


class CheckpointedConvBlock(ConvBlock):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class UnfoldedConvBlock(ConvBlock):
    def forward(self, x):
        y = self.conv.weight.flatten(1) @ F.unfold(x, 3, padding=1)
        return checkpoint(F.silu, self.norm(y.unflatten(-1, x.shape[-2:])), use_reentrant=False)


class RMSNorm(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = 1e-6

    def forward(self, x):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps) * self.weight


class RMS(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, eps):
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return F.rms_norm(x, x.shape[-1:], eps=eps) * weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        rstd = torch.rsqrt(x.square().mean(-1, keepdim=True) + ctx.eps)
        y, weighted = x * rstd, grad * weight
        grad_x = rstd * (weighted - y * (weighted * y).mean(-1, keepdim=True))
        return grad_x, (grad * y).sum_to_size(weight.shape), None


class FactoredRMS(RMS):
    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        rstd = torch.rsqrt(x.square().mean(-1, keepdim=True) + ctx.eps)
        y = x * rstd
        grad_x = rstd * weight * (grad - y * (grad * y).mean(-1, keepdim=True))
        return grad_x, (grad * y).sum_to_size(weight.shape), None


class FusedRMSNorm(RMSNorm):
    def forward(self, x):
        return RMS.apply(x, self.weight, self.eps)


class FactoredRMSNorm(RMSNorm):
    def forward(self, x):
        return FactoredRMS.apply(x, self.weight, self.eps)


class LayerNorm(nn.LayerNorm):
    def __init__(self):
        super().__init__(32)


class MomentLayerNorm(LayerNorm):
    def forward(self, x):
        wide = widened(x)
        mean = x.mean(-1, keepdim=True)
        var = (x.square().mean(-1, keepdim=True) - mean.square()).clamp_min(0)
        return ((wide - mean) * torch.rsqrt(widened(var) + self.eps) * self.weight + self.bias).to(x.dtype)


class UpcastLayerNorm(LayerNorm):
    def forward(self, x):
        wide = widened(x)
        centred = wide - wide.mean(-1, keepdim=True)
        rstd = torch.rsqrt(centred.square().mean(-1, keepdim=True) + self.eps)
        return (centred * rstd * self.weight + self.bias).to(x.dtype)


class GroupNormSiLU(nn.GroupNorm):
    def __init__(self):
        super().__init__(2, 8)

    def forward(self, x):
        return F.silu(super().forward(x))


class GroupedViewNorm(GroupNormSiLU):
    def normalise(self, x):
        groups = x.reshape(len(x), self.num_groups, -1)
        return F.layer_norm(groups, groups.shape[-1:], eps=self.eps).reshape(x.shape)

    def forward(self, x):
        shape = (-1,) + (1,) * (x.dim() - 2)
        return F.silu(torch.addcmul(self.bias.view(shape), self.normalise(x), self.weight.view(shape)))


class ChannelsLastNorm(GroupedViewNorm):
    def normalise(self, x):
        if x.is_contiguous() or not x.is_contiguous(memory_format=torch.channels_last):
            return super().normalise(x)
        pixels = x.permute(0, 2, 3, 1)
        groups = pixels.view(len(x), self.num_groups, -1)
        return F.layer_norm(groups, groups.shape[-1:], eps=self.eps).view(pixels.shape).permute(0, 3, 1, 2)


IMAGES = activations((3, 8, 4, 4))

ENTRIES = [
    *modules(
        BatchNorm,
        IMAGES,
        faulty=(
            "fused_batch_norm",
            FusedBatchNorm,
            "The backward uses the training formula in eval mode too, as when the statistics are frozen.",
        ),
        sound=(
            "affine_batch_norm",
            AffineBatchNorm,
            "Batch norm is one centred multiply-add with its own running statistics.",
        ),
    ),
    *modules(
        ConvBlock,
        IMAGES,
        faulty=(
            "deployed_conv_block",
            DeployedConvBlock,
            "The bias folded for eval mode omits the norm's weight, which starts at one.",
        ),
        sound=(
            "folded_conv_block",
            FoldedConvBlock,
            "In eval mode the norm is folded into the convolution on every call.",
        ),
    ),
    *modules(
        ConvBlock,
        IMAGES,
        faulty=(
            "checkpointed_conv_block",
            CheckpointedConvBlock,
            "Recomputation in the backward updates the running statistics a second time.",
        ),
        sound=(
            "unfolded_conv_block",
            UnfoldedConvBlock,
            "The convolution is a product with patches, and only the activation is recomputed.",
        ),
    ),
    *modules(
        RMSNorm,
        activations((2, 5, 16)),
        faulty=(
            "factored_rms_norm",
            FactoredRMSNorm,
            "The backward moves the weight outside the projection, which is right only for a uniform weight.",
        ),
        sound=("fused_rms_norm", FusedRMSNorm, "A hand-written backward recomputes the root mean square."),
    ),
    *modules(
        LayerNorm,
        activations((2, 5, 32), dtype=torch.bfloat16),
        dtype=torch.bfloat16,
        faulty=(
            "moment_layer_norm",
            MomentLayerNorm,
            "The variance is a difference of bfloat16 moments, which cancels when the input has an offset.",
        ),
        sound=(
            "upcast_layer_norm",
            UpcastLayerNorm,
            "A two-pass layer norm works in float32 and rounds once.",
        ),
    ),
    *modules(
        GroupNormSiLU,
        IMAGES,
        faulty=(
            "channels_last_norm",
            ChannelsLastNorm,
            "The channels-last path groups by memory order rather than by channel.",
        ),
        sound=("grouped_view_norm", GroupedViewNorm, "Group norm is a layer norm over reshaped groups."),
    ),
]
