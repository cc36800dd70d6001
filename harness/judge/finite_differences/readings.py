"""One gradient along one direction, beside the finite difference of the outputs along it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from harness.backends.protocol import Arrays
from harness.judge.bounds import magnitudes, typical_size
from harness.judge.comparison import Comparison
from harness.judge.expectation import Expectation
from harness.judge.finite_differences.slopes import Line, Slope, Step, direction
from harness.judge.reference_run import ReferenceRun
from harness.model import allowances
from harness.model.dtypes import (
    FLOAT32_ROUNDOFF,
    FLOAT64_ROUNDOFF,
    Array,
    as_array,
    dtype_of,
    map_present,
    widen,
)
from harness.model.errors import Refusal
from harness.model.finding import Policy
from harness.model.settings import PRECISIONS
from harness.oracles.implementation import ImplementationOracle
from harness.oracles.protocol import Oracle
from harness.oracles.rounding.noise import Noise

# Errors of many outputs are summed under a cotangent of random signs, so they add in squares.
_DEVIATIONS = 6.0
# One split in about six misses a hidden kink.
_QUIET_SPLITS, _MOST_SPLITS = 6, 24
_PLAIN_KINK = 0.3
_CONSTANTS_ERROR = 8 * FLOAT32_ROUNDOFF


class Change(NamedTuple):
    """Of sum(cotangents * outputs), along one direction."""

    measured: float
    # How far off that may be.
    noise: float
    # Its size for a direction of ordinary luck.
    size: float
    # The outputs' own rounding.
    level: float


@dataclass(frozen=True, eq=False)
class Reading:
    position: int
    step: Step
    displacement: Array
    # Zero for the outputs that cross a kink.
    cotangents: Sequence[Array | None]
    gradient: Array
    # The share of the moving outputs that cross no kink.
    coverage: float
    # The change of sum(cotangents * outputs): as measured, and as the gradient predicts.
    measured: float = 0.0
    predicted: float = 0.0
    tolerance: float = 0.0
    # The size that the change has for a direction of ordinary luck.
    norm: float = 0.0
    # Whether both sides agree that the gradient is zero.
    is_zero: bool = False

    def prediction(self) -> tuple[float, float]:
        """The change that the gradient predicts, and its size for a direction of ordinary luck."""
        terms = np.where(self.displacement != 0, np.conj(self.gradient) * self.displacement, 0).real
        return float(terms.sum()), _norm(magnitudes(terms))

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
    """Reads the gradients of `subject`, which is the implementation in the widest dtype that it takes."""

    def __init__(self, comparison: Comparison, subject: Oracle) -> None:
        self.comparison, self.subject = comparison, subject
        call, arrays, expectation = comparison.call, comparison.arrays, comparison.expectation
        settings = comparison.task.settings
        if comparison.task.autocast and not isinstance(subject, ImplementationOracle):
            settings = replace(settings, precision=None)
        self._settings = settings
        self.structures = {at: comparison.task.structure(comparison.task, call, at) for at in call.wrt}
        self.cotangents = map_present(widen, comparison.seen.cotangents or ())
        self.used = [index for index, cotangent in enumerate(self.cotangents) if cotangent is not None]
        if subject is comparison.oracle:
            evaluation = comparison.evaluation
            self.gradients: Sequence[Array] = expectation.values[expectation.output_count :]
        else:
            evaluation = subject.evaluate(call, arrays)
            self.gradients = evaluation.pullback(self.cotangents)
        # A fused loss may scale what it saved in place, so each further backward gets a forward of its own.
        self.evaluation = evaluation.without_graph(subject, call, arrays)
        declared = PRECISIONS.get(settings.precision or "", 0.0)
        self.roundoff = max(
            FLOAT64_ROUNDOFF, subject.own_roundoff, declared, comparison.oracle.allowed_roundoff
        )
        iterative = allowances.APPROXIMATION.size if allowances.APPROXIMATION else 0.0
        approximate = expectation.precision.roundoff if settings.slack > 1 else 0.0
        # Its gradient then matches the differences only as far as the working dtype can tell.
        self._has_rounded_constants = subject.rounds_constants and not subject.independent
        # The backward of a narrow kernel may have a constant with no more digits than float32 holds.
        self._constants_error = _CONSTANTS_ERROR * (call.roundoff > FLOAT64_ROUNDOFF)
        self._approximation = max(iterative, approximate) * settings.slack

    @cached_property
    def expectation(self) -> Expectation:
        """The subject's own gradients, with bounds for its own precision."""
        call, arrays = self.comparison.call, self.comparison.arrays
        call = call if self.subject.own_roundoff else call.with_arrays(arrays)
        dtypes = [dtype_of(output) for output in self.evaluation.outputs]
        own = ReferenceRun(self.subject, call, arrays, self.evaluation, dtypes, self.cotangents)
        return Expectation(own, self._settings, Policy(extreme=True), self.roundoff)

    def nearby_values(self) -> Sequence[Array]:
        noise, arrays = Noise(0, 2**10, self.expectation.precision), list(self.comparison.arrays)
        for at in self.comparison.call.wrt:
            arrays[at] = noise.absolute(arrays[at], self.roundoff * typical_size([arrays[at]]))
        return self.expectation.reference.at(arrays, self.cotangents) or self.expectation.values

    def read(self, position: int, moved: Array, step: Step, wary: bool) -> Reading:
        """`wary` spends more calls on finding kinks."""
        displacement = self.direction(position, step) * moved
        found = self.slopes({position: displacement})
        if wary:
            found = self._with_hidden_kinks(position, displacement, step, found)
        cotangents, gradients, coverage = self.without_kinks(found, step)
        gradient = self.structures[position].folded(gradients[position])
        spoilt = moved & ~np.isfinite(gradient)
        if spoilt.any() and cotangents is not self.cotangents:
            # Zero times an infinite slope is NaN, so an output that was left out can still spoil these.
            return self.read(position, moved & ~spoilt, step, wary)
        coverage = coverage if moved.any() else 0.0
        blank = Reading(position, step, as_array(displacement), cotangents, gradient, coverage)
        return self.judged(blank, self.change(cotangents, found))

    def along(self, reading: Reading, displacement: Array) -> Reading:
        """The same gradient and cotangents, along another direction."""
        change = self.change(reading.cotangents, self.slopes({reading.position: displacement}))
        return self.judged(replace(reading, displacement=displacement), change)

    def without_kinks(self, found: Sequence[Slope], step: Step) -> tuple[Arrays, dict[int, Array], float]:
        """Cotangents that leave out the outputs which cross a kink, their gradients, and their coverage."""
        cotangents, moving, rough = list(self.cotangents), 0, 0
        for index, slope in zip(self.used, found):
            value = self.evaluation.outputs[index]
            kinked = slope.rough(step.roughness) & (slope.error > 16 * self.roundoff * magnitudes(value))
            if kinked.any():
                cotangents[index] = np.where(kinked, 0, cotangents[index])  # type: ignore[arg-type]
                rough += int(np.count_nonzero(kinked & np.isfinite(value)))
            moving += int(np.count_nonzero(slope.moves & np.isfinite(value)))
        whole = all(kept is given for kept, given in zip(cotangents, self.cotangents))
        gradients = self.gradients if whole else self.evaluation.pullback(cotangents)
        by_position = dict(zip(self.comparison.call.wrt, gradients))
        return self.cotangents if whole else cotangents, by_position, 1 - rough / max(moving, 1)

    def direction(self, position: int, step: Step, draw: int = 0) -> Array:
        seed = 104729 * self.comparison.task.settings.seed + 15013 * position + 3001 * draw
        return direction(self.comparison.arrays[position], step.size, seed)

    def _outputs(self, arrays: Sequence[Array]) -> list[Array] | None:
        try:
            outputs = self.subject.evaluate(self.comparison.call, arrays).outputs
            return [outputs[index] for index in self.used if index < len(outputs)]
        except Refusal:
            return None

    def _line(self, displacements: Mapping[int, Array]) -> Line:
        centre = [self.evaluation.outputs[index] for index in self.used]
        kept = {at: self.structures[at].kept(displacement) for at, displacement in displacements.items()}
        return Line(self._outputs, self.comparison.arrays, centre, kept)

    def slopes(self, displacements: Mapping[int, Array]) -> list[Slope]:
        """Of the outputs that are used."""
        found, self.roundoff = self._line(displacements).slopes(self.roundoff)
        return found

    def _with_hidden_kinks(
        self, position: int, displacement: Array, step: Step, found: list[Slope]
    ) -> list[Slope]:
        """The middle of three tied values is straight along any line. Only its slopes do not add up."""
        errors = [slope.error for slope in found]
        kinked = [slope.rough(step.roughness) for slope in found]
        last_find, whole, of_whole = 0, displacement, [slope.value for slope in found]
        for draw in range(1, _MOST_SPLITS):
            part = self.direction(position, step, draw) * (displacement != 0)
            of_part, of_rest = (self._line({position: half}).central() for half in (part, whole - part))
            for index, slope in enumerate(found):
                gap = Slope(slope.value, np.abs(of_part[index] + of_rest[index] - of_whole[index]))
                new = gap.rough(_PLAIN_KINK * step.roughness**0.5) & ~kinked[index]
                errors[index], kinked[index] = np.where(new, gap.error, errors[index]), kinked[index] | new
                last_find = draw if new.any() else last_find
            # A direction that moves tied values alike adds up however it is split, so each is split once.
            whole, of_whole = part, of_part
            if draw >= last_find + _QUIET_SPLITS:
                break
        return [Slope(slope.value, error) for slope, error in zip(found, errors)]

    def change(self, cotangents: Arrays, found: Sequence[Slope]) -> Change:
        measured = noise = size = level = 0.0
        for index, slope in zip(self.used, found):
            weights = as_array(cotangents[index])
            sizes, rounding = np.abs(weights), self.roundoff * magnitudes(self.evaluation.outputs[index])
            measured += float(np.vdot(weights, slope.value).real)
            # An output that does not move adds no rounding, unless none does.
            moves = slope.moves
            errors = np.where(sizes > 0, slope.error + rounding * (moves if moves.any() else 1), 0)
            # Under a cotangent of one sign, errors that the outputs share do not cancel.
            shared = weights.size > 64 and not (weights.real < 0).any()
            noise = math.hypot(noise, float(np.sum(sizes * errors)) if shared else _norm(sizes * errors))
            size = math.hypot(size, _norm(sizes * slope.value))
            level = math.hypot(level, _norm(sizes * rounding))
        return Change(measured, _DEVIATIONS * noise, size, level)

    @property
    def allowed_share(self) -> float:
        """The relative error that any gradient may have."""
        return max(self._approximation, 16 * self.roundoff) + self._constants_error

    def judged(self, reading: Reading, change: Change) -> Reading:
        """`reading` with its figures, from the change along its displacement."""
        (measured, noise, size, level), (predicted, claimed) = change, reading.prediction()
        norm = max(size, claimed)
        tolerance = noise + max(self._approximation, 16 * self.roundoff) * norm
        reading = replace(reading, measured=measured, predicted=predicted, tolerance=tolerance, norm=norm)
        rounding_of_gradient = 64 * reading.step.size * level
        if reading.disagrees or (reading.weak and reading.coverage > 0.5 and claimed > rounding_of_gradient):
            # The gradient has rounding errors of its own, which matter where it cancels to about zero.
            own = self.comparison.expectation if self._has_rounded_constants else self.expectation
            index = own.output_count + self.comparison.call.wrt.index(reading.position)
            own.refine(2, [index])
            rounding_of_gradient = _norm(
                own.bound(index) * self.structures[reading.position].kept(reading.displacement)
            )
            tolerance += rounding_of_gradient + self._constants_error * norm
        # Both sides give zero, and a gradient of any ordinary size would have shown.
        is_zero = size <= tolerance and claimed <= rounding_of_gradient
        is_zero &= tolerance <= 1e-3 * _norm(reading.displacement)
        return replace(reading, tolerance=tolerance, is_zero=bool(is_zero))


def _norm(values: Array) -> float:
    squares = float(np.vdot(values, values).real)
    if 1e-280 < squares < math.inf or not values.size:
        return math.sqrt(squares)
    largest = float(np.abs(values).max())
    return largest * math.sqrt(np.sum(np.abs(values / largest) ** 2)) if 0 < largest < math.inf else largest
