"""Counting items by status, and by op and dtype."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from harness.model.dtypes import ALL_DTYPES
from harness.model.result import STATUSES, Result
from harness.report.coverage import NO_NUMBERS, shown_status

# Each status's letter in a table, gravest first.
MARKS = {
    "crashed": "C",
    "failed": "F",
    "inconclusive": "?",
    "known": "K",
    "passed": "",
    "unsupported": "U",
    NO_NUMBERS: "N",
    "skipped": "S",
}


class Matrix:
    """One backend on one device: how many items have each status, by op and dtype."""

    def __init__(self, results: list[Result]) -> None:
        self.title = f"{results[0].backend} on {results[0].device}"
        self.dtypes = in_dtype_order(result.dtype for result in results)
        self.totals = Counter(map(shown_status, results))
        self.rows: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
        for result in sorted(results, key=lambda result: result.op):
            self.rows[result.op][result.dtype][shown_status(result)] += 1


def in_dtype_order(names: Iterable[str]) -> list[str]:
    present = set(names)
    return [name for name in ALL_DTYPES if name in present] + sorted(present.difference(ALL_DTYPES))


def tally(counts: Counter[str]) -> str:
    """Such as "90 passed, 3 failed, 4 with no number compared". Each item is counted once."""
    parts = [f"{counts[status]:,} {status}" for status in STATUSES if counts[status]]
    if counts[NO_NUMBERS]:
        parts.append(f"{counts[NO_NUMBERS]:,} with no number compared")
    return ", ".join(parts) or "no items"


def cell_parts(counts: Counter[str]) -> list[tuple[str, str]]:
    """A table cell as (status, text) pairs, gravest first, such as "2F" and "10"."""
    return [(status, f"{counts[status]}{mark}") for status, mark in MARKS.items() if counts[status]]


def in_words(status: str) -> str:
    return "no number compared" if status == NO_NUMBERS else status


def legend(counts: Counter[str]) -> str:
    marks = [f"{mark} {in_words(status)}" for status, mark in MARKS.items() if mark and counts[status]]
    return "; ".join(["A bare number counts verified items", *marks]) + "."
