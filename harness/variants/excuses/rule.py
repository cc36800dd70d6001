"""What an excuse is, and the one place where one lets a failure through."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from harness.judge.task import Task
from harness.model.allowances import Allowance
from harness.model.finding import Finding
from harness.model.result import Outcome

Rule = Callable[[Task, Finding], str | None]


@dataclass
class Excuse:
    allowance: Allowance
    reason: Rule


def excuse(allowance: Allowance) -> Callable[[Rule], Excuse]:
    return lambda rule: Excuse(allowance, rule)


def excused(task: Task, outcome: Outcome, excuses: Sequence[Excuse]) -> Outcome:
    """The outcome, unless it is a failure to which one of the excuses applies."""
    for rule in excuses:
        if outcome.finding and rule.allowance and (why := rule.reason(task, outcome.finding)):
            return as_excused(outcome, rule.allowance, why)
    return outcome


def as_excused(outcome: Outcome, allowance: Allowance, why: str) -> Outcome:
    assert outcome.finding is not None
    message, variant = f"{allowance.name}: {why}: {outcome.headline}", outcome.finding.sample.variant
    return Outcome("skipped", message, excused={variant: message}, allowances=[allowance.name])


def when(condition: object, why: str) -> str | None:
    return why if condition else None
