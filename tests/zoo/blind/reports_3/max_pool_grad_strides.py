import torch
import torch.nn.functional as F

from .common import leaf, read_ignoring_strides

SOURCE = "https://github.com/torch/cunn/pull/199"
DESCRIPTION = "Max pooling's backward reads a strided incoming gradient as though it were contiguous."


class MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, kernel_size, stride, copy_grad):
        out, winners = F.max_pool2d(x, kernel_size, stride, return_indices=True)
        ctx.save_for_backward(winners)
        ctx.shape, ctx.copy_grad = x.shape, copy_grad
        return out

    @staticmethod
    def backward(ctx, grad):
        (winners,) = ctx.saved_tensors
        grad = read_ignoring_strides(grad.contiguous() if ctx.copy_grad else grad)
        dx = grad.new_zeros(ctx.shape).flatten(-2).scatter_add(-1, winners.flatten(-2), grad.flatten(-2))
        return dx.view(ctx.shape), None, None, None


def reference(x, kernel_size=2, stride=None):
    return F.max_pool2d(x, kernel_size, stride)


def faulty(x, kernel_size=2, stride=None):
    return MaxPool.apply(x, kernel_size, stride, False)


def fixed(x, kernel_size=2, stride=None):
    return MaxPool.apply(x, kernel_size, stride, True)


def example():
    return (leaf(2, 3, 8, 8),), {}


trigger = example


def trigger_cotangent(cotangent):
    return cotangent.mT.contiguous().mT
