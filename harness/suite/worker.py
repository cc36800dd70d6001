"""The process that collects cases and judges them: an xdist worker, or pytest itself without one."""

import hashlib
import platform
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pytest

from harness.backends.loading import BUILT_IN
from harness.backends.self_check import self_check
from harness.model.case import CaseSet, Invalid
from harness.model.errors import UsageError
from harness.model.result import Result
from harness.suite import known_crashes, resources, spelling
from harness.suite.connection import ChannelConnection, Connection, DirectConnection
from harness.suite.controller import Controller
from harness.suite.coordination import pytest_filters
from harness.suite.entries import Entry
from harness.suite.fingerprint import Fingerprint
from harness.suite.items import CaseItem
from harness.suite.options import Options
from harness.suite.running import Runner
from harness.suite.selection import Selection, shard
from harness.suite.targets import Target, Targets

_NAME = "harness-worker"


class Worker:
    @classmethod
    def of(cls, config: pytest.Config) -> "Worker":
        """The process's one Worker, made when it is first needed."""
        if not config.pluginmanager.has_plugin(_NAME):
            config.pluginmanager.register(cls(config), _NAME)
        worker: Any = config.pluginmanager.get_plugin(_NAME)
        return worker

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        slot = getattr(config, "workerinput", {}).get("harness")
        self.controller: Connection
        if slot:
            self.controller = ChannelConnection(slot["channel"])
            resources.limit_threads(slot["workers_on_host"])
        else:
            self.controller = DirectConnection(Controller.of(config).local_proxy())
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
        self._cases_by_op: dict[str, set[str]] = defaultdict(set)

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
        self._cases_by_op[case_set.op.name].update(case_set.cases)
        if module and not self.aborted:
            with self.aborting_on_error():
                run, strict = self.run, bool(self.options.strict)
                for entry in self.selection.entries(case_set, module.obj):
                    items.append(
                        CaseItem.from_parent(collector, name=entry.id, entry=entry, run=run, strict=strict)
                    )
        # With no worker to replace, pytest-timeout can still break into Python code.
        if (
            self.options.timeout
            and not self.runner.replaceable
            and self.config.pluginmanager.has_plugin("timeout")
        ):
            for item in items:
                if not known_crashes.expected(item.entry):
                    item.add_marker(pytest.mark.timeout(self.options.timeout))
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
                self._confirm(entries)
        yield
        cases = [item for item in items if isinstance(item, CaseItem)]
        facts = {
            "count_in_all_shards": len(cases),
            "deselection": self._deselection(len(entries), len(cases)),
            "errors": session.testsfailed,
            "required": self.selection.required(entries, whole=self._is_whole),
        }
        if numbers := self.options.shard_numbers:
            cases = [
                item for item, kept in zip(cases, shard([each.entry for each in cases], *numbers)) if kept
            ]
        if not self.aborted:
            with self.aborting_on_error():
                self._report_collection(cases, facts)
        done = set(self.setup["done"])
        left = {item for item in cases if item.name not in done}
        self.setup["done"] = []
        items[:] = (
            [] if self.aborted else [each for each in items if each in left or not isinstance(each, CaseItem)]
        )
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
        return bool(self.config.option.harness_command) and not (self.options.op or self.options.paths)

    def _confirm(self, entries: list[Entry]) -> None:
        """Refuse a slip in a name, and note each op that is listed and has no item."""
        self.selection.confirm(entries)
        not_run = self.targets.not_run
        not_run |= spelling.unmatched(list(self.targets.loaded.values()), self._cases_by_op)
        if self._is_whole and not self.options.dtype:
            present = {(entry.target, entry.case_set.op.name) for entry in entries}
            for target in self.targets.requested():
                for op in target.backend.ops:
                    if (target, op) not in present:
                        not_run.setdefault(
                            f"op {op}", f"{target.backend.name} lists it, but no case is for it"
                        )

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
            each.backend.name: {"level": each.level, "devices": list(each.devices)}
            | {package: str(number) for package, number in each.backend.versions().items()}
            for each in targets
        }
        versions = {name: version(name) for name in ("gradient-harness", "numpy", "scipy")}
        ids = "\n".join(sorted(item.name for item in cases))
        facts |= {
            "count": len(cases),
            "items": hashlib.sha256(ids.encode()).hexdigest(),
            "environment": {
                "python": platform.python_version(),
                "platform": platform.platform(),
                **versions,
                "backends": backends,
            },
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
        key = (item.entry.target, item.entry.case_set.op.name, item.entry.dtype)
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
    if not isinstance(item, CaseItem) or item.entry.device == "cpu":
        return False
    return isinstance(item.entry.case_set.cases[item.entry.case], Invalid)
