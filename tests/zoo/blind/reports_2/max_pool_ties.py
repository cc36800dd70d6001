"""Max pooling's backward gives the whole gradient to every element that ties for the maximum."""

import torch
import torch.nn.functional as F

from .common import leaf, widen

SOURCE = "https://github.com/FluxML/NNlib.jl/issues/86"
FIX = "Only the first maximum of a window takes its gradient."


def reference(x, kernel, stride=None):
    return F.max_pool2d(x, kernel, stride)


def make(faulty):
    class WindowMax(torch.autograd.Function):
        @staticmethod
        def forward(ctx, windows):
            peak = windows.amax(-1, keepdim=True)
            winners = (windows == peak) | windows.isnan()
            ctx.save_for_backward(winners if faulty else winners & (winners.cumsum(-1) == 1))
            return peak.squeeze(-1).clone()

        @staticmethod
        def backward(ctx, grad):
            return torch.where(*ctx.saved_tensors, grad[..., None], 0)

    def max_pool2d(x, kernel, stride=None):
        step = stride or kernel
        windows = widen(x).unfold(-2, kernel, step).unfold(-2, kernel, step)
        return WindowMax.apply(windows.flatten(-2)).to(x.dtype)

    return max_pool2d


def example():
    return (leaf(2, 3, 8, 8), 2), {}


def trigger():
    return (torch.ones(1, 1, 7, 7, requires_grad=True), 3), {"stride": 2}
