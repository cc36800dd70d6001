"""What every rendering says about a run, worked out once so that they agree."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, TypeVar

from harness.backends.loading import BUILT_IN
from harness.model.dtypes import ALL_DTYPES
from harness.model.result import STATUSES, Result
from harness.report.comparison import FAILING, Change, compare
from harness.report.coverage import LEAVES_WHOLE, Shared, compared_numbers, item_count, shared_omissions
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
_NEW_FINDING = (
    "This is a new finding in stock {}: no known issue lists it for your version and hardware.",
    "To confirm it, add --script to its replay command, which prints a program that needs no harness.",
    "Report that to the framework, with the environment in report.html.",
    "To go on, run with --draft-known known.toml, give the entry a reason, and pass --known known.toml.",
)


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

    @property
    def onset(self) -> str:
        """The first wrong index that most of them share. It tells a block size, which no one tail does."""
        maps = [found for result in self.results if (found := _wrong_from(result))]
        for axis in [*range(-1, -max(map(len, maps), default=0) - 1, -1), 0]:
            starts = [each[axis] for each in maps if len(each) >= -axis]
            first = min(starts, default=0)
            if first and len(starts) == len(maps) and starts.count(first) > max(len(maps) / 2, 1):
                where = "the last axis" if axis == -1 else f"axis {axis}"
                return (
                    f"{starts.count(first)} of {counted(len(self.results), 'item')} first go wrong at index "
                    f"{first:,} of {where}"
                )
        return ""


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
        if self.bugs or self.failures_under_strict:
            return "FAILED"
        if self.record.partial:
            return "INCOMPLETE"
        if not self.verified:
            return "NOTHING VERIFIED"
        return "INCOMPLETE" if self.missing_under_strict else "PASSED"

    @property
    def exit_code(self) -> int:
        return {"PASSED": 0, "FAILED": 1}.get(self.verdict, 2)

    @cached_property
    def verified(self) -> bool:
        return any(map(compared_numbers, self.results))

    @property
    def _strict(self) -> bool:
        options = self.record.environment.get("options")
        return isinstance(options, dict) and bool(options.get("strict"))

    @cached_property
    def failures_under_strict(self) -> list[str]:
        counts = {
            "inconclusive item": self.counts["inconclusive"],
            "stale known issue": len(self.stale),
            "warning": sum(len(result.warnings) for result in self.results),
        }
        return [counted(count, noun) for noun, count in counts.items() if count and self._strict]

    @cached_property
    def uncompared_ops(self) -> list[str]:
        """The ops of which no numbers were compared, on some backend and device. A shard cannot tell."""
        if self.record.shard or self.record.partial:
            return []
        groups = grouped(self.results, lambda each: (each.op, each.backend, each.device))
        several = len(self.matrices) > 1
        names = [
            f"{op} ({backend} on {device})" if several else op
            for (op, backend, device), results in groups.items()
            if not any(map(_was_compared, results))
        ]
        return names + [what.removeprefix("op ") for what in self.record.not_run if what.startswith("op ")]

    @property
    def missing_under_strict(self) -> bool:
        return self._strict and bool(self.uncompared_ops)

    @cached_property
    def problems(self) -> list[str]:
        """What keeps the run from passing, other than items that failed."""
        gaps = self.record.gaps or ["the run stopped before its end"]
        lines = [f"Partial results: {gap}" for gap in gaps] if self.record.partial else []
        if self.failures_under_strict:
            lines.append(f"Under --strict, the run fails for {' and '.join(self.failures_under_strict)}")
        if self.verdict == "NOTHING VERIFIED":
            why = ": to refuse invalid input, or to pass with no elements, verifies nothing"
            lines.append(f"No item passed by comparing numbers{why if self.counts['passed'] else ''}")
        elif self.missing_under_strict:
            lines.append(f"Under --strict, every op needs compared numbers: {self._uncompared} had none")
        return lines

    @property
    def _uncompared(self) -> str:
        return first_few(self.uncompared_ops, 8)

    @cached_property
    def omissions(self) -> dict[str, list[Shared]]:
        return shared_omissions(self.results)

    @cached_property
    def partly_checked(self) -> int:
        found = (each for kind, each in self.omissions.items() if kind != LEAVES_WHOLE)
        return item_count([shared for each in found for shared in each])

    @property
    def causes(self) -> str:
        items = sum(len(bug.results) for bug in self.bugs)
        return f"{counted(items, 'failure')}, {counted(len(self.bugs), 'likely cause')}"

    @property
    def date(self) -> str:
        """When the run ended; empty for a file that does not say."""
        try:
            return f"{datetime.fromisoformat(self.record.finished).astimezone(UTC):%Y-%m-%d %H:%M} UTC"
        except ValueError:
            return ""

    @cached_property
    def allowances(self) -> dict[str, list[Result]]:
        """The passes that rest on each allowance, commonest first."""
        using = defaultdict(list)
        for result in self.results:
            for name in result.allowances if result.status == "passed" else ():
                using[name].append(result)
        return dict(sorted(using.items(), key=lambda pair: -len(pair[1])))

    @property
    def advice(self) -> list[str]:
        """What to do when a framework as shipped fails, since the user has no kernel to blame."""
        backends = sorted({bug.results[0].backend for bug in self.bugs}.intersection(BUILT_IN))
        return [line.format(" and ".join(backends)) for line in _NEW_FINDING] if backends else []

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
        lines = list(self.problems)
        if self.verified and self.uncompared_ops and not self._strict:
            lines.append(f"No numbers were compared for {self._uncompared}")
        lines += [f"{what}: not run: {why}" for what, why in self.record.not_run.items()]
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


def _was_compared(result: Result) -> bool:
    if result.status == "known":
        # One that is not run has no checks, and one from an older file no symptoms.
        symptoms = result.symptoms
        return any("tensor" in symptom for symptom in symptoms) if symptoms else bool(result.checks)
    # A failure needs no second mention.
    return result.status in FAILING or compared_numbers(result)


def _wrong_from(result: Result) -> list[int]:
    starts = (result.heatmap or {}).get("starts")
    return starts if isinstance(starts, list) and all(type(each) is int for each in starts) else []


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
