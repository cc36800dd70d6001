"""Comparing a tensor with its reference, element by element, and saying how much a pass proves."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from harness.judge.bounds import Bound, magnitudes
from harness.model import allowances
from harness.model.blocks import map_blocks
from harness.model.dtypes import Array, DType, as_array, round_to, widen

# Below this count, elements may all be near zero by chance.
_FEW = 8


@dataclass
class ErrorStats:
    """What a comparison of one tensor found, from the elements that were not excused."""

    size: int = 0
    # The mask of wrong elements, if there are any.
    wrong: Array | None = None
    margin: float = 0.0
    # The largest ratio of a reference value to its bound.
    strength: float = 0.0
    nonzero: int = 0
    blind: int = 0
    excused: int = 0
    # Elements whose expected value is beyond the dtype's range, and below it.
    overflowing: int = 0
    underflowing: int = 0
    # Whether the kernel got the leading digit of every element.
    near: bool = True
    allowances: set[str] = field(default_factory=set)

    @property
    def sensitivity(self) -> float | None:
        """None if the tensor is rightly zero or empty."""
        return 1 / max(self.strength, 1e-30) if self.nonzero else None

    @property
    def could_have_failed(self) -> bool:
        """Whether a wrong factor would have shown. Zero agrees with every multiple of itself."""
        return bool(self.nonzero) and not self.doubt

    @property
    def doubt(self) -> str | None:
        """Why a wrong tensor would have passed as well, with {} for the tensor's name."""
        if 2 * self.excused > self.size:
            return "most elements of {} are excused: they are undefined, tied, or follow from an overflow"
        blind = self.blind >= 0.99 * self.nonzero or (self.blind >= 0.9 * self.nonzero and self.strength < 2)
        # A sum that happens to land near zero is still confirmed if the kernel got its leading digit.
        lucky = self.nonzero < _FEW and self.near and self.strength >= 1e-3
        if self.nonzero and blind and not lucky:
            return "the bound on {} is so wide that zero would have passed"
        return None


def exactly(actual: Array, expected: Array, dtype: DType, undefined: Array | None) -> ErrorStats:
    """For integers, and for floats that were only moved."""
    wrong = widen(actual) != expected
    if dtype.inexact and wrong.any():
        wrong &= ~(np.isnan(widen(actual)) & np.isnan(expected))
    wrong = wrong if undefined is None else wrong & ~undefined
    return ErrorStats(
        actual.size, remaining(wrong), strength=math.inf, nonzero=int(np.count_nonzero(expected))
    )


def within(
    actual: Array,
    expected: Array,
    bound: Bound,
    dtype: DType,
    undefined: Array | None = None,
    zero: tuple[float, float] | None = None,
    accepted: bool = False,
) -> ErrorStats:
    """Compare in blocks. Nothing is demanded of the `undefined` elements, so they prove nothing.

    Without `zero`, only the verdict and the margin are worked out. With it, a reference value counts as zero
    up to its first number times the bound, and its second at most. If another rule has `accepted` the
    tensor, no element is wrong, and only the figures are wanted.
    """
    shape, actual, expected = actual.shape, actual.reshape(-1), expected.reshape(-1)
    undefined = None if undefined is None else undefined.reshape(-1)

    def compare(block: slice) -> ErrorStats:
        got, wanted, stats = widen(actual[block]), expected[block], ErrorStats()
        sizes, errors = np.abs(wanted), np.abs(got - wanted)
        limit, free = bound.at(sizes, block), False if undefined is None else undefined[block]
        stats.size, stats.margin = wanted.size, float((errors / limit).max())
        if not stats.margin <= 1 or undefined is not None:
            sizes = magnitudes(wanted)
            limit = bound.at(sizes, block)
            wrong = ~_is_right(got, wanted, limit, dtype, stats.allowances)
            if undefined is not None:
                stats.excused = int(np.count_nonzero(free & (wrong | np.isnan(wanted))))
                if (wrong & free).any():
                    stats.allowances.add(allowances.UNDEFINED.name)
                wrong &= ~free
            stats.wrong = None if accepted else remaining(wrong)
            errors = np.where((errors <= limit) & np.logical_not(free), errors, 0.0)
            stats.margin = float(np.where(errors > 0, errors / limit, 0.0).max())
        if stats.wrong is None:
            spare = float((limit - errors).min())
            terms = (bound.floor_by, bound.factor * bound.floor), (allowances.UNDERFLOW, bound.underflow)
            stats.allowances.update(allowance.name for allowance, term in terms if spare < term)
            if zero:
                _count(stats, errors, sizes, limit, free, dtype, zero)
        return stats

    stats = _joined(map_blocks(compare, expected), expected)
    stats.wrong = None if stats.wrong is None else stats.wrong.reshape(shape)
    return stats


