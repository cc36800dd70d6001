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
