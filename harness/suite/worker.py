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

from harness.backends.self_check import self_check
from harness.model.case import CaseSet
from harness.model.errors import UsageError
from harness.model.result import Result
from harness.suite import resources
from harness.suite.fingerprint import Fingerprint
from harness.suite.items import CaseItem
from harness.suite.link import ChannelLink, DirectLink, Link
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
        place = getattr(config, "workerinput", {}).get("harness")
        self.link: Link
        if place:
            self.link = ChannelLink(place["channel"])
            resources.limit_threads(place["workers_on_host"])
        else:
            from harness.suite.controller import Controller

            self.link = DirectLink(Controller.of(config).new_seat())
        folder = Path(tempfile.mkdtemp(prefix="harness-"))
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
        self.briefing = self.link.ask("arrive", str(folder))
        self.refused = self.briefing["refused"]
        self.options = Options(**self.briefing["options"])
        self.targets = Targets(self.options, self._agree_on_devices)
        self.selection = Selection(self.targets)
        self.fingerprint = Fingerprint(config.invocation_params.dir)
        self.runner = Runner(config, self.options, self.link, folder, place)
        self._checked_libraries: set[tuple[Target, str]] = set()

    @contextmanager
    def refusing(self) -> Iterator[None]:
        """Hand a usage error to the controller, which ends the run with that one message."""
        try:
            yield
        except UsageError as error:
            self.refused = True
            self.link.tell("refuse", str(error))

    def items_for(self, collector: pytest.Collector, case_set: CaseSet) -> list[pytest.Item]:
        module = collector.getparent(pytest.Module)
        items: list[pytest.Item] = []
        if module and not self.refused:
            with self.refusing():
                entries = self.selection.entries(case_set, module.obj)
                items += [CaseItem.from_parent(collector, name=e.id, entry=e, worker=self) for e in entries]
        # With no worker to replace, pytest-timeout can still break into Python code.
        if (
            self.options.timeout
            and not self.runner.replaceable
            and self.config.pluginmanager.has_plugin("timeout")
        ):
            for item in items:
                item.add_marker(pytest.mark.timeout(self.options.timeout))
        return items

    def _agree_on_devices(self, backend: str, problems: dict[str, str | None]) -> dict[str, str]:
        while (missing := self.link.ask("offer_devices", backend, problems)) is None:
            time.sleep(0.05)
        return dict(missing)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, None, None]:
        """After -k and the like, so that what they leave is sharded evenly."""
        if not self.refused:
            with self.refusing():
                self.selection.confirm([item.entry for item in items if isinstance(item, CaseItem)])
        yield
        cases = [item for item in items if isinstance(item, CaseItem)]
        selected = len(cases)
        if numbers := self.options.shard_numbers:
            cases = [
                item for item, kept in zip(cases, shard([each.entry for each in cases], *numbers)) if kept
            ]
        if not self.refused:
            with self.refusing():
                self._report_collection(cases, selected)
        done = set(self.briefing["done"])
        left = {item for item in cases if item.name not in done}
        self.briefing["done"] = []
        items[:] = (
            [] if self.refused else [each for each in items if each in left or not isinstance(each, CaseItem)]
        )
        if crash := self.briefing["crash"]:
            for item in cases:
                if item.nodeid == crash["nodeid"]:
                    self.runner.examine(item, crash)

    def _report_collection(self, cases: list[CaseItem], selected: int) -> None:
        targets = list(self.targets.loaded.values())
        if changed := self.fingerprint.changed(self.briefing["code"]):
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
        facts = {
            "count": len(cases),
            "count_in_all_shards": selected,
            "items": hashlib.sha256(ids.encode()).hexdigest(),
            "environment": {
                "python": platform.python_version(),
                "platform": platform.platform(),
                **versions,
                "backends": backends,
            },
            "not_run": self.targets.not_run,
        }
        self.link.tell("loaded", self.fingerprint.news(targets, libraries=True))
        if refusal := self.link.ask("collected", facts):
            raise UsageError(refusal)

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
        key = (item.entry.target, item.entry.case_set.op.name)
        first = ":" in item.entry.target.spec and key not in self._checked_libraries
        self._checked_libraries.add(key)
        if news := self.fingerprint.news(self.targets.loaded.values(), libraries=first):
            self.link.tell("loaded", news)
        self.runner.deliver(result)
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        if report.when == "setup" and not report.passed and isinstance(item, CaseItem):
            self.runner.deliver_unrun(item, report)
        return report
