"""Pooling, convolution, resampling and normalisation of [batch, channels, height, width] images."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from .common import (
    leaf,
    param,
    rows,
    twins,
    uniform,
)


class MaxPool(Function):
    """Max pooling that keeps only the winning offsets."""

    @staticmethod
    def forward(ctx, x, size, stride, padding):
        ctx.geometry = {"kernel_size": size, "stride": stride, "padding": padding}
        windows = F.unfold(x, **ctx.geometry).unflatten(1, (x.shape[1], -1))
        best, ctx.winner = windows.max(2, keepdim=True)
        ctx.windows, ctx.image = windows.shape, x.shape[2:]
        return best.reshape(*x.shape[:2], (x.shape[2] + 2 * padding - size) // stride + 1, -1).clone()

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        windows = grad.new_zeros(ctx.windows).scatter_(2, ctx.winner, grad.reshape(ctx.winner.shape))
        return F.fold(windows.flatten(1, 2), ctx.image, **ctx.geometry), None, None, None


def max_pool(x, size=3, stride=2, padding=1):
    return MaxPool.apply(x, size, stride, padding)


def max_pool_reference(x, size=3, stride=2, padding=1):
    return F.max_pool2d(x, size, stride, padding)


def build_max_pool():
    return max_pool, max_pool_reference, (uniform(2, 3, 8, 8),), {}


class GroupNormSilu(Function):
    """Group norm followed by SiLU."""

    @staticmethod
    def forward(ctx, x, weight, bias, groups, eps):
        if x.dim() != 4 or x.shape[1] % groups:
            raise ValueError("expected images whose channels divide into groups")
        grouped = x.reshape(len(x), groups, -1)
        var, mean = torch.var_mean(grouped, -1, correction=0, keepdim=True)
        rstd = (var + eps).rsqrt()
        ctx.save_for_backward(x, weight, bias, mean, rstd)
        unit = ((grouped - mean) * rstd).reshape(x.shape)
        return F.silu(unit * weight[:, None, None] + bias[:, None, None])

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        x, weight, bias, mean, rstd = ctx.saved_tensors
        unit = (x.reshape(*mean.shape[:2], -1) - mean) * rstd
        z = unit.reshape(x.shape) * weight[:, None, None] + bias[:, None, None]
        dz = grad * z.sigmoid() * (1 + z * (-z).sigmoid())
        g = (dz * weight[:, None, None]).reshape(unit.shape)
        dx = rstd * (g - g.mean(-1, keepdim=True) - unit * (g * unit).mean(-1, keepdim=True))
        dweight = (dz * unit.reshape(x.shape)).sum((0, 2, 3))
        return dx.reshape(x.shape), dweight, dz.sum((0, 2, 3)), None, None


def group_norm_silu(x, weight, bias, groups=2, eps=1e-5):
    return GroupNormSilu.apply(x, weight, bias, groups, eps)


def group_norm_silu_reference(x, weight, bias, groups=2, eps=1e-5):
    return F.silu(F.group_norm(x.contiguous(), groups, weight, bias, eps))


def build_group_norm_silu():
    return group_norm_silu, group_norm_silu_reference, (param(2, 4, 5, 5), param(4), param(4)), {}


class DepthwiseConv(Function):
    """Depthwise convolution with a [channels, height, width] filter and no padding."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return F.conv2d(x, weight[:, None], groups=len(weight))

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        channels, height, width = weight.shape
        dx = F.conv2d(grad, weight.flip(1)[:, None], padding=(height - 1, width - 1), groups=channels)
        return dx, torch.einsum("bchwij,bchw->cij", x.unfold(2, height, 1).unfold(3, width, 1), grad)


def depthwise_conv(x, weight):
    return DepthwiseConv.apply(x, weight)


def depthwise_conv_reference(x, weight):
    return F.conv2d(x, weight[:, None], groups=len(weight))


def build_depthwise_conv():
    args = (param(2, 2, 7, 7), leaf(torch.tensor([[1.0, 2, 1], [2, 4, 2], [1, 2, 1]]).repeat(2, 1, 1) / 16))
    return depthwise_conv, depthwise_conv_reference, args, {}


