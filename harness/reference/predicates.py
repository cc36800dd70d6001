"""Comparisons, logic and bit operations. None has a gradient, and `other` may be a number."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from harness.model.dtypes import ALL_DTYPES, BOOL, INTEGERS, Array
from harness.model.op import Op, op
from harness.reference._pointwise import REALS
from harness.reference._reducing import Dims, reduced_axes

BITS = (*INTEGERS, "uint8", *BOOL)


def _of_one(name: str, function: Callable[[Array], Array], dtypes: Sequence[str]) -> Op:
    return op(name=name, dtypes=dtypes, exact=True)(lambda x: function(x))


def _of_two(name: str, function: Callable[[Array, Any], Array], dtypes: Sequence[str]) -> Op:
    return op(name=name, dtypes=dtypes, exact=True)(lambda x, other: function(x, other))


eq = _of_two("eq", np.equal, ALL_DTYPES)
ne = _of_two("ne", np.not_equal, ALL_DTYPES)
lt = _of_two("lt", np.less, REALS)
le = _of_two("le", np.less_equal, REALS)
gt = _of_two("gt", np.greater, REALS)
ge = _of_two("ge", np.greater_equal, REALS)

logical_and = _of_two("logical_and", np.logical_and, REALS)
logical_or = _of_two("logical_or", np.logical_or, REALS)
logical_xor = _of_two("logical_xor", np.logical_xor, REALS)
logical_not = _of_one("logical_not", np.logical_not, REALS)

bitwise_and = _of_two("bitwise_and", np.bitwise_and, BITS)
bitwise_or = _of_two("bitwise_or", np.bitwise_or, BITS)
bitwise_xor = _of_two("bitwise_xor", np.bitwise_xor, BITS)
bitwise_not = _of_one("bitwise_not", np.invert, BITS)

isnan = _of_one("isnan", np.isnan, ALL_DTYPES)
isinf = _of_one("isinf", np.isinf, ALL_DTYPES)


@op(name="any", dtypes=REALS, exact=True)
def any_(x: Array, *, dim: Dims = None, keepdim: bool = False) -> Array:
    return np.any(x != 0, reduced_axes(x, dim), keepdims=keepdim)


@op(name="all", dtypes=REALS, exact=True)
def all_(x: Array, *, dim: Dims = None, keepdim: bool = False) -> Array:
    return np.all(x != 0, reduced_axes(x, dim), keepdims=keepdim)


@op(dtypes=REALS, exact=True)
def nonzero(x: Array) -> Array:
    """One row of indices for each element that is not zero, in the order of a dense tensor's memory."""
    return np.argwhere(x != 0).astype(np.int64)
