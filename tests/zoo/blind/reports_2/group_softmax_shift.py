"""A grouped softmax shifts by the global maximum, so its epsilon swamps groups of low scores."""

import torch

from .common import leaf, widen

SOURCE = "https://github.com/pyg-team/pytorch_geometric/issues/2274"
FIX = "Each group is shifted by its own maximum, and needs no epsilon."


def reference(scores, index):
    out = scores.clone()
    for group in index.unique():
        out[index == group] = scores[index == group].softmax(0)
    return out


def make(faulty):
    def group_softmax(scores, index):
        x = widen(scores)
        groups, slot = index.unique(return_inverse=True)
        blank = x.new_zeros(len(groups), *x.shape[1:])
        if faulty:
            peak, eps = x.max(), 1e-16
        else:
            spread = slot.view(-1, *[1] * (x.ndim - 1)).expand_as(x)
            peak, eps = blank.scatter_reduce(0, spread, x, "amax", include_self=False)[slot], 0
        weights = (x - peak.detach()).exp()
        return (weights / (blank.index_add(0, slot, weights)[slot] + eps)).to(scores.dtype)

    return group_softmax


def example():
    return (leaf(16), torch.randint(4, (16,))), {}


def trigger():
    return (torch.tensor([0.5, -0.5, 58.0, 60.0], requires_grad=True), torch.tensor([0, 0, 1, 1])), {}
