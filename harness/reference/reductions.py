"""Sums, products, extremes and moments over one or more axes."""

from typing import Any

import numpy as np

from harness.model.dtypes import ALL_DTYPES, BOOL, COMPLEX, FLOATS, INTEGERS, Array
from harness.model.op import Op, in_pytorch, op
from harness.reference._matrices import product_of_others
from harness.reference._reducing import (
    Dims,
    as_rows,
    from_rows,
    kept,
    reduced_axes,
    reduced_count,
    shared_among,
    spread,
)

WITH_UNBIASED = ("input, dim, unbiased:correction, keepdim, correction", "input, unbiased:correction")


@in_pytorch("input, dim, keepdim, dtype=None")
@op(name="sum", dtypes=ALL_DTYPES)
def sum_(x: Array, *, dim: Dims = None, keepdim: bool = False) -> Array:
    return x.sum(reduced_axes(x, dim), keepdims=keepdim)


@sum_.vjp
def _(g: Array, y: Array, x: Array, *, dim: Dims, keepdim: bool) -> Array:
    return spread(g, x, dim)


@in_pytorch("input, dim, keepdim, dtype=None")
@op(dtypes=FLOATS + COMPLEX)
def mean(x: Array, *, dim: Dims = None, keepdim: bool = False) -> Array:
    return sum_(x, dim=dim, keepdim=keepdim) / reduced_count(x, dim)


@mean.vjp
def _(g: Array, y: Array, x: Array, *, dim: Dims, keepdim: bool) -> Array:
    return spread(g / reduced_count(x, dim), x, dim)


@in_pytorch("input, dim, keepdim, dtype=None")
@op(dtypes=FLOATS + INTEGERS)
def nansum(x: Array, *, dim: Dims = None, keepdim: bool = False) -> Array:
    present = x.copy()
    present[np.isnan(x)] = 0
    return sum_(present, dim=dim, keepdim=keepdim)


@nansum.vjp
def _(g: Array, y: Array, x: Array, *, dim: Dims, keepdim: bool) -> Array:
    return kept(g, x, dim) * ~np.isnan(x)


@in_pytorch("input, dim, keepdim, dtype=None")
@op
def nanmean(x: Array, *, dim: Dims = None, keepdim: bool = False) -> Array:
    return nansum(x, dim=dim, keepdim=keepdim) / sum_(~np.isnan(x), dim=dim, keepdim=keepdim)


@nanmean.vjp
def _(g: Array, y: Array, x: Array, *, dim: Dims, keepdim: bool) -> Array:
    return shared_among(g, ~np.isnan(x), dim)


@in_pytorch("input, dim, keepdim, dtype=None")
@op(dtypes=ALL_DTYPES)
def prod(x: Array, *, dim: int | None = None, keepdim: bool = False) -> Array:
    return x.prod(reduced_axes(x, dim), keepdims=keepdim)


@prod.vjp
def _(g: Array, y: Array, x: Array, *, dim: int | None, keepdim: bool) -> Array:
    if dim is None:
        others = product_of_others(x.reshape(-1)).reshape(x.shape)
    else:
        others = from_rows(product_of_others(as_rows(x, dim)), x, dim)
    return kept(g, x, dim) * others.conj()


@op(dtypes=FLOATS + INTEGERS + BOOL, exact=True)
def amax(x: Array, *, dim: Dims = None, keepdim: bool = False) -> Array:
    return x.max(reduced_axes(x, dim), keepdims=keepdim)


@op(dtypes=FLOATS + INTEGERS + BOOL, exact=True)
def amin(x: Array, *, dim: Dims = None, keepdim: bool = False) -> Array:
    return x.min(reduced_axes(x, dim), keepdims=keepdim)


@amax.vjp
def _(g: Array, y: Array, x: Array, *, dim: Dims, keepdim: bool) -> Array:
    return shared_among(g, x == amax(x, dim=dim, keepdim=True), dim)


@amin.vjp
def _(g: Array, y: Array, x: Array, *, dim: Dims, keepdim: bool) -> Array:
    return shared_among(g, x == amin(x, dim=dim, keepdim=True), dim)


def _centred(x: Array, dim: Dims) -> Array:
    return x - mean(x, dim=dim, keepdim=True)


def _degrees_of_freedom(x: Array, dim: Dims, correction: float) -> float:
    return max(reduced_count(x, dim) - correction, 0)


@in_pytorch(*WITH_UNBIASED)
@op(dtypes=FLOATS + COMPLEX)
def var(x: Array, *, dim: Dims = None, correction: float = 1, keepdim: bool = False) -> Array:
    squares = sum_(np.abs(_centred(x, dim)) ** 2, dim=dim, keepdim=keepdim)
    return squares / _degrees_of_freedom(x, dim, correction)


@var.vjp
def _(g: Array, y: Array, x: Array, *, dim: Dims, correction: float, keepdim: bool) -> Array:
    return 2 * kept(g, x, dim) * _centred(x, dim) / _degrees_of_freedom(x, dim, correction)


@in_pytorch(*WITH_UNBIASED)
@op(dtypes=FLOATS + COMPLEX)
def std(x: Array, *, dim: Dims = None, correction: float = 1, keepdim: bool = False) -> Array:
    return np.sqrt(var(x, dim=dim, correction=correction, keepdim=keepdim))


@std.vjp
def _(g: Array, y: Array, x: Array, *, dim: Dims, correction: float, keepdim: bool) -> Array:
    # A constant slice is a kink, as zero is for a norm, and 0 is a subgradient there.
    scale = kept(g / np.where(y == 0, np.inf, y), x, dim)
    return scale * _centred(x, dim) / _degrees_of_freedom(x, dim, correction)


def _with_mean(name: str, moment: Op) -> Op:
    @in_pytorch(*WITH_UNBIASED)
    @op(name=name, dtypes=FLOATS + COMPLEX)
    def both(
        x: Array, *, dim: Dims = None, correction: float = 1, keepdim: bool = False
    ) -> tuple[Array, Array]:
        return moment(x, dim=dim, correction=correction, keepdim=keepdim), mean(x, dim=dim, keepdim=keepdim)

    @both.vjp
    def _(g: tuple[Array, Array], y: tuple[Array, Array], x: Array, *, dim: Dims, **options: Any) -> Array:
        assert moment.vjp_rule is not None
        return moment.vjp_rule(g[0], y[0], x, dim=dim, **options) + kept(g[1], x, dim) / reduced_count(x, dim)

    return both


var_mean, std_mean = _with_mean("var_mean", var), _with_mean("std_mean", std)


@op(dtypes=FLOATS + COMPLEX)
def logsumexp(x: Array, *, dim: int | tuple[int, ...], keepdim: bool = False) -> Array:
    axes = reduced_axes(x, dim)
    peak = x.real.max(axes, keepdims=True, initial=-np.inf)
    peak = np.where(np.isfinite(peak), peak, 0)
    total = np.exp(x - peak).sum(axes, keepdims=keepdim)
    return np.log(total) + peak.reshape(np.shape(total))


@logsumexp.vjp
def _(g: Array, y: Array, x: Array, *, dim: int | tuple[int, ...], keepdim: bool) -> Array:
    return kept(g, x, dim) * np.exp(x - kept(y, x, dim)).conj()


@op(dtypes=FLOATS + COMPLEX + INTEGERS)
def trace(x: Array) -> Array:
    if x.ndim != 2:
        raise ValueError(f"trace takes a matrix, not shape {x.shape}")
    return x.diagonal().sum()


@trace.vjp
def _(g: Array, y: Array, x: Array) -> Array:
    return g * np.eye(*x.shape)
