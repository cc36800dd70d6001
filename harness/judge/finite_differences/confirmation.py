"""Whether finite differences of a function confirm its own gradient."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from harness.judge import verdicts
from harness.judge.comparison import Comparison
from harness.judge.finite_differences.locating import locate
from harness.judge.finite_differences.pooling import Part, Pool
from harness.judge.finite_differences.readings import Differencer, Reading
from harness.judge.finite_differences.slopes import Step, steps_for
from harness.judge.nearby import judge_nearby
from harness.judge.observing import gradient_name
from harness.model import allowances
from harness.model.dtypes import DTYPES, FLOAT32_ROUNDOFF, FLOAT64_ROUNDOFF, DType, dtype_named
from harness.model.errors import Refusal
from harness.model.failure import as_skip
from harness.model.result import Outcome
from harness.oracles.implementation import ImplementationOracle
from harness.oracles.protocol import Oracle
from harness.oracles.stand_ins import anchored

# The subgradients of more elements than this cannot be sampled; smaller variants have ties too.
_MOST_TIED = 2048


@dataclass(frozen=True)
class Confirmation:
    outcome: Outcome
    # Whether no output crossed a kink.
    smooth: bool = False


def left_to_finer_dtype(comparison: Comparison) -> Outcome | None:
    """A check of a formula alone runs once for a case, in the backend's finest dtype, unless it is named."""
    task, finest = comparison.task, finest_dtype(comparison)
    if (
        task.treatment.stands_alone
        or task.settings.named
        or dtype_named(task.dtype).roundoff <= finest.roundoff
    ):
        return None
    return Outcome("skipped", f"left to {finest.name}")


def confirm(comparison: Comparison) -> Confirmation:
    if comparison.broken or not comparison.differentiable or comparison.backward_problem():
        return Confirmation(Outcome("skipped", "there is no gradient to confirm"))
    if why := not_a_derivative(comparison):
        return Confirmation(Outcome("skipped", why))
    try:
        return _confirm(comparison, Differencer(comparison, to_difference(comparison, _subject(comparison))))
    except Refusal as error:
        return Confirmation(Outcome("unsupported", f"the function refuses finite differences: {error}"))


def not_a_derivative(comparison: Comparison) -> str | None:
    if comparison.oracle.random:
        return "the function is random"
    return None if comparison.task.derivative else "the gradient is on purpose not the derivative"


def to_difference(comparison: Comparison, oracle: Oracle) -> Oracle:
    return anchored(oracle, comparison.call) if comparison.task.settings.waived_backwards else oracle


def finest_dtype(comparison: Comparison) -> DType:
    floating = (DTYPES[name] for name in comparison.task.backend.dtypes if DTYPES[name].inexact)
    return min(floating, key=lambda dtype: dtype.roundoff, default=DTYPES["float64"])


def _subject(comparison: Comparison) -> Oracle:
    """The implementation in the widest dtype that it takes."""
    task = comparison.task
    if not task.oracle.independent:
        return task.oracle
    roundoff = max(comparison.call.dtypes[index].roundoff for index in comparison.call.wrt)
    if roundoff > (finest := finest_dtype(comparison)).roundoff:
        wide = ImplementationOracle(task.backend, task.fn, finest, finest.roundoff)
        with suppress(Refusal):
            wide.evaluate(comparison.call, comparison.arrays)
            return wide
    return ImplementationOracle(task.backend, task.fn, None, roundoff)


def _parts(comparison: Comparison, differencer: Differencer) -> Iterator[Part]:
    for index, position in enumerate(comparison.call.wrt, comparison.expectation.output_count):
        if position in comparison.task.sampled:
            continue
        nonzero = comparison.arrays[position] != 0
        # Nothing is demanded where a reference says that there is no gradient.
        defined = np.isfinite(comparison.expectation.values[index]) | (not comparison.oracle.independent)
        if (free := differencer.structures[position].free) is not None:
            nonzero, defined = nonzero & free, defined & free
        # Zeros are where kinks lie, so they are moved apart from the rest.
        for of_zeros, moved in ((False, nonzero & defined), (True, ~nonzero & defined)):
            if moved.any():
                yield Part(position, moved, of_zeros, is_main=not (of_zeros and nonzero.any()))


def _confirm(comparison: Comparison, differencer: Differencer) -> Confirmation:
    readings: list[tuple[int, Reading]] = []
    call, smooth = comparison.call, True
    pool = Pool(differencer, list(_parts(comparison, differencer)))
    for part in pool.parts:
        reading, kinked = _settle(differencer, pool, part)
        smooth &= not kinked
        if reading.disagrees and _is_overruled(comparison, differencer):
            why = "finite differences in this dtype disagree with a gradient that matches the reference"
            return Confirmation(Outcome("inconclusive", why))
        if reading.disagrees:
            return Confirmation(locate(comparison, differencer, reading))
        if part.is_main:
            readings.append((part.position, reading))
    if not smooth and (failure := _outside_own_hull(comparison, differencer)):
        return Confirmation(failure)
    if sampled := [f"gradient to {call.names[at]}" for at in call.wrt if at in comparison.task.sampled]:
        why = "finite differences cannot be taken through a rejection sampler"
        return Confirmation(Outcome("inconclusive", f"{why}; waive that with {as_skip(sampled)}"))
    for position, reading in readings:
        if reading.weak:
            why = "it is at a kink" if reading.coverage < 0.5 else "they are too noisy"
            message = f"finite differences cannot confirm {gradient_name(comparison.call, position)}: {why}"
            return Confirmation(Outcome("inconclusive", message))
    return Confirmation(_passed([reading for _, reading in readings], differencer.roundoff), smooth)


