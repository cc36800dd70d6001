"""Embeddings, scatters and gathers."""

import math

import torch
import torch.nn.functional as F
from torch.autograd import Function

from .common import faulty, first_order, leaf, rows, sound, tiles, up


class Embedding(Function):
    @staticmethod
    def forward(ctx, table, ids, padding_idx):
        ctx.save_for_backward(ids)
        ctx.shape, ctx.padding_idx = table.shape, padding_idx
        return table[ids]

    @first_order
    def backward(ctx, g):
        ids, order = ctx.saved_tensors[0].flatten().sort()
        unique, counts = ids.unique_consecutive(return_counts=True)
        dtable = up(g).new_zeros(ctx.shape)
        for row, run in zip(unique, rows(up(g))[order].split(counts.tolist()), strict=True):
            dtable[row] = run.sum(0)
        if ctx.padding_idx is not None:
            dtable[ctx.padding_idx] = 0
        return dtable, None, None


def embedding_reference(table, ids, padding_idx=None):
    return F.embedding(ids, table, padding_idx)


@sound("A deterministic backward: sorts the ids and sums each run in float32.")
def embedding_sorted(t=12, d=8):
    def fn(table, ids, padding_idx=None):
        return Embedding.apply(table, ids, padding_idx)

    return fn, embedding_reference, (leaf(15, d), torch.randint(15, (2, t))), {"padding_idx": 0}


@faulty("Tests padding_idx for truth, so padding row 0 still receives a gradient.")
def embedding_padded(t=12, d=8):
    def fn(table, ids, padding_idx=None):
        return Embedding.apply(table, ids, padding_idx if padding_idx else None)

    return fn, embedding_reference, (leaf(15, d), torch.randint(15, (2, t))), {"padding_idx": 1}


class GatherRows(Function):
    @staticmethod
    def forward(ctx, x, index):
        ctx.save_for_backward(index)
        ctx.shape = x.shape
        return x[index]

    @first_order
    def backward(ctx, g):
        dx = g.new_zeros(ctx.shape)
        dx[ctx.saved_tensors[0]] += g
        return dx, None


@faulty("The backward adds without atomics, so repeated indices lose gradient.")
def gather_rows(t=8, d=16):
    return (
        GatherRows.apply,
        lambda x, index: x.index_select(0, index),
        (leaf(40, d), torch.randperm(40)[:t]),
        {},
    )


@faulty("The maximum starts from zero, so a segment whose values are all negative returns zero.")
def scatter_max(t=48, d=4):
    def fn(x, index, size):
        return x.new_zeros(size, x.shape[1]).scatter_reduce(0, index[:, None].expand_as(x), x, "amax")

    def reference(x, index, size):
        parts = [x[index == i] for i in range(size)]
        return torch.stack([part.amax(0) if len(part) else part.sum(0) for part in parts])

    return fn, reference, (leaf(t, d), torch.randperm(t) % 3, 3), {}


class SegmentSum(Function):
    @staticmethod
    def forward(ctx, x, index, size):
        ctx.save_for_backward(index)
        out = up(x).new_zeros(size, *x.shape[1:])
        for t in tiles(len(x), 16):
            out.index_add_(0, index[t], up(x[t]))
        return out

    @staticmethod
    def backward(ctx, g):
        return g[ctx.saved_tensors[0]], None, None


@faulty("An empty bag divides zero by zero where the reference returns zeros.")
def embedding_bag_mean(t=14, d=8):
    def fn(table, ids, offsets):
        lengths = offsets.diff(append=torch.tensor([len(ids)]))
        total = SegmentSum.apply(table[ids], torch.repeat_interleave(lengths), len(offsets))
        return (total / lengths[:, None]).to(table.dtype)

    def reference(table, ids, offsets):
        return F.embedding_bag(ids, table, offsets, mode="mean")

    return fn, reference, (leaf(20, d), torch.randint(20, (t,)), torch.tensor([0, 3, 7, 9])), {}


@sound("Tiled float32 adds, with empty segments left at zero.")
def scatter_mean(t=25, d=6):
    def fn(x, index, size):
        counts = index.bincount(minlength=size).clamp_min(1)
        return (SegmentSum.apply(x, index, size) / counts[:, None]).to(x.dtype)

    def reference(x, index, size):
        return torch.stack([x[index == i].sum(0) / max(int((index == i).sum()), 1) for i in range(size)])

    return fn, reference, (leaf(t, d, dtype=torch.float16), torch.randint(7, (t,)), 7), {}


class EdgeSoftmax(Function):
    @staticmethod
    def forward(ctx, x, node, size):
        z = up(x)
        top = z.new_full((size, z.shape[1]), -math.inf).scatter_reduce(
            0, node[:, None].expand_as(z), z, "amax"
        )
        p = (z - top[node]).exp()
        p = p / torch.zeros_like(top).index_add_(0, node, p)[node]
        ctx.save_for_backward(p, node)
        ctx.size = size
        return p.to(x.dtype, copy=True)

    @first_order
    def backward(ctx, g):
        p, node = ctx.saved_tensors
        return p * (g - p.new_zeros(ctx.size, p.shape[1]).index_add_(0, node, p * g)[node]), None, None


@sound("Subtracts each node's own maximum; edges may come in any order.")
def edge_softmax(t=30, d=4):
    def reference(x, node, size):
        out = torch.zeros_like(x)
        for i in range(size):
            out[node == i] = x[node == i].softmax(0)
        return out

    return EdgeSoftmax.apply, reference, (leaf(t, d), torch.randint(6, (t,)), 6), {}


@sound("Gathers and scatters along edges instead of building the adjacency matrix; repeated edges add.")
def coo_spmm(t=40, d=8):
    def fn(weight, source, target, x):
        return SegmentSum.apply(up(x)[source] * weight[:, None], target, len(x)).to(x.dtype)

    def reference(weight, source, target, x):
        return x.new_zeros(len(x), len(x)).index_put((target, source), weight, accumulate=True) @ x

    return fn, reference, (leaf(t), torch.randint(10, (t,)), torch.randint(10, (t,)), leaf(10, d)), {}
