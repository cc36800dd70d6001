"""The total variation loss gives equal probabilities the gradient of p < q, not zero."""

import torch

from .common import widen

SOURCE = "https://github.com/linkedin/Liger-Kernel/issues/1373"
FIX = "The gradient is the sign of the difference, which is zero at ties."


def reference(p, q):
    return (p - q).abs().sum() / (2 * len(p))


def make(faulty):
    class TotalVariation(torch.autograd.Function):
        @staticmethod
        def forward(ctx, p, q):
            ctx.save_for_backward(p, q)
            return 0.5 * (p - q).abs().sum() / len(p)

        @staticmethod
        def backward(ctx, grad):
            p, q = ctx.saved_tensors
            direction = 2 * (p > q).to(p.dtype) - 1 if faulty else (p - q).sign()
            grad_p = 0.5 * grad * direction / len(p)
            return grad_p, -grad_p

    def total_variation(p, q):
        return TotalVariation.apply(widen(p), widen(q)).to(p.dtype)

    return total_variation


def example():
    return (torch.randn(4, 16).softmax(1).requires_grad_(), torch.randn(4, 16).softmax(1)), {}


def trigger():
    p = torch.randn(4, 16).softmax(1)
    return (p.clone().requires_grad_(), p), {}
