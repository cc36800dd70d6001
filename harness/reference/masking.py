"""Choosing by a boolean mask. What the mask leaves out has no effect, not even if it is NaN."""

from typing import Any

import numpy as np

from harness.model.dtypes import Array
from harness.reference._indexing import fill_value, movement, written


@movement
def where(condition: Array, x: Any, other: Any) -> Array:
    return np.where(_boolean(condition), x, other)


@where.vjp
def _(g: Array, y: Array, condition: Array, x: Any, other: Any) -> tuple[None, Array, Array]:
    return None, np.where(condition, g, 0), np.where(condition, 0, g)


@movement
def masked_fill(x: Array, mask: Array, *, value: Any) -> Array:
    return np.where(_boolean(mask), fill_value(value, x), x)


@masked_fill.vjp
def _(g: Array, y: Array, x: Array, mask: Array, *, value: Any) -> tuple[Array, None, Array]:
    return np.where(mask, 0, g), None, np.where(mask, g, 0)


@movement
def masked_select(x: Array, mask: Array) -> Array:
    x, mask = np.broadcast_arrays(x, _boolean(mask), subok=True)
    return x[mask]


@masked_select.vjp
def _(g: Array, y: Array, x: Array, mask: Array) -> Array:
    x, mask = np.broadcast_arrays(x, mask, subok=True)
    return written(np.zeros_like(x), np.atleast_1d(mask), g)


@movement
def masked_scatter(x: Array, mask: Array, source: Array) -> Array:
    x, mask = np.broadcast_arrays(x, _boolean(mask), subok=True)
    count = np.count_nonzero(mask)
    if source.size < count:
        raise ValueError(f"the mask has {count} places to fill, but the source has {source.size} elements")
    return written(x, np.atleast_1d(mask), source.ravel()[:count])


@masked_scatter.vjp
def _(g: Array, y: Array, x: Array, mask: Array, source: Array) -> tuple[Array, None, Array]:
    taken = masked_select(g, mask)
    to_source = written(np.zeros_like(source).ravel(), slice(taken.size), taken)
    return np.where(mask, 0, g), None, to_source.reshape(source.shape)


def _boolean(mask: Array) -> Array:
    if mask.dtype != bool:
        raise TypeError(f"a mask must be boolean, not {mask.dtype}")
    return mask
