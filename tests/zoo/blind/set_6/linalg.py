"""Linear algebra."""

import torch

from .common import faulty, kernel, leaf, sound, tiles, up


def split_k(bug, m=9, k=32, n=7, dtype=torch.float32):
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        k = a.shape[1]
        acc = up(a).new_zeros(len(a), b.shape[1])
        parts = [slice(i * (k // 4), (i + 1) * (k // 4)) for i in range(4)] if bug else tiles(k, 8)
        for t in parts:
            acc += up(a[:, t]) @ up(b[t])
        return acc.to(a.dtype)

    def backward(ctx, g):
        a, b = map(up, ctx.saved_tensors)
        need_a, need_b = ctx.needs_input_grad
        return up(g) @ b.T if need_a else None, a.T @ up(g) if need_b else None

    def reference(a, b):
        return a @ b

    return (
        kernel("SplitK", forward, backward),
        reference,
        (leaf(m, k, dtype=dtype), leaf(k, n, dtype=dtype)),
        {},
    )


def solve(bug, n=6, rhs=3):
    def forward(ctx, a, b):
        lu, pivots = torch.linalg.lu_factor(a)
        x = torch.linalg.lu_solve(lu, pivots, b)
        ctx.save_for_backward(lu, pivots, x)
        return x.clone()

    def backward(ctx, g):
        lu, pivots, x = ctx.saved_tensors
        db = torch.linalg.lu_solve(lu, pivots, g, adjoint=not bug)
        return -db @ x.mT, db

    def reference(a, b):
        return torch.linalg.solve(a, b)

    root = torch.randn(n, n, dtype=torch.float64)
    args = (root @ root.T + n * torch.eye(n)).requires_grad_(), leaf(n, rhs, dtype=torch.float64)
    return kernel("Solve", forward, backward), reference, args, {}


ENTRIES = [
    sound("matmul_bf16", split_k, "Tiles K with a float32 accumulator.", k=44, dtype=torch.bfloat16),
    faulty("matmul_split_k", split_k, "tail", "Drops the remainder when K is not a multiple of 4."),
    sound("lu_solve", solve, "Reuses the LU factors for the adjoint solve."),
    faulty("implicit_solve", solve, "adjoint", "The backward omits a transpose; right only for symmetric A."),
]
