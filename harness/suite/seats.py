"""What the controller keeps for each worker. A Seat's public methods are the messages that it takes."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.model.errors import UsageError

if TYPE_CHECKING:
    from harness.suite.controller import Controller


@dataclass
class Place:
    """One worker's position in the run, which its replacement takes over."""

    host: str = ""
    # Whether its files are out of the controller's reach.
    remote: bool = False
    # By backend, then by device: why it cannot be used here, or None.
    problems: dict[str, dict[str, str | None]] = field(default_factory=dict)
    collected: bool = False
    # For the replacement to look into.
    crash: dict[str, Any] | None = None

    @property
    def endings_out_of_reach(self) -> tuple[str, ...]:
        """How the ids end of the items that need a device which is not here."""
        offers = self.problems.items()
        return tuple(f"-{backend}-{device}" for backend, each in offers for device in each if each[device])


class Seat:
    def __init__(self, controller: "Controller", place: Place) -> None:
        self._controller = controller
        self.place = place
        # The worker's own temporary folder. None until it has met a case.
        self.folder: str | None = None
        self.examining = False
        # The verdict to keep if the worker dies now, and whether it means to.
        self.pending_verdict: tuple[str, str, bool] | None = None
        self.shrinking: str | None = None

    def arrive(self, folder: str) -> dict[str, Any]:
        self.folder = folder
        crash, self.place.crash = self.place.crash, None
        self.examining = crash is not None
        briefing = {"refused": True, "options": {}, "done": [], "code": {}, "crash": crash}
        try:
            ledger = self._controller.open()
        except UsageError as error:
            self.refuse(str(error))
            return briefing
        return briefing | {
            "refused": self._controller.refusal is not None,
            "options": asdict(ledger.options),
            "done": ledger.resumed_ids,
            "code": ledger.resumed_code,
        }

    def refuse(self, message: str) -> None:
        self._controller.refuse(message)

    def offer_devices(self, backend: str, problems: dict[str, str | None]) -> dict[str, str] | None:
        """The devices that no worker can use, or None until all have said which they can."""
        controller = self._controller
        self.place.problems.setdefault(backend, problems)
        awaited = (backend not in place.problems and not place.collected for place in controller.places)
        if any(awaited) and not controller.refusal:
            return None
        offers = [place.problems[backend] for place in controller.places if backend in place.problems]
        usable = [{device for device, why in offer.items() if not why} for offer in offers]
        if not controller.routes_by_device and any(each != usable[0] for each in usable):
            self.refuse(f"the workers have different devices for {backend}, which needs --dist load")
        anywhere = set().union(*usable)
        return {device: why for device, why in offers[0].items() if why and device not in anywhere}

    def loaded(self, digests: dict[str, str]) -> None:
        # The first digest stands, so that a file edited during the run keeps it from being resumed.
        state = self._controller.open().state
        state.code = digests | state.code

    def collected(self, facts: dict[str, Any]) -> str | None:
        """Why the run cannot go on, if it cannot."""
        ledger = self._controller.open()
        try:
            ledger.enter_collection(facts)
            if facts["count"] and not self._controller.config.option.collectonly:
                ledger.require_writable()
                ledger.start_saving()
        except UsageError as error:
            self.refuse(str(error))
        return self._controller.refusal

    def fault(self, message: str) -> None:
        self._controller.open().state.faults.append(message)

    def last_words(self, nodeid: str, text: str, retiring: bool = False) -> None:
        self.pending_verdict = nodeid, text, retiring

    def claim(self, group: str) -> bool:
        """Whether the worker may shrink a group's failure: not if that has already killed a worker."""
        self.shrinking = group
        return group not in self._controller.fatal_to_shrink

    def deliver(self, text: str, id: str, status: str, saved_file: bytes | None) -> None:
        ledger = self._controller.open()
        self.pending_verdict = self.shrinking = None
        if saved_file is not None:
            from harness.failures import store
            from harness.model.result import Result
            from harness.report.results_file import strict_json

            result = Result.from_json(json.loads(text))
            store.adopt(saved_file, result, Path(ledger.options.out) / "failures")
            text = strict_json(result.to_json())
        ledger.enter_result(id, status, text)
