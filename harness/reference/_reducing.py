"""PyTorch's reading of `dim` and `keepdim`, for reductions and scans."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from harness.model.dtypes import Array

Dims = int | Sequence[int] | None


def reduced_axes(x: Array, dim: Dims) -> tuple[int, ...]:
    """No `dim`, or an empty one, means every axis. A 0-dim tensor takes 0 and -1."""
    axes = () if dim is None else normalize_axis_tuple(dim, max(x.ndim, 1))
    return axes if axes and x.ndim else tuple(range(x.ndim))


def reduced_count(x: Array, dim: Dims) -> int:
    return math.prod(x.shape[axis] for axis in reduced_axes(x, dim))


def kept(reduced: Array, x: Array, dim: Dims) -> Array:
    """A reduction of `x`, or its cotangent, with the reduced axes as size 1."""
    axes = reduced_axes(x, dim)
    return np.reshape(reduced, [1 if axis in axes else size for axis, size in enumerate(x.shape)])


def spread(reduced: Array, x: Array, dim: Dims) -> Array:
    """A reduction of `x`, or its cotangent, repeated along the reduced axes."""
    return np.broadcast_to(kept(reduced, x, dim), x.shape, subok=True)


def shared_among(g: Array, winners: Array, dim: Dims) -> Array:
    """The cotangent of a reduction, split evenly among the elements that tie for its value."""
    return kept(g, winners, dim) * winners / winners.sum(reduced_axes(winners, dim), keepdims=True)


def as_rows(x: Array, dim: int) -> Array:
    """`x` with axis `dim` last. A 0-dim tensor is one row of one element."""
    return np.moveaxis(np.atleast_1d(x), dim, -1)


def from_rows(rows: Array, x: Array, dim: int) -> Array:
    """Undo `as_rows`."""
    return np.moveaxis(rows, -1, dim).reshape(x.shape)


def require_same_elements(index: Array, found: Array, wanted: Array) -> None:
    """Raise AssertionError unless the elements `found` at `index` are the `wanted` ones."""
    wrong = np.argwhere((found != wanted) & ~(np.isnan(found) & np.isnan(wanted)))
    if len(wrong):
        at = tuple(wrong[0].tolist())
        raise AssertionError(f"at {list(at)}, index {index[at]} points to {found[at]}, not to {wanted[at]}")
