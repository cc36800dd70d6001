"""What the controller knows of its workers, and the messages that they send it.

Every xdist run has a controller, so nothing more is loaded until a worker has met a case.
"""

import json
import threading
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from harness.model.errors import UsageError
from harness.suite.options import Options, resolve

if TYPE_CHECKING:
    from harness.suite.recording import Recorder


@dataclass
class WorkerSlot:
    """One worker's position in the run, which its replacement takes over."""

    host: str = ""
    # Whether its files are out of the controller's reach.
    remote: bool = False
    # By backend, then by device: why it cannot be used here, or None.
    problems: dict[str, dict[str, str | None]] = field(default_factory=dict)
    collected: bool = False
    # For the replacement to report.
    crash: dict[str, Any] | None = None

    @property
    def unreachable_suffixes(self) -> tuple[str, ...]:
        """How the ids end of the items that need a device which is not here."""
        offers = self.problems.items()
        return tuple(f"-{backend}-{device}" for backend, each in offers for device in each if each[device])


class Coordinator:
    """The state that all workers share."""

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.standalone = bool(config.option.harness_command)
        self.lock = threading.RLock()
        self.recorder: Recorder | None = None
        self.slots: list[WorkerSlot] = []
        # Whether the scheduler keeps an item from a worker that lacks its device.
        self.routes_by_device = False
        self.fatal_to_shrink: set[str] = set()
        # The first reason why the run cannot go on.
        self.usage_error: str | None = None

    def open(self, options: Options | None = None) -> "Recorder":
        if self.recorder is None:
            from harness.suite.recording import Recorder

            folder, option = self.config.invocation_params.dir, self.config.option
            given = {each.name: getattr(option, f"harness_{each.name}", None) for each in fields(Options)}
            filters = pytest_filters(self.config)
            self.recorder = Recorder(options or resolve(given, folder), folder, filters, self.lock)
        return self.recorder

    def local_proxy(self) -> "WorkerProxy":
        """For a worker in this very process."""
        self.slots.append(WorkerSlot())
        return WorkerProxy(self, self.slots[-1])

    def abort(self, message: str) -> None:
        self.usage_error = self.usage_error or message


def pytest_filters(config: pytest.Config) -> dict[str, Any]:
    """pytest's options that select the same items in every run, and so are part of what was asked."""
    filters = {name: getattr(config.option, name) for name in ("keyword", "markexpr", "deselect")}
    filters["paths"] = None if config.option.harness_command else sorted(config.args)
    return {name: value for name, value in filters.items() if value}


class WorkerProxy:
    """The controller's end of one worker's connection. Its public methods are the messages that it takes."""

    def __init__(self, coordinator: Coordinator, slot: WorkerSlot) -> None:
        self._coordinator = coordinator
        self.slot = slot
        # The worker's own temporary folder. None until it has met a case.
        self.folder: str | None = None
        self.reporting_crash = False
        # The item, the result to keep if the worker dies now, and whether it means to.
        self.provisional: tuple[str, str, bool] | None = None
        self.shrinking: str | None = None

    def register(self, folder: str) -> dict[str, Any]:
        self.folder = folder
        crash, self.slot.crash = self.slot.crash, None
        self.reporting_crash = crash is not None
        setup = {"aborted": True, "options": {}, "done": [], "code": {}, "crash": crash}
        try:
            recorder = self._coordinator.open()
        except UsageError as error:
            self.abort(str(error))
            return setup
        return setup | {
            "aborted": self._coordinator.usage_error is not None,
            "options": asdict(recorder.options),
            "done": recorder.resumed_ids,
            "code": recorder.resumed_code,
        }

    def abort(self, message: str) -> None:
        self._coordinator.abort(message)

    def offer_devices(self, backend: str, problems: dict[str, str | None]) -> dict[str, str] | None:
        """The devices that no worker can use, or None until all have said which they can."""
        coordinator = self._coordinator
        self.slot.problems.setdefault(backend, problems)
        awaited = (backend not in slot.problems and not slot.collected for slot in coordinator.slots)
        if any(awaited) and not coordinator.usage_error:
            return None
        offers = [slot.problems[backend] for slot in coordinator.slots if backend in slot.problems]
        usable = [{device for device, why in offer.items() if not why} for offer in offers]
        if not coordinator.routes_by_device and any(each != usable[0] for each in usable):
            self.abort(f"the workers have different devices for {backend}, which needs --dist load")
        anywhere = set().union(*usable)
        return {device: why for device, why in offers[0].items() if why and device not in anywhere}

    def loaded(self, digests: dict[str, str]) -> None:
        self._coordinator.open().add_code(digests)

    def collected(self, facts: dict[str, Any]) -> str | None:
        """Why the run cannot go on, if it cannot."""
        recorder = self._coordinator.open()
        try:
            recorder.add_collection(facts)
            if facts["count"] and not (self._coordinator.config.option.collectonly or facts["errors"]):
                recorder.start()
        except UsageError as error:
            self.abort(str(error))
        return self._coordinator.usage_error

    def not_judged(self, message: str) -> None:
        self._coordinator.open().state.faults.append(message)

    def stopped_early(self, why: str) -> None:
        self._coordinator.open().why_stopped = why

    def provisional_result(self, nodeid: str, text: str, restarting: bool = False) -> None:
        self.provisional = nodeid, text, restarting

    def may_shrink(self, group: str) -> bool:
        """Not if shrinking a failure of this group has already killed a worker."""
        self.shrinking = group
        return group not in self._coordinator.fatal_to_shrink

    def result(self, text: str, id: str, status: str, saved_file: bytes | None) -> None:
        recorder = self._coordinator.open()
        self.provisional = self.shrinking = None
        if saved_file is not None:
            from harness.failures import store
            from harness.model.result import Result
            from harness.report.results_file import strict_json

            result = Result.from_json(json.loads(text))
            store.adopt(saved_file, result, Path(recorder.options.out) / "failures")
            text = strict_json(result.to_json())
        recorder.add_result(id, status, text)
