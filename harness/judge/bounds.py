"""How far a sound kernel may be from the reference. docs/bound.md gives the reasoning."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from harness.model.dtypes import FLOAT32_ROUNDOFF, FLOAT64_ROUNDOFF, Array, DType, dtype_of

_WIDE_FACTOR, _HALF_FACTOR = 16.0, 3.0
_FLOOR_CAP = 4.0
_SAMPLE = 2048


@dataclass(frozen=True)
class Precision:
    """What a kernel is taken to compute in."""

    # Of an intermediate result.
    roundoff: float
    # The least that any tensor is given, as declared by the user.
    declared: float = 0.0
    # Absolute rounding error of an intermediate result near zero, if it is stored in float16.
    subnormal: float = 0.0
    slack: float = 1.0
    # Like slack, but granted by the harness.
    headroom: float = 1.0

    @classmethod
    def working_in(cls, dtypes: Iterable[DType], declared: float, slack: float) -> "Precision":
        inexact = [dtype for dtype in dtypes if dtype.inexact]
        roundoff = max([FLOAT64_ROUNDOFF, declared, *(dtype.roundoff for dtype in inexact)])
        subnormal = max((dtype.underflow / 4 for dtype in inexact if dtype.largest < 1e30), default=0.0)
        return cls(roundoff, declared, subnormal, slack)

    @property
    def accumulator(self) -> float:
        """Half-precision kernels are expected to accumulate in float32."""
        return min(self.roundoff, FLOAT32_ROUNDOFF)

    def of(self, dtype: DType) -> float:
        return max(dtype.roundoff, self.declared, FLOAT64_ROUNDOFF)

    def factor(self, dtype: DType) -> float:
        half = max(self.roundoff, dtype.roundoff) > FLOAT32_ROUNDOFF
        return self.slack * self.headroom * (_HALF_FACTOR if half else _WIDE_FACTOR)


def magnitudes(array: Array) -> Array:
    """Absolute values, with zero for what is not finite."""
    sizes = np.abs(array)
    return sizes if np.isfinite(sizes.sum()) else np.where(np.isfinite(sizes), sizes, 0.0)


def mean(sizes: Array) -> float:
    return float(sizes.sum()) / sizes.size if sizes.size else 0.0


def typical_size(arrays: Sequence[Array | None]) -> float:
    """The size of an ordinary element of the largest floating array; masks such as -1e9 do not count."""
    floating = [array for array in arrays if array is not None and dtype_of(array).inexact]
    return max((_bulk_mean(magnitudes(_sample(array))) for array in floating), default=0.0) or 1.0


def bound(
    sizes: Array,
    spread: Array | float,
    dtype: DType,
    precision: Precision,
    natural: float | None,
    least_floor: float = 0.0,
) -> Array:
    """The error allowed for each element of a tensor whose reference values have these `sizes`.

    The floor lets an element that is small by chance have the error of its neighbours. It is capped near the
    rounding of the `natural` size, if one is given, so that a few huge elements do not excuse the rest.
    """
    own = sizes * precision.of(dtype)
    own += spread
    floor = mean(own)
    if natural is not None:
        cap = _FLOOR_CAP * max(precision.roundoff, dtype.roundoff) * natural
        if floor > cap:
            floor = min(floor, max(cap, _bulk_mean(_sample(own))))
    own += max(floor, least_floor)
    own *= precision.factor(dtype)
    own += dtype.underflow
    return own


def _sample(array: Array) -> Array:
    # An odd step does not fall in with rows whose length is a power of two.
    flat = array.flat[:: (array.size // _SAMPLE) | 1]
    return flat.astype(np.complex128 if flat.dtype.kind == "c" else np.float64, copy=False)


def _bulk_mean(sizes: Array) -> float:
    """The mean of the non-zero sizes, without those that dwarf the smallest tenth."""
    ordered = np.sort(sizes[sizes > 0])
    if not ordered.size:
        return 0.0
    return mean(ordered[: ordered.searchsorted(100 * ordered[ordered.size // 10], "right")])
