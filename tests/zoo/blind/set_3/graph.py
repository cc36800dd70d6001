"""Sparse message passing. `edges` holds sources in row 0 and targets in row 1, and may repeat an edge."""

import torch
from torch.autograd.function import once_differentiable

from .common import labels, leaf, randn, require, wide

ENTRIES = []
sound, faulty = labels(ENTRIES)


def random_edges(nodes, per_node=4):
    return torch.randint(nodes, (2, nodes * per_node))


def simple_edges(nodes):
    """A ring with chords, with no repeated edge."""
    linked = (torch.rand(nodes, nodes) < 0.15) | torch.eye(nodes, dtype=torch.bool).roll(1, 0)
    return linked.nonzero().T.contiguous()


def scatter(messages, index, count):
    return messages.new_zeros(count, *messages.shape[1:]).index_add(0, index, messages)


def validate(edges, nodes):
    require(edges.dim() == 2 and len(edges) == 2, "expected edges of shape (2, count)")
    require(((edges >= 0) & (edges < nodes)).all(), "an edge names a missing node")


def propagate(x, weight, edges):
    return scatter(x[edges[0]] * weight[:, None], edges[1], len(x))


class Spmm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, edges):
        validate(edges, len(x))
        ctx.save_for_backward(x, weight, edges)
        return Spmm.multiply(edges.flip(0), weight, x).to(x.dtype)

    @staticmethod
    def multiply(indices, weight, x):
        matrix = torch.sparse_coo_tensor(indices, wide(weight), (len(x), len(x)), check_invariants=True)
        return torch.sparse.mm(matrix.coalesce(), wide(x).contiguous())

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        x, weight, edges = ctx.saved_tensors
        return Spmm.multiply(edges, weight, grad), (wide(x[edges[0]]) * wide(grad[edges[1]])).sum(1), None


@sound
def spmm_coalesced(n=6000):
    """It merges repeated edges and multiplies by the sparse matrix and its transpose."""
    return Spmm.apply, propagate, (randn(n, 64), randn(4 * n), random_edges(n)), {}


@faulty
def spmm_adjacency(n=20):
    """It assigns weights into a dense adjacency matrix, so a repeated edge overwrites the earlier one."""

    def multiply(x, weight, edges):
        return x.new_zeros(len(x), len(x)).index_put((edges[1], edges[0]), weight) @ x

    edges = simple_edges(n)
    return multiply, propagate, (randn(n, 8), randn(edges.shape[1]), edges), {}


def gcn(x, edges):
    """Sum over neighbours and a self loop, normalised by the in-degree at both ends."""
    degree = 1 + scatter(x.new_ones(edges.shape[1]), edges[1], len(x))
    return propagate(x, (degree[edges[0]] * degree[edges[1]]).rsqrt(), edges) + x / degree[:, None]


class Gcn(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, edges, reverse):
        validate(edges, len(x))
        norm = (1 + torch.bincount(edges[1], minlength=len(x))).to(wide(x).dtype).rsqrt()[:, None]
        ctx.save_for_backward(norm, reverse)
        return Gcn.spread(x, norm, edges).to(x.dtype)

    @staticmethod
    def spread(x, norm, edges):
        scaled = x * norm
        return scaled.index_add(0, edges[1], scaled[edges[0]]) * norm

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        return Gcn.spread(grad, *ctx.saved_tensors), None, None


@sound
def gcn_node_scaled(n=30):
    """It scales nodes before and after the sum instead of scaling edges."""
    args = randn(n, 8, dtype=torch.float16), random_edges(n)
    return lambda x, edges: Gcn.apply(x, edges, edges.flip(0)), gcn, args, {}


@faulty
def gcn_shared_edges(n=20):
    """Its backward reuses the forward edges, which is right only for undirected graphs."""
    edges = random_edges(n, 2)
    return (
        lambda x, edges: Gcn.apply(x, edges, edges),
        gcn,
        (randn(n, 8), torch.cat([edges, edges.flip(0)], 1)),
        {},
    )


def graph_attention(x, scores, edges):
    incoming = edges[1] == torch.arange(len(x), device=x.device)[:, None]
    weights = torch.where(incoming, scores, -torch.inf)[edges[1]].softmax(1).diagonal()
    return propagate(x, weights, edges)


@sound
def edge_softmax_per_node(n=20):
    """It subtracts each target's largest score and normalises after the sum."""

    def attend(x, scores, edges):
        validate(edges, len(x))
        peak = scores.new_zeros(len(x)).scatter_reduce(
            0, edges[1], scores.detach(), "amax", include_self=False
        )
        weights = (scores.double() - peak[edges[1]]).exp()
        total = scatter(weights, edges[1], len(x))
        return (propagate(x.double(), weights, edges) / total.masked_fill(total == 0, 1)[:, None]).to(x.dtype)

    return attend, graph_attention, (randn(n, 8), randn(4 * n), random_edges(n)), {}


@faulty
def edge_softmax_global(n=20):
    """It subtracts the largest score in the graph, so nodes whose scores lie far below it get nothing."""

    def attend(x, scores, edges):
        weights = (scores - scores.detach().max()).exp()
        return propagate(x, weights / (scatter(weights, edges[1], len(x))[edges[1]] + 1e-16), edges)

    return attend, graph_attention, (randn(n, 8), randn(4 * n), random_edges(n)), {}


def neighbour_mean(x, edges):
    degree = torch.bincount(edges[1], minlength=len(x)).clamp(min=1)
    return scatter(x[edges[0]], edges[1], len(x)) / degree[:, None]


def sorted_sum(x, edges):
    validate(edges, len(x))
    degree = torch.bincount(edges[1], minlength=len(x))
    sources = edges[0, edges[1].argsort(stable=True)]
    return torch.segment_reduce(wide(x)[sources], "sum", lengths=degree), degree[:, None]


@sound
def mean_sorted(n=30):
    """It sorts edges by target and sums each run in float32."""

    def mean(x, edges):
        total, degree = sorted_sum(x, edges)
        return (total / degree.clamp(min=1)).to(x.dtype)

    return mean, neighbour_mean, (randn(n, 12, dtype=torch.bfloat16), random_edges(n)), {}


@faulty
def mean_by_degree(n=20):
    """It divides by zero at nodes with no incoming edge."""

    def mean(x, edges):
        total, degree = sorted_sum(x, edges)
        return (total / degree).to(x.dtype)

    return mean, neighbour_mean, (randn(n, 12, dtype=torch.bfloat16), simple_edges(n)), {}


@sound
def edge_dot_chunked(n=50):
    """It scores edges in chunks, and accumulates values and gradients in float32."""

    def score(x, y, edges):
        require(x.shape == y.shape, "expected two embeddings per node")
        validate(edges, len(x))
        x32, y32 = wide(x), wide(y)
        return torch.cat([torch.linalg.vecdot(x32[s], y32[t]) for s, t in edges.split(128, 1)]).to(x.dtype)

    def reference(x, y, edges):
        return (x[edges[0]] * y[edges[1]]).sum(-1)

    x, y = (leaf(torch.randn(n, 16), torch.bfloat16) for _ in range(2))
    return score, reference, (x, y, random_edges(n, 6)), {}
