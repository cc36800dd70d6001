"""Knowing which variant is running, in case it takes the device or the process down."""

import faulthandler
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, Protocol, TypeVar

from harness.backends.liveness import why_dead
from harness.backends.protocol import Backend
from harness.judge import verdicts
from harness.model.finding import Finding, Sample
from harness.model.result import Outcome

Value = TypeVar("Value")
# A saved failure has one of these headlines if its inputs must be run in another process.
DEVICE_LOST, CRASHED = FATAL = ("the device was left unusable", "crashed")


class DeviceLost(Exception):
    """Nothing more can be run. `outcome` is the failure of the check `check`."""

    def __init__(self, sample: Sample, error: str) -> None:
        self.check = sample.check
        advice = "every later call on it in this process will fail; `isolate=True` runs a check in another"
        self.outcome = verdicts.failed(Finding(sample, DEVICE_LOST, lines=[error, advice], fatal=True))
        super().__init__(self.outcome.message)


class Listener(Protocol):
    def running(self, sample: Sample) -> None: ...

    def finished(self, answer: object) -> None: ...


_listeners: ContextVar[tuple[Listener, ...]] = ContextVar("listeners", default=())
_running: ContextVar[Sample | None] = ContextVar("running", default=None)


def current() -> Sample | None:
    """The sample that is running."""
    return _running.get()


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    token = _listeners.set((*_listeners.get(), listener))
    try:
        yield
    finally:
        _listeners.reset(token)


def watched(backend: Backend, sample: Sample, work: Callable[..., Value], *args: Any) -> Value:
    """`work(*args)`, which runs the implementation on `sample`. Raises DeviceLost if that kills the device.

    Calls may nest: the innermost is blamed.
    """
    answer = None
    # Descriptor 2, as `sys.stderr` may be no file.
    if silent := not faulthandler.is_enabled():
        with suppress(OSError):
            faulthandler.enable(2)
    token = _running.set(sample)
    try:
        for listener in _listeners.get():
            listener.running(sample)
        answer = _named(f"<running {describe(sample)}>")(work, args)
    except DeviceLost:
        raise
    except Exception as error:
        _require_device(backend, sample, str(error))
        raise
    else:
        _require_device(backend, sample, _errors_in(answer))
    finally:
        if silent:
            faulthandler.disable()
        _running.reset(token)
        for listener in _listeners.get():
            listener.finished(answer)
            if outer := current():
                listener.running(outer)
    return answer  # type: ignore[no-any-return]


def describe(sample: Sample) -> str:
    if not sample.variant:
        return f"the {sample.check} check"
    return f'the {sample.check} check, in its variant "{sample.variant}" {sample.detail}'.rstrip()


def _call(work: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    return work(*args)


@lru_cache(1024)
def _named(name: str) -> Callable[..., Any]:
    """A fatal error's dump lists the names of the running functions, and nothing else."""
    return types.FunctionType(_call.__code__.replace(co_name=name), globals())


def _errors_in(answer: object) -> str:
    return "\n".join([answer.message, *answer.refused.values()]) if isinstance(answer, Outcome) else ""


def _require_device(backend: Backend, sample: Sample, errors: str) -> None:
    if error := why_dead(backend, sample.call.device, errors):
        raise DeviceLost(sample, error)
