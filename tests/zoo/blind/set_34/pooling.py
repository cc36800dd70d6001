"""Pooling, resampling and image filters."""

import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable

from .common import param


class MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, size, stride):
        out, index = F.max_pool2d(x, size, stride, return_indices=True)
        ctx.save_for_backward(index)
        ctx.shape = x.shape
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        dx = grad.new_zeros(ctx.shape)
        dx.flatten(-2).scatter_(-1, ctx.saved_tensors[0].flatten(-2), grad.flatten(-2))
        return dx, None, None


def max_pool(x, size=2, stride=2):
    return MaxPool.apply(x, size, stride)


def max_pool_reference(x, size=2, stride=2):
    return F.max_pool2d(x, size, stride)


def build_max_pool():
    return max_pool, max_pool_reference, (param(2, 3, 8, 8),), {"size": 2, "stride": 2}


class AdaptiveAvgPool(torch.autograd.Function):
    @staticmethod
    def bins(x, length, count):
        cell, position = torch.arange(count, device=x.device)[:, None], torch.arange(length, device=x.device)
        inside = (position >= cell * length // count) & (position < -(-(cell + 1) * length // count))
        return inside.to(x.dtype) / inside.sum(1, keepdim=True)

    @staticmethod
    def forward(ctx, x, height, width):
        rows, cols = AdaptiveAvgPool.bins(x, x.shape[-2], height), AdaptiveAvgPool.bins(x, x.shape[-1], width)
        ctx.save_for_backward(rows, cols)
        return rows @ x @ cols.T

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        rows, cols = ctx.saved_tensors
        return rows.T @ grad @ cols, None, None


def adaptive_avg_pool(x, height, width):
    return AdaptiveAvgPool.apply(x, height, width)


def adaptive_avg_pool_reference(x, height, width):
    return F.adaptive_avg_pool2d(x, (height, width))


def build_adaptive_avg_pool():
    return adaptive_avg_pool, adaptive_avg_pool_reference, (param(2, 3, 7, 9), 3, 4), {}


class BorderAvgPool(torch.autograd.Function):
    @staticmethod
    def window_sum(x, radius):
        size = 2 * radius + 1
        return F.pad(x, (radius,) * 4).unfold(-2, size, 1).unfold(-2, size, 1).sum((-2, -1))

    @staticmethod
    def forward(ctx, x, radius):
        ctx.radius = radius
        return BorderAvgPool.window_sum(x, radius) / BorderAvgPool.window_sum(
            x.new_ones(x.shape[-2:]), radius
        )

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        return BorderAvgPool.window_sum(grad, ctx.radius) / (2 * ctx.radius + 1) ** 2, None


def border_avg_pool(x, radius=1):
    return BorderAvgPool.apply(x, radius)


def border_avg_pool_reference(x, radius=1):
    return F.avg_pool2d(x, 2 * radius + 1, 1, radius, count_include_pad=False)


def build_border_avg_pool():
    return border_avg_pool, border_avg_pool_reference, (param(1, 2, 6, 6),), {}


class BoxBlur(torch.autograd.Function):
    @staticmethod
    def blur(x, radius):
        size = 2 * radius + 1
        rows = F.pad(x, (radius,) * 4).unfold(-1, size, 1).mean(-1)
        return rows.unfold(-2, size, 1).mean(-1)

    @staticmethod
    def forward(ctx, x, radius):
        ctx.radius = radius
        return BoxBlur.blur(x, radius)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        return BoxBlur.blur(grad, ctx.radius), None


def box_blur(x, radius=1):
    return BoxBlur.apply(x, radius)


def box_blur_reference(x, radius=1):
    return F.avg_pool2d(F.pad(x, (radius,) * 4), 2 * radius + 1, 1)


def build_box_blur():
    return box_blur, box_blur_reference, (param(1, 2, 7, 6),), {"radius": 2}


class BilinearSample(torch.autograd.Function):
    @staticmethod
    def forward(ctx, image, points):
        _, height, width = image.shape
        pixel = (points + 1) * points.new_tensor([width - 1, height - 1]) / 2
        corner = pixel.floor()
        (x0, y0), (fx, fy) = corner.long().T, (pixel - corner).T
        ctx.taps, ctx.shape, out = [], image.shape, 0.0
        for y, wy, sy in ((y0, 1 - fy, -1), (y0 + 1, fy, 1)):
            for x, wx, sx in ((x0, 1 - fx, -1), (x0 + 1, fx, 1)):
                inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
                index = (y * width + x) * inside
                value = image.flatten(1)[:, index] * inside
                ctx.taps.append((index, wx * wy * inside, value, torch.stack([sx * wy, sy * wx], 1)))
                out = out + value * wx * wy
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        dimage, dpixel = grad.new_zeros(ctx.shape), 0.0
        for index, weight, value, slope in ctx.taps:
            dimage.flatten(1).index_add_(1, index, grad * weight)
            dpixel = dpixel + (grad * value).sum(0)[:, None] * slope
        return dimage, dpixel * (grad.new_tensor(ctx.shape[1:]) - 1) / 2


def bilinear_sample(image, points):
    return BilinearSample.apply(image, points)


def bilinear_sample_reference(image, points):
    return F.grid_sample(image[None], points[None, None], align_corners=True)[0, :, 0]


def build_bilinear_sample():
    return (
        bilinear_sample,
        bilinear_sample_reference,
        (param(3, 6, 6), (torch.rand(7, 2) * 2 - 1).requires_grad_()),
        {},
    )


class TotalVariation(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, eps):
        down, right = x.diff(dim=-2), x.diff(dim=-1)
        down_norm, right_norm = (down.square() + eps**2).sqrt(), (right.square() + eps**2).sqrt()
        ctx.save_for_backward(down / down_norm, right / right_norm)
        return down_norm.sum() + right_norm.sum()

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        down, right = ctx.saved_tensors
        return -grad * (F.pad(down, (0, 0, 1, 1)).diff(dim=-2) + F.pad(right, (1, 1)).diff(dim=-1)), None


def total_variation(x, eps=0.01):
    return TotalVariation.apply(x, eps)


def total_variation_reference(x, eps=0.01):
    steps = x[..., 1:, :] - x[..., :-1, :], x[..., 1:] - x[..., :-1]
    return sum((step**2 + eps**2).sqrt().sum() for step in steps)


def build_total_variation():
    return total_variation, total_variation_reference, (param(2, 5, 6),), {}


class PixelShuffle(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        n, _, h, w = x.shape
        ctx.shape, ctx.factor = x.shape, factor
        cells = x.reshape(n, -1, factor, factor, h, w).permute(0, 1, 4, 2, 5, 3)
        return cells.reshape(n, -1, h * factor, w * factor)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        n, _, h, w = ctx.shape
        cells = grad.reshape(n, -1, h, ctx.factor, w, ctx.factor)
        return cells.permute(0, 1, 5, 3, 2, 4).reshape(ctx.shape), None


def pixel_shuffle(x, factor):
    return PixelShuffle.apply(x, factor)


def pixel_shuffle_reference(x, factor):
    return F.pixel_shuffle(x, factor)


def build_pixel_shuffle():
    return pixel_shuffle, pixel_shuffle_reference, (param(2, 8, 3, 3), 2), {}


def box_iou(first, second):
    sides = torch.minimum(first[:, 2:], second[:, 2:]) - torch.maximum(first[:, :2], second[:, :2])
    overlap = sides.prod(1).clamp_min(0)
    areas = (first[:, 2:] - first[:, :2]).prod(1) + (second[:, 2:] - second[:, :2]).prod(1)
    return overlap / (areas - overlap)


def box_iou_reference(first, second):
    (ax0, ay0, ax1, ay1), (bx0, by0, bx1, by1) = first.T, second.T
    overlap = (ax1.minimum(bx1) - ax0.maximum(bx0)).relu() * (ay1.minimum(by1) - ay0.maximum(by0)).relu()
    return overlap / ((ax1 - ax0) * (ay1 - ay0) + (bx1 - bx0) * (by1 - by0) - overlap)


def build_box_iou():
    first, second = torch.rand(2, 6, 4) + torch.tensor([0.0, 0.0, 2.0, 2.0])
    return box_iou, box_iou_reference, (first.clone().requires_grad_(), second.clone()), {}
