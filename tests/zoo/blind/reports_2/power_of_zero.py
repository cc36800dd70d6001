"""The gradient of a power in its exponent multiplies zero by log(0) at a zero base, giving NaN."""

import torch

from .common import leaf, widen

SOURCE = "https://github.com/ml-explore/mlx/issues/628"
FIX = "The exponent's gradient is zero at a zero base."


def reference(base, exponent):
    return base**exponent


def make(faulty):
    class Power(torch.autograd.Function):
        @staticmethod
        def forward(ctx, base, exponent):
            out = base.pow(exponent)
            ctx.save_for_backward(base, exponent, out)
            return out

        @staticmethod
        def backward(ctx, grad):
            base, exponent, out = ctx.saved_tensors
            by_base = torch.where(exponent == 0, 0, exponent * base.pow(exponent - 1))
            if not faulty:
                base = torch.where((base == 0) & (exponent >= 0), 1, base)
            return grad * by_base, grad * (out * base.log())

    def power(base, exponent):
        out = Power.apply(*torch.broadcast_tensors(widen(base), widen(exponent)))
        return out.to(torch.result_type(base, exponent))

    return power


def example():
    return ((torch.rand(4, 8) + 0.5).requires_grad_(), leaf(4, 8)), {}


def trigger():
    return (torch.zeros(2, requires_grad=True), torch.ones(2, requires_grad=True)), {}
