"""How an item failed, and the pins by which a known-issues entry says which failures it means.

Sizes are measured against the expected values and not the bound, so they outlast a change of the bound.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np

from harness.model.dtypes import Array
from harness.model.errors import UsageError, unknown_name
from harness.model.finding import Mismatch, Sample
from harness.model.result import Outcome, Result
from harness.model.schemas import validated

# Plain data: "check", "variant" if there is one, and either "message" or "tensor", "kind" and "size".
Symptom = dict[str, Any]
Text = Annotated[str | None, "a string"]

KINDS = ("value", "zero", "nan", "inf", "finite")
SECOND_OPINIONS = ("gradcheck", "torch-gradcheck")
_BY_AUTHORITY = ("output", "gradient", *SECOND_OPINIONS)
# What the messages of unrelated failures have in common.
_COMMON_WORDS = "the forward backward raised error output gradient to of is has"


def failed_checks(result: Result) -> list[tuple[str, Outcome]]:
    return [(name, outcome) for name, outcome in result.checks.items() if outcome.status == "failed"]


def symptoms_of(check: str, outcome: Outcome, failures: Sequence[tuple[str, Outcome]]) -> list[Symptom]:
    """Those of one failed check among an item's `failures`. It has none only if it repeats another."""
    finding = outcome.finding
    # Finite differences only repeat, less exactly, what a better check has shown.
    better = _BY_AUTHORITY[: _BY_AUTHORITY.index(check)] if check in SECOND_OPINIONS else ()
    if any(name in better for name, _ in failures):
        return []
    if finding is None:
        return [{"check": check, "message": outcome.headline}]
    where = {"check": check} | ({"variant": finding.sample.variant} if finding.sample.variant else {})
    if not finding.mismatches:
        return [where | {"message": finding.headline}]
    return [
        where | {"tensor": _tensor(mismatch, finding.sample), "kind": kind, "size": float(f"{size:.3g}")}
        for mismatch in finding.mismatches
        for kind, size in _sizes(mismatch)
    ]


def _tensor(mismatch: Mismatch, sample: Sample) -> str:
    """A name that, unlike the subject of a message, is never reworded."""
    names, position = sample.call.names, mismatch.position
    if mismatch.kind in ("gradient", "second derivative"):
        owner = names[position] if position < len(names) else f"cotangent {position - len(names)}"
        return f"{mismatch.kind} of {owner}"
    return f"{mismatch.kind} {position}" if position else mismatch.kind


def _sizes(mismatch: Mismatch) -> Iterator[tuple[str, float]]:
    wrong = np.ravel(mismatch.wrong)
    actual, expected = (np.ravel(array) + 0.0 for array in (mismatch.actual, mismatch.expected))
    finite = np.isfinite(actual)
    masks = {
        "nan": np.isnan(actual),
        "inf": ~finite & ~np.isnan(actual),
        "finite": finite & ~np.isfinite(expected),
    }
    for kind, mask in masks.items():
        if count := np.count_nonzero(wrong & mask):
            yield kind, count / wrong.size
    if (off := wrong & finite & np.isfinite(expected)).any():
        scale = _norm(expected[np.isfinite(expected)] / 2) or 0.5
        # Halved, so that the difference cannot overflow.
        size = _norm(actual[off] / 2 - expected[off] / 2) / scale
        yield "value" if actual[off].any() else "zero", size if size < 1e300 else 1e300


def _norm(values: Array) -> float:
    return math.hypot(*np.abs(values).tolist())


def in_words(symptom: Symptom) -> str:
    where = f" in the variant {symptom['variant']}" if "variant" in symptom else ""
    if "message" in symptom:
        return f"{symptom['message']}{where}"
    return f"{symptom['tensor']}{where}, of kind {symptom['kind']} and size {symptom['size']:g}"


@dataclass(frozen=True)
class Pin:
    """One element of an entry's `symptoms`."""

    tensor: Text = None
    kind: Text = None
    # The largest.
    size: Annotated[float, "a positive number"] = math.inf
    message: Text = None
    variant: Text = None

    @classmethod
    def parse(cls, table: dict[str, Any]) -> "Pin":
        pin = cls(**validated(cls, table, keys=cls.__annotations__))
        if not pin.size > 0:
            raise UsageError(f"`size` must be a positive number, not {table['size']!r}")
        if ("message" in table) == ("tensor" in table) or (
            "message" in table and table.keys() & {"kind", "size"}
        ):
            raise UsageError("a symptom has either a `tensor`, with its `kind` and `size`, or a `message`")
        if table.get("kind", KINDS[0]) not in KINDS:
            raise unknown_name("kind of symptom", table["kind"], KINDS)
        return pin

    @property
    def is_vague(self) -> bool:
        """Whether unrelated failures would match it too."""
        if self.message is not None:
            words = re.findall(r"\w+", self.message.lower())
            return "*" in self.message and all(word in _COMMON_WORDS for word in words)
        return self.size == math.inf or not re.search(r"\w", self.tensor or "")

    def describes(self, symptom: Symptom) -> bool:
        """With no `kind`, a size is that of finite errors, and says nothing of a NaN."""
        kind_is_meant = self.kind is not None or symptom.get("kind", "value") in ("value", "zero")
        return not self.is_vague and kind_is_meant and self.covers(symptom)

    def covers(self, symptom: Symptom) -> bool:
        """Whether nothing in it contradicts `symptom`."""
        patterns = ((key, getattr(self, key)) for key in ("tensor", "kind", "message", "variant"))
        return symptom.get("size", 0) <= self.size and all(
            pattern is None or (key in symptom and _like(symptom[key], pattern)) for key, pattern in patterns
        )


def _like(text: str, pattern: str) -> bool:
    """Only `*` is special, since names and messages hold brackets."""
    expression = ".*".join(map(re.escape, pattern.split("*")))
    return re.fullmatch(expression, text, re.DOTALL | re.IGNORECASE) is not None
