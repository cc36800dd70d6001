"""From an entry to its verdict."""

import os
from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path

from harness import engine
from harness.backends import known_issues
from harness.backends.loading import implementation
from harness.backends.symptoms import failed_checks, symptoms_of
from harness.model.result import Result
from harness.model.settings import CHECKS_OF_EVERY_SEED, THOROUGH_SEEDS
from harness.reference import catalogue_ops
from harness.suite.entries import Entry
from harness.suite.hidden_failures import hidden_failures


class SelfJudging(ABC):
    """What a backend lists for an op if the item is no call of a kernel, such as a pair of task files."""

    @abstractmethod
    def judge(self, blank: Result) -> Result:
        """`blank` has the item's names. Raises UsageError if nothing can be judged."""


def task_for(entry: Entry, extra_seed: int = 0) -> engine.Task:
    settings = entry.target.settings
    if extra_seed:
        checks = settings.checks if settings.named else CHECKS_OF_EVERY_SEED
        settings = replace(settings, seed=settings.seed + extra_seed, checks=checks)
    task = engine.case_task(
        entry.case_set, entry.case, entry.dtype, entry.target.backend, entry.device, settings
    )
    return task if entry.label == entry.case else replace(task, id=entry.id)


def bare_result(entry: Entry, status: str, message: str) -> Result:
    """A verdict that no check gave."""
    names = entry.case_set.op.name, entry.case, entry.dtype, entry.target.backend.name, entry.device
    return Result(entry.id, *names, status, message=message)


def judge(entry: Entry, drafting: bool = False) -> tuple[Result, engine.Task | None]:
    """The verdict after known issues, and the task that gave it, if one ran."""
    op, target = entry.case_set.op.name, entry.target
    if problem := target.devices[entry.device]:
        return bare_result(entry, "skipped", problem), None
    if (fn := implementation(target.backend, op)) is None:
        why = f"{target.backend.name} has no {op}: name a backend that lists it, or define one in its file"
        return bare_result(entry, "unsupported", why), None
    if isinstance(fn, SelfJudging):
        return fn.judge(bare_result(entry, "skipped", "")), None
    issues = target.known.naming(op, entry.case, entry.dtype, entry.device)
    if fatal := next((issue for issue in issues if issue.crashes_in(target.settings.checks)), None):
        return bare_result(entry, "known", f"{fatal.label}\n  not run, because it crashes"), None
    task = task_for(entry)
    target.backend.seed(task.settings.seed, entry.device)
    result = engine.run(task)
    if target.level == "thorough" and not task.invalid and result.status in ("passed", "inconclusive"):
        result, task = _with_more_seeds(entry, result, task)
    _discount_empty(task, result)
    hidden = []
    if result.status == "failed":
        if drafting or any(issue.pins for issue in issues):
            hidden = list(hidden_failures(task, result))
        failures = [*failed_checks(result), *hidden]
        result.symptoms = [
            each for check, outcome in failures for each in symptoms_of(check, outcome, result)
        ]
    if issues:
        known_issues.apply(issues, result, hidden if any(issue.pins for issue in issues) else ())
    return result, task


def _discount_empty(task: engine.Task, result: Result) -> None:
    """Where there were no elements to compare, no error was measured."""
    outcomes = result.checks.values()
    if any(0 in each.shape for each in task.call.arrays) and all(
        each.sensitivity is None for each in outcomes
    ):
        for outcome in outcomes:
            outcome.margin = None


def _with_more_seeds(entry: Entry, first: Result, first_task: engine.Task) -> tuple[Result, engine.Task]:
    for extra_seed in range(1, THOROUGH_SEEDS):
        task = task_for(entry, extra_seed)
        result = engine.run(task)
        if result.status == "failed":
            result.notes.append(f"failed with seed {task.settings.seed}")
            return result, task
        for name, outcome in result.checks.items():
            kept = first.checks.get(name)
            if kept and kept.status == outcome.status and (outcome.margin or 0) > (kept.margin or 0):
                first.checks[name] = outcome
    return first, first_task


def replay_options(entry: Entry, case_file: Path) -> list[str]:
    op = entry.case_set.op
    own = [] if catalogue_ops().get(op.name) is op else ["--cases", os.path.relpath(case_file)]
    return ["--backend", entry.target.spec, *own]
