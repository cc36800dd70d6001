"""Asking one check's variants in turn, and summing them up in one Outcome."""

import time
from collections.abc import Callable
from dataclasses import replace

from harness.judge.crash_context import watched
from harness.judge.task import Task
from harness.model.finding import Sample
from harness.model.result import Outcome
from harness.variants import progress

# Once this many of a check's variants have failed, the rest are not tried.
_MOST_FAILURES = 4


class Tally:
    """The first failure is the one reported, so variants come with the most ordinary first."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._passed = 0
        self._failed: list[str] = []
        # For a user's function the other variants still run, to find all that a waiver must name.
        self._most_failures = _MOST_FAILURES if task.treatment.is_interactive else 1
        self._outcome = Outcome("skipped")

    @property
    def failed(self) -> bool:
        return bool(self._failed)

    def wants(self, variant: str) -> bool:
        if variant in self._task.settings.skip:
            self.leave_out(variant, "it is waived")
        elif time.monotonic() > self._task.deadline:
            self.leave_out(variant, "the budget is spent")
        else:
            return variant not in self._failed and len(self._failed) < self._most_failures
        return False

    def leave_out(self, variant: str, why: str) -> None:
        self._outcome.not_checked.setdefault(variant, why)

    def presume_failed(self, variant: str) -> None:
        """For a costly variant, after another has failed: the waiver names it untried."""
        self._failed.append(variant)
        self.leave_out(variant, "it is costly, and another variant has failed")

    def ask(self, sample: Sample, question: Callable[[Sample], Outcome]) -> str | None:
        """The variant's status, or None if it was not asked."""
        if not self.wants(sample.variant):
            return None
        outcome = self.asking(sample, question)
        self.add(f"{sample.variant} ({sample.detail})" if sample.detail else sample.variant, outcome)
        return outcome.status

    def asking(self, sample: Sample, question: Callable[[Sample], Outcome]) -> Outcome:
        """The answer, for the caller to `add`."""
        progress.show(self._task, f"{sample.check}, {sample.variant} {sample.detail}")
        try:
            return watched(self._task.backend, sample, question, sample)
        finally:
            progress.show(self._task, "")

    def add(self, label: str, outcome: Outcome) -> None:
        total = self._outcome
        total.allowances = sorted({*total.allowances, *outcome.allowances})
        if outcome.status == "failed":
            if not self._failed:
                total.status, total.message, total.finding = "failed", outcome.message, outcome.finding
                total.failure = outcome.failure
            self._failed.append(outcome.finding.sample.variant if outcome.finding else label)
        elif outcome.status == "passed":
            self._passed += 1
        elif outcome.excused:
            total.excused[label] = outcome.message
        else:
            (total.refused if outcome.status == "unsupported" else total.not_checked)[label] = outcome.message

    def outcome(self) -> Outcome:
        total = self._outcome
        if total.finding:
            whole = len(self._failed) >= self._most_failures
            waiver = [total.finding.sample.check] if whole else self._failed
            total.finding = replace(total.finding, waiver=tuple(waiver))
        if not self._failed:
            total.status = "passed" if self._passed else "unsupported" if total.refused else "skipped"
            spent = "the budget is spent" in total.not_checked.values()
            nothing = "the budget is spent" if spent else "no variant applies"
            total.message = "" if self._passed else "every variant was refused" if total.refused else nothing
        return total
