"""A quick pass in float32, which spares the engine the tensors that are plainly right.

A reference that runs in float32 is one more sound kernel. A tensor is cleared if each element is within half
of a bound that is never wider than the full one. Screening fails nothing.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from harness.judge.bounds import Bound, floor_of
from harness.model.dtypes import Array, dtype_of
from harness.oracles.rounding.noise import Noise
from harness.oracles.rounding.precision import Precision, error_of

_SHARE = 0.5


def cleared(output: Array, expected: Array, exact: bool, spreads: Iterable[Any]) -> float | None:
    """The worst error as a share of the bound, or None if in doubt.

    `spreads` are ever closer to the engine's, from below. Each is asked for only if the last left doubt.
    """
    if expected.shape != output.shape:
        return None
    if exact:
        return 0.0 if np.array_equal(expected.astype(output.dtype, copy=False), output) else None
    errors = (at_least_float32(output) - expected).reshape(-1)
    # Equal infinities differ by NaN, and so stay in doubt.
    if np.abs(errors, out=errors).max() == 0:
        return 0.0
    dtype, sizes = dtype_of(output), np.abs(expected, dtype=errors.dtype).reshape(-1)
    relative = error_of(dtype.roundoff)
    for spread in spreads:
        floor = floor_of(sizes, relative, spread, natural_error=0.0)
        if not math.isfinite(floor + np.max(spread)):
            return None
        limit = Bound(relative, spread, floor, underflow=dtype.underflow).at(sizes)
        if (margin := float(np.divide(errors, limit, out=limit).max())) <= _SHARE:
            return margin
    return None


def spread_of_term(roundoff: float, term: Array) -> Array:
    """A term of a sum has an error of its own, however the sum cancels."""
    return _least_error(roundoff, 1) * np.abs(term).reshape(-1)


def spreads_of_product(roundoff: float, product: Array, left: Array, right: Array) -> Iterator[Array]:
    """Each term has an error of its own, and so has their sum. An eighth of the terms is mostly enough."""
    count = left.shape[-1]
    for terms in (count // 8, count):
        squares = np.square(left[..., :terms]) @ np.square(right[..., :terms, :])
        squares += np.square(product)
        yield _least_error(roundoff, count) * np.sqrt(squares, out=squares).reshape(-1)


def _least_error(roundoff: float, terms: int) -> float:
    noise = Noise(0, 1.0, Precision(roundoff))
    # The sampled errors are uniform up to this size, so their deviation is above half of it.
    return max(noise.accumulator, noise.summing(terms)) / 2


def at_least_float32(leaf: Any, _path: str = "") -> Any:
    """An array is made read-only too, since it may be the caller's own memory."""
    if not isinstance(leaf, np.ndarray):
        return leaf
    view = leaf.astype(np.float32) if dtype_of(leaf).inexact and leaf.itemsize < 4 else leaf.view()
    view.setflags(write=False)
    return view
