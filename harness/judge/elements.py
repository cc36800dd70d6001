"""Comparing a tensor with its reference, and saying how much a pass proves."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from harness.model.dtypes import Array, DType

# Below this count, elements may all be near zero by chance.
_FEW = 8


def outside(actual: Array, expected: Array, bound: Array | float, dtype: DType) -> Array | None:
    """The mask of wrong elements, or None if there are none."""
    right = np.abs(actual - expected) <= bound if dtype.inexact else actual == expected
    if right.all():
        return None
    if dtype.inexact:
        right = right | (actual == expected) | (np.isnan(actual) & np.isnan(expected))
        may_overflow = np.abs(expected) + bound > dtype.largest
        if dtype.complex:
            right |= ~np.isfinite(actual) & (may_overflow | ~np.isfinite(expected))
        else:
            right |= may_overflow & (actual == np.copysign(np.inf, expected))
    return remaining(~right)


def remaining(wrong: Array) -> Array | None:
    return np.asarray(wrong) if wrong.any() else None


def identical(first: Sequence[Array | None], second: Sequence[Array | None]) -> bool:
    """Whether two lists hold the same arrays, bit for bit."""
    return len(first) == len(second) and all(map(same_bits, first, second))


def same_bits(first: Array | None, second: Array | None) -> bool:
    if first is None or second is None:
        return first is second
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    if first.size > 4096 and first.itemsize <= 8:
        bits = f"u{first.itemsize}"
        return bool((first.view(bits) == second.view(bits)).all())
    return first.tobytes() == second.tobytes()


@dataclass(frozen=True)
class Proof:
    """What a pass on one tensor is worth."""

    margin: float = 0.0
    # None if the tensor is rightly zero or empty.
    sensitivity: float | None = None
    nonzero: int = 0
    blind: int = 0
    # Whether a wrong tensor would have passed as well.
    weak: bool = False


def proof(actual: Array, expected: Array, sizes: Array, bound: Array, zero: Array | float) -> Proof:
    """`zero` is the size up to which a reference value is zero but for its own rounding."""
    if not actual.size:
        return Proof()
    shares = np.abs(actual - expected) / bound
    margin = float(shares.max())
    if not margin <= 1:
        # These passed by another rule: overflow, NaN or a kink.
        margin = float(np.max(shares, where=shares <= 1, initial=0.0))
    counted = sizes > zero
    nonzero = np.count_nonzero(counted)
    if not nonzero:
        return Proof(margin)
    strength = sizes / bound
    blind = np.count_nonzero(counted & (strength <= 1))
    sensitivity = 1 / max(float(strength.max()), 1e-30)
    weak = blind >= 0.99 * nonzero or (blind >= 0.9 * nonzero and sensitivity > 0.5)
    if weak and nonzero < _FEW:
        # A sum that happens to land near zero is still confirmed if the kernel got its leading digit.
        weak = sensitivity > 1e3 or not ((np.abs(actual - expected) <= sizes / 4) | ~counted).all()
    return Proof(margin, sensitivity, int(nonzero), int(blind), bool(weak))