def _is_overruled(comparison: Comparison, differencer: Differencer) -> bool:
    """A reference is better evidence than differences of rounded values."""
    if not comparison.oracle.independent or differencer.roundoff <= FLOAT64_ROUNDOFF:
        return False
    return not comparison.once(Comparison.compare_gradients).wrong


def _settle(differencer: Differencer, pool: Pool, part: Part) -> tuple[Reading, bool]:
    """The reading that decides, and whether any crossed a kink. To fail takes two steps that disagree."""
    readings: list[Reading] = []
    for attempt in range(4):
        steps = steps_for(differencer.roundoff)
        against = [earlier for earlier in readings if earlier.disagrees]
        if attempt >= len(steps) and not against:
            break
        step = steps[attempt] if attempt < len(steps) else _step_again(differencer, readings, attempt)
        pooled = None if against else pool.reading(part, step)
        reading = pooled or differencer.read(part.position, part.moved, step, wary=bool(against))
        readings.append(reading)
        if reading.disagrees and against:
            # Prefer the later one if it left out more kinks, or is more sensitive.
            first = against[0]
            is_clearer = first.coverage > reading.coverage or reading.sensitivity < first.sensitivity
            return reading if is_clearer else first, False
        clears = all(reading.sensitivity < earlier.relative_error / 2 for earlier in against)
        if not reading.disagrees and reading.is_sharp and clears:
            break
    agreeing = [reading for reading in readings if not reading.disagrees]
    best = min(agreeing, key=lambda reading: (reading.weak, reading.sensitivity))
    return best, any(reading.coverage < 1 for reading in readings[:2])


def _step_again(differencer: Differencer, readings: list[Reading], attempt: int) -> Step:
    """Near the usual step, unless only the long one can see the error of a small gradient of the example."""
    step, last = steps_for(differencer.roundoff)[0], readings[-1]
    if differencer.roundoff <= FLOAT64_ROUNDOFF and not differencer.comparison.sample.variant:
        is_unseen = all(earlier.sensitivity > last.relative_error / 2 for earlier in readings[:-1])
        step = last.step if last.disagrees and is_unseen else step
    return Step(step.size * 0.8**attempt, step.roughness)


def _outside_own_hull(comparison: Comparison, differencer: Differencer) -> Outcome | None:
    """At a kink, the gradient must lie between the function's own gradients at nearby points."""
    size = sum(comparison.arrays[position].size for position in comparison.call.wrt)
    # Where kinks meet, PyTorch's own chain rule need not give a subgradient, and no user wrote that.
    if comparison.oracle.independent or size > _MOST_TIED or not comparison.task.has_own_backward:
        return None
    own = differencer.expectation
    own.refine(4)
    gradients = {index: own.values[index] for index in range(own.output_count, len(own.values))}
    # Where it is infinite or NaN at a kink, the mathematics may have no value either.
    excused = {index: mask for index in gradients if (mask := own.undefined.mask(index)) is not None}
    brief = comparison.task.is_rerun
    wrong = judge_nearby(own, gradients, excused, move_inputs=True, holds_reference=False, brief=brief).wrong
    if not wrong:
        return None
    nearby = differencer.nearby_values()
    mismatches = [
        comparison.mismatch(index, own.values[index], np.asarray(nearby[index]), own.bound(index), mask)
        for index, mask in wrong.items()
    ]
    why = "this is at a kink or a tie, and is no subgradient; the expected value is that of a nearby point"
    return verdicts.wrong_values(comparison.asked_as("gradcheck"), mismatches, [why])


def _passed(readings: list[Reading], roundoff: float) -> Outcome:
    outcome = Outcome("passed", "by finite differences in float64")
    if roundoff > FLOAT64_ROUNDOFF:
        precision = "float32" if roundoff <= FLOAT32_ROUNDOFF else "half precision"
        outcome.message = f"by finite differences in {precision} only, which miss small and local errors"
    elif any(reading.relative_error > 1e-10 for reading in readings):
        outcome.allowances = [allowances.APPROXIMATION.name]
    outcome.margin = max((min(reading.margin, 1.0) for reading in readings), default=0.0)
    sensitivities = (reading.sensitivity for reading in readings if not reading.is_zero)
    outcome.sensitivity = max(sensitivities, default=None)
    return outcome
