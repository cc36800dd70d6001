"""What an audit saw and what it found, by module, phase and op."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from harness.auditing.call_sites import CallSite, Owner
from harness.auditing.verdicts import Verdict, largest
from harness.failures.heatmap import worst_error
from harness.model.result import Outcome


@dataclass
class Entry:
    """The calls of one op in one module and phase."""

    owner: Owner
    phase: str
    op: str
    # Where the first of them was made.
    lines: tuple[str, ...] = ()
    calls: int = 0
    passed: int = 0
    failed: int = 0
    inconclusive: int = 0
    # Calls that were due and could not be judged, by reason. The rest repeat a signature that was judged.
    not_judged: Counter[str] = field(default_factory=Counter)
    references: set[str] = field(default_factory=set)
    # The worst error as a share of its bound, which is above 1 for a call that failed. Then, of the calls
    # that passed, the largest relative error that one would have let through.
    margin: float | None = None
    sensitivity: float | None = None
    # Why the first call failed, or was inconclusive.
    message: str = ""
    # Whether it is the forward of custom code that was given no reference.
    lacks_reference: bool = False

    @property
    def module(self) -> str:
        return self.owner.name

    @property
    def judged(self) -> int:
        return self.passed + self.failed + self.inconclusive

    @property
    def status(self) -> str:
        counts = {"failed": self.failed, "passed": self.passed, "inconclusive": self.inconclusive}
        return next((status for status, count in counts.items() if count), "skipped")

    @property
    def others(self) -> list[str]:
        """What became of the calls that did not pass."""
        counts = {
            "failed": self.failed,
            "inconclusive": self.inconclusive,
            "not judged": self.not_judged.total(),
            "repeated a signature": self.calls - self.judged - self.not_judged.total(),
        }
        return [f"{count:,} {what}" for what, count in counts.items() if count > 0]

    @property
    def subject(self) -> str:
        return f"{self.op} ({self.phase})"

    @property
    def where(self) -> str:
        return f"{self.phase}, in {self.module}" if self.module else self.phase

    @property
    def heading(self) -> str:
        return f"{self.op} {f'in {self.owner}' if self.owner.kind else 'outside any module'}, {self.phase}"

    def add(self, verdict: Verdict) -> None:
        outcome = verdict.outcome
        if outcome.status not in ("passed", "failed", "inconclusive"):
            self.not_judged[outcome.headline] += 1
            return
        self.references |= {verdict.reference} - {""}
        if outcome.status == "passed":
            self.passed += 1
            self.margin = largest(self.margin, outcome.margin)
            self.sensitivity = largest(self.sensitivity, outcome.sensitivity)
        elif outcome.status == "failed":
            self.message = self.message if self.failed else outcome.message
            self.margin = largest(self.margin, _excess(outcome))
            self.failed += 1
        else:
            self.message = self.message or outcome.message
            self.inconclusive += 1


class CountedCall(NamedTuple):
    entry: Entry
    site: CallSite
    # `calls` limits how many calls of one entry and signature are judged.
    signature: Hashable


def total(entries: Sequence[Entry]) -> Entry:
    """One entry for the calls of them all."""
    whole = Entry(Owner(), "", "", margin=largest(*(entry.margin for entry in entries)))
    for entry in entries:
        for count in ("calls", "passed", "failed", "inconclusive", "not_judged"):
            setattr(whole, count, getattr(whole, count) + getattr(entry, count))
        whole.references |= entry.references
    return whole


def _excess(outcome: Outcome) -> float:
    """Infinite where no bound was at stake, as for a wrong shape, a wrong integer or a NaN."""
    mismatches = outcome.finding.mismatches if outcome.finding else ()
    worst = worst_error(mismatches) if mismatches else None
    return math.inf if worst is None else max(worst, 1.0)
