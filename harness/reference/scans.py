"""Running sums, products and extremes along an axis, and differences."""

from typing import Any

import numpy as np

from harness.model.dtypes import ALL_DTYPES, BOOL, FLOATS, INTEGERS, Array
from harness.model.op import Op, in_pytorch, op
from harness.reference._reducing import as_rows, from_rows, require_same_elements

Picked = tuple[Array, Array]


def _scan(combine: np.ufunc, x: Array, dim: int) -> Array:
    return from_rows(combine.accumulate(as_rows(x, dim), -1), x, dim)


def _scan_from_end(combine: np.ufunc, x: Array, dim: int) -> Array:
    return from_rows(combine.accumulate(as_rows(x, dim)[..., ::-1], -1)[..., ::-1], x, dim)


@in_pytorch("input, dim, dtype=None")
@op(dtypes=ALL_DTYPES)
def cumsum(x: Array, *, dim: int) -> Array:
    return _scan(np.add, x, dim)


@cumsum.vjp
def _(g: Array, y: Array, x: Array, *, dim: int) -> Array:
    return _scan_from_end(np.add, g, dim)


@in_pytorch("input, dim, dtype=None")
@op(dtypes=ALL_DTYPES)
def cumprod(x: Array, *, dim: int) -> Array:
    return _scan(np.multiply, x, dim)


@cumprod.vjp
def _(g: Array, y: Array, x: Array, *, dim: int) -> Array:
    # Each later product is divided by x. A row's first zero is left out of the products instead.
    zero = x == 0
    first_zero = zero & (_scan(np.add, zero, dim) == 1)
    gradient = _scan_from_end(np.add, g * y.conj(), dim) / np.where(zero, 1, x.conj())
    if not zero.any():
        return gradient
    without_first = cumprod(x + first_zero, dim=dim)
    return np.where(first_zero, _scan_from_end(np.add, g * without_first.conj(), dim), gradient)


@op
def logcumsumexp(x: Array, *, dim: int) -> Array:
    return _scan(np.logaddexp, x, dim)


@logcumsumexp.vjp
def _(g: Array, y: Array, x: Array, *, dim: int) -> Array:
    def pulled(weight: Array) -> Array:
        """The sum over j >= i of weight[j] * exp(x[i] - y[j]), in logarithms so that nothing overflows."""
        return np.exp(x + _scan_from_end(np.logaddexp, np.log(weight) - y, dim))

    return pulled(np.maximum(g, 0)) - pulled(np.maximum(-g, 0))


def _take(x: Array, index: Array, dim: int) -> Array:
    return from_rows(np.take_along_axis(as_rows(x, dim), as_rows(index, dim), -1), x, dim)


def _running_extreme(name: str, combine: np.ufunc) -> Op:
    """Among equal elements, the index of any that the scan has reached is right."""

    @op(name=name, dtypes=FLOATS + INTEGERS + BOOL, exact=True)
    def scan(x: Array, *, dim: int) -> Picked:
        rows = as_rows(x, dim)
        extremes = combine.accumulate(rows, -1)
        records = np.where((rows == extremes) | np.isnan(rows), np.arange(rows.shape[-1]), 0)
        return from_rows(extremes, x, dim), from_rows(np.maximum.accumulate(records, -1), x, dim)

    @scan.properties
    def _(actual: Picked, x: Array, *, dim: int) -> None:
        if actual[1].shape != x.shape:
            raise AssertionError(f"the indices have shape {actual[1].shape}, not {x.shape}")
        index = as_rows(actual[1], dim)
        if np.any((index < 0) | (index > np.arange(index.shape[-1]))):
            raise AssertionError("an index is negative or lies ahead of its own position")
        require_same_elements(actual[1], _take(x, actual[1], dim), scan(x, dim=dim)[0])

    @scan.follow
    def _(actual: Picked, x: Array, *, dim: int) -> Picked:
        return _take(x, actual[1], dim), actual[1]

    @scan.vjp
    def _(g: Any, y: Picked, x: Array, *, dim: int) -> Array:
        index, weights = as_rows(y[1], dim), as_rows(g[0], dim)
        rows = np.zeros_like(weights)
        np.add.at(rows, (*np.indices(index.shape, sparse=True)[:-1], index), weights)
        return from_rows(rows, x, dim)

    return scan


cummax, cummin = _running_extreme("cummax", np.maximum), _running_extreme("cummin", np.minimum)


@op(dtypes=ALL_DTYPES)
def diff(
    x: Array, *, n: int = 1, dim: int = -1, prepend: Array | None = None, append: Array | None = None
) -> Array:
    parts = [part for part in (prepend, x, append) if part is not None]
    return np.diff(np.concatenate(parts, dim), n, dim) if n else x


@diff.vjp
def _(
    g: Array, y: Array, x: Array, *, n: int, dim: int, prepend: Array | None, append: Array | None
) -> dict[str, Array]:
    if not n:
        return {"x": g}
    if not g.size:
        return {}
    for _ in range(n):
        g = -np.diff(g, 1, dim, prepend=0, append=0)
    start = 0 if prepend is None else prepend.shape[dim]
    return dict(zip(("prepend", "x", "append"), np.split(g, [start, start + x.shape[dim]], dim)))
