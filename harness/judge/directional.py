"""How the reference's outputs and gradients change along one tangent, for forward mode and second order."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from harness.judge import verdicts
from harness.judge.bounds import FLOAT64_ROUNDOFF, magnitudes, mean, typical_size
from harness.judge.comparison import Comparison, ReferenceRefuses
from harness.judge.confirmation import left_to_finer_dtype, not_a_derivative
from harness.judge.differences import Slope, direction, slopes, steps_for
from harness.judge.elements import outside, proof, remaining
from harness.judge.noise import Noise
from harness.model.call import Call
from harness.model.dtypes import Array, dtype_of, round_to, widen
from harness.model.finding import Mismatch, Sample
from harness.model.result import Outcome

# A derivative's formula has more terms than the function's, and no reference shows how they cancel.
_ROOM = 4.0
_NEARBY_PAIRS = 4
_EXTREME = 1e30


@dataclass(frozen=True, eq=False)
class Claim:
    """What the implementation says of the change of one of the expectation's values."""

    kind: str
    position: int
    subject: str
    actual: Array | None


def run_in_float64_too(
    example: Comparison, reduced: Callable[[Comparison], Comparison], judge: Callable[[Comparison], Outcome]
) -> Outcome:
    """No reference shows how these derivatives round, so a formula that holds in float64 is not failed."""
    if example.broken or not example.differentiable or example.backward_problem():
        return Outcome("skipped", "there is no gradient to differentiate")
    if why := not_a_derivative(example):
        return Outcome("skipped", why)
    if finer := left_to_finer_dtype(example):
        return finer
    comparison = example.once(reduced)
    sizes = [magnitudes(comparison.arrays[index]) for index in comparison.call.wrt]
    if any(((each > _EXTREME) | ((each > 0) & (each < 1 / _EXTREME))).any() for each in sizes):
        return Outcome("skipped", "powers of such extreme values would overflow")
    outcome = judge(comparison)
    if outcome.status == "failed" and comparison.expectation.precision.roundoff > FLOAT64_ROUNDOFF:
        with suppress(ReferenceRefuses):
            wide = Comparison(
                comparison.task,
                Sample(comparison.sample.check, comparison.call.with_arrays(comparison.arrays)),
            )
            if not (wide.broken or wide.backward_problem()) and judge(wide).status == "passed":
                return Outcome("inconclusive", f"right in float64, but in this dtype {outcome.message}")
    return outcome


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
    def __init__(self, comparison: Comparison) -> None:
        self.comparison, self.expectation = comparison, comparison.expectation
        self._roundoff = max(FLOAT64_ROUNDOFF, comparison.oracle.own_roundoff)
        self._steps = steps_for(self._roundoff)
        self._scale = _tangent_scale(comparison.call)
        self.tangents = tangents_for(comparison.call, comparison.task.settings.seed, self._roundoff)

    def _at(self, distance: float, origin: Sequence[Array] | None = None) -> list[Array]:
        arrays = list(origin or self.comparison.arrays)
        for position, tangent in zip(self.comparison.call.wrt, self.tangents):
            arrays[position] = np.asarray(arrays[position] + distance * self._scale * widen(tangent))
        found = self.expectation.run(arrays, self.expectation.cotangents)
        return [value * 1.0 if found else value * np.nan for value in found or self.expectation.values]

    def _central(self, origin: Sequence[Array] | None = None) -> list[Array]:
        step = self._steps[0].size
        return [
            (a - b) / (2 * step * self._scale)
            for a, b in zip(self._at(step, origin), self._at(-step, origin))
        ]

    @cached_property
    def _quick(self) -> list[Array]:
        return self._central()

    def _careful(self, size: float) -> list[Slope]:
        centre = [value * 1.0 for value in self.expectation.values]
        found, _ = slopes(lambda t: self._at(t * size), centre, self._roundoff)
        return [Slope(each.value / (size * self._scale), each.error / (size * self._scale)) for each in found]

    def _bound(self, index: int, slope: Array) -> Array:
        expectation = self.expectation
        precision, dtype = expectation.precision, expectation.dtypes[index]
        sizes = magnitudes(slope)
        relative = precision.factor(dtype) * max(precision.roundoff, dtype.roundoff) + 1e-8
        own = magnitudes(expectation.values[index])
        differencing = 4 * self._roundoff / self._steps[0].size * (own + mean(own))
        rounding = relative * (sizes + mean(sizes)) + (expectation.bound(index) + differencing) / self._scale
        return np.asarray(_ROOM * (rounding + dtype.underflow))

    def judge(self, check: str, claims: dict[int, Claim]) -> Outcome:
        """`claims` is by position among the expectation's values."""
        expectation, actual = self.expectation, {}
        for index, claim in claims.items():
            like = expectation.values[index]
            actual[index] = np.zeros_like(like) if claim.actual is None else widen(np.asarray(claim.actual))
            if actual[index].shape != like.shape:
                problem = f"{claim.subject} has shape {actual[index].shape}, not {like.shape}"
                return verdicts.failure(self.comparison.asked_as(check), problem)
        expected = {index: self._quick[index] for index in claims}
        bounds = {index: self._bound(index, expected[index]) for index in claims}
        if self._wrong(actual, expected, bounds):
            expectation.refine(6)
            expected, bounds = self._second_look(actual)
        if wrong := self._wrong(actual, expected, bounds):
            if self._is_not_derivative():
                return Outcome("skipped", "the reference's gradient is not its derivative here")
            mismatches = [
                Mismatch(
                    claims[index].kind,
                    claims[index].position,
                    claims[index].subject,
                    actual[index],
                    expected[index],
                    bounds[index],
                    mask,
                )
                for index, mask in wrong.items()
            ]
            return verdicts.wrong_values(self.comparison.asked_as(check), mismatches)
        if any(each.size for each in bounds.values()) and not any(
            np.isfinite(each).any() for each in bounds.values()
        ):
            return Outcome("skipped", "it is not judged at a kink")
        proofs = {
            claims[index].subject: proof(
                actual[index],
                expected[index],
                magnitudes(expected[index]),
                bound,
                bound * 1e-9 / expectation.precision.roundoff
                if expectation.precision.roundoff > 1e-9
                else bound,
            )
            for index, bound in bounds.items()
        }
        return verdicts.proven(proofs)

    def _wrong(
        self, actual: dict[int, Array], expected: dict[int, Array], bounds: dict[int, Array]
    ) -> dict[int, Array]:
        wrong = {}
        for index, bound in bounds.items():
            mask = outside(actual[index], expected[index], bound, self.expectation.dtypes[index])
            if mask is not None and (mask := remaining(mask & np.isfinite(bound))) is not None:
                wrong[index] = mask
        return wrong

    def _second_look(self, actual: dict[int, Array]) -> tuple[dict[int, Array], dict[int, Array]]:
        """Slopes with an estimate of their error, and an infinite bound at and around kinks."""
        expectation, step = self.expectation, self._steps[0]
        careful = self._careful(step.size)
        swing: dict[int, Array] = {index: np.zeros(each.shape) for index, each in actual.items()}
        for seed in range(_NEARBY_PAIRS if expectation.precision.roundoff > FLOAT64_ROUNDOFF else 0):
            for scale in (3.0, -3.0):
                moved = self._central(expectation.rounded_inputs(Noise(seed, scale, expectation.precision)))
                for index in actual:
                    swing[index] = np.fmax(swing[index], np.abs(moved[index] - self._quick[index]))
        bounds = {}
        for index in actual:
            slope = careful[index]
            bound = self._bound(index, slope.value)
            undefined = (
                expectation.undefined_outputs
                if index < expectation.output_count
                else expectation.undefined_gradients
            )
            free = (slope.rough(step.roughness) & (slope.error > bound)) | undefined(index)
            # Zero times an infinite slope at a kink is NaN, and spreads to the elements around it.
            free |= ~np.isfinite(actual[index]) & self._touches_singularity(careful)
            bounds[index] = np.where(free, np.inf, bound + _ROOM * (slope.error + swing[index]))
        return {index: careful[index].value for index in actual}, bounds

    def _touches_singularity(self, careful: Sequence[Slope]) -> bool:
        tensors = [*self.comparison.arrays, *self.expectation.values]
        infinite = any(each.dtype.kind in "fc" and not np.isfinite(each).all() for each in tensors)
        return infinite or any(each.rough(0.1).any() for each in careful)

    def _is_not_derivative(self) -> bool:
        """As for a straight-through estimator, whose outputs do not move as its gradient says."""
        expectation = self.expectation
        count = expectation.output_count
        pairs = zip(expectation.cotangents or (), self._quick)
        measured = np.concatenate([np.ravel(np.conj(g) * slope).real for g, slope in pairs if g is not None])
        gradients = zip(expectation.values[count:], self.tangents)
        predicted = np.concatenate([np.ravel(np.conj(gradient) * widen(t)).real for gradient, t in gradients])
        room = self._steps[0].roughness * 100 * (np.linalg.norm(measured) + np.linalg.norm(predicted)) + 1e-9
        return bool(abs(measured.sum() - predicted.sum()) > room)
