"""The process that collects cases and judges them: an xdist worker, or pytest itself without one."""

import hashlib
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from itertools import compress
from pathlib import Path
from typing import Any

import pytest

from harness.backends.loading import BUILT_IN
from harness.backends.self_check import self_check
from harness.model.case import CaseSet
from harness.model.errors import UsageError
from harness.model.result import Result
from harness.report.results_file import platform_versions
from harness.suite import known_crashes, resources
from harness.suite.connection import Channel, WorkerProxy
from harness.suite.controller import Controller, Plugin, WorkerSlot, pytest_filters
from harness.suite.fingerprint import Fingerprint
from harness.suite.items import CaseItem
from harness.suite.options import Options
from harness.suite.running import Runner
from harness.suite.selection import Selection, shard
from harness.suite.targets import Target, Targets


class Worker(Plugin):
    def __init__(self, config: pytest.Config) -> None:
        super().__init__(config)
        slot = getattr(config, "workerinput", {}).get("harness")
        self.controller: Channel | WorkerProxy
        if slot:
            self.controller = Channel(slot["channel"])
            resources.limit_threads(slot["workers_on_host"])
        else:
            self.controller = WorkerProxy(Controller.of(config), WorkerSlot())
            Controller.of(config).slots.append(self.controller.slot)
        folder = Path(tempfile.mkdtemp(prefix="harness-"))
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
        self.setup = self.controller.call("register", str(folder))
        self.aborted = self.setup["aborted"]
        self.options = Options(**self.setup["options"])
        self.targets = Targets(self.options, self._agree_on_devices)
        self.selection = Selection(self.targets)
        self.fingerprint = Fingerprint(config.invocation_params.dir)
        self.runner = Runner(config, self.options, self.controller, folder, slot)
        self.runner.allow_loading()
        self._checked_libraries: set[tuple[Target, str, str]] = set()

    @contextmanager
    def aborting_on_error(self) -> Iterator[None]:
        """Hand a usage error to the controller, which ends the run with that one message."""
        try:
            yield
        except UsageError as error:
            self.aborted = True
            self.controller.notify("abort", str(error))

    def items_for(self, collector: pytest.Collector, case_set: CaseSet) -> list[pytest.Item]:
        module = collector.getparent(pytest.Module)
        items: list[CaseItem] = []
        self.runner.allow_loading()
        if module and not self.aborted:
            with self.aborting_on_error():
                make = partial(
                    CaseItem.from_parent, collector, run=self.run, strict=bool(self.options.strict)
                )
                entries = self.selection.entries(case_set, module.obj)
                items = [make(name=entry.id, entry=entry) for entry in entries]
        # With no worker to replace, pytest-timeout can still break into Python code.
        timeout = self.config.pluginmanager.has_plugin("timeout") and self.options.timeout
        if timeout and not self.runner.replaceable:
            for item in items:
                if not known_crashes.expected(item.entry):
                    item.add_marker(pytest.mark.timeout(timeout))
        return [*items]

    def _agree_on_devices(self, backend: str, problems: dict[str, str | None]) -> dict[str, str]:
        while (missing := self.controller.call("offer_devices", backend, problems)) is None:
            self.runner.allow_loading()
            time.sleep(0.05)
        return dict(missing)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, session: pytest.Session, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        """After -k and the like, so that what they leave is sharded evenly."""
        entries = [item.entry for item in items if isinstance(item, CaseItem)]
        if not self.aborted:
            with self.aborting_on_error():
                self.selection.confirm(entries, self._is_whole)
        yield
        cases = [item for item in items if isinstance(item, CaseItem)]
        facts = {
            "count_in_all_shards": len(cases),
            "deselection": self._deselection(len(entries), len(cases)),
            "errors": session.testsfailed,
            "required": self.selection.required(entries, whole=self._is_whole),
        }
        if numbers := self.options.shard_numbers:
            cases = list(compress(cases, shard([item.entry for item in cases], *numbers)))
        if not self.aborted:
            with self.aborting_on_error():
                self._report_collection(cases, facts)
        done, self.setup["done"] = set(self.setup["done"]), []
        left = {item for item in cases if item.name not in done}
        kept = [item for item in items if item in left or not isinstance(item, CaseItem)]
        items[:] = [] if self.aborted else kept
        if not self.runner.replaceable:
            # Invalid input may leave a GPU unusable, and no other process would take over.
            items.sort(key=_may_kill_device)
        self.runner.finish_loading()
        if crash := self.setup["crash"]:
            for item in cases:
                if item.nodeid == crash["nodeid"]:
                    self.runner.report_crash(item, crash)

    @property
    def _is_whole(self) -> bool:
        """Whether every op of each backend was asked for. Under plain pytest, the paths choose."""
        return self.standalone and not (self.options.op or self.options.paths)

    def _deselection(self, collected: int, selected: int) -> str | None:
        """How items were left out by something other than the options that describe the run."""
        config = self.config
        # It skips whole files, whose items cannot be counted.
        if config.getoption("lf", False) and config.cache.get("cache/lastfailed", {}):
            return "--lf ran only the last failures"
        if selected < collected and pytest_filters(config).keys() <= {"paths"}:
            return f"pytest selected {selected:,} of {collected:,} items"
        return None

    def _report_collection(self, cases: list[CaseItem], facts: dict[str, Any]) -> None:
        targets = list(self.targets.loaded.values())
        if changed := self.fingerprint.changed(self.setup["code"]):
            more = f" and {len(changed) - 1} more" if changed[1:] else ""
            raise UsageError(f"cannot resume: {changed[0]}{more} changed since the checkpoint was saved")
        if not self.config.option.collectonly:
            self._self_check(cases)
        backends = {
            target.backend.name: {"level": target.level, "devices": list(target.devices)}
            | {package: str(number) for package, number in target.backend.versions().items()}
            for target in targets
        }
        versions = {name: version(name) for name in ("gradient-harness", "numpy", "scipy")}
        environment = platform_versions() | versions | {"backends": backends}
        ids = "\n".join(sorted(item.name for item in cases))
        facts |= {
            "count": len(cases),
            "items": hashlib.sha256(ids.encode()).hexdigest(),
            "environment": environment,
            "not_run": self.targets.not_run,
        }
        self.controller.notify("loaded", self.fingerprint.news(targets, libraries=True))
        if error := self.controller.call("collected", facts):
            raise UsageError(error)

    def _self_check(self, cases: list[CaseItem]) -> None:
        dtypes: dict[tuple[Target, str], set[str]] = defaultdict(set)
        for item in cases:
            dtypes[item.entry.target, item.entry.device].add(item.entry.dtype)
        for (target, device), names in dtypes.items():
            if not target.devices[device] and (why := self_check(target.backend, device, sorted(names))):
                self.targets.not_run[f"self-check of {target.backend.name}"] = why

    def run(self, item: CaseItem) -> Result:
        result = self.runner.run(item)
        # A kernel may import its module, or load its library, only when it is first called.
        key = (item.entry.target, item.entry.op, item.entry.dtype)
        first = item.entry.target.spec not in BUILT_IN and key not in self._checked_libraries
        self._checked_libraries.add(key)
        if news := self.fingerprint.news(self.targets.loaded.values(), libraries=first):
            self.controller.notify("loaded", news)
        self.runner.deliver(result)
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        if report.when == "setup" and not report.passed and isinstance(item, CaseItem):
            self.runner.deliver_unrun(item, report)
        return report


def _may_kill_device(item: pytest.Item) -> bool:
    return isinstance(item, CaseItem) and item.entry.device != "cpu" and item.entry.invalid
