"""Verdicts: an Outcome per check, and a Result per item."""

from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

from harness.model.failure import Failure
from harness.model.finding import Finding

STATUSES = ("passed", "failed", "crashed", "known", "inconclusive", "unsupported", "skipped")
# Their stored form is the message, and a saved failure.
_IN_MEMORY = ("finding", "failure")


class Reason(StrEnum):
    """Why a variant was not run, where several places give the reason or act on it."""

    WAIVED = "it is waived"
    BUDGET_SPENT = "the budget is spent"
    NOT_ASSUMED = "it does not satisfy assume"
    MAY_CRASH = "an index might be out of range, and nothing would refuse it"
    REFUSED = "the reference refuses it"
    NO_VALUE = "the reference has no value on it"
    NEEDS_CPU = "only a reference that runs on the CPU can say what is valid"


@dataclass
class Outcome:
    """One check's verdict, and how much it proves."""

    # "passed", "failed", "inconclusive", "unsupported" or "skipped".
    status: str
    # What went wrong, or why the check proves nothing.
    message: str = ""
    # The worst error as a share of its bound.
    margin: float | None = None
    # The smallest relative error of a whole tensor that would have failed, for the least sensitive tensor.
    sensitivity: float | None = None
    # The share of non-zero elements for which zero would have passed.
    blind_share: float | None = None
    # Variants on which the function raised, each with the reason.
    refused: dict[str, str] = field(default_factory=dict)
    # Variants that were left out or undecided.
    not_checked: dict[str, str] = field(default_factory=dict)
    # Variants that failed and were no fair test, each with its allowance.
    excused: dict[str, str] = field(default_factory=dict)
    # The allowances that the verdict rests on, by name.
    allowances: list[str] = field(default_factory=list)
    finding: Finding | None = field(default=None, repr=False, compare=False)
    failure: Failure | None = field(default=None, repr=False, compare=False)

    @classmethod
    def failed(cls, failure: Failure, finding: Finding | None = None) -> "Outcome":
        return cls("failed", failure.worded(), finding=finding, failure=failure)

    @property
    def headline(self) -> str:
        return self.message.partition("\n")[0]

    def include(self, other: "Outcome", where: str = "") -> None:
        """Add its allowances, and its variants that gave no verdict, with `where` after their names."""
        self.allowances = sorted({*self.allowances, *other.allowances})
        self.refused |= {name + where: why for name, why in other.refused.items()}
        self.not_checked |= {name + where: why for name, why in other.not_checked.items()}
        self.excused |= {name + where: why for name, why in other.excused.items()}

    def to_json(self) -> dict[str, Any]:
        return {
            key: value
            for key, value in vars(self).items()
            if key not in _IN_MEMORY and value not in (None, "", {}, [])
        }


