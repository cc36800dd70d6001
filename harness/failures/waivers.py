"""The narrowest waiver of a gradient that clears a failure. Each is tried before it is offered."""

import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from harness import engine
from harness.model.finding import Finding
from harness.model.result import Result

# A gradient that differs on purpose does so for its values, and not for a layout, a size or a mode.
_OF_VALUES = ("gradient", "gradcheck", "values")
_MOST_GRADIENTS = 8


@dataclass(frozen=True)
class Waivers:
    # The task as it would be with these further names in `skip`.
    task_with: Callable[[list[str]], AbstractContextManager[engine.Task]]
    # The waivers of submodules, given a finding and the question whether a waiver clears that.
    of_submodules: Callable[[Finding, Callable[[str], bool]], Iterable[str]] = lambda *_: ()

    def narrowest(self, task: engine.Task, result: Result) -> list[str]:
        findings = (result.checks[name].finding for name in result.failed_checks if name in _OF_VALUES)
        if (
            not (finding := next(filter(_wrong_gradients, findings), None))
            or "output" in result.failed_checks
        ):
            return []

        def clears(name: str) -> bool:
            if time.monotonic() > task.deadline:
                return False
            with self.task_with([name]) as other:
                if engine.recheck(other, finding.sample).status != "passed":
                    return False
            # Without a namesake the reference's gradients go unused, so any submodule might have done.
            unused = task.oracle.independent and not other.oracle.independent
            alone = replace(finding.sample, check="gradcheck", variant="")
            return not unused or engine.recheck(task, alone).status == "failed"

        for name in self.of_submodules(finding, clears):
            if self._rerun([name], result).status != "failed":
                return [name] if time.monotonic() <= task.deadline else []
        names, left = _wrong_gradients(finding), len(task.call.wrt) + task.oracle.knows_outputs
        while len(names) < min(left, _MOST_GRADIENTS + 1) and time.monotonic() <= task.deadline:
            if (again := self._rerun(names, result)).status != "failed":
                return names if time.monotonic() <= task.deadline else []
            if not (more := [name for name in _wrong_gradients(again.finding) if name not in names]):
                break
            names += more
        return []

    def _rerun(self, names: list[str], result: Result) -> Result:
        with self.task_with(names) as task:
            return engine.run(
                replace(task, settings=replace(task.settings, checks=tuple(result.failed_checks)))
            )


def _wrong_gradients(finding: Finding | None) -> list[str]:
    """Nobody gives NaN on purpose."""
    if finding is None or finding.kind != "gradient" or finding.has_no_value("gradient"):
        return []
    return [mismatch.subject.removeprefix("the ") for mismatch in finding.mismatches]
