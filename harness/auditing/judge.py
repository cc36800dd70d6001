"""Decides which calls are due, has them judged away from the step, and keeps the findings."""

from collections import Counter
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from harness import torch_private
from harness.auditing.choices import Choices
from harness.auditing.places import Place, Places
from harness.auditing.tally import Entry, Tally
from harness.auditing.verdicts import Verdict, explained, not_judged
from harness.helpers.saving import PathLike
from harness.model.errors import UsageError, one_line
from harness.model.result import Result

Value = TypeVar("Value")
SKIPPED = "it is in `skip`"
# A wrong call costs many times a right one.
_FAILURES_OF_AN_OP, _EXPLAINED_OPS = 12, 3


class Judge:
    def __init__(self, choices: Choices, places: Places, error_dir: PathLike | None) -> None:
        self.choices, self.places, self.tally = choices, places, Tally()
        # The entries with a wrong call, in order, and the whole story for the first of each op.
        self.wrong: list[Entry] = []
        self.failures: list[Result] = []
        self.usage_error: UsageError | None = None
        self.closed = False
        self._error_dir = error_dir
        self._spent = Counter[Hashable]()
        self._failed = Counter[str]()
        # A new thread has none of the step's modes, autocast, saved-tensor hooks or running backward.
        # Its own backward stays in it, since the thread of a device may be the one that waits.
        self._thread = ThreadPoolExecutor(
            1, "harness-audit", torch_private.set_multithreading_enabled, (False,)
        )

    def close(self) -> None:
        self.closed = True
        self._thread.shutdown()

    def is_due(self, entry: Entry, signature: Hashable, function: type | None = None) -> bool:
        if self.choices.skips(self.places, entry.owner, entry.op, function):
            entry.not_judged[SKIPPED] += 1
            return False
        if self._spent[id(entry), signature] >= self.choices.calls:
            return False
        if self._failed[entry.op] >= _FAILURES_OF_AN_OP:
            entry.not_judged["it was found wrong already"] += 1
            return False
        return True

    def spend(self, entry: Entry, signature: Hashable) -> None:
        self._spent[id(entry), signature] += 1

    def verdict(self, decide: Callable[[], Verdict]) -> Verdict:
        """Nothing that goes wrong here may stop the step."""
        try:
            return self._thread.submit(decide).result()
        except UsageError as error:
            self.usage_error = self.usage_error or error
            return not_judged(str(error))
        except Exception as error:
            return not_judged(f"judging it raised {one_line(error)}")

    def record(self, entry: Entry, place: Place, verdict: Verdict) -> None:
        entry.add(verdict)
        if verdict.outcome.status != "failed":
            return
        self._failed[entry.op] += 1
        if entry.failed == 1:
            self.wrong.append(entry)
            entry.lines = place.lines
        if self._failed[entry.op] == 1 and len(self.failures) < _EXPLAINED_OPS:
            called = "its forward was called at" if place.phase == "backward" else "called at"
            lines = [f"{called} {', from '.join(place.lines)}"] * bool(place.lines)
            lines.append(f"judged against {verdict.reference}")
            story = self._thread.submit(explained, verdict, entry.heading, lines, self._error_dir)
            self.failures.append(story.result())
