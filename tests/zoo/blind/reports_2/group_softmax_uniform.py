"""A grouped softmax exponentiates each group's maximum, not the shifted scores, so it is uniform."""

import torch

from .common import leaf, widen

SOURCE = "https://github.com/pyg-team/pytorch_geometric/issues/1354"
FIX = "Each group's maximum is subtracted from its scores."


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
        spread = slot.view(-1, *[1] * (x.ndim - 1)).expand_as(x)
        peak = blank.scatter_reduce(0, spread, x, "amax", include_self=False)[slot]
        weights = (peak if faulty else x - peak.detach()).exp()
        return (weights / blank.index_add(0, slot, weights)[slot]).to(scores.dtype)

    return group_softmax


def example():
    return (leaf(16), torch.randint(4, (16,))), {}


trigger = example
