"""The result of a check that lost its device or its process, and so has no Task left to explain it."""

from dataclasses import replace
from pathlib import Path

from harness.adapters.tasks import new_task
from harness.backends.torch import TorchBackend
from harness.failures import store
from harness.failures.record import Record, finding_record, task_record
from harness.helpers.saving import PathLike
from harness.judge.crash_context import DeviceLost
from harness.model.finding import Finding
from harness.model.result import Outcome, Result
from harness.model.settings import Settings
from harness.oracles.protocol import Oracle


def record_of(finding: Finding, message: str, settings: Settings) -> Record:
    task = replace(new_task(finding.sample.call, TorchBackend(), None, Oracle(), settings), settings=settings)
    return task_record(task, message, None) | finding_record(finding) | {"backend": "torch"}


def failed(record: Record, check: str, message: str, error_dir: PathLike | None) -> Result:
    names = {key: record[key] for key in ("id", "op", "case", "dtype", "backend", "device")}
    checks = {check: Outcome("failed", message)}
    result = Result(**names, status="failed", checks=checks, message=f"{record['id']}: {message}")
    if error_dir is not None:
        store.attach(record | {"message": result.message}, result, Path(error_dir))
    return result


def of_lost_device(lost: DeviceLost, settings: Settings, error_dir: PathLike | None) -> Result:
    assert lost.outcome.finding is not None
    return failed(record_of(lost.outcome.finding, "", settings), lost.check, lost.outcome.message, error_dir)
