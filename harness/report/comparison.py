"""What changed since a baseline."""

from typing import NamedTuple

from harness.model.result import Result
from harness.report.results_file import RunRecord

FAILING = ("failed", "crashed")
# A pass is much closer to its bound when it uses this much more of it, and this many times what it did.
MARGIN_STEP = 0.25
MARGIN_GROWTH = 1.5

KINDS = ("newly failing", "newly passing", "no longer run", "newly inconclusive", "much closer to the bound")


class Change(NamedTuple):
    id: str
    before: str
    after: str


def compare(record: RunRecord, baseline: RunRecord) -> dict[str, list[Change]]:
    """The changes of each of KINDS that has any."""
    before = {result.id: result for result in baseline.results}
    changes: dict[str, list[Change]] = {kind: [] for kind in KINDS}
    for new in record.results:
        old = before.get(new.id)
        if kind := _change_of_status(old.status if old else None, new.status):
            changes[kind].append(Change(new.id, old.status if old else "absent", new.status))
        elif old and old.status == new.status == "passed" and (closer := _closer(old, new)):
            changes["much closer to the bound"].append(closer)
    # A shard or a partial run is expected to lack items.
    if not (record.partial or record.shard):
        present = {result.id for result in record.results}
        changes["no longer run"] += [
            Change(old.id, old.status, "absent")
            for old in before.values()
            if old.id not in present and _was_run(old.status)
        ]
    return {kind: found for kind, found in changes.items() if found}


def _was_run(status: str | None) -> bool:
    return status not in (None, "skipped", "unsupported")


def _change_of_status(old: str | None, new: str) -> str | None:
    if (new in FAILING and old not in FAILING) or (old, new) == ("passed", "known"):
        return "newly failing"
    if new == "passed" and old not in (None, "passed"):
        return "newly passing"
    if _was_run(old) and not _was_run(new):
        return "no longer run"
    return "newly inconclusive" if (old, new) == ("passed", "inconclusive") else None


def _closer(old: Result, new: Result) -> Change | None:
    """Check by check, so that a loose check does not mask another, and an added one is no regression."""
    for name, outcome in new.checks.items():
        was = old.checks[name].margin if name in old.checks else None
        if was is not None and (outcome.margin or 0) >= max(was + MARGIN_STEP, was * MARGIN_GROWTH):
            return Change(new.id, f"{name} at {was:.0%} of its bound", f"{outcome.margin:.0%}")
    return None
