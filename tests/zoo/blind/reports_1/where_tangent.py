"""In forward mode, a select returns a zero tangent when only its false branch has one."""

import torch
from torch.autograd import forward_ad

from .common import agrees, close, leaf

SOURCE = "https://github.com/ml-explore/mlx/issues/3627"
FIX = "Each branch's tangent is selected whether or not the other branch has one."


def reference(condition, a, b):
    return torch.where(condition, a, b)


def make(faulty):
    class Select(torch.autograd.Function):
        @staticmethod
        def forward(ctx, condition, a, b):
            ctx.set_materialize_grads(False)
            ctx.save_for_backward(condition)
            ctx.save_for_forward(condition)
            return torch.where(condition, a, b)

        @staticmethod
        def backward(ctx, grad):
            if grad is None:
                return None, None, None
            (condition,) = ctx.saved_tensors
            return None, torch.where(condition, grad, 0), torch.where(condition, 0, grad)

        @staticmethod
        def jvp(ctx, _, tangent_a, tangent_b):
            (condition,) = ctx.saved_tensors
            if tangent_a is None:
                return torch.zeros_like(tangent_b) if faulty else torch.where(condition, 0, tangent_b)
            return torch.where(condition, tangent_a, 0 if tangent_b is None else tangent_b)

    def where(condition, a, b):
        dtype = torch.result_type(a, b)
        return Select.apply(*torch.broadcast_tensors(condition, a.to(dtype), b.to(dtype)))

    return where


def compare(fn, reference, args, kwargs):
    condition, a, b = args
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(b, torch.ones_like(b))
        tangents = [forward_ad.unpack_dual(f(condition, a, dual)).tangent for f in (fn, reference)]
    return close(*tangents) and agrees(fn, reference, args, kwargs)


def example():
    return (torch.randn(4, 8) > 0, leaf(4, 8), leaf(4, 8)), {}


def trigger():
    return (torch.randn(4, 8) > 0, torch.zeros(4, 8), leaf(4, 8)), {}
