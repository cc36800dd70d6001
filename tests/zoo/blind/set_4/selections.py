"""Maxima, top-k and sorting, where ties decide what is right."""

import torch
import torch.nn.functional as F

from .common import faulty, leaf, sound


class RowMax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        peak = x.max(-1).values
        ctx.save_for_backward(x == peak[..., None])
        return peak

    @staticmethod
    def backward(ctx, grad):
        (winners,) = ctx.saved_tensors
        return winners * (grad / winners.sum(-1))[..., None]


class EveryWinnerRowMax(RowMax):
    @staticmethod
    def backward(ctx, grad):
        (winners,) = ctx.saved_tensors
        return winners * grad[..., None]


def row_max(x):
    return x.amax(-1)


def tied(*shape):
    return torch.randn(shape).round().requires_grad_()


@sound("Tied maxima share the gradient equally, as in amax.")
def max_splits_ties():
    return RowMax.apply, row_max, (tied(8, 12),), {}


@sound("One of the tied maxima takes the whole gradient, a valid subgradient that differs from amax's.")
def max_picks_one_of_ties():
    return lambda x: x.gather(-1, x.argmax(-1, keepdim=True)).squeeze(-1), row_max, (leaf(8, 12),), {}


@faulty("Every tied maximum gets the whole gradient, which is no subgradient; the example has no ties.")
def max_duplicates_grad_at_ties():
    return EveryWinnerRowMax.apply, row_max, (leaf(8, 12),), {}


def top_k_gates(logits, k):
    best = logits.argsort(dim=-1, descending=True, stable=True)[..., :k]
    return torch.zeros_like(logits).scatter(-1, best, logits.gather(-1, best).softmax(-1))


@sound("Ranks by counting, with ties going to the lower index as in the stable sort.")
def top_k_gates_by_rank():
    def fn(logits, k):
        own, other = logits[..., :, None], logits[..., None, :]
        index = torch.arange(logits.shape[-1])
        rank = ((other > own) | ((other == own) & (index < index[:, None]))).sum(-1)
        return logits.masked_fill(rank >= k, -torch.inf).softmax(-1)

    return fn, top_k_gates, (tied(10, 8), 2), {}


@faulty("Thresholding at the k-th value opens more than k gates when that value is tied.")
def top_k_gates_by_threshold():
    def fn(logits, k):
        threshold = logits.topk(min(k, logits.shape[-1])).values[..., -1:]
        return logits.masked_fill(logits < threshold, -torch.inf).softmax(-1)

    return fn, top_k_gates, (leaf(10, 8), 2), {}


@sound("Overlapping windows add their gradients, and the first of tied maxima wins as in max_pool1d.")
def max_pool_with_indices():
    def reference(x, size, stride):
        return F.max_pool1d(x, size, stride, return_indices=True)

    def fn(x, size, stride):
        within = x.unfold(-1, size, stride).argmax(-1)
        index = within + stride * torch.arange(within.shape[-1])
        return x.gather(-1, index), index

    return fn, reference, (tied(2, 3, 17), 3, 2), {}


@sound("Sums the k hardest losses; a sort and topk may pick different tied ones, and both are valid.")
def hard_example_mining():
    def reference(losses, k):
        return losses.sort(descending=True).values[..., :k].sum(-1)

    def fn(losses, k):
        return losses.topk(min(k, losses.shape[-1]), sorted=False).values.sum(-1)

    return fn, reference, (torch.rand(4, 30, requires_grad=True), 5), {}
