"""Variants of the example. They are our idea: an exception on one is a refusal, and a wrong number fails."""

from collections.abc import Callable

from harness.checks import gradcheck, verdicts
from harness.checks.dimensions import cut_down
from harness.checks.observing import Observation
from harness.checks.task import Task
from harness.checks.trial import ReferenceRefuses, Trial
from harness.model.finding import Probe
from harness.model.result import Outcome

# Most variants run on a copy whose tensors have at most this many elements.
HANDY_SIZE = 4096


def judge(trial: Trial, differences: bool = True) -> Outcome:
    """Outputs and gradients in one verdict. A weak pass is still a pass here."""
    if trial.broken:
        return trial.broken
    task = trial.task
    objection = (
        None
        if "output" in task.settings.skip
        else trial.objection(trial.once(Trial.compare_outputs), "output")
    )
    if objection is None and trial.seen.cotangents is not None:
        objection = trial.backward_problem() or trial.objection(
            trial.once(Trial.compare_gradients), "gradient"
        )
        if objection is None and differences and task.needs_differences:
            confirmation = trial.once(gradcheck.confirm).outcome
            objection = confirmation if confirmation.status == "failed" else None
    return objection or Outcome("passed")


def ask(task: Task, probe: Probe, signed: bool = True) -> Outcome:
    """The verdict on a variant with values of its own."""
    try:
        trial = Trial(task, probe, signed=signed)
        outcome = judge(trial)
    except ReferenceRefuses as refusal:
        return Outcome("skipped", f"the reference refuses it: {refusal}")
    watched = "state" in task.settings.checks and "mutation" not in task.settings.skip
    if watched and outcome.status == "passed" and (victim := trial.seen.overwritten()):
        return verdicts.failure(trial.probe, f"{victim} was overwritten")
    return outcome


def observe(task: Task, probe: Probe) -> Observation:
    seen = Observation(task, probe.call)
    wanted = seen.error is None and probe.call.wrt
    return seen.pull(probe.cotangents) if wanted and probe.cotangents is not None else seen


def ask_again(base: Trial, probe: Probe, seen: Observation | None = None) -> Outcome:
    """The verdict on another run of the values of `base`."""
    seen = seen or observe(base.task, probe)
    if seen.repeats(base.seen) and base.once(is_sound):
        return Outcome("passed")
    try:
        return judge(base.judging(probe, seen), differences=seen.call.wrt != base.call.wrt)
    except ReferenceRefuses as refusal:
        return Outcome("skipped", f"the reference refuses it: {refusal}")


def is_sound(trial: Trial) -> bool:
    return judge(trial, differences=False).status == "passed"


def handy(example: Trial) -> Trial:
    """The example or, if that is large, a cut-down copy on which both sides agree."""
    return smaller(example, HANDY_SIZE)


def smaller(example: Trial, limit: int) -> Trial:
    task = example.task
    call = example.call if "shapes" in task.settings.skip else cut_down(task.oracle, example.call, limit)
    if call is example.call:
        return example
    try:
        trial = Trial(task, Probe(example.probe.check, call))
        return trial if trial.once(is_sound) else example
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

    def ask(self, probe: Probe, question: Callable[[Probe], Outcome]) -> str | None:
        """The variant's status, or None if it was not asked."""
        if not self.wants(probe.variant):
            return None
        outcome = question(probe)
        self.add(f"{probe.variant} ({probe.detail})" if probe.detail else probe.variant, outcome)
        return outcome.status

    def add(self, label: str, outcome: Outcome) -> None:
        total = self._outcome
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
