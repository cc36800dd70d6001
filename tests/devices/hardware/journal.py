"""A pytest plugin that writes down each outcome as it comes, and leaves out the tests that have one."""

import json
import os
import sys
from pathlib import Path

import pytest

from tests.devices.hardware.steps import read_journal


def pytest_addoption(parser):
    parser.addoption("--journal", type=Path, help="the file of outcomes, one JSON object to a line")


def pytest_configure(config):
    is_worker = hasattr(config, "workerinput")
    config.pluginmanager.register(Worker() if is_worker else Writer(config.option.journal))


class Writer:
    def __init__(self, path):
        self._path = path
        self._finished = list(read_journal(path)[1])

    def _write(self, **entry):
        with self._path.open("a") as file:
            # The line break comes first, so that it also ends a line that a killed run left torn.
            file.write(f"\n{json.dumps(entry)}")

    def pytest_configure_node(self, node):
        # Not read by the worker itself: one that replaces another must collect the same tests.
        node.workerinput["finished"] = self._finished

    def pytest_xdist_node_collection_finished(self, ids):
        self._write(collected=list(ids))

    def pytest_collectreport(self, report):
        if not report.passed:
            self._note(report)

    def pytest_runtest_logreport(self, report):
        if not report.passed:
            self._note(report)
        elif report.when == "teardown":
            # After a failure or a skip too: the gravest outcome of a test is the one that counts.
            self._write(id=report.nodeid, outcome="passed", text="")

    def _note(self, report):
        text = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
        self._write(id=report.nodeid, outcome=report.outcome, text=text)


class Worker:
    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, config, items):
        finished = set(config.workerinput["finished"])
        items[:] = [item for item in items if item.nodeid not in finished]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item):
        """A test that kills the device fails, and the tests after it get a new process."""
        # A test that has the stand-in's fixture may kill it on purpose.
        device = None if "toy" in item.fixturenames else item.funcargs.get("device")
        try:
            return (yield)
        finally:
            if device and not _is_alive(device):
                print(f"{item.nodeid} left {device} unusable", file=sys.__stderr__, flush=True)
                os._exit(1)


def _is_alive(device):
    import torch

    try:
        return torch.ones(1, device=device).item() == 1
    except RuntimeError:
        return False
