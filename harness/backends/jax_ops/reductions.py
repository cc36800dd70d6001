"""Reductions, scans, and norms of vectors and matrices."""

from typing import Any

import jax.numpy as jnp
from jax import lax, nn

from harness.backends.jax_ops._conventions import (
    Binding,
    Bindings,
    Sizes,
    Tensor,
    axes_of,
    axis_of,
    in_float32,
    is_whole,
    require,
    scalar_as_row,
)


def _reduction(function: Binding) -> Binding:
    def binding(x: Tensor, *, dim: Sizes | None = None, keepdim: bool = False, **options: Any) -> Tensor:
        return function(x, axis=axes_of(x, dim), keepdims=keepdim, **options)

    return binding


def _spread(function: Binding) -> Binding:
    return _reduction(lambda x, correction=1, **options: function(x, correction=correction, **options))


def _running_total(function: Binding) -> Binding:
    return scalar_as_row(lambda x, *, dim: function(x, dim, jnp.int64 if is_whole(x) else None))


def trace(x: Tensor) -> Tensor:
    require(x.ndim == 2, f"trace takes a matrix, not shape {x.shape}")
    return jnp.trace(x)


def matrix_norm(A: Tensor, *, ord: Any = "fro", dim: Sizes = (-2, -1), keepdim: bool = False) -> Tensor:
    return jnp.linalg.norm(A, ord, axes_of(A, dim), keepdim)


vector_norm = _reduction(jnp.linalg.vector_norm)


def cdist(x1: Tensor, x2: Tensor, *, p: float = 2.0) -> Tensor:
    require(p >= 0 and x1.shape[-1] == x2.shape[-1], "p is negative, or the rows differ in length")
    return vector_norm(x1[..., :, None, :] - x2[..., None, :, :], ord=p, dim=-1)


def normalize(x: Tensor, *, p: float = 2.0, dim: Sizes = 1, eps: float = 1e-12) -> Tensor:
    return x / jnp.maximum(vector_norm(x, ord=p, dim=dim, keepdim=True), eps)


def cosine_similarity(x1: Tensor, x2: Tensor, *, dim: int = 1, eps: float = 1e-8) -> Tensor:
    first, second = (normalize(each, dim=dim, eps=eps) for each in jnp.broadcast_arrays(x1, x2))
    return jnp.sum(first * second, axes_of(first, dim))


def pairwise_distance(
    x1: Tensor, x2: Tensor, *, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> Tensor:
    return vector_norm(x1 - x2 + eps, ord=p, dim=-1, keepdim=keepdim)


_SAME_NAME = "amax amin mean nanmean nansum prod sum"

OPS: Bindings = {
    **{name: _reduction(getattr(jnp, name)) for name in _SAME_NAME.split()},
    "cdist": cdist,
    "cosine_similarity": in_float32(cosine_similarity),
    "cumprod": _running_total(jnp.cumprod),
    "cumsum": _running_total(jnp.cumsum),
    "diff": lambda x, *, dim=-1, **options: jnp.diff(x, axis=dim, **options),
    "logcumsumexp": scalar_as_row(lambda x, *, dim: lax.cumlogsumexp(x, axis_of(x, dim))),
    "logsumexp": _reduction(nn.logsumexp),
    "matrix_norm": matrix_norm,
    "normalize": in_float32(normalize),
    "pairwise_distance": in_float32(pairwise_distance),
    "std": _spread(jnp.std),
    "trace": trace,
    "var": _spread(jnp.var),
    "vector_norm": vector_norm,
}
