"""One call on both sides: what the implementation gave, beside what the oracle expects."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np

from harness.backends.protocol import Arrays
from harness.judge import verdicts
from harness.judge.elements import ErrorStats, Excuses, exactly, remaining, within
from harness.judge.expectation import Expectation
from harness.judge.nearby import judge_nearby
from harness.judge.observing import Observation, draw_cotangents, gradient_name, output_name
from harness.judge.other_algorithm import room_for_rounding
from harness.judge.task import Task
from harness.model import allowances
from harness.model.call import Call
from harness.model.dtypes import FLOAT64_ROUNDOFF, Array, as_array, dtype_of, widen
from harness.model.errors import one_line
from harness.model.finding import Mismatch, Policy, Sample
from harness.model.result import Outcome
from harness.oracles.heap import is_large, release_free_memory
from harness.oracles.protocol import Evaluation, Oracle

Value = TypeVar("Value")
# Counts of noisy runs of the reference. More are spent only while the agreement fails.
_AS_NEEDED, _FROM_TWO = (0, 1, 2, 4, 16), (2, 6, 16)
# From this many elements on a run is dear, and none is spent on an example that passes without.
_MANY_ELEMENTS = 1 << 18
# So far outside their bounds, so many elements are not waiting for a better estimate of the spread.
_GROSS, _MANY_WRONG = 10.0, 16


class ReferenceRefuses(Exception):
    """The oracle raised on this call."""


@dataclass(frozen=True)
class Agreement:
    """By position among the expectation's values."""

    actual: dict[int, Array]
    proofs: dict[int, ErrorStats]

    @property
    def wrong(self) -> dict[int, Array]:
        return {index: proof.wrong for index, proof in self.proofs.items() if proof.wrong is not None}


