"""What a failure says, in parts. Each layer adds or changes parts, and only `worded` makes text of them."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass


def as_skip(names: Sequence[str]) -> str:
    return f"skip={json.dumps(list(names), ensure_ascii=False)}"


@dataclass(frozen=True)
class Failure:
    # Known-issues entries match on this: "the gradient to x is wrong with x transposed".
    headline: str
    evidence: Sequence[str] = ()
    # What was checked, such as the result's id.
    title: str = ""
    # Where it happened, such as the module or the rank.
    place: Sequence[str] = ()
    # How many elements are wrong, and where they lie.
    extent: Sequence[str] = ()
    # Other checks that failed, advice, likely causes and a smaller example.
    remarks: Sequence[str] = ()
    # How to replay it, or why it was not saved.
    saved: str = ""
    # What must be skipped for a pass, and how this entry point spells that.
    waiver: Sequence[str] = ()
    # The same, for a gradient that differs on purpose.
    gradient_waiver: Sequence[str] = ()
    spelling: Callable[[Sequence[str]], str] = as_skip

    def worded(self) -> str:
        lines = [f"{self.title}: {self.headline}" if self.title else self.headline, *self.place]
        lines += [", ".join(self.extent), *self.evidence, *self.remarks, self.saved]
        if self.gradient_waiver:
            waiver = self.spelling(self.gradient_waiver)
            lines.append(f"if that gradient differs on purpose, waive only that with {waiver}")
        if self.waiver:
            lines.append(f"if that cannot occur in your use, waive it with {self.spelling(self.waiver)}")
        return "\n  ".join(filter(None, lines))
