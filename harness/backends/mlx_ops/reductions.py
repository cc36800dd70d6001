"""Reductions, scans, norms of vectors and matrices, sorting and order statistics."""

from functools import partial
from typing import Any

import mlx.core as mx

from harness.backends.array_ops.algebra import normalize, pairwise_distance, trace
from harness.backends.array_ops.arguments import (
    Binding,
    Bindings,
    Sizes,
    Tensor,
    in_float32,
    is_whole,
    require,
)
from harness.backends.mlx_ops._arguments import axes_of, axis_of, lacking

Picked = tuple[Tensor, Tensor]


def _reduction(function: Binding) -> Binding:
    def binding(x: Tensor, *, dim: Sizes | None = None, keepdim: bool = False, **options: Any) -> Tensor:
        return function(x, axis=axes_of(dim), keepdims=keepdim, **options)

    return binding


def _in_int64(function: Binding) -> Binding:
    """PyTorch totals integers in int64, and MLX in their own dtype."""
    return lambda x, *args, **options: function(x.astype(mx.int64) if is_whole(x) else x, *args, **options)


def _spread(function: Binding) -> Binding:
    def binding(x: Tensor, correction: float = 1, **options: Any) -> Tensor:
        lacking(correction != int(correction), "fractional correction")
        return function(x, ddof=int(correction), **options)

    return _reduction(binding)


def diff(x: Tensor, *, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None) -> Tensor:
    parts = [tensor for tensor in (prepend, x, append) if tensor is not None]
    return mx.diff(mx.concatenate(parts, dim) if n else x, n, dim)


def vector_norm(x: Tensor, *, ord: float = 2, dim: Sizes | None = None, keepdim: bool = False) -> Tensor:
    """MLX takes two axes for a matrix, so they are merged into one."""
    given = axes_of(dim)
    axes = range(x.ndim) if given is None else [given] if isinstance(given, int) else given
    axes = [axis_of(x, axis) for axis in axes]
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    rows = mx.flatten(mx.transpose(x, [*kept, *axes]), len(kept)) if axes else x[None]
    norms = mx.linalg.norm(rows, ord, -1)
    return mx.expand_dims(norms, axes) if keepdim else norms


def matrix_norm(A: Tensor, *, ord: Any = "fro", dim: Sizes = (-2, -1), keepdim: bool = False) -> Tensor:
    require(not isinstance(dim, int) and len(dim) == 2, "a matrix has two axes")
    return mx.linalg.norm(A, ord, dim, keepdim)


def argsort(x: Tensor, *, dim: int = -1, descending: bool = False, stable: bool = False) -> Tensor:
    x = mx.stop_gradient(x)
    if not descending:
        return mx.argsort(x, dim)
    # Reversed before and after, equal elements keep their order.
    return max(x.shape[dim] - 1, 0) - mx.flip(mx.argsort(mx.flip(x, dim), dim), dim)


def _at(x: Tensor, indices: Tensor, dim: int, keepdim: bool = True) -> Picked:
    """The values come through the indices, so that among ties the gradient goes where they point."""
    indices = mx.stop_gradient(indices)
    values = mx.take_along_axis(x, indices, dim)
    return (values, indices) if keepdim else (values.squeeze(dim), indices.squeeze(dim))


def sort(x: Tensor, *, dim: int = -1, descending: bool = False, stable: bool = False) -> Picked:
    order = argsort(x, dim=dim, descending=descending)
    return _at(x, order, dim) if descending else (mx.sort(x, dim), order)


def topk(x: Tensor, *, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Picked:
    require(0 <= k <= x.shape[dim], f"k is {k}, outside axis {dim} of shape {x.shape}")
    return _at(x, mx.take(argsort(x, dim=dim, descending=largest), mx.arange(k), dim), dim)


def kthvalue(x: Tensor, *, k: int, dim: int = -1, keepdim: bool = False) -> Picked:
    require(1 <= k <= x.shape[dim], f"k is {k}, outside axis {dim} of shape {x.shape}")
    order = mx.argpartition(mx.stop_gradient(x), k - 1, dim)
    return _at(x, mx.take(order, mx.array([k - 1]), dim), dim, keepdim)


def _extreme(locate: Binding) -> Binding:
    return lambda x, *, dim, keepdim=False: _at(x, locate(mx.stop_gradient(x), dim, True), dim, keepdim)


def _running_extreme(scan: Binding) -> Binding:
    def binding(x: Tensor, *, dim: int) -> Picked:
        values = scan(x, dim)
        places = mx.arange(x.shape[dim], dtype=mx.uint32).reshape(-1, *[1] * (x.ndim - axis_of(x, dim) - 1))
        records = mx.stop_gradient((x == values) | mx.isnan(x))
        return values, mx.cummax(mx.where(records, places, 0), dim)

    return binding


def randperm(*, n: int) -> Tensor:
    require(n >= 0, f"n is {n}")
    return mx.random.permutation(n).astype(mx.int64)


OPS: Bindings = {
    "amax": _reduction(mx.max),
    "amin": _reduction(mx.min),
    "argmax": lambda x, *, dim=None, keepdim=False: mx.argmax(x, dim, keepdim),
    "argmin": lambda x, *, dim=None, keepdim=False: mx.argmin(x, dim, keepdim),
    "argsort": argsort,
    "cummax": _running_extreme(mx.cummax),
    "cummin": _running_extreme(mx.cummin),
    "cumprod": _in_int64(lambda x, *, dim: mx.cumprod(x, dim)),
    "cumsum": _in_int64(lambda x, *, dim: mx.cumsum(x, dim)),
    "diff": diff,
    "kthvalue": kthvalue,
    "logcumsumexp": lambda x, *, dim: mx.logcumsumexp(x, dim),
    "logsumexp": _reduction(mx.logsumexp),
    "matrix_norm": matrix_norm,
    "max": _extreme(mx.argmax),
    "mean": _reduction(mx.mean),
    "min": _extreme(mx.argmin),
    "normalize": in_float32(partial(normalize, mx, vector_norm)),
    "pairwise_distance": in_float32(partial(pairwise_distance, vector_norm)),
    "prod": _in_int64(_reduction(mx.prod)),
    "randperm": randperm,
    "sort": sort,
    "std": _spread(mx.std),
    "sum": _in_int64(_reduction(mx.sum)),
    "topk": topk,
    "trace": _in_int64(partial(trace, mx)),
    "var": _spread(mx.var),
    "vector_norm": vector_norm,
}
