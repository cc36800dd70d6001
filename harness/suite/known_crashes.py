"""Items that a known issue expects to crash. Each runs in a process of its own, to see that it does."""

import os
from dataclasses import replace
from typing import Any, NoReturn

import pytest

from harness.backends.known_issues import Issue
from harness.backends.loading import create_backend
from harness.model.errors import UsageError, one_line
from harness.model.result import Result
from harness.process.isolation import Child, Died, Process
from harness.report.results_file import dumps, loads
from harness.suite import judging
from harness.suite.entries import Entry

# One forward and backward serve both, so a crash in them belongs to either.
_OF_THE_EXAMPLE = ("output", "gradient")


def expected(entry: Entry) -> list[Issue]:
    """The entries by which it may crash on this host."""
    if entry.target.devices[entry.device]:
        return []
    return [issue for issue in judging.issues_of(entry) if issue.crashes_in(entry.target.settings.checks)]


def judge_apart(entry: Entry, drafting: bool, timeout: float) -> Result:
    """Known if it crashes or hangs in a check that its entry names. If it survives, it is judged as usual."""
    no_backend: Any = None
    # A backend may hold what cannot be pickled, so the other process makes its own.
    portable = entry._replace(target=replace(entry.target, backend=no_backend))
    try:
        with Process() as process:
            kind = type(entry.target.backend)
            text = process.call(_judge, portable, kind, drafting, timeout, timeout=timeout)
    except Died as death:
        if "checks" not in death.notes:
            raise UsageError(f"{entry.id}: its backend does not load in another process: {death}") from None
        if "failure" not in death.notes:
            return _crashed(entry, death.notes["checks"], death.notes.get("cause", death.cause), death.lines)
        text = death.notes["failure"]
    return loads(text)


def _crashed(entry: Entry, checks: tuple[str, ...], cause: str, evidence: list[str]) -> Result:
    issues = expected(entry)
    if issue := next((issue for issue in issues if any(map(issue.names_check, checks))), None):
        result = judging.bare_result(entry, "known", f"{issue.label}\n  {cause}")
        result.notes.append(issue.note)
        return result
    mismatch = f"not the known issue at {issues[0].place}: it crashes in the check {' or '.join(checks)}"
    result = judging.bare_result(entry, "crashed", "\n  ".join([f"{entry.id}: {cause}", mismatch, *evidence]))
    result.group = f"{result.op}: {cause}"
    return result


def _judge(child: Child, entry: Entry, kind: type, drafting: bool, timeout: float) -> str:
    """Check by check first, so that a crash can be placed, and hides no failure that came before it."""
    target = replace(entry.target, backend=create_backend(kind, entry.target.spec))
    entry, checks = entry._replace(target=target), target.settings.checks

    def only(*some: str) -> Entry:
        settings = replace(target.settings, checks=some)
        return entry._replace(target=replace(target, settings=settings, level="standard"))

    def survive(part: Entry, *suspects: str) -> Result:
        child.allow(timeout)
        child.note("checks", suspects)
        result = _verdict(child, part, drafting)
        if result.status == "failed" and {*part.target.settings.checks} <= {*checks}:
            child.note("failure", dumps(result))
        return result

    if judging.task_for(entry).invalid:
        return dumps(survive(entry, "errors"))
    kept = [check for check in checks if check in _OF_THE_EXAMPLE]
    survive(only(*(kept or _OF_THE_EXAMPLE)), *_OF_THE_EXAMPLE)
    for check in [check for check in checks if check not in (*kept, "errors")]:
        if check in survive(only(*kept, check), check).failed_checks:
            kept.append(check)
    return dumps(survive(entry, *checks))


def _verdict(child: Child, entry: Entry, drafting: bool) -> Result:
    """Whatever a worker would report as `crashed` ends this process."""
    try:
        result, task = judging.judge(entry, drafting)
    except UsageError:
        raise
    except pytest.skip.Exception as skip:
        return judging.bare_result(entry, "skipped", str(skip))
    except Exception as error:
        _die(child, one_line(error))
    dead = judging.device_error(entry, result)
    if dead and task and not (task.invalid and result.status == "passed"):
        _die(child, f"it left the device unusable: {dead}")
    return result


def _die(child: Child, cause: str) -> NoReturn:
    child.note("cause", cause)
    os._exit(1)
