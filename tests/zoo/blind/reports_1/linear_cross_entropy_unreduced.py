"""A fused linear cross entropy scales every token's gradient by the first token's cotangent."""

import torch
import torch.nn.functional as F

from .common import leaf, widen

SOURCE = "https://github.com/linkedin/Liger-Kernel/issues/968"
FIX = "Each token's gradient is scaled by its own cotangent."


def reference(x, weight, target, ignore_index=-100, reduction="mean"):
    return F.cross_entropy(x @ weight.T, target, ignore_index=ignore_index, reduction=reduction)


def make(faulty):
    class TokenLosses(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight, labels, keep):
            ctx.save_for_backward(x, weight, labels, keep)
            picked = (x @ weight.T).log_softmax(1).gather(1, labels[:, None])[:, 0]
            return torch.where(keep, -picked, 0)

        @staticmethod
        def backward(ctx, grad):
            x, weight, labels, keep = ctx.saved_tensors
            slope = (x @ weight.T).softmax(1) - F.one_hot(labels, len(weight))
            scale = torch.where(keep, grad[:1] if faulty else grad, 0)
            grad_logits = slope * scale[:, None]
            return grad_logits @ weight, grad_logits.T @ x, None, None

    def linear_cross_entropy(x, weight, target, ignore_index=-100, reduction="mean"):
        keep = target != ignore_index
        loss = TokenLosses.apply(widen(x), widen(weight), target * keep, keep)
        if reduction != "none":
            loss = loss.sum() / (keep.sum() if reduction == "mean" else 1)
        return loss.to(x.dtype)

    return linear_cross_entropy


def example():
    return (leaf(8, 16), leaf(10, 16), torch.randint(10, (8,))), {}


def trigger():
    return example()[0], {"reduction": "none"}
