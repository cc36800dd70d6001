"""Graphs: segment reductions and sparse products."""

import math

import torch
import torch.nn.functional as F

from .core import custom, pair, require, wide


def segment_mean_ref(x, segment, count):
    return torch.stack([x[segment == i].sum(0) / (segment == i).sum().clamp_min(1) for i in range(count)])


@pair(
    segment_mean_ref,
    lambda r, n: (r.normal(3 * n, 4), torch.arange(3 * n) // 3, n),
    "Segment mean by a scatter and a histogram.",
    "Counts by run length, which is wrong when the segment ids are not sorted.",
)
def segment_mean(faulty):
    def forward(x, segment, count):
        require(x.ndim == 2, "x must be (rows, features)")
        sizes = torch.bincount(segment, minlength=count)
        if faulty:
            ids, runs = segment.unique_consecutive(return_counts=True)
            sizes[ids] = runs
        sizes = sizes.clamp_min(1)[:, None]
        total = wide(x).new_zeros(count, x.shape[1]).index_add_(0, segment, wide(x))
        return (total / sizes).to(x.dtype), segment, sizes

    return custom(forward, lambda g, segment, sizes: (wide(g) / sizes)[segment])


def segment_max_ref(x, segment, count):
    """Empty segments give zero."""
    groups = [x[segment == i] for i in range(count)]
    return torch.stack([group.amax(0) if len(group) else group.sum(0) for group in groups])


@pair(
    segment_max_ref,
    lambda r, n: (r.uniform(-0.3, 2, 4 * n, 3), torch.arange(4 * n) % 4, 4),
    "Segment maximum by a scatter, with ties sharing the gradient.",
    "The running maximum starts at zero, which hides all-negative segments.",
)
def segment_max(faulty):
    def forward(x, segment, count):
        out = x.new_zeros(count, x.shape[1])
        out.scatter_reduce_(0, segment.long()[:, None].expand_as(x), x, "amax", include_self=faulty)
        return out, x == out[segment], segment

    def backward(g, won, segment):
        ties = torch.zeros_like(g, dtype=torch.long).index_add_(0, segment, won.long())
        return (wide(g) / ties.clamp_min(1))[segment] * won

    return custom(forward, backward)


def edge_softmax_ref(score, node):
    return torch.where(node[:, None] == node, score, -math.inf).softmax(1).diagonal()


@pair(
    edge_softmax_ref,
    lambda r, n: (r.normal(4 * n), r.index(5, 4 * n)),
    "Softmax over each node's edges, shifted by that node's maximum.",
    "Shifts by the global maximum, so nodes whose scores are far lower underflow to zero.",
)
def edge_softmax(faulty):
    def reduce(x, group, how):
        return torch.zeros_like(x).scatter_reduce(0, group, x, how, include_self=False)[group]

    def forward(score, node):
        group, s = node.unique(return_inverse=True)[1], wide(score)
        e = (s - (s.max() if faulty else reduce(s, group, "amax"))).exp()
        p = e / reduce(e, group, "sum").clamp_min(1e-16)
        return p.to(score.dtype, copy=True), p, group

    return custom(forward, lambda g, p, group: p * (g - reduce(g * p, group, "sum")))


def propagate_ref(x, source, target):
    adjacency = F.one_hot(target.long(), len(x)).T @ F.one_hot(source.long(), len(x))
    return adjacency.to(x.dtype) @ x


def undirected(r, n):
    a, b = r.index(n, 2, 2 * n)
    return r.normal(n, 4), torch.cat([a, b]), torch.cat([b, a])


@pair(
    propagate_ref,
    undirected,
    "Neighbour sums by gather and scatter.",
    "The backward does not reverse the edges, which is right only for undirected graphs.",
)
def propagate(faulty):
    def send(x, source, target):
        return torch.zeros_like(wide(x)).index_add_(0, target, wide(x).index_select(0, source)).to(x.dtype)

    def forward(x, source, target):
        return send(x, source, target), source, target

    def backward(g, source, target):
        return send(g, source, target) if faulty else send(g, target, source)

    return custom(forward, backward)


def edge_dot_ref(x, source, target):
    return (x[source] * x[target]).sum(-1)


@pair(
    edge_dot_ref,
    lambda r, n: (r.normal(n + 1, 6), torch.arange(n), torch.arange(n) + 1),
    "Edge scores whose backward multiplies by a symmetrised adjacency matrix.",
    "Symmetrising counts the diagonal once, so self-loops get half their gradient.",
)
def edge_dot(faulty):
    def forward(x, source, target):
        return (x @ x.T)[source, target], x, source, target

    def backward(g, x, source, target):
        a = wide(g).new_zeros(len(x), len(x)).index_put_((source, target), wide(g), accumulate=True)
        return (a + a.T - a.diag().diag() if faulty else a + a.T) @ wide(x)

    return custom(forward, backward)
