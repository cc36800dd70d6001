"""From a failed Result to one that leads to the bug: diagnosed, grouped, shrunk and saved."""

import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from harness import engine
from harness.failures import diagnose, shrink, store
from harness.failures.grouping import group_of
from harness.failures.heatmap import heatmap
from harness.failures.patterns import Clue
from harness.failures.record import crash_record, finding_record, task_record
from harness.failures.reruns import Reruns, element_count
from harness.failures.waivers import Waivers
from harness.failures.wording import still_fails
from harness.helpers.saving import PathLike
from harness.model.errors import one_line
from harness.model.finding import Finding, Sample
from harness.model.result import Result
from harness.variants.edits import in_dtype


def explain(
    task: engine.Task,
    result: Result,
    error_dir: PathLike | None,
    replay_options: Sequence[str] | None = None,
    earlier: dict[str, Sample | None] | None = None,
    may_shrink: Callable[[str], bool] | None = None,
    waivers: Waivers | None = None,
) -> None:
    """Rewrite a failed `result` in place. A step that goes wrong is noted, and the others still run.

    `replay_options` follow the path in the replay command. They are None for `harness.check`.
    A caller with many results keeps `earlier`, which holds what each group's first failure shrank to.
    `may_shrink` is asked first, with the same key for the group.
    """
    finding, shrunk = result.finding, None
    if finding is not None:
        reduced = finding
        result.group = group_of(finding, ())
        with _step(result, "draw"):
            result.heatmap = heatmap(finding.mismatches[0]) if finding.mismatches else None
        if not task.invalid and not finding.fatal:
            with _step(result, "diagnose"):
                reruns = Reruns(task, finding, diagnose.BUDGET)
                reduced = shrink.reduced(reruns, finding)
                _add_clues(result, finding, diagnose.diagnose(reruns, finding, reduced))
            with _step(result, "shrink"):
                key = f"{task.backend.name} {task.call.device} {result.group}"
                if may_shrink is None or may_shrink(key):
                    shrunk = _shrink(task, finding, reduced, {} if earlier is None else earlier, key)
                if shrunk:
                    result.remark(still_fails(shrunk.sample, finding.sample))
    if error_dir is not None:
        with _step(result, "save"):
            record = task_record(task, result.message, replay_options)
            record |= finding_record(finding) if finding else crash_record(task.call)
            record |= {"hint": result.hint, "shrunk": shrunk and finding_record(shrunk)}
            store.attach(record, result, Path(error_dir))
    if finding is not None and time.monotonic() > task.deadline:
        result.remark("the budget is spent, so the search for a cause and a smaller example was cut short")
    if task.treatment.is_interactive:
        result.amend(waiver=_waiver(task, result))
    if waivers and finding is not None and not finding.fatal:
        with _step(result, "find a waiver for"):
            if names := waivers.narrowest(task, result):
                result.amend(gradient_waiver=[*sorted(task.settings.skip), *names])
                # A whole check would hide the faults of every other gradient, and of the outputs.
                if set(_waiver(task, result)) & set(result.failed_checks):
                    result.amend(waiver=())


def _waiver(task: engine.Task, result: Result) -> list[str]:
    """All that `skip` must hold for the result to pass, if only variants failed."""
    findings = [outcome.finding for outcome in result.checks.values() if outcome.status == "failed"]
    waivers = [finding.waiver if finding else () for finding in findings]
    if not (waivers and all(waivers)):
        return []
    return list(dict.fromkeys([*sorted(task.settings.skip), *(name for names in waivers for name in names)]))


@contextmanager
def _step(result: Result, verb: str) -> Iterator[None]:
    try:
        # Made-up inputs may draw warnings that say nothing about the caller's own.
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:
        result.remark(f"could not {verb} this failure: {one_line(error)}")


def _add_clues(result: Result, finding: Finding, clues: list[Clue]) -> None:
    result.group = group_of(finding, [clue.cause for clue in clues])
    if finding.mismatches and _forward_is_wrong_too(result):
        advice = "the forward is already wrong: fix it before the gradient, which fails too"
        clues = [Clue("forward", advice), *clues]
    result.hint = "; ".join(clue.text for clue in clues) or None
    for clue in clues:
        if clue.cause == "tail" and result.failure and result.failure.extent:
            result.amend(extent=[*result.failure.extent, clue.text])
        else:
            result.remark(clue.text)


def _forward_is_wrong_too(result: Result) -> bool:
    findings = [outcome.finding for outcome in result.checks.values() if outcome.finding]
    kinds = [mismatch.kind for finding in findings for mismatch in finding.mismatches]
    return kinds[:1] == ["output"] and "gradient" in kinds


def _shrink(
    task: engine.Task, finding: Finding, reduced: Finding, earlier: dict[str, Sample | None], key: str
) -> Finding | None:
    """Only a group's first failure is searched. The others try what it found, in one call."""
    reruns = Reruns(task, finding, shrink.BUDGET)
    if key not in earlier:
        earlier[key] = None
        found = shrink.shrink(reruns, reduced)
        if found is finding:
            return None
        if element_count(found.sample.call) <= shrink.REDUCED_SIZE:
            earlier[key] = found.sample
        return found
    sample = earlier[key]
    if sample is None or element_count(sample.call) > element_count(finding.sample.call):
        return None
    return reruns.fails(in_dtype(sample, task.dtype))
