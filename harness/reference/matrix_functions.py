"""Determinants, powers and the exponential of square matrices."""

import numpy as np

from harness.model.dtypes import Array
from harness.model.op import in_pytorch, op
from harness.reference._matrices import (
    FULL_PRECISION,
    adjoint,
    identity_like,
    product_of_others,
    recompose,
    require_square,
)

Pair = tuple[Array, Array]


def _per_matrix(values: Array) -> Array:
    return np.expand_dims(values, (-2, -1))


@op(dtypes=FULL_PRECISION)
def det(A: Array) -> Array:
    return np.linalg.det(A)


@det.vjp
def _(g: Array, y: Array, A: Array) -> Array:
    # The cofactors, from the SVD: det(A) * inverse(A) has no value at a singular matrix, but they do.
    u, s, vh = np.linalg.svd(A)
    phase = np.sign(np.linalg.det(u @ vh))
    return _per_matrix(g * phase.conj()) * recompose(u, product_of_others(s), vh)


@op(dtypes=FULL_PRECISION)
def slogdet(A: Array) -> Pair:
    sign, log_size = np.linalg.slogdet(A)
    return sign, log_size


@slogdet.vjp
def _(g: Pair, y: Pair, A: Array) -> Array:
    weight = g[1] + 1j * np.imag(g[0] * y[0].conj()) if np.iscomplexobj(A) else g[1]
    singular = _per_matrix(y[0] == 0)
    inverse = np.linalg.inv(np.where(singular, identity_like(A), A))
    return np.where(singular, np.nan, _per_matrix(weight) * adjoint(inverse))


def _base(A: Array, n: int) -> Array:
    require_square(A)
    return np.linalg.inv(A) if n < 0 else A


def _power_and_change(a: Array, change: Array, n: int) -> Pair:
    """The nth power of `a`, by squaring, and its derivative along `change`."""
    if n == 0:
        return np.zeros_like(a) + identity_like(a), np.zeros_like(change)
    if n == 1:
        return a, change
    if n % 2:
        power, moved = _power_and_change(a, change, n - 1)
        return a @ power, change @ power + a @ moved
    return _power_and_change(a @ a, change @ a + a @ change, n // 2)


@in_pytorch("input:A, n")
@op(dtypes=FULL_PRECISION)
def matrix_power(A: Array, *, n: int) -> Array:
    return np.linalg.matrix_power(_base(A, n), abs(n))


@matrix_power.vjp
def _(g: Array, y: Array, A: Array, *, n: int) -> Array:
    # For any power series, the VJP at A is the derivative at the adjoint of A, along g.
    base = adjoint(_base(A, n))
    to_base = _power_and_change(base, g, abs(n))[1]
    return -base @ to_base @ base if n < 0 else to_base


@in_pytorch("input:A")
@op(dtypes=FULL_PRECISION)
def matrix_exp(A: Array) -> Array:
    require_square(A)
    # A Taylor series of a halved matrix, squared again. SciPy's Pade form is up to 500 roundings off.
    halvings = int(np.clip(np.frexp(np.abs(np.asarray(A)).sum(-1).max(initial=0))[1], 0, 1024))
    small, result = A / 2.0**halvings, identity_like(A)
    for order in range(20, 0, -1):
        result = identity_like(A) + small @ result / order
    for _ in range(halvings):
        result = result @ result
    return result


@matrix_exp.vjp
def _(g: Array, y: Array, A: Array) -> Array:
    size = A.shape[-1]
    blocks = np.block([[adjoint(A), g], [np.zeros_like(g), adjoint(A)]])
    return matrix_exp(blocks)[..., :size, size:]
