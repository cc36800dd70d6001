"""Reductions, scans, and norms of vectors and matrices."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax, nn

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
from harness.backends.jax_ops._conventions import axes_of, axis_of, scalar_as_row


def _reduction(function: Binding) -> Binding:
    def binding(x: Tensor, *, dim: Sizes | None = None, keepdim: bool = False, **options: Any) -> Tensor:
        return function(x, axis=axes_of(x, dim), keepdims=keepdim, **options)

    return binding


def _spread(function: Binding) -> Binding:
    return _reduction(lambda x, correction=1, **options: function(x, correction=correction, **options))


def _running_total(function: Binding) -> Binding:
    return scalar_as_row(lambda x, *, dim: function(x, dim, jnp.int64 if is_whole(x) else None))


def matrix_norm(A: Tensor, *, ord: Any = "fro", dim: Sizes = (-2, -1), keepdim: bool = False) -> Tensor:
    return jnp.linalg.norm(A, ord, axes_of(A, dim), keepdim)


vector_norm = _reduction(jnp.linalg.vector_norm)


def cdist(x1: Tensor, x2: Tensor, *, p: float = 2.0) -> Tensor:
    require(p >= 0 and x1.shape[-1] == x2.shape[-1], "p is negative, or the rows differ in length")
    return vector_norm(x1[..., :, None, :] - x2[..., None, :, :], ord=p, dim=-1)


def cosine_similarity(x1: Tensor, x2: Tensor, *, dim: int = 1, eps: float = 1e-8) -> Tensor:
    first, second = (normalize(jnp, vector_norm, x, dim=dim, eps=eps) for x in jnp.broadcast_arrays(x1, x2))
    return jnp.sum(first * second, axes_of(first, dim))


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
    "normalize": in_float32(partial(normalize, jnp, vector_norm)),
    "pairwise_distance": in_float32(partial(pairwise_distance, vector_norm)),
    "std": _spread(jnp.std),
    "trace": partial(trace, jnp),
    "var": _spread(jnp.var),
    "vector_norm": vector_norm,
}
