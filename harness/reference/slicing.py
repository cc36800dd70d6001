"""Reading one slice of a tensor, and replacing one."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from harness.model.dtypes import Array
from harness.reference._indexing import axis_of, in_range, on_axis, written
from harness.reference._moving import moves


def _at(x: Array, dim: int, index: Any) -> tuple[Any, ...]:
    return (*on_axis(normalize_axis_index(dim, x.ndim), index), ...)


def _replaced(x: Array, places: Any, src: Array) -> Array:
    if x[places].shape != src.shape:
        raise ValueError(f"src has shape {src.shape}, but the slice has {x[places].shape}")
    return written(x, places, src)


@moves("x")
def select(x: Array, *, dim: int, index: int) -> Array:
    return x[_at(x, dim, index)]


@moves("x", "src")
def select_scatter(x: Array, src: Array, *, dim: int, index: int) -> Array:
    return _replaced(x, _at(x, dim, index), src)


@moves("x", "src")
def slice_scatter(
    x: Array, src: Array, *, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Array:
    if step < 1:
        raise ValueError(f"step must be positive, not {step}")
    return _replaced(x, _at(x, dim, slice(start, end, step)), src)


def _diagonal(x: Array, offset: int, dim1: int, dim2: int) -> tuple[Array, ...]:
    return tuple(np.diagonal(axis, offset, dim1, dim2) for axis in np.indices(x.shape))


@moves("x", "src")
def diagonal_scatter(x: Array, src: Array, *, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Array:
    return _replaced(x, _diagonal(x, offset, dim1, dim2), src)


@moves("x")
def slice_copy(
    x: Array, *, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Array:
    if step < 1:
        raise ValueError(f"step must be positive, not {step}")
    return x[on_axis(axis_of(x, dim), slice(start, end, step))]


@moves("x")
def as_strided(
    x: Array, *, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
) -> Array:
    """Of a contiguous copy of `x`. Where the view overlaps itself, the gradients add up."""
    if min(stride, default=0) < 0:
        raise ValueError(f"stride {stride} has a negative step")
    places = sum(at * step for at, step in zip(np.indices(size), stride, strict=True)) + (storage_offset or 0)
    return x.ravel()[in_range(np.asarray(places), x.size)]
