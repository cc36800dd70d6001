"""Eigenvalues of Hermitian matrices and singular values, with or without their vectors.

Complex vectors have a gradient only for a loss that does not depend on their phases.
"""

import numpy as np

from harness.model.dtypes import Array
from harness.model.op import in_pytorch, op
from harness.reference._bases import (
    any_repeated,
    assert_near,
    assert_orthonormal,
    assert_shapes,
    coinciding,
    completed,
    gaps,
    nearest_orthonormal,
    negligible,
    undefined_where,
)
from harness.reference._matrices import (
    FULL_PRECISION,
    adjoint,
    diagonal_matrix,
    hermitian_from,
    recompose,
    skew_part,
)

Pair = tuple[Array, Array]
Triple = tuple[Array, Array, Array]


def _hermitian(A: Array, UPLO: str) -> Array:
    if UPLO.upper() not in ("L", "U"):
        raise ValueError(f"UPLO must be 'L' or 'U', not {UPLO!r}")
    return hermitian_from(A, UPLO.upper() == "U")


def _over_gaps(matrix: Array, values: Array) -> Array:
    return matrix / np.where(coinciding(values), np.inf, gaps(values))


def _rotation(overlap: Array, values: Array) -> Array:
    """The unitary matrix nearest to `overlap` that mixes only vectors of one value: mostly, just signs."""
    together = coinciding(values)
    return nearest_orthonormal(overlap * together) * together


@in_pytorch("input:A, UPLO")
@op(dtypes=FULL_PRECISION)
def eigh(A: Array, *, UPLO: str = "L") -> Pair:
    """Reads one triangle. As in PyTorch, the gradient is the one among Hermitian matrices."""
    w, v = np.linalg.eigh(_hermitian(A, UPLO))
    return w, v


@eigh.properties
def _(actual: Pair, A: Array, *, UPLO: str) -> None:
    assert_shapes(
        ("the list of eigenvalues", "the matrix of eigenvectors"), actual, (A.diagonal(0, -2, -1), A)
    )
    w, v = actual
    assert_orthonormal(v, "the eigenvectors")
    assert_near(recompose(v, w, adjoint(v)), _hermitian(A, UPLO), "V diag(w) V^H is not A")


@eigh.follow
def _(actual: Pair, A: Array, *, UPLO: str) -> Pair:
    w, v = eigh(A, UPLO=UPLO)
    return w, v @ _rotation(adjoint(v) @ actual[1], w)


@eigh.vjp
def _(g: Pair, y: Pair, A: Array, *, UPLO: str) -> Array:
    w, v = y
    inner = diagonal_matrix(g[0]) + _over_gaps(skew_part(adjoint(v) @ g[1]), w)
    return undefined_where(any_repeated(w), v @ inner @ adjoint(v))


@in_pytorch("input:A, UPLO")
@op(dtypes=FULL_PRECISION)
def eigvalsh(A: Array, *, UPLO: str = "L") -> Array:
    """Reads one triangle. As in PyTorch, the gradient is the one among Hermitian matrices."""
    return np.linalg.eigvalsh(_hermitian(A, UPLO))


@eigvalsh.vjp
def _(g: Array, y: Array, A: Array, *, UPLO: str) -> Array:
    v = eigh(A, UPLO=UPLO)[1]
    return undefined_where(any_repeated(y), recompose(v, g, adjoint(v)))


def _degenerate(s: Array) -> Array:
    return any_repeated(s) | negligible(s).any(-1)


@in_pytorch("A, full_matrices, driver=...")
@op(dtypes=FULL_PRECISION)
def svd(A: Array, *, full_matrices: bool = True) -> Triple:
    """As in PyTorch, the vectors that `full_matrices` adds pass on no gradient."""
    u, s, vh = np.linalg.svd(A, full_matrices=full_matrices)
    return u, s, vh


@svd.properties
def _(actual: Triple, A: Array, *, full_matrices: bool) -> None:
    assert_shapes(("U", "S", "Vh"), actual, svd(A, full_matrices=full_matrices))
    (u, s, vh), rank = actual, min(A.shape[-2:])
    assert_orthonormal(u, "the columns of U")
    assert_orthonormal(adjoint(vh), "the rows of Vh")
    assert_near(recompose(u[..., :rank], s, vh[..., :rank, :]), A, "U diag(S) Vh is not A")


@svd.follow
def _(actual: Triple, A: Array, *, full_matrices: bool) -> Triple:
    u, s, vh = svd(A, full_matrices=False)
    their_u, their_v, rank = actual[0], adjoint(actual[2]), s.shape[-1]
    # Left and right vectors turn together, but for those of a zero singular value.
    rotation = _rotation(adjoint(u) @ their_u[..., :rank] + vh @ their_v[..., :rank], s)
    v = completed(adjoint(vh) @ rotation, negligible(s), their_v)
    return completed(u @ rotation, negligible(s), their_u), s, adjoint(v)


@svd.vjp
def _(g: Triple, y: Triple, A: Array, *, full_matrices: bool) -> Array:
    s, rank = y[1], min(A.shape[-2:])
    u, to_u, vh, to_vh = y[0][..., :rank], g[0][..., :rank], y[2][..., :rank, :], g[2][..., :rank, :]
    along_u, along_v = adjoint(u) @ to_u, vh @ adjoint(to_vh)
    inner = (
        diagonal_matrix(g[1])
        + _over_gaps(skew_part(along_u + along_v), s)
        + skew_part(along_u - along_v) / (s[..., None, :] + s[..., :, None])
    )
    gradient = u @ inner @ vh
    if A.shape[-2] > rank:
        gradient = gradient + recompose(to_u - u @ along_u, 1 / s, vh)
    if A.shape[-1] > rank:
        gradient = gradient + recompose(u, 1 / s, to_vh - adjoint(along_v) @ vh)
    return undefined_where(_degenerate(s), gradient)


@in_pytorch("A, driver=...")
@op(dtypes=FULL_PRECISION)
def svdvals(A: Array) -> Array:
    return np.linalg.svdvals(A)


@svdvals.vjp
def _(g: Array, y: Array, A: Array) -> Array:
    u, _, vh = svd(A, full_matrices=False)
    return undefined_where(_degenerate(y), recompose(u, g, vh))
