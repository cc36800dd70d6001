"""What an audit saw and what it found, by module, phase and op."""

from collections import Counter
from dataclasses import dataclass, field

from harness.auditing.places import Owner, Place
from harness.auditing.verdicts import Verdict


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
    # Of the calls that passed: the worst error as a share of its bound, and the largest relative error
    # that one of them would have let through.
    margin: float | None = None
    sensitivity: float | None = None
    # Why the first call failed, or was inconclusive.
    message: str = ""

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
    def heading(self) -> str:
        return f"{self.op} {f'in {self.owner}' if self.owner.kind else 'outside any module'}, {self.phase}"

    def add(self, verdict: Verdict) -> None:
        outcome = verdict.outcome
        if outcome.status not in ("passed", "failed", "inconclusive"):
            self.not_judged[outcome.message.partition("\n")[0]] += 1
            return
        self.references.add(verdict.reference)
        if outcome.status == "passed":
            self.passed += 1
            self.margin = largest(self.margin, outcome.margin)
            self.sensitivity = largest(self.sensitivity, outcome.sensitivity)
        elif outcome.status == "failed":
            self.message = self.message if self.failed else outcome.message
            self.failed += 1
        else:
            self.message = self.message or outcome.message
            self.inconclusive += 1


class Tally(dict[tuple[Owner, str, str], Entry]):
    """In the order of first calls."""

    def count(self, place: Place, op: str) -> Entry:
        key = place.owner, place.phase, op
        if key not in self:
            self[key] = Entry(*key, place.lines)
        self[key].calls += 1
        return self[key]


def largest(*figures: float | None) -> float | None:
    return max((each for each in figures if each is not None), default=None)
