"""How much each element of a result moves when everything is rounded."""

from collections.abc import Callable, Sequence

import numpy as np

from harness.judge.bounds import magnitudes, mean
from harness.model.dtypes import Array

# Errors are imitated at this relative size and scaled up, so that a result is linear in them. At their true
# size they would cross kinks, and a jump would pass for a wide bound.
LINEAR_STEP = 2.0**-36
# The ratio of a normal distribution's deviation to its mean absolute value.
_DEVIATION = 1.25

# From a seed and the scale of the noise to every tensor, or to None if that run cannot be had.
Sampler = Callable[[int, float], Sequence[Array] | None]


class Spread:
    def __init__(self, values: Sequence[Array], sampler: Sampler, roundoff: float, linear: bool) -> None:
        self.count = 0
        self._values = values
        self._sampler = sampler
        self._linear = linear
        self._scale = LINEAR_STEP / roundoff if linear else 1.0
        self._totals: list[Array | float] = [0.0] * len(values)

    def of(self, index: int) -> Array | float:
        return self._totals[index] * (_DEVIATION / (self._scale * max(self.count, 1)))

    def extend_to(self, count: int) -> None:
        while self.count < count:
            self.count += 1
            for index, change in self._changes(self.count).items():
                change += self._totals[index]
                self._totals[index] = change

    def _changes(self, seed: int) -> dict[int, Array]:
        near = self._sampler(seed, self._scale)
        if near is None:
            return {}
        changes = {
            index: magnitudes(near[index] - value)
            for index, value in enumerate(self._values)
            if value.dtype.kind in "fc"
        }
        jumped = [index for index, change in changes.items() if _may_have_jumped(change, self._values[index])]
        if jumped and self._linear:
            # A second step in the same direction starts beyond the kink, and shows the slope alone.
            far = self._sampler(seed, 2 * self._scale) or near
            for index in jumped:
                changes[index] = np.minimum(changes[index], magnitudes(far[index] - near[index]))
        return changes


def _may_have_jumped(change: Array, value: Array) -> bool:
    if not change.size:
        return False
    sizes = magnitudes(value)
    least = 2**6 * LINEAR_STEP * mean(sizes)
    return bool(change.max() > least and ((change > least) & (change > 2**12 * LINEAR_STEP * sizes)).any())
