"""Ops that pick one element of a slice and say where it is. Among equal elements any index is right."""

from collections.abc import Callable
from typing import Any

import numpy as np

from harness.model.dtypes import BOOL, Array
from harness.model.op import Op, op
from harness.reference._pointwise import ORDERED
from harness.reference._reducing import as_rows, from_rows, kept, require_same_elements, shared_among

Picked = tuple[Array, Array]


def _take(x: Array, index: Array, dim: int) -> Array:
    """The elements that `index` names, in the shape of `index`."""
    index_rows = as_rows(kept(index, x, dim), dim)
    return np.take_along_axis(as_rows(x, dim), index_rows, -1).reshape(index.shape)


def _pick(x: Array, locate: Callable[[Array], Array], dim: int, keepdim: bool) -> Picked:
    """`locate` gives one index for each row."""
    index = np.asarray(locate(as_rows(x, dim)), np.int64)
    if keepdim:
        index = kept(index, x, dim)
    return _take(x, index, dim), index


def _assert_points_at(index: Array, wanted: Array, x: Array, dim: int) -> None:
    size = as_rows(x, dim).shape[-1]
    if index.shape != wanted.shape:
        raise AssertionError(f"the indices have shape {index.shape}, not {wanted.shape}")
    if np.any((index < 0) | (index >= size)):
        raise AssertionError(f"an index is outside 0..{size - 1}")
    require_same_elements(index, _take(x, index, dim), wanted)


def _judge_by_index(picker: Op) -> None:
    """Give the rules that all (values, indices) ops share. With no `dim` there is only a value."""

    @picker.properties
    def _(actual: Any, x: Array, *, dim: int | None, **options: Any) -> None:
        if dim is not None:
            _assert_points_at(actual[1], picker(x, dim=dim, **options)[0], x, dim)

    @picker.follow
    def _(actual: Any, x: Array, *, dim: int | None, **options: Any) -> Any:
        return picker(x, **options) if dim is None else (_take(x, actual[1], dim), actual[1])

    @picker.vjp
    def _(g: Any, y: Any, x: Array, *, dim: int | None, **options: Any) -> Array:
        if dim is None:
            return shared_among(g, x == picker(x, **options), None)
        chosen = np.arange(as_rows(x, dim).shape[-1]) == as_rows(kept(y[1], x, dim), dim)
        return kept(g[0], x, dim) * from_rows(chosen, x, dim)


@op(name="max", dtypes=ORDERED + BOOL, exact=True)
def max_(x: Array, *, dim: int, keepdim: bool = False) -> Picked:
    return _pick(x, lambda rows: rows.argmax(-1), dim, keepdim)


@op(name="min", dtypes=ORDERED + BOOL, exact=True)
def min_(x: Array, *, dim: int, keepdim: bool = False) -> Picked:
    return _pick(x, lambda rows: rows.argmin(-1), dim, keepdim)


@op(dtypes=ORDERED, exact=True)
def kthvalue(x: Array, *, k: int, dim: int = -1, keepdim: bool = False) -> Picked:
    if not 1 <= k <= as_rows(x, dim).shape[-1]:
        raise IndexError(f"k = {k} is out of range for axis {dim} of shape {x.shape}")
    return _pick(x, lambda rows: rows.argsort(-1, kind="stable")[..., k - 1], dim, keepdim)


def _locate_median(rows: Array) -> Array:
    order = rows.argsort(-1, kind="stable")
    return np.where(np.isnan(rows).any(-1), order[..., -1], order[..., (rows.shape[-1] - 1) // 2])


@op(dtypes=ORDERED, exact=True)
def median(x: Array, *, dim: int | None = None, keepdim: bool = False) -> Array | Picked:
    """The lower of two middle elements, and NaN if the slice holds one."""
    if dim is None:
        return _pick(x.reshape(-1), _locate_median, 0, False)[0]
    return _pick(x, _locate_median, dim, keepdim)


for _picker in (max_, min_, kthvalue, median):
    _judge_by_index(_picker)


def _position(picker: Op, x: Array, dim: int | None, keepdim: bool) -> Array:
    if dim is not None:
        return picker(x, dim=dim, keepdim=keepdim)[1]
    index = picker(x.reshape(-1), dim=0)[1]
    return kept(index, x, None) if keepdim else index


@op(dtypes=ORDERED, exact=True)
def argmax(x: Array, *, dim: int | None = None, keepdim: bool = False) -> Array:
    """Of equal maxima the first, as PyTorch and NumPy both promise."""
    return _position(max_, x, dim, keepdim)


@op(dtypes=ORDERED, exact=True)
def argmin(x: Array, *, dim: int | None = None, keepdim: bool = False) -> Array:
    """Of equal minima the first, as PyTorch and NumPy both promise."""
    return _position(min_, x, dim, keepdim)
