"""What each tensor of a kernel is taken to be computed in."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from harness.model.dtypes import FLOAT32_ROUNDOFF, FLOAT64_ROUNDOFF, DType

# A float32 or float64 kernel rounds many times for each step of the reference. A half-precision one computes
# in float32, and rounds only what it stores.
_WIDE_ROUNDINGS, _HALF_ROUNDINGS = 16.0, 3.0


@lru_cache
def error_of(roundoff: float) -> float:
    """The relative error that one step of the reference may have in a dtype."""
    roundoff = max(roundoff, FLOAT64_ROUNDOFF)
    return roundoff * (_HALF_ROUNDINGS if roundoff > FLOAT32_ROUNDOFF else _WIDE_ROUNDINGS)


def coarsest(dtypes: Iterable[DType]) -> float:
    """The largest roundoff, of the dtypes that one can compute in. Zero if there is none."""
    return max((dtype.roundoff for dtype in dtypes if not dtype.quantised), default=0.0)


@dataclass(frozen=True)
class Precision:
    # The roundoff of the tensor that is being judged.
    roundoff: float
    # The roundoff that the user says the kernel computes with.
    declared: float = 0.0

    def of(self, narrowest_input: float) -> float:
        """The roundoff of a value that depends on an input so narrow, or with zero on no floating input."""
        roundoff = min(max(narrowest_input, FLOAT32_ROUNDOFF), self.roundoff)
        return max(roundoff, self.declared if narrowest_input else 0.0, FLOAT64_ROUNDOFF)
