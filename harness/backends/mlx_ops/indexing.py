"""Gathering, scattering, masking and slice assignment, through MLX's indexing and `.at[]`."""

from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from harness.backends.array_ops.arguments import Bindings, Tensor, require
from harness.backends.array_ops.movement import (
    batch_permute,
    boolean,
    combinations,
    elements,
    embedding,
    index_add,
    indexed_axis,
    slabs,
    take_along_dim,
)
from harness.backends.mlx_ops._arguments import lacking, number
from harness.helpers.slices import fitted_shape, slice_index

# The method of `.at[]` behind each of scatter_reduce's reductions.
_UPDATES = {"sum": "add", "prod": "multiply", "amax": "maximum", "amin": "minimum"}


def _corner(src: Tensor, index: Tensor) -> Tensor:
    fits = src.ndim == index.ndim and all(a >= b for a, b in zip(src.shape, index.shape))
    require(fits, f"an index of shape {index.shape} does not fit a source of shape {src.shape}")
    return src[tuple(map(slice, index.shape))]


def _fill(value: Any, x: Tensor) -> Tensor:
    require(not getattr(value, "ndim", 0), "a fill value must be 0-dim")
    return number(value, x)


def _assigned(x: Tensor, places: Any, values: Tensor) -> Tensor:
    # Assignment rebinds the Python object, so the caller's must be left out of it.
    result = mx.array(x)
    result[places] = values
    return result


def gather(x: Tensor, *, dim: int, index: Tensor) -> Tensor:
    axis = indexed_axis(x, dim, index)
    corner = tuple(slice(None if at == axis else size) for at, size in enumerate(index.shape))
    return mx.take_along_axis(x[corner], index, axis)


def index_put(x: Tensor, indices: Any, values: Tensor, *, accumulate: bool = False) -> Tensor:
    lacking(any(index.dtype == mx.bool_ for index in indices), "boolean index beside others")
    places = tuple(indices)
    return x.at[places].add(values) if accumulate else _assigned(x, places, values)


def scatter(x: Tensor, *, dim: int, index: Tensor, src: Tensor | None = None, value: Any = None) -> Tensor:
    require((src is None) != (value is None), "scatter takes either src or value")
    axis, values = indexed_axis(x, dim, index), _fill(value, x) if src is None else _corner(src, index)
    if np.array_equal(np.delete(index.shape, axis), np.delete(x.shape, axis)):
        return mx.put_along_axis(x, index, values, axis)
    return _assigned(x, elements(mx, x, dim, index), values)


def scatter_reduce(
    x: Tensor, *, dim: int, index: Tensor, src: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    lacking(reduce == "mean" or not include_self, "scatter that averages, or leaves out what was there")
    return getattr(x.at[elements(mx, x, dim, index)], _UPDATES[reduce])(_corner(src, index))


def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = mx.broadcast_arrays(x, boolean(mask))
    return _assigned(x, mask, source.flatten())


def set_value(x: Tensor, value: Any, **where: Any) -> Tensor:
    plain = {key: np.array(index) if isinstance(index, mx.array) else index for key, index in where.items()}
    index, value = slice_index(x.shape, **plain), number(value, x)
    return _assigned(x, index, value.reshape(fitted_shape(value.shape, x[index].shape)))


OPS: Bindings = {
    "batch_permute": batch_permute,
    "combinations": partial(combinations, mx),
    "embedding": partial(embedding, mx, mx.stop_gradient),
    "gather": gather,
    "index_add": index_add,
    "index_copy": lambda x, *, dim, index, source: _assigned(x, slabs(x, dim, index, source), source),
    "index_fill": lambda x, *, dim, index, value: _assigned(x, slabs(x, dim, index), _fill(value, x)),
    "index_put": index_put,
    "index_select": lambda x, *, dim, index: mx.take(x, slabs(x, dim, index)[-1], dim),
    "masked_fill": lambda x, mask, *, value: mx.where(boolean(mask), _fill(value, x), x),
    "masked_scatter": masked_scatter,
    "scatter": scatter,
    "scatter_add": lambda x, **where: scatter_reduce(x, reduce="sum", **where),
    "scatter_reduce": scatter_reduce,
    "set_value": set_value,
    "take_along_dim": partial(take_along_dim, mx),
    "where": lambda condition, x, other: mx.where(boolean(condition), x, other),
}
