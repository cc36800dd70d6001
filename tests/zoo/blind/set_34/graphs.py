"""Graph networks, embeddings and sparse reductions."""

import math

import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable

from .common import param, positive


class PaddedEmbedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx, table, ids, padding_idx):
        ctx.save_for_backward(ids)
        ctx.shape, ctx.padding_idx = table.shape, padding_idx
        return table[ids]

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        (ids,) = ctx.saved_tensors
        dtable = grad.new_zeros(ctx.shape).index_add_(0, ids.flatten(), grad.reshape(-1, ctx.shape[1]))
        if ctx.padding_idx:
            dtable[ctx.padding_idx] = 0
        return dtable, None, None


def padded_embedding(table, ids, padding_idx=None):
    return PaddedEmbedding.apply(table, ids, padding_idx)


def padded_embedding_reference(table, ids, padding_idx=None):
    return F.embedding(ids, table, padding_idx)


def build_padded_embedding():
    return (
        padded_embedding,
        padded_embedding_reference,
        (param(8, 4), torch.tensor([[1, 0, 3, 7], [2, 3, 7, 7]])),
        {"padding_idx": 7},
    )


class EdgeSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, target, nodes):
        index = target[:, None].expand_as(logits)
        peak = logits.new_full((nodes, logits.shape[1]), -math.inf).scatter_reduce_(0, index, logits, "amax")
        out = (logits - peak[target]).exp()
        out /= torch.zeros_like(peak).index_add_(0, target, out)[target]
        ctx.save_for_backward(out, target)
        ctx.shape = peak.shape
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        out, target = ctx.saved_tensors
        return out * (grad - grad.new_zeros(ctx.shape).index_add_(0, target, grad * out)[target]), None, None


def edge_softmax(logits, target, nodes):
    return EdgeSoftmax.apply(logits, target, nodes)


def edge_softmax_reference(logits, target, nodes):
    out = torch.zeros_like(logits)
    for node in range(nodes):
        out[target == node] = logits[target == node].softmax(0)
    return out


def build_edge_softmax():
    return edge_softmax, edge_softmax_reference, (param(12, 2), torch.randint(5, (12,)), 5), {}


class ScatterMean(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, index, segments):
        counts = index.bincount(minlength=segments)[:, None]
        ctx.save_for_backward(index, counts)
        return x.new_zeros(segments, x.shape[1]).index_add_(0, index, x) / counts

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        index, counts = ctx.saved_tensors
        return grad[index] / counts[index], None, None


def scatter_mean(x, index, segments):
    return ScatterMean.apply(x, index, segments)


def scatter_mean_reference(x, index, segments):
    members = F.one_hot(index, segments).T.to(x.dtype)
    return members @ x / members.sum(1, keepdim=True).clamp_min(1)


def build_scatter_mean():
    return scatter_mean, scatter_mean_reference, (param(8, 3), torch.tensor([0, 0, 1, 2, 1, 3, 2, 0]), 4), {}


class WeightedEmbeddingBag(torch.autograd.Function):
    @staticmethod
    def forward(ctx, table, ids, weights):
        ctx.save_for_backward(table, ids, weights)
        return torch.bmm(weights[:, None], F.embedding(ids, table))[:, 0].clone()

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        table, ids, weights = ctx.saved_tensors
        rows, slot = ids.flatten().unique(return_inverse=True)
        pieces = (weights[..., None] * grad[:, None]).flatten(0, 1)
        dtable = grad.new_zeros(table.shape)
        dtable[rows] = grad.new_zeros(len(rows), table.shape[1]).index_add_(0, slot, pieces)
        return dtable, None, (table[ids] * grad[:, None]).sum(-1)


def weighted_embedding_bag(table, ids, weights):
    return WeightedEmbeddingBag.apply(table, ids, weights)


def weighted_embedding_bag_reference(table, ids, weights):
    return (table[ids] * weights[..., None]).sum(1)


