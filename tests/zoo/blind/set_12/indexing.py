"""Embeddings, graphs and expert routing."""

import math

import torch
import torch.nn.functional as F
from torch.autograd import Function

from .entry import faulty, sound
from .helpers import randn, require, require_full_precision, widen


def _segment_sum(x, index, count):
    return x.new_zeros(count, *x.shape[1:]).index_add(0, index, x)


def _segment_softmax(x, index, count):
    out = torch.zeros_like(x)
    for segment in range(count):
        out[index == segment] = x[index == segment].softmax(0)
    return out


@faulty("A row gather's backward uses indexed +=, which keeps only one of several repeated indices.")
def gather_rows():
    class Gather(Function):
        @staticmethod
        def forward(ctx, table, index):
            ctx.save_for_backward(index)
            ctx.shape = table.shape
            return table.index_select(0, index)

        @staticmethod
        def backward(ctx, grad):
            dtable = grad.new_zeros(ctx.shape)
            dtable[ctx.saved_tensors[0]] += grad
            return dtable, None

    return Gather.apply, lambda table, index: table[index], (randn(20, 8), torch.tensor([3, 7, 0, 15, 9])), {}


@sound("A weighted embedding bag scatters its gradient with index_add.")
def weighted_embedding_bag():
    class Bag(Function):
        @staticmethod
        def forward(ctx, table, index, weight):
            require_full_precision(table, weight)
            require(index.dim() == 2 and index.shape == weight.shape, "expected (bags, items) for both")
            ctx.save_for_backward(table, index, weight)
            return torch.einsum("bi,bid->bd", weight, F.embedding(index, table))

        @staticmethod
        def backward(ctx, grad):
            table, index, weight = ctx.saved_tensors
            dtable = _segment_sum(
                (weight[..., None] * grad[:, None]).flatten(0, 1), index.flatten(), len(table)
            )
            return dtable, None, (table[index] * grad[:, None]).sum(-1)

    def reference(table, index, weight):
        return (F.embedding(index, table) * weight[..., None]).sum(1)

    return Bag.apply, reference, (randn(20, 8), torch.randint(20, (4, 5)), randn(4, 5)), {}


@faulty("An embedding tests padding_idx for truth, so padding row 0 receives a gradient.")
def padded_embedding():
    class Embedding(Function):
        @staticmethod
        def forward(ctx, table, index, padding_idx):
            ctx.save_for_backward(index)
            ctx.rows, ctx.padding_idx = len(table), padding_idx
            return table[index]

        @staticmethod
        def backward(ctx, grad):
            dtable = _segment_sum(grad.reshape(-1, grad.shape[-1]), ctx.saved_tensors[0].flatten(), ctx.rows)
            if ctx.padding_idx:
                dtable[ctx.padding_idx] = 0
            return dtable, None, None

    def reference(table, index, padding_idx):
        return F.embedding(index, table, padding_idx)

    return Embedding.apply, reference, (randn(10, 8), torch.tensor([[0, 5, 7, 2], [0, 4, 2, 1]]), 1), {}


@sound("An edge softmax shifts each segment by its own maximum.")
def edge_softmax():
    class EdgeSoftmax(Function):
        @staticmethod
        def forward(ctx, x, index, count):
            require_full_precision(x)
            require(x.dim() == 1 and x.shape == index.shape, "expected one score per edge")
            require(((index >= 0) & (index < count)).all(), "index out of range")
            peak = x.new_full((count,), -math.inf).scatter_reduce(0, index.long(), x, "amax")
            e = (x - peak[index]).exp()
            p = e / _segment_sum(e, index, count)[index]
            ctx.save_for_backward(p, index)
            ctx.count = count
            return p

        @staticmethod
        def backward(ctx, grad):
            p, index = ctx.saved_tensors
            return p * (grad - _segment_sum(p * grad, index, ctx.count)[index]), None, None

    return EdgeSoftmax.apply, _segment_softmax, (randn(24), torch.randint(6, (24,)), 6), {}


