"""Backends with one planted fault each. Scripts of their failures copy code from this file."""

import torch

from harness.backends.torch import TorchBackend
from harness.helpers.sequences import sequence_pool


class LongRows(torch.autograd.Function):
    """The gradient is wrong for rows above 4 elements."""

    @staticmethod
    def forward(ctx, x, dim):
        y = x.softmax(dim)
        ctx.y, ctx.dim = y.clone(), dim
        return y

    @staticmethod
    def backward(ctx, g):
        y = ctx.y
        total = (g * y).sum(ctx.dim, keepdim=True)
        return y * (g - total * (y.ndim == 0 or y.shape[ctx.dim] <= 4)), None


def long_rows(x, *, dim):
    return LongRows.apply(x, dim)


def reads_as_dense(x):
    return torch.exp(x.as_strided(x.shape, torch.empty(x.shape).stride()))


class WrongTangent(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.x = x
        return x.sin()

    @staticmethod
    def backward(ctx, g):
        return g * ctx.x.cos().conj()

    @staticmethod
    def jvp(ctx, tangent):
        return -tangent * ctx.x.cos()


class FlatSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = -x.sin()
        return x.cos()

    @staticmethod
    def backward(ctx, g):
        return g * ctx.slope


def doubled_pool(x, **options):
    return sequence_pool(x.with_data(2 * x.data - x.data.detach()), **options)


def refuses(x):
    raise RuntimeError("out of registers")


class Faulty(TorchBackend):
    ops = {
        "softmax": long_rows,
        "exp": reads_as_dense,
        "sin": WrongTangent.apply,
        "cos": FlatSlope.apply,
        "tanh": lambda x: x.tanh() + 0.5,
        "sequence_pool": doubled_pool,
        "log": refuses,
    }
