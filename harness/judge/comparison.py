"""One call on both sides: what the implementation gave, beside what the oracle expects."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from harness.backends.protocol import Arrays
from harness.judge import verdicts
from harness.judge.agreement import Agreement
from harness.judge.expectation import Expectation, any_large
from harness.judge.observing import Observation, draw_cotangents, gradient_name, output_name
from harness.judge.reference_run import ReferenceRun
from harness.judge.symmetry import on_symmetric_matrices
from harness.judge.task import Task
from harness.model import allowances
from harness.model.call import Call
from harness.model.dtypes import Array, dtype_of, widen
from harness.model.errors import Refusal
from harness.model.finding import Mismatch, Policy, Sample
from harness.model.result import Outcome
from harness.oracles.protocol import Evaluation

Value = TypeVar("Value")
# From this many bytes in one tensor on, the example's graph is not kept for a second backward.
_MANY_BYTES = 1 << 23
# A sum kept in half precision stalls from about this many terms on, unless random signs keep it small.
_LONG_SUM = 256
# With this share of random signs a sum still grows, so one cotangent shows that and a lost sign too.
_FEW_SIGNS = 0.25


class Comparison:
    def __init__(self, task: Task, sample: Sample, seen: Observation | None = None) -> None:
        """Runs the reference, which may raise Refusal, and then the implementation, unless `seen` has."""
        self.task, self.sample, self.call, self.oracle = task, sample, sample.call, task.oracle
        self.arrays = [widen(array) for array in self.call.arrays]
        self._memo: dict[Callable[..., Any], Any] = {}
        try:
            self.evaluation = self.oracle.evaluate(self.call, self.arrays)
        except Refusal:
            # With no reference the oracle is fn in float64. If fn raises as it is too, that is its error.
            if self.oracle.independent or (seen := seen or Observation(task, self.call)).run:
                raise
            self.evaluation = Evaluation([], lambda _: [])
        self.seen = seen or Observation(task, self.call)
        # Set if the forward raised, or gave something whose values cannot be compared.
        self.broken = self._forward_problem()
        self.overwritten_by_forward: str | None = None
        if seen is None and not self.broken:
            self._run_backward()
        if self.seen.cotangents is not sample.cotangents:
            self.sample = replace(sample, cotangents=self.seen.cotangents)

    def _run_backward(self) -> None:
        seen, sample, seed = self.seen, self.sample, self.task.settings.seed
        self.overwritten_by_forward = seen.overwritten()
        if self.differentiable:
            tracked = self.evaluation.tracked
            signed = _FEW_SIGNS if self.has_one_cotangent and self.may_stall else sample.policy.signed
            seen.pull(sample.cotangents or draw_cotangents(seen.outputs, tracked, seed, signed))
        if not sample.variant and any(array.nbytes >= _MANY_BYTES for array in (*self.arrays, *seen.outputs)):
            seen.let_go()

    @property
    def may_stall(self) -> bool:
        half = any(dtype_of(tensor).half for tensor in (*self.seen.outputs, *self.call.arrays))
        return half and any(output.size >= _LONG_SUM for output in self.seen.outputs)

    @property
    def has_one_cotangent(self) -> bool:
        """Whether it is an example too large for another backward of the reference, unless in doubt."""
        return not self.sample.variant and any_large([*self.arrays, *self.seen.outputs])

    def once(self, compute: Callable[["Comparison"], Value]) -> Value:
        """`compute(self)`, kept for the other checks that need it."""
        if compute not in self._memo:
            self._memo[compute] = compute(self)
        return self._memo[compute]  # type: ignore[no-any-return]

    def take(self, compute: Callable[["Comparison"], Value]) -> Value:
        """As `once`, for the last that needs it."""
        self.once(compute)
        return self._memo.pop(compute)  # type: ignore[no-any-return]

    @property
    def agreements(self) -> list[Agreement]:
        """The comparisons made so far."""
        return [kept for kept in self._memo.values() if isinstance(kept, Agreement)]

    @property
    def allowances(self) -> list[str]:
        every = (stats for agreement in self.agreements for stats in agreement.stats.values())
        return sorted({name for stats in every for name in stats.allowances})

    def asked_as(self, check: str) -> Sample:
        """The sample for a finding: the example's belongs to whichever check is asking."""
        return self.sample if self.sample.variant else replace(self.sample, check=check)

    def with_cotangents(self, cotangents: Arrays) -> "Comparison":
        """The same call with another backward, after a forward of its own."""
        seen = Observation(self.task, self.call)
        if seen.error is None:
            seen.pull(cotangents)
        sample = replace(self.sample, cotangents=cotangents)
        # A function that is its own reference may have overwritten what it saved for its backward.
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

    @property
    def differentiable(self) -> bool:
        tracked = self.evaluation.tracked
        floating = (output.dtype.kind in "fc" for output in self.evaluation.outputs)
        carries_gradient = any(floating if tracked is None else tracked)
        return bool(self.call.wrt) and self.task.wants_gradients and carries_gradient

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
            self.evaluation = self.oracle.evaluate(self.call, self.arrays)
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
        wanted_devices = self.oracle.output_devices(self.call, expected)
        for index, (device, wanted_device) in enumerate(zip(devices, wanted_devices)):
            if device and not _same_device(device, wanted_device):
                return f"{output_name(index, len(actual))} is on {device}, not {wanted_device}"
        return None

    def backward_problem(self) -> Outcome | None:
        """Set if the backward raised, or gave something whose values cannot be compared."""
        if self.seen.error is not None:
            return verdicts.raised(self.task.backend, self.asked_as("gradient"), self.seen.error, "backward")
        problem = _wrong_form_of_gradients(self.seen.call, self.seen.gradients or [])
        return None if problem is None else verdicts.failure(self.asked_as("gradient"), problem)

    @cached_property
    def expectation(self) -> Expectation:
        dtypes = [dtype_of(output) for output in self.seen.outputs]
        cotangents = None if self.seen.gradients is None else self.seen.cotangents
        policy = self.sample.policy if self.sample.variant else Policy()
        # Integers that NumPy makes into floats are rounded on the way, which the noise does not imitate.
        if not any(array.dtype.kind in "fc" for array in self.arrays):
            policy = replace(policy, extreme=True)
        reference = ReferenceRun(self.oracle, self.call, self.arrays, self.evaluation, dtypes, cotangents)
        expectation = Expectation(reference, self.task.settings, policy)
        if expectation.is_large:
            self.evaluation = self.evaluation.without_graph(self.oracle, self.call, self.arrays)
        return expectation

    def compare_outputs(self) -> Agreement:
        waives, outputs = self.task.settings.waives, enumerate(self.seen.outputs)
        actual = {index: output for index, output in outputs if not waives(self.subject(index))}
        return Agreement(self.task, self.sample, self.expectation, actual, self.subject)

    def compare_gradients(self) -> Agreement:
        values, first = self.expectation.values, self.expectation.output_count
        actual = {
            index: np.zeros_like(values[index]) if gradient is None else gradient
            for index, gradient in enumerate(self.seen.gradients or (), first)
        }
        agreement = Agreement(self.task, self.sample, self.expectation, actual, self.subject)
        mirrored: dict[int, Array] = {}
        for index in agreement.wrong if allowances.SYMMETRIC else ():
            tensors = actual[index], values[index]
            part = on_symmetric_matrices(self.task, self.call, self.call.wrt[index - first], *tensors)
            mirrored |= {} if part is None else {index: part}
        if mirrored:
            agreement = Agreement(self.task, self.sample, self.expectation, actual | mirrored, self.subject)
            for index in mirrored:
                agreement.stats[index].allowances.add(allowances.SYMMETRIC.name)
        return agreement

    def subject(self, index: int) -> str:
        count = self.expectation.output_count
        if index < count:
            return output_name(index, count)
        return gradient_name(self.call, self.call.wrt[index - count])

    def mismatch(self, index: int, actual: Array, expected: Array, bound: Array, wrong: Array) -> Mismatch:
        at = index - self.expectation.output_count
        kind, position = ("output", index) if at < 0 else ("gradient", self.call.wrt[at])
        return Mismatch(kind, position, self.subject(index), actual, expected, bound, wrong)

    def failure(self, agreement: Agreement, check: str) -> Outcome | None:
        """The outcome if something is outside its bound."""
        if not agreement.wrong:
            return None
        expectation, mismatches, more = self.expectation, [], []
        for index, wrong in agreement.wrong.items():
            tensors = widen(agreement.actual[index]), expectation.values[index], expectation.bound(index)
            mismatches.append(self.mismatch(index, *tensors, wrong))
            at = index - expectation.output_count
            if at >= 0 and self.seen.gradients and self.seen.gradients[at] is None:
                more.append(f"no gradient reached {self.call.names[self.call.wrt[at]]} at all")
        return verdicts.wrong_values(self.asked_as(check), mismatches, more[:1])


def _wrong_form_of_gradients(call: Call, gradients: Arrays) -> str | None:
    if len(gradients) != len(call.wrt):
        return f"there are {len(gradients)} gradients, not {len(call.wrt)}"
    for index, got in zip(call.wrt, gradients):
        wanted = call.arrays[index]
        if got is not None and (got.shape != wanted.shape or got.dtype != wanted.dtype):
            found, due = (f"{array.dtype} of shape {array.shape}" for array in (got, wanted))
            return f"{gradient_name(call, index)} is {found}, not {due}"
    return None


def _kind(array: Array) -> str:
    kinds = {"b": "a boolean", "i": "an integer", "u": "an integer", "c": "a complex"}
    return f"{kinds.get(array.dtype.kind, 'a floating')} one"


def _same_device(found: str, wanted: str) -> bool:
    (kind, _, index), (wanted_kind, _, wanted_index) = found.partition(":"), wanted.partition(":")
    return kind == wanted_kind and (index == wanted_index or not index or not wanted_index)
