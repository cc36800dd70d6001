"""How a worker speaks to the controller: by calling methods of its WorkerProxy, here or over a channel.

Reports would not do, since they are lost in a crash, and pytest keeps every one in the worker's memory.
"""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from harness.model.errors import UsageError, encodable
from harness.model.tree import map_leaves
from harness.suite.controller import Controller, WorkerSlot


class WorkerProxy:
    """The controller's end of one worker's connection. Its public methods are the messages that it takes."""

    def __init__(self, controller: Controller, slot: WorkerSlot) -> None:
        self._controller = controller
        self.slot = slot
        # The worker's own temporary folder. None until it has met a case.
        self.folder: str | None = None
        self.reporting_crash = False
        # The item, the result to keep if the worker dies now, and whether it means to.
        self.provisional: tuple[str, str, bool] | None = None
        self.shrinking: str | None = None

    def call(self, method: str, *args: Any) -> Any:
        with self._controller.lock:
            return getattr(self, method)(*args)

    notify = call

    def register(self, folder: str) -> dict[str, Any]:
        self.folder = folder
        crash, self.slot.crash = self.slot.crash, None
        self.reporting_crash = crash is not None
        setup = {"aborted": True, "options": {}, "done": [], "code": {}, "crash": crash}
        try:
            recorder = self._controller.open()
        except UsageError as error:
            self.abort(str(error))
            return setup
        return setup | {
            "aborted": self._controller.usage_error is not None,
            "options": asdict(recorder.options),
            "done": recorder.resumed_ids,
            "code": recorder.resumed_code,
        }

    def abort(self, message: str) -> None:
        self._controller.abort(message)

    def offer_devices(self, backend: str, problems: dict[str, str | None]) -> dict[str, str] | None:
        """The devices that no worker can use, or None until all have said which they can."""
        controller = self._controller
        self.slot.problems.setdefault(backend, problems)
        awaited = (backend not in slot.problems and not slot.collected for slot in controller.slots)
        if any(awaited) and not controller.usage_error:
            return None
        offers = [slot.problems[backend] for slot in controller.slots if backend in slot.problems]
        usable = [{device for device, why in offer.items() if not why} for offer in offers]
        if not controller.routes_by_device and any(devices != usable[0] for devices in usable):
            self.abort(f"the workers have different devices for {backend}, which needs --dist load")
        anywhere = set().union(*usable)
        return {device: why for device, why in offers[0].items() if why and device not in anywhere}

    def loaded(self, digests: dict[str, str]) -> None:
        self._controller.open().add_code(digests)

    def collected(self, facts: dict[str, Any]) -> str | None:
        """Why the run cannot go on, if it cannot."""
        recorder = self._controller.open()
        try:
            recorder.add_collection(facts)
            if facts["count"] and not (self._controller.config.option.collectonly or facts["errors"]):
                recorder.start()
        except UsageError as error:
            self.abort(str(error))
        return self._controller.usage_error

    def not_judged(self, message: str) -> None:
        self._controller.open().state.faults.append(message)

    def stopped_early(self, why: str) -> None:
        self._controller.open().why_stopped = why

    def provisional_result(self, nodeid: str, text: str, restarting: bool = False) -> None:
        self.provisional = nodeid, text, restarting

    def may_shrink(self, group: str) -> bool:
        """Not if shrinking a failure of this group has already killed a worker."""
        self.shrinking = group
        return group not in self._controller.fatal_to_shrink

    def result(self, text: str, saved_file: bytes | None) -> None:
        recorder = self._controller.open()
        self.provisional = self.shrinking = None
        if saved_file is not None:
            from harness.failures import store

            text = store.adopt(saved_file, text, Path(recorder.options.out) / "failures")
        recorder.add_result(text)


class Channel:
    """Stands for the WorkerProxy in an xdist worker. Only plain builtins cross."""

    def __init__(self, channel: Any) -> None:
        self._channel = channel

    def notify(self, method: str, *args: Any) -> None:
        self._send(method, False, args)

    def call(self, method: str, *args: Any) -> Any:
        self._send(method, True, args)
        return self._channel.receive()

    def _send(self, *message: Any) -> None:
        self._channel.send(
            map_leaves(lambda leaf, _: encodable(leaf) if type(leaf) is str else leaf, message)
        )
