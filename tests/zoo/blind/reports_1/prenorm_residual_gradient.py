"""A fused add and RMS norm sends the residual output's gradient through the norm's backward."""

import torch

from .common import leaf, widen

SOURCE = "https://github.com/Dao-AILab/quack/pull/53"
FIX = "The residual output's gradient is added after the norm's backward."


def reference(x, residual, weight, eps=1e-6):
    total = x + residual
    return total * (total.square().mean(-1, keepdim=True) + eps).rsqrt() * weight, total


def make(faulty):
    class PreNorm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, total, weight, eps):
            ctx.save_for_backward(total, weight)
            ctx.eps = eps
            return total * (total.square().mean(-1, keepdim=True) + eps).rsqrt() * weight, total.clone()

        @staticmethod
        def backward(ctx, grad_out, grad_total):
            total, weight = ctx.saved_tensors
            if faulty:
                grad_out, grad_total = grad_out + grad_total, 0
            scale = (total.square().mean(-1, keepdim=True) + ctx.eps).rsqrt()
            unit, weighted = total * scale, grad_out * weight
            through_norm = scale * (weighted - unit * (weighted * unit).mean(-1, keepdim=True))
            return through_norm + grad_total, (grad_out * unit).sum_to_size(weight.shape), None

    def add_rms_norm(x, residual, weight, eps=1e-6):
        out, total = PreNorm.apply(widen(x) + widen(residual), widen(weight), eps)
        return out.to(x.dtype), total.to(x.dtype)

    return add_rms_norm


def example():
    return (leaf(8, 32), leaf(8, 32), leaf(32)), {}


trigger = example
