"""Convolution, sampling, detection and rendering."""

import torch
import torch.nn.functional as F
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from .entry import faulty, sound
from .helpers import randn, require, require_full_precision, uniform


@sound("A convolution runs as unfold and a matrix product, with fold in the backward.")
def im2col_conv():
    class Conv(Function):
        @staticmethod
        def forward(ctx, x, weight, stride, padding):
            require_full_precision(x, weight)
            require(x.dim() == 4 and x.numel() > 0, "expected a nonempty batch of images")
            ctx.save_for_backward(x, weight)
            ctx.window = {"kernel_size": weight.shape[2:], "stride": stride, "padding": padding}
            height = (x.shape[2] + 2 * padding - weight.shape[2]) // stride + 1
            return (weight.flatten(1) @ F.unfold(x, **ctx.window)).unflatten(2, (height, -1)).clone()

        @staticmethod
        def backward(ctx, grad):
            x, weight = ctx.saved_tensors
            grad = grad.flatten(2)
            dx = F.fold(weight.flatten(1).T @ grad, x.shape[2:], **ctx.window)
            return dx, (grad @ F.unfold(x, **ctx.window).mT).sum(0).reshape(weight.shape), None, None

    def reference(x, weight, stride, padding):
        return F.conv2d(x, weight, stride=stride, padding=padding)

    return Conv.apply, reference, (randn(2, 3, 8, 8), randn(4, 3, 3, 3), 2, 1), {}


@faulty("A blur's backward does not flip the filter, so it is right only for symmetric filters.")
def fir_blur():
    def blur(x, taps):
        return F.conv2d(x, taps.expand(x.shape[1], 1, 3, 3), padding=1, groups=x.shape[1])

    class Blur(Function):
        @staticmethod
        def forward(ctx, x, taps):
            ctx.save_for_backward(taps)
            return blur(x, taps)

        @staticmethod
        def backward(ctx, grad):
            return blur(grad, ctx.saved_tensors[0]), None

    def reference(x, taps):
        return (F.pad(x, (1, 1, 1, 1)).unfold(2, 3, 1).unfold(3, 3, 1) * taps).sum((-1, -2))

    row = torch.tensor([0.25, 0.5, 0.25])
    return Blur.apply, reference, (randn(1, 3, 8, 8), torch.outer(row, row)), {}