@faulty("A graph softmax shifts by the global maximum, so a segment far below it underflows.")
def graph_readout_softmax():
    def candidate(x, index, count):
        e = (x - x.detach().max()).exp()
        return e / (_segment_sum(e, index, count)[index] + 1e-16)

    return candidate, _segment_softmax, (randn(20), torch.arange(20) // 5, 4), {}


@sound("Mean aggregation gives zeros for nodes without messages.")
def scatter_mean():
    class ScatterMean(Function):
        @staticmethod
        def forward(ctx, x, index, count):
            require(x.dim() == 2 and ((index >= 0) & (index < count)).all(), "expected rows and valid nodes")
            degree = torch.bincount(index, minlength=count).clamp_min(1)[:, None]
            ctx.save_for_backward(index, degree)
            return (_segment_sum(widen(x), index, count) / degree).to(x.dtype)

        @staticmethod
        def backward(ctx, grad):
            index, degree = ctx.saved_tensors
            return (widen(grad) / degree)[index], None, None

    def reference(x, index, count):
        member = (torch.arange(count)[:, None] == index).to(x.dtype)
        return member @ x / member.sum(1, keepdim=True).clamp_min(1)

    return ScatterMean.apply, reference, (randn(18, 4), torch.randint(7, (18,)), 7), {}


@faulty("Max pooling over points gives the whole gradient to every tied maximum.")
def point_max_pool():
    class MaxPool(Function):
        @staticmethod
        def forward(ctx, x):
            peak = x.amax(1)
            ctx.save_for_backward(x == peak[:, None])
            return peak

        @staticmethod
        def backward(ctx, grad):
            return grad[:, None] * ctx.saved_tensors[0]

    return MaxPool.apply, lambda x: x.amax(1), (randn(2, 16, 8),), {}


@sound("A sparse-dense product in coordinate form gives gradients to both the values and the features.")
def coo_spmm():
    class Spmm(Function):
        @staticmethod
        def forward(ctx, value, row, column, x):
            require_full_precision(value, x)
            require(x.dim() == 2 and value.shape == row.shape == column.shape, "expected a value per edge")
            ctx.save_for_backward(value, row, column, x)
            return _segment_sum(value[:, None] * x.index_select(0, column), row, len(x))

        @staticmethod
        def backward(ctx, grad):
            value, row, column, x = ctx.saved_tensors
            dx = _segment_sum(value[:, None] * grad[row], column, len(x))
            return (grad[row] * x[column]).sum(1), None, None, dx

    def reference(value, row, column, x):
        return x.new_zeros(len(x), len(x)).index_put((row, column), value, accumulate=True) @ x

    return (
        Spmm.apply,
        reference,
        (randn(20), torch.randint(8, (20,)), torch.randint(8, (20,)), randn(8, 5)),
        {},
    )


@faulty("Neighbour summation does not reverse the edges in its backward, so it fails on directed graphs.")
def neighbour_sum():
    class Propagate(Function):
        @staticmethod
        def forward(ctx, x, source, target):
            ctx.save_for_backward(source, target)
            return _segment_sum(x[source], target, len(x))

        @staticmethod
        def backward(ctx, grad):
            source, target = ctx.saved_tensors
            return _segment_sum(grad[source], target, len(grad)), None, None

    def reference(x, source, target):
        return (F.one_hot(target, len(x)).T @ F.one_hot(source, len(x))).to(x.dtype) @ x

    source, target = torch.tensor([0, 1, 1, 2, 2, 3, 3, 4]), torch.tensor([1, 0, 2, 1, 3, 2, 4, 3])
    return Propagate.apply, reference, (randn(5, 6), source, target), {}


@sound("A grouped matrix product sorts tokens by expert and restores their order.")
def grouped_expert_matmul():
    def candidate(x, weight, expert):
        require(x.dim() == 2 and expert.shape == x.shape[:1], "expected one expert per token")
        require(((expert >= 0) & (expert < len(weight))).all(), "expert out of range")
        order = expert.argsort(stable=True)
        groups = x[order].split(torch.bincount(expert, minlength=len(weight)).tolist())
        return torch.cat([group @ w for group, w in zip(groups, weight)])[order.argsort()]

    def reference(x, weight, expert):
        return torch.einsum("ti,tio->to", x, weight[expert])

    return candidate, reference, (randn(14, 6), randn(4, 6, 5), torch.randint(4, (14,))), {}


@faulty("Expert dispatch counts tokens with unique, so an idle expert shifts the later experts' weights.")
def expert_dispatch():
    def candidate(x, weight, expert):
        order = expert.argsort(stable=True)
        groups = x[order].split(expert.unique(return_counts=True)[1].tolist())
        return torch.cat([F.silu(group @ w) for group, w in zip(groups, weight)])[order.argsort()]

    def reference(x, weight, expert):
        return F.silu(torch.einsum("ti,tio->to", x, weight[expert]))

    return candidate, reference, (randn(32, 6), randn(4, 6, 8), torch.randint(4, (32,))), {}


@sound("A router takes the softmax of its top k logits and scatters the gradient back.")
def topk_router():
    class Router(Function):
        @staticmethod
        def forward(ctx, logits, k):
            top, index = logits.topk(k)
            p = top.softmax(-1)
            ctx.save_for_backward(p, index)
            ctx.shape = logits.shape
            return p

        @staticmethod
        def backward(ctx, grad):
            p, index = ctx.saved_tensors
            p, grad = widen(p), widen(grad)
            dtop = p * (grad - (p * grad).sum(-1, keepdim=True))
            return grad.new_zeros(ctx.shape).scatter(-1, index, dtop), None

    return Router.apply, lambda logits, k: logits.topk(k).values.softmax(-1), (randn(10, 8), 2), {}