@dataclass
class Result:
    """The verdict on one op, case, dtype, backend and device."""

    id: str
    op: str
    case: str
    dtype: str
    backend: str
    device: str
    # "passed", "failed" or "inconclusive"; in `harness run`, also "crashed", "known", "unsupported" or
    # "skipped".
    status: str
    # By the name of the check.
    checks: dict[str, Outcome] = field(default_factory=dict)
    # The whole text for a person; for any status but "passed" it gives the reason.
    message: str = ""
    # What qualifies the verdict, such as a declared precision or slack.
    notes: list[str] = field(default_factory=list)
    # The file with the failing inputs.
    saved: str | None = None
    # The shell command that replays `saved`.
    replay: str | None = None
    # The likely cause, where the errors show one.
    hint: str | None = None
    # Failures with one likely cause share this key.
    group: str | None = None
    # {"subject", "shape", "cells"}: rows of the worst error per cell as a multiple of its bound, all finite.
    heatmap: dict[str, Any] | None = None
    # The reason of a known-issues entry that names this item, which no longer fails.
    stale: str | None = None
    seconds: float = 0.0
    # What was handed over or asked for, and was not compared.
    warnings: list[str] = field(default_factory=list)
    # How it failed, in the terms that a known-issues entry pins. The suite fills it in.
    symptoms: list[dict[str, Any]] = field(default_factory=list)
    # Known-issues entries that would make it known if they gave its symptoms: {"place", "entry", "symptoms"}.
    vague_entries: list[dict[str, Any]] = field(default_factory=list)
    # The checks that passed on empty tensors, and so compared no number. The suite fills it in.
    shapes_only: list[str] = field(default_factory=list)
    # The parts of `message`, if it failed.
    failure: Failure | None = field(default=None, repr=False, compare=False)

    def fail(self, failure: Failure, status: str = "failed") -> "Result":
        self.status, self.failure, self.message = status, failure, failure.worded()
        return self

    def amend(self, **parts: Any) -> None:
        """Change parts of the failure. A message that came as text, as a crash's does, is its headline."""
        self.fail(replace(self.failure or Failure(self.message), **parts), self.status)

    def remark(self, *lines: str) -> None:
        self.amend(remarks=[*(self.failure.remarks if self.failure else ()), *lines])

    @property
    def allowances(self) -> list[str]:
        """The allowances that any check used."""
        return sorted({name for outcome in self.checks.values() for name in outcome.allowances})

    @property
    def margin(self) -> float | None:
        """The worst error of any check that passed, as a share of its bound."""
        passed = (outcome for outcome in self.checks.values() if outcome.status == "passed")
        return max((outcome.margin for outcome in passed if outcome.margin is not None), default=None)

    @property
    def finding(self) -> Finding | None:
        """The evidence of the most ordinary failure."""
        return next(filter(None, (self.checks[name].finding for name in self.failed_checks)), None)

    @property
    def failed_checks(self) -> list[str]:
        """In the order in which they ran, but with those that only a rare input fails last."""
        failed = {name: check.finding for name, check in self.checks.items() if check.status == "failed"}
        rare = {name for name, finding in failed.items() if finding and finding.sample.policy.rare}
        return sorted(failed, key=rare.__contains__)

    def to_json(self) -> dict[str, Any]:
        """Plain builtins, with every number finite."""
        record = {key: value for key, value in vars(self).items() if value or key == "saved"}
        record.pop("failure", None)
        return record | {"checks": {name: outcome.to_json() for name, outcome in self.checks.items()}}

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "Result":
        checks = {name: Outcome(**_own_fields(Outcome, check)) for name, check in record["checks"].items()}
        given: dict[str, Any] = {"case": "", **_own_fields(cls, record), "checks": checks}
        return cls(**given)

    def __str__(self) -> str:
        said = [self.message] if self.message and self.status == "passed" else []
        lines = [f"{self.id}: {self.status}", *(f"  {note}" for note in (*said, *self.notes))]
        lines += [f"  warning: {warning}" for warning in self.warnings]
        for name, outcome in self.checks.items():
            lines.append(f"  {name}: {outcome.status}{_proof(outcome)}")
            lines += [f"    refused {variant}: {why}" for variant, why in outcome.refused.items()]
            lines += [f"    not checked {variant}: {why}" for variant, why in outcome.not_checked.items()]
            lines += [f"    excused {variant}: {why}" for variant, why in outcome.excused.items()]
        return "\n".join(lines)


def _own_fields(kind: type, record: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in record.items() if name in kind.__annotations__}


def _proof(outcome: Outcome) -> str:
    parts = [outcome.headline] if outcome.message else []
    if outcome.margin is not None:
        parts.append(f"worst error {outcome.margin:.0%} of its bound")
    if outcome.sensitivity is not None:
        parts.append(f"a relative error of {outcome.sensitivity:.1e} would fail")
    if outcome.blind_share is not None:
        parts.append(f"zero would pass for {outcome.blind_share:.0%} of elements")
    if outcome.allowances:
        parts.append(f"allowing for {', '.join(outcome.allowances)}")
    return f" ({'; '.join(parts)})" if parts else ""
