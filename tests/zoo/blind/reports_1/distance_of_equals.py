"""The Euclidean distance's backward divides zero by zero when the two inputs are equal."""

import torch

from .common import leaf, widen

SOURCE = "https://github.com/PaddlePaddle/Paddle/pull/32448"
FIX = "The gradient is zero at zero distance."


def reference(x, y):
    return torch.dist(x, y)


def make(faulty):
    class Norm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, difference):
            norm = torch.linalg.vector_norm(difference)
            ctx.save_for_backward(difference, norm)
            return norm

        @staticmethod
        def backward(ctx, grad):
            difference, norm = ctx.saved_tensors
            if faulty:
                return grad * (difference / norm)
            return grad * torch.where(norm == 0, 0, difference / torch.where(norm == 0, 1, norm))

    def dist(x, y):
        return Norm.apply(widen(x) - widen(y)).to(torch.result_type(x, y))

    return dist


def example():
    return (leaf(4, 8), leaf(4, 8)), {}


def trigger():
    x = torch.randn(4, 8)
    return (x.clone().requires_grad_(), x.requires_grad_()), {}
