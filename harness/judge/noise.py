"""Rounding errors, imitated in float64 at any scale."""

import math
import random
from typing import Any

import numpy as np

from harness.judge.bounds import Precision
from harness.model.dtypes import Array

# Slices of one pool are much cheaper than fresh draws. A prime length does not fall in with any row length.
_PERIOD = 65537
_POOL = np.tile(np.random.default_rng(0).uniform(-1, 1, _PERIOD), 2)
_POOL.flags.writeable = False
# The error of n terms summed one after another, in roundings, is about this times the root of n.
_SUM_GROWTH = 0.2


def pattern(shape: tuple[int, ...], start: int) -> Array:
    """Fixed pseudo-random values in (-1, 1)."""
    size, start = math.prod(shape), start % _PERIOD
    if size <= _PERIOD:
        return _POOL[start : start + size].reshape(shape)
    return np.resize(_POOL[start : start + _PERIOD], shape)


def _times_repeating(array: Array, factors: Array, in_place: bool = False) -> Array:
    """In one pass, with no full-size array of factors."""
    flat = array.reshape(-1)
    product = flat if in_place else np.empty(array.size)
    for start in range(0, flat.size, _PERIOD):
        part = flat[start : start + _PERIOD]
        np.multiply(part, factors[: part.size], out=product[start : start + _PERIOD])
    return product.reshape(array.shape)


def summing(terms: float, precision: Precision) -> float:
    """The relative error of a sum of so many terms, in any order."""
    return _SUM_GROWTH * math.sqrt(terms) * precision.accumulator


class Noise:
    """The errors of one run. The same seed gives the same pattern at another `scale`."""

    def __init__(self, seed: int, scale: float, precision: Precision) -> None:
        self.scale = scale
        self.precision = precision
        # The element count of each intermediate result.
        self.sizes: list[int] = []
        self._starts = random.Random(seed)
        self._peak: Array | None = None
        self._exponentiated = False

    def in_torch(self) -> Any:
        from harness.judge.torch_rounding import Rounding

        return Rounding(self)

    def in_numpy(self) -> Any:
        from harness.judge.numpy_rounding import rounding

        return rounding(self)

    def traced(self, arrays: Any) -> Any:
        from harness.judge.numpy_rounding import noisy

        return noisy(arrays)

    def draw(self, shape: tuple[int, ...], is_complex: bool = False) -> Array:
        real = pattern(shape, self._starts.getrandbits(30))
        return real + 1j * self.draw(shape) if is_complex else real

    def rounded(self, array: Array, roundoff: Any) -> Array:
        """`array` with a random relative error of up to `roundoff`."""
        if array.size > _PERIOD and array.dtype.kind == "f" and np.ndim(roundoff) == 0:
            return _times_repeating(array, self._factors(roundoff))
        factor = self.draw(array.shape, array.dtype.kind == "c") * (self.scale * roundoff)
        factor += 1
        factor *= array
        return np.asarray(factor)

    def stored(self, result: Array, terms: float = 1, extra: Array | float = 0.0) -> Array:
        """An intermediate result, each element a sum of `terms`, as a kernel would hold it."""
        self.sizes.append(result.size)
        noisy = self.rounded(result, self._roundoff_of_sum(terms) + extra)
        if self.precision.subnormal:
            noisy += self.draw(result.shape) * (result != 0) * (self.scale * self.precision.subnormal)
        return noisy

    def store(self, result: Array, terms: float, extra: Array | float) -> None:
        """`stored`, in place. At large sizes, fresh memory costs more than the arithmetic."""
        plain = result.flags.c_contiguous and result.dtype.kind == "f" and not self.precision.subnormal
        if result.size > _PERIOD and plain and np.ndim(extra) == 0:
            self.sizes.append(result.size)
            _times_repeating(result, self._factors(self._roundoff_of_sum(terms) + extra), in_place=True)
        else:
            result[...] = self.stored(result, terms, extra)

    def _factors(self, roundoff: Array | float) -> Array:
        return 1 + self.draw((_PERIOD,)) * (self.scale * roundoff)

    def _roundoff_of_sum(self, terms: float) -> float:
        return max(self.precision.roundoff, summing(terms, self.precision))

    def as_a_whole(self, array: Array) -> Array:
        """As a factorization rounds: each non-zero element is off by a share of a row's or column's norm."""
        self.sizes.append(array.size)
        size = np.nan_to_num(np.abs(array), posinf=0)
        if array.ndim > 1 and array.size:
            size = np.sqrt((size**2).mean((-2, -1), keepdims=True) * max(array.shape[-2:])) * (size > 0)
        errors = self.draw(array.shape, array.dtype.kind == "c") * (self.scale * self.precision.accumulator)
        return np.asarray(array + errors * size)

    def is_long(self, terms: float) -> bool:
        """Whether the order of a sum matters more than the rounding of its result."""
        return summing(terms, self.precision) > self.precision.roundoff

    def summand(self, operand: Array, terms: float) -> Array:
        """The operand of a long sum, with the errors of the partial sums laid on its elements."""
        return self.rounded(operand, summing(terms, self.precision))

    # A fused kernel may rebuild a softmax as exp(x - logsumexp), whose error grows with the row's peak.
    # The three methods below spot max, exp and divide in that order, and give the quotient that error.

    def saw_maximum(self, peak: Array) -> None:
        self._peak, self._exponentiated = peak, False

    def saw_exponential(self) -> None:
        self._exponentiated = True

    def quotient(self, result: Array) -> Array:
        peak = self._peak
        if peak is None or not self._exponentiated or peak.ndim not in (0, result.ndim):
            return self.stored(result)
        if any(size not in (1, full) for size, full in zip(peak.shape, result.shape)):
            return self.stored(result)
        self._peak = None
        return self.stored(
            result, extra=np.where(np.isfinite(peak), abs(peak), 0) * self.precision.accumulator
        )
