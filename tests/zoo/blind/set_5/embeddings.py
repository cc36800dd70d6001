"""Embeddings, scatters and gathers."""

import torch
import torch.nn.functional as F

from .common import Kernel, faulty, leaf, require, rows, sound, up


class Embedding(Kernel):
    def forward(ctx, ids, table, padding_idx):
        ctx.save_for_backward(ids)
        ctx.shape, ctx.padding_idx = table.shape, padding_idx
        return table[ids]

    def backward(ctx, g):
        ids, order = ctx.saved_tensors[0].flatten().sort()
        dw = up(g).new_zeros(ctx.shape).index_add_(0, ids, rows(up(g))[order])
        if ctx.padding_idx is not None:
            dw[ctx.padding_idx] = 0
        return None, dw, None


def plain_embedding(ids, table, padding_idx=None):
    return F.embedding(ids, table, padding_idx)


@sound("Sorts the ids before summing the gradient rows, and clears the padding row.")
def sorted_embedding(n=14, d=8):
    return Embedding.apply, plain_embedding, (torch.randint(20, (2, n)), leaf(20, d), 0), {}


@faulty("Tests padding_idx for truth, so padding row 0 is trained like any other.")
def padded_embedding(n=12, d=8):
    def fn(ids, table, padding_idx=None):
        return Embedding.apply(ids, table, padding_idx or None)

    return fn, plain_embedding, (torch.randint(16, (2, n)), leaf(16, d)), {"padding_idx": 1}


class NarrowEmbedding(Embedding):
    def backward(ctx, g):
        dw = g.new_zeros(ctx.shape)
        for i, row in zip(ctx.saved_tensors[0].flatten().tolist(), rows(g), strict=True):
            dw[i] += row
        return None, dw, None


@faulty("Adds gradient rows in bfloat16, so a frequent token's gradient stops growing.")
def atomic_embedding(n=16, d=8):
    def fn(ids, table):
        return NarrowEmbedding.apply(ids, table, None)

    def reference(ids, table):
        return up(table)[ids].to(table.dtype)

    return fn, reference, (torch.randint(50, (2, n)), leaf(50, d, dtype=torch.bfloat16)), {}


class GatherRows(Kernel):
    def forward(ctx, x, index):
        ctx.save_for_backward(index)
        ctx.shape = x.shape
        return x[index]

    def backward(ctx, g):
        dx = g.new_zeros(ctx.shape)
        dx[ctx.saved_tensors[0]] = g
        return dx, None


@faulty("The backward stores instead of adding, so a repeated index keeps one contribution.")
def gather_rows(n=20, d=8):
    return GatherRows.apply, lambda x, i: x.index_select(0, i), (leaf(n, d), torch.randperm(n)[:7]), {}


class ScatterMean(Kernel):
    def forward(ctx, x, index, size):
        count = index.bincount(minlength=size).clamp_min(1)[:, None]
        ctx.save_for_backward(index, count)
        return (up(x).new_zeros(size, x.shape[1]).index_add_(0, index, up(x)) / count).to(x.dtype)

    def backward(ctx, g):
        index, count = ctx.saved_tensors
        return (up(g) / count)[index], None, None


@sound("Clamps the counts, so empty segments give zero.")
def scatter_mean(n=30, d=6):
    def reference(x, index, size):
        zeros = x.new_zeros(size, x.shape[1])
        return zeros.scatter_reduce(0, index[:, None].expand_as(x), x, "mean", include_self=False)

    return ScatterMean.apply, reference, (leaf(n, d), torch.randint(8, (n,)), 8), {}


def plain_edge_softmax(score, node):
    return score.expand(len(score), -1).masked_fill(node[:, None] != node, float("-inf")).softmax(1).diag()


class EdgeSoftmax(Kernel):
    def forward(ctx, score, node):
        z, size = up(score), int(node.max()) + 1
        peak = z.new_zeros(size).scatter_reduce(0, node, z, "amax", include_self=False)
        e = (z - peak[node]).exp()
        p = e / z.new_zeros(size).index_add_(0, node, e)[node]
        ctx.save_for_backward(p, node)
        return p.to(score.dtype, copy=True)

    def backward(ctx, g):
        p, node = ctx.saved_tensors
        return p * (g - p.new_zeros(int(node.max()) + 1).index_add_(0, node, g * p)[node]), None


@sound("Subtracts each node's own maximum, and sums by scatter instead of through a dense mask.")
def edge_softmax(n=40, d=7):
    return EdgeSoftmax.apply, plain_edge_softmax, (leaf(n), torch.randint(d, (n,))), {}


class GlobalShiftSoftmax(EdgeSoftmax):
    def forward(ctx, score, node):
        e = (score - score.max()).exp()
        p = e / (e.new_zeros(int(node.max()) + 1).index_add_(0, node, e)[node] + 1e-16)
        ctx.save_for_backward(p, node)
        return p


@faulty("Subtracts the global maximum, so a segment some 40 below it vanishes into the epsilon.")
def segment_softmax(n=40, d=6):
    return GlobalShiftSoftmax.apply, plain_edge_softmax, (leaf(n), torch.randint(d, (n,))), {}


@sound("Finds each id's bag by binary search, which also handles empty bags.")
def embedding_bag_sum(n=24, d=8):
    def fn(ids, table, offsets):
        require(offsets[0] == 0 and bool((offsets.diff() >= 0).all()), "offsets must rise from 0")
        bag = torch.searchsorted(offsets.contiguous(), torch.arange(len(ids)), right=True) - 1
        wide = up(table)
        return wide.new_zeros(len(offsets), wide.shape[1]).index_add(0, bag, wide[ids]).to(table.dtype)

    def reference(ids, table, offsets):
        return F.embedding_bag(ids, table, offsets, mode="sum")

    return fn, reference, (torch.randint(30, (n,)), leaf(30, d), torch.tensor([0, n // 4, n // 2])), {}
