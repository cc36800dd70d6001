"""The Bessel function I0 is differentiated through an absolute value, so its slope at zero is 1."""

import torch

from .common import leaf, widen

SOURCE = "https://github.com/jax-ml/jax/issues/11479"
FIX = "I0 has a derivative rule of its own, I1."


def reference(x):
    return torch.special.i0(x)


def _from_scaled(x):
    size = torch.where(x >= 0, x, -x)
    root = (size / 2).exp()
    return root * torch.special.i0e(size) * root


class BesselI0(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return _from_scaled(x)

    @staticmethod
    def backward(ctx, grad):
        return grad * torch.special.i1(*ctx.saved_tensors)


def make(faulty):
    def i0(x):
        return (_from_scaled if faulty else BesselI0.apply)(widen(x)).to(x.dtype)

    return i0


def example():
    return (leaf(4, 8),), {}


def trigger():
    return (torch.tensor([0.0, 1.0], requires_grad=True),), {}
