"""Embeddings, scatter and gather."""

import torch
import torch.nn.functional as F

from .common import faulty, kernel, leaf, rows, sound, up


def embedding(bug, vocab=30, d=8, n=6, padding_idx=None):
    def forward(ctx, ids, table, padding_idx):
        ctx.save_for_backward(ids)
        ctx.shape, ctx.padding_idx = table.shape, padding_idx
        return table.index_select(0, ids.flatten()).view(*ids.shape, table.shape[1]).clone()

    def backward(ctx, g):
        ids, order = ctx.saved_tensors[0].flatten().sort(stable=True)
        g = rows(up(g))[order]
        grad = g.new_zeros(ctx.shape)
        if bug == "atomic":
            grad[ids] += g
        else:
            grad.index_add_(0, ids, g)
        if ctx.padding_idx if bug == "truthy" else ctx.padding_idx is not None:
            grad[ctx.padding_idx] = 0
        return None, grad, None

    apply = kernel("Embedding", forward, backward)

    def fn(ids, table, padding_idx=None):
        return apply(ids, table, padding_idx)

    def reference(ids, table, padding_idx=None):
        return F.embedding(ids, table, padding_idx)

    ids = (torch.randperm(2 * n) * 2 % vocab).view(2, n)
    return fn, reference, (ids, leaf(vocab, d)), {"padding_idx": padding_idx}


def scatter_mean(bug, n=20, d=5, size=4):
    def forward(ctx, src, index, size):
        count = torch.bincount(index, minlength=size)[:, None]
        count = count if bug else count.clamp_min(1)
        ctx.save_for_backward(index, count)
        return (up(src).new_zeros(size, src.shape[1]).index_add_(0, index, up(src)) / count).to(src.dtype)

    def backward(ctx, g):
        index, count = ctx.saved_tensors
        return (up(g) / count)[index], None, None

    def reference(src, index, size):
        out = src.new_zeros(size, src.shape[1])
        return out.scatter_reduce(0, index[:, None].expand_as(src), src, "mean", include_self=False)

    args = leaf(n, d), torch.randperm(n) % size, size
    return kernel("ScatterMean", forward, backward), reference, args, {}


def segment_max(bug, n=40, d=4, size=3):
    def forward(ctx, src, index, size):
        out, winner = src.new_zeros(size, src.shape[1]), torch.full((size, src.shape[1]), len(src))
        for s in index.unique().tolist():
            ids = (index == s).nonzero()[:, 0]
            top, at = src[ids].max(0)
            out[s], winner[s] = top.clamp_min(torch.finfo(src.dtype).tiny) if bug else top, ids[at]
        ctx.save_for_backward(winner)
        ctx.n = len(src)
        return out

    def backward(ctx, g):
        return g.new_zeros(ctx.n + 1, g.shape[1]).scatter_add(0, ctx.saved_tensors[0], g)[:-1], None, None

    def reference(src, index, size):
        parts = [src[index == s] for s in range(size)]
        return torch.stack([part.amax(0) if len(part) else part.sum(0) for part in parts])

    args = leaf(n, d), torch.randperm(n) % size, size
    return kernel("SegmentMax", forward, backward), reference, args, {}


ENTRIES = [
    sound("embedding", embedding, "Sorts the ids and accumulates rows in float32.", padding_idx=2),
    faulty("embedding_store", embedding, "atomic", "Repeated ids overwrite each other's gradients."),
    faulty("embedding_padded", embedding, "truthy", "Treats padding_idx=0 as None.", padding_idx=2),
    sound("scatter_mean", scatter_mean, "Sums, then divides by clamped counts."),
    faulty("graph_mean_pool", scatter_mean, "empty", "An empty segment gives NaN instead of zero."),
    sound("segment_max", segment_max, "At ties the first winner takes the whole gradient."),
    faulty("graph_max_pool", segment_max, "init", "Starts from FLT_MIN: wrong on all-negative segments."),
]
