"""What every rendering says about a run, worked out once so that they agree."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, TypeVar

from harness.backends.loading import BUILT_IN
from harness.model.result import Result
from harness.report.comparison import FAILING, Change, compare
from harness.report.coverage import (
    LEAVES_WHOLE,
    NO_NUMBERS,
    Shared,
    compared_numbers,
    item_count,
    shared_omissions,
    shown_status,
    why_no_numbers,
)
from harness.report.entry_text import completed_entries
from harness.report.matrix import Matrix, in_dtype_order, matrix_of, tally
from harness.report.results_file import RunRecord, excused_unseen
from harness.report.text import counted, first_few

Key = TypeVar("Key")

_UNDECIDED = ("unsupported", "inconclusive")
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


def describe(result: Result) -> str:
    """A result's whole message, from its id to its replay command."""
    text = result.message.strip() or result.status
    if not text.startswith(result.id):
        text = f"{result.id}: {text}"
    return text if not result.replay or result.replay in text else f"{text}\n  {result.replay}"


def reason(result: Result) -> str:
    """The first line of a result's message, without its id."""
    first_line = result.message.removeprefix(f"{result.id}:").strip().partition("\n")[0]
    return why_no_numbers(result) or first_line or result.status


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


class Overview:
    def __init__(self, record: RunRecord, baseline: RunRecord | None = None) -> None:
        self.record = record
        self.results = sorted(record.results, key=lambda result: result.id)
        self.counts = Counter(map(shown_status, self.results))
        # None without a baseline.
        self.changes: dict[str, list[Change]] | None = compare(record, baseline) if baseline else None

    @property
    def verdict(self) -> str:
        failing = (result for bug in self.bugs for result in bug.results)
        if not all(result.vague_entries for result in failing) or self.failures_under_strict:
            return "FAILED"
        if self.record.partial or self.completed_entries or self._excused_unseen:
            return "INCOMPLETE"
        if not self.verified:
            return "NOTHING VERIFIED"
        return "INCOMPLETE" if self.unproved_ops else "PASSED"

    @property
    def exit_code(self) -> int:
        return {"PASSED": 0, "FAILED": 1}.get(self.verdict, 2)

    @cached_property
    def verified(self) -> bool:
        return any(map(compared_numbers, self.results))

    @cached_property
    def completed_entries(self) -> list[str]:
        """As TOML, the known issues that lack the symptoms of the failures that they name."""
        return completed_entries(self.results)

    @cached_property
    def _excused_unseen(self) -> list[Result]:
        return list(filter(excused_unseen, self.results))

    def _was_given(self, option: str) -> bool:
        options = self.record.environment.get("options")
        return isinstance(options, dict) and bool(options.get(option))

    @property
    def _strict(self) -> bool:
        return self._was_given("strict")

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
        """The ops of which no numbers were compared, on some backend and device."""
        return self._ops_without(_was_compared) + self._unrun_ops

    @property
    def _unrun_ops(self) -> list[str]:
        whole = not (self.record.shard or self.record.partial)
        return [what.removeprefix("op ") for what in self.record.not_run if whole and what.startswith("op ")]

    @cached_property
    def unproved_ops(self) -> list[str]:
        """Those of them that keep the run from passing. A known issue is a waiver, and so is `--check`."""
        if self._strict:
            return self.uncompared_ops
        required = self.record.required
        groups = self._groups_without(lambda each: each.status == "known" or _passed_or_failed(each))
        unproved = [
            name
            for name, results in groups.items()
            if results[0].op in required.get(results[0].backend, ())
            if not self._was_given("check") or any(each.status in _UNDECIDED for each in results)
        ]
        return unproved + [op for op in self._unrun_ops if any(op in ops for ops in required.values())]

    def _ops_without(self, wanted: Callable[[Result], bool]) -> list[str]:
        return list(self._groups_without(wanted))

    def _groups_without(self, wanted: Callable[[Result], bool]) -> dict[str, list[Result]]:
        """The items of each op that has no such item on some backend and device. A part cannot tell."""
        if self.record.shard or self.record.partial:
            return {}
        groups = grouped(self.results, lambda each: (each.op, each.backend, each.device))
        return {
            f"{op} ({backend} on {device})" if len(self.matrices) > 1 else op: results
            for (op, backend, device), results in groups.items()
            if not any(map(wanted, results))
        }

    @cached_property
    def problems(self) -> list[str]:
        """What keeps the run from passing, other than items that failed."""
        gaps = self.record.gaps or ["the run stopped before its end"]
        lines = [f"Partial results: {gap}" for gap in gaps] if self.record.partial else []
        if self.completed_entries:
            lines.append(
                f"The symptoms of {counted(len(self.completed_entries), 'known issue')} are missing or "
                "too vague: if these are the failures that were meant, use the completed entries"
            )
        if unseen := self._excused_unseen:
            lines.append(
                f"A known issue without symptoms excused {ops_of(unseen)} when these results were made: "
                "run the suite again, which prints its symptoms"
            )
        if self.failures_under_strict:
            lines.append(f"Under --strict, the run fails for {' and '.join(self.failures_under_strict)}")
        if self.verdict == "NOTHING VERIFIED":
            why = ": to refuse invalid input, or to pass with no elements, verifies nothing"
            lines.append(f"No item passed by comparing numbers{why if self.counts[NO_NUMBERS] else ''}")
        elif self.unproved_ops and self._strict:
            ops = first_few(self.unproved_ops, 8)
            lines.append(f"Under --strict, every op needs compared numbers: {ops} had none")
        elif self.unproved_ops:
            lines.append(
                f"No numbers were compared for {first_few(self.unproved_ops, 8)}: "
                "supply what is missing, choose other ops with --op, or waive it with --no-strict"
            )
        return lines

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
            for name in result.allowances if compared_numbers(result) else ():
                using[name].append(result)
        return dict(sorted(using.items(), key=lambda pair: -len(pair[1])))

    @property
    def advice(self) -> list[str]:
        """What to do when a framework as shipped fails, since the user has no kernel to blame."""
        new = {result.backend for bug in self.bugs for result in bug.results if not result.vague_entries}
        backends = sorted(new.intersection(BUILT_IN))
        return [line.format(" and ".join(backends)) for line in _NEW_FINDING] if backends else []

    @property
    def tally(self) -> str:
        """Such as "90 passed, 3 failed (shard 1/4)"."""
        scope = ["partial run"] if self.record.partial else []
        if self.record.shard:
            scope.append("shard {}/{}".format(*self.record.shard))
        return tally(self.counts) + (f" ({', '.join(scope)})" if scope else "")

    @cached_property
    def unverified(self) -> list[str]:
        """The ops and devices of which the run says nothing good, though none of their items failed."""
        lines = []
        if self.verified and (ops := [op for op in self.uncompared_ops if op not in self.unproved_ops]):
            lines.append(f"No numbers were compared for {first_few(ops, 8)}")
        if ops := [op for op in self._ops_without(_passed_or_failed) if op not in self.uncompared_ops]:
            lines.append(
                f"No numbers were verified for {first_few(ops, 8)}: all that were compared are known issues"
            )
        return lines + [f"{what}: not run: {why}" for what, why in self.record.not_run.items()]

    @cached_property
    def caveats(self) -> list[str]:
        """What a reader must know before trusting the counts."""
        lines = [*self.problems, *self.unverified]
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
        groups = grouped((result for result in self.results if shown_status(result) == status), reason)
        return dict(sorted(groups.items(), key=lambda pair: -len(pair[1])))

    @cached_property
    def matrices(self) -> list[Matrix]:
        targets = grouped(self.results, lambda result: (result.backend, result.device))
        return [
            matrix_of(f"{backend} on {device}", targets[backend, device])
            for backend, device in sorted(targets)
        ]

    @property
    def environment(self) -> dict[str, str]:
        return dict(_flattened(self.record.environment))


def _was_compared(result: Result) -> bool:
    if result.status == "known":
        # One that crashed has no checks, and one from an older file no symptoms.
        symptoms = result.symptoms
        return any("tensor" in symptom for symptom in symptoms) if symptoms else bool(result.checks)
    return _passed_or_failed(result)


def _passed_or_failed(result: Result) -> bool:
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


def _flattened(mapping: dict[str, Any], prefix: str = "") -> Iterable[tuple[str, str]]:
    for key, value in mapping.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        elif value not in (None, "", [], ()):
            yield (
                f"{prefix}{key}",
                ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value),
            )
