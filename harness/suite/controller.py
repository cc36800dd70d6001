"""The process that started the run: it hears from every worker, and writes the reports at the end.

Every xdist run has a controller, so nothing more is loaded until a worker has met a case.
"""

import gc
import io
import threading
from contextlib import ExitStack
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Self

import pytest

from harness.suite.options import Options, resolve

if TYPE_CHECKING:
    from harness.suite.recording import Conclusion, Recorder


@dataclass
class WorkerSlot:
    """One worker's position in the run, which its replacement takes over."""

    host: str = ""
    # Whether its files are out of the controller's reach.
    remote: bool = False
    # By backend, then by device: why it cannot be used here, or None.
    problems: dict[str, dict[str, str | None]] = field(default_factory=dict)
    collected: bool = False
    # For the replacement to report.
    crash: dict[str, Any] | None = None

    @property
    def unreachable_suffixes(self) -> tuple[str, ...]:
        """How the ids end of the items that need a device which is not here."""
        offers = self.problems.items()
        return tuple(f"-{name}-{device}" for name, offer in offers for device, why in offer.items() if why)


class Plugin:
    """A pytest plugin of which a process has one, made when it is first needed."""

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        # Whether this is `harness run`, and not the user's own pytest.
        self.standalone = bool(config.option.harness_command)

    @classmethod
    def of(cls, config: pytest.Config) -> Self:
        name = f"harness-{cls.__name__.lower()}"
        if not config.pluginmanager.has_plugin(name):
            config.pluginmanager.register(cls(config), name)
        plugin: Any = config.pluginmanager.get_plugin(name)
        return plugin


class Controller(Plugin):
    def __init__(self, config: pytest.Config) -> None:
        super().__init__(config)
        self.lock = threading.RLock()
        self.recorder: Recorder | None = None
        self.slots: list[WorkerSlot] = []
        # Whether the scheduler keeps an item from a worker that lacks its device.
        self.routes_by_device = False
        self.fatal_to_shrink: set[str] = set()
        # The first reason why the run cannot go on.
        self.usage_error: str | None = None
        self.interrupted = False
        self.conclusion: Conclusion | None = None
        self._other_tests_passed = False

    def open(self, options: Options | None = None) -> "Recorder":
        if self.recorder is None:
            from harness.suite.recording import Recorder

            folder, option = self.config.invocation_params.dir, self.config.option
            given = {key.name: getattr(option, f"harness_{key.name}", None) for key in fields(Options)}
            filters = pytest_filters(self.config)
            self.recorder = Recorder(options or resolve(given, folder), folder, filters, self.lock)
        return self.recorder

    def abort(self, message: str) -> None:
        self.usage_error = self.usage_error or message

    def stop_if_aborted(self) -> None:
        if self.usage_error and self.standalone:
            # `harness run` words the message itself.
            pytest.exit("the run was refused", pytest.ExitCode.USAGE_ERROR)
        if self.usage_error:
            raise pytest.UsageError(self.usage_error)

    def pytest_collection_finish(self) -> None:
        self.stop_if_aborted()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" and report.passed:
            is_case = self.recorder is not None and report.head_line in self.recorder.state.results
            self._other_tests_passed |= not is_case

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        # pytest and xdist raise subclasses of it to stop for reasons of their own, such as -x.
        self.interrupted = excinfo.type is KeyboardInterrupt

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        recorder = self.recorder
        if recorder is None:
            return
        recorder.close()
        # A run that never began leaves the reports of the last one alone.
        failed_to_start = self.usage_error or (session.testsfailed and not session.testscollected)
        begun = recorder.has_news or (recorder.total_in_all_shards and not failed_to_start)
        if not begun or self.config.option.collectonly:
            return
        if self.interrupted:
            recorder.why_stopped = "it was interrupted"
        with ExitStack() as stack:
            if gc.isenabled():
                # The reports are millions of small objects, which the collector would walk again and again.
                gc.disable()
                stack.callback(gc.enable)
            self.conclusion = recorder.conclude("--" if self.standalone else "--harness-")
        if session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
            session.exitstatus = self._exit_status(self.conclusion)

    def _exit_status(self, conclusion: "Conclusion") -> pytest.ExitCode:
        """For what no item's own report tells: resumed results, stale entries, nothing verified."""
        overview = conclusion.overview
        if overview.bugs or overview.verdict == "FAILED":
            return pytest.ExitCode.TESTS_FAILED
        # To pytest's users, a rerun of the last failures that passes is a success.
        gaps = [gap for gap in overview.record.gaps if self.recorder and gap != self.recorder.deselection]
        if conclusion.errors or gaps:
            return pytest.ExitCode.USAGE_ERROR
        if not (overview.verified or self._other_tests_passed):
            return pytest.ExitCode.NO_TESTS_COLLECTED
        return pytest.ExitCode.USAGE_ERROR if overview.unproved_ops else pytest.ExitCode.OK

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.conclusion and not self.standalone:
            from harness.report.terminal import print_summary

            print_summary(self.conclusion.overview, text := io.StringIO())
            terminalreporter.section("gradient harness")
            terminalreporter.write(text.getvalue().lstrip("\n"))
            for remark in self.conclusion.remarks:
                terminalreporter.line(remark)
            for error in self.conclusion.errors:
                terminalreporter.line(f"ERROR: {error}", red=True)


def pytest_filters(config: pytest.Config) -> dict[str, Any]:
    """pytest's options that select the same items in every run, and so are part of what was asked."""
    filters = {name: getattr(config.option, name) for name in ("keyword", "markexpr", "deselect")}
    filters["paths"] = None if config.option.harness_command else sorted(config.args)
    return {name: value for name, value in filters.items() if value}
