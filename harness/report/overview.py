"""What every rendering says about a run, worked out once so that they agree."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from harness.model.dtypes import ALL_DTYPES
from harness.model.result import STATUSES, Result
from harness.report.comparison import FAILING, Change, compare
from harness.report.results_file import RunRecord
from harness.report.text import counted, first_few

Key = TypeVar("Key")

# Each status's letter in a table, gravest first.
MARKS = {
    "crashed": "C",
    "failed": "F",
    "inconclusive": "?",
    "known": "K",
    "passed": "",
    "unsupported": "U",
    "skipped": "S",
}


def grouped(results: Iterable[Result], key: Callable[[Result], Key]) -> dict[Key, list[Result]]:
    groups = defaultdict(list)
    for result in results:
        groups[key(result)].append(result)
    return dict(groups)


def in_dtype_order(names: Iterable[str]) -> list[str]:
    present = set(names)
    return [name for name in ALL_DTYPES if name in present] + sorted(present.difference(ALL_DTYPES))


def describe(result: Result) -> str:
    """A result's whole message, from its id to its replay command."""
    text = result.message.strip() or result.status
    if not text.startswith(result.id):
        text = f"{result.id}: {text}"
    return text if not result.replay or result.replay in text else f"{text}\n  {result.replay}"


def reason(result: Result) -> str:
    """The first line of a result's message, without its id."""
    return result.message.removeprefix(f"{result.id}:").strip().partition("\n")[0] or result.status


def ops_of(results: list[Result], limit: int = 6) -> str:
    return first_few(sorted({result.op for result in results}), limit)


@dataclass(frozen=True)
class Bug:
    """Failures with one likely cause. The first has the most to say."""

    results: list[Result]

    @property
    def extent(self) -> str:
        """Where else it shows; empty for a lone failure."""
        others = self.results[1:]
        if not others:
            return ""
        dtypes = ", ".join(in_dtype_order(result.dtype for result in others))
        cases = first_few(sorted({result.case for result in others}), 4)
        return f"{counted(len(others), 'more item')} with the same likely cause: {cases} in {dtypes}"


@dataclass(frozen=True)
class Matrix:
    """One backend on one device: how many items have each status, by op and dtype."""

    title: str
    dtypes: list[str]
    rows: dict[str, dict[str, Counter[str]]]
    totals: Counter[str]


class Overview:
    def __init__(self, record: RunRecord, baseline: RunRecord | None = None) -> None:
        self.record = record
        self.results = sorted(record.results, key=lambda result: result.id)
        self.counts = Counter(result.status for result in self.results)
        # None without a baseline.
        self.changes: dict[str, list[Change]] | None = compare(record, baseline) if baseline else None

    @property
    def verdict(self) -> str:
        if self.bugs or self._fails_strictly:
            return "FAILED"
        if self.record.partial:
            return "INCOMPLETE"
        return "PASSED" if self.counts["passed"] else "NOTHING VERIFIED"

    @property
    def _fails_strictly(self) -> bool:
        options = self.record.environment.get("options")
        strict = isinstance(options, dict) and options.get("strict")
        return bool(strict and (self.counts["inconclusive"] or self.stale))

    @property
    def tally(self) -> str:
        """Such as "90 passed, 3 failed (shard 1/4)"."""
        scope = ["partial run"] if self.record.partial else []
        if self.record.shard:
            scope.append("shard {}/{}".format(*self.record.shard))
        return tally(self.counts) + (f" ({', '.join(scope)})" if scope else "")

    @cached_property
    def caveats(self) -> list[str]:
        """What a reader must know before trusting the counts."""
        record = self.record
        gaps = record.gaps or ["the run stopped before its end"]
        lines = [f"Partial results: {gap}" for gap in gaps] if record.partial else []
        if self._fails_strictly:
            lines.append("Under --strict, an inconclusive item or a stale known issue fails the run")
        lines += [f"{what}: not run: {why}" for what, why in record.not_run.items()]
        noted = defaultdict(list)
        for result in self.results:
            for note in result.notes:
                # Known issues have a section of their own.
                if not note.startswith("known issue"):
                    noted[note].append(result)
        return lines + [
            f"Note on {ops_of(results)} ({counted(len(results), 'item')}): {note}"
            for note, results in noted.items()
        ]

    @cached_property
    def bugs(self) -> list[Bug]:
        failing = (result for result in self.results if result.status in FAILING)
        groups = grouped(failing, lambda each: (each.backend, each.device, _cause(each)))
        return [Bug(sorted(results, key=_least_telling)) for results in groups.values()]

    @cached_property
    def stale(self) -> dict[str, list[Result]]:
        """The items that no longer fail, by the reason of the known-issues entry that names them."""
        return grouped((result for result in self.results if result.stale), lambda each: each.stale or "")

    def reasons(self, status: str) -> dict[str, list[Result]]:
        """The items of one status by their reason, commonest first."""
        groups = grouped((result for result in self.results if result.status == status), reason)
        return dict(sorted(groups.items(), key=lambda pair: -len(pair[1])))

    @cached_property
    def matrices(self) -> list[Matrix]:
        targets = grouped(self.results, lambda result: (result.backend, result.device))
        return [
            _matrix(f"{backend} on {device}", targets[backend, device]) for backend, device in sorted(targets)
        ]

    @property
    def environment(self) -> dict[str, str]:
        return dict(_flattened(self.record.environment))


def tally(counts: Counter[str]) -> str:
    return ", ".join(f"{counts[status]:,} {status}" for status in STATUSES if counts[status]) or "no items"


def cell_parts(counts: Counter[str]) -> list[tuple[str, str]]:
    """A table cell as (status, text) pairs, gravest first, such as "2F" and "10"."""
    return [(status, f"{counts[status]}{mark}") for status, mark in MARKS.items() if counts[status]]


def legend(counts: Counter[str]) -> str:
    marks = [f"{mark} {status}" for status, mark in MARKS.items() if mark and counts[status]]
    return "; ".join(["A bare number counts passes", *marks]) + "."


def _cause(result: Result) -> object:
    # A crash leaves no errors to diagnose, so those of one op that died alike go together.
    return result.group or ((result.op, reason(result)) if result.status == "crashed" else result.id)


def _least_telling(result: Result) -> tuple[bool, bool, int]:
    return result.saved is None, result.hint is None, -result.message.count("\n")


def _matrix(title: str, results: list[Result]) -> Matrix:
    rows: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    for result in results:
        rows[result.op][result.dtype][result.status] += 1
    dtypes = in_dtype_order(result.dtype for result in results)
    return Matrix(title, dtypes, dict(sorted(rows.items())), Counter(result.status for result in results))


def _flattened(mapping: dict[str, Any], prefix: str = "") -> Iterable[tuple[str, str]]:
    for key, value in mapping.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        elif value not in (None, "", [], ()):
            yield (
                f"{prefix}{key}",
                ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value),
            )
