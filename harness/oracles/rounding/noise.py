"""Rounding errors, imitated in float64 at any scale."""

import math
import random
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch

from harness.backends.device_array import DeviceArray
from harness.model import allowances
from harness.model.blocks import map_blocks
from harness.model.dtypes import DTYPES, FLOAT32_ROUNDOFF, Array, as_array, round_to, widen
from harness.oracles.rounding.native_dtypes import NativeDtypes
from harness.oracles.rounding.precision import Precision, error_of

# Slices of one pool are much cheaper than fresh draws. A prime length does not fall in with any row length.
_PERIOD = 65537
_POOL = np.tile(np.random.default_rng(0).uniform(-1, 1, _PERIOD), 2)
_POOL.flags.writeable = False
Change = Callable[[Array], Array]
_FLOAT16 = DTYPES["float16"]
_NARROW = {DTYPES[name].roundoff: DTYPES[name] for name in ("bfloat16", "float16", "float32")}


def pattern(shape: tuple[int, ...], start: int, change: Change | None = None, pool: Array = _POOL) -> Array:
    """Fixed pseudo-random values in (-1, 1), or what `change` makes of them, element by element."""
    size, start = math.prod(shape), start % _PERIOD
    period = pool[start : start + min(size, _PERIOD)]
    period = period if change is None else change(period)
    return period.reshape(shape) if size <= _PERIOD else np.resize(period, shape)


def pattern_like(like: Array, start: int, change: Change | None = None) -> Array:
    """In the shape of `like`, and on its device."""
    pool = _pool_on(like.tensor.device) if isinstance(like, DeviceArray) else _POOL
    return pattern(like.shape, start, change, pool)


@cache
def _pool_on(device: torch.device) -> Any:
    return DeviceArray(torch.from_numpy(_POOL.copy()).to(device))


