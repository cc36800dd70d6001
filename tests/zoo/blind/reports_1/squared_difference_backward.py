"""The backward of a squared difference hands back its two inputs as their gradients."""

import torch

from .common import leaf

SOURCE = "https://github.com/SciSharp/TensorFlow.NET/issues/787"
FIX = "The backward applies the chain rule to the difference."


def reference(x, y):
    return (x - y) ** 2


def make(faulty):
    class SquaredDifference(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, y):
            ctx.save_for_backward(x, y)
            return (x - y).square()

        @staticmethod
        def backward(ctx, grad):
            x, y = ctx.saved_tensors
            if faulty:
                return x.clone(), y.clone()
            grad_x = 2 * (x - y) * grad
            return grad_x, -grad_x

    def squared_difference(x, y):
        return SquaredDifference.apply(*torch.broadcast_tensors(x, y))

    return squared_difference


def example():
    return (leaf(4, 8), leaf(4, 8)), {}


trigger = example
