"""One gradient along one direction, beside the finite difference of the outputs along it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from harness.checks.trial import Trial
from harness.model.dtypes import Array, dtype_of, widen
from harness.model.settings import PRECISIONS
from harness.numerics.bounds import FLOAT64_ROUNDOFF, Precision, magnitudes, typical_size
from harness.numerics.differences import Step, direction, slopes
from harness.numerics.noise import Noise, pattern
from harness.oracles.expectation import Expectation
from harness.oracles.protocol import Oracle

# Errors of many outputs are summed under a cotangent of random signs, so they add in squares.
_DEVIATIONS = 6.0
# An iterative or polynomial kernel is not exact to the last bit even in float64.
_LEAST_RELATIVE_ERROR = 1e-8


@dataclass(frozen=True, eq=False)
class Reading:
    position: int
    step: Step
    displacement: Array
    # Zero for the outputs that cross a kink.
    cotangents: Sequence[Array | None]
    gradient: Array
    # The change of sum(cotangents * outputs): as measured, and as the gradient predicts.
    measured: float
    predicted: float
    tolerance: float
    # The size that the change has for a direction of ordinary luck.
    norm: float
    # The share of the moving outputs that cross no kink.
    coverage: float
    # Whether both sides agree that the gradient is zero.
    is_zero: bool

    @property
    def disagrees(self) -> bool:
        return not abs(self.measured - self.predicted) <= self.tolerance

    @property
    def margin(self) -> float:
        return abs(self.measured - self.predicted) / (self.tolerance or 1.0)

    @property
    def relative_error(self) -> float:
        error = abs(self.measured - self.predicted) / (self.norm or 1e-300)
        return math.inf if math.isnan(error) else error

    @property
    def sensitivity(self) -> float:
        return 0.0 if self.is_zero else min(self.tolerance / (self.norm or 1e-300), 1e30)

    @property
    def weak(self) -> bool:
        return self.coverage < 0.05 or self.sensitivity > 0.5

    @property
    def is_sharp(self) -> bool:
        """Whether another step would add little."""
        return self.coverage > 0.9 and self.sensitivity < self.step.roughness


class Differencer:
    def __init__(self, trial: Trial, subject: Oracle) -> None:
        self.trial, self.subject = trial, subject
        settings = trial.task.settings
        own = subject is trial.oracle
        self.evaluation = trial.evaluation if own else subject.evaluate(trial.call, trial.arrays)
        self.cotangents = [None if each is None else widen(each) for each in trial.seen.cotangents or ()]
        expected = trial.expectation
        self.gradients = (
            expected.values[expected.output_count :] if own else self.evaluation.pullback(self.cotangents)
        )
        self.used = [index for index, each in enumerate(self.cotangents) if each is not None]
        declared = PRECISIONS.get(settings.precision or "", 0.0)
        self.roundoff = max(FLOAT64_ROUNDOFF, subject.own_roundoff, declared, trial.oracle.allowed_roundoff)
        self._approximation = (
            max(_LEAST_RELATIVE_ERROR, trial.expectation.precision.roundoff * (settings.slack > 1))
            * settings.slack
        )

    @cached_property
    def expectation(self) -> Expectation:
        """The subject's own gradients, with bounds for its own precision."""
        trial, outputs = self.trial, self.evaluation.outputs
        call = trial.call if self.subject.own_roundoff else trial.call.with_arrays(trial.arrays)
        precision = Precision(self.roundoff, self.roundoff, slack=trial.task.settings.slack)
        dtypes = [dtype_of(output) for output in outputs]
        return Expectation(
            self.subject, call, trial.arrays, self.evaluation, dtypes, self.cotangents, precision, True
        )

    def nearby_values(self) -> Sequence[Array]:
        noise = Noise(0, 2**10, self.expectation.precision)
        arrays = [
            array + noise.draw(array.shape) * noise.scale * self.roundoff * typical_size([array])
            if index in self.trial.call.wrt
            else array
            for index, array in enumerate(self.trial.arrays)
        ]
        return self.expectation.run(arrays, self.cotangents) or self.expectation.values

    def read(self, position: int, moved: Array, step: Step) -> Reading:
        x = self.trial.arrays[position]
        start = 104729 * self.trial.task.settings.seed + 15013 * position + 977
        displacement = direction(x, step.size, pattern(x.shape, start))
        if x.dtype.kind == "c":
            displacement = displacement + 1j * direction(x, step.size, pattern(x.shape, start + 20011))
        return self.along(position, np.asarray(displacement * moved), step)

    def outputs_at(self, position: int, displacement: Array) -> list[Array]:
        """NaN throughout if the function refuses that point, or changes shape there."""
        arrays, centre = list(self.trial.arrays), self.evaluation.outputs
        arrays[position] = np.asarray(arrays[position] + displacement)
        try:
            outputs = self.subject.evaluate(self.trial.call, arrays).outputs
        except Exception:
            outputs = []
        if [each.shape for each in outputs] != [each.shape for each in centre]:
            return [np.full_like(centre[index], np.nan) for index in self.used]
        return [outputs[index] for index in self.used]

    def along(self, position: int, displacement: Array, step: Step, like: Reading | None = None) -> Reading:
        """With `like`, its cotangents and gradient are used again."""
        centre = [self.evaluation.outputs[index] for index in self.used]
        found, self.roundoff = slopes(
            lambda t: self.outputs_at(position, t * displacement), centre, self.roundoff
        )
        cotangents = list(like.cotangents if like else self.cotangents)
        measured = variance = power = level = 0.0
        moving = rough = 0
        for index, slope, value in zip(self.used, found, centre):
            rounding = self.roundoff * magnitudes(value)
            weights = cotangents[index]
            assert weights is not None
            kinked = slope.rough(step.roughness) & (slope.error > 16 * rounding)
            if like is None and kinked.any():
                weights = cotangents[index] = np.where(kinked, 0, weights)
            rough += np.count_nonzero(kinked & np.isfinite(value))
            moves = (slope.value != 0) | (slope.error > 0)
            moving += np.count_nonzero(moves & np.isfinite(value))
            sizes = np.abs(weights)
            measured += np.vdot(weights, slope.value).real
            # An output that does not move at all adds no rounding, unless none does.
            noise = np.where(sizes > 0, slope.error + rounding * (moves if moves.any() else 1), 0)
            variance += _squares(sizes * noise)
            power += _squares(sizes * slope.value)
            level += _squares(sizes * rounding)
        at = self.trial.call.wrt.index(position)
        if like:
            gradient = like.gradient
        elif all(ours is theirs for ours, theirs in zip(cotangents, self.cotangents)):
            gradient = self.gradients[at]
        else:
            gradient = self.evaluation.pullback(cotangents)[at]
        terms = np.where(displacement != 0, np.conj(gradient) * displacement, 0).real
        kinked_somewhere = any(ours is not theirs for ours, theirs in zip(cotangents, self.cotangents))
        if kinked_somewhere and not np.isfinite(terms).all():
            # Zero times an infinite slope is NaN, so an output that was left out can still spoil these.
            left_out = ~np.isfinite(terms)
            if like is None and not (left_out == (displacement != 0)).all():
                return replace(
                    self._without(position, displacement, left_out, step),
                    coverage=min(0.99, 1 - rough / max(moving, 1)),
                )
            return Reading(position, step, displacement, cotangents, gradient, 0, 0, math.inf, 0, 0, False)
        norm, own_norm = math.sqrt(power), math.sqrt(_squares(magnitudes(terms)))
        tolerance = _DEVIATIONS * math.sqrt(variance) + max(self._approximation, 16 * self.roundoff) * max(
            norm, own_norm
        )
        # Below the outputs' own rounding, a gradient is zero for all that any difference can tell.
        is_zero = norm <= tolerance and own_norm <= 64 * step.size * math.sqrt(level) + 1e-6 * tolerance
        coverage = 1 - rough / max(moving, 1)
        reading = Reading(
            position,
            step,
            displacement,
            cotangents,
            gradient,
            float(measured),
            float(terms.sum()),
            tolerance,
            max(norm, own_norm),
            coverage,
            is_zero,
        )
        return (
            self._allowing_for_rounding(reading, at)
            if reading.disagrees or (reading.weak and coverage > 0.5)
            else reading
        )

    def _without(self, position: int, displacement: Array, left_out: Array, step: Step) -> Reading:
        return self.along(position, np.asarray(displacement * ~left_out), step)

    def _allowing_for_rounding(self, reading: Reading, at: int) -> Reading:
        """The gradient has rounding errors of its own, which matter where it cancels to about zero."""
        own = self.expectation
        own.sample(2)
        rounding = math.sqrt(_squares(own.bound(own.output_count + at) * reading.displacement))
        is_zero = abs(reading.predicted) <= rounding and abs(reading.measured) <= reading.tolerance
        is_zero &= self.roundoff <= FLOAT64_ROUNDOFF
        return replace(reading, tolerance=reading.tolerance + rounding, is_zero=is_zero)


def _squares(values: Array) -> float:
    return float(np.vdot(values, values).real)
