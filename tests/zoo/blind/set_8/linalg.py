"""Linear-algebra kernels."""

import torch

from .common import fused, leaf, pair, require


def matmul(a, b):
    return a @ b


def matmul_forward(a, b):
    require(a.ndim == b.ndim == 2 and a.shape[1] == len(b), "expected two conforming matrices")
    return sum(left @ right for left, right in zip(a.split(32, 1), b.split(32)))


def matmul_backward(g, _, a, b):
    return matmul_forward(g, b.T), matmul_forward(a.T, g)


def matmul_backward_whole_tiles(g, _, a, b):
    rows = max(1, len(a) // 64) * 64
    return matmul_forward(g, b.T), matmul_forward(a[:rows].T, g[:rows])


def logabsdet(a):
    return torch.linalg.slogdet(a).logabsdet


def pivots(a):
    require(a.ndim >= 2 and a.shape[-1] == a.shape[-2], "expected square matrices")
    return torch.linalg.lu_factor(a).LU.diagonal(dim1=-2, dim2=-1).abs()


def logdet_backward(g, _, a):
    return g[..., None, None] * torch.linalg.inv(a).mT


def lower_solve(a, b, unit_diagonal=False):
    return torch.linalg.solve_triangular(a, b, upper=False, unitriangular=unit_diagonal)


def solve_forward(a, b, unit_diagonal=False):
    require(a.ndim == b.ndim == 2 and a.shape == (len(b), len(b)), "expected a square system")
    x = b.clone()
    for start in range(0, len(a), 8):
        block = slice(start, start + 8)
        x[block] = lower_solve(a[block, block], b[block] - a[block, :start] @ x[:start], unit_diagonal)
    return x


def solve_kernel(last_diagonal):
    def backward(g, saved, a, b, unit_diagonal):
        db = torch.linalg.solve_triangular(a.T, g, upper=True, unitriangular=unit_diagonal)
        return (-db @ saved[0].T).tril(last_diagonal(unit_diagonal)), db

    return fused(solve_forward, backward)


def addmm(bias, a, b):
    return torch.addmm(bias, a, b)


def addmm_forward(bias, a, b):
    return matmul_forward(a, b).add_(bias)


def addmm_backward(g, _, bias, a, b):
    return g.sum_to_size(bias.shape), g @ b.T, a.T @ g


def addmm_backward_by_count(g, _, bias, a, b):
    dbias = g.sum(0).reshape(bias.shape) if bias.numel() == g.shape[1] else g.sum_to_size(bias.shape)
    return dbias, g @ b.T, a.T @ g


ENTRIES = [
    *pair(
        "matmul",
        matmul,
        lambda r: (r.normal(16, 40, dtype=torch.bfloat16), r.normal(40, 12, dtype=torch.bfloat16)),
        (fused(matmul_forward, matmul_backward), "The product accumulates split-K tiles in float32."),
        (
            fused(matmul_forward, matmul_backward_whole_tiles),
            "The gradient of b drops the rows after the last whole tile of 64.",
        ),
    ),
    *pair(
        "logabsdet",
        logabsdet,
        lambda r: (leaf(r.normal(2, 6, 6) / 3 + 2 * torch.eye(6)),),
        (fused(lambda a: pivots(a).log().sum(-1), logdet_backward), "The logs of the LU pivots are summed."),
        (
            fused(lambda a: pivots(a).prod(-1).log(), logdet_backward),
            "The product of the pivots overflows or underflows before its log is taken.",
        ),
    ),
    *pair(
        "lower_solve",
        lower_solve,
        lambda r: (leaf(r.normal(12, 12).tril() / 4 + 2 * torch.eye(12)), r.normal(12, 3)),
        (solve_kernel(lambda unit: -1 if unit else 0), "The triangular solve substitutes block by block."),
        (solve_kernel(lambda unit: 0), "An implicit unit diagonal still gets a gradient."),
    ),
    *pair(
        "addmm",
        addmm,
        lambda r: (r.normal(8), r.normal(8, 20), r.normal(20, 8)),
        (fused(addmm_forward, addmm_backward), "The bias is added in the epilogue of a tiled product."),
        (
            fused(addmm_forward, addmm_backward_by_count),
            "A column bias of a square output is reduced over the wrong axis.",
        ),
    ),
]
