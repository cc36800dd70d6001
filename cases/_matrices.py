"""Random matrices whose conditioning does not depend on the seed, and the cases that are made of them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from harness import Case, Input, Invalid, normal, values
from harness.model.dtypes import WIDE_FLOATS, Array, DType

ONE_TRIANGLE = "the forward reads one triangle, and the gradient is the one among Hermitian matrices"
NEEDS_PIVOTING = [[0, 2, 1], [1e-9, 1, -3], [2, -1, 1]]


def _orthonormal(rng: np.random.Generator, dtype: DType, *shape: int) -> Array:
    q, r = np.linalg.qr(normal(*shape).draw(rng, dtype))
    # Without this the determinant would always have one sign.
    return q * np.sign(r.diagonal(0, -2, -1))[..., None, :]


def _spaced(rng: np.random.Generator, batch: Sequence[int], count: int) -> Array:
    """Values between 0.5 and 3 that keep their distance."""
    return 0.5 + 2.5 * (np.arange(count) + rng.uniform(0.25, 0.75, (*batch, count))) / max(count, 1)


def conditioned(*shape: int, singular_values: Sequence[float] | None = None) -> Input:
    """Matrices with the given singular values, or else with distinct ones between 0.5 and 3."""
    *batch, rows, columns = shape
    rank = min(rows, columns)

    def draw(rng: np.random.Generator, dtype: DType) -> Array:
        s = _spaced(rng, batch, rank) if singular_values is None else np.array(singular_values)
        u, v = (_orthonormal(rng, dtype, *batch, size, rank) for size in (rows, columns))
        return (u * s[..., None, :]) @ v.mT

    return Input(draw)


def hermitian(*shape: int, eigenvalues: Sequence[float] | None = None, definite: bool = False) -> Input:
    """Matrices with the given eigenvalues, or else with distinct ones, of both signs unless `definite`."""
    *batch, _, size = shape

    def draw(rng: np.random.Generator, dtype: DType) -> Array:
        signs = 1 if definite else (-1) ** np.arange(size)
        w = signs * _spaced(rng, batch, size) if eigenvalues is None else np.array(eigenvalues)
        q = _orthonormal(rng, dtype, *shape)
        a = (q * w[..., None, :]) @ q.mT.conj()
        return (a + a.mT.conj()) / 2

    return Input(draw)


def dominant_diagonal(*shape: int) -> Input:
    """Matrices with a positive diagonal, either of whose triangles is well conditioned."""
    size = shape[-1]

    def draw(rng: np.random.Generator, dtype: DType) -> Array:
        off_diagonal = normal(*shape, std=0.7 / max(size, 1) ** 0.5).draw(rng, dtype)
        return np.where(np.eye(size), rng.uniform(1.5, 3, shape), off_diagonal)

    return Input(draw)


def positive_definite(*shape: int) -> Input:
    return hermitian(*shape, definite=True)


def scaled(base: Input, factor: float) -> Input:
    return base.map(lambda a: a * factor)


def nan_outside(base: Input, *, upper: bool) -> Input:
    """`base` with NaN in the triangle that is not to be read."""

    def spoil(a: Array) -> Array:
        below = np.tri(a.shape[-1], k=-1, dtype=bool)
        return np.where(below if upper else below.T, np.nan, a)

    return base.map(spoil)


def square_matrices(**options: Any) -> dict[str, Case]:
    return {
        "matrix": Case(conditioned(4, 4), **options),
        "batch": Case(conditioned(2, 3, 3, 3), **options),
        "needs_pivoting": Case(values(NEEDS_PIVOTING), **options),
        "two_by_two": Case(conditioned(3, 2, 2), **options),
        "partial_block": Case(conditioned(19, 19), **options),
        "one_by_one": Case(conditioned(2, 1, 1), **options),
        "no_rows": Case(normal(0, 0), **options),
        "empty_batch": Case(normal(0, 3, 3), **options),
        "not_square": Invalid(normal(3, 4), **options),
        "vector": Invalid(normal(4), **options),
    }


def any_matrices(**options: Any) -> dict[str, Case]:
    return {
        "tall": Case(conditioned(5, 3), **options),
        "wide_batch": Case(conditioned(2, 3, 4), **options),
        "square": Case(conditioned(4, 4), **options),
        "two_batch_axes": Case(conditioned(2, 2, 3, 2), **options),
        "partial_block": Case(conditioned(67, 5), **options),
        "large": Case(scaled(conditioned(3, 3), 1e9), **options),
        "tiny": Case(scaled(conditioned(4, 3), 1e-9), **options),
        "one_column": Case(conditioned(4, 1), **options),
        "one_row": Case(conditioned(1, 4), **options),
        "no_columns": Case(normal(3, 0), **options),
        "empty_batch": Case(normal(0, 3, 2), **options),
        "vector": Invalid(normal(4), **options),
    }


def hermitian_matrices(draw: Callable[..., Input], **from_upper: Any) -> dict[str, Case]:
    """Cases for an op that reads the lower triangle, or the upper one when it is given `from_upper`."""
    one_triangle = {
        "matrix": Case(draw(4, 4)),
        "upper_batch": Case(draw(2, 3, 3), **from_upper),
        "two_batch_axes": Case(draw(2, 2, 2, 2)),
        "partial_block": Case(draw(19, 19)),
        "large": Case(scaled(draw(3, 3), 1e12)),
        "tiny": Case(scaled(draw(3, 3), 1e-12), **from_upper),
        "only_lower_is_read": Case(draw(3, 3).map(np.tril)),
        "only_upper_is_read": Case(draw(3, 3).map(np.triu), **from_upper),
    }
    return {name: case.not_derivative(ONE_TRIANGLE) for name, case in one_triangle.items()} | {
        "one_by_one": Case(draw(3, 1, 1)).only(*WIDE_FLOATS),
        "no_rows": Case(normal(0, 0)),
        "empty_batch": Case(normal(0, 3, 3)),
        "not_square": Invalid(normal(3, 4)),
        "vector": Invalid(normal(4)),
    }


def of_plain_rank(A: np.ndarray, **_: object) -> bool:
    """Whether each matrix is far from singular, or has a line of zeros. Else rounding decides its signs."""
    lines = (A == 0).all(-1).any(-1) | (A == 0).all(-2).any(-1)
    square = A[..., : A.shape[-2]]
    return not A.size or bool((lines | (np.linalg.cond(square) < 1e6)).all())


def solvable(A: np.ndarray, *_: object, upper: bool = False, **__: object) -> bool:
    """Whether a solution keeps some digits. A large triangle of random numbers often leaves it none."""
    return not A.size or bool((np.linalg.cond(np.triu(A) if upper else A) < 1e6).all())
