"""Linear algebra."""

import math

import torch
import torch.nn.functional as F
from torch.autograd import Function

from .common import faulty, first_order, leaf, require, rows, sound, tiles, up, ups


def split_k(a, b):
    total = up(a).new_zeros(len(a), b.shape[1])
    for k in tiles(len(b), 16):
        total += up(a[:, k]) @ up(b[k])
    return total.to(a.dtype)


class Matmul(Function):
    @staticmethod
    def forward(ctx, a, b):
        require(a.dim() == b.dim() == 2 and a.shape[1] == len(b), "needs two matrices that can be multiplied")
        ctx.save_for_backward(a, b)
        return split_k(a, b)

    @staticmethod
    def backward(ctx, g):
        a, b = ctx.saved_tensors
        need_a, need_b = ctx.needs_input_grad
        return Matmul.apply(g, b.T) if need_a else None, Matmul.apply(a.T, g) if need_b else None


@sound("Split-K with a float32 accumulator and a masked last tile.")
def matmul_split_k(t=12, d=40):
    args = leaf(t, d, dtype=torch.float16), leaf(d, 10, dtype=torch.float16)
    return Matmul.apply, lambda a, b: a @ b, args, {}


class Gemv(Function):
    @staticmethod
    def forward(ctx, a, x):
        ctx.save_for_backward(a, x)
        if x.stride(0) > 0:
            x = x.as_strided(x.shape, (1,))
        return (up(a) * x).sum(1).to(a.dtype)

    @first_order
    def backward(ctx, g):
        a, x = ctx.saved_tensors
        return torch.outer(g, x), g @ a


@faulty("The vector is loaded with unit stride, so a matrix column or other strided view is misread.")
def gemv(t=12, d=32):
    return Gemv.apply, lambda a, x: a @ x, (leaf(t, d), leaf(d)), {}


class Solve(Function):
    @staticmethod
    def forward(ctx, a, b):
        lu, pivots = torch.linalg.lu_factor(a)
        x = torch.linalg.lu_solve(lu, pivots, b)
        ctx.save_for_backward(lu, pivots, x)
        return x

    @first_order
    def backward(ctx, g):
        lu, pivots, x = ctx.saved_tensors
        db = torch.linalg.lu_solve(lu, pivots, g)
        return -db @ x.mT, db


@faulty("The backward solves with A instead of its transpose, which the symmetric example hides.")
def lu_solve(t=6, d=3):
    m = torch.randn(t, t, dtype=torch.float64)
    args = (m @ m.T + t * torch.eye(t)).requires_grad_(), leaf(t, d, dtype=torch.float64)
    return Solve.apply, lambda a, b: torch.linalg.solve(a, b), args, {}


class LoRA(Function):
    @staticmethod
    def forward(ctx, x, w, a, b, scale):
        ctx.save_for_backward(x, w, a, b)
        ctx.scale = scale
        return (up(x) @ up(w).T + scale * (up(x) @ up(a).T) @ up(b).T).to(x.dtype)

    @first_order
    def backward(ctx, g):
        x, w, a, b, g = ups(*ctx.saved_tensors, g)
        low = ctx.scale * g @ b
        dw = rows(g).T @ rows(x) if ctx.needs_input_grad[1] else None
        return g @ w + low @ a, dw, rows(low).T @ rows(x), ctx.scale * rows(g).T @ rows(x @ a.T), None


class FrozenLoRA(LoRA):
    @first_order
    def backward(ctx, g):
        x, w, a, b, g = ups(*ctx.saved_tensors, g)
        low = ctx.scale * g @ b
        return g @ w, rows(g).T @ rows(x), rows(low).T @ rows(x), ctx.scale * rows(g).T @ rows(x @ a.T), None


def lora_reference(x, w, a, b, scale):
    return F.linear(x, w + scale * b @ a)


@sound("Keeps the low-rank path factored instead of merging the weights.")
def lora_fused(t=5, d=16):
    return LoRA.apply, lora_reference, (leaf(2, t, d), torch.randn(12, d), leaf(4, d), leaf(12, 4), 0.5), {}


@faulty("The input gradient omits the adapter path, which is hidden while B has its initial zeros.")
def lora_adapter(t=5, d=16):
    args = leaf(2, t, d), torch.randn(12, d), leaf(4, d), torch.zeros(12, 4, requires_grad=True), 2.0
    return FrozenLoRA.apply, lora_reference, args, {}


class WorkspaceGram(Function):
    @staticmethod
    def forward(ctx, x, workspace):
        ctx.centred = workspace.copy_(x - x.mean(0))
        return workspace.T @ workspace / len(x)

    @first_order
    def backward(ctx, g):
        return ctx.centred @ (g + g.T) / len(ctx.centred), None


@faulty("Keeps its saved activations in a reused workspace, so a second forward corrupts the first backward.")
def covariance(t=20, d=6):
    pool = {}

    def fn(x):
        key = x.shape, x.dtype
        if key not in pool:
            pool[key] = x.new_empty(x.shape)
        return WorkspaceGram.apply(x, pool[key])

    return fn, lambda x: torch.cov(x.T, correction=0).reshape(x.shape[1], x.shape[1]), (leaf(t, d),), {}


class UnitLowerSolve(Function):
    @staticmethod
    def forward(ctx, a, b):
        x = up(b).clone()
        for i in range(1, len(a)):
            x[i] -= up(a[i, :i]) @ x[:i]
        ctx.save_for_backward(a, x)
        return x.to(b.dtype, copy=True)

    @first_order
    def backward(ctx, g):
        a, x = ups(*ctx.saved_tensors)
        db = up(g).clone()
        for i in reversed(range(len(a) - 1)):
            db[i] -= a[i + 1 :, i] @ db[i + 1 :]
        return -(db @ x.T).tril(-1), db


@sound("Forward and back substitution that read only the strict lower triangle.")
def unit_triangular_solve(t=8, d=5):
    def reference(a, b):
        return torch.linalg.solve_triangular(a, b, upper=False, unitriangular=True)

    return UnitLowerSolve.apply, reference, (leaf(t, t, scale=0.2), leaf(t, d)), {}


@sound("Applies Sylvester's butterflies in place of the dense matrix; rejects widths not a power of two.")
def fast_hadamard(t=6, d=32):
    def fn(x):
        n = x.shape[-1]
        require(n > 0 and n & (n - 1) == 0, "the width must be a power of two")
        y = up(x)
        for level in range(n.bit_length() - 1):
            a, b = y.unflatten(-1, (-1, 2, 2**level)).unbind(-2)
            y = torch.stack([a + b, a - b], -2).flatten(-3)
        return (y / math.sqrt(n)).to(x.dtype)

    def reference(x):
        h = x.new_ones(1, 1)
        while len(h) < x.shape[-1]:
            h = torch.kron(h, x.new_tensor([[1, 1], [1, -1]]))
        return x @ h / math.sqrt(len(h))

    return fn, reference, (leaf(t, d),), {}
