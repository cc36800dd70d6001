"""Gathering, scattering, masking and slice assignment, through MLX's indexing and `.at[]`."""

from typing import Any

import mlx.core as mx
import numpy as np

from harness.backends.mlx_ops._arguments import Bindings, Tensor, axis_of, lacking, number, require
from harness.helpers.arrangements import check_permutable, combination_indices
from harness.helpers.slices import fitted_shape, slice_index

Places = tuple[Any, ...]
# The method of `.at[]` behind each of scatter_reduce's reductions.
_UPDATES = {"sum": "add", "prod": "multiply", "amax": "maximum", "amin": "minimum"}


def _require_fit(x: Tensor, dim: int, index: Tensor) -> int:
    axis = axis_of(x, dim)
    fits = index.ndim == x.ndim and (np.delete(index.shape, axis) <= np.delete(x.shape, axis)).all()
    require(fits, f"an index of shape {index.shape} does not fit shape {x.shape}")
    return axis


def _elements(x: Tensor, dim: int, index: Tensor) -> Places:
    """Each entry of `index` at its own place, but for axis `dim`."""
    places = [mx.array(each) for each in np.indices(index.shape, sparse=True)]
    places[_require_fit(x, dim, index)] = index
    return tuple(places)


def _slabs(x: Tensor, dim: int, index: Tensor, source: Tensor | None = None) -> Places:
    """Whole slices of axis `dim`, of which `source` must have the very shape."""
    axis = axis_of(x, dim)
    require(index.ndim <= 1, f"the index has shape {index.shape}")
    shape = (*x.shape[:axis], index.size, *x.shape[axis + 1 :])
    require(source is None or (source.shape or (1,)) == shape, f"the source must have shape {shape}")
    return (*[slice(None)] * axis, index.flatten())


def _corner(src: Tensor, index: Tensor) -> Tensor:
    fits = src.ndim == index.ndim and all(a >= b for a, b in zip(src.shape, index.shape))
    require(fits, f"an index of shape {index.shape} does not fit a source of shape {src.shape}")
    return src[tuple(map(slice, index.shape))]


def _fill(value: Any, x: Tensor) -> Tensor:
    require(not getattr(value, "ndim", 0), "a fill value must be 0-dim")
    return number(value, x)


def _boolean(mask: Tensor) -> Tensor:
    require(mask.dtype == mx.bool_, f"a mask must be boolean, not {mask.dtype}")
    return mask


def _assigned(x: Tensor, places: Any, values: Tensor) -> Tensor:
    # Assignment rebinds the Python object, so the caller's must be left out of it.
    result = mx.array(x)
    result[places] = values
    return result


def gather(x: Tensor, *, dim: int, index: Tensor) -> Tensor:
    axis = _require_fit(x, dim, index)
    corner = tuple(slice(None if at == axis else size) for at, size in enumerate(index.shape))
    return mx.take_along_axis(x[corner], index, axis)


def take_along_dim(x: Tensor, indices: Tensor, *, dim: int | None = None) -> Tensor:
    return mx.take_along_axis(x, indices.flatten() if dim is None else indices, dim)


def embedding(
    x: Tensor, weight: Tensor, *, padding_idx: int | None = None, scale_grad_by_freq: bool = False
) -> Tensor:
    require(weight.ndim == 2, f"the table has shape {weight.shape}")
    lacking(scale_grad_by_freq, "lookup that scales its gradient by frequency")
    rows = weight[x]
    if padding_idx is None:
        return rows
    return mx.where((x == range(len(weight))[padding_idx])[..., None], mx.stop_gradient(rows), rows)


def index_add(x: Tensor, *, dim: int, index: Tensor, source: Tensor, alpha: complex = 1) -> Tensor:
    return x.at[_slabs(x, dim, index, source)].add(source if alpha == 1 else alpha * source)


def index_put(x: Tensor, indices: Any, values: Tensor, *, accumulate: bool = False) -> Tensor:
    lacking(any(each.dtype == mx.bool_ for each in indices), "boolean index beside others")
    places = tuple(indices)
    return x.at[places].add(values) if accumulate else _assigned(x, places, values)


def scatter(x: Tensor, *, dim: int, index: Tensor, src: Tensor | None = None, value: Any = None) -> Tensor:
    require((src is None) != (value is None), "scatter takes either src or value")
    axis, values = _require_fit(x, dim, index), _fill(value, x) if src is None else _corner(src, index)
    if np.array_equal(np.delete(index.shape, axis), np.delete(x.shape, axis)):
        return mx.put_along_axis(x, index, values, axis)
    return _assigned(x, _elements(x, dim, index), values)


def scatter_reduce(
    x: Tensor, *, dim: int, index: Tensor, src: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    lacking(reduce == "mean" or not include_self, "scatter that averages, or leaves out what was there")
    return getattr(x.at[_elements(x, dim, index)], _UPDATES[reduce])(_corner(src, index))


def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = mx.broadcast_arrays(x, _boolean(mask))
    return _assigned(x, mask, source.flatten())


def set_value(x: Tensor, value: Any, **where: Any) -> Tensor:
    plain = {key: np.array(each) if isinstance(each, mx.array) else each for key, each in where.items()}
    index, value = slice_index(x.shape, **plain), number(value, x)
    return _assigned(x, index, value.reshape(fitted_shape(value.shape, x[index].shape)))


def batch_permute(perm: Tensor, x: Tensor) -> Tensor:
    check_permutable(perm.shape, x.shape)
    return x[perm]


def combinations(x: Tensor, *, r: int = 2, with_replacement: bool = False) -> Tensor:
    return x[mx.array(combination_indices(x.shape, r, with_replacement))]


OPS: Bindings = {
    "batch_permute": batch_permute,
    "combinations": combinations,
    "embedding": embedding,
    "gather": gather,
    "index_add": index_add,
    "index_copy": lambda x, *, dim, index, source: _assigned(x, _slabs(x, dim, index, source), source),
    "index_fill": lambda x, *, dim, index, value: _assigned(x, _slabs(x, dim, index), _fill(value, x)),
    "index_put": index_put,
    "index_select": lambda x, *, dim, index: mx.take(x, _slabs(x, dim, index)[-1], dim),
    "masked_fill": lambda x, mask, *, value: mx.where(_boolean(mask), _fill(value, x), x),
    "masked_scatter": masked_scatter,
    "scatter": scatter,
    "scatter_add": lambda x, **where: scatter_reduce(x, reduce="sum", **where),
    "scatter_reduce": scatter_reduce,
    "set_value": set_value,
    "take_along_dim": take_along_dim,
    "where": lambda condition, x, other: mx.where(_boolean(condition), x, other),
}
