"""Small pieces of matrix algebra, on the last two axes of a batch."""

import numpy as np

from harness.model.dtypes import COMPLEX, WIDE_FLOATS, Array

# Libraries have no half-precision factorizations or transforms.
FULL_PRECISION = WIDE_FLOATS + COMPLEX


def adjoint(a: Array) -> Array:
    return a.mT.conj()


def identity_like(a: Array) -> Array:
    return np.eye(a.shape[-1], dtype=a.dtype)


def triangle(a: Array, upper: bool, *, strict: bool = False) -> Array:
    """`a` with zeros outside one triangle, whatever was there."""
    part = a.copy()
    row, column = np.arange(a.shape[-2])[:, None], np.arange(a.shape[-1])
    depth = column - row if upper else row - column
    part[..., depth < strict] = 0
    return part


def hermitian_from(a: Array, upper: bool) -> Array:
    """The Hermitian matrix that one triangle of `a` stands for."""
    require_square(a)
    off_diagonal = triangle(a, upper, strict=True)
    return off_diagonal + adjoint(off_diagonal) + diagonal_matrix(a.diagonal(0, -2, -1).real)


def skew_part(a: Array) -> Array:
    return (a - adjoint(a)) / 2


def diagonal_matrix(diagonal: Array) -> Array:
    return diagonal[..., None] * np.eye(diagonal.shape[-1])


def recompose(left: Array, diagonal: Array, right: Array) -> Array:
    """left @ diag(diagonal) @ right."""
    return (left * diagonal[..., None, :]) @ right


def divide_right(b: Array, a: Array) -> Array:
    """b @ inverse(a)."""
    return np.linalg.solve(a.mT, b.mT).mT


def product_of_others(rows: Array) -> Array:
    """For each element, the product of the rest of its row. It does not divide, so zeros are safe."""
    before, after = np.ones_like(rows), np.ones_like(rows)
    before[..., 1:] = rows[..., :-1].cumprod(-1)
    after[..., :-1] = rows[..., :0:-1].cumprod(-1)[..., ::-1]
    return before * after


def rounded_like(x: Array, result: Array) -> Array:
    """A library routine's `result` in the array class of `x`, by which the engine models rounding."""
    return np.zeros_like(x, result.dtype, shape=np.shape(result)) + result


def require_square(a: Array) -> None:
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise ValueError(f"expected square matrices, not shape {a.shape}")
