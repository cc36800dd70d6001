"""Message passing and pooling. Edges are [2, count] tensors of sources and destinations."""

import math

import torch
import torch.nn.functional as F
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from .common import (
    ints,
    leaf,
    param,
    sum_by,
    tiles,
    uniform,
)


def adjacency(edges, weight, nodes):
    """The dense matrix whose entry [destination, source] sums the weights of those edges."""
    return weight.new_zeros(nodes, nodes).index_put((edges[1], edges[0]), weight, accumulate=True)


def ring(nodes):
    """An undirected cycle, with each edge in both directions."""
    edges = torch.stack([torch.arange(nodes), torch.arange(nodes).roll(1)])
    return torch.cat([edges, edges.flip(0)], 1)


def normalised_sum(x, edges):
    source, target = edges
    norm = (target.bincount(minlength=len(x)) + 1).to(x).rsqrt()[:, None]
    h = x * norm
    return h.index_add(0, target, h[source]) * norm


class GcnPropagate(Function):
    """Degree-normalised aggregation with added self-loops."""

    @staticmethod
    def forward(ctx, x, edges):
        ctx.save_for_backward(edges)
        return normalised_sum(x, edges)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        return normalised_sum(grad, *ctx.saved_tensors), None


def gcn_propagate(x, edges):
    return GcnPropagate.apply(x, edges)


def gcn_propagate_reference(x, edges):
    a = adjacency(edges, x.new_ones(edges.shape[1]), len(x)) + torch.eye(len(x)).to(x)
    norm = a.sum(1).rsqrt()
    return (norm[:, None] * a * norm) @ x


def build_gcn_propagate():
    return gcn_propagate, gcn_propagate_reference, (param(6, 4), ring(6)), {}


class WeightedAggregate(Function):
    """Sum the weighted [nodes, dim] features of each node's sources."""

    @staticmethod
    def forward(ctx, x, edges, weight):
        ctx.save_for_backward(x, edges, weight)
        out = torch.zeros_like(x)
        for part in tiles(edges.shape[1], 64):
            out.index_add_(0, edges[1, part], x[edges[0, part]] * weight[part, None])
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        x, (source, target), weight = ctx.saved_tensors
        incoming = grad[target]
        return sum_by(incoming * weight[:, None], source, len(x)), None, (incoming * x[source]).sum(1)


def weighted_aggregate(x, edges, weight):
    return WeightedAggregate.apply(x, edges, weight)


def weighted_aggregate_reference(x, edges, weight):
    return adjacency(edges, weight, len(x)) @ x


def build_weighted_aggregate():
    return weighted_aggregate, weighted_aggregate_reference, (param(6, 4), ints(6, 2, 14), param(14)), {}


class EdgeSoftmax(Function):
    """Softmax of edge scores over the edges that share a destination."""

    @staticmethod
    def forward(ctx, score, target, nodes):
        e = (score - score.max()).exp()
        p = e / (sum_by(e, target, nodes)[target] + 1e-16)
        ctx.save_for_backward(p, target)
        ctx.nodes = nodes
        return p

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        p, target = ctx.saved_tensors
        return p * (grad - sum_by(p * grad, target, ctx.nodes)[target]), None, None


def edge_softmax(score, target, nodes):
    return EdgeSoftmax.apply(score, target, nodes)


def edge_softmax_reference(score, target, nodes):
    return torch.where(target[:, None] == target, score, -math.inf).softmax(1).diagonal()


def build_edge_softmax():
    return edge_softmax, edge_softmax_reference, (param(12), ints(4, 12), 4), {}


class EdgeCosine(Function):
    """The smoothed cosine similarity of the two ends of each edge."""

    @staticmethod
    def forward(ctx, x, edges, eps):
        inverse = (x.square().sum(1, keepdim=True) + eps).rsqrt()
        unit = x * inverse
        ctx.save_for_backward(unit, inverse, edges)
        return (unit[edges[0]] * unit[edges[1]]).sum(1)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        unit, inverse, edges = ctx.saved_tensors
        g = sum_by((grad[:, None] * unit[edges.flip(0)]).flatten(0, 1), edges.flatten(), len(unit))
        return inverse * (g - unit * (g * unit).sum(1, keepdim=True)), None, None


def edge_cosine(x, edges, eps=1e-6):
    return EdgeCosine.apply(x, edges, eps)


def edge_cosine_reference(x, edges, eps=1e-6):
    a, b = x[edges[0]], x[edges[1]]
    return (a * b).sum(1) / (a.square().sum(1) + eps).sqrt() / (b.square().sum(1) + eps).sqrt()


def build_edge_cosine():
    return edge_cosine, edge_cosine_reference, (param(6, 5), ring(6)), {}


class GraphMaxPool(Function):
    """The feature-wise maximum over each graph's nodes; an empty graph gives zeros."""

    @staticmethod
    def forward(ctx, x, graph, graphs):
        out = x.new_zeros(graphs, x.shape[1])
        out.scatter_reduce_(0, graph[:, None].expand_as(x), x, "amax", include_self=False)
        ctx.save_for_backward(x == out[graph], graph)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        winner, graph = ctx.saved_tensors
        return grad[graph] * winner, None, None


