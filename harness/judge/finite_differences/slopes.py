"""Slopes along a direction by finite differences, each with an estimate of its own error."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from harness.judge.bounds import magnitudes, mean, typical_size
from harness.model.dtypes import FLOAT32_ROUNDOFF, FLOAT64_ROUNDOFF, Array, as_array
from harness.oracles.rounding.noise import pattern_like


@dataclass(frozen=True)
class Step:
    # Relative to the size of an element.
    size: float
    # The relative error of a slope beyond which its output is taken to cross a kink.
    roughness: float


def steps_for(roundoff: float) -> tuple[Step, ...]:
    """The best step for a precision, then a shorter one for dense kinks and a longer one for noise."""
    if roundoff <= FLOAT64_ROUNDOFF:
        return Step(2.0**-17, 1e-5), Step(2.0**-25, 1e-4), Step(2.0**-9, 1e-2)
    if roundoff <= FLOAT32_ROUNDOFF:
        return Step(2.0**-8, 1e-2), Step(2.0**-12, 3e-2), Step(2.0**-5, 3e-2)
    return (Step(3 * roundoff**0.5, 1.0),)


def direction(x: Array, step: float, seed: int) -> Array:
    """A displacement of random sign for each element. None but a zero is carried across zero."""
    sizes = magnitudes(x)
    reach = step * np.maximum(sizes, typical_size([x]))
    reach = np.where(sizes > 0, np.minimum(reach, max(0.01, step) * sizes), reach * np.isfinite(x))
    unit = pattern_like(x, seed + 977)
    unit = unit / 2 + np.sign(unit) / 2
    return as_array(reach * (unit + 1j * pattern_like(x, seed + 20011) if x.dtype.kind == "c" else unit))


@dataclass(frozen=True)
class Slope:
    """One tensor's change per unit of displacement. Where it is not finite, `error` is infinite."""

    value: Array
    error: Array

    @property
    def moves(self) -> Array:
        return as_array((self.value != 0) | (self.error > 0))

    def rough(self, roughness: float) -> Array:
        sizes = np.abs(self.value)
        return as_array(self.error > roughness * (sizes + mean(sizes)))


@dataclass(frozen=True, eq=False)
class Line:
    """A function's tensors along one direction: the evidence for every kind of derivative."""

    # From the inputs to the tensors, or to None where it refuses them.
    function: Callable[[Sequence[Array]], Sequence[Array] | None]
    origin: Sequence[Array]
    centre: Sequence[Array]
    # By position among the inputs.
    displacement: Mapping[int, Array]

    def at(self, distance: float) -> list[Array]:
        """NaN throughout if the function refuses that point, or changes shape there."""
        arrays = list(self.origin)
        for position, displacement in self.displacement.items():
            arrays[position] = as_array(arrays[position] + distance * displacement)
        found = self.function(arrays)
        if found is None or [y.shape for y in found] != [y.shape for y in self.centre]:
            return [y * np.nan for y in self.centre]
        return [y if y.dtype.kind in "fc" else y * 1.0 for y in found]

    def central(self) -> list[Array]:
        return [(ahead - behind) / 2 for ahead, behind in zip(self.at(1), self.at(-1))]

    def slopes(self, roundoff: float) -> tuple[list[Slope], float]:
        """Five-point slopes at the origin, and the roundoff that the values show."""
        ahead, behind = self.at(1), self.at(-1)
        roundoff = max(roundoff, visible_roundoff(ahead))
        inner = [(a - b, (a - c) + (b - c)) for a, b, c in zip(ahead, behind, self.centre)]
        found = []
        for (odd, even), a, b, c in zip(inner, self.at(2), self.at(-2), self.centre):
            outer_odd = a - b
            # The third and fourth differences show truncation and noise, and are large across a kink.
            error = np.abs(outer_odd - 2 * odd) + np.abs((a - c) + (b - c) - 4 * even)
            value = (8 * odd - outer_odd) / 12
            finite = np.isfinite(error)
            found.append(Slope(np.where(finite, value, 0), np.where(finite, error / 2, np.inf)))
        return found, roundoff


def visible_roundoff(tensors: Sequence[Array]) -> float:
    """That of a narrower dtype, if every value fits in it: the function rounds inside."""
    samples = [np.asarray(tensor.flat[:: tensor.size // 64 + 1].copy(order="C")) for tensor in tensors]
    values = np.concatenate([np.real(sample) for sample in samples] or [np.empty(0)])
    values = values[np.isfinite(values) & (values != np.rint(values))]
    if not values.size or (values.astype(np.float32) != values).any():
        return 0.0
    for narrow, roundoff in ((ml_dtypes.bfloat16, 2.0**-8), (np.float16, 2.0**-11)):
        if values.size > 2 and (values.astype(narrow).astype(np.float64) == values).all():
            return roundoff
    return FLOAT32_ROUNDOFF
