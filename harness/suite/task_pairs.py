"""The case file and the backend of `harness check` on two folders. Each worker imports it."""

import json
import os
from dataclasses import dataclass, replace
from pathlib import Path

from harness.backends.symptoms import failed_checks, symptoms_of
from harness.backends.torch import TorchBackend
from harness.model.case import Case, cases
from harness.model.errors import UsageError
from harness.model.op import op
from harness.model.result import Result
from harness.report.text import printable
from harness.suite.judging import SelfJudging
from harness.suite.task_folders import REQUEST, pairs
from harness.task_files.judging import judge
from harness.task_files.loading import constants_of
from harness.task_files.options import Options
from harness.task_files.verdict import escaped

_tasks, _solutions, _fields = json.loads(os.environ[REQUEST])
_options = Options(**_fields)


@dataclass(frozen=True)
class _Pair(SelfJudging):
    task: Path | None
    solution: Path | None

    def judge(self, blank: Result) -> Result:
        if self.task is None:
            raise UsageError(f"{self.solution} has no task of the same name")
        if self.solution is None:
            return replace(blank, status="skipped", message="the task has no solution of the same name")
        verdict = judge(
            self.task, self.solution, _options.overriding_only(constants_of(self.task)), alone=False
        )
        if verdict.status not in ("passed", "failed"):
            # The others still run, and the run cannot pass.
            raise UsageError(printable(verdict.message))
        names = {key: getattr(blank, key) for key in ("id", "op", "case", "dtype", "backend", "device")}
        # Solutions have no cause in common.
        result = replace(verdict.result or blank, **names, group=None, status=verdict.status)
        result = replace(result, message=verdict.message, notes=verdict.notes, warnings=verdict.unproved)
        failures = failed_checks(result)
        result.symptoms = [symptom for failure in failures for symptom in symptoms_of(*failure, failures)]
        return Result.from_json(escaped(result.to_json()))


class Solutions(TorchBackend):
    name = "solutions"
    ops = {name: _Pair(*files) for name, files in pairs(Path(_tasks), Path(_solutions)).items()}


def _no_reference() -> None:
    """Each task's own model is its reference."""


for _number, _name in enumerate(Solutions.ops):
    _op = op(name=_name, dtypes=[_options.dtype or "float32"])(_no_reference)
    globals()[f"pair_{_number}"] = cases(_op, task=Case())
