"""What a result did not compare, and what it allowed for."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from harness.model.result import Result

# A check is skipped where it does not apply, so this kind does not make an item partly checked.
LEAVES_WHOLE = "skipped check"
# Gravest first.
KINDS = (
    "warning",
    "unsupported check",
    "inconclusive check",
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
            yield Omission(kind, name, outcome.message.partition("\n")[0])
        for kind, variants in (
            ("refused variant", outcome.refused),
            ("unchecked variant", outcome.not_checked),
        ):
            for label, why in variants.items():
                yield Omission(kind, f"{name}/{str(label).partition(' (')[0]}", str(why))


@dataclass(frozen=True)
class Shared:
    """One omission, with the reason of its first item, and all the items that have it."""

    omission: Omission
    results: list[Result]


def shared_omissions(results: Iterable[Result]) -> dict[str, list[Shared]]:
    """By kind, commonest first."""
    found: dict[tuple[str, str], Shared] = {}
    for result in results:
        for omission in omissions(result):
            shared = found.setdefault((omission.kind, omission.what or omission.why), Shared(omission, []))
            if not shared.results or shared.results[-1] is not result:
                shared.results.append(result)
    by_kind = defaultdict(list)
    for shared in sorted(found.values(), key=lambda each: -len(each.results)):
        by_kind[shared.omission.kind].append(shared)
    return {kind: by_kind[kind] for kind in KINDS if kind in by_kind}


def item_count(found: list[Shared]) -> int:
    return len({id(result) for shared in found for result in shared.results})


def compared_numbers(result: Result) -> bool:
    """Whether it passed by comparing numbers, and not by refusing invalid input or having no elements."""
    if result.status != "passed":
        return False
    passed = {name: outcome for name, outcome in result.checks.items() if outcome.status == "passed"}
    # Of the other checks, not all measure their margin.
    if passed.keys().isdisjoint(("output", "gradient")):
        return bool(passed.keys() - {"errors"})
    return any(outcome.margin is not None for outcome in passed.values())
