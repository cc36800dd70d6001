"""Two scalars of equal value become one graph node, so each gets the sum of both gradients."""

import torch

from .common import leaf

SOURCE = "https://github.com/tinygrad/tinygrad/issues/9597"
FIX = "Each operand keeps a node of its own."


def reference(a, b):
    return a + b


def make(faulty):
    def node_key(position, operand):
        return (operand.dtype, operand.item()) if faulty and operand.ndim == 0 else position

    class Add(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.nodes = node_key(0, a), node_key(1, b)
            return a + b

        @staticmethod
        def backward(ctx, grad):
            totals = {}
            for node in ctx.nodes:
                totals[node] = totals.get(node, 0) + grad
            return tuple(totals[node] for node in ctx.nodes)

    def add(a, b):
        return Add.apply(a, b)

    return add


def example():
    return (leaf(4, 8), leaf(4, 8)), {}


def trigger():
    return (torch.tensor(2.0, requires_grad=True), torch.tensor(2.0, requires_grad=True)), {}