def graph_max_pool(x, graph, graphs):
    return GraphMaxPool.apply(x, graph, graphs)


def graph_max_pool_reference(x, graph, graphs):
    groups = [x[graph == i] for i in range(graphs)]
    return torch.stack([group.amax(0) if len(group) else group.sum(0) for group in groups])


def build_graph_max_pool():
    return graph_max_pool, graph_max_pool_reference, (param(9, 4), torch.arange(9) // 3, 3), {}


class AttentionReadout(Function):
    """Pool each graph's nodes with the softmax of their scores."""

    @staticmethod
    def forward(ctx, x, score, graph, graphs):
        if ((graph < 0) | (graph >= graphs)).any():
            raise ValueError("graph index out of range")
        top = score.new_full((graphs,), -math.inf).scatter_reduce_(0, graph.long(), score, "amax")
        e = (score - top[graph]).exp()
        p = e / sum_by(e, graph, graphs)[graph]
        out = sum_by(p[:, None] * x, graph, graphs)
        ctx.save_for_backward(x, p, graph, out)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        x, p, graph, out = ctx.saved_tensors
        dx = p[:, None] * grad[graph]
        return dx, (dx * (x - out[graph])).sum(1), None, None


def attention_readout(x, score, graph, graphs):
    return AttentionReadout.apply(x, score, graph, graphs)


def attention_readout_reference(x, score, graph, graphs):
    return torch.stack([score[graph == i].softmax(0) @ x[graph == i] for i in range(graphs)])


def build_attention_readout():
    return attention_readout, attention_readout_reference, (param(10, 4), param(10), ints(3, 10), 3), {}


class SegmentSum(Function):
    """Sum the rows between consecutive CSR pointers, which run from 0 to the row count."""

    @staticmethod
    def forward(ctx, x, pointers):
        ctx.save_for_backward(pointers)
        return torch.segment_reduce(x, "sum", offsets=pointers)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        (pointers,) = ctx.saved_tensors
        starts = pointers.new_zeros(int(pointers[-1]) + 1)
        starts[pointers[1:-1]] += 1
        return grad[starts.cumsum(0)[:-1]], None


def segment_sum(x, pointers):
    return SegmentSum.apply(x, pointers)


def segment_sum_reference(x, pointers):
    return torch.stack([segment.sum(0) for segment in x.split(pointers.diff().tolist())])


def build_segment_sum():
    return segment_sum, segment_sum_reference, (param(9, 3), torch.tensor([0, 2, 5, 9])), {}


def polynomial_filter(x, edges, weight, taps):
    """The sum over k of A**k @ x @ taps[k]."""
    out = x @ taps[-1]
    for k in reversed(range(len(taps) - 1)):
        out = (x @ taps[k]).index_add(0, edges[1], out[edges[0]] * weight[:, None])
    return out


def polynomial_filter_reference(x, edges, weight, taps):
    a = adjacency(edges, weight, len(x))
    return sum(torch.linalg.matrix_power(a, k) @ x @ tap for k, tap in enumerate(taps))


def build_polynomial_filter():
    args = (param(6, 3), ring(6), uniform(12), param(3, 3, 4))
    return polynomial_filter, polynomial_filter_reference, args, {}


def pagerank(restart, edges, damping=0.85, steps=8):
    """Personalised PageRank; a walker with nowhere to go restarts."""
    source, target = edges
    degree = source.bincount(minlength=len(restart)).clamp_min(1)
    rank = restart
    for _ in range(steps):
        rank = ((1 - damping) * restart).index_add(0, target, (rank / degree)[source], alpha=damping)
    return rank


def pagerank_reference(restart, edges, damping=0.85, steps=8):
    a = adjacency(edges, restart.new_ones(edges.shape[1]), len(restart))
    walk = torch.where(a.sum(0) > 0, a / a.sum(0).clamp_min(1), restart[:, None])
    rank = restart
    for _ in range(steps):
        rank = damping * walk @ rank + (1 - damping) * restart
    return rank


def build_pagerank():
    return pagerank, pagerank_reference, (leaf(torch.randn(7).softmax(0)), ring(7)), {}


def edge_conv(x, edges, weight):
    """The mean over incoming edges of [x[target], x[source] - x[target]] @ weight."""
    own, relative = weight.chunk(2)
    degree = edges[1].bincount(minlength=len(x))[:, None]
    neighbours = sum_by(x[edges[0]] - x[edges[1]], edges[1], len(x)) / degree.clamp_min(1)
    return (x * (degree > 0)) @ own + neighbours @ relative


def edge_conv_reference(x, edges, weight):
    source, target = edges
    messages = torch.cat([x[target], x[source] - x[target]], 1) @ weight
    member = F.one_hot(target, len(x)).T.to(x)
    return member @ messages / member.sum(1, keepdim=True).clamp_min(1)


def build_edge_conv():
    return edge_conv, edge_conv_reference, (param(7, 3), ints(7, 2, 16), param(6, 4)), {}
