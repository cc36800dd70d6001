"""Saved failures as pytest items: one for each file, backend and device."""

import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from harness.model.errors import UsageError
from harness.model.strictness import VerificationError

if TYPE_CHECKING:
    from harness.failures.replaying import ReplayOptions


def collect_file(file_path: Path, parent: pytest.Collector) -> pytest.File:
    return SavedFile.from_parent(parent, path=file_path)


class SavedFile(pytest.File):
    """The file is not opened until its item runs, so a damaged one costs only itself."""

    def collect(self) -> Iterator[pytest.Item]:
        backends, devices, cases = (
            self.config.getoption(f"harness_{name}", None) or [] for name in ("backend", "device", "cases")
        )
        for backend, device in itertools.product(backends or [None], devices or [None]):
            name = "-".join(["replay", *filter(None, (backend, device))])
            yield Replay.from_parent(self, name=name, options=(backend, device, tuple(map(str, cases))))


class Replay(pytest.Item):
    def __init__(self, *, options: tuple[str | None, str | None, tuple[str, ...]], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.options = options

    def runtest(self) -> None:
        from harness.failures import store
        from harness.failures.replaying import NotReplayable, replay_file

        try:
            result = replay_file(self.path, store.load(self.path), _target(self.config, *self.options))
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
def _target(
    config: pytest.Config, backend: str | None, device: str | None, cases: tuple[str, ...]
) -> "ReplayOptions":
    """One for each pytest run, so that a backend is created once for a whole folder."""
    from harness.failures.replaying import ReplayOptions

    return ReplayOptions(backend, device, cases)


def _with_pytest_options(error: UsageError) -> str:
    text = str(error)
    for name in ("backend", "device", "cases"):
        text = text.replace(f" --{name}", f" --harness-{name}")
    return text
