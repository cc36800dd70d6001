"""Decides which calls are due, has them judged away from the step, and keeps the findings."""

from collections import Counter
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from threading import current_thread
from typing import Any

from harness import torch_private
from harness.auditing.call_sites import CallSite, CallSites, Owner
from harness.auditing.choices import Choices
from harness.auditing.schemas import schema_of
from harness.auditing.tally import CountedCall, Entry
from harness.auditing.verdicts import Verdict, explained, not_judged
from harness.helpers.saving import PathLike
from harness.model.errors import UsageError, one_line
from harness.model.obligations import Ledger
from harness.model.result import Result
from harness.oracles.op_log import OpLog

_THREAD = "harness-audit"
# Judging a wrong call costs many times as much as a right one, and explaining it more again.
_FAILURES_OF_AN_OP, _EXPLAINED_OPS = 12, 3


class Scheduler:
    def __init__(self, choices: Choices, sites: CallSites, error_dir: PathLike | None) -> None:
        self.choices, self.sites, self.ledger = choices, sites, Ledger()
        # By module, phase and op, in the order of their first calls.
        self.entries: dict[tuple[Owner, str, str], Entry] = {}
        # The entries with a wrong call, in order, and the explained failure for the first of each op.
        self.wrong: list[Entry] = []
        self.failures: list[Result] = []
        self.usage_error: UsageError | None = None
        self.closed = False
        # The Functions, and the names of the Triton kernels, that have run in our own thread.
        self._called: set[Any] = set()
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

    def count(self, site: CallSite, label: str, signature: Hashable = None) -> CountedCall:
        key = site.owner, site.phase, label
        if key not in self.entries:
            self.entries[key] = Entry(*key, site.lines)
        self.entries[key].calls += 1
        return CountedCall(self.entries[key], site, signature)

    def is_due(self, call: CountedCall, function: type | None = None, custom: bool = False) -> bool:
        entry = call.entry
        if self.choices.skips(self.sites, entry.owner, entry.op, function):
            entry.not_judged["it is in `skip`"] += 1
            return False
        if self._spent[id(entry), call.signature] >= self.choices.calls(custom):
            return False
        if self._failed[entry.op] >= _FAILURES_OF_AN_OP:
            entry.not_judged["it was found wrong already"] += 1
            return False
        return True

    def spend(self, call: CountedCall) -> None:
        """Count it toward the number of calls that are judged of its signature."""
        self._spent[id(call.entry), call.signature] += 1

    def verdict(self, decide: Callable[..., Verdict], *args: Any) -> Verdict:
        """`decide(*args)` in our own thread. An error must not stop the step, so it leaves it unproved."""
        try:
            return self._thread.submit(decide, *args).result()
        except UsageError as error:
            self.usage_error = self.usage_error or error
            return not_judged(str(error))
        except Exception as error:
            return not_judged(f"judging it raised {one_line(error)}")

    def note_call(self, code: Any) -> None:
        if self.is_own_thread():
            self._called.add(code)

    def calls_made_by(self, reference: Callable[[], Any]) -> set[Any]:
        """The Functions that it runs, and the labels of the ops and Triton kernels."""

        def traced() -> set[Any]:
            with OpLog() as log, suppress(Exception):
                reference()
            return {schema_of(op).label for op in log.ops if isinstance(op, torch_private.OpOverload)}

        self._called.clear()
        return self._thread.submit(traced).result() | self._called

    def leave_out(self, label: str, why: str, site: CallSite | None = None) -> None:
        """Count a call that cannot be judged."""
        if self.is_due(call := self.count(site or self.sites.here(), label)):
            self.record(call, not_judged(why))

    def record(self, call: CountedCall, verdict: Verdict, scope: Hashable = None) -> None:
        """Calls of one op, phase and scope make up for each other, unless the verdict is final."""
        entry, choices, reason = call.entry, self.choices, verdict.outcome.headline
        entry.add(verdict)
        if verdict.waived_as and choices.waives(verdict.waived_as):
            return
        key = entry.op, entry.phase, reason if verdict.final else scope
        subject = entry.subject if scope is None or verdict.final else f"{entry.op} ({entry.where})"
        self.ledger.require(key, subject, choices.waiver(entry.op))
        if verdict.passed or verdict.failed:
            self.meet(key)
            self.meet((entry.op, entry.phase, None))
        elif verdict.after_nan:
            self.ledger.explain(key, reason, f"audit a step with finite values too, or {choices.leniency}")
        else:
            remedy = choices.remedy(verdict.waived_as or entry.op, verdict.wants_reference)
            self.ledger.explain(key, reason, remedy)
        if verdict.failed:
            self._fail(entry, call.site, verdict)

    def meet(self, key: Hashable) -> None:
        """Meet an obligation, also for the calls that are yet to incur it."""
        self.ledger.require(key, "", "")
        self.ledger.meet(key)

    def _fail(self, entry: Entry, site: CallSite, verdict: Verdict) -> None:
        self._failed[entry.op] += 1
        if entry.failed == 1:
            self.wrong.append(entry)
            entry.lines = site.lines
        if self._failed[entry.op] == 1 and len(self.failures) < _EXPLAINED_OPS:
            explaining = self._thread.submit(explained, verdict, entry.heading, site, self._error_dir)
            self.failures.append(explaining.result())
