"""The process that started the run: it hears from every worker, and writes the reports at the end."""

import io
import re
from typing import TYPE_CHECKING, Any

import pytest

from harness.suite.coordination import Coordinator

if TYPE_CHECKING:
    from harness.suite.recording import Conclusion

_NAME = "harness-controller"


class Controller(Coordinator):
    @classmethod
    def of(cls, config: pytest.Config) -> "Controller":
        if not config.pluginmanager.has_plugin(_NAME):
            config.pluginmanager.register(cls(config), _NAME)
        controller: Any = config.pluginmanager.get_plugin(_NAME)
        return controller

    def __init__(self, config: pytest.Config) -> None:
        super().__init__(config)
        self.interrupted = False
        self.conclusion: Conclusion | None = None
        self._other_tests_passed = False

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
        self.conclusion = recorder.conclude()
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

            text = io.StringIO()
            print_summary(self.conclusion.overview.record, self.conclusion.baseline, text)
            terminalreporter.section("gradient harness")
            summary = re.sub(
                r"(?<= )--(op|no-strict|strict)(?=,|$)", r"--harness-\1", text.getvalue(), flags=re.M
            )
            terminalreporter.write(summary.lstrip("\n"))
            for remark in self.conclusion.remarks:
                terminalreporter.line(remark.replace("--resume", "--harness-resume"))
            for error in self.conclusion.errors:
                terminalreporter.line(f"ERROR: {error}", red=True)