def bin_matrix(source, target, like):
    i, at = torch.arange(target)[:, None], torch.arange(source)
    inside = ((at >= i * source // target) & (at * target < (i + 1) * source)).to(like)
    return inside / inside.sum(1, keepdim=True)


class AdaptivePool(Function):
    """Adaptive average pooling as a separable product."""

    @staticmethod
    def forward(ctx, x, height, width):
        ctx.left, ctx.right = bin_matrix(x.shape[-2], height, x), bin_matrix(x.shape[-1], width, x)
        return ctx.left @ x @ ctx.right.T

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        return ctx.left.T @ grad @ ctx.right, None, None


def adaptive_pool(x, height=3, width=3):
    return AdaptivePool.apply(x, height, width)


def adaptive_pool_reference(x, height=3, width=3):
    return F.adaptive_avg_pool2d(x, (height, width))


def build_adaptive_pool():
    return adaptive_pool, adaptive_pool_reference, (param(2, 3, 8, 7),), {}


def shifted_window_mix(x, weight):
    """Mix the pixels inside cyclically shifted windows with a [window**2, window**2] matrix."""
    window = math.isqrt(len(weight))
    packed = F.pixel_unshuffle(x.roll((-window // 2, -window // 2), (2, 3))[:, :, None], window)
    mixed = F.pixel_shuffle(torch.einsum("ij,bcjhw->bcihw", weight, packed), window)[:, :, 0]
    return mixed.roll((window // 2, window // 2), (2, 3))


def shifted_window_mix_reference(x, weight):
    window = math.isqrt(len(weight))
    shift, (b, c, h, w) = window // 2, x.shape
    grid = x.roll((-shift, -shift), (2, 3)).reshape(b, c, h // window, window, w // window, window)
    mixed = torch.einsum("pqrs,bchrws->bchpwq", weight.reshape([window] * 4), grid)
    return mixed.reshape(x.shape).roll((shift, shift), (2, 3))


def build_shifted_window_mix():
    return shifted_window_mix, shifted_window_mix_reference, (param(1, 2, 8, 8), param(16, 16)), {}


def winograd_conv(x, weight):
    """A 3 x 3 convolution with unit padding."""
    data = x.new_tensor([[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]])
    taps = x.new_tensor([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]])
    back = x.new_tensor([[1, 1, 1, 0], [0, 1, -1, -1]])
    _, _, h, w = x.shape
    patches = F.pad(x, (1, 1 + w % 2, 1, 1 + h % 2)).unfold(2, 4, 2).unfold(3, 4, 2)
    product = torch.einsum("bchwij,ocij->bohwij", data @ patches @ data.T, taps @ weight @ taps.T)
    return (back @ product @ back.T).transpose(3, 4).flatten(4).flatten(2, 3)[..., :h, :w]


def winograd_conv_reference(x, weight):
    return F.conv2d(x, weight, padding=1)


def build_winograd_conv():
    return winograd_conv, winograd_conv_reference, (param(2, 3, 6, 6), param(4, 3, 3, 3)), {}


class Normalise(Function):
    @staticmethod
    def forward(ctx, x, mean, var, eps):
        rstd = (var + eps).rsqrt()[:, None, None]
        unit = (x - mean[:, None, None]) * rstd
        ctx.save_for_backward(unit, rstd)
        return unit

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        unit, rstd = ctx.saved_tensors
        shift, stretch = (t.mean((0, 2, 3), keepdim=True) for t in (grad, grad * unit))
        return rstd * (grad - shift - unit * stretch), None, None, None


class LeanBatchNorm(nn.BatchNorm2d):
    """Batch norm that keeps only the normalised activations."""

    def forward(self, x):
        mean, var = self.running_mean, self.running_var
        if self.training:
            var, mean = torch.var_mean(x.detach(), (0, 2, 3), correction=0)
            n = x.numel() // x.shape[1]
            self.num_batches_tracked += 1
            self.running_mean.lerp_(mean, self.momentum)
            self.running_var.lerp_(var * n / (n - 1), self.momentum)
        return Normalise.apply(x, mean, var, self.eps) * self.weight[:, None, None] + self.bias[:, None, None]


def build_lean_batch_norm():
    return *twins(LeanBatchNorm, nn.BatchNorm2d, 3), (param(4, 3, 5, 5),), {}


def tent_matrix(source, target, align_corners):
    i = torch.arange(target, dtype=torch.float64)
    at = i * (source - 1) / max(target - 1, 1) if align_corners else (i + 0.5) * source / target - 0.5
    return (1 - (at.clamp(0, source - 1)[:, None] - torch.arange(source)).abs()).clamp_min(0)


class BilinearResize(Function):
    """Bilinear resizing as a separable product."""

    @staticmethod
    def forward(ctx, x, height, width, align_corners):
        ctx.left = tent_matrix(x.shape[2], height, align_corners).to(x)
        ctx.right = tent_matrix(x.shape[3], width, align_corners).to(x)
        return ctx.left @ x @ ctx.right.T

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        return ctx.left.T @ grad @ ctx.right, None, None, None


def bilinear_resize(x, height, width, align_corners=False):
    return BilinearResize.apply(x, height, width, align_corners)


def bilinear_resize_reference(x, height, width, align_corners=False):
    return F.interpolate(x, (height, width), mode="bilinear", align_corners=align_corners)


def build_bilinear_resize():
    return bilinear_resize, bilinear_resize_reference, (param(2, 2, 5, 6), 8, 9), {}


def row_neighbours(x, disparity):
    at = (torch.arange(x.shape[-1]) + disparity).clamp(0, x.shape[-1] - 1).expand_as(x)
    left = at.detach().floor().long().clamp_max(x.shape[-1] - 2)
    return left, at - left


class DisparityWarp(Function):
    """Sample each row at column + disparity, repeating the border pixels."""

    @staticmethod
    def forward(ctx, x, disparity):
        left, frac = row_neighbours(x, disparity)
        a, b = x.gather(3, left), x.gather(3, left + 1)
        ctx.save_for_backward(left, frac, b - a)
        return a.lerp(b, frac)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        left, frac, slope = ctx.saved_tensors
        dx = grad.new_zeros(grad.shape).scatter_add_(3, left, grad * (1 - frac))
        return dx.scatter_add_(3, left + 1, grad * frac), grad * slope


def disparity_warp(x, disparity):
    return DisparityWarp.apply(x, disparity)


def disparity_warp_reference(x, disparity):
    left, frac = row_neighbours(x, disparity)
    return x.gather(3, left) * (1 - frac) + x.gather(3, left + 1) * frac


def build_disparity_warp():
    return disparity_warp, disparity_warp_reference, (param(2, 3, 4, 8), param(2, 1, 4, 8)), {}


class PatchEmbedding(Function):
    """Project non-overlapping patches to [batch, patches, features]."""

    @staticmethod
    def forward(ctx, x, weight, bias):
        _, _, *ctx.image = x.shape
        patches = F.unfold(x, weight.shape[2:], stride=weight.shape[2:]).mT
        ctx.save_for_backward(patches, weight)
        return patches @ weight.flatten(1).T + bias

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        patches, weight = ctx.saved_tensors
        dx = F.fold((grad @ weight.flatten(1)).mT, ctx.image, weight.shape[2:], stride=weight.shape[2:])
        return dx, (rows(grad).T @ rows(patches)).reshape(weight.shape), grad.sum((0, 1))


def patch_embedding(x, weight, bias):
    return PatchEmbedding.apply(x, weight, bias)


def patch_embedding_reference(x, weight, bias):
    return F.conv2d(x, weight, bias, stride=weight.shape[2:]).flatten(2).mT


def build_patch_embedding():
    return patch_embedding, patch_embedding_reference, (param(2, 3, 8, 8), param(6, 3, 4, 4), param(6)), {}
