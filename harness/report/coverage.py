"""What a result did not compare, and what it excused."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from harness.model.result import Result
from harness.report.groups import Groups, commonest_first, indexed

SHAPES_ONLY = "shapes checked, no number compared"
REFUSAL_ONLY = "invalid input refused, no number compared"
# What a report shows in place of `passed` for either of those.
NO_NUMBERS = "no-numbers"
# A check is skipped where it does not apply, so this kind does not make an item partly checked.
LEAVES_WHOLE = "skipped check"
# Gravest first.
KINDS = (
    "warning",
    "unsupported check",
    "inconclusive check",
    "excused variant",
    "refused variant",
    "unchecked variant",
    LEAVES_WHOLE,
)


class Omission(NamedTuple):
    kind: str
    # A check, or a check and its variant. Empty for a warning.
    what: str
    why: str

    def __str__(self) -> str:
        return f"{self.kind}{f' {self.what}' if self.what else ''}: {self.why}"


def omissions(result: Result) -> Iterator[Omission]:
    """Any status but `passed` says by itself that the item is not verified, so only its warnings count."""
    yield from (Omission("warning", "", warning) for warning in result.warnings)
    for name, outcome in result.checks.items() if result.status == "passed" else ():
        if (kind := f"{outcome.status} check") in KINDS:
            yield Omission(kind, name, outcome.headline)
        for kind, variants in (
            ("excused variant", outcome.excused),
            ("refused variant", outcome.refused),
            ("unchecked variant", outcome.not_checked),
        ):
            for label, why in variants.items():
                yield Omission(kind, f"{name}/{label.partition(' (')[0]}", why)


def shared_omissions(results: Iterable[Result]) -> dict[str, Groups[Omission]]:
    """By kind, the items that have each omission, commonest first. Its reason is that of its first item."""
    first: dict[tuple[str, str], Omission] = {}

    def first_like(omission: Omission) -> Omission:
        return first.setdefault((omission.kind, omission.what or omission.why), omission)

    groups = commonest_first(indexed(results, lambda item: dict.fromkeys(map(first_like, omissions(item)))))
    by_kind = {kind: {key: items for key, items in groups.items() if key.kind == kind} for kind in KINDS}
    return {kind: found for kind, found in by_kind.items() if found}


def checks_without_numbers(result: Result) -> list[str]:
    """Those that passed on empty tensors."""
    if result.shapes_only or result.status != "passed" or result.margin is not None:
        return result.shapes_only
    # A file without `shapes_only` tells of them by the lack of any margin.
    passed = [name for name, outcome in result.checks.items() if outcome.status == "passed"]
    return passed if "output" in passed or "gradient" in passed else []


def why_no_numbers(result: Result) -> str | None:
    """For a pass that compared none."""
    if result.status != "passed" or result.margin is not None:
        return None
    passed = {name for name, outcome in result.checks.items() if outcome.status == "passed"}
    if passed == {"errors"}:
        return REFUSAL_ONLY
    return None if passed.difference(checks_without_numbers(result)) else SHAPES_ONLY


def shown_status(result: Result) -> str:
    return NO_NUMBERS if why_no_numbers(result) else result.status


def compared_numbers(result: Result) -> bool:
    """Whether it passed by comparing numbers, and not by refusing invalid input or having no elements."""
    return shown_status(result) == "passed"


def shortfall(result: Result) -> str | None:
    """Why a test runner must not show this pass as one. An invalid case never asked for numbers."""
    if why_no_numbers(result) == SHAPES_ONLY:
        return SHAPES_ONLY
    if result.status == "passed" and result.warnings:
        return f"not all compared: {result.warnings[0]}"
    return None
