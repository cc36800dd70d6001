"""Max pooling's backward assigns instead of adding, so a maximum of several windows counts once."""

import torch
import torch.nn.functional as F

from .common import leaf, widen

SOURCE = "https://github.com/FluxML/Flux.jl/issues/1197"
FIX = "The backward adds the gradients of all windows that share a maximum."


def reference(x, kernel, stride=None, padding=0):
    return F.max_pool2d(x, kernel, stride, padding)


def make(faulty):
    class MaxPool(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, kernel, stride, padding):
            out, winners = F.max_pool2d(x, kernel, stride, padding, return_indices=True)
            ctx.save_for_backward(winners)
            ctx.shape = x.shape
            return out

        @staticmethod
        def backward(ctx, grad):
            (winners,) = ctx.saved_tensors
            blank = grad.new_zeros(ctx.shape).flatten(-2)
            write = blank.scatter if faulty else blank.scatter_add
            return write(-1, winners.flatten(-2), grad.flatten(-2)).view(ctx.shape), None, None, None

    def max_pool2d(x, kernel, stride=None, padding=0):
        return MaxPool.apply(widen(x), kernel, stride, padding).to(x.dtype)

    return max_pool2d


def example():
    return (leaf(2, 3, 8, 8), 2), {}


def trigger():
    return (leaf(2, 3, 8, 8), 3), {"stride": 2, "padding": 1}
