"""How much each element of a result moves when everything is rounded."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from harness.judge.bounds import magnitudes, mean_size
from harness.model.dtypes import Array

# Errors are imitated at this relative size and scaled up, so that a result is linear in them. At their true
# size they would cross kinks, and a jump would pass for a wide bound.
LINEAR_STEP = 2.0**-36
# The ratio of a normal distribution's deviation to its mean absolute value.
_DEVIATION = 1.25

# Changes beyond this many steps may be jumps: of the tensor's mean size, and of the element's own.
_SUSPECT = 2.0**8, 2.0**12
# Without a kink, only a saturating function can jump, as tanh(1e30 * x) does. That is a gross change.
_GROSS = 2.0**26, 2.0**26


class NoisyRun(NamedTuple):
    # Every tensor, or None if the run cannot be had.
    values: Sequence[Array] | None
    # Whether it took no step that has a kink.
    smooth: bool = False


# From a seed and the scale of the noise.
Sampler = Callable[[int, float], NoisyRun]


class Spread:
    def __init__(self, values: Mapping[int, Array], sampler: Sampler, error: float, linear: bool) -> None:
        """`values` is by position in what the sampler gives. `error` is the largest that it imitates."""
        self.count = 0
        # Whether every run so far took only steps that have no kink, and showed no jump.
        self.smooth = linear
        self._values = values
        self._sampler = sampler
        self._linear = linear
        self._scale = LINEAR_STEP / error if linear else 1.0
        # Flat; empty until a run has been had.
        self.means: dict[int, Array] = {}

    def extend_to(self, count: int) -> None:
        while self.count < count:
            self.count += 1
            for index, change in self._changes(self.count).items():
                change *= _DEVIATION / (self._scale * self.count)
                if index in self.means:
                    self.means[index] *= 1 - 1 / self.count
                    change += self.means[index]
                self.means[index] = change

    def _changes(self, seed: int) -> dict[int, Array]:
        near, smooth = self._sampler(seed, self._scale)
        if near is None:
            self.smooth = False
            return {}
        changes = {index: _distance(near[index], value) for index, value in self._values.items()}
        if not self._linear or (smooth and not self._beyond(changes, *_GROSS)):
            return changes
        self.smooth = False
        if jumped := self._beyond(changes, *_SUSPECT):
            # A second step in the same direction starts beyond the kink, and shows the slope alone.
            far = self._sampler(seed, 2 * self._scale).values or near
            for index in jumped:
                changes[index] = np.minimum(changes[index], _distance(far[index], near[index]))
            # Two of many tied elements may part only at that second step, once float64 can tell them apart.
            if jumped := self._beyond(changes, *_GROSS):
                first, second = (self._sampler(seed, steps * self._scale).values for steps in (16, 17))
                if first and second:
                    for index in jumped:
                        changes[index] = np.minimum(changes[index], _distance(second[index], first[index]))
        return changes

    def _beyond(self, changes: Mapping[int, Array], of_mean: float, of_own: float) -> list[int]:
        return [at for at, change in changes.items() if _exceeds(change, self._values[at], of_mean, of_own)]


def _distance(first: Array, second: Array) -> Array:
    change = first.reshape(-1) - second.reshape(-1)
    change = np.abs(change, out=None if change.dtype.kind == "c" else change)
    return change if np.isfinite(change.sum()) else magnitudes(change)


def _exceeds(change: Array, value: Array, of_mean: float, of_own: float) -> bool:
    least = of_mean * LINEAR_STEP * mean_size(value)
    if not (change.size and change.max() > least):
        return False
    return bool(((change > least) & (change > of_own * LINEAR_STEP * np.abs(value.reshape(-1)))).any())
