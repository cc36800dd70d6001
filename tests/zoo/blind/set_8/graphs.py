"""Graph kernels over edge lists."""

import math

import torch

from .common import fused, pair, require


def segment_sum(x, index, nodes):
    return x.new_zeros(nodes, *x.shape[1:]).index_add(0, index, x)


def segment_peak(x, index, nodes, initial=-math.inf):
    require(x.ndim == 2 and index.shape == x.shape[:1], "expected (edges, features) and (edges,)")
    return x.new_full((nodes, x.shape[1]), initial).scatter_reduce(0, index[:, None].expand_as(x), x, "amax")


def edge_softmax(x, index, nodes):
    out = torch.zeros_like(x)
    for node in index.unique():
        out[index == node] = x[index == node].softmax(0)
    return out


def softmax_forward(x, index, nodes):
    e = (x - segment_peak(x, index, nodes)[index]).exp()
    return e / segment_sum(e, index, nodes)[index]


def softmax_forward_zero_peak(x, index, nodes):
    e = (x - segment_peak(x, index, nodes, 0)[index]).exp()
    return e / (segment_sum(e, index, nodes)[index] + 1e-16)


def softmax_backward(g, saved, x, index, nodes):
    return saved[0] * (g - segment_sum(g * saved[0], index, nodes)[index])


def neighbour_mean(x, index, nodes):
    return segment_sum(x, index, nodes) / torch.bincount(index, minlength=nodes).clamp_min(1)[:, None]


def mean_kernel(degree_dtype):
    def forward(x, index, nodes):
        require(x.ndim == 2, "expected (edges, features)")
        degree = segment_sum(torch.ones_like(index, dtype=degree_dtype), index, nodes).clamp_min(1)
        order = index.argsort(stable=True)
        return segment_sum(x[order], index[order], nodes) / degree[:, None], degree

    return fused(forward, lambda g, saved, x, index, nodes: (g / saved[1][:, None])[index], torch.float64)


def propagate(x, source, target):
    adjacency = x.new_zeros(len(x), len(x)).index_put((target, source), x.new_ones(()), accumulate=True)
    return adjacency @ x


def propagate_forward(x, source, target):
    require(x.ndim == 2 and x.isfinite().all(), "expected finite (nodes, features)")
    return segment_sum(x.index_select(0, source), target, len(x))


def undirected_graph(r):
    a, b = r.integers(10, 2, 14)
    return r.normal(10, 6), torch.cat([a, b]), torch.cat([b, a])


def neighbour_max(x, index, nodes):
    """The largest message of each node, or zero for a node without messages."""
    return torch.stack([x[index == n].amax(0) if (index == n).any() else x[:0].sum(0) for n in range(nodes)])


def max_forward(x, index, nodes):
    isolated = torch.bincount(index, minlength=nodes) == 0
    return segment_peak(x, index, nodes).masked_fill(isolated[:, None], 0)


def max_backward(g, saved, x, index, nodes):
    winners = (x == saved[0][index]).to(g.dtype)
    return winners * (g / segment_sum(winners, index, nodes))[index]


def max_backward_every_tie(g, saved, x, index, nodes):
    return (x == saved[0][index]) * g[index]


def messages(r):
    return r.normal(30, 4), r.integers(7, 30), 7


ENTRIES = [
    *pair(
        "edge_softmax",
        edge_softmax,
        messages,
        (fused(softmax_forward, softmax_backward), "Edge softmax scatters a maximum and a sum."),
        (
            fused(softmax_forward_zero_peak, softmax_backward),
            "The maximum starts at zero, so nodes with only very negative scores get no weights.",
        ),
    ),
    *pair(
        "neighbour_mean",
        neighbour_mean,
        messages,
        (mean_kernel(torch.int64), "The mean sorts its edges and accumulates in float64."),
        (mean_kernel(torch.uint8), "Degrees are counted in a byte and wrap at 256."),
    ),
    *pair(
        "propagate",
        propagate,
        undirected_graph,
        (
            fused(propagate_forward, lambda g, _, x, source, target: segment_sum(g[target], source, len(x))),
            "Propagation gathers and scatters instead of forming the adjacency matrix.",
        ),
        (
            fused(propagate_forward, lambda g, _, x, source, target: segment_sum(g[source], target, len(x))),
            "The backward does not reverse the edges, which is wrong for directed graphs.",
        ),
    ),
    *pair(
        "neighbour_max",
        neighbour_max,
        messages,
        (fused(max_forward, max_backward), "The maximum finds its winners again and shares ties equally."),
        (fused(max_forward, max_backward_every_tie), "Every tied message gets the whole gradient."),
    ),
]
