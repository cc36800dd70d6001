"""`isolate=True`: a check in another process, whose crash or hang is a failure of what was running."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from harness.adapters import fatal
from harness.adapters.request import Request
from harness.adapters.torch import torch_check
from harness.adapters.torch.flat_function import name_of
from harness.failures import store
from harness.failures.replaying import is_fatal
from harness.helpers.saving import PathLike
from harness.judge import crash_context
from harness.model.errors import UsageError
from harness.model.finding import Finding, Sample
from harness.model.result import Outcome, Result
from harness.model.settings import Settings
from harness.process.isolation import STARTING_SECONDS, Child, Died, Process, Timeout

__all__ = ["check", "is_fatal", "replay"]


def check(
    request: Request, isolate: bool | float = True, door: Callable[[Request], Result] = torch_check.check
) -> Result:
    """`door(request)` in another process. A number for `isolate` is the seconds that one step may take."""
    if not (isinstance(isolate, int | float) and 0 < isolate < math.inf):
        raise UsageError(f"isolate must be True, False or a positive number of seconds, not {isolate!r}")
    limit = None if isolate is True else float(isolate)
    functions = request.fn, request.reference
    return _apart(partial(door, request), functions, request.settings, request.error_dir, limit)


def replay(
    path: PathLike, fn: Any, reference: Any, door: Callable[..., Result] = torch_check.replay
) -> Result:
    """For a saved failure that `is_fatal`."""
    return _apart(partial(door, path, fn, reference), (fn, reference), store.load(path).settings)


def _apart(
    work: Callable[[], Result],
    functions: tuple[Any, ...],
    settings: Settings,
    error_dir: PathLike | None = None,
    limit: float | None = None,
) -> Result:
    # A function's module may register the ops that it calls, and a lambda travels without its module.
    modules = [str(getattr(each, "__module__", "")) for each in functions]
    try:
        with Process(modules) as process:
            return process.call(_run, work, _TorchState.here(), settings, limit, timeout=STARTING_SECONDS)
    except Died as death:
        return _of_death(death, name_of(functions[0]), error_dir)


@dataclass(frozen=True)
class _TorchState:
    """What a function may depend on besides its arguments."""

    dtype: torch.dtype
    threads: int
    generator: torch.Tensor
    deterministic: tuple[bool, bool]
    autocast: dict[str, torch.dtype]

    @classmethod
    def here(cls) -> "_TorchState":
        kinds = [kind for kind in ("cpu", "cuda", "xpu", "mps") if torch.is_autocast_enabled(kind)]
        return cls(
            torch.get_default_dtype(),
            torch.get_num_threads(),
            torch.get_rng_state(),
            (
                torch.are_deterministic_algorithms_enabled(),
                torch.is_deterministic_algorithms_warn_only_enabled(),
            ),
            {kind: torch.get_autocast_dtype(kind) for kind in kinds},
        )

    def apply(self) -> None:
        torch.set_default_dtype(self.dtype)
        torch.set_num_threads(self.threads)
        torch.set_rng_state(self.generator)
        if self.deterministic[0]:
            torch.use_deterministic_algorithms(True, warn_only=self.deterministic[1])
        for kind, dtype in self.autocast.items():
            torch.autocast(kind, dtype).__enter__()


def _run(
    child: Child, work: Callable[[], Result], state: _TorchState, settings: Settings, limit: float | None
) -> Result:
    state.apply()
    with crash_context.listening(_Witness(child, settings, limit)):
        return work()


class _Witness:
    """Keeps what is running on the disk, and the first failure, as the process may end at any moment."""

    def __init__(self, child: Child, settings: Settings, limit: float | None) -> None:
        self._child, self._settings, self._patience = child, settings, Timeout(limit)
        self._stored: Sample | None = None
        self._failed = False
        self._since = time.monotonic()

    def running(self, sample: Sample) -> None:
        self._patience.took(time.monotonic() - self._since)
        self._child.allow(STARTING_SECONDS)
        # Most steps share the example's inputs, which may be large.
        stored, self._stored = self._stored, sample
        if stored is None or sample.call is not stored.call or sample.cotangents is not stored.cotangents:
            self._child.note(
                "inputs", fatal.record_of(Finding(sample, crash_context.CRASHED), "", self._settings)
            )
        step = {"check": sample.check, "variant": sample.variant, "detail": sample.detail}
        self._child.note("step", (step, crash_context.describe(sample)))
        self._child.allow(self._patience.seconds(sample.call, bool(sample.variant)))
        self._since = time.monotonic()

    def finished(self, answer: object) -> None:
        if isinstance(answer, Outcome) and answer.finding and not self._failed:
            self._failed = True
            self._child.note("failure", fatal.record_of(answer.finding, answer.message, self._settings))
        if not crash_context.current():
            self._child.allow(STARTING_SECONDS)


def _of_death(death: Died, name: str, error_dir: PathLike | None) -> Result:
    if "step" not in death.notes:
        lines = [f"{name}: {death.cause}, before any check began", *death.lines]
        return Result(name, name, "", "", "torch", "", "failed", {}, "\n  ".join(lines))
    step, words = death.notes["step"]
    record, lines = death.notes["inputs"] | step, [f"{death.cause}, during {words}", *death.lines]
    if not step["variant"]:
        # A check may run more than the example. To replay this is to run every check.
        record["check"] = None
    if death.timed_out:
        lines.append("if it is only slow, give `isolate` the seconds that one step may take")
    if "failure" in death.notes:
        # Most likely it died on an input that was made to explain this failure.
        record = death.notes["failure"]
        lines = [record["message"], f"after that, {lines[0]}", *lines[1:]]
    return fatal.failed(record, record["check"] or step["check"], "\n  ".join(lines), error_dir)
