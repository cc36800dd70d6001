"""Distances and directions of vectors."""

import numpy as np

from harness.model.dtypes import Array
from harness.model.op import in_pytorch, op
from harness.reference.p_norms import vector_norm


def _length(x: Array, p: float, dim: int | tuple[int, ...]) -> Array:
    return vector_norm(x, ord=p, dim=dim, keepdim=True)


def _length_gradient(g: Array, length: Array, x: Array, p: float, dim: int | tuple[int, ...]) -> Array:
    assert vector_norm.vjp_rule is not None
    return vector_norm.vjp_rule(g, length, x, ord=p, dim=dim, keepdim=True)


@in_pytorch("input, p, dim, eps, out=None")
@op
def normalize(x: Array, *, p: float = 2.0, dim: int | tuple[int, ...] = 1, eps: float = 1e-12) -> Array:
    return x / np.maximum(_length(x, p, dim), eps)


@normalize.vjp
def normalize_gradient(
    g: Array, y: Array, x: Array, *, p: float, dim: int | tuple[int, ...], eps: float
) -> Array:
    length = _length(x, p, dim)
    radial = _length_gradient((g * y).sum(dim, keepdims=True), length, x, p, dim)
    return (g - np.where(length >= eps, radial, 0.0)) / np.maximum(length, eps)


@op
def cosine_similarity(x1: Array, x2: Array, *, dim: int = 1, eps: float = 1e-8) -> Array:
    x1, x2 = np.broadcast_arrays(x1, x2, subok=True)
    return (normalize(x1, dim=dim, eps=eps) * normalize(x2, dim=dim, eps=eps)).sum(dim)


@cosine_similarity.vjp
def _(g: Array, y: Array, x1: Array, x2: Array, *, dim: int, eps: float) -> tuple[Array, Array]:
    x1, x2 = np.broadcast_arrays(x1, x2, subok=True)
    unit1, unit2 = normalize(x1, dim=dim, eps=eps), normalize(x2, dim=dim, eps=eps)
    g = np.expand_dims(g, dim) if x1.ndim else g
    return (
        normalize_gradient(g * unit2, unit1, x1, p=2, dim=dim, eps=eps),
        normalize_gradient(g * unit1, unit2, x2, p=2, dim=dim, eps=eps),
    )


@op
def pairwise_distance(
    x1: Array, x2: Array, *, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> Array:
    distance = _length(x1 - x2 + eps, p, -1)
    return distance if keepdim else distance.squeeze(-1)


@pairwise_distance.vjp
def distance_gradients(
    g: Array, y: Array, x1: Array, x2: Array, *, p: float, eps: float, keepdim: bool = False
) -> tuple[Array, Array]:
    if not keepdim:
        g, y = g[..., None], y[..., None]
    to_x1 = _length_gradient(g, y, x1 - x2 + eps, p, -1)
    return to_x1, -to_x1
