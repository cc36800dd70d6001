"""Whether tensors agree with an Expectation: first by the bound, then by the rules that may excuse them."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from harness.judge.elements import ErrorStats, exactly, remaining, within
from harness.judge.expectation import Expectation
from harness.judge.nearby import judge_nearby
from harness.judge.other_algorithm import room_for_rounding
from harness.judge.own_errors import own_errors
from harness.judge.task import Task
from harness.model import allowances
from harness.model.dtypes import FLOAT32_ROUNDOFF, FLOAT64_ROUNDOFF, Array, as_array, widen
from harness.model.finding import Sample
from harness.oracles.rounding.precision import error_of

# Counts of noisy runs of the reference. More are spent only while some element is outside its bound.
_AS_NEEDED, _FROM_TWO = (0, 1, 2, 4, 16), (2, 6, 16)
# Stop sampling once 16 elements exceed 10 times their bound: more samples cannot save them.
_GROSS, _MANY_WRONG = 10.0, 16
# So does one element that exceeds this many times its bound, if no step has a kink.
_HOPELESS = 1000.0


class Agreement:
    """`actual` holds outputs or gradients. It and `stats` are by position among the expectation's values."""

    def __init__(
        self,
        task: Task,
        sample: Sample,
        expectation: Expectation,
        actual: dict[int, Array],
        subject: Callable[[int], str],
    ) -> None:
        self.actual, self._expectation, self._is_variant = actual, expectation, bool(sample.variant)
        self._is_rerun = task.is_rerun
        self.subjects = {index: subject(index) for index in actual}
        self.stats: dict[int, ErrorStats] = {}
        # How much a variant's pass proves is worked out only for a tensor that nothing has proved yet.
        self._counted = {at for at in actual if not sample.variant or task.ledger.is_open(self.subjects[at])}
        gross = self._by_the_bound(task)
        if self.wrong:
            self._by_the_other_rules(task, sample, gross)

    def _by_the_other_rules(self, task: Task, sample: Sample, gross: bool) -> None:
        expectation, actual, wrong = self._expectation, self.actual, self.wrong
        oracle, gradients = expectation.oracle, min(actual) >= expectation.output_count
        may_tie = oracle.indices_may_tie and all(actual[index].dtype == np.int64 for index in wrong)
        if oracle.exact and not (gradients or may_tie):
            return
        if not (gross and all(map(self._has_no_kink, wrong))):
            judged = list(actual if gradients else wrong)
            for roundoff in {expectation.roundoff(index) for index in wrong}:
                alike = [index for index in judged if expectation.roundoff(index) == roundoff]
                self._allow_for_kinks(alike, wrong, move_inputs=gradients or may_tie)
        if self.wrong:
            self._allow_for_another_algorithm(task, sample)

    @property
    def wrong(self) -> dict[int, Array]:
        return {index: stats.wrong for index, stats in self.stats.items() if stats.wrong is not None}

    @property
    def by_subject(self) -> dict[str, ErrorStats]:
        return {self.subjects[index]: stats for index, stats in self.stats.items()}

    def _by_the_bound(self, task: Task) -> bool:
        """Refine the bounds until all elements are within them. True if it gave up on a gross error."""
        expectation, pending = self._expectation, list(self.actual)
        counts = _AS_NEEDED if self._is_variant or self._is_rerun or expectation.is_large else _FROM_TWO
        for count in (0,) if all(map(expectation.is_exact, pending)) else counts:
            expectation.refine(count, pending)
            self.stats.update({index: self._measure(index) for index in pending})
            if expectation.own_errors is None and not all(map(expectation.is_exact, self.wrong)):
                known = expectation.own_errors = own_errors(task, expectation)
                self.stats.update({index: self._measure(index) for index in self.wrong if index in known})
            if not (pending := list(self.wrong)):
                break
            if self._gives_up(count, pending):
                return True
        return False

    def _gives_up(self, samples: int, wrong: list[int]) -> bool:
        """Whether more samples cannot save these tensors. A rerun needs less proof of that."""

        def most_beyond(bounds: float) -> int:
            return max(int(np.count_nonzero(self.stats[at].wrong & self._beyond(at, bounds))) for at in wrong)

        if self._is_rerun:
            return samples > 0 and most_beyond(_GROSS if samples >= 4 else _HOPELESS) > 0
        return samples >= 4 and (
            most_beyond(_GROSS) >= _MANY_WRONG
            or (all(map(self._has_no_kink, wrong)) and most_beyond(_HOPELESS) > 0)
        )

    def _has_no_kink(self, index: int) -> bool:
        """In half precision or at extreme values, even a smooth step may saturate, and so jump."""
        expectation = self._expectation
        if self._is_rerun:
            return not expectation.noisy_runs.has_kinks
        fine = expectation.noisy_runs.largest_error(expectation.roundoff(index)) <= error_of(FLOAT32_ROUNDOFF)
        return fine and not expectation.policy.extreme and expectation.is_smooth(index)

    def _allow_for_kinks(self, indices: list[int], wrong: dict[int, Array], move_inputs: bool) -> None:
        self._expectation.refine(4, indices)
        actual = {index: widen(self.actual[index]) for index in indices}
        settled = {index: self._settled(index, wrong.get(index)) for index in indices}
        nearby = judge_nearby(
            self._expectation, actual, settled, move_inputs=move_inputs, brief=self._is_rerun
        )
        # Tied elements leave the hull together. Those that also differ from the reference show it best.
        both = {at: remaining(mask & wrong[at]) for at, mask in nearby.wrong.items() if at in wrong}
        shown = {at: mask for at, mask in both.items() if mask is not None} or nearby.wrong
        for index in indices:
            stats = self.stats[index] = self._measure(index, nearby.room[index])
            stats.wrong = shown.get(index)
            stats.allowances |= nearby.allowances
            stats.excused += int(np.count_nonzero(nearby.unreached.get(index, 0)))

    def _allow_for_another_algorithm(self, task: Task, sample: Sample) -> None:
        rooms = room_for_rounding(task, sample, self._expectation, self.actual, self.wrong)
        for index, room in (rooms or {}).items():
            stats = self._measure(index, room)
            stats.allowances |= {allowances.OTHER_ALGORITHM.name, *self.stats[index].allowances}
            self.stats[index] = stats

    def _measure(self, index: int, room: Array | None = None) -> ErrorStats:
        """With `room`, another rule has judged the elements, and only the figures are wanted."""
        expectation, actual = self._expectation, self.actual[index]
        value, dtype, undefined = expectation.values[index], expectation.dtypes[index], self._undefined(index)
        if expectation.is_exact(index):
            return exactly(actual, value, dtype, undefined)
        bound = expectation.terms(index)
        if room is not None:
            bound = replace(bound, spread=bound.spread + room / bound.factor)
        # A value below the reference's own rounding is zero, unless that rounding is itself large.
        share = FLOAT64_ROUNDOFF / (expectation.roundoff(index) * expectation.slack)
        zero = (share, 1e-9 * expectation.natural_size(index)) if index in self._counted else None
        stats = within(actual, value, bound, dtype, undefined, zero, accepted=room is not None)
        stats.allowances |= expectation.widened_by(index)
        if stats.margin * expectation.headroom > 1:
            stats.allowances.update(allowance.name for allowance in expectation.headroom_by)
        return stats

    def _undefined(self, index: int) -> Array | None:
        """In the outputs for the user's own inputs, even NaN must be in the right places."""
        lenient = index >= self._expectation.output_count or self._is_variant
        undefined = self._expectation.undefined.mask(index) if lenient else None
        if undefined is None or (behind := self._expectation.undefined.behind_overflow(index)) is None:
            return undefined
        # An infinite result makes a gradient infinite, NaN or zero. Any other value must be the right one.
        actual = widen(self.actual[index])
        return remaining(undefined & ~(behind & np.isfinite(actual) & (actual != 0)))

    def _beyond(self, index: int, bounds: float) -> Array:
        errors = np.abs(widen(self.actual[index]) * 1.0 - self._expectation.values[index])
        return as_array(~(errors <= bounds * self._expectation.bound(index)))

    def _settled(self, index: int, wrong: Array | None) -> Array:
        """The elements that another rule than the bound has let through."""
        settled, undefined = self._beyond(index, 1), self._undefined(index)
        settled = settled if wrong is None else settled & ~wrong
        return as_array(settled if undefined is None else settled | undefined)
