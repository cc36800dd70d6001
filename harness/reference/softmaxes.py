"""Softmax and its relatives."""

import numpy as np

from harness.model.dtypes import Array
from harness.model.op import op


@op
def softmax(x: Array, *, dim: int) -> Array:
    e = np.exp(x - x.max(dim, keepdims=True, initial=-np.inf))
    return e / e.sum(dim, keepdims=True)


@softmax.vjp
def _(g: Array, y: Array, x: Array, *, dim: int) -> Array:
    return y * (g - (g * y).sum(dim, keepdims=True))
