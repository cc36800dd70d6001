"""Matrix products, solves and adapters."""

import torch

from .common import Kernel, faulty, leaf, require, rows, sound, tiles, up


def split_k(a, b):
    out = up(a).new_zeros(len(a), b.shape[1])
    for t in tiles(a.shape[1], 16):
        out += up(a[:, t]) @ up(b[t])
    return out


class Matmul(Kernel):
    def forward(ctx, a, b):
        require(a.ndim == b.ndim == 2 and a.shape[1] == len(b), "expected (m, k) and (k, n)")
        ctx.save_for_backward(a, b)
        return split_k(a, b).to(a.dtype)

    def backward(ctx, g):
        a, b = ctx.saved_tensors
        return split_k(g, b.T), split_k(a.T, g)


@sound("Splits the inner dimension and sums the parts in float32.")
def split_k_matmul(n=12, d=40):
    args = leaf(n, d, dtype=torch.float16), leaf(d, 10, dtype=torch.float16)
    return Matmul.apply, lambda a, b: a @ b, args, {}


class LoRA(Kernel):
    def forward(ctx, x, w, a, b, scale):
        ctx.save_for_backward(x, w, a, b)
        ctx.scale = scale
        return (up(x) @ up(w).T + (up(x) @ up(a).T * scale) @ up(b).T).to(x.dtype)

    def backward(ctx, g):
        x, w, a, b = map(up, ctx.saved_tensors)
        g = up(g)
        low = g @ b * ctx.scale
        dw = rows(g).T @ rows(x) if ctx.needs_input_grad[1] else None
        return g @ w + low @ a, dw, rows(low).T @ rows(x), rows(g).T @ rows(x @ a.T) * ctx.scale, None


def plain_lora(x, w, a, b, scale):
    return x @ (w + scale * b @ a).T


@sound("Keeps the adapter factored and recomputes the low-rank activation.")
def fused_lora(n=7, d=16):
    return LoRA.apply, plain_lora, (leaf(2, n, d), torch.randn(12, d), leaf(4, d), leaf(12, 4), 0.5), {}


class Adapter(LoRA):
    def backward(ctx, g):
        x, w, a, b = ctx.saved_tensors
        low = g @ b
        dw = rows(g).T @ rows(x) if ctx.needs_input_grad[1] else None
        da, db = rows(low).T @ rows(x), rows(g).T @ rows(x @ a.T)
        return g @ w + low @ a, dw, da * ctx.scale, db * ctx.scale, None


@faulty("The adapter's share of dx lacks the scale, which the usual zero-initialised B hides.")
def lora_linear(n=8, d=16):
    args = leaf(n, d), torch.randn(12, d), leaf(4, d), torch.zeros(12, 4, requires_grad=True), 2.0
    return Adapter.apply, plain_lora, args, {}


def substitute(lower, b):
    """Solve (I + tril(lower, -1)) x = b."""
    x = b.clone()
    for i in range(1, len(b)):
        x[i] -= lower[i, :i] @ x[:i]
    return x


class UnitSolve(Kernel):
    def forward(ctx, lower, b):
        x = substitute(up(lower), up(b))
        ctx.save_for_backward(lower, x)
        return x.to(b.dtype, copy=True)

    def backward(ctx, g):
        lower, x = ctx.saved_tensors
        db = substitute(up(lower).T.flip(0, 1), up(g).flip(0)).flip(0)
        return -(db @ x.T).tril(-1), db


@sound("Forward substitution that reads only the strict lower triangle, like the reference.")
def unit_triangular_solve(n=10, d=4):
    def reference(lower, b):
        return torch.linalg.solve_triangular(lower, b, upper=False, unitriangular=True)

    args = leaf(n, n, dtype=torch.float64, scale=0.2), leaf(n, d, dtype=torch.float64)
    return UnitSolve.apply, reference, args, {}


@sound("Applies two small factors instead of forming their Kronecker product.")
def kronecker_linear(n=6, d=5):
    def fn(x, a, b):
        return (up(a) @ up(x).unflatten(-1, (a.shape[1], b.shape[1])) @ up(b).T).flatten(-2).to(x.dtype)

    def reference(x, a, b):
        return x @ torch.kron(a.contiguous(), b.contiguous()).T

    return fn, reference, (leaf(n, 4 * d), leaf(3, 4), leaf(6, d)), {}


class Solve(Kernel):
    def forward(ctx, a, b):
        lu, pivots = torch.linalg.lu_factor(a)
        x = torch.linalg.lu_solve(lu, pivots, b)
        ctx.save_for_backward(lu, pivots, x)
        return x

    def backward(ctx, g):
        lu, pivots, x = ctx.saved_tensors
        db = torch.linalg.lu_solve(lu, pivots, g)
        return -db @ x.mT, db


@faulty("The backward solves with A instead of its transpose, which a symmetric example hides.")
def lu_solve(n=6, d=3):
    root = torch.randn(n, n, dtype=torch.float64)
    args = (root @ root.T + n * torch.eye(n)).requires_grad_(), leaf(n, d, dtype=torch.float64)
    return Solve.apply, lambda a, b: torch.linalg.solve(a, b), args, {}


@faulty("Returns its reusable workspace, so the next call of that shape overwrites the last result.")
def workspace_gemm(n=8, d=24):
    workspace = {}

    class Gemm(Matmul):
        def forward(ctx, a, b):
            ctx.save_for_backward(a, b)
            shape = len(a), b.shape[1]
            out = workspace.setdefault((shape, a.dtype), a.new_empty(shape))
            out.data.copy_(split_k(a, b))
            return out.data

    return Gemm.apply, lambda a, b: a @ b, (leaf(n, d), leaf(d, 12)), {}
