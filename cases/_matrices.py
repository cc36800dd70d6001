"""Random matrices whose conditioning does not depend on the seed."""

from collections.abc import Sequence

import numpy as np

from harness import Input, normal
from harness.model.dtypes import Array, DType

ONE_TRIANGLE = "the forward reads one triangle, and the gradient is the one among Hermitian matrices"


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


def only_triangle(base: Input, *, upper: bool) -> Input:
    """`base` with other numbers in the triangle that is not to be read."""

    def spoil(a: Array) -> Array:
        below = np.tri(a.shape[-1], k=-1, dtype=bool)
        return np.where(below if upper else below.T, 1 - 2 * a, a)

    return base.map(spoil)
