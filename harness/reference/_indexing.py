"""What the ops that move and select data share."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from harness.model.dtypes import ALL_DTYPES, Array
from harness.model.op import op

# The decorator for an op that only moves data, whatever its dtype.
movement = op(dtypes=ALL_DTYPES, exact=True)


def axis_of(x: Array, dim: int) -> int:
    """`dim` counted from the front. A 0-dim tensor is taken to have one axis."""
    return normalize_axis_index(dim, max(x.ndim, 1))


def on_axis(axis: int, index: Any) -> tuple[Any, ...]:
    """`[:, ..., :, index]`, with `index` at `axis`."""
    return (*[slice(None)] * axis, index)


def in_range(index: Array, size: int) -> Array:
    """`index`, for the ops in which a negative one does not count from the end."""
    if index.dtype.kind != "i":
        raise TypeError(f"an index must hold integers, not {index.dtype}")
    if index.size and not 0 <= index.min() <= index.max() < size:
        raise IndexError(f"indices from {index.min()} to {index.max()} do not fit an axis of size {size}")
    return index


def element_index(x: Array, dim: int, index: Array) -> tuple[Array, ...]:
    """Where gather reads and scatter writes: each entry of `index` at its own place, but for axis `dim`."""
    axis, shape, index = axis_of(x, dim), x.shape or (1,), np.atleast_1d(index)
    if index.ndim != len(shape) or (np.delete(index.shape, axis) > np.delete(shape, axis)).any():
        raise ValueError(f"an index of shape {index.shape} does not fit shape {x.shape}")
    places: list[Array] = list(np.indices(index.shape, sparse=True))
    places[axis] = in_range(index, shape[axis])
    return tuple(places)


def slab_index(x: Array, dim: int, index: Array) -> tuple[Any, ...]:
    """Where index_select reads and index_add writes: whole slices of axis `dim`."""
    if index.ndim > 1:
        raise IndexError(f"the index must be a vector, not of shape {index.shape}")
    axis = axis_of(x, dim)
    return on_axis(axis, in_range(index.reshape(-1), np.atleast_1d(x).shape[axis]))


def read(x: Array, index: Any) -> Array:
    return np.atleast_1d(x)[index]


def written(x: Array, index: Any, values: Any) -> Array:
    """A copy of `x` with `[index] = values`."""
    result = np.atleast_1d(x).copy()
    result[index] = values
    return result.reshape(x.shape)


def summed_at(shape: tuple[int, ...], index: Any, values: Array) -> Array:
    """Zeros of `shape` with `values` added at `index`, repeats included: the transpose of `read`."""
    total = np.zeros_like(values, shape=shape or (1,))
    np.add.at(total, index, values)
    return total.reshape(shape)


def once_each(x: Array, index: Any) -> Any:
    """`index`, unless it names a place twice: which of two writes wins is undefined."""
    if (summed_at(x.shape, index, np.ones((), int)) > 1).any():
        raise ValueError("the index names a place twice, so the result is undefined")
    return index


def fill_value(value: Any, x: Array) -> Array:
    """A number, or a 0-dim tensor, in the dtype of `x`."""
    if np.ndim(value):
        raise ValueError(f"a fill value must be 0-dim, not of shape {np.shape(value)}")
    return np.asanyarray(value).astype(x.dtype)


def segment_argmax(rows: Array, owners: Array, count: int) -> Array:
    """By segment and column, the first row that holds the maximum; `len(rows)` for an empty segment."""
    peaks = np.full((count, *rows.shape[1:]), -np.inf)
    np.maximum.at(peaks, owners, np.asarray(rows))
    row, *column = np.nonzero((rows == peaks[owners]) | np.isnan(rows))
    winners = np.full(peaks.shape, len(rows))
    np.minimum.at(winners, (owners[row], *column), row)
    return winners


def take_or_zero(rows: Array, winners: Array) -> Array:
    """`rows[winners]` column by column, where the index `len(rows)` gives 0."""
    spare = np.zeros_like(rows, shape=(1, *rows.shape[1:]))
    return np.take_along_axis(np.concatenate([rows, spare]), winners, 0)


def put_back(g: Array, winners: Array, row_count: int) -> Array:
    """The transpose of `take_or_zero`."""
    gradient = np.zeros_like(g, shape=(row_count + 1, *g.shape[1:]))
    np.put_along_axis(gradient, winners, g, 0)
    return gradient[:-1]
