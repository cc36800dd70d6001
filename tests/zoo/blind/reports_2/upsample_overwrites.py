"""Nearest upsampling's backward overwrites the gradient that its input got from a skip connection."""

import torch

from .common import leaf, widen

SOURCE = "https://github.com/huggingface/candle/pull/3507"
FIX = "The upsampling's gradient is added to what the input already has."


def reference(x, factor=2):
    return x.repeat_interleave(factor, -1), x.clone()


def make(faulty):
    class UpsampleWithSkip(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor):
            ctx.layout = x.shape[-1], factor
            return x.repeat_interleave(factor, -1), x.clone()

        @staticmethod
        def backward(ctx, grad_upsampled, grad_skip):
            pooled = grad_upsampled.unflatten(-1, ctx.layout).sum(-1)
            return pooled if faulty else grad_skip + pooled, None

    def upsample_with_skip(x, factor=2):
        return tuple(out.to(x.dtype) for out in UpsampleWithSkip.apply(widen(x), factor))

    return upsample_with_skip


def example():
    return (leaf(2, 3, 8),), {}


trigger = example
