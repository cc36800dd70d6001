"""Average pooling's backward divides an overhanging last window by the full kernel size."""

import torch
import torch.nn.functional as F

from .common import leaf, widen

SOURCE = "https://github.com/pytorch/pytorch/issues/198119"
FIX = "The backward divides by the clipped window, as the forward does."


def reference(x, kernel, stride=None, ceil_mode=False):
    return F.avg_pool1d(x, kernel, stride or kernel, ceil_mode=ceil_mode)


def make(faulty):
    class AveragePool(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, kernel, stride, ceil_mode):
            ctx.geometry = x.shape[-1], kernel, stride
            return F.avg_pool1d(x, kernel, stride, ceil_mode=ceil_mode)

        @staticmethod
        def backward(ctx, grad):
            length, kernel, stride = ctx.geometry
            starts = torch.arange(grad.shape[-1], device=grad.device) * stride
            share = grad / (kernel if faulty else (length - starts).clamp(max=kernel))
            total = grad.new_zeros(*grad.shape[:-1], length + kernel)
            for tap in range(kernel):
                total = total.index_add(-1, starts + tap, share)
            return total[..., :length], None, None, None

    def avg_pool1d(x, kernel, stride=None, ceil_mode=False):
        return AveragePool.apply(widen(x), kernel, stride or kernel, ceil_mode).to(x.dtype)

    return avg_pool1d


def example():
    return (leaf(2, 3, 16), 2), {}


def trigger():
    return (leaf(2, 3, 8), 3), {"ceil_mode": True}
