"""Sorting and selection. Ties may come in any order, so the indices are judged by what they select."""

from typing import Any

import numpy as np

from harness.helpers.checker import Checker
from harness.model.dtypes import BOOL, FLOATS, INTEGERS, Array
from harness.model.op import op
from harness.reference._indexing import axis_of, element_index, on_axis, summed_at
from harness.reference.gathering import gather

Ranked = tuple[Array, Array]


@op(dtypes=FLOATS + INTEGERS + BOOL, exact=True)
def argsort(x: Array, *, dim: int = -1, descending: bool = False, stable: bool = False) -> Array:
    axis, keys = axis_of(x, dim), np.atleast_1d(np.asarray(x))
    # Where the order of ties is free they come out reversed, so that nothing relies on a stable order.
    if stable == descending:
        order = keys.shape[axis] - 1 - np.flip(keys, axis).argsort(axis, kind="stable")
    else:
        order = keys.argsort(axis, kind="stable")
    return (np.flip(order, axis) if descending else order).reshape(x.shape)


@argsort.properties
def _sorts(indices: Array, x: Array, *, dim: int, descending: bool, stable: bool) -> None:
    expected = argsort(x, dim=dim, descending=descending, stable=True)
    _require_shape(indices, expected)
    Checker.are_permutations(np.atleast_1d(indices), dim)
    _require_equal(
        "x in the order of the indices", gather(x, dim=dim, index=indices), gather(x, dim=dim, index=expected)
    )
    if stable:
        _require_equal("the index, in a stable sort,", indices, expected)


@argsort.follow
def _(actual: Array, x: Array, **_: Any) -> Array:
    return actual.astype(np.int64)


@op(dtypes=FLOATS + INTEGERS + BOOL, exact=True)
def sort(x: Array, *, dim: int = -1, descending: bool = False, stable: bool = False) -> Ranked:
    indices = argsort(x, dim=dim, descending=descending, stable=stable)
    return gather(x, dim=dim, index=indices), indices


@sort.properties
def _(actual: Ranked, x: Array, **options: Any) -> None:
    _sorts(actual[1], x, **options)


@op(dtypes=FLOATS + INTEGERS, exact=True)
def topk(x: Array, *, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Ranked:
    indices = argsort(x, dim=dim, descending=largest)
    if not 0 <= k <= np.atleast_1d(x).shape[dim]:
        raise ValueError(f"k is {k}, outside axis {dim} of shape {x.shape}")
    if x.ndim:
        indices = indices[on_axis(axis_of(x, dim), slice(k))]
        indices = indices if sorted else np.sort(indices, dim)
    return gather(x, dim=dim, index=indices), indices


@topk.properties
def _(actual: Ranked, x: Array, *, k: int, dim: int, largest: bool, sorted: bool) -> None:
    indices, (values, _) = actual[1], topk(x, k=k, dim=dim, largest=largest)
    _require_shape(indices, values)
    try:
        chosen = gather(x, dim=dim, index=indices)
    except IndexError as error:
        raise AssertionError(str(error)) from None
    if (np.diff(np.sort(np.atleast_1d(indices), dim), axis=dim) == 0).any():
        raise AssertionError("an index is chosen twice in one row")
    if not sorted:
        chosen, _ = sort(chosen, dim=dim, descending=largest)
    _require_equal("x at the indices", chosen, values)


@sort.follow
@topk.follow
def _(actual: Ranked, x: Array, *, dim: int, **_: Any) -> Ranked:
    return gather(x, dim=dim, index=actual[1]), actual[1].astype(np.int64)


@sort.vjp
@topk.vjp
def _(g: Ranked, y: Ranked, x: Array, *, dim: int, **_: Any) -> Array:
    return summed_at(x.shape, element_index(x, dim, y[1]), np.atleast_1d(g[0]))


def _require_shape(indices: Array, like: Array) -> None:
    if indices.shape != like.shape or indices.dtype.kind != "i":
        raise AssertionError(
            f"the indices are {indices.dtype} of shape {indices.shape}, not int64 of shape {like.shape}"
        )


def _require_equal(what: str, actual: Array, expected: Array) -> None:
    wrong = (actual != expected) & ~(np.isnan(actual) & np.isnan(expected))
    if wrong.any():
        at = np.unravel_index(wrong.argmax(), wrong.shape)
        raise AssertionError(f"{what} is {actual[at]} at {list(map(int, at))}, not {expected[at]}")
