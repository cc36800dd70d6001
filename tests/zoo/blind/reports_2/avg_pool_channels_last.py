"""Average pooling's channels-last backward forgets the padding offset, so gradients are displaced."""

import torch
import torch.nn.functional as F

from .common import leaf, widen

SOURCE = "https://github.com/pytorch/pytorch/pull/188345"
FIX = "The backward applies the padding offset in every memory format."


def reference(x, kernel, stride=None, padding=0):
    return F.avg_pool2d(x, kernel, stride, padding)


def make(faulty):
    class AveragePool(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, kernel, stride, padding):
            ctx.geometry = x.shape, kernel, stride, padding
            ctx.channels_last = x.is_contiguous(memory_format=torch.channels_last) and not x.is_contiguous()
            return F.avg_pool2d(x, kernel, stride, padding)

        @staticmethod
        def backward(ctx, grad):
            (*_, height, width), kernel, stride, padding = ctx.geometry
            columns = grad.flatten(-2).repeat_interleave(kernel**2, -2) / kernel**2
            padded = F.fold(columns, (height + 2 * padding, width + 2 * padding), kernel, stride=stride)
            start = 0 if faulty and ctx.channels_last else padding
            return padded[..., start : start + height, start : start + width], None, None, None

    def avg_pool2d(x, kernel, stride=None, padding=0):
        return AveragePool.apply(widen(x), kernel, stride or kernel, padding).to(x.dtype)

    return avg_pool2d


def example():
    return (leaf(2, 3, 8, 8), 2), {}


def trigger():
    x = torch.randn(2, 3, 8, 8).contiguous(memory_format=torch.channels_last)
    return (x.requires_grad_(), 3), {"stride": 2, "padding": 1}