def build_weighted_embedding_bag():
    return (
        weighted_embedding_bag,
        weighted_embedding_bag_reference,
        (param(9, 4), torch.randint(9, (3, 5)), param(3, 5)),
        {},
    )


class GraphPropagate(torch.autograd.Function):
    @staticmethod
    def spread(x, source, target, weight):
        return torch.zeros_like(x).index_add_(0, target, x[source] * weight[:, None])

    @staticmethod
    def forward(ctx, x, source, target, weight):
        ctx.save_for_backward(x, source, target, weight)
        return GraphPropagate.spread(x, source, target, weight)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        x, source, target, weight = ctx.saved_tensors
        return (
            GraphPropagate.spread(grad, source, target, weight),
            None,
            None,
            (grad[target] * x[source]).sum(1),
        )


def graph_propagate(x, source, target, weight):
    return GraphPropagate.apply(x, source, target, weight)


def graph_propagate_reference(x, source, target, weight):
    return x.new_zeros(len(x), len(x)).index_put((target, source), weight, accumulate=True) @ x


def build_graph_propagate():
    return (
        graph_propagate,
        graph_propagate_reference,
        (param(6, 4), torch.randint(6, (10,)), torch.randint(6, (10,)), positive(10)),
        {},
    )


class CooMatmul(torch.autograd.Function):
    @staticmethod
    def product(values, rows, cols, dense, height):
        out = dense.new_zeros(height, dense.shape[1])
        for v, r, c in zip(values.split(8), rows.split(8), cols.split(8), strict=True):
            out.index_add_(0, r, v[:, None] * dense.index_select(0, c))
        return out

    @staticmethod
    def forward(ctx, values, rows, cols, dense, height):
        ctx.save_for_backward(values, rows, cols, dense)
        return CooMatmul.product(values, rows, cols, dense, height)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        values, rows, cols, dense = ctx.saved_tensors
        return (
            (grad[rows] * dense[cols]).sum(1),
            None,
            None,
            CooMatmul.product(values, cols, rows, grad, len(dense)),
            None,
        )


def coo_matmul(values, rows, cols, dense, height):
    return CooMatmul.apply(values, rows, cols, dense, height)


def coo_matmul_reference(values, rows, cols, dense, height):
    return dense.new_zeros(height, len(dense)).index_put((rows, cols), values, accumulate=True) @ dense


def build_coo_matmul():
    return (
        coo_matmul,
        coo_matmul_reference,
        (param(11), torch.randint(5, (11,)), torch.randint(6, (11,)), param(6, 3), 5),
        {},
    )


class PointMaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx, features):
        out = features.amax(1)
        ctx.save_for_backward(features, out)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        features, out = ctx.saved_tensors
        return grad[:, None] * (features == out[:, None])


def point_max_pool(features):
    return PointMaxPool.apply(features)


def point_max_pool_reference(features):
    return features.amax(1)


def build_point_max_pool():
    return point_max_pool, point_max_pool_reference, (param(2, 9, 4),), {}


class FactorizationMachine(torch.autograd.Function):
    @staticmethod
    def earlier(x):
        return F.pad(x, (0, 0, 1, 0))[:, :-1].cumsum(1)

    @staticmethod
    def forward(ctx, fields):
        if fields.ndim != 3:
            raise ValueError("expected (batch, fields, features)")
        ctx.save_for_backward(fields)
        return (fields * FactorizationMachine.earlier(fields)).sum((1, 2))

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        (fields,) = ctx.saved_tensors
        return grad[:, None, None] * (
            FactorizationMachine.earlier(fields) + FactorizationMachine.earlier(fields.flip(1)).flip(1)
        )


def factorization_machine(fields):
    return FactorizationMachine.apply(fields)


def factorization_machine_reference(fields):
    return (fields @ fields.mT).triu(1).sum((1, 2))


def build_factorization_machine():
    return factorization_machine, factorization_machine_reference, (param(3, 5, 4),), {}
