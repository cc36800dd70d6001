"""Linear algebra, graphs and geometry."""

import torch
import torch.nn.functional as F

from .common import INF, fused, leaf, pair, row_sum


@pair("With beta = 0 it still reads c, so NaN in an empty buffer spreads.", "Split-K accumulation.")
def gemm(bug, n=6, d=24):
    def ref(c, a, b, beta=1.0):
        return torch.addmm(c, a, b, beta=beta)

    def fn(c, a, b, beta=1.0):
        out = sum(u @ v for u, v in zip(a.split(16, 1), b.split(16, 0)))
        return out + beta * (c if bug or beta != 0 else c.masked_fill(~c.isfinite(), 0))

    return fn, ref, (leaf(n, 5), leaf(n, d), leaf(d, 5)), {}


@pair("The adjoint solve omits the transpose, which only symmetric matrices hide.", "Implicit gradient.")
def solve(bug, n=5, d=3):
    def ref(a, b, ridge=0.0):
        return torch.linalg.solve(a + ridge * torch.eye(a.shape[-1]).to(a), b)

    def fn(a, b, ridge=0.0):
        if a.dim() != 2 or b.dim() != 2:
            raise ValueError("needs two matrices")

        def backward(g, x, a, b):
            db = torch.linalg.solve(a if bug else a.T, g)
            return -db @ x.T, db

        return fused(torch.linalg.solve, backward, a + ridge * torch.eye(len(a)).to(a), b)

    root = torch.randn(n, n)
    return fn, ref, ((root @ root.T / n + torch.eye(n)).requires_grad_(), leaf(n, d)), {}


@pair("Takes the log of the determinant, which overflows for larger matrices.", "Cholesky of a Gram matrix.")
def gram_logdet(bug, n=5, d=8):
    def ref(x, ridge=1.0):
        wide = x.double()
        return torch.logdet(wide @ wide.T + ridge * torch.eye(len(x)).to(wide)).to(x)

    def fn(x, ridge=1.0):
        wide = x.double()
        root = torch.linalg.cholesky(wide @ wide.T + ridge * torch.eye(len(x)).to(wide)).diagonal().to(x)
        return 2 * (root.prod().log() if bug else root.log().sum())

    return fn, ref, (leaf(n, d),), {}


@pair("Nodes without incoming edges get 0 / 0.", "Scatter mean instead of a dense incidence product.")
def neighbour_mean(bug, n=6, d=4):
    def ref(x, source, target, add_self=False):
        incidence = F.one_hot(target, len(x)).to(x).T
        return incidence @ x[source] / row_sum(incidence).clamp(min=1) + x * add_self

    def fn(x, source, target, add_self=False):
        degree = torch.bincount(target, minlength=len(x)).clamp(min=0 if bug else 1)
        return torch.zeros_like(x).index_add(0, target, x[source]) / degree[:, None] + x * add_self

    return fn, ref, (leaf(n, d), torch.randint(n, (3 * n,)), torch.arange(n).repeat(3)), {}


@pair("Subtracts the global maximum, so segments far below it underflow.", "Per-segment maxima by scatter.")
def edge_softmax(bug, n=12, d=4):
    def ref(x, segment, scale=1.0):
        return (x * scale).expand(len(x), -1).masked_fill(segment[:, None] != segment, -INF).softmax(1).diag()

    def fn(x, segment, scale=1.0):
        x = x * scale
        ids, segment = segment.unique(return_inverse=True)
        top = x.new_full(ids.shape, -INF).scatter_reduce(0, segment, x.detach(), "amax")
        e = (x - (top.max() if bug else top[segment])).exp()
        return e / torch.zeros_like(top).index_add(0, segment, e)[segment]

    return fn, ref, (leaf(n), torch.randint(d, (n,))), {}


@pair("Coincident points give NaN gradients.", "Takes the zero subgradient at coincident points.")
def distances(bug, n=6, d=3):
    def ref(x, y, scale=1.0):
        return (x[:, None] - y).norm(dim=-1) * scale

    def fn(x, y, scale=1.0):
        def backward(g, r, x, y):
            pull = (g / (r if bug else r.masked_fill(r == 0, INF)))[..., None] * (x[:, None] - y)
            return pull.sum(1), -pull.sum(0)

        return fused(ref, backward, x, y) * scale

    return fn, ref, (leaf(n, d), leaf(5, d)), {}


@pair(
    "The cross product runs over the first axis of size 3, so a batch of three is wrong.",
    "Rotates by two cross products instead of Rodrigues' formula.",
)
def quaternion_rotate(bug, n=5, d=3):
    def ref(q, v, inverse=False):
        q = F.normalize(q, dim=-1)
        w, u = q[..., :1] * (-1 if inverse else 1), q[..., 1:]
        return (w * w - row_sum(u * u)) * v + 2 * row_sum(u * v) * u + 2 * w * torch.linalg.cross(u, v)

    def fn(q, v, inverse=False):
        if (q == 0).all(-1).any():
            raise ValueError("a zero quaternion is not a rotation")
        q = F.normalize(q, dim=-1)
        w, u = q[..., :1] * (-1 if inverse else 1), q[..., 1:]
        dim = list(v.shape).index(3) if bug else -1
        t = 2 * torch.linalg.cross(u, v, dim=dim)
        return v + w * t + torch.linalg.cross(u, t, dim=dim)

    return fn, ref, (leaf(n, 4), leaf(n, 3)), {}
