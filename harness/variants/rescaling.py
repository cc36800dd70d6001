"""Floating inputs scaled, shifted, tied, zeroed and masked. Each change is given a 64-bit copy."""

import math
from collections.abc import Sequence

import numpy as np

from harness.model.dtypes import Array
from harness.oracles.rounding.noise import pattern
from harness.variants.traits import Range, Trait

SMALL, LARGE, SHIFT = 1e-3, 300.0, 200.0
# Above its largest number, and below its smallest.
BEYOND_FLOAT16 = (2.0**17, 2.0**-27)


def size_of(x: Array) -> float:
    sizes = np.abs(x[np.isfinite(x)])
    # Masks such as -1e9 do not count.
    ordinary = sizes[sizes < 1e4] if (sizes < 1e4).any() else sizes
    return (float(np.sqrt(np.mean(ordinary**2))) if ordinary.size else 0.0) or 1.0


def range_in(traits: Sequence[Trait]) -> Range:
    return next((each for each in traits if isinstance(each, Range)), Range(-math.inf, math.inf))


def made_small(x: Array) -> Array:
    return x * min(1.0, SMALL / size_of(x))


def of_size(size: float, x: Array) -> Array:
    return x * 2.0 ** round(math.log2(size / size_of(x)))


def enlarged(x: Array, factor: float) -> Array:
    return x * max(1.0, min(factor, LARGE / size_of(x)))


def tied(x: Array) -> Array:
    """To a grid that holds 0 and, for an ordinary example, the usual thresholds 0.5 and 1."""
    step = 2.0 ** np.round(np.log2(size_of(x)) - 1)
    rounded = np.asarray(np.round(x / step) * step)
    if x.ndim and x.dtype.kind == "f":
        # The largest element of a row is the one that a maximum looks at.
        rows = rounded.reshape(-1, x.shape[-1])
        for row in (rows[0], rows[-1]):
            order = np.argsort(row)
            row[order[-2:]] = row[order[-1]]
            row[order[: 2 * (row.size > 3)]] = row[order[0]]
        # The ends of a range, such as a gate of exactly 0 or 1, are not reached.
        if x.min() > 0 or x.max() < 0 or np.abs(x).max() < 1:
            rounded = np.clip(rounded, x.min(), x.max())
    return rounded


def of_two_values(x: Array) -> Array:
    return np.where(x.real > np.median(x.real), x.real.max(), x.real.min()).astype(x.dtype)


def with_zeros(x: Array, several: bool) -> Array:
    flat = x.reshape(-1)
    flat[min(1, x.size - 1)] = 0
    if several:
        flat[(pattern(flat.shape, 0) > 0.7) | (np.arange(x.size) == 3)] = 0
    return x


def with_a_one(x: Array) -> Array:
    x.reshape(-1)[x.size // 2 + 1] = 1
    return x


def with_zero_row(x: Array) -> Array:
    x[(0,) if x.ndim > 1 else ...] = 0
    return x


def with_rows_of(other: Array, x: Array) -> Array:
    count = min(len(x), len(other))
    x[:count:2] = other[:count:2]
    return x


def with_equal_rows(x: Array) -> Array:
    x[..., -1, :] = x[..., 0, :]
    return x


def are_points_in(image: Array, x: Array) -> bool:
    """Whether rows of 2 or 3 fill the image's sides, as pixels or as shares between -1 and 1."""
    if x.ndim < 2 or x.shape[-1] not in (2, 3) or x.dtype.kind != "f" or x.size < 16:
        return False
    in_pixels = x.min() >= 0 and max(2, min(image.shape[-2:]) / 2) < x.max() <= max(image.shape)
    return bool(in_pixels or (image.ndim > 3 and -1 <= x.min() < -0.5 and 0.5 < x.max() <= 1))


def spread_out(x: Array) -> Array:
    centre = (x.max() + x.min()) / 2
    return np.asarray(centre + 1.4 * (x - centre))


def with_masked_run(x: Array) -> Array:
    x.reshape(-1, x.shape[-1])[::2, : 3 * x.shape[-1] // 4] = -np.inf
    return x


def unsettled(x: Array) -> Array:
    """A constant, such as a weight of ones or a state of zeros, as training would leave it."""
    spread = 0.625 + 0.25 * pattern(x.shape, x.size)
    return np.asarray(x * spread if x.any() else x + spread - 0.25)
