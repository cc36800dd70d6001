"""Orthonormal bases that are fixed only up to signs, phases, or a rotation where values repeat.

The `assert_` functions name a gross error. The sharp comparison is with the right basis that lies nearest to
the implementation's, which the other functions build.
"""

from collections.abc import Sequence

import numpy as np

from harness.model import working
from harness.model.dtypes import Array
from harness.reference._matrices import adjoint

GROSS_ERROR = 1e-2


def _uncertainty(values: Array) -> Array:
    """A factorization gets each value to within some dozens of roundings of the largest."""
    return 128 * working.roundoff.get() * np.abs(values).max(-1, keepdims=True, initial=0)


def negligible(values: Array) -> Array:
    return np.abs(values) <= _uncertainty(values)


def gaps(values: Array) -> Array:
    """At [i, j], values[j] - values[i]."""
    return values[..., None, :] - values[..., :, None]


def coinciding(values: Array) -> Array:
    """At [i, j], whether the two values count as one."""
    return np.abs(gaps(values)) <= _uncertainty(values)[..., None]


def any_repeated(values: Array) -> Array:
    return coinciding(values).sum((-2, -1)) > values.shape[-1]


def undefined_where(undefined: Array, gradient: Array) -> Array:
    """`gradient`, with nothing demanded of the matrices that are marked."""
    return np.where(np.expand_dims(undefined, (-2, -1)), np.nan, gradient)


def nearest_orthonormal(columns: Array) -> Array:
    u, _, vh = np.linalg.svd(columns, full_matrices=False)
    return u @ vh


def completed(basis: Array, free: Array, like: Array) -> Array:
    """`basis`, with its `free` columns and any that it lacks chosen as near as can be to those of `like`."""
    missing = like.shape[-1] - basis.shape[-1]
    if not missing and not free.any():
        return basis
    fixed = basis * ~free[..., None, :]
    rest = like - fixed @ (adjoint(fixed) @ like)
    leading = np.where(free[..., None, :], rest[..., : basis.shape[-1]], basis)
    return nearest_orthonormal(np.concatenate([leading, rest[..., basis.shape[-1] :]], -1))


def assert_shapes(names: Sequence[str], actual: Sequence[Array], expected: Sequence[Array]) -> None:
    for name, got, wanted in zip(names, actual, expected):
        if got.shape != wanted.shape:
            raise AssertionError(f"{name} has shape {got.shape}, not {wanted.shape}")


def assert_near(got: Array, wanted: Array, complaint: str) -> None:
    error = np.abs(got - wanted).max((-2, -1), initial=0)
    if not np.all(error <= GROSS_ERROR * np.abs(wanted).max((-2, -1), initial=0)):
        raise AssertionError(f"{complaint}: off by up to {np.max(error):.3g}")


def assert_orthonormal(columns: Array, what: str) -> None:
    assert_near(adjoint(columns) @ columns, np.eye(columns.shape[-1]), f"{what} are not orthonormal")
