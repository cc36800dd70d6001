"""Strided slice assignment."""

from typing import Any

import numpy as np

from harness.helpers.slices import fitted_shape, slice_index
from harness.model.dtypes import BOOL, FLOATS, INTEGERS, Array
from harness.model.op import op
from harness.reference._indexing import written


@op(dtypes=FLOATS + INTEGERS + BOOL, exact=True)
def set_value(
    x: Array,
    value: Any,
    *,
    axes: Any,
    starts: Any,
    ends: Any,
    steps: Any,
    decrease_axes: Any = (),
    none_axes: Any = (),
) -> Array:
    index = slice_index(x.shape, axes, starts, ends, steps, decrease_axes, none_axes)
    return written(x, index, np.reshape(value, fitted_shape(np.shape(value), x[index].shape)))


@set_value.vjp
def _(g: Array, y: Array, x: Array, value: Any, **slicing: Any) -> tuple[Array, Array]:
    index = slice_index(x.shape, **slicing)
    surplus_axes = (1,) * (np.ndim(value) - g[index].ndim)
    return written(g, index, 0), g[index].reshape(surplus_axes + g[index].shape)