class Comparison:
    def __init__(
        self, task: Task, sample: Sample, seen: Observation | None = None, signed: bool = True
    ) -> None:
        """Unless `seen` has done so, run the implementation. The reference goes first, as it may refuse."""
        self.task, self.sample, self.call = task, sample, sample.call
        self.oracle = task.oracle
        self.arrays = [widen(array) for array in self.call.arrays]
        self._memo: dict[Callable[..., Any], Any] = {}
        try:
            self.evaluation = self._asking(self.oracle.evaluate, self.call, self.arrays)
        except ReferenceRefuses:
            # What a function raises as its own stand-in, it raises as itself.
            if self.oracle.independent or (seen := seen or Observation(task, self.call)).run:
                raise
            self.evaluation = Evaluation([], lambda _: [])
        self.seen = seen or Observation(task, self.call)
        # Set if the forward raised, or gave something whose values cannot be compared.
        self.broken = self._forward_problem()
        self.overwritten_by_forward = None if self.broken or seen else self.seen.overwritten()
        if seen is None and not self.broken and self.differentiable:
            tracked = self.evaluation.tracked
            self.seen.pull(
                sample.cotangents or draw_cotangents(self.seen.outputs, tracked, task.settings.seed, signed)
            )
        if (
            seen is None
            and not (self.broken or sample.variant)
            and is_large([*self.arrays, *self.seen.outputs])
        ):
            self.seen.let_go()
            release_free_memory(self.arrays)
        if self.seen.cotangents is not sample.cotangents:
            self.sample = replace(sample, cotangents=self.seen.cotangents)

    def once(self, compute: Callable[["Comparison"], Value]) -> Value:
        """`compute(self)`, kept for the other checks that need it."""
        if compute not in self._memo:
            self._memo[compute] = compute(self)
        return self._memo[compute]  # type: ignore[no-any-return]

    @property
    def agreements(self) -> list[Agreement]:
        """The comparisons made so far."""
        return [each for each in self._memo.values() if isinstance(each, Agreement)]

    @property
    def allowances(self) -> list[str]:
        proofs = (proof for each in self.agreements for proof in each.proofs.values())
        return sorted({name for proof in proofs for name in proof.allowances})

    def asked_as(self, check: str) -> Sample:
        """The sample for a finding: the example's belongs to whichever check is asking."""
        return self.sample if self.sample.variant else replace(self.sample, check=check)

    def with_cotangents(self, cotangents: Arrays) -> "Comparison":
        """The same call with another backward, after a forward of its own."""
        seen = Observation(self.task, self.call)
        if seen.error is None:
            seen.pull(cotangents)
        sample = replace(self.sample, cotangents=cotangents)
        # A function that stands in for its reference may have overwritten what it saved for its backward.
        afresh = self.oracle.has_many_answers or not self.oracle.independent
        return Comparison(self.task, sample, seen) if afresh else self._of(sample, seen)

    def judging(self, sample: Sample, seen: Observation) -> "Comparison":
        """Another observation of the same values, which can reuse this comparison's expectation."""
        if self.oracle.has_many_answers or seen.call.wrt != self.call.wrt or self.broken:
            return Comparison(self.task, sample, seen)
        other = self._of(sample, seen)
        other.expectation = self.expectation
        return other

    def _of(self, sample: Sample, seen: Observation) -> "Comparison":
        """Another observation beside the same forward of the reference."""
        other = copy.copy(self)
        other.sample, other.seen, other._memo = sample, seen, {}
        other.broken, other.overwritten_by_forward = other._forward_problem(), None
        vars(other).pop("expectation", None)
        return other

    def _asking(self, ask: Callable[..., Value], *args: Any) -> Value:
        try:
            return ask(*args)
        except Exception as error:
            raise ReferenceRefuses(one_line(error)) from error

    @property
    def differentiable(self) -> bool:
        tracked = self.evaluation.tracked
        floating = (output.dtype.kind in "fc" for output in self.evaluation.outputs)
        return (
            bool(self.call.wrt)
            and self.task.wants_gradients
            and any(floating if tracked is None else tracked)
        )

    def _forward_problem(self) -> Outcome | None:
        seen, expected = self.seen, self.evaluation.outputs
        if seen.run is None:
            assert seen.error is not None
            return verdicts.raised(self.task.backend, self.asked_as("output"), seen.error, "forward")
        problem = self._wrong_form(seen.outputs, expected, seen.run.devices or ())
        if problem is None and self.oracle.has_many_answers:
            try:
                self.oracle = self.oracle.following(self.call, self.arrays, list(map(widen, seen.outputs)))
            except AssertionError as error:
                return verdicts.failure(self.asked_as("output"), "the output is wrong", str(error))
            self.evaluation = self._asking(self.oracle.evaluate, self.call, self.arrays)
        return None if problem is None else verdicts.failure(self.asked_as("output"), problem)

    def _wrong_form(
        self, actual: Sequence[Array], expected: Sequence[Array], devices: Sequence[str]
    ) -> str | None:
        if len(actual) != len(expected):
            return f"there are {len(actual)} outputs, not {len(expected)}"
        dtypes = self.oracle.output_dtypes(self.call, expected)
        for index, (got, wanted, dtype) in enumerate(zip(actual, expected, dtypes)):
            name = output_name(index, len(actual))
            if got.shape != wanted.shape:
                return f"{name} has shape {got.shape}, not {wanted.shape}"
            if got.dtype.kind == "O" or (got.dtype != dtype.numpy if dtype else _kind(got) != _kind(wanted)):
                return f"{name} has dtype {got.dtype}, not {dtype.name if dtype else _kind(wanted)}"
        for index, (device, wanted_device) in enumerate(
            zip(devices, self.oracle.output_devices(self.call, expected))
        ):
            if device and not _same_device(device, wanted_device):
                return f"{output_name(index, len(actual))} is on {device}, not {wanted_device}"
        return None

    def backward_problem(self) -> Outcome | None:
        """Set if the backward raised, or gave something whose values cannot be compared."""
        seen, call = self.seen, self.seen.call
        if seen.error is not None:
            return verdicts.raised(self.task.backend, self.asked_as("gradient"), seen.error, "backward")
        gradients = seen.gradients or []
        problem = (
            None
            if len(gradients) == len(call.wrt)
            else f"there are {len(gradients)} gradients, not {len(call.wrt)}"
        )
        for index, got in zip(call.wrt, gradients):
            wanted = call.arrays[index]
            if got is not None and (got.shape != wanted.shape or got.dtype != wanted.dtype):
                found, due = (f"{each.dtype} of shape {each.shape}" for each in (got, wanted))
                problem = problem or f"the gradient to {call.names[index]} is {found}, not {due}"
        return None if problem is None else verdicts.failure(self.asked_as("gradient"), problem)

    @cached_property
    def expectation(self) -> Expectation:
        dtypes = [dtype_of(output) for output in self.seen.outputs]
        cotangents = None if self.seen.gradients is None else self.seen.cotangents
        policy = self.sample.policy if self.sample.variant else Policy()
        # Integers that NumPy makes into floats are rounded on the way, which the noise does not imitate.
        if not any(array.dtype.kind in "fc" for array in self.arrays):
            policy = replace(policy, extreme=True)
        arguments = self.oracle, self.call, self.arrays, self.evaluation, dtypes, cotangents
        expectation = self._asking(Expectation, *arguments, self.task.settings, policy)
        # In half precision a second cotangent follows, and the other tensors are small.
        if _is_large(expectation) and not any(dtype.half for dtype in expectation.dtypes):
            again = partial(_pullback, self.oracle, self.call, self.arrays)
            self.evaluation = self.evaluation._replace(pullback=again)
        release_free_memory(expectation.values)
        return expectation

    def compare_outputs(self) -> Agreement:
        waives, outputs = self.task.settings.waives, enumerate(self.seen.outputs)
        return self._compare({at: each for at, each in outputs if not waives(self.subject(at))}, False)

    def compare_gradients(self) -> Agreement:
        values, first = self.expectation.values, self.expectation.output_count
        actual = {
            index: np.zeros_like(values[index]) if gradient is None else gradient
            for index, gradient in enumerate(self.seen.gradients or (), first)
        }
        return self._compare(actual, gradients=True)

    def _compare(self, actual: dict[int, Array], gradients: bool) -> Agreement:
        expectation, pending = self.expectation, list(actual)
        agreement = Agreement(actual, {})
        for count in (0,) if all(map(expectation.is_exact, actual)) else self._sample_counts():
            expectation.refine(count, pending)
            agreement.proofs.update({index: self._measure(index, actual[index]) for index in pending})
            wrong = agreement.wrong
            if not (pending := list(wrong)):
                return agreement
            if count >= 4 and any(self._is_gross(index, actual[index], wrong[index]) for index in wrong):
                break
        may_tie = self.oracle.indices_may_tie and all(actual[index].dtype == np.int64 for index in wrong)
        if self.oracle.exact and not (gradients or may_tie):
            return agreement
        judged = list(actual if gradients else wrong)
        for roundoff in {expectation.roundoff(index) for index in wrong}:
            alike = {index: actual[index] for index in judged if expectation.roundoff(index) == roundoff}
            agreement.proofs.update(self._near_kinks(alike, wrong, move_inputs=gradients or may_tie))
        wrong = agreement.wrong
        rooms = wrong and room_for_rounding(self.task, self.sample, expectation, actual, wrong)
        for index, room in (rooms or {}).items():
            proof = self._measure(index, actual[index], room, np.ones_like(actual[index], bool))
            proof.allowances |= {allowances.OTHER_ALGORITHM.name, *agreement.proofs[index].allowances}
            agreement.proofs[index] = proof
        return agreement

    def _near_kinks(
        self, actual: dict[int, Array], wrong: dict[int, Array], move_inputs: bool
    ) -> dict[int, ErrorStats]:
        self.expectation.refine(4, list(actual))
        actual = {index: widen(each) for index, each in actual.items()}
        settled = {index: self._settled(index, each, wrong.get(index)) for index, each in actual.items()}
        nearby = judge_nearby(self.expectation, actual, settled, move_inputs=move_inputs)
        # Tied elements leave the hull together. Those that also differ from the reference show it best.
        both = {at: remaining(mask & wrong[at]) for at, mask in nearby.wrong.items() if at in wrong}
        shown = {at: mask for at, mask in both.items() if mask is not None} or nearby.wrong
        proofs = {}
        for index, each in actual.items():
            proof = proofs[index] = self._measure(index, each, nearby.room[index], np.ones_like(each, bool))
            proof.wrong = shown.get(index)
            proof.allowances |= nearby.allowances
            proof.excused += int(np.count_nonzero(nearby.unreached.get(index, 0)))
        return proofs

    def _measure(
        self, index: int, actual: Array, room: Array | None = None, accepted: Array | None = None
    ) -> ErrorStats:
        expectation = self.expectation
        value, dtype = expectation.values[index], expectation.dtypes[index]
        excuses = Excuses(self._undefined(index, actual), accepted)
        if expectation.is_exact(index):
            return exactly(actual, value, dtype, excuses)
        bound = expectation.terms(index)
        if room is not None:
            bound = replace(bound, spread=bound.spread + room / bound.factor)
        # A value below the reference's own rounding is zero, unless that rounding is itself large.
        share = FLOAT64_ROUNDOFF / (expectation.roundoff(index) * expectation.slack)
        counted = not self.sample.variant or self.task.ledger.is_open(self.subject(index))
        zero = (share, 1e-9 * expectation.natural_size(index)) if counted else None
        proof = within(actual, value, bound, dtype, excuses, zero)
        proof.allowances |= expectation.widened_by(index)
        if proof.margin * expectation.headroom > 1:
            headroom = (
                (allowances.HARD_VALUES, expectation.policy.extreme),
                (allowances.OTHER_SIZES, expectation.policy.resized),
            )
            proof.allowances.update(allowance.name for allowance, given in headroom if given)
        return proof

    def _undefined(self, index: int, actual: Array) -> Array | None:
        """In the outputs for the user's own inputs, even NaN must be in the right places."""
        lenient = index >= self.expectation.output_count or self.sample.variant
        undefined = self.expectation.undefined(index) if lenient else None
        if undefined is None or (behind := self.expectation.behind_overflow(index)) is None:
            return undefined
        # An infinite result makes a gradient infinite, NaN or zero. Any other value must be the right one.
        return remaining(undefined & ~(behind & np.isfinite(widen(actual)) & (widen(actual) != 0)))

    def _settled(self, index: int, actual: Array, wrong: Array | None) -> Array:
        """The elements that another rule than the bound has let through."""
        expectation, undefined = self.expectation, self._undefined(index, actual)
        settled = ~(np.abs(actual * 1.0 - expectation.values[index]) <= expectation.bound(index))
        settled = settled if wrong is None else settled & ~wrong
        return as_array(settled if undefined is None else settled | undefined)

    def _is_gross(self, index: int, actual: Array, wrong: Array) -> bool:
        errors = np.abs(widen(actual) * 1.0 - self.expectation.values[index])
        gross = wrong & ~(errors <= _GROSS * self.expectation.bound(index))
        return int(np.count_nonzero(gross)) >= _MANY_WRONG

    def _sample_counts(self) -> tuple[int, ...]:
        return _AS_NEEDED if self.sample.variant or _is_large(self.expectation) else _FROM_TWO

    def subject(self, index: int) -> str:
        count = self.expectation.output_count
        if index < count:
            return output_name(index, count)
        return gradient_name(self.call, self.call.wrt[index - count])

    def objection(self, agreement: Agreement, check: str) -> Outcome | None:
        """The outcome if something is outside its bound."""
        if not agreement.wrong:
            return None
        expectation, mismatches, more = self.expectation, [], []
        for index, wrong in agreement.wrong.items():
            at = index - expectation.output_count
            kind, position = ("output", index) if at < 0 else ("gradient", self.call.wrt[at])
            tensors = widen(agreement.actual[index]), expectation.values[index], expectation.bound(index)
            mismatches.append(Mismatch(kind, position, self.subject(index), *tensors, wrong))
            if at >= 0 and self.seen.gradients and self.seen.gradients[at] is None:
                more.append(f"no gradient reached {self.call.names[position]} at all")
        return verdicts.wrong_values(self.asked_as(check), mismatches, more[:1])

    def proofs(self, agreement: Agreement) -> dict[str, ErrorStats]:
        return {self.subject(index): proof for index, proof in agreement.proofs.items()}


def _is_large(expectation: Expectation) -> bool:
    return any(value.size >= _MANY_ELEMENTS for value in expectation.values)


def _pullback(oracle: Oracle, call: Call, arrays: Sequence[Array], cotangents: Arrays) -> Sequence[Array]:
    """With a forward of its own, so that the reference's intermediate results need not be kept."""
    return oracle.evaluate(call, arrays).pullback(cotangents)


def _kind(array: Array) -> str:
    return {"b": "a boolean", "i": "an integer", "u": "an integer", "c": "a complex"}.get(
        array.dtype.kind, "a floating"
    ) + " one"


def _same_device(found: str, wanted: str) -> bool:
    (kind, _, index), (wanted_kind, _, wanted_index) = found.partition(":"), wanted.partition(":")
    return kind == wanted_kind and (index == wanted_index or not index or not wanted_index)
