"""Timing with pytest-benchmark, whose fixture exists only inside a pytest session."""

import io
import os
import time
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import pytest

from harness.model.errors import UsageError

# Takes a fresh `benchmark` fixture, which can time one thing.
Step = Callable[[Any], None]

WARM_UP_SECONDS, WARM_UP_ROUNDS = 0.05, 3
TIMED_SECONDS, MIN_ROUNDS, MAX_ROUNDS = 0.25, 7, 1000


@dataclass(frozen=True)
class Timing:
    """In seconds per call."""

    median: float
    iqr: float
    least: float
    rounds: int


def measure(benchmark: Any, prepare: Callable[[], Callable[[], Any]]) -> Timing:
    """Time the calls that `prepare` returns, a fresh one in each round. `prepare` itself is not timed."""
    # The first call may compile, so it says nothing about how many rounds will fit.
    prepare()()
    start, done = time.perf_counter(), 0
    while (spent := time.perf_counter() - start) < WARM_UP_SECONDS or done < WARM_UP_ROUNDS:
        prepare()()
        done += 1
    rounds = min(max(int(TIMED_SECONDS * done / spent), MIN_ROUNDS), MAX_ROUNDS)
    benchmark.pedantic(_finish, setup=lambda: ((prepare(),), {}), rounds=rounds)
    stats = benchmark.stats.stats
    return Timing(stats.median, stats.iqr, stats.min, stats.rounds)


def _finish(call: Callable[[], Any]) -> None:
    call()


def test_step(step: Step, benchmark: Any) -> None:
    step(benchmark)


class _Steps:
    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps = steps
        self.error: BaseException | None = None

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        metafunc.parametrize("step", self.steps)

    def pytest_exception_interact(self, call: pytest.CallInfo[Any]) -> None:
        self.error = call.excinfo and call.excinfo.value

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self.error = excinfo.value

    @pytest.hookimpl(tryfirst=True)
    def pytest_benchmark_generate_machine_info(self) -> dict[str, Any]:
        return {}


def run_steps(steps: Sequence[Step]) -> None:
    """Run the steps in order, in a session that none of the user's pytest settings or plugins reach."""
    plugin, log = _Steps(steps), io.StringIO()
    options = [
        *("-c", os.devnull, "--rootdir", os.path.dirname(__file__), "--noconftest", "--assert=plain"),
        *("-p", "pytest_benchmark.plugin", "-p", "no:cacheprovider", "-p", "no:faulthandler"),
        *("-x", "--capture=no", "--tb=no", "--benchmark-quiet", "--benchmark-disable-gc"),
    ]
    isolated = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "", "PYTEST_PLUGINS": ""}
    # pytest-benchmark turns itself off in what looks like an xdist worker.
    isolated["PYTEST_XDIST_WORKER"] = ""
    # pytest-benchmark makes its storage folder even when it stores nothing.
    with mock.patch.dict(os.environ, isolated), redirect_stdout(log), TemporaryDirectory() as storage:
        code = pytest.main([*options, f"--benchmark-storage={storage}", __file__], [plugin])
    if plugin.error:
        raise plugin.error
    if code:
        raise UsageError(f"pytest-benchmark could not run: {log.getvalue()[-500:]}")
