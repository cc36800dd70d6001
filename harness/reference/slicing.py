"""Reading one slice of a tensor, and replacing one."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from harness.model.dtypes import Array
from harness.reference._indexing import movement, on_axis, written


def _at(x: Array, dim: int, index: Any) -> tuple[Any, ...]:
    return (*on_axis(normalize_axis_index(dim, x.ndim), index), ...)


def _replaced(x: Array, places: Any, src: Array) -> Array:
    if x[places].shape != src.shape:
        raise ValueError(f"src has shape {src.shape}, but the slice has {x[places].shape}")
    return written(x, places, src)


@movement
def select(x: Array, *, dim: int, index: int) -> Array:
    return x[_at(x, dim, index)]


@select.vjp
def _(g: Array, y: Array, x: Array, *, dim: int, index: int) -> Array:
    return written(np.zeros_like(x), _at(x, dim, index), g)


@movement
def select_scatter(x: Array, src: Array, *, dim: int, index: int) -> Array:
    return _replaced(x, _at(x, dim, index), src)


@select_scatter.vjp
def _(g: Array, y: Array, x: Array, src: Array, *, dim: int, index: int) -> tuple[Array, Array]:
    places = _at(x, dim, index)
    return written(g, places, 0), g[places]


@movement
def slice_scatter(
    x: Array, src: Array, *, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Array:
    if step < 1:
        raise ValueError(f"step must be positive, not {step}")
    return _replaced(x, _at(x, dim, slice(start, end, step)), src)


@slice_scatter.vjp
def _(
    g: Array, y: Array, x: Array, src: Array, *, dim: int, start: int | None, end: int | None, step: int
) -> tuple[Array, Array]:
    places = _at(x, dim, slice(start, end, step))
    return written(g, places, 0), g[places]


def _diagonal(x: Array, offset: int, dim1: int, dim2: int) -> tuple[Array, ...]:
    return tuple(np.diagonal(axis, offset, dim1, dim2) for axis in np.indices(x.shape))


@movement
def diagonal_scatter(x: Array, src: Array, *, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Array:
    return _replaced(x, _diagonal(x, offset, dim1, dim2), src)


@diagonal_scatter.vjp
def _(g: Array, y: Array, x: Array, src: Array, *, offset: int, dim1: int, dim2: int) -> tuple[Array, Array]:
    places = _diagonal(x, offset, dim1, dim2)
    return written(g, places, 0), g[places]