def _joined(parts: Sequence[ErrorStats], flat: Array) -> ErrorStats:
    """From the figures of a flat tensor's blocks."""
    whole = ErrorStats()
    for part in parts:
        if part.wrong is not None:
            whole.wrong = np.zeros_like(flat, bool) if whole.wrong is None else whole.wrong
            whole.wrong[whole.size : whole.size + part.size] = part.wrong
        whole.size += part.size
        whole.nonzero += part.nonzero
        whole.blind += part.blind
        whole.excused += part.excused
        whole.overflowing += part.overflowing
        whole.underflowing += part.underflowing
        whole.margin, whole.strength = max(whole.margin, part.margin), max(whole.strength, part.strength)
        whole.near &= part.near
        whole.allowances |= part.allowances
    return whole


def _count(
    stats: ErrorStats,
    errors: Array,
    sizes: Array,
    limit: Array,
    free: Any,
    dtype: DType,
    zero: tuple[float, float],
) -> None:
    counted = sizes > np.minimum(limit * zero[0], zero[1]) + dtype.underflow
    if free is not False or float(sizes.max()) > dtype.largest:
        stats.overflowing = 0 if dtype.quantised else int(np.count_nonzero(sizes > dtype.largest))
        counted &= (sizes <= dtype.largest) & np.logical_not(free)
    strength = sizes / (limit + dtype.roundoff * sizes if dtype.quantised else limit)
    nonzero = int(np.count_nonzero(counted))
    if not nonzero:
        # Far below float16's range lies the float64 rounding of values that are really zero.
        lost = (sizes <= dtype.underflow) & (sizes > 1e-4 * dtype.underflow)
        stats.underflowing = int(np.count_nonzero(lost))
    if nonzero < sizes.size:
        strength = np.where(counted, strength, 0.0)
    stats.nonzero, stats.blind = nonzero, nonzero - int(np.count_nonzero(strength > 1))
    stats.strength = float(strength.max())
    if 0 < nonzero < _FEW:
        stats.near = bool(((errors <= sizes / 4) | ~counted).all())


def _is_right(actual: Array, expected: Array, limit: Array, dtype: DType, used: set[str]) -> Array:
    right = (np.abs(actual - expected) <= limit) | equal_or_both_nan(actual, expected)
    may_overflow = np.abs(expected) + limit > dtype.largest
    if dtype.complex:
        overflowed = ~np.isfinite(actual) & (may_overflow | ~np.isfinite(expected))
    else:
        overflowed = may_overflow & (actual == np.copysign(np.inf, expected))
    rules = [(allowances.OVERFLOW, overflowed)]
    if dtype.quantised:
        # Casts either saturate or give NaN, as most of these dtypes have no infinity.
        overflowed |= may_overflow & (np.isnan(actual) | (actual == np.copysign(dtype.largest, expected)))
        ends = (np.clip(expected + side * limit, -dtype.largest, dtype.largest) for side in (-1, 1))
        low, high = (widen(round_to(end, dtype)) for end in ends)
        rules.append((allowances.QUANTISATION, (low <= actual) & (actual <= high)))
    for allowance, excused in rules:
        if allowance and (excused & ~right).any():
            used.add(allowance.name)
            right |= excused
    return right


def equal_or_both_nan(first: Array, second: Array) -> Array:
    return (first == second) | (np.isnan(first) & np.isnan(second))  # type: ignore[no-any-return]


def remaining(wrong: Array) -> Array | None:
    return as_array(wrong) if wrong.any() else None


def identical(first: Sequence[Array | None], second: Sequence[Array | None]) -> bool:
    """Whether two lists hold the same arrays, bit for bit."""
    return len(first) == len(second) and all(map(same_bits, first, second))


def same_bits(first: Array | None, second: Array | None) -> bool:
    if first is None or second is None:
        return first is second
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    if first.itemsize <= 8 and (first.size > 4096 or hasattr(first, "tensor")):
        a, b = (array.view(f"i{first.itemsize}").reshape(-1) for array in (first, second))
        return all(map_blocks(lambda block: bool(np.array_equal(a[block], b[block])), a))
    return first.tobytes() == second.tobytes()
