import torch

from .common import leaf

SOURCE = "https://github.com/pytorch/pytorch/issues/171704"
DESCRIPTION = "The gradient of trace steps past the diagonal's end in a tall matrix and wraps round."


class Trace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, stop_at_diagonal):
        ctx.shape, ctx.stop_at_diagonal = x.shape, stop_at_diagonal
        return x.diagonal().sum()

    @staticmethod
    def backward(ctx, grad):
        rows, cols = ctx.shape
        offsets = torch.arange(0, rows * cols, cols + 1, device=grad.device)
        if ctx.stop_at_diagonal:
            offsets = offsets[: min(rows, cols)]
        return grad.new_zeros(rows * cols).index_put((offsets,), grad).view(rows, cols), None


def reference(x):
    return x.diagonal().sum()


def faulty(x):
    return Trace.apply(x, False)


def fixed(x):
    return Trace.apply(x, True)


def example():
    return (leaf(5, 5),), {}


def trigger():
    return (leaf(7, 3),), {}