def _multiply_in_blocks(array: Array, start: int, error: Any, product: Array) -> None:
    """By 1 + pattern * error, with one error or one a row. Whole temporaries would not fit the cache."""
    if not np.ndim(error):
        flat, target = array.reshape(-1), product.reshape(-1)
        factors = 1 + pattern((_PERIOD,), start) * error
        map_blocks(lambda at: np.multiply(flat[at], factors[: flat[at].size], out=target[at]), flat, _PERIOD)
        return
    width = array.shape[-1]
    rows, results, error = array.reshape(-1, width), product.reshape(-1, width), error.reshape(-1, 1)

    def multiply(block: slice) -> None:
        factors = pattern(rows[block].shape, start + block.start * width) * error[block]
        factors += 1
        np.multiply(rows[block], factors, out=results[block])

    map_blocks(multiply, rows, max(_PERIOD // width, 1))


class Noise:
    """The errors of one run. The same seed gives the same pattern at another `scale`."""

    def __init__(
        self, seed: int, scale: float, precision: Precision, native: NativeDtypes | None = None
    ) -> None:
        """Without `native`, every intermediate result has the judged tensor's roundoff."""
        self.scale = scale
        self.precision = precision
        self.native = native
        self.roundoff = precision.of(precision.roundoff)
        # Half-precision kernels must accumulate in float32.
        self.accumulator = error_of(min(self.roundoff, FLOAT32_ROUNDOFF))
        # Whether the run was seen to take only steps that have no kink.
        self.smooth = False
        # The allowances that added to these errors.
        self.used: set[str] = set()
        # For NumPy: the maximum that a softmax has subtracted, and whether it has taken exponentials since.
        self.peak: Array | None = None
        self.exponentiated = False
        self._starts = random.Random(seed)

    def grants(self, allowance: allowances.Allowance) -> bool:
        if allowance:
            self.used.add(allowance.name)
        return bool(allowance)

    def held_in(self, narrowest_input: float, native: float) -> float:
        """The roundoff of a result in a kernel, given that of its narrowest input and in the reference."""
        own = self.precision.of(narrowest_input)
        if native > max(own, self.roundoff):
            self.grants(allowances.NARROW_REFERENCE)
        return max(own, native) if allowances.NARROW_REFERENCE else own

    def narrowed(self, position: int) -> float:
        """The roundoff of the dtype that the reference casts an input down to, or zero if it does not."""
        native = self.native.inputs[position] if self.native else None
        return native.roundoff if native and native.narrowed else 0.0

    def draw(self, like: Array) -> Array:
        real = pattern_like(like, self._starts.getrandbits(30))
        return real + 1j * self.draw(real) if like.dtype.kind == "c" else real

    def draw_without_period(self, like: Array) -> Array:
        """A long variant's values recur with the pattern, and ties that move alike seem linked."""
        flat = like.reshape(-1)
        parts = [self.draw(flat[at : at + _PERIOD]) for at in range(0, max(flat.size, 1), _PERIOD)]
        return np.concatenate(parts, dtype=parts[0].dtype).reshape(like.shape)

    def relative(self, array: Array, error: Any, in_place: bool = False) -> Array:
        """`array` with a random relative error of up to `error`."""
        large = type(array) is np.ndarray and array.size > _PERIOD and array.flags.c_contiguous
        if large and array.dtype.kind == "f" and np.shape(error) in ((), (*array.shape[:-1], 1)):
            product = array if in_place else np.empty_like(array)
            _multiply_in_blocks(array, self._starts.getrandbits(30), self.scale * error, product)
            return product
        factor = self.draw(array) * (self.scale * error)
        factor += 1
        return as_array(np.multiply(array, factor, out=array if in_place else None))

    def absolute(self, array: Array, error: Any) -> Array:
        return as_array(array + self.draw(array) * (self.scale * error))

    def stored(
        self,
        result: Array,
        terms: float = 1,
        extra: Any = 0.0,
        roundoff: float | None = None,
        in_place: bool = False,
    ) -> Array:
        """An intermediate result, each element a sum of `terms`, as a kernel would hold it."""
        roundoff = roundoff or self.roundoff
        error = self.summing(terms) if self.is_long(terms, roundoff) else error_of(roundoff)
        return self._rounded(result, roundoff, error + extra, in_place)

    def _rounded(self, result: Array, roundoff: float, error: Any, in_place: bool) -> Array:
        noisy = self.relative(result, error, in_place)
        if roundoff == _FLOAT16.roundoff:
            noisy[...] = self.absolute(noisy, (noisy != 0) * (0.75 * _FLOAT16.underflow))
        return noisy

    def summing(self, terms: float) -> float:
        return allowances.LONG_SUM.size * math.sqrt(terms) * self.accumulator

    def is_long(self, terms: float, roundoff: float | None = None) -> bool:
        """Whether the order of a sum matters more than the rounding of its result."""
        return self.summing(terms) > error_of(roundoff or self.roundoff) and self.grants(allowances.LONG_SUM)

    def summand(self, operand: Array, terms: float) -> Array:
        """The operand of a long sum, with the errors of the partial sums laid on its elements."""
        return self.relative(operand, self.summing(terms))

    def as_a_whole(self, array: Array) -> Array:
        """As a factorization rounds: each non-zero element is off by a share of a row's or column's norm."""
        if not self.grants(allowances.FACTORIZATION):
            return self.stored(array)
        size = np.nan_to_num(np.abs(array), posinf=0)
        if array.ndim > 1 and array.size:
            size = np.sqrt((size**2).mean((-2, -1), keepdims=True) * max(array.shape[-2:])) * (size > 0)
            # Rows as long as the pattern's period would otherwise err alike, and cancel.
            size = size * np.sign(self.draw(size[..., :1]))
        terms = max(array.shape[-2:], default=1)
        long = self.is_long(terms, min(self.roundoff, FLOAT32_ROUNDOFF))
        return self.absolute(array, size * (self.summing(terms) if long else self.accumulator))

    def rebuilt_softmax(self, peak: Array) -> Any:
        """The further relative error of exp(x - logsumexp), which grows with the row's peak."""
        granted = self.grants(allowances.LOGSUMEXP)
        return np.where(np.isfinite(peak), abs(peak), 0) * self.accumulator if granted else 0.0


class RealRounding(Noise):
    """No random errors: each intermediate result is rounded to its dtype, as an unfused kernel's is."""

    def draw(self, like: Array) -> Array:
        return np.zeros_like(like)

    def _rounded(self, result: Array, roundoff: float, error: Any, in_place: bool) -> Array:
        dtype = _NARROW.get(roundoff)
        if dtype is None or result.dtype.kind != "f":
            return result
        rounded = result if in_place else result.copy()
        # To overflow on the way is a kernel's fault, and no kink.
        rounded[...] = np.where(np.abs(result) > dtype.largest, result, widen(round_to(result, dtype)))
        return rounded
