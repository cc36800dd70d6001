"""Writing, adding or reducing into a copy of a tensor, at indices."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from harness.model.dtypes import ALL_DTYPES, FLOATS, INTEGERS, Array
from harness.model.op import in_pytorch, op
from harness.reference._indexing import (
    element_index,
    fill_value,
    movement,
    once_each,
    read,
    slab_index,
    summed_at,
    written,
)
from harness.reference._moving import moves
from harness.reference._pointwise import NUMBERS

Gradients = dict[str, Any]


@op(dtypes=NUMBERS)
def index_add(x: Array, *, dim: int, index: Array, source: Array, alpha: float = 1) -> Array:
    return x + summed_at(x.shape, _slabs_for(source, x, dim, index), np.atleast_1d(alpha * source))


@index_add.vjp
def _(g: Array, y: Array, x: Array, *, dim: int, index: Array, source: Array, alpha: float) -> Gradients:
    return {"x": g, "source": np.conj(alpha) * read(g, slab_index(x, dim, index))}


@moves("x", "source")
def index_copy(x: Array, *, dim: int, index: Array, source: Array) -> Array:
    return written(x, once_each(x, _slabs_for(source, x, dim, index)), source)


@movement
def index_fill(x: Array, *, dim: int, index: Array, value: Any) -> Array:
    return np.where(_filled(x, dim, index), fill_value(value, x), x)


@index_fill.vjp
def _(g: Array, y: Array, x: Array, *, dim: int, index: Array, value: Any) -> Gradients:
    filled = _filled(x, dim, index)
    return {"x": np.where(filled, 0, g), "value": np.where(filled, g, 0)}


@op(dtypes=ALL_DTYPES)
def index_put(x: Array, indices: Sequence[Array], values: Array, *, accumulate: bool = False) -> Array:
    places = tuple(indices)
    values = np.broadcast_to(values, x[places].shape, subok=True)
    return x + summed_at(x.shape, places, values) if accumulate else written(x, once_each(x, places), values)


@index_put.vjp
def _(
    g: Array, y: Array, x: Array, indices: Sequence[Array], values: Array, *, accumulate: bool
) -> Gradients:
    places = tuple(indices)
    return {"x": g if accumulate else written(g, places, 0), "values": g[places]}


@in_pytorch("input, dim, index, src, value, reduce=None", "input, dim, index, value, reduce=None")
@movement
def scatter(x: Array, *, dim: int, index: Array, src: Array | None = None, value: Any = None) -> Array:
    if (src is None) == (value is None):
        raise TypeError("scatter takes either src or value")
    places = element_index(x, dim, index)
    # By position, a value lands in src.
    if src is None or np.isscalar(src):
        return written(x, places, fill_value(value if src is None else src, x))
    return written(x, once_each(x, places), _used(src, index))


@scatter.vjp
def _(g: Array, y: Array, x: Array, *, dim: int, index: Array, src: Array | None, value: Any) -> Gradients:
    places = element_index(x, dim, index)
    to_src = None if src is None or np.isscalar(src) else _widened(read(g, places), src)
    return {"x": written(g, places, 0), "src": to_src}


@op(dtypes=NUMBERS)
def scatter_add(x: Array, *, dim: int, index: Array, src: Array) -> Array:
    return x + summed_at(x.shape, element_index(x, dim, index), _used(src, index))


@scatter_add.vjp
def _(g: Array, y: Array, x: Array, *, dim: int, index: Array, src: Array) -> Gradients:
    return {"x": g, "src": _widened(read(g, element_index(x, dim, index)), src)}


class _Groups:
    """Every term of a scatter_reduce, kept elements of `x` first, and the flat position that it goes to."""

    def __init__(self, x: Array, dim: int, index: Array, src: Array, include_self: bool) -> None:
        hit = read(np.arange(x.size).reshape(x.shape), element_index(x, dim, index)).ravel()
        self.size = x.size
        self.kept = np.flatnonzero(include_self | (np.bincount(hit, minlength=x.size) == 0))
        self.targets = np.concatenate([self.kept, hit])
        self.terms = np.concatenate([x.ravel()[self.kept], _used(src, index).ravel()])

    def sum(self, terms: Array) -> Array:
        return summed_at((self.size,), self.targets, terms)

    def count(self, flags: Any = True) -> Array:
        return np.bincount(self.targets[np.broadcast_to(flags, self.targets.shape)], minlength=self.size)

    def product(self, terms: Array) -> Array:
        result = np.ones_like(terms, shape=self.size)
        np.multiply.at(result, self.targets, terms)
        return result

    def extreme(self, reduce: str) -> Array:
        result = np.zeros_like(self.terms, shape=self.size)
        result[self.targets] = self.terms
        (np.maximum if reduce == "amax" else np.minimum).at(result, self.targets, self.terms)
        return result


@op(dtypes=FLOATS + INTEGERS)
def scatter_reduce(
    x: Array, *, dim: int, index: Array, src: Array, reduce: str, include_self: bool = True
) -> Array:
    groups = _Groups(x, dim, index, src, include_self)
    if reduce == "sum":
        result = groups.sum(groups.terms)
    elif reduce == "mean":
        total, count = groups.sum(groups.terms), groups.count()
        result = total / count if x.dtype.kind == "f" else (total // count).astype(x.dtype)
    elif reduce == "prod":
        result = groups.product(groups.terms)
    elif reduce in ("amax", "amin"):
        result = groups.extreme(reduce)
    else:
        raise ValueError(f"reduce must be sum, prod, mean, amax or amin, not {reduce!r}")
    return result.reshape(x.shape)


@scatter_reduce.vjp
def _(
    g: Array, y: Array, x: Array, *, dim: int, index: Array, src: Array, reduce: str, include_self: bool
) -> Gradients:
    groups = _Groups(x, dim, index, src, include_self)
    terms, targets = groups.terms, groups.targets
    gradient = g.ravel()[targets]
    if reduce == "mean":
        gradient = gradient / groups.count()[targets]
    elif reduce == "prod":
        is_zero = terms == 0
        factors = np.where(is_zero, 1, terms)
        another_is_zero = groups.count(is_zero)[targets] > is_zero
        gradient = gradient * np.where(another_is_zero, 0, groups.product(factors)[targets] / factors)
    elif reduce != "sum":
        wins = terms == groups.extreme(reduce)[targets]
        gradient = gradient * wins / groups.count(wins)[targets]
    to_x, to_src = np.split(gradient, [len(groups.kept)])
    return {
        "x": summed_at((x.size,), groups.kept, to_x).reshape(x.shape),
        "src": _widened(to_src.reshape(index.shape or (1,)), src),
    }


def _slabs_for(source: Array, x: Array, dim: int, index: Array) -> tuple[Any, ...]:
    places = slab_index(x, dim, index)
    if np.atleast_1d(source).shape != read(x, places).shape:
        raise ValueError(f"a source of shape {source.shape} does not fit {index.size} slices of {x.shape}")
    return places


def _filled(x: Array, dim: int, index: Array) -> Array:
    from_front = np.where(index < 0, index + np.atleast_1d(x).shape[dim], index)
    return written(np.zeros(x.shape, bool), slab_index(x, dim, from_front), True)


def _used(src: Array, index: Array) -> Array:
    """`src` may be larger than `index`. Only the corner that `index` covers is read."""
    src, shape = np.atleast_1d(src), index.shape or (1,)
    if src.ndim != len(shape) or np.greater(shape, src.shape).any():
        raise ValueError(f"src, of shape {src.shape}, does not cover an index of shape {index.shape}")
    return src[tuple(map(slice, shape))]


def _widened(corner: Array, src: Array) -> Array:
    return written(np.zeros_like(src), tuple(map(slice, corner.shape)), corner)
