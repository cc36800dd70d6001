"""What every process of `harness run` changes in pytest."""

import gc
import json
import signal
from typing import Any

import pytest

from harness.suite import resources, xdist_internals


def configure(config: pytest.Config) -> None:
    command = json.loads(config.option.harness_command)
    slot = getattr(config, "workerinput", {}).get("harness")
    if slot:
        # Ctrl-C reaches the whole process group, and is the controller's to answer.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        resources.limit_threads(slot["workers_on_host"])
        # What is imported and collected stays to the end, so there is no garbage to look for yet.
        gc.disable()
        if command["bare"]:
            config.pluginmanager.register(_WithoutReports(), "harness-without-reports")
        if slot["workers_on_host"] > 1 and not any(":" in device for device in command["device"]):
            resources.take_one_gpu(slot["rank_on_host"])
    if slot or not shows_pytest_output(config):
        _silence(config)
    config.pluginmanager.register(_Collection(command["paths"]), "harness-collection")


def shows_pytest_output(config: pytest.Config) -> bool:
    option = config.option
    return bool(option.verbose > 0 or option.collectonly or option.usepdb or option.durations is not None)


def _silence(config: pytest.Config) -> None:
    """This also spares the memory in which pytest's reporter keeps every report."""
    config.pluginmanager.unregister(name="terminalreporter")
    xdist_internals.silence(config)


class _WithoutReports:
    """Three reports of each item would go to the controller, where nothing reads them."""

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool | None:
        # Only a mark gives the set-up something to do.
        if any(item.iter_markers()):
            return None
        hook = item.config.hook
        hook.pytest_runtest_logstart(nodeid=item.nodeid, location=("", None, ""))
        stops = pytest.exit.Exception, KeyboardInterrupt
        pytest.CallInfo.from_call(lambda: hook.pytest_runtest_call(item=item), "call", stops)
        return True


class _Collection:
    """Collects case files under names that are the same on every host, and nothing else."""

    def __init__(self, paths: list[str]) -> None:
        self._paths = paths

    @pytest.hookimpl(tryfirst=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> pytest.CollectReport | None:
        if not isinstance(collector, pytest.Session):
            return None
        from harness.suite import case_files
        from harness.suite.worker import Worker

        files: list[Any] = []
        with Worker.of(collector.config).aborting_on_error():
            for name, path in case_files.find(self._paths).items():
                files.append(case_files.CaseFile.from_parent(collector, path=path, nodeid=name))
        return pytest.CollectReport(collector.nodeid, "passed", None, files)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        # Otherwise each full garbage collection walks every item, which makes a run quadratic.
        gc.freeze()
        if hasattr(session.config, "workerinput"):
            gc.enable()
        else:
            session.config.add_cleanup(gc.unfreeze)
