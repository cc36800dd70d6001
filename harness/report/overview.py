"""What every rendering says about a run, worked out once so that they agree."""

from collections import Counter
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from functools import cached_property
from operator import attrgetter
from typing import Any

from harness.backends.loading import BUILT_IN
from harness.model.result import Result
from harness.report.bugs import bugs_in
from harness.report.comparison import FAILING, compare
from harness.report.coverage import LEAVES_WHOLE, NO_NUMBERS, compared_numbers, shared_omissions, shown_status
from harness.report.entry_text import completed_entries
from harness.report.groups import Groups, commonest_first, grouped, indexed, item_count, ops_of
from harness.report.matrix import Matrix, tally
from harness.report.messages import reason
from harness.report.results_file import RunRecord
from harness.report.text import counted, first_few

_UNDECIDED = ("unsupported", "inconclusive")
_NEW_FINDING = (
    "This is a new finding in stock {}: no known issue lists it for your version and hardware.",
    "To confirm it, add --script to its replay command, which prints a program that needs no harness.",
    "Report that to the framework, with the environment in report.html.",
    "To go on, run with --draft-known known.toml, give the entry a reason, and pass --known known.toml.",
)


class Overview:
    def __init__(self, record: RunRecord, baseline: RunRecord | None = None, flag: str = "--") -> None:
        """`flag` is how the advice starts an option: "--harness-" under pytest."""
        self.record, self.baseline, self._flag = record, baseline, flag
        self.results = results = sorted(record.results, key=lambda result: result.id)
        self.counts = Counter(map(shown_status, results))
        self.changes = compare(record, baseline) if baseline else None
        self.verified = self.counts["passed"] > 0
        self.bugs = bugs_in(results)
        # As TOML, the known issues that lack the symptoms of the failures that they name.
        self.completed_entries = completed_entries(results)
        # The items that no longer fail, by the reason of the known-issues entry that names them.
        self.stale = indexed(results, lambda result: [result.stale] if result.stale else [])
        self.omissions = shared_omissions(results)
        # The passes that rest on each allowance.
        self.allowances = commonest_first(
            indexed(filter(compared_numbers, results), attrgetter("allowances"))
        )
        targets = grouped(results, lambda result: (result.backend, result.device))
        self.matrices = [Matrix(targets[target]) for target in sorted(targets)]
        self.environment = dict(_flattened(record.environment))
        options = record.environment.get("options")
        self._options = options if isinstance(options, dict) else {}
        self._strict = bool(self._options.get("strict"))
        self._is_whole = not (record.shard or record.partial)
        self._excused_unseen = list(filter(_was_excused_unseen, results))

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
        return [*self._ops_without(_was_compared), *self._unrun_ops]

    @property
    def _unrun_ops(self) -> list[str]:
        not_run = self.record.not_run if self._is_whole else ()
        return [what.removeprefix("op ") for what in not_run if what.startswith("op ")]

    @cached_property
    def unproved_ops(self) -> list[str]:
        """Those of them that keep the run from passing. A known issue is a waiver, and so is `--check`."""
        if self._strict:
            return self.uncompared_ops
        required = self.record.required
        groups = self._ops_without(lambda item: item.status == "known" or _passed_or_failed(item))
        unproved = [
            name
            for name, results in groups.items()
            if results[0].op in required.get(results[0].backend, ())
            if not self._options.get("check") or any(item.status in _UNDECIDED for item in results)
        ]
        return unproved + [op for op in self._unrun_ops if any(op in ops for ops in required.values())]

    def _ops_without(self, wanted: Callable[[Result], bool]) -> Groups[str]:
        """The items of each op that has no `wanted` item on some backend and device."""
        # Only a whole run can tell.
        if not self._is_whole:
            return {}
        groups = grouped(self.results, lambda item: (item.op, item.backend, item.device))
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
            lines.append(
                f"Under {self._flag}strict, the run fails for {' and '.join(self.failures_under_strict)}"
            )
        if self.verdict == "NOTHING VERIFIED":
            why = ": to refuse invalid input, or to pass with no elements, verifies nothing"
            lines.append(f"No item passed by comparing numbers{why if self.counts[NO_NUMBERS] else ''}")
        elif self.unproved_ops and self._strict:
            ops = first_few(self.unproved_ops, 8)
            lines.append(f"Under {self._flag}strict, every op needs compared numbers: {ops} had none")
        elif self.unproved_ops:
            lines.append(
                f"No numbers were compared for {first_few(self.unproved_ops, 8)}: "
                f"supply what is missing, choose other ops with {self._flag}op, "
                f"or waive it with {self._flag}no-strict"
            )
        return lines

    @cached_property
    def partly_checked(self) -> int:
        return item_count(*(found for kind, found in self.omissions.items() if kind != LEAVES_WHOLE))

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
        notes = [
            f"Note on {ops_of(results)} ({counted(len(results), 'item')}): {note}"
            for note, results in indexed(self.results, attrgetter("notes")).items()
            # Known issues have a section of their own.
            if not note.startswith("known issue")
        ]
        return [*self.problems, *self.unverified, *notes]

    def reasons(self, status: str) -> Groups[str]:
        """The items of one status by their reason, commonest first."""
        return commonest_first(
            grouped((item for item in self.results if shown_status(item) == status), reason)
        )


def _was_excused_unseen(result: Result) -> bool:
    """Whether an earlier release called it known by an entry that would have excused any failure."""
    return any(note.startswith("its known-issues entry has no `symptoms`") for note in result.notes)


def _was_compared(result: Result) -> bool:
    if result.status == "known":
        # One that crashed has no checks, and one from an older file no symptoms.
        symptoms = result.symptoms
        return any("tensor" in symptom for symptom in symptoms) if symptoms else bool(result.checks)
    return _passed_or_failed(result)


def _passed_or_failed(result: Result) -> bool:
    # A failure needs no second mention.
    return result.status in FAILING or compared_numbers(result)


def _flattened(mapping: dict[str, Any], prefix: str = "") -> Iterable[tuple[str, str]]:
    for key, value in mapping.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        elif value not in (None, "", [], ()):
            yield f"{prefix}{key}", ", ".join(map(str, value if isinstance(value, list | tuple) else [value]))
