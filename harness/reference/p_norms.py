"""Norms of vectors and matrices, and the distances they give."""

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from harness.model.dtypes import COMPLEX, FLOATS, WIDE_FLOATS, Array
from harness.model.op import in_pytorch, op
from harness.reference._indexing import summed_at
from harness.reference._matrices import recompose, rounded_like
from harness.reference._reducing import Dims, kept, reduced_axes, reduced_count, shared_among


@in_pytorch("input, ord, dim, keepdim, dtype=None")
@op(dtypes=FLOATS + COMPLEX)
def vector_norm(x: Array, *, ord: float = 2, dim: Dims = None, keepdim: bool = False) -> Array:
    axes, sizes = reduced_axes(x, dim), np.abs(x)
    if ord < 0 and not reduced_count(x, dim):
        raise ValueError(f"an empty slice has no norm of order {ord}")
    if np.isinf(ord):
        return (np.max if ord > 0 else np.min)(sizes, axes, keepdims=keepdim)
    if ord == 0:
        return np.sign(sizes).sum(axes, keepdims=keepdim)
    return (sizes**ord).sum(axes, keepdims=keepdim) ** (1 / ord)


def _norm_vjp(g: Array, y: Array, x: Array, ord: float, dim: Dims) -> Array:
    if np.isinf(ord):
        return np.sign(x) * shared_among(g, np.abs(x) == vector_norm(x, ord=ord, dim=dim, keepdim=True), dim)
    if ord == 0:
        # The count of non-zero elements jumps at a zero.
        return np.where(x == 0, np.nan, np.zeros_like(x))
    # Where the norm is zero, 0 is a subgradient.
    ratio = np.abs(x) / kept(np.where(y == 0, 1, y), x, dim)
    return kept(g, x, dim) * np.sign(x) * ratio ** (ord - 1)


@vector_norm.vjp
def _(g: Array, y: Array, x: Array, *, ord: float, dim: Dims, keepdim: bool) -> Array:
    return _norm_vjp(g, y, x, ord, dim)


# Each matrix norm is the vector norm, of the order given here, of its singular values or of its lines' sums.
_OF_SINGULAR_VALUES: dict[float | str, float] = {"nuc": 1, 2: np.inf, -2: -np.inf}
_OF_LINE_SUMS: dict[float | str, tuple[int, float]] = {
    1: (-2, np.inf),
    -1: (-2, -np.inf),
    np.inf: (-1, np.inf),
    -np.inf: (-1, -np.inf),
}


def _as_matrices(x: Array, dim: tuple[int, int]) -> Array:
    return np.moveaxis(x, normalize_axis_tuple(dim, x.ndim), (-2, -1))


@in_pytorch("input:A, ord, dim, keepdim, dtype=None")
@op(dtypes=FLOATS + COMPLEX)
def matrix_norm(
    A: Array, *, ord: float | str = "fro", dim: tuple[int, int] = (-2, -1), keepdim: bool = False
) -> Array:
    matrices = _as_matrices(A, dim)
    if ord == "fro":
        norm = vector_norm(matrices, dim=(-2, -1))
    elif ord in _OF_SINGULAR_VALUES:
        singular_values = rounded_like(A, np.linalg.svdvals(matrices))
        norm = vector_norm(singular_values, ord=_OF_SINGULAR_VALUES[ord], dim=-1)
    elif ord in _OF_LINE_SUMS:
        along, extreme = _OF_LINE_SUMS[ord]
        norm = vector_norm(np.abs(matrices).sum(along), ord=extreme, dim=-1)
    else:
        raise ValueError(f"there is no matrix norm of order {ord!r}")
    return kept(norm, A, dim) if keepdim else norm


@matrix_norm.vjp
def _(g: Array, y: Array, A: Array, *, ord: float | str, dim: tuple[int, int], keepdim: bool) -> Array:
    if ord == "fro":
        return _norm_vjp(g, y, A, 2, dim)
    matrices = _as_matrices(A, dim)
    if ord in _OF_SINGULAR_VALUES:
        u, s, vh = np.linalg.svd(matrices, full_matrices=False)
        gradient = recompose(u, _norm_vjp(g, y, s, _OF_SINGULAR_VALUES[ord], -1), vh)
    else:
        along, extreme = _OF_LINE_SUMS[ord]
        to_sums = _norm_vjp(g, y, np.abs(matrices).sum(along), extreme, -1)
        gradient = np.sign(matrices) * np.expand_dims(to_sums, along)
    return np.moveaxis(gradient, (-2, -1), dim)


def _differences(x1: Array, x2: Array) -> Array:
    return x1[..., :, None, :] - x2[..., None, :, :]


@in_pytorch("x1, x2, p, compute_mode=...")
@op(dtypes=WIDE_FLOATS)
def cdist(x1: Array, x2: Array, *, p: float = 2.0) -> Array:
    if min(x1.ndim, x2.ndim) < 2 or x1.shape[-1] != x2.shape[-1]:
        raise ValueError(f"expected rows of one length, not shapes {x1.shape} and {x2.shape}")
    if p < 0:
        raise ValueError(f"p must not be negative, and is {p}")
    return vector_norm(_differences(x1, x2), ord=p, dim=-1)


@cdist.vjp
def _(g: Array, y: Array, x1: Array, x2: Array, *, p: float) -> tuple[Array, Array]:
    to_differences = _norm_vjp(g, y, _differences(x1, x2), p, -1)
    return to_differences.sum(-2), -to_differences.sum(-3)


@op(dtypes=WIDE_FLOATS)
def pdist(x: Array, *, p: float = 2.0) -> Array:
    """The distance of each row from each later one."""
    if x.ndim != 2 or p < 0:
        raise ValueError(f"expected a matrix and a p that is not negative, not shape {x.shape} and {p}")
    first, second = np.triu_indices(len(x), 1)
    return vector_norm(x[first] - x[second], ord=p, dim=-1)


@pdist.vjp
def _(g: Array, y: Array, x: Array, *, p: float) -> Array:
    first, second = np.triu_indices(len(x), 1)
    to_differences = _norm_vjp(g, y, x[first] - x[second], p, -1)
    return summed_at(x.shape, first, to_differences) - summed_at(x.shape, second, to_differences)
