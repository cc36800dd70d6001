"""The controller's side of pytest-xdist: a channel to each worker, and what follows when one dies."""

import json
import shutil
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from harness.suite import hosts
from harness.suite.controller import Controller
from harness.suite.seats import Place, Seat


class Cluster:
    def __init__(self, config: pytest.Config, specs: Sequence[Any]) -> None:
        self._controller = controller = Controller.of(config)
        controller.places = [Place(hosts.name_of(spec), hosts.is_remote(spec)) for spec in specs]
        # A replacement is started from the very spec of the worker that died.
        self._places = {id(spec): place for spec, place in zip(specs, controller.places)}
        self._seats: dict[Any, Seat] = {}
        self._collected: set[Any] = set()
        self._running: dict[Any, str] = {}
        self._cause = ""
        # Other people's runs keep xdist's own scheduler, unless their workers may differ.
        mixed = len(set(map(str, specs))) > 1
        controller.routes_by_device = config.option.dist == "load" and (controller.standalone or mixed)
        self._relays = hosts.Relays(config, specs) if controller.standalone else None

    def pytest_configure_node(self, node: Any) -> None:
        place = self._places[id(node.gateway.spec)]
        seat = self._seats[node] = Seat(self._controller, place)
        channel = node.gateway.newchannel()
        channel.setcallback(partial(self._receive, seat, channel))
        neighbours = [id(each) for each in self._controller.places if each.host == place.host]
        node.workerinput["harness"] = {
            "channel": channel,
            "remote": place.remote,
            "workers_on_host": len(neighbours),
            "rank_on_host": neighbours.index(id(place)),
        }
        if self._relays:
            self._relays.started(node.gateway.spec)

    def _receive(self, seat: Seat, channel: Any, message: tuple[str, bool, Any]) -> None:
        method, wants_answer, arguments = message
        with self._controller.lock:
            answer = getattr(seat, method)(*arguments)
        if wants_answer:
            with suppress(OSError):
                channel.send(answer)

    @pytest.hookimpl(tryfirst=True)
    def pytest_xdist_make_scheduler(self, config: pytest.Config, log: Any) -> Any:
        if not self._controller.routes_by_device:
            return None
        from harness.suite.routing import DeviceScheduling

        return DeviceScheduling(config, log, lambda node: self._seats[node].place.endings_out_of_reach)

    def pytest_xdist_node_collection_finished(self, node: Any) -> None:
        self._collected.add(node)
        self._seats[node].place.collected = True
        self._controller.stop_if_refused()

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "setup":
            self._running[report.node] = report.nodeid
        elif report.when == "teardown":
            self._running.pop(report.node, None)

    def pytest_testnodedown(self, node: Any, error: object) -> None:
        controller, seat = self._controller, self._seats[node]
        if error == "keyboard-interrupt":
            self._running.pop(node, None)
        if not error or (not controller.standalone and seat.folder is None):
            seat.place.collected |= not error
            return
        from harness.suite.crashes import cause_of_death, read_log

        self._cause = cause_of_death(hosts.exit_code(node, error))
        if self._relays and not self._relays.can_restart(node.gateway.spec):
            controller.refuse(f"the connection to {seat.place.host} was lost")
        # A worker that dies while it loads would die again each time that it was replaced.
        elif controller.standalone and node not in self._collected and not seat.examining:
            log = read_log(Path(seat.folder)).lines if seat.folder and not seat.place.remote else []
            where = f" on {seat.place.host}" if seat.place.host else ""
            why = self._cause if isinstance(error, str) else str(error).strip().splitlines()[-1]
            controller.refuse(
                "\n  ".join([f"a worker{where} could not load the backend and cases: {why}", *log])
            )
        controller.stop_if_refused()

    def pytest_handlecrashitem(self, crashitem: str, report: Any, sched: Any) -> None:
        """Leave the item to the replacement, which can rebuild its inputs and read the dead worker's log."""
        controller, seat = self._controller, self._seats[report.node]
        if seat.folder is None:
            return
        if self._running.pop(report.node, None) != crashitem:
            # It had only been handed the item.
            if controller.standalone:
                sched.mark_test_pending(crashitem)
            return
        nodeid, verdict, retired = seat.pending_verdict or (None, None, False)
        if nodeid != crashitem:
            verdict, retired = None, False
        with controller.lock:
            if seat.shrinking:
                controller.fatal_to_shrink.add(seat.shrinking)
            crash = {"nodeid": crashitem, "folder": seat.folder, "cause": self._cause}
            seat.place.crash = crash | {"last_words": verdict, "retired": retired}
        if verdict:
            _restate(report, json.loads(verdict))

    @pytest.hookimpl(wrapper=True)
    def pytest_sessionfinish(self) -> Any:
        if self._relays:
            self._relays.forget_the_lost()
            # Any that are still at work have been interrupted, and may be stuck in native code.
            for node in self._seats:
                hosts.kill_if_busy(node)
        try:
            return (yield)
        finally:
            for seat in self._seats.values():
                if seat.folder and not seat.place.remote:
                    shutil.rmtree(seat.folder, ignore_errors=True)


def _restate(report: Any, result: dict[str, Any]) -> None:
    """Make xdist's report of a crash tell the verdict that the worker had already reached."""
    message = result.get("message", "")
    if result["status"] in ("failed", "crashed"):
        report.longrepr = message
    elif result["status"] == "passed":
        report.outcome, report.longrepr = "passed", None
    else:
        report.outcome, report.longrepr = "skipped", (report.fspath, 0, f"{result['status']}: {message}")
