"""Running one item so that, however it ends, its verdict and its inputs reach the controller."""

import os
import shutil
import time
import traceback
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from harness.engine import Task
from harness.model.errors import UsageError, one_line
from harness.model.failure import Failure
from harness.model.finding import Sample
from harness.model.result import Result
from harness.model.strictness import VerificationError
from harness.process.crash_logs import Watchdog, read_log
from harness.report.results_file import dumps, loads
from harness.suite import judging, known_crashes
from harness.suite.connection import Channel, WorkerProxy
from harness.suite.items import CaseItem
from harness.suite.lookahead import Lookahead
from harness.suite.options import Options

DEFAULT_TIMEOUT = 300.0
# Shrinking has a budget of its own, which the item's timeout must not cut short.
_SHRINKING_SECONDS = 30.0
# Beyond the timeout, for importing a framework.
_LOADING_SECONDS = 20.0


class Runner:
    def __init__(
        self,
        config: pytest.Config,
        options: Options,
        controller: Channel | WorkerProxy,
        folder: Path,
        slot: dict[str, Any] | None,
    ) -> None:
        self._controller = controller
        self._drafting = bool(options.draft_known)
        self._start_folder = config.invocation_params.dir
        # Only an xdist worker is replaced when it dies.
        self.replaceable = slot is not None
        self._remote = bool(slot and slot["remote"])
        self._error_dir = (folder if self._remote else Path(options.out)) / "failures"
        self._dead_devices: dict[str, str] = {}
        self._shrunk: dict[str, Sample | None] = {}
        self._lookahead = Lookahead()
        self._standalone = standalone = bool(config.option.harness_command)
        default_timeout = DEFAULT_TIMEOUT if standalone else 0
        self._timeout = default_timeout if options.timeout is None else options.timeout
        self._watchdog = None
        if self.replaceable:
            take_stderr = standalone and config.option.capture == "sys"
            self._watchdog = Watchdog(folder, self._timeout, take_stderr)

    def allow_loading(self) -> None:
        """Start the clock for loading a backend or a case file, which may hang as a kernel may."""
        if self._watchdog and self._standalone:
            self._watchdog.allow(_LOADING_SECONDS)

    def finish_loading(self) -> None:
        if self._watchdog and self._standalone:
            self._watchdog.__exit__()

    @property
    def error_dir(self) -> Path:
        """Relative, to keep replay commands short, unless a test has moved to another folder."""
        return self._error_dir if Path.cwd() == self._start_folder else self._start_folder / self._error_dir

    def run(self, item: CaseItem) -> Result:
        if why := self._dead_devices.get(item.entry.device):
            # It gets no result, so the run is partial and can be resumed.
            raise VerificationError(f"not run: {why}")
        started = time.perf_counter()
        with self._watchdog or nullcontext():
            result, task = self._judge(item)
            result.seconds = round(time.perf_counter() - started, 4)
            if task is None:
                return result
            if _may_have_lost_device(result) and (error := judging.device_error(item.entry, result)):
                self._give_up_on_device(item, task, result, error)
            elif result.status == "failed":
                self._explain(item, task, result)
        return result

    def _judge(self, item: CaseItem) -> tuple[Result, Task | None]:
        entry = item.entry
        try:
            self._lookahead.reach(item, self._watchdog.allow if self._watchdog else lambda: None)
            if known_crashes.expected(entry):
                return self._judge_apart(item), None
            return judging.judge(entry, self._drafting)
        except UsageError as error:
            message = str(error) if entry.id in str(error) else f"{entry.id}: {error}"
            self._controller.notify("not_judged", message)
            return judging.bare_result(entry, "skipped", message), None
        except pytest.skip.Exception as skip:
            return judging.bare_result(entry, "skipped", str(skip)), None
        except (Exception, SystemExit, pytest.fail.Exception) as error:
            frames = "".join(traceback.format_tb(error.__traceback__)[-3:]).rstrip()
            result = judging.bare_result(entry, "crashed", f"{entry.id}: {one_line(error)}\n{frames}")
            self._save_inputs(item, result)
            return result, None

    def _judge_apart(self, item: CaseItem) -> Result:
        """A failure is saved as it is: to shrink it here might end this process."""
        if self._watchdog:
            # The other process has a clock of its own.
            self._watchdog.__exit__()
        result = known_crashes.judge_apart(item.entry, self._drafting, self._timeout or DEFAULT_TIMEOUT)
        if result.status in ("failed", "crashed"):
            self._save_inputs(item, result)
        return result

    def _explain(self, item: CaseItem, task: Task, result: Result) -> None:
        from harness.failures.explain import explain

        # Shrinking tries other sizes, which may crash, so the controller gets the verdict first.
        self._controller.notify("provisional_result", item.nodeid, dumps(result))
        if self._watchdog:
            self._watchdog.allow(_SHRINKING_SECONDS)
        options = judging.replay_options(item.entry, item.path)
        may_shrink = partial(self._controller.call, "may_shrink")
        explain(task, result, self.error_dir, options, self._shrunk, may_shrink)
        if self.replaceable and item.entry.target.backend.device_problem(item.entry.device):
            self._restart(item, result)

    def _give_up_on_device(self, item: CaseItem, task: Task, result: Result, error: str) -> None:
        """A device-side assert is how a GPU refuses invalid input, but only a worker can go on after one."""
        if not self.replaceable or (not task.invalid and result.status != "known"):
            result.group = f"{result.op}: poisons the device"
            before = replace(result.failure, title="").worded() if result.failure else result.message
            result.fail(Failure(f"it left the device unusable: {error}", [before], result.id), "crashed")
        if self.replaceable:
            self._restart(item, result)
        if result.status in ("failed", "crashed"):
            self._save_inputs(item, result)
        why = f"{result.id} left {result.device} unusable, and only a worker (-n 1) can be replaced"
        self._dead_devices[result.device] = why
        self._controller.notify("stopped_early", f"{why}: the run stopped")

    def _restart(self, item: CaseItem, result: Result) -> None:
        """End this process, so that xdist starts a fresh one."""
        self._controller.call("provisional_result", item.nodeid, dumps(result), True)
        os._exit(1)

    def report_crash(self, item: CaseItem, crash: dict[str, Any]) -> None:
        """Finish the verdict on the item that this worker's predecessor died in, without running it."""
        self._lookahead.pause()
        folder = Path(crash["folder"])
        timed_out, fatal_error, evidence = read_log(folder)
        cause = crash["cause"]
        if timed_out:
            cause = f"it timed out, still running after {self._timeout:g} s"
        elif fatal_error and "died of" not in cause:
            cause = f"the process died ({fatal_error})"
        result = loads(crash["result"]) if crash["result"] else None
        if result is None:
            message = "\n  ".join([f"{item.name}: {cause}", *evidence])
            result = judging.bare_result(item.entry, "crashed", message)
            result.group = f"{result.op}: {cause}"
        elif not crash["restarting"]:
            result.remark(f"not shrunk: on other inputs, {cause}", *evidence)
        # First without the inputs, in case it was building them that took all the memory.
        self._controller.notify("result", dumps(result), None)
        if result.status in ("failed", "crashed"):
            if result.saved is None:
                self._save_inputs(item, result)
            self.deliver(result)
        shutil.rmtree(folder, ignore_errors=True)

    def _save_inputs(self, item: CaseItem, result: Result) -> None:
        from harness.failures import record, store

        options = judging.replay_options(item.entry, item.path)
        try:
            # This builds the user's case again. Replaying its inputs runs the whole task.
            task = judging.task_for(item.entry)
            inputs = record.task_record(task, result.message, options) | record.crash_record(task.call)
            store.attach(inputs, result, self.error_dir)
        except Exception as error:
            result.remark(f"not saved: {one_line(error)}")

    def deliver(self, result: Result) -> None:
        file = None
        if self._remote and result.saved:
            with suppress(OSError):
                file = Path(result.saved).read_bytes()
                Path(result.saved).unlink()
        self._controller.notify("result", dumps(result), file)

    def deliver_unrun(self, item: CaseItem, report: pytest.TestReport) -> None:
        """For an item that a mark, or a failed set-up, kept from running."""
        why = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
        self.deliver(judging.bare_result(item.entry, "skipped", why))


def _may_have_lost_device(result: Result) -> bool:
    """On the CPU a kernel can lose a GPU only by raising, which a clean pass rules out."""
    raised = any(outcome.refused or outcome.message for outcome in result.checks.values())
    return raised or result.status != "passed" or result.device != "cpu"
