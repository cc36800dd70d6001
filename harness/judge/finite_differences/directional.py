"""How the reference's outputs and gradients change along one tangent, for forward mode and higher orders."""

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from harness.judge import verdicts
from harness.judge.bounds import Bound, magnitudes, mean, typical_size
from harness.judge.comparison import Comparison
from harness.judge.elements import ErrorStats, remaining, within
from harness.judge.finite_differences.confirmation import left_to_finer_dtype, not_a_derivative, to_difference
from harness.judge.finite_differences.slopes import Line, Slope, direction, steps_for
from harness.model import allowances
from harness.model.call import Call
from harness.model.dtypes import FLOAT64_ROUNDOFF, Array, as_array, dtype_of, round_to, widen
from harness.model.errors import Refusal
from harness.model.finding import Mismatch, Sample
from harness.model.result import Outcome

_NEARBY_PAIRS = 4
_EXTREME = 1e30
# An error beyond this share of the values, and well outside its bound, is no matter of rounding.
_GROSS = 1e-3


@dataclass(frozen=True, eq=False)
class Claim:
    """What the implementation says of the change of one of the expectation's values."""

    kind: str
    position: int
    subject: str
    actual: Array | None

    def mismatch(self, *arrays: Array) -> Mismatch:
        return Mismatch(self.kind, self.position, self.subject, *arrays)


def run_in_float64_too(
    example: Comparison, reduced: Callable[[Comparison], Comparison], judge: Callable[[Comparison], Outcome]
) -> Outcome:
    """No reference shows how these derivatives round, so a near miss is asked again in float64."""
    if example.broken or not example.differentiable or example.backward_problem():
        return Outcome("skipped", "there is no gradient to differentiate")
    if why := not_a_derivative(example):
        return Outcome("skipped", why)
    if finer := left_to_finer_dtype(example):
        return finer
    comparison = example.once(reduced)
    sizes = [magnitudes(comparison.arrays[index]) for index in comparison.call.wrt]
    if any(((size > _EXTREME) | ((size > 0) & (size < 1 / _EXTREME))).any() for size in sizes):
        return Outcome("skipped", "powers of such extreme values would overflow")
    outcome = judge(comparison)
    mismatches = outcome.finding.mismatches if outcome.finding else ()
    near_miss = mismatches and not any(map(_is_gross, mismatches))
    if near_miss and allowances.DERIVATIVE and comparison.expectation.precision.roundoff > FLOAT64_ROUNDOFF:
        sample = Sample(comparison.sample.check, comparison.call.with_arrays(comparison.arrays))
        with suppress(Refusal):
            wide = Comparison(comparison.task, sample)
            if not (wide.broken or wide.backward_problem()) and judge(wide).status == "passed":
                why = f"right in float64, but in this dtype {outcome.message}"
                return Outcome("inconclusive", why, allowances=[allowances.DERIVATIVE.name])
    return outcome


def _is_gross(mismatch: Mismatch) -> bool:
    sizes, errors = magnitudes(mismatch.expected), magnitudes(mismatch.actual - mismatch.expected)
    room = np.maximum(allowances.DERIVATIVE.size * mismatch.bound, _GROSS * (sizes + mean(sizes)))
    return bool((mismatch.wrong & (errors > room)).any())


def tangents_for(call: Call, seed: int, roundoff: float = FLOAT64_ROUNDOFF) -> list[Array]:
    """One for each of `call.wrt`. `roundoff` is that of the function which is differenced along them."""
    step, scale, tangents = steps_for(roundoff)[0].size, _tangent_scale(call), []
    for position in call.wrt:
        array = call.arrays[position]
        tangent = direction(widen(array), step, 104729 * seed + 15013 * position + 4999)
        tangents.append(round_to(tangent / (step * scale), dtype_of(array)))
    return tangents


def _tangent_scale(call: Call) -> float:
    """Tangents are in proportion to the inputs, and at most about 1, so that they overflow nothing."""
    return max(1.0, typical_size([widen(call.arrays[index]) for index in call.wrt]))


