"""How far a sound kernel may be from the reference. docs/bound.md gives the reasoning."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.model.allowances import FLOOR, Allowance
from harness.model.blocks import map_blocks
from harness.model.dtypes import Array, dtype_of

_FLOOR_CAP = 4.0
_SAMPLE = 2048


@dataclass(frozen=True)
class Bound:
    """factor * (relative * |reference| + spread + floor) + underflow, for each element of a tensor."""

    relative: float = 0.0
    # Flat, or one number for every element.
    spread: Any = 0.0
    floor: float = 0.0
    factor: float = 1.0
    underflow: float = 0.0
    floor_by: Allowance = FLOOR

    def at(self, sizes: Array, block: slice = slice(None)) -> Array:
        """For a block of the flat tensor, whose reference values have these sizes."""
        limit = sizes * (self.factor * self.relative)
        if np.ndim(self.spread):
            limit += self.spread[block] if self.factor == 1 else self.factor * self.spread[block]
        limit += self.factor * self.floor + self.underflow
        return limit


def floor_of(value: Array, relative: float, spread: Any, natural_error: float | None) -> float:
    """The tensor's mean error.

    It is capped near `natural_error`, that of an ordinary input, so that a few huge elements do not excuse
    the rest.
    """
    floor = relative * mean_size(value) + (mean(spread) if np.ndim(spread) else 0.0)
    if natural_error is None or floor <= _FLOOR_CAP * natural_error:
        return floor
    own = relative * magnitudes(sampled(value)) + (sampled(spread) if np.ndim(spread) else 0.0)
    return min(floor, max(_FLOOR_CAP * natural_error, _bulk_mean(own)))


def magnitudes(array: Array) -> Array:
    """Absolute values, with zero for what is not finite."""
    sizes = np.abs(array)
    return sizes if np.isfinite(sizes.sum()) else np.where(np.isfinite(sizes), sizes, 0.0)


def mean(sizes: Array) -> float:
    return float(sizes.sum()) / sizes.size if sizes.size else 0.0


def mean_size(array: Array) -> float:
    flat = array.reshape(-1)
    return sum(map_blocks(lambda block: float(magnitudes(flat[block]).sum()), flat)) / max(flat.size, 1)


def typical_size(arrays: Sequence[Array | None]) -> float:
    """The size of an ordinary element of the largest floating array; masks such as -1e9 do not count."""
    floating = [array for array in arrays if array is not None and dtype_of(array).inexact]
    return max((_bulk_mean(magnitudes(sampled(array))) for array in floating), default=0.0) or 1.0


def sampled(array: Array) -> Array:
    """A few thousand elements, in 64 bits. An odd step does not fall in with rows of a power of two."""
    flat = np.asarray(array.flat[:: (array.size // _SAMPLE) | 1].copy(order="C"))
    return flat.astype(np.complex128 if flat.dtype.kind == "c" else np.float64, copy=False)


def _bulk_mean(sizes: Array) -> float:
    """The mean of the non-zero sizes, without those that dwarf the smallest tenth."""
    ordered = np.sort(sizes[sizes > 0])
    if not ordered.size:
        return 0.0
    return mean(ordered[: ordered.searchsorted(100 * ordered[ordered.size // 10], "right")])
