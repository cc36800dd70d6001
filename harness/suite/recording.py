"""The record of a run: what it was asked, what has been judged, and what it leaves on disk."""

import copy
import json
import threading
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from harness.backends import known_issues
from harness.model.errors import UsageError
from harness.report.files import require_writable
from harness.report.merging import merged_settings
from harness.report.overview import Overview
from harness.report.results_file import RunRecord
from harness.report.text import counted
from harness.report.writing import set_aside, write_reports
from harness.suite import drafting
from harness.suite.checkpoints import Checkpoints, State
from harness.suite.fingerprint import portable
from harness.suite.options import Options

CHECKPOINT_SECONDS = 1.0
# The pause after a checkpoint, as a multiple of the time it took: a larger run saves less often.
_CHECKPOINT_PAUSE = 50


@dataclass
class Conclusion:
    overview: Overview
    remarks: list[str] = field(default_factory=list)
    # What could not be written.
    errors: list[str] = field(default_factory=list)


class Recorder:
    """Workers' messages arrive on several threads, each of which must hold `lock`."""

    def __init__(
        self, options: Options, folder: Path, filters: Mapping[str, Any], lock: threading.RLock
    ) -> None:
        self.options = options
        self._folder, self._out, self._lock = folder, folder / options.out, lock
        self._described = options.selection | {"pytest": dict(filters), "strict": bool(options.strict)}
        self._checkpoints = Checkpoints(self._out, self._described, options.shard_numbers)
        resumed = self._checkpoints.resume() if options.resume else None
        self.state = resumed or State()
        # What every worker is told, so that a replacement collects the same items as the first did.
        self.resumed_ids, self.resumed_code = list(self.state.results), dict(self.state.code)
        self._resumed_environments = list(self.state.environments)
        self._statuses = {id: json.loads(text)["status"] for id, text in self.state.results.items()}
        # None until a worker has collected.
        self.total: int | None = None
        self.total_in_all_shards = 0
        self.why_stopped = "the run stopped"
        # How pytest left items out, if it did so by what happened in earlier runs.
        self.deselection: str | None = None
        self._not_run: dict[str, str] = {}
        self._required: dict[str, list[str]] = {}
        self._unsaved = False
        self._closed = threading.Event()
        self._saver = threading.Thread(target=self._keep_saving, name="harness-checkpoints", daemon=True)

    @property
    def counts(self) -> Counter[str]:
        with self._lock:
            return Counter(self._statuses.values())

    @property
    def has_news(self) -> bool:
        return len(self.state.results) > len(self.resumed_ids)

    def require_writable(self) -> None:
        if drafts := self.options.draft_known:
            drafting.read_draft(self._folder / drafts)
            require_writable((self._folder / drafts).parent, f"cannot write to {drafts}")
        require_writable(self._out, f"cannot write to {self.options.out}")

    def add_collection(self, facts: dict[str, Any]) -> None:
        environment, before = facts["environment"], self._resumed_environments
        if before and (change := _change_of_versions(before, environment)):
            raise UsageError(f"cannot resume: {change} since the checkpoint was saved")
        if self.state.items not in ("", facts["items"]):
            if self.total is None:
                raise UsageError("cannot resume: the checkpoint is from a run with other items")
            raise UsageError("two workers collected different items: each needs the same backends and cases")
        if environment not in self.state.environments:
            self.state.environments.append(environment)
        self._not_run |= facts["not_run"]
        self._required, self.deselection = facts["required"], facts["deselection"]
        self.state.items = facts["items"]
        self.total, self.total_in_all_shards = facts["count"], facts["count_in_all_shards"]

    def add_code(self, digests: Mapping[str, str]) -> None:
        for name, digest in digests.items():
            # The first digest stands, so that a file edited during the run keeps it from being resumed.
            self.state.code.setdefault(name, digest)
            # A library that is built on first use changes only after the run has been resumed.
            if self.resumed_code.get(name, digest) != digest:
                self.state.faults.append(f"{name} changed since the checkpoint was saved: leave out --resume")

    def add_result(self, text: str) -> None:
        if not self._closed.is_set():
            result = json.loads(text)
            self.state.results[result["id"]], self._statuses[result["id"]] = text, result["status"]
            self._unsaved = True

    def start(self) -> None:
        if self._saver.ident is None:
            self.require_writable()
            # However this run ends, the last one's reports must not be taken for its own.
            set_aside(self._out)
            self._saver.start()

    def _keep_saving(self) -> None:
        pause = CHECKPOINT_SECONDS
        while not self._closed.wait(pause):
            if self._unsaved:
                with self._lock:
                    self._unsaved = False
                    state = State(**{name: copy.copy(value) for name, value in vars(self.state).items()})
                started = time.perf_counter()
                # An error is ignored here: the last save reports it, if it lasts.
                self._save(state)
                pause = max(CHECKPOINT_SECONDS, _CHECKPOINT_PAUSE * (time.perf_counter() - started))

    def _save(self, state: State, is_best: bool = False) -> str | None:
        try:
            self._checkpoints.save(state, is_best)
        except OSError as error:
            return f"cannot save the checkpoint in {self._checkpoints.path.parent}: {error.strerror}"
        return None

    def close(self) -> None:
        with self._lock:
            self._closed.set()
        if self._saver.is_alive():
            self._saver.join()

    def conclude(self, flag: str) -> Conclusion:
        """Write the reports, the last checkpoint and any drafts. `flag` is how the user starts an option."""
        record, baseline = self._record(), self._checkpoints.best()
        conclusion = Conclusion(Overview(record, baseline, flag))
        unsaved = self._save(self.state, is_best=conclusion.overview.verdict == "PASSED")
        self._checkpoints.prune()
        try:
            # As the user gave it, for the message, unless a test has moved to another folder.
            folder = Path(self.options.out) if Path.cwd() == self._folder else self._out
            overview = conclusion.overview if flag == "--" else Overview(record, baseline)
            write_reports(overview, folder, self._folder)
            conclusion.remarks.append(f"Reports are in {self.options.out}")
            if drafts := self.options.draft_known:
                added = drafting.write_draft(self._folder / drafts, record.results)
                advice = ": give each a reason" if added else ""
                conclusion.remarks.append(f"Drafted {counted(added, 'known issue')} in {drafts}{advice}")
        except UsageError as error:
            conclusion.errors.append(str(error))
        if unsaved and not conclusion.errors:
            conclusion.errors.append(unsaved)
        if not unsaved and len(record.results) < (self.total or 0):
            conclusion.remarks.append(f"To go on from here, run it again with {flag}resume")
        return conclusion

    def _record(self) -> RunRecord:
        results = self.state.parsed_results()
        known_issues.settle_stale(results)
        gaps = sorted(set(self.state.faults)) + ([self.deselection] if self.deselection else [])
        if len(results) < (self.total or 0):
            gaps.insert(0, f"{self.why_stopped} after {len(results):,} of {counted(self.total or 0, 'item')}")
        environment = merged_settings(self.state.environments) | {"options": self._described}
        shard = self.options.shard_numbers
        code = portable(self.state.code) if shard else {}
        finished = datetime.now(UTC).isoformat(timespec="seconds")
        return RunRecord(
            environment, results, bool(gaps), shard, self._not_run, gaps, finished, code, self._required
        )


def _change_of_versions(before: list[dict[str, Any]], now: dict[str, Any]) -> str | None:
    """How `now` differs from the first of `before`, unless it matches one. The host itself may change."""

    def versions(environment: dict[str, Any]) -> dict[str, Any]:
        found = {key: value for key, value in environment.items() if key not in ("platform", "backends")}
        for facts in environment["backends"].values():
            found |= facts
        return found

    new, olds = versions(now), list(map(versions, before))
    if new in olds:
        return None
    key = next(key for key in {**olds[0], **new} if olds[0].get(key) != new.get(key))
    return f"{key} changed from {olds[0].get(key)} to {new.get(key)}"
