"""Softmax and its relatives."""

import numpy as np

from harness.model.dtypes import Array
from harness.model.op import in_pytorch, op


def _below_peak(x: Array, dim: int) -> Array:
    return x - x.max(dim, keepdims=True, initial=-np.inf)


def softmax_gradient(g: Array, y: Array, dim: int) -> Array:
    return y * (g - (g * y).sum(dim, keepdims=True))


@in_pytorch("input, dim, _stacklevel=..., dtype=None")
@op
def softmax(x: Array, *, dim: int) -> Array:
    e = np.exp(_below_peak(x, dim))
    return e / e.sum(dim, keepdims=True)


@softmax.vjp
def _(g: Array, y: Array, x: Array, *, dim: int) -> Array:
    return softmax_gradient(g, y, dim)


@in_pytorch("input, dim, _stacklevel=..., dtype=None")
@op
def log_softmax(x: Array, *, dim: int) -> Array:
    shifted = _below_peak(x, dim)
    return shifted - np.log(np.exp(shifted).sum(dim, keepdims=True))


@log_softmax.vjp
def _(g: Array, y: Array, x: Array, *, dim: int) -> Array:
    return g - np.exp(y) * g.sum(dim, keepdims=True)


@in_pytorch("input, dim, _stacklevel=..., dtype=None")
@op
def softmin(x: Array, *, dim: int) -> Array:
    return softmax(-x, dim=dim)


@softmin.vjp
def _(g: Array, y: Array, x: Array, *, dim: int) -> Array:
    return -softmax_gradient(g, y, dim)


@op
def sparsemax(x: Array, *, dim: int) -> Array:
    """The nearest probability distribution: `max(x - t, 0)`, with the `t` at which that sums to 1."""
    rows = np.moveaxis(_below_peak(x, dim), dim, -1)
    levels = (np.sort(rows)[..., ::-1].cumsum(-1) - 1) / np.arange(1, rows.shape[-1] + 1)
    return np.moveaxis(np.maximum(rows - levels.max(-1, keepdims=True), 0), -1, dim)


@sparsemax.vjp
def _(g: Array, y: Array, x: Array, *, dim: int) -> Array:
    support = y > 0
    return support * (g - (g * support).sum(dim, keepdims=True) / support.sum(dim, keepdims=True))
