"""Masked batch norm counts the mask before broadcasting it, so the moments are too large."""

import torch

from .common import leaf, widen

SOURCE = "https://github.com/keras-team/keras/issues/19848"
FIX = "The mask is counted after it is broadcast."


def reference(x, weight, bias, mask=None, eps=1e-3):
    kept = x.flatten(0, -2) if mask is None else x[mask.expand(x.shape[:-1])]
    return (x - kept.mean(0)) * (kept.var(0, correction=0) + eps).rsqrt() * weight + bias


def make(faulty):
    def batch_norm(x, weight, bias, mask=None, eps=1e-3):
        """Channels come last, and the boolean mask broadcasts to the other axes."""
        if mask is None:
            mask = torch.ones(x.shape[:-1], dtype=torch.bool, device=x.device)
        full = mask.expand(x.shape[:-1])
        count = (mask if faulty else full).sum()

        def average(values):
            return torch.where(full[..., None], values, 0).flatten(0, -2).sum(0) / count

        wide = widen(x)
        centred = wide - average(wide)
        return (centred * (average(centred.square()) + eps).rsqrt() * weight + bias).to(x.dtype)

    return batch_norm


def example():
    return (leaf(4, 6, 8), leaf(8), leaf(8)), {}


def trigger():
    mask = torch.tensor([[[True], [True], [False]], [[True], [False], [False]]])
    return (leaf(2, 3, 5, 8), leaf(8), leaf(8)), {"mask": mask}
