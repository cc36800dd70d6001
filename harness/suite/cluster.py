"""The controller's side of pytest-xdist: a channel to each worker, and what follows when one dies."""

import json
import shutil
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from harness.process.crash_logs import cause_of_death, read_log
from harness.suite import orphans, xdist_internals
from harness.suite.connection import WorkerProxy
from harness.suite.controller import Controller, WorkerSlot


class Cluster:
    def __init__(self, config: pytest.Config, specs: Sequence[Any]) -> None:
        self._controller = controller = Controller.of(config)
        controller.slots = [
            WorkerSlot(xdist_internals.name_of(spec), xdist_internals.is_remote(spec)) for spec in specs
        ]
        # A replacement is started from the very spec of the worker that died.
        self._slots = {id(spec): slot for spec, slot in zip(specs, controller.slots)}
        self._proxies: dict[Any, WorkerProxy] = {}
        self._collected: set[Any] = set()
        self._started: set[str] = set()
        # Of the worker that went down last.
        self._cause, self._interrupted = "", False
        # A user's own pytest run keeps xdist's scheduler, unless its workers may have different devices.
        mixed = len(set(map(str, specs))) > 1
        controller.routes_by_device = config.option.dist == "load" and (controller.standalone or mixed)
        self._servers = xdist_internals.SocketServers(config, specs) if controller.standalone else None

    def pytest_configure_node(self, node: Any) -> None:
        slot = self._slots[id(node.gateway.spec)]
        proxy = self._proxies[node] = WorkerProxy(self._controller, slot)
        channel = node.gateway.newchannel()
        channel.setcallback(partial(self._receive, proxy, channel))
        neighbours = [id(other) for other in self._controller.slots if other.host == slot.host]
        node.workerinput["harness"] = {
            "channel": channel,
            "remote": slot.remote,
            "workers_on_host": len(neighbours),
            "rank_on_host": neighbours.index(id(slot)),
        }
        if self._controller.standalone and not slot.remote:
            orphans.kill_when_dead(xdist_internals.process_of(node))
        if self._servers:
            self._servers.started(node.gateway.spec)

    def _receive(self, proxy: WorkerProxy, channel: Any, message: tuple[str, bool, Any]) -> None:
        method, wants_answer, arguments = message
        answer = proxy.call(method, *arguments)
        if wants_answer:
            with suppress(OSError):
                channel.send(answer)

    @pytest.hookimpl(tryfirst=True)
    def pytest_xdist_make_scheduler(self, config: pytest.Config, log: Any) -> Any:
        if not self._controller.routes_by_device:
            return None
        return xdist_internals.DeviceScheduling(
            config, log, lambda node: self._proxies[node].slot.unreachable_suffixes
        )

    def pytest_xdist_node_collection_finished(self, node: Any) -> None:
        self._collected.add(node)
        self._proxies[node].slot.collected = True
        self._controller.stop_if_aborted()

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._started.add(nodeid)

    def pytest_testnodedown(self, node: Any, error: object) -> None:
        controller, proxy = self._controller, self._proxies[node]
        self._interrupted = error == "keyboard-interrupt"
        if not error or (not controller.standalone and proxy.folder is None):
            proxy.slot.collected |= not error
            return
        self._cause = cause_of_death(xdist_internals.exit_code(node, error))
        if self._servers and not self._servers.can_restart(node.gateway.spec):
            controller.abort(f"the connection to {proxy.slot.host} was lost")
        # A worker that dies while it loads would die again each time that it was replaced.
        elif controller.standalone and node not in self._collected and not proxy.reporting_crash:
            log = read_log(Path(proxy.folder)) if proxy.folder and not proxy.slot.remote else None
            where = f" on {proxy.slot.host}" if proxy.slot.host else ""
            why = self._cause if isinstance(error, str) else str(error).strip().splitlines()[-1]
            if log and log.timed_out:
                why = "it timed out; if loading builds kernels, raise --timeout"
            headline = f"a worker{where} could not load the backend and cases: {why}"
            controller.abort("\n  ".join([headline, *(log.lines if log else ())]))
        controller.stop_if_aborted()

    def pytest_handlecrashitem(self, crashitem: str, report: Any, sched: Any) -> None:
        """Leave the item to the replacement, which can rebuild its inputs and read the dead worker's log."""
        controller, proxy = self._controller, self._proxies[report.node]
        if proxy.folder is None:
            return
        if self._interrupted or crashitem not in self._started:
            # The item is not to blame.
            self._started.discard(crashitem)
            if controller.standalone:
                sched.mark_test_pending(crashitem)
            return
        nodeid, verdict, restarting = proxy.provisional or (None, None, False)
        if nodeid != crashitem:
            verdict, restarting = None, False
        with controller.lock:
            if proxy.shrinking:
                controller.fatal_to_shrink.add(proxy.shrinking)
            crash = {"nodeid": crashitem, "folder": proxy.folder, "cause": self._cause}
            proxy.slot.crash = crash | {"result": verdict, "restarting": restarting}
        if verdict:
            _restate(report, json.loads(verdict))

    @pytest.hookimpl(wrapper=True)
    def pytest_sessionfinish(self) -> Any:
        if self._servers:
            self._servers.forget_the_lost()
            # Any that are still at work have been interrupted, and may be stuck in native code.
            for node in self._proxies:
                xdist_internals.kill_if_busy(node)
        try:
            return (yield)
        finally:
            for proxy in self._proxies.values():
                if proxy.folder and not proxy.slot.remote:
                    shutil.rmtree(proxy.folder, ignore_errors=True)


def _restate(report: Any, result: dict[str, Any]) -> None:
    """Make xdist's report of a crash tell the verdict that the worker had already reached."""
    message = result.get("message", "")
    if result["status"] in ("failed", "crashed"):
        report.longrepr = message
    elif result["status"] == "passed":
        report.outcome, report.longrepr = "passed", None
    else:
        report.outcome, report.longrepr = "skipped", (report.fspath, 0, f"{result['status']}: {message}")
