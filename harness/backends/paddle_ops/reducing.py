"""Reductions, scans, order statistics, sorting and norms of vectors."""

from typing import Any

import paddle

from harness.backends.paddle_ops._adapting import (
    Binding,
    Tensor,
    is_integral,
    refuse_if,
    renamed,
    same_names,
    unsupported_if,
)


def std(x: Tensor, *, dim: Any = None, correction: float = 1, keepdim: bool = False) -> Tensor:
    unsupported_if(correction not in (0, 1), "a correction other than 0 and 1")
    return paddle.std(x, dim, bool(correction), keepdim)


def _in_int64(function: Binding) -> Binding:
    """`function`, which keeps an integer dtype where PyTorch widens it."""
    return lambda x, **options: function(x.astype("int64") if is_integral(x) else x, **options)


def trace(x: Tensor) -> Tensor:
    refuse_if(x.ndim > 2, "a batch of matrices")
    return paddle.trace(x)


def diff(x: Tensor, *, n: int = 1, dim: int = -1, **ends: Tensor) -> Tensor:
    unsupported_if(n == 0, "order 0")
    return paddle.diff(x, n, dim, **ends)


def topk(x: Tensor, *, k: int, dim: int = -1, **options: bool) -> tuple[Tensor, Tensor]:
    unsupported_if(k == 0, "k = 0")
    return paddle.topk(x, k, dim, **options)


OPS = {
    **same_names(paddle, "amax amin logsumexp mean nanmean nansum sum var"),
    **same_names(paddle, "cummax cummin cumsum logcumsumexp argmax argmin argsort kthvalue cdist"),
    "cumprod": _in_int64(paddle.cumprod),
    "diff": diff,
    "matrix_norm": renamed(paddle.linalg.matrix_norm, ord="p"),
    "max": paddle.compat.max,
    "median": paddle.compat.median,
    "min": paddle.compat.min,
    "prod": _in_int64(renamed(paddle.prod)),
    "sort": paddle.compat.sort,
    "std": std,
    "topk": topk,
    "trace": _in_int64(trace),
    "vector_norm": renamed(paddle.linalg.vector_norm, ord="p"),
}
