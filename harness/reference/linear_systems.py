"""Solving linear systems, and inverses."""

import numpy as np

from harness.model.dtypes import Array
from harness.model.op import in_pytorch, op
from harness.reference._matrices import (
    FULL_PRECISION,
    adjoint,
    divide_right,
    identity_like,
    require_square,
    triangle,
)


def _divide(a: Array, b: Array, left: bool) -> Array:
    if b.ndim < 2:
        raise ValueError(f"the right-hand side must be a matrix, not shape {b.shape}")
    return np.linalg.solve(a, b) if left else divide_right(b, a)


def _divide_vjp(g: Array, y: Array, a: Array, left: bool) -> tuple[Array, Array]:
    to_b = _divide(adjoint(a), g, left)
    return -(to_b @ adjoint(y) if left else adjoint(y) @ to_b), to_b


def _holds_vectors(A: Array, B: Array) -> bool:
    return B.ndim == 1 or B.shape == A.shape[:-1]


@op(dtypes=FULL_PRECISION)
def solve(A: Array, B: Array, *, left: bool = True) -> Array:
    """X with AX = B, or with XA = B unless `left`. A `B` of shape `A.shape[:-1]` is a batch of vectors."""
    require_square(A)
    if left and _holds_vectors(A, B):
        return _divide(A, B[..., None], left)[..., 0]
    return _divide(A, B, left)


@solve.vjp
def _(g: Array, y: Array, A: Array, B: Array, *, left: bool) -> tuple[Array, Array]:
    if left and _holds_vectors(A, B):
        to_a, to_columns = _divide_vjp(g[..., None], y[..., None], A, left)
        return to_a, to_columns[..., 0]
    return _divide_vjp(g, y, A, left)


def _triangular(a: Array, upper: bool, unitriangular: bool) -> Array:
    require_square(a)
    part = triangle(a, upper, strict=unitriangular)
    return part + identity_like(a) if unitriangular else part


@in_pytorch("input:A, B, upper, left, unitriangular")
@op(dtypes=FULL_PRECISION)
def solve_triangular(
    A: Array, B: Array, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Array:
    return _divide(_triangular(A, upper, unitriangular), B, left)


@solve_triangular.vjp
def _(
    g: Array, y: Array, A: Array, B: Array, *, upper: bool, left: bool, unitriangular: bool
) -> tuple[Array, Array]:
    to_a, to_b = _divide_vjp(g, y, _triangular(A, upper, unitriangular), left)
    return triangle(to_a, upper, strict=unitriangular), to_b


@op(dtypes=FULL_PRECISION)
def inv(A: Array) -> Array:
    return np.linalg.inv(A)


@inv.vjp
def _(g: Array, y: Array, A: Array) -> Array:
    return -adjoint(y) @ g @ adjoint(y)


@in_pytorch("input:A, rcond:rtol, hermitian=False, atol=None, rtol")
@op(dtypes=FULL_PRECISION)
def pinv(A: Array, *, rtol: float | None = None) -> Array:
    """Singular values below `rtol` times the largest count as zero. The gradient holds the rank fixed."""
    # LAPACK may never return from the SVD of such a matrix.
    if np.isinf(A).any():
        raise ValueError("A must hold no infinity")
    return np.linalg.pinv(A, rtol)


@pinv.vjp
def _(g: Array, y: Array, A: Array, *, rtol: float | None) -> Array:
    # The products below are square in the number of columns, so a wide matrix is turned over.
    return _pinv_vjp(g, y, A) if A.shape[-2] >= A.shape[-1] else adjoint(_pinv_vjp(*map(adjoint, (g, y, A))))


def _pinv_vjp(g: Array, y: Array, A: Array) -> Array:
    off_columns = adjoint(g) - A @ (y @ adjoint(g))
    off_rows = adjoint(g) - adjoint(g) @ (y @ A)
    return -(adjoint(y) @ (g @ adjoint(y))) + off_columns @ (y @ adjoint(y)) + adjoint(y) @ (y @ off_rows)
