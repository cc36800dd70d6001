"""Variants of the example. They are our idea: an exception on one is a refusal, and a wrong number fails."""

from collections.abc import Callable

from harness.inputs.dimensions import cut_down
from harness.judge import verdicts
from harness.judge.comparison import Comparison, ReferenceRefuses
from harness.judge.confirmation import confirm
from harness.judge.observing import Observation
from harness.judge.task import Task
from harness.model.finding import Sample
from harness.model.result import Outcome

# Most variants run on a copy whose tensors have at most this many elements.
REDUCED_SIZE = 4096


def judge(comparison: Comparison, differences: bool = True) -> Outcome:
    """Outputs and gradients in one verdict. A weak pass is still a pass here."""
    if comparison.broken:
        return comparison.broken
    task = comparison.task
    objection = (
        None
        if "output" in task.settings.skip
        else comparison.objection(comparison.once(Comparison.compare_outputs), "output")
    )
    if objection is None and comparison.seen.cotangents is not None:
        objection = comparison.backward_problem() or comparison.objection(
            comparison.once(Comparison.compare_gradients), "gradient"
        )
        if objection is None and differences and task.needs_differences:
            confirmation = comparison.once(confirm).outcome
            objection = confirmation if confirmation.status == "failed" else None
    return objection or Outcome("passed")


def ask(task: Task, sample: Sample, signed: bool = True) -> Outcome:
    """The verdict on a variant with values of its own."""
    try:
        comparison = Comparison(task, sample, signed=signed)
        outcome = judge(comparison)
    except ReferenceRefuses as refusal:
        return Outcome("skipped", f"the reference refuses it: {refusal}")
    watched = "state" in task.settings.checks and "mutation" not in task.settings.skip
    if watched and outcome.status == "passed" and (victim := comparison.seen.overwritten()):
        return verdicts.failure(comparison.sample, f"{victim} was overwritten")
    return outcome


def observe(task: Task, sample: Sample) -> Observation:
    seen = Observation(task, sample.call)
    wanted = seen.error is None and sample.call.wrt
    return seen.pull(sample.cotangents) if wanted and sample.cotangents is not None else seen


def ask_again(base: Comparison, sample: Sample, seen: Observation | None = None) -> Outcome:
    """The verdict on another run of the values of `base`."""
    seen = seen or observe(base.task, sample)
    if seen.repeats(base.seen) and base.once(is_sound):
        return Outcome("passed")
    try:
        return judge(base.judging(sample, seen), differences=seen.call.wrt != base.call.wrt)
    except ReferenceRefuses as refusal:
        return Outcome("skipped", f"the reference refuses it: {refusal}")


def is_sound(comparison: Comparison) -> bool:
    return judge(comparison, differences=False).status == "passed"


def reduced(example: Comparison) -> Comparison:
    """The example or, if that is large, a cut-down copy on which both sides agree."""
    return smaller(example, REDUCED_SIZE)


def smaller(example: Comparison, limit: int) -> Comparison:
    task = example.task
    call = example.call if "shapes" in task.settings.skip else cut_down(task.oracle, example.call, limit)
    if call is example.call:
        return example
    try:
        comparison = Comparison(task, Sample(example.sample.check, call))
        return comparison if comparison.once(is_sound) else example
    except ReferenceRefuses:
        return example


class Tally:
    """Asks variants until one fails, and sums them up in one Outcome."""

    def __init__(self, task: Task) -> None:
        self._waived = task.settings.skip
        self._passed = 0
        self._outcome = Outcome("skipped")

    @property
    def failed(self) -> bool:
        return self._outcome.status == "failed"

    def wants(self, variant: str) -> bool:
        if variant in self._waived:
            self.leave_out(variant, "it is waived")
        return not self.failed and variant not in self._waived

    def leave_out(self, variant: str, why: str) -> None:
        self._outcome.not_checked.setdefault(variant, why)

    def ask(self, sample: Sample, question: Callable[[Sample], Outcome]) -> str | None:
        """The variant's status, or None if it was not asked."""
        if not self.wants(sample.variant):
            return None
        outcome = question(sample)
        self.add(f"{sample.variant} ({sample.detail})" if sample.detail else sample.variant, outcome)
        return outcome.status

    def add(self, label: str, outcome: Outcome) -> None:
        total = self._outcome
        total.allowances = sorted({*total.allowances, *outcome.allowances})
        if outcome.status == "failed":
            total.status, total.message, total.finding = "failed", outcome.message, outcome.finding
        elif outcome.status == "passed":
            self._passed += 1
        else:
            (total.refused if outcome.status == "unsupported" else total.not_checked)[label] = outcome.message

    def outcome(self) -> Outcome:
        total = self._outcome
        if not self.failed:
            total.status = "passed" if self._passed else "unsupported" if total.refused else "skipped"
            total.message = (
                "" if self._passed else "every variant was refused" if total.refused else "no variant applies"
            )
        return total
