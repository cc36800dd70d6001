import torch
import torch.nn.functional as F

from .common import leaf, widen

SOURCE = "https://github.com/ROCm/TransformerEngine/pull/336"
DESCRIPTION = "The mean cross entropy counts ignored tokens in its denominator."


def total_loss(logits, target, ignore_index):
    valid = target != ignore_index
    picked = widen(logits).log_softmax(-1).gather(-1, target.where(valid, 0)[:, None])[:, 0]
    return -picked.where(valid, 0).sum()


def reference(logits, target, ignore_index=-100):
    return F.cross_entropy(logits, target, ignore_index=ignore_index)


def faulty(logits, target, ignore_index=-100):
    return (total_loss(logits, target, ignore_index) / target.numel()).to(logits.dtype)


def fixed(logits, target, ignore_index=-100):
    return (total_loss(logits, target, ignore_index) / (target != ignore_index).sum()).to(logits.dtype)


def example():
    return (leaf(12, 20), torch.randint(20, (12,))), {}


def trigger():
    return (leaf(4, 20), torch.tensor([3, -100, 7, -100])), {}
