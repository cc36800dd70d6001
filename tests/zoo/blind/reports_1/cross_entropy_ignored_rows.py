"""Softmax cross entropy zeroes the loss of ignored rows but still sends them a gradient."""

import torch
import torch.nn.functional as F

from .common import leaf, widen

SOURCE = "https://github.com/PaddlePaddle/Paddle/pull/28622"
FIX = "Ignored rows get a zero gradient."


def reference(logits, target, ignore_index=-100):
    return F.cross_entropy(logits, target, ignore_index=ignore_index, reduction="none")


def make(faulty):
    class CrossEntropy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, logits, labels, keep):
            ctx.save_for_backward(logits, labels, keep)
            return torch.where(keep, -logits.log_softmax(1).gather(1, labels[:, None])[:, 0], 0)

        @staticmethod
        def backward(ctx, grad):
            logits, labels, keep = ctx.saved_tensors
            slope = logits.softmax(1) - F.one_hot(labels, logits.shape[1]) * keep[:, None]
            if not faulty:
                grad = torch.where(keep, grad, 0)
            return grad[:, None] * slope, None, None

    def cross_entropy(logits, target, ignore_index=-100):
        keep = target != ignore_index
        return CrossEntropy.apply(widen(logits), target * keep, keep).to(logits.dtype)

    return cross_entropy


def example():
    return (leaf(8, 10), torch.randint(10, (8,))), {}


def trigger():
    return (leaf(4, 5), torch.tensor([2, 0, 2, 4])), {"ignore_index": 2}
