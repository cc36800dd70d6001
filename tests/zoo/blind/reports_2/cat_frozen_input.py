"""Concatenation's backward does not step past inputs that take no gradient, so later slices shift."""

import torch

from .common import leaf

SOURCE = "https://github.com/tracel-ai/burn/pull/4069"
FIX = "The offset advances past every input."


def reference(*tensors, dim=0):
    return torch.cat(tensors, dim)


def make(faulty):
    class Concatenate(torch.autograd.Function):
        @staticmethod
        def forward(ctx, dim, *tensors):
            ctx.dim, ctx.sizes = dim, [tensor.shape[dim] for tensor in tensors]
            return torch.cat(tensors, dim)

        @staticmethod
        def backward(ctx, grad):
            pieces, offset = [], 0
            for size, needed in zip(ctx.sizes, ctx.needs_input_grad[1:]):
                pieces.append(grad.narrow(ctx.dim, offset, size) if needed else None)
                if needed or not faulty:
                    offset += size
            return None, *pieces

    def cat(*tensors, dim=0):
        return Concatenate.apply(dim, *tensors)

    return cat


def example():
    return (leaf(2, 8), leaf(3, 8)), {}


def trigger():
    return (torch.randn(2, 8), leaf(3, 8)), {}
