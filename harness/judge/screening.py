"""A quick pass in float32, which spares the engine the tensors that are plainly right.

A reference that runs in float32 is one more sound kernel. A tensor is cleared if each element is within half
of a bound that is never wider than the full one. Screening fails nothing.
"""

import math
from typing import Any

import numpy as np

from harness.judge.bounds import Bound, floor_of
from harness.model.dtypes import Array, dtype_of
from harness.oracles.rounding.noise import Noise
from harness.oracles.rounding.precision import Precision, error_of

_SHARE = 0.5


def cleared(output: Array, expected: Array, exact: bool, factors: list[Array]) -> float | None:
    """The worst error as a share of the bound, or None if in doubt. `factors` are a matrix product's."""
    if expected.shape != output.shape:
        return None
    if exact:
        return 0.0 if np.array_equal(expected.astype(output.dtype, copy=False), output) else None
    dtype, expected = dtype_of(output), expected.reshape(-1)
    relative, spread = error_of(dtype.roundoff), _least_spread(dtype.roundoff, *factors) if factors else 0.0
    floor = floor_of(expected, relative, spread, natural_error=0.0)
    if not math.isfinite(floor + np.sum(spread)):
        return None
    errors = np.abs(at_least_float32(output).reshape(-1) - expected)
    errors /= Bound(relative, spread, floor, underflow=dtype.underflow).at(np.abs(expected))
    return margin if (margin := float(errors.max())) <= _SHARE else None


def _least_spread(roundoff: float, left: Array, right: Array) -> Array:
    """Each term of a product has an error of its own, however the terms cancel."""
    noise = Noise(0, 1.0, Precision(roundoff))
    # The sampled errors are uniform up to this size, so their deviation is above half of it.
    error = max(noise.accumulator, noise.summing(left.shape[-1])) / 2
    return error * np.sqrt(np.square(left) @ np.square(right)).reshape(-1)


def at_least_float32(leaf: Any, _path: str = "") -> Any:
    """An array is made read-only too, since it may be the caller's own memory."""
    if not isinstance(leaf, np.ndarray):
        return leaf
    view = leaf.astype(np.float32) if dtype_of(leaf).inexact and leaf.itemsize < 4 else leaf.view()
    view.setflags(write=False)
    return view
