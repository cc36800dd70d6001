"""The process that started the run: it hears from every worker, and writes the reports at the end.

Every xdist run has one, so it loads nothing more until a worker has met a case.
"""

import io
import threading
from dataclasses import fields
from typing import TYPE_CHECKING, Any

import pytest

from harness.suite.options import Options, resolve
from harness.suite.seats import Place, Seat

if TYPE_CHECKING:
    from harness.suite.ledger import Conclusion, Ledger

_NAME = "harness-controller"


class Controller:
    @classmethod
    def of(cls, config: pytest.Config) -> "Controller":
        if not config.pluginmanager.has_plugin(_NAME):
            config.pluginmanager.register(cls(config), _NAME)
        controller: Any = config.pluginmanager.get_plugin(_NAME)
        return controller

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.standalone = bool(config.option.harness_command)
        self.lock = threading.RLock()
        self.ledger: Ledger | None = None
        self.places: list[Place] = []
        # Whether the scheduler keeps an item from a worker that lacks its device.
        self.routes_by_device = False
        self.fatal_to_shrink: set[str] = set()
        # The first reason why the run cannot go on.
        self.refusal: str | None = None
        self.interrupted = False
        self.conclusion: Conclusion | None = None
        self._passes = 0

    def open(self, options: Options | None = None) -> "Ledger":
        if self.ledger is None:
            from harness.suite.ledger import Ledger

            folder, option = self.config.invocation_params.dir, self.config.option
            given = {each.name: getattr(option, f"harness_{each.name}", None) for each in fields(Options)}
            narrowing = {name: getattr(option, name) for name in ("keyword", "markexpr", "deselect")}
            narrowing["paths"] = None if self.standalone else sorted(self.config.args)
            narrowing = {name: value for name, value in narrowing.items() if value}
            self.ledger = Ledger(options or resolve(given, folder), folder, narrowing, self.lock)
        return self.ledger

    def new_seat(self) -> Seat:
        """For a worker in this very process."""
        self.places.append(Place())
        return Seat(self, self.places[-1])

    def refuse(self, message: str) -> None:
        self.refusal = self.refusal or message

    def stop_if_refused(self) -> None:
        if self.refusal and self.standalone:
            # `harness run` words the message itself.
            pytest.exit("the run was refused", pytest.ExitCode.USAGE_ERROR)
        if self.refusal:
            raise pytest.UsageError(self.refusal)

    def pytest_collection_finish(self) -> None:
        self.stop_if_refused()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._passes += report.when == "call" and report.passed

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        # pytest and xdist raise subclasses of it to stop for reasons of their own, such as -x.
        self.interrupted = excinfo.type is KeyboardInterrupt

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        ledger = self.ledger
        if ledger is None:
            return
        ledger.close()
        # A run that never began leaves the reports of the last one alone.
        stillborn = self.refusal or (session.testsfailed and not session.testscollected)
        begun = ledger.has_news or (ledger.total_in_all_shards and not stillborn)
        if not begun or self.config.option.collectonly:
            return
        self.conclusion = ledger.conclude("it was interrupted" if self.interrupted else None)
        if session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
            session.exitstatus = self._exit_status(self.conclusion)

    def _exit_status(self, conclusion: "Conclusion") -> pytest.ExitCode:
        """For what no item's own report tells: resumed results, stale entries, nothing verified."""
        if conclusion.verdict == "FAILED":
            return pytest.ExitCode.TESTS_FAILED
        if conclusion.errors or conclusion.verdict == "INCOMPLETE":
            return pytest.ExitCode.USAGE_ERROR
        verified = conclusion.verdict == "PASSED" or self._passes
        return pytest.ExitCode.OK if verified else pytest.ExitCode.NO_TESTS_COLLECTED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.conclusion and not self.standalone:
            from harness.report.terminal import print_summary

            text = io.StringIO()
            print_summary(self.conclusion.record, self.conclusion.baseline, text)
            terminalreporter.section("gradient harness")
            terminalreporter.write(text.getvalue().lstrip("\n"))
            for remark in self.conclusion.remarks:
                terminalreporter.line(remark.replace("--resume", "--harness-resume"))
            for error in self.conclusion.errors:
                terminalreporter.line(f"ERROR: {error}", red=True)