class Directional:
    """Differences of the reference's tensors along `tangents`, against which claims are judged."""

    def __init__(self, comparison: Comparison) -> None:
        self.comparison, self.expectation = comparison, comparison.expectation
        self._roundoff = max(FLOAT64_ROUNDOFF, comparison.oracle.own_roundoff)
        self._step = steps_for(self._roundoff)[0]
        self._scale = _tangent_scale(comparison.call)
        task, call = comparison.task, comparison.call
        free = tangents_for(call, task.settings.seed, self._roundoff)
        self.tangents = [
            round_to(task.structure(task, call, at).kept(widen(tangent)), dtype_of(tangent))
            for at, tangent in zip(call.wrt, free)
        ]
        # How far the line's unit of distance goes along the tangents.
        self._unit = self._step.size * self._scale
        displacement = {at: self._unit * widen(t) for at, t in zip(comparison.call.wrt, self.tangents)}
        reference = copy.copy(self.expectation.reference)
        reference.oracle = to_difference(comparison, reference.oracle)
        function = partial(reference.at, cotangents=reference.cotangents)
        self._line = Line(function, comparison.arrays, reference.values, displacement)

    def _central(self, origin: Sequence[Array]) -> list[Array]:
        return [slope / self._unit for slope in replace(self._line, origin=origin).central()]

    @cached_property
    def _quick(self) -> list[Array]:
        return self._central(self.comparison.arrays)

    def _bound(self, index: int, slope: Array) -> Array:
        expectation, sizes = self.expectation, magnitudes(slope)
        relative = expectation.largest_error * expectation.slack + allowances.APPROXIMATION.size
        own = magnitudes(expectation.values[index])
        differencing = 4 * self._roundoff / self._step.size * (own + mean(own))
        rounding = relative * (sizes + mean(sizes)) + (expectation.bound(index) + differencing) / self._scale
        return as_array(allowances.DERIVATIVE.factor * (rounding + expectation.dtypes[index].underflow))

    def judge(self, check: str, claims: dict[int, Claim]) -> Outcome:
        """`claims` is by position among the expectation's values."""
        expectation, actual = self.expectation, {}
        for index, claim in claims.items():
            like = expectation.values[index]
            actual[index] = np.zeros_like(like) if claim.actual is None else widen(as_array(claim.actual))
            if actual[index].shape != like.shape:
                problem = f"{claim.subject} has shape {actual[index].shape}, not {like.shape}"
                return verdicts.failure(self.comparison.asked_as(check), problem)
        expected = {index: self._quick[index] for index in claims}
        bounds = {index: self._bound(index, expected[index]) for index in claims}
        by_tensor = self._stats(actual, expected, bounds)
        if any(stats.wrong is not None for stats in by_tensor.values()):
            expectation.refine(6)
            expected, bounds = self._second_look(actual)
            by_tensor = self._stats(actual, expected, bounds)
        if wrong := {index: stats.wrong for index, stats in by_tensor.items() if stats.wrong is not None}:
            if self._is_not_derivative():
                return Outcome("skipped", "the reference's gradient is not its derivative here")
            mismatches = [
                claims[index].mismatch(actual[index], expected[index], bounds[index], mask)
                for index, mask in wrong.items()
            ]
            return verdicts.wrong_values(self.comparison.asked_as(check), mismatches)
        is_empty = not any(bound.size for bound in bounds.values())
        if not (is_empty or any(np.isfinite(bound).any() for bound in bounds.values())):
            return Outcome("skipped", "it is not judged at a kink")
        return verdicts.proven({claims[index].subject: stats for index, stats in by_tensor.items()})

    def _stats(
        self, actual: dict[int, Array], expected: dict[int, Array], bounds: dict[int, Array]
    ) -> dict[int, ErrorStats]:
        # Differences cannot tell a slope below 1e-9 of the values from zero.
        by_tensor, zero = {}, (min(1e-9 / self.expectation.precision.roundoff, 1.0), np.inf)
        for index, bound in bounds.items():
            free, dtype = as_array(~np.isfinite(bound)), self.expectation.dtypes[index]
            terms = Bound(spread=np.where(free, 0.0, bound).reshape(-1))
            stats = within(actual[index], as_array(expected[index]), terms, dtype, remaining(free), zero)
            if stats.margin * allowances.DERIVATIVE.factor > 1:
                stats.allowances.add(allowances.DERIVATIVE.name)
            by_tensor[index] = stats
        return by_tensor

    def _second_look(self, actual: dict[int, Array]) -> tuple[dict[int, Array], dict[int, Array]]:
        """Slopes with an estimate of their error, and an infinite bound at and around kinks."""
        slopes, _ = self._line.slopes(self._roundoff)
        careful = [Slope(slope.value / self._unit, slope.error / self._unit) for slope in slopes]
        swings, bounds = self._swings(actual), {}
        for index in actual:
            slope = careful[index]
            bound = self._bound(index, slope.value)
            free = slope.rough(self._step.roughness) & (slope.error > bound)
            if (undefined := self.expectation.undefined.mask(index)) is not None:
                free = free | undefined
            # Zero times an infinite slope at a kink is NaN, and spreads to the elements around it.
            free |= ~np.isfinite(actual[index]) & self._touches_singularity(careful)
            uncertainty = allowances.DERIVATIVE.factor * (slope.error + swings[index])
            bounds[index] = np.where(free, np.inf, bound + uncertainty)
        return {index: careful[index].value for index in actual}, bounds

    def _swings(self, actual: dict[int, Array]) -> dict[int, Array]:
        """How far the slopes move when the inputs are rounded."""
        runs, roundoff = self.expectation.noisy_runs, self.expectation.precision.roundoff
        swings: dict[int, Array] = {index: np.zeros(array.shape) for index, array in actual.items()}
        for seed in range(_NEARBY_PAIRS if roundoff > FLOAT64_ROUNDOFF else 0):
            for scale in (1.0, -1.0):
                moved = self._central(runs.rounded_inputs(runs.noise(roundoff, seed, scale)))
                for index in swings:
                    swings[index] = np.fmax(swings[index], np.abs(moved[index] - self._quick[index]))
        return swings

    def _touches_singularity(self, careful: Sequence[Slope]) -> bool:
        tensors = [*self.comparison.arrays, *self.expectation.values]
        infinite = any(tensor.dtype.kind in "fc" and not np.isfinite(tensor).all() for tensor in tensors)
        return infinite or any(slope.rough(0.1).any() for slope in careful)

    def _is_not_derivative(self) -> bool:
        """As for a straight-through estimator, whose outputs do not move as its gradient says."""
        reference = self.expectation.reference
        if reference.cotangents is None:
            return False
        pairs = zip(reference.cotangents, self._quick)
        measured = np.concatenate([np.ravel(np.conj(g) * slope).real for g, slope in pairs if g is not None])
        gradients = zip(reference.values[reference.output_count :], self.tangents)
        predicted = np.concatenate([np.ravel(np.conj(gradient) * widen(t)).real for gradient, t in gradients])
        room = self._step.roughness * 100 * (np.linalg.norm(measured) + np.linalg.norm(predicted)) + 1e-9
        return bool(abs(measured.sum() - predicted.sum()) > room)
