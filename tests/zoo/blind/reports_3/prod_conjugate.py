import torch

from .common import leaf, products_of_others, rows_along, widen

SOURCE = "https://github.com/ml-explore/mlx/pull/3433"
DESCRIPTION = "The gradient of a complex product does not conjugate the other factors."


class Prod(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, conjugate):
        ctx.save_for_backward(x)
        ctx.conjugate = conjugate
        return x.prod(-1)

    @staticmethod
    def backward(ctx, grad):
        others = products_of_others(widen(ctx.saved_tensors[0]))
        return grad[..., None] * (others.conj() if ctx.conjugate else others), None


def reference(x, dim=-1):
    return x.prod(dim)


def faulty(x, dim=-1):
    return Prod.apply(rows_along(x, dim), False)


def fixed(x, dim=-1):
    return Prod.apply(rows_along(x, dim), True)


def example():
    return (leaf(3, 6),), {}


def trigger():
    return (leaf(3, 6, dtype=torch.complex64),), {}
