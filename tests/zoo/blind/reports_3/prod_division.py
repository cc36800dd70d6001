import torch

from .common import leaf, products_of_others, rows_along, widen

SOURCE = "https://github.com/tensorflow/tensorflow/issues/2641"
DESCRIPTION = "The gradient of a product divides it by each factor, which gives NaN at a zero."


class Prod(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, divide):
        ctx.save_for_backward(x)
        ctx.divide = divide
        return x.prod(-1)

    @staticmethod
    def backward(ctx, grad):
        x = widen(ctx.saved_tensors[0])
        others = x.prod(-1, keepdim=True) / x if ctx.divide else products_of_others(x)
        return grad[..., None] * others.conj(), None


def reference(x, dim=-1):
    return x.prod(dim)


def faulty(x, dim=-1):
    return Prod.apply(rows_along(x, dim), True)


def fixed(x, dim=-1):
    return Prod.apply(rows_along(x, dim), False)


def example():
    return (leaf(4, 5),), {}


def trigger():
    return (torch.tensor([[1.5, 0.0, -3.0]], requires_grad=True),), {}
