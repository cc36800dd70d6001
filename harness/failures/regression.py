"""Saved failures as pytest items: one for each file, backend and device."""

import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from harness.failures import store
from harness.failures.replaying import NotReplayable, ReplayOptions, replay_file
from harness.model.errors import UsageError
from harness.model.strictness import VerificationError


def collect_file(file_path: Path, parent: pytest.Collector) -> pytest.File:
    return SavedFile.from_parent(parent, path=file_path)


class SavedFile(pytest.File):
    """The file is not opened until its item runs, so a damaged one costs only itself."""

    def collect(self) -> Iterator[pytest.Item]:
        backends, devices = (self.config.getoption(f"harness_{name}", None) for name in ("backend", "device"))
        for backend, device in itertools.product(backends or [None], devices or [None]):
            name = "-".join(["replay", *filter(None, (backend, device))])
            yield Replay.from_parent(self, name=name, target=_target(self.config, backend, device))


class Replay(pytest.Item):
    def __init__(self, *, target: ReplayOptions, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.target = target

    def runtest(self) -> None:
        try:
            result = replay_file(self.path, store.load(self.path), self.target)
        except NotReplayable as error:
            pytest.skip(_with_pytest_options(error))
        if result.status in ("failed", "crashed"):
            raise VerificationError(result.message, result)
        if result.status != "passed":
            pytest.skip(f"{result.status}: {result.message}")

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if isinstance(excinfo.value, UsageError):
            return _with_pytest_options(excinfo.value)
        if isinstance(excinfo.value, VerificationError):
            return str(excinfo.value)
        return super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"{self.path.name} {self.name}"


@functools.lru_cache(maxsize=16)
def _target(config: pytest.Config, backend: str | None, device: str | None) -> ReplayOptions:
    """One for each pytest run, so that a backend is created once for a whole folder."""
    return ReplayOptions(backend, device, list(map(str, config.getoption("harness_cases", None) or [])))


def _with_pytest_options(error: UsageError) -> str:
    text = str(error)
    for name in ("backend", "device", "cases"):
        text = text.replace(f" --{name}", f" --harness-{name}")
    return text
