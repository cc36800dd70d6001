"""Dense linear algebra."""

import math

import torch

from .core import custom, leaf, pair, require, wide


@pair(
    lambda a, b: a @ b,
    lambda r, n: (r.normal(5, 4 * n), r.normal(4 * n, 6)),
    "A matrix product split in two along the inner dimension once that exceeds 64.",
    "The split rounds down, so an odd inner dimension above 64 loses its last term.",
)
def split_k_matmul(faulty):
    def forward(a, b):
        require(a.ndim == b.ndim == 2 and a.shape[1] == len(b), "expected conforming matrices")
        splits = 2 if len(b) > 64 else 1
        size = len(b) // splits if faulty else math.ceil(len(b) / splits)
        parts = [slice(i * size, (i + 1) * size) for i in range(splits)]
        return sum(wide(a[:, k]) @ wide(b[k]) for k in parts).to(a.dtype), a, b

    return custom(forward, lambda g, a, b: (g @ b.T, a.T @ g))


def addmm_ref(c, a, b, alpha=1.0, beta=1.0):
    return torch.addmm(c, a, b, alpha=alpha, beta=beta)


@pair(
    addmm_ref,
    lambda r, n: (r.normal(n, 4), r.normal(n, 6), r.normal(6, 4), 1.0, 1.0),
    "GEMM with its scaling in a float32 epilogue.",
    "The addend's gradient is scaled by alpha in place of beta.",
)
def gemm(faulty):
    def forward(c, a, b, alpha=1.0, beta=1.0):
        out = alpha * (wide(a) @ wide(b))
        return (out + beta * wide(c) if beta else out).to(a.dtype), a, b, alpha, beta

    def backward(g, a, b, alpha, beta):
        g = wide(g)
        return g * (alpha if faulty else beta), alpha * g @ wide(b).T, wide(a).T @ (alpha * g)

    return custom(forward, backward)


@pair(
    lambda a, b: torch.linalg.solve(a, b),
    lambda r, n: (leaf(r.normal(n, n) + 7 * torch.eye(n)), r.normal(n, 2)),
    "Gauss-Jordan elimination with partial pivoting, and an adjoint solve.",
    "Picks the largest signed pivot, so it prefers a zero or tiny one to a large negative one.",
)
def solve(faulty):
    def eliminate(a, b):
        m = torch.cat([a, b], 1).double()
        for i in range(len(a)):
            pivot = i + int((m[i:, i] if faulty else m[i:, i].abs()).argmax())
            m[[i, pivot]] = m[[pivot, i]]
            row = m[i] / m[i, i]
            m = m - m[:, i, None] * row
            m[i] = row
        return m[:, len(a) :]

    def forward(a, b):
        require(b.ndim == 2 and a.shape == (len(b), len(b)), "expected a square matrix and columns")
        x = eliminate(a, b)
        return x.to(a.dtype, copy=True), a, x

    def backward(g, a, x):
        db = eliminate(a.T, g)
        return -db @ x.T, db

    return custom(forward, backward)


def triangular_ref(a, x):
    return a.tril() @ x


@pair(
    triangular_ref,
    lambda r, n: (leaf(r.normal(n, n).tril()), r.normal(n, 3)),
    "A product with the lower triangle, in row blocks that skip the rest.",
    "The backward reads the unused upper triangle, which matters for packed factors.",
)
def triangular_matmul(faulty):
    def forward(a, x):
        require(x.ndim == 2 and a.shape == (len(x), len(x)), "expected a square matrix and columns")
        rows = [a[i : i + 8, : i + 8].tril(i) @ x[: i + 8] for i in range(0, len(a), 8)]
        return torch.cat(rows), a, x

    return custom(forward, lambda g, a, x: ((g @ x.T).tril(), (a if faulty else a.tril()).T @ g))


@pair(
    lambda a: torch.linalg.slogdet(a)[1],
    lambda r, n: (leaf(r.normal(n, n) + 6 * torch.eye(n)),),
    "The log absolute determinant from a QR factorisation.",
    "Multiplies the diagonal before the logarithm, so large or small matrices overflow or underflow.",
)
def log_abs_det(faulty):
    def forward(a):
        q, r = torch.linalg.qr(a.double())
        diagonal = r.diagonal(dim1=-2, dim2=-1).abs()
        out = diagonal.to(a.dtype).prod(-1).log() if faulty else diagonal.log().sum(-1).to(a.dtype)
        return out, q, r

    def backward(g, q, r):
        return g[..., None, None] * torch.linalg.solve_triangular(r, q.mT, upper=True).mT

    return custom(forward, backward)
