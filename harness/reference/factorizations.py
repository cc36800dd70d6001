"""Factorizations with a triangular factor."""

import numpy as np

from harness.model.dtypes import Array
from harness.model.op import in_pytorch, op
from harness.reference._bases import (
    assert_near,
    assert_orthonormal,
    assert_shapes,
    completed,
    negligible,
    undefined_where,
)
from harness.reference._matrices import (
    FULL_PRECISION,
    adjoint,
    divide_right,
    hermitian_from,
    identity_like,
    triangle,
)

Pair = tuple[Array, Array]


@in_pytorch("input:A, upper")
@op(dtypes=FULL_PRECISION)
def cholesky(A: Array, *, upper: bool = False) -> Array:
    """Reads one triangle. As in PyTorch, the gradient is the one among Hermitian matrices."""
    return np.linalg.cholesky(hermitian_from(A, upper), upper=upper)


@cholesky.vjp
def _(g: Array, y: Array, A: Array, *, upper: bool) -> Array:
    to_lower, lower = (adjoint(g), adjoint(y)) if upper else (g, y)
    inner = hermitian_from(adjoint(lower) @ to_lower, upper=False) / 2
    return divide_right(np.linalg.solve(adjoint(lower), inner), lower)


@op(dtypes=FULL_PRECISION)
def qr(A: Array, *, mode: str = "reduced") -> Pair:
    """With mode "r", Q is empty. That has no gradient, and nor has a Q with more columns than A."""
    if mode not in ("reduced", "complete", "r"):
        raise ValueError(f"mode must be 'reduced', 'complete' or 'r', not {mode!r}")
    q, r = np.linalg.qr(A, "complete" if mode == "complete" else "reduced")
    return np.zeros_like(A, shape=0) if mode == "r" else q, r


def _phases(r: Array) -> Array:
    diagonal = r.diagonal(0, -2, -1)
    return np.sign(diagonal + (diagonal == 0))


def _dependent(r: Array) -> Array:
    """Whether one of the leading columns depends on those before it, which leaves the rest of Q free."""
    return np.asarray(negligible(r.diagonal(0, -2, -1)).any(-1))


@qr.properties
def _(actual: Pair, A: Array, *, mode: str) -> None:
    assert_shapes(("Q", "R"), actual, qr(A, mode=mode))
    q, r = actual
    assert_near(triangle(r, upper=True), r, "R is not upper triangular")
    if mode == "r":
        # The whole product of a wide matrix would not fit in memory.
        some = slice(max(A.shape[-2], 256))
        assert_near(adjoint(r) @ r[..., some], adjoint(A) @ A[..., some], "R^H R is not A^H A")
    else:
        assert_orthonormal(q, "the columns of Q")
        assert_near(q @ r, A, "QR is not A")


@qr.follow
def _(actual: Pair, A: Array, *, mode: str) -> Pair:
    (q, r), (their_q, their_r) = qr(A), actual
    rank, dependent = r.shape[-2], _dependent(r)
    turn = _phases(their_r) * _phases(r).conj()
    extra_rows = np.zeros_like(r, shape=their_r[..., rank:, :].shape)
    r = np.concatenate([turn[..., None] * r, extra_rows], -2)
    if mode == "r":
        return their_q, np.where(dependent[..., None, None], their_r, r)
    q = completed(q * turn.conj()[..., None, :], np.broadcast_to(dependent[..., None], turn.shape), their_q)
    return q, np.where(dependent[..., None, None], triangle(adjoint(q) @ A, upper=True), r)


@qr.vjp
def _(g: Pair, y: Pair, A: Array, *, mode: str) -> Array:
    rank = min(A.shape[-2:])
    if mode == "r" or y[1].shape[-2] > rank:
        return np.full_like(A, np.nan)
    # The formula is for a real diagonal, so the phases move from R to Q.
    phases, dependent = _phases(y[1]), _dependent(y[1])
    q, to_q = y[0] * phases[..., None, :], g[0] * phases[..., None, :]
    r, to_r = y[1] * phases.conj()[..., None], g[1] * phases.conj()[..., None]
    # The leading columns of a wide matrix settle Q, and the rest of R is Q^H times the others.
    to_q = to_q + A[..., rank:] @ adjoint(to_r[..., rank:])
    square = r[..., :rank]
    inner = hermitian_from(square @ adjoint(to_r[..., :rank]) - adjoint(to_q) @ q, upper=False)
    invertible = np.where(dependent[..., None, None], identity_like(square), square)
    to_leading = divide_right(to_q + q @ inner, adjoint(invertible))
    return undefined_where(dependent, np.concatenate([to_leading, q @ to_r[..., rank:]], -1))
