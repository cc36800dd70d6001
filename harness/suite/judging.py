"""From an entry to its verdict."""

import os
from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path

import numpy as np

from harness import engine
from harness.backends import known_issues
from harness.backends.liveness import sticky_error
from harness.backends.loading import implementation
from harness.backends.symptoms import failed_checks, symptoms_of
from harness.engine.op_tasks import OpTask
from harness.failures.heatmap import measure_failures
from harness.model.dtypes import widen
from harness.model.result import Result
from harness.model.settings import CHECKS_OF_EVERY_SEED, THOROUGH_SEEDS
from harness.reference import catalogue_ops
from harness.report.coverage import SHAPES_ONLY
from harness.suite.entries import Entry
from harness.suite.hidden_failures import hidden_failures

_OF_DERIVATIVES = ("gradient", "gradcheck", "torch-gradcheck", "forward-mode", "second-order")


class SelfJudging(ABC):
    """What a backend lists for an op if the item is no call of a kernel, such as a pair of task files."""

    @abstractmethod
    def judge(self, blank: Result) -> Result:
        """`blank` has the item's names. Raises UsageError if nothing can be judged."""


def task_for(entry: Entry, extra_seed: int = 0) -> OpTask:
    backend, settings = entry.target.backend, entry.target.settings
    if extra_seed:
        checks = settings.checks if settings.named else CHECKS_OF_EVERY_SEED
        settings = replace(settings, seed=settings.seed + extra_seed, checks=checks)
    task = engine.case_task(entry.case_set, entry.case, entry.dtype, backend, entry.device, settings)
    return task if entry.label == entry.case else replace(task, id=entry.id)


def bare_result(entry: Entry, status: str, message: str) -> Result:
    """A verdict that no check gave."""
    names = entry.op, entry.case, entry.dtype, entry.target.backend.name, entry.device
    return Result(entry.id, *names, status, message=message)


def issues_of(entry: Entry) -> list[known_issues.Issue]:
    return entry.target.known.naming(*entry.names)


def judge(entry: Entry, drafting: bool = False) -> tuple[Result, engine.Task | None]:
    """The verdict after known issues, and the task that gave it, if one ran."""
    op, target = entry.op, entry.target
    if problem := target.devices[entry.device]:
        return bare_result(entry, "skipped", problem), None
    if (fn := implementation(target.backend, op)) is None:
        why = f"{target.backend.name} has no {op}: name a backend that lists it, or define one in its file"
        return bare_result(entry, "unsupported", why), None
    if isinstance(fn, SelfJudging):
        return fn.judge(bare_result(entry, "skipped", "")), None
    task: engine.Task = task_for(entry)
    target.backend.seed(task.settings.seed, entry.device)
    result = engine.run(task)
    if target.level == "thorough" and not task.invalid and result.status in ("passed", "inconclusive"):
        result, task = _with_more_seeds(entry, result, task)
    _discount_empty(task, result)
    measure_failures(result)
    issues, hidden = issues_of(entry), []
    if result.status == "failed":
        hidden = list(hidden_failures(task, result)) if drafting or issues else []
        failures = [*failed_checks(result), *hidden]
        result.symptoms = [symptom for failure in failures for symptom in symptoms_of(*failure, failures)]
    if issues:
        known_issues.apply(issues, result, hidden)
    if result.status == "failed":
        result.remark(*target.known.near_misses(*entry.names))
    return result, task


def device_error(entry: Entry, result: Result) -> str | None:
    """What has left the device unusable for this process: an error that the result quotes, or a new one."""
    texts = [result.message]
    for outcome in result.checks.values():
        texts += [outcome.message, *outcome.refused.values()]
    return sticky_error("\n".join(texts)) or entry.target.backend.device_problem(entry.device)


def _discount_empty(task: engine.Task, result: Result) -> None:
    """Mark the checks that passed with no elements to compare."""
    call = task.call
    passed = {name: outcome for name, outcome in result.checks.items() if outcome.status == "passed"}
    if task.invalid or not passed:
        return
    if all(outcome.sensitivity is None for outcome in result.checks.values()) and _has_empty_tensors(task):
        result.shapes_only = list(passed)
    elif not any(call.arrays[index].size for index in call.wrt):
        result.shapes_only = [name for name in passed if name in _OF_DERIVATIVES]
    for name in result.shapes_only:
        passed[name].margin, passed[name].message = None, SHAPES_ONLY


def _has_empty_tensors(task: engine.Task) -> bool:
    """Whether an input is empty, or every output, as of a slice of length 0."""
    if not all(array.size for array in task.call.arrays):
        return True
    with np.errstate(all="ignore"):
        outputs = task.oracle.evaluate(task.call, [widen(array) for array in task.call.arrays]).outputs
    return not any(np.size(output) for output in outputs)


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
