"""The cumulative product's backward divides by the input and returns zero where that is zero."""

import torch

from .common import leaf, widen

SOURCE = "https://github.com/tensorflow/tensorflow/issues/119430"
FIX = "The backward uses prefix products and a reverse recurrence, with no division."


def reference(x, dim=0):
    return x.cumprod(dim)


def make(faulty):
    class CumulativeProduct(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.cumprod(0)

        @staticmethod
        def backward(ctx, grad):
            (x,) = ctx.saved_tensors
            if faulty:
                tails = (grad * x.cumprod(0)).flip(0).cumsum(0).flip(0)
                return torch.where(x == 0, 0, tails / torch.where(x == 0, 1, x))
            if len(x) < 2:
                return grad
            prefixes, tails = [torch.ones_like(x[0])], [grad[-1]]
            for i in range(1, len(x)):
                prefixes.append(prefixes[-1] * x[i - 1])
                tails.append(grad[-1 - i] + x[-i] * tails[-1])
            return torch.stack(prefixes) * torch.stack(tails[::-1])

    def cumprod(x, dim=0):
        if x.ndim == 0:
            return x.clone()
        return CumulativeProduct.apply(widen(x).movedim(dim, 0)).movedim(0, dim).to(x.dtype)

    return cumprod


def example():
    return (leaf(4, 8),), {}


def trigger():
    return (torch.tensor([1.5, 0.0, 2.0, 3.0], requires_grad=True),), {}
