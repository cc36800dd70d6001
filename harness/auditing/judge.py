"""Decides which calls are due, has them judged away from the step, and keeps the findings."""

from collections import Counter
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from threading import current_thread
from typing import Any

from harness import torch_private
from harness.auditing.choices import Choices
from harness.auditing.places import Place, Places
from harness.auditing.schemas import schema_of
from harness.auditing.tally import Entry, Tally
from harness.auditing.verdicts import Verdict, explained, not_judged
from harness.helpers.saving import PathLike
from harness.model.errors import UsageError, one_line
from harness.model.obligations import Ledger
from harness.model.result import Result
from harness.oracles.op_log import OpLog

SKIPPED = "it is in `skip`"
_THREAD = "harness-audit"
# A wrong call costs many times a right one.
_FAILURES_OF_AN_OP, _EXPLAINED_OPS = 12, 3


class Judge:
    def __init__(self, choices: Choices, places: Places, error_dir: PathLike | None) -> None:
        self.choices, self.places, self.tally, self.ledger = choices, places, Tally(), Ledger()
        # The entries with a wrong call, in order, and the whole story for the first of each op.
        self.wrong: list[Entry] = []
        self.failures: list[Result] = []
        self.usage_error: UsageError | None = None
        self.closed = False
        # The signatures that have been run on values of ours.
        self.probed: set[Hashable] = set()
        # The Functions, and the names of the Triton kernels, that have run in our own thread.
        self.called: set[Any] = set()
        self._error_dir = error_dir
        self._spent = Counter[Hashable]()
        self._failed = Counter[str]()
        # A new thread has none of the step's modes, autocast, saved-tensor hooks or running backward.
        # Its own backward stays in it, since the thread of a device may be the one that waits.
        self._thread = ThreadPoolExecutor(1, _THREAD, torch_private.set_multithreading_enabled, (False,))

    def is_own_thread(self) -> bool:
        return current_thread().name.startswith(_THREAD)

    def close(self) -> None:
        self.closed = True
        self._thread.shutdown()

    def is_due(
        self, entry: Entry, signature: Hashable, function: type | None = None, custom: bool = False
    ) -> bool:
        if self.choices.skips(self.places, entry.owner, entry.op, function):
            entry.not_judged[SKIPPED] += 1
            return False
        if self._spent[id(entry), signature] >= self.choices.calls(custom):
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

    def calls_made_by(self, fn: Callable[[], Any]) -> set[Any]:
        """The Functions that it runs, and the labels of the ops and Triton kernels."""

        def traced() -> set[Any]:
            with OpLog() as log, suppress(Exception):
                fn()
            return {schema_of(op).label for op in log.ops if isinstance(op, torch_private.OpOverload)}

        self.called.clear()
        return self._thread.submit(traced).result() | self.called

    def miss(self, name: str, subject: str, reason: str, supply: str) -> None:
        """A part of the step that was out of sight. `name` is what `skip` knows it by."""
        if not self.choices.waives(name):
            self.ledger.require(name, subject, f"{supply}, or {self.choices.waiver(name)}", reason)

    def leave_out(self, place: Place, label: str, verdict: Verdict) -> None:
        """A call that cannot be judged."""
        entry = self.tally.count(place, label)
        if self.is_due(entry, None):
            self.record(entry, place, verdict)

    def record(self, entry: Entry, place: Place, verdict: Verdict, scope: Hashable = None) -> None:
        entry.add(verdict)
        if verdict.waived_as and self.choices.waives(verdict.waived_as):
            return
        status, reason = verdict.outcome.status, verdict.outcome.headline
        # Calls of one op, phase and scope stand in for each other. None does for one that cannot be judged.
        key = entry.op, entry.phase, reason if verdict.final else scope
        subject = entry.subject if scope is None or verdict.final else f"{entry.op} ({entry.where})"
        self.ledger.require(key, subject, self.choices.waiver(entry.op))
        if status in ("passed", "failed"):
            self.ledger.meet(key)
            self.settle((entry.op, entry.phase, None))
        elif verdict.after_nan:
            self.ledger.explain(
                key, reason, f"audit a step with finite values too, or {self.choices.leniency}"
            )
        else:
            self.ledger.explain(
                key, reason, self.choices.remedy(verdict.waived_as or entry.op, verdict.wants_reference)
            )
        if status == "failed":
            self._fail(entry, place, verdict)

    def settle(self, key: Hashable) -> None:
        """Meet an obligation, also for the calls that are yet to incur it."""
        self.ledger.require(key, "", "")
        self.ledger.meet(key)

    def overturn(self, entry: Entry, place: Place, verdict: Verdict) -> None:
        """For a call that was counted already, and turns out to have done harm."""
        if entry.passed:
            entry.passed -= 1
        self.record(entry, place, verdict)

    def _fail(self, entry: Entry, place: Place, verdict: Verdict) -> None:
        self._failed[entry.op] += 1
        if entry.failed == 1:
            self.wrong.append(entry)
            entry.lines = place.lines
        if self._failed[entry.op] == 1 and len(self.failures) < _EXPLAINED_OPS:
            called = "its forward was called at" if place.phase == "backward" else "called at"
            lines = [f"{called} {', from '.join(place.lines)}"] * bool(place.lines)
            lines += [f"judged against {verdict.reference}"] * bool(verdict.reference)
            story = self._thread.submit(explained, verdict, entry.heading, lines, self._error_dir)
            self.failures.append(story.result())
