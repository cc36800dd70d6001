"""Gathering, scattering, masking and slice assignment, through JAX's indexing and `.at[]`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax, nn

from harness.backends.array_ops.arguments import Bindings, Tensor, is_whole, require
from harness.backends.array_ops.movement import (
    batch_permute,
    boolean,
    combinations,
    elements,
    embedding,
    index_add,
    slabs,
    take_along_dim,
)
from harness.backends.jax_ops._conventions import concrete, scalar_as_row
from harness.helpers.slices import fitted_shape, slice_index

# The method of `.at[]` behind each of scatter_reduce's reductions.
_UPDATES = {"sum": "add", "mean": "add", "prod": "multiply", "amax": "max", "amin": "min"}


def _corner(src: Tensor, index: Tensor) -> Tensor:
    shape = index.shape or (1,)
    return lax.slice(jnp.atleast_1d(src), [0] * len(shape), shape)


def _fill(value: Any, x: Tensor) -> Tensor:
    require(not jnp.ndim(value), "a fill value must be 0-dim")
    return jnp.asarray(value).astype(x.dtype)


def gather(x: Tensor, *, dim: int, index: Tensor) -> Tensor:
    rows = jnp.atleast_1d(x)
    return rows[elements(jnp, rows, dim, jnp.atleast_1d(index))].reshape(index.shape)


def index_select(x: Tensor, *, dim: int, index: Tensor) -> Tensor:
    return jnp.take(x, slabs(x, dim, index)[-1], dim)


@concrete("x")
def one_hot(x: Any, *, num_classes: int = -1) -> Tensor:
    count = int(x.max()) + 1 if num_classes == -1 else num_classes
    require(count > 0, f"num_classes is {count}")
    return nn.one_hot(x, count, dtype=jnp.int64)


@concrete("indices")
def index_put(x: Tensor, indices: Sequence[Any], values: Tensor, *, accumulate: bool = False) -> Tensor:
    places = x.at[tuple(indices)]
    return places.add(values) if accumulate else places.set(values)


def scatter(x: Tensor, *, dim: int, index: Tensor, src: Tensor | None = None, value: Any = None) -> Tensor:
    require((src is None) != (value is None), "scatter takes either src or value")
    places = elements(jnp, x, dim, jnp.atleast_1d(index))
    return x.at[places].set(_fill(value, x) if src is None else _corner(src, index))


def scatter_reduce(
    x: Tensor, *, dim: int, index: Tensor, src: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    places, update = elements(jnp, x, dim, jnp.atleast_1d(index)), _UPDATES[reduce]
    start = x if include_self else x.at[places].set(_neutral(update, x))
    reduced = getattr(start.at[places], update)(_corner(src, index))
    if reduce != "mean":
        return reduced
    counts = jnp.maximum(jnp.zeros(x.shape, int).at[places].add(1) + include_self, 1).astype(x.dtype)
    return reduced // counts if is_whole(x) else reduced / counts


def _neutral(update: str, x: Tensor) -> float:
    low, high = (jnp.iinfo(x.dtype).min, jnp.iinfo(x.dtype).max) if is_whole(x) else (-np.inf, np.inf)
    return {"add": 0, "multiply": 1, "max": low, "min": high}[update]


@concrete("mask")
def masked_select(x: Tensor, mask: Any) -> Tensor:
    shape = jnp.broadcast_shapes(x.shape, mask.shape)
    return jnp.broadcast_to(x, shape)[np.broadcast_to(boolean(mask), shape)]


@concrete("mask")
def masked_scatter(x: Tensor, mask: Any, source: Tensor) -> Tensor:
    shape = jnp.broadcast_shapes(x.shape, mask.shape)
    places = np.flatnonzero(np.broadcast_to(boolean(mask), shape))
    used = lax.slice(source.ravel(), [0], [len(places)])
    return jnp.broadcast_to(x, shape).ravel().at[places].set(used).reshape(shape)


@concrete("starts", "ends", "steps")
def set_value(x: Tensor, value: Any, **where: Any) -> Tensor:
    index = slice_index(x.shape, **where)
    value = jnp.asarray(value).astype(x.dtype)
    return x.at[index].set(value.reshape(fitted_shape(value.shape, x[index].shape)))


OPS: Bindings = {
    "batch_permute": batch_permute,
    "combinations": partial(combinations, jnp),
    "embedding": partial(embedding, jnp, lax.stop_gradient),
    "gather": gather,
    "index_add": scalar_as_row(index_add),
    "index_copy": scalar_as_row(
        lambda x, *, dim, index, source: x.at[slabs(x, dim, index, source)].set(source)
    ),
    "index_fill": scalar_as_row(
        lambda x, *, dim, index, value: x.at[slabs(x, dim, index)].set(_fill(value, x))
    ),
    "index_put": index_put,
    "index_select": scalar_as_row(index_select),
    "masked_fill": lambda x, mask, *, value: jnp.where(boolean(mask), _fill(value, x), x),
    "masked_scatter": masked_scatter,
    "masked_select": masked_select,
    "one_hot": one_hot,
    "scatter": scalar_as_row(scatter),
    "scatter_add": scalar_as_row(lambda x, **where: scatter_reduce(x, reduce="sum", **where)),
    "scatter_reduce": scalar_as_row(scatter_reduce),
    "set_value": set_value,
    "take_along_dim": partial(take_along_dim, jnp),
    "where": lambda condition, x, other: jnp.where(boolean(condition), x, other),
}
