"""The one loop over variants: it runs their trials, and sums them up in the check's Outcome."""

import time
from dataclasses import replace

from harness.engine import progress
from harness.judge import verdicts
from harness.judge.crash_context import watched
from harness.judge.task import Task
from harness.model.finding import Sample
from harness.model.result import Outcome, Reason
from harness.variants.generic import as_initialised, generic
from harness.variants.grouping import names_of
from harness.variants.variant import LeftOut, Trial, Trials, Variant

# Once this many of a check's variants have failed, the rest are not tried.
_MOST_FAILURES = 4


class VariantLoop:
    def __init__(self, task: Task, check: str) -> None:
        self._task, self._check = task, check
        self._failed: list[str] = []
        # For a user's function the other variants still run, to find all that a waiver must name.
        self._most_failures = _MOST_FAILURES if task.treatment.is_interactive else 1
        self._total = Outcome("skipped", "no variant applies")

    def wants(self, variant: Variant) -> bool:
        if variant.name in self._task.settings.skip:
            self._total.not_checked[variant.name] = Reason.WAIVED.value
        elif time.monotonic() > self._task.deadline:
            self._total.not_checked[variant.name] = Reason.BUDGET_SPENT.value
        else:
            return variant.name not in self._failed and len(self._failed) < self._most_failures
        return False

    def run(self, variant: Variant, trials: Trials) -> None:
        """Up to the variant's first failure. Ask `wants` before making the trials, which takes time too."""
        for trial in trials:
            if isinstance(trial, LeftOut):
                label, why = trial
                self._add(label, why if isinstance(why, Outcome) else Outcome("skipped", str(why)))
            elif trial.call is not None:
                self._try(variant, trial)
            if not self.wants(variant):
                break

    def _try(self, variant: Variant, trial: Trial) -> None:
        assert trial.call is not None
        # After a failure, the others only add names to its waiver.
        task, name = replace(self._task, is_rerun=True) if self._failed else self._task, variant.name
        if self._failed and trial.is_costly():
            # The waiver names it untried.
            self._failed.append(name)
            return self._add(name, Outcome("skipped", "it is costly, and another variant has failed"))
        if trial.policy or trial.rerun:
            policy, rerun = trial.policy or variant.policy, trial.rerun or variant.rerun
            variant = replace(variant, policy=policy, rerun=rerun)
        sample = Sample(self._check, trial.call, trial.cotangents, name, trial.detail, variant.policy)
        with progress.shown(task, f"{self._check}, {name} {trial.detail}"):
            outcome = watched(task.backend, sample, variant.verdict, task, sample, trial.base)
            if outcome.finding and variant.start is generic and task.context.initial_values:
                outcome = _nearest_the_example(task, variant, sample, outcome)
        trial.outcome, label = outcome, trial.detail if outcome.excused else trial.label or trial.detail
        if outcome.excused or not (trial.label and outcome.status == "skipped"):
            self._add(f"{name} ({label})" if label else name, outcome)
        if outcome.status == "failed":
            self._failed.append(name)
            task.context.failed_variants.add(name)

    def _add(self, label: str, outcome: Outcome) -> None:
        total = self._total
        total.allowances = sorted({*total.allowances, *outcome.allowances})
        if outcome.status in ("failed", "passed"):
            if total.status != "failed":
                total.status, total.failure, total.finding = outcome.status, outcome.failure, outcome.finding
                total.message = outcome.message if outcome.status == "failed" else ""
        elif outcome.excused:
            total.excused[label] = outcome.message
        else:
            (total.refused if outcome.status == "unsupported" else total.not_checked)[label] = outcome.message

    def outcome(self) -> Outcome:
        total = self._total
        if total.finding:
            whole = len(self._failed) >= self._most_failures
            total.finding = replace(total.finding, waiver=(self._check,) if whole else tuple(self._failed))
        elif total.status == "skipped" and total.refused:
            total.status, total.message = "unsupported", "every variant was refused"
        elif total.status == "skipped" and Reason.BUDGET_SPENT in total.not_checked.values():
            total.message = Reason.BUDGET_SPENT.value
        return total


def _nearest_the_example(task: Task, variant: Variant, sample: Sample, outcome: Outcome) -> Outcome:
    """The failure at the example's initial values or, if it needs others, one that says so."""
    assert outcome.finding is not None
    initial = replace(sample, call=as_initialised(task, sample.call))
    if (plain := watched(task.backend, initial, variant.verdict, task, initial)).finding:
        return plain
    names, failed = names_of(sample.call, list(task.context.initial_values)), outcome.finding.sample
    detail = ", and ".join(filter(None, [failed.detail, f"with other values for {names}"]))
    return verdicts.failed(replace(outcome.finding, sample=replace(failed, detail=detail)))
