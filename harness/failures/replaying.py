"""Rerunning a failed check on its saved inputs."""

import functools
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from harness import engine
from harness.backends.loading import BUILT_IN, implementation, load_backend, load_ops
from harness.backends.protocol import Backend
from harness.failures import store
from harness.failures.record import SavedFailure
from harness.failures.wording import describe_inputs
from harness.helpers.saving import PathLike
from harness.judge.crash_context import FATAL
from harness.model.errors import UsageError
from harness.model.failure import Failure
from harness.model.finding import Sample
from harness.model.op import Op
from harness.model.result import Result
from harness.process.isolation import Child, Died, Process
from harness.reference import catalogue_ops

CRASH_TIMEOUT_SECONDS = 120.0


class NotReplayable(UsageError):
    """The file is sound, but cannot be run with this backend or on this machine."""


@dataclass(frozen=True)
class ReplayOptions:
    """Where to replay, as the user gave it. What is None is taken from the file."""

    backend: str | None = None
    device: str | None = None
    cases: Sequence[str] = ()
    timeout: float = CRASH_TIMEOUT_SECONDS

    @functools.cached_property
    def _ops(self) -> dict[str, Op]:
        own = {name: op for path in self.cases for name, op in load_ops(Path(path)).items()}
        return catalogue_ops() | own

    @functools.cached_property
    def _backend(self) -> Backend | None:
        return load_backend(self.backend) if self.backend else None

    def validate(self) -> None:
        """Raise for a bad option now, so that it is not reported once for each file."""
        if self._ops and self._backend and self.device:
            self._require_device(self._backend, self.device)

    def task(self, saved: SavedFailure) -> engine.Task:
        if saved.from_check:
            raise NotReplayable(
                f"harness.check saved it, and only Python has the function: "
                f"{store.replay_command('FILE', None)}"
            )
        advice = f" (the run used: {shlex.join(saved.replay_options)})" if saved.replay_options else ""
        if not self.backend and saved.backend not in BUILT_IN:
            raise UsageError(f"it failed on {saved.backend!r}, which is not built in: give --backend{advice}")
        backend = self._backend or load_backend(saved.backend)
        if saved.op not in self._ops or ("--cases" in saved.replay_options and not self.cases):
            raise UsageError(
                f"its op {saved.op!r} is not the catalogue's: give its file with --cases{advice}"
            )
        if implementation(backend, saved.op) is None:
            raise NotReplayable(f"{backend.name} does not implement {saved.op}")
        device = self.device or saved.device
        self._require_device(backend, device)
        return engine.op_task(
            self._ops[saved.op],
            replace(saved.call, device=device),
            backend,
            # What one backend declares about its precision says nothing of another.
            replace(saved.settings, precision=None, slack=1.0),
            case=saved.case,
            dtype=saved.dtype,
            invalid=saved.invalid,
            derivative=saved.derivative,
        )

    def _require_device(self, backend: Backend, device: str) -> None:
        problem = backend.device_problem(device)
        if problem and self.device:
            raise UsageError(f"device {device} cannot be used: {problem}")
        if problem:
            raise NotReplayable(f"it failed on {device}, and {problem}: name another with --device")


def replay_file(path: Path, saved: SavedFailure, target: ReplayOptions) -> Result:
    task = target.task(saved)
    return _replay_apart(path, task, target) if is_fatal(path) else replay_task(task, saved)


def replay_task(task: engine.Task, saved: SavedFailure) -> Result:
    """The verdict on the saved example and on its shrunk form, of which neither may fail."""
    if saved.sample is None:
        return engine.run(task)
    outcome = engine.recheck(task, on_device(saved.sample, task))
    remarks = []
    if outcome.status == "passed" and saved.shrunk:
        smaller = engine.recheck(task, on_device(saved.shrunk, task))
        if smaller.status == "failed":
            outcome, remarks = smaller, [f"the original passes; this is with {describe_inputs(saved.shrunk)}"]
    result = task.result(outcome.status, {saved.sample.check: outcome})
    if outcome.status != "passed":
        said = outcome.failure or Failure(outcome.message or outcome.status)
        result.fail(replace(said, title=task.id, remarks=remarks), outcome.status)
    return result


def on_device(sample: Sample, task: engine.Task) -> Sample:
    return replace(sample, call=replace(sample.call, device=task.call.device))


def _replay_apart(path: Path, task: engine.Task, target: ReplayOptions) -> Result:
    """Run a saved crash in a process of its own, so that it can crash or hang again."""
    try:
        with Process() as process:
            # A fresh copy of the options has loaded nothing.
            return process.call(_replay_here, path, replace(target), timeout=target.timeout)
    except Died as death:
        return task.result("crashed").fail(Failure(death.cause, death.lines, task.id), "crashed")


def _replay_here(_: Child, path: Path, target: ReplayOptions) -> Result:
    saved = store.load(path)
    return replay_task(target.task(saved), saved)


def is_fatal(path: PathLike) -> bool:
    """Whether the saved failure took its process or its device down."""
    return store.read(path).get("headline") in FATAL
