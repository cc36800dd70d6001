"""One call on both sides: what the implementation gave, beside what the oracle expects."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from harness.backends.protocol import Arrays
from harness.judge import verdicts
from harness.judge.bounds import FLOAT64_ROUNDOFF, Precision, magnitudes
from harness.judge.elements import Proof, outside, proof, remaining
from harness.judge.expectation import Expectation
from harness.judge.nearby import judge_nearby
from harness.judge.observing import Observation, draw_cotangents, output_name
from harness.judge.task import Task
from harness.model.dtypes import Array, dtype_of, widen
from harness.model.errors import one_line
from harness.model.finding import Mismatch, Sample
from harness.model.result import Outcome
from harness.model.settings import PRECISIONS
from harness.oracles.protocol import Evaluation

Value = TypeVar("Value")
# Counts of noisy runs of the reference. More are spent only while the agreement fails.
_EXAMPLE_SAMPLES, _VARIANT_SAMPLES = (2, 6, 16), (0, 1, 4, 16)
# From this many elements on, a run is dear, and one gives the mean error well.
_MANY_ELEMENTS = 1 << 18
# Variants whose values are made up to be hard, and get a wider bound.
EXTREME_VARIANTS = frozenset(
    {"small", "scaled", "large", "shifted", "masked", "zero-row", "aliased", "stride-0"}
)
# Errors grow with size inside kernels that the noise cannot enter, and a fault of size is gross.
_HEADROOM_AT_OTHER_SIZES = 3.0


class ReferenceRefuses(Exception):
    """The oracle raised on this call."""


@dataclass(frozen=True)
class Agreement:
    """By position among the expectation's values."""

    actual: dict[int, Array]
    wrong: dict[int, Array]
    # More ties than sampling could cover.
    undecided: bool = False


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
        if self.seen.cotangents is not sample.cotangents:
            self.sample = replace(sample, cotangents=self.seen.cotangents)

    def once(self, compute: Callable[["Comparison"], Value]) -> Value:
        """`compute(self)`, kept for the other checks that need it."""
        if compute not in self._memo:
            self._memo[compute] = compute(self)
        return self._memo[compute]  # type: ignore[no-any-return]

    def asked_as(self, check: str) -> Sample:
        """The sample for a finding: the example's belongs to whichever check is asking."""
        return self.sample if self.sample.variant else replace(self.sample, check=check)

    def with_cotangents(self, cotangents: Arrays) -> "Comparison":
        """The same call with another backward, after a forward of its own."""
        seen = Observation(self.task, self.call)
        if seen.error is None:
            seen.pull(cotangents)
        return Comparison(self.task, replace(self.sample, cotangents=cotangents), seen)

    def judging(self, sample: Sample, seen: Observation) -> "Comparison":
        """Another observation of the same values, which can reuse this comparison's expectation."""
        if self.oracle.follows or seen.call.wrt != self.call.wrt or self.broken:
            return Comparison(self.task, sample, seen)
        other = copy.copy(self)
        other.sample, other.seen, other._memo = sample, seen, {}
        other.broken, other.overwritten_by_forward = other._forward_problem(), None
        other.expectation = self.expectation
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
        if problem is None and self.oracle.follows:
            try:
                self.oracle = self.oracle.following(self.call, self.arrays, list(map(widen, seen.outputs)))
            except AssertionError as error:
                return verdicts.failure(self.asked_as("output"), "the output is wrong", lines=[str(error)])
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
        settings, oracle = self.task.settings, self.oracle
        dtypes = [dtype_of(output) for output in self.seen.outputs]
        declared = max(PRECISIONS.get(settings.precision or "", 0.0), oracle.allowed_roundoff)
        precision = Precision.working_in(
            [*map(dtype_of, self.call.arrays), *dtypes], declared, settings.slack
        )
        if self.sample.check == "shapes":
            precision = replace(precision, headroom=_HEADROOM_AT_OTHER_SIZES)
        cotangents = None if self.seen.gradients is None else self.seen.cotangents
        # Integers that become floats are rounded on the way, which the noise does not imitate.
        integers = not any(array.dtype.kind in "fc" for array in self.arrays)
        extreme = self.sample.variant in EXTREME_VARIANTS or integers
        arguments = oracle, self.call, self.arrays, self.evaluation, dtypes, cotangents, precision, extreme
        return self._asking(Expectation, *arguments)

    def compare_outputs(self) -> Agreement:
        return self._compare(dict(enumerate(map(widen, self.seen.outputs))), gradients=False)

    def compare_gradients(self) -> Agreement:
        values, first = self.expectation.values, self.expectation.output_count
        actual = {
            index: np.zeros_like(values[index]) if gradient is None else widen(gradient)
            for index, gradient in enumerate(self.seen.gradients or (), first)
        }
        return self._compare(actual, gradients=True)

    def _compare(self, actual: dict[int, Array], gradients: bool) -> Agreement:
        expectation, pending = self.expectation, list(actual)
        excused: dict[int, Array] = {}
        exact = not gradients and all(expectation.is_exact(index) for index in actual)
        for count in (0,) if exact else self._sample_counts():
            expectation.refine(count)
            wrong = {}
            for index in pending:
                value, dtype = expectation.values[index], expectation.dtypes[index]
                mask = outside(actual[index], value, expectation.bound(index), dtype)
                if mask is not None and dtype.inexact and (gradients or self.sample.variant):
                    undefined = (
                        expectation.undefined_gradients if gradients else expectation.undefined_outputs
                    )
                    excused[index] = undefined(index)
                    mask = remaining(mask & ~excused[index])
                if mask is not None:
                    wrong[index] = mask
            if not (pending := list(wrong)):
                return Agreement(actual, {})
        may_tie = self.oracle.indices_may_tie and all(actual[index].dtype.kind == "i" for index in wrong)
        if self.oracle.exact and not (gradients or may_tie):
            return Agreement(actual, wrong)
        judged = actual if gradients else {index: actual[index] for index in wrong}
        if gradients:
            excused = {index: expectation.undefined_gradients(index) for index in actual}
        outside_hull, undecided = judge_nearby(expectation, judged, excused, move_inputs=gradients or may_tie)
        # Tied elements leave the hull together. Those that also differ from the reference show it best.
        both = {at: remaining(mask & wrong[at]) for at, mask in outside_hull.items() if at in wrong}
        shown = {at: mask for at, mask in both.items() if mask is not None}
        return Agreement(actual, shown or outside_hull, undecided)

    def _sample_counts(self) -> tuple[int, ...]:
        if self.sample.variant:
            return _VARIANT_SAMPLES
        large = max((value.size for value in self.expectation.values), default=0) >= _MANY_ELEMENTS
        return (1, *_EXAMPLE_SAMPLES) if large else _EXAMPLE_SAMPLES

    def subject(self, index: int) -> str:
        count = self.expectation.output_count
        if index < count:
            return output_name(index, count)
        return f"the gradient to {self.call.names[self.call.wrt[index - count]]}"

    def objection(self, agreement: Agreement, check: str) -> Outcome | None:
        """The outcome if something is outside its bound."""
        if not agreement.wrong:
            return None
        if agreement.undecided:
            return Outcome("inconclusive", "there are too many ties to tell whether this is a subgradient")
        expectation, mismatches, more = self.expectation, [], []
        for index, wrong in agreement.wrong.items():
            at = index - expectation.output_count
            kind, position = ("output", index) if at < 0 else ("gradient", self.call.wrt[at])
            tensors = agreement.actual[index], expectation.values[index], expectation.bound(index)
            mismatches.append(Mismatch(kind, position, self.subject(index), *tensors, wrong))
            if at >= 0 and self.seen.gradients and self.seen.gradients[at] is None:
                more.append(f"no gradient reached {self.call.names[position]} at all")
        return verdicts.wrong_values(self.asked_as(check), mismatches, more[:1])

    def proofs(self, agreement: Agreement) -> dict[str, Proof]:
        return {self.subject(index): self._proof(index, actual) for index, actual in agreement.actual.items()}

    def _proof(self, index: int, actual: Array) -> Proof:
        expectation = self.expectation
        value, precision = expectation.values[index], expectation.precision
        if expectation.is_exact(index):
            return Proof(sensitivity=0.0, nonzero=int(np.count_nonzero(value)))
        # A value below the reference's own rounding is zero, unless that rounding is itself large.
        share = FLOAT64_ROUNDOFF / (precision.roundoff * precision.slack)
        zero = np.minimum(expectation.bound(index) * share, 1e-9 * expectation.natural_size(index))
        zero += expectation.dtypes[index].underflow
        return proof(actual, value, magnitudes(value), expectation.bound(index), zero)


def _kind(array: Array) -> str:
    return {"b": "a boolean", "i": "an integer", "u": "an integer", "c": "a complex"}.get(
        array.dtype.kind, "a floating"
    ) + " one"


def _same_device(found: str, wanted: str) -> bool:
    (kind, _, index), (wanted_kind, _, wanted_index) = found.partition(":"), wanted.partition(":")
    return kind == wanted_kind and (index == wanted_index or not index or not wanted_index)