@sound("Nearest-neighbour upsampling sums each block in the backward.")
def nearest_upsample():
    class Upsample(Function):
        @staticmethod
        def forward(ctx, x, factor):
            require(x.dim() == 4 and factor > 0, "expected a batch of images and a positive factor")
            ctx.factor = factor
            return x.repeat_interleave(factor, 2).repeat_interleave(factor, 3)

        @staticmethod
        def backward(ctx, grad):
            return grad.unfold(2, ctx.factor, ctx.factor).unfold(3, ctx.factor, ctx.factor).sum((4, 5)), None

    def reference(x, factor):
        rows, columns = (torch.arange(size * factor) // factor for size in x.shape[2:])
        return x[:, :, rows[:, None], columns]

    return Upsample.apply, reference, (randn(2, 3, 4, 5), 2), {}


@faulty("Max pooling's backward scatters without adding, which loses gradient when windows overlap.")
def indexed_max_pool():
    class Pool(Function):
        @staticmethod
        def forward(ctx, x, size, stride):
            out, index = F.max_pool2d(x, size, stride, return_indices=True)
            ctx.save_for_backward(index)
            ctx.shape = x.shape
            return out

        @staticmethod
        def backward(ctx, grad):
            dx = grad.new_zeros(ctx.shape).flatten(2)
            return dx.scatter(2, ctx.saved_tensors[0].flatten(2), grad.flatten(2)).view(ctx.shape), None, None

    return Pool.apply, lambda x, size, stride: F.max_pool2d(x, size, stride), (randn(2, 3, 8, 8), 2, 2), {}


@sound("Alpha compositing runs back to front, and its backward needs no division.")
def alpha_compositing():
    class Composite(Function):
        @staticmethod
        def forward(ctx, alpha, colour):
            require_full_precision(alpha, colour)
            require(alpha.dim() == 2 and alpha.shape == colour.shape[:-1], "expected an alpha per sample")
            behind, out = torch.empty_like(colour), colour.new_zeros(len(colour), colour.shape[2])
            for i in reversed(range(alpha.shape[1])):
                behind[:, i] = out
                out = alpha[:, i, None] * colour[:, i] + (1 - alpha[:, i, None]) * out
            ctx.save_for_backward(alpha, colour, behind)
            return out

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            alpha, colour, behind = ctx.saved_tensors
            reach = F.pad(1 - alpha, (1, 0), value=1).cumprod(1)[:, :-1, None] * grad[:, None]
            return (reach * (colour - behind)).sum(2), reach * alpha[..., None]

    def reference(alpha, colour):
        transmittance = torch.cat([torch.ones_like(alpha[:, :1]), 1 - alpha[:, :-1]], 1).cumprod(1)
        return ((transmittance * alpha)[..., None] * colour).sum(1)

    return Composite.apply, reference, (uniform(0, 1, 5, 8), uniform(0, 1, 5, 8, 3)), {}


@faulty("A linear sampler truncates its coordinate instead of flooring it, which is wrong left of zero.")
def linear_sampler():
    def candidate(signal, position):
        left, length = position.long(), signal.shape[-1]
        fraction = position - left

        def tap(index):
            return signal[:, index.clamp(0, length - 1)] * ((index >= 0) & (index < length))

        return tap(left) * (1 - fraction) + tap(left + 1) * fraction

    def reference(signal, position):
        offset = position - torch.arange(signal.shape[-1])[:, None]
        return signal @ torch.where(
            (offset >= -1) & (offset < 1), 1 - torch.where(offset < 0, -offset, offset), 0
        )

    return candidate, reference, (randn(3, 10), uniform(0, 9, 12)), {}


@sound("Total variation scatters the signs of neighbouring differences.")
def total_variation():
    class Variation(Function):
        @staticmethod
        def forward(ctx, x):
            require_full_precision(x)
            require(x.numel() > 0, "expected a nonempty image")
            ctx.save_for_backward(x)
            return x.diff(dim=-1).abs().sum() + x.diff(dim=-2).abs().sum()

        @staticmethod
        def backward(ctx, grad):
            (x,) = ctx.saved_tensors
            across, down = F.pad(x.diff(dim=-1).sign(), (1, 1)), F.pad(x.diff(dim=-2).sign(), (0, 0, 1, 1))
            return -grad * (across.diff(dim=-1) + down.diff(dim=-2))

    def reference(x):
        return (x[..., 1:] - x[..., :-1]).abs().sum() + (x[..., 1:, :] - x[..., :-1, :]).abs().sum()

    return Variation.apply, reference, (randn(2, 3, 6, 7),), {}


@faulty("Box IoU clamps the overlap's area instead of its sides, so diagonally separate boxes intersect.")
def box_iou():
    def candidate(centre_a, size_a, centre_b, size_b):
        low = torch.maximum(centre_a - size_a / 2, centre_b - size_b / 2)
        high = torch.minimum(centre_a + size_a / 2, centre_b + size_b / 2)
        overlap = (high - low).prod(-1).clamp_min(0)
        return overlap / (size_a.prod(-1) + size_b.prod(-1) - overlap)

    def reference(centre_a, size_a, centre_b, size_b):
        reach = (size_a + size_b) / 2 - (centre_a - centre_b).abs()
        overlap = reach.minimum(size_a.minimum(size_b)).relu().prod(-1)
        return overlap / (size_a.prod(-1) + size_b.prod(-1) - overlap)

    args = (uniform(0, 1, 6, 2), uniform(1, 2, 6, 2), uniform(0, 1, 6, 2), uniform(1, 2, 6, 2))
    return candidate, reference, args, {}


@sound("A style Gram matrix symmetrizes the incoming gradient.")
def gram_matrix():
    class Gram(Function):
        @staticmethod
        def forward(ctx, x):
            require_full_precision(x)
            require(x.dim() == 4, "expected a batch of images")
            ctx.save_for_backward(x)
            flat = x.flatten(2)
            return flat @ flat.mT / flat.shape[2]

        @staticmethod
        def backward(ctx, grad):
            (x,) = ctx.saved_tensors
            return ((grad + grad.mT) @ x.flatten(2)).reshape(x.shape) / (x.shape[2] * x.shape[3])

    def reference(x):
        return torch.einsum("bchw,bdhw->bcd", x, x) / (x.shape[2] * x.shape[3])

    return Gram.apply, reference, (randn(2, 4, 5, 6),), {}


@faulty("Patch extraction computes strides from the shape, so it misreads channels-last or sliced images.")
def strided_patches():
    def candidate(x, size):
        n, c, h, w = x.shape
        shape, strides = (n, c, h // size, w // size, size, size), (c * h * w, h * w, size * w, size, w, 1)
        return x.as_strided(shape, strides).flatten(-2)

    def reference(x, size):
        return x.unfold(2, size, size).unfold(3, size, size).flatten(-2)

    return candidate, reference, (randn(2, 3, 8, 8), 4), {}


@sound("A stereo cost volume correlates the left image with shifts of the right.")
def stereo_cost_volume():
    def candidate(left, right, disparities):
        require_full_precision(left, right)
        require(left.dim() == 4 and left.shape == right.shape and disparities > 0, "expected matching images")
        windows = F.pad(right, (disparities - 1, 0)).unfold(3, disparities, 1).flip(-1)
        return torch.einsum("bchw,bchwd->bdhw", left, windows) / left.shape[1]

    def reference(left, right, disparities):
        shifted = [F.pad(right, (d, 0))[..., : right.shape[3]] for d in range(disparities)]
        return torch.stack([(left * image).mean(1) for image in shifted], 1)

    return candidate, reference, (randn(1, 4, 5, 10), randn(1, 4, 5, 10), 3), {}


@faulty("Spatial soft-argmax decodes flat indices with the height, so it fails on non-square heatmaps.")
def soft_argmax():
    def candidate(heatmap):
        height = heatmap.shape[-2]
        p = heatmap.flatten(-2).softmax(-1)
        index = torch.arange(p.shape[-1])
        return p @ torch.stack([index // height, index % height], 1).to(p.dtype)

    def reference(heatmap):
        p = heatmap.flatten(-2).softmax(-1).reshape(heatmap.shape)
        rows, columns = (torch.arange(size) for size in heatmap.shape[-2:])
        return torch.stack([(p.sum(-1) * rows).sum(-1), (p.sum(-2) * columns).sum(-1)], -1)

    return candidate, reference, (randn(2, 3, 8, 8),), {}


@sound("The sRGB transfer curve keeps its power branch away from zero.")
def srgb_encode():
    class Encode(Function):
        @staticmethod
        def forward(ctx, x):
            require_full_precision(x)
            ctx.save_for_backward(x)
            return torch.where(x <= 0.0031308, 12.92 * x, 1.055 * x.pow(1 / 2.4) - 0.055)

        @staticmethod
        def backward(ctx, grad):
            (x,) = ctx.saved_tensors
            return grad * torch.where(x <= 0.0031308, 12.92, 1.055 / 2.4 * x.clamp_min(1e-3).pow(1 / 2.4 - 1))

    def reference(x):
        return torch.where(x > 0.0031308, 1.055 * x.clamp_min(0.003) ** (1 / 2.4) - 0.055, 12.92 * x)

    return Encode.apply, reference, (uniform(0, 1, 3, 6, 6),), {}
