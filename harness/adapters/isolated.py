"""`isolate=True`: a check in another process, whose crash or hang is a failure of what was running."""

import math
import time
from collections.abc import Callable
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
from harness.process.forking import require_fork
from harness.process.isolation import STARTING_SECONDS, Child, Died, Process, Timeout

__all__ = ["check", "is_fatal", "replay"]


def check(
    request: Request, isolate: bool | float = True, door: Callable[[Request], Result] = torch_check.check
) -> Result:
    """`door(request)` in another process. A number for `isolate` is the seconds that one step may take."""
    if not (isinstance(isolate, int | float) and 0 < isolate < math.inf):
        raise UsageError(f"isolate must be True, False or a positive number of seconds, not {isolate!r}")
    require_fork("isolate")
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
    modules = [str(getattr(fn, "__module__", "")) for fn in functions]
    try:
        with Process(modules) as process:
            return process.call(_run, _in_this_state(work), settings, limit, timeout=STARTING_SECONDS)
    except Died as death:
        return _of_death(death, name_of(functions[0]), error_dir)


def _in_this_state(work: Callable[[], Result]) -> Callable[[], Result]:
    """`work`, after setting torch's global state as it is here: a function may depend on it."""
    dtype, threads, generator = torch.get_default_dtype(), torch.get_num_threads(), torch.get_rng_state()
    deterministic = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    kinds = [kind for kind in ("cpu", "cuda", "xpu", "mps") if torch.is_autocast_enabled(kind)]
    autocasts = [(kind, torch.get_autocast_dtype(kind)) for kind in kinds]

    def over_there() -> Result:
        torch.set_default_dtype(dtype)
        torch.set_num_threads(threads)
        torch.set_rng_state(generator)
        if deterministic:
            torch.use_deterministic_algorithms(True, warn_only=warn_only)
        for autocast in autocasts:
            torch.autocast(*autocast).__enter__()
        return work()

    return over_there


def _run(child: Child, work: Callable[[], Result], settings: Settings, limit: float | None) -> Result:
    with crash_context.listening(_Witness(child, settings, limit)):
        return work()


class _Witness:
    """Keeps what is running on the disk, and the first failure, as the process may end at any moment."""

    def __init__(self, child: Child, settings: Settings, limit: float | None) -> None:
        self._child, self._settings, self._timeout = child, settings, Timeout(limit)
        self._stored: Sample | None = None
        self._failed = False
        self._since = time.monotonic()

    def running(self, sample: Sample) -> None:
        self._timeout.took(time.monotonic() - self._since)
        self._child.allow(STARTING_SECONDS)
        # Most steps share the example's inputs, which may be large.
        stored, self._stored = self._stored, sample
        if stored is None or sample.call is not stored.call or sample.cotangents is not stored.cotangents:
            self._child.note(
                "inputs", fatal.record_of(Finding(sample, crash_context.CRASHED), "", self._settings)
            )
        step = {"check": sample.check, "variant": sample.variant, "detail": sample.detail}
        self._child.note("step", (step, crash_context.describe(sample)))
        self._child.allow(self._timeout.seconds(sample.call, bool(sample.variant)))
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
