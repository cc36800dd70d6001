"""`--draft-known`: a known-issues entry for each likely cause, with its symptoms pinned."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness.backends.known_issues import FORMAT
from harness.model.errors import UsageError
from harness.model.result import Result
from harness.model.toml_files import read_toml
from harness.report.bugs import bugs_in
from harness.report.entry_text import entry_text, pins
from harness.report.files import write_text
from harness.report.groups import grouped
from harness.report.matrix import in_dtype_order


def write_draft(path: Path, results: list[Result]) -> int:
    """Add to `path` the drafted entries that it lacks, and return how many those were."""
    text = read_draft(path)
    entries = [entry for entry in _entries(results) if _identity(entry) not in text]
    if entries:
        # Format 2 only adds to format 1.
        text = re.sub(r"(?m)^format\s*=\s*1\b", f"format = {FORMAT}", text, count=1) or f"format = {FORMAT}\n"
        write_text(path, "".join([text, *entries]))
    return len(entries)


def read_draft(path: Path) -> str:
    """The text that drafts are added to. Its entries may still lack reasons, but no other file will do."""
    if not path.exists():
        return ""
    if read_toml(path, f"known-issues file {path}").keys() - {"format", "issue"}:
        raise UsageError(f"{path} is not a known-issues file, so no draft is added to it")
    return path.read_text(encoding="utf-8-sig")


def _identity(entry: str) -> str:
    return entry[entry.rindex("\n[[issue]]") : entry.rindex("reason = ")]


def _entries(results: list[Result]) -> Iterator[str]:
    """The reason is left empty: the file is refused until it is given."""
    for bug in bugs_in(results):
        if failed := [result for result in bug.results if result.status == "failed"]:
            yield _entry(failed)
        # An entry for a crash names no other item, as each needs a process of its own.
        crashed = grouped((item for item in bug.results if item.status == "crashed"), lambda item: item.case)
        by_dtypes: dict[frozenset[str], list[Result]] = {}
        for members in crashed.values():
            by_dtypes.setdefault(frozenset(item.dtype for item in members), []).extend(members)
        yield from map(_entry, by_dtypes.values())


def _entry(results: list[Result]) -> str:
    first, symptoms = results[0], [symptom for result in results for symptom in result.symptoms]
    checks = {name for item in results for name, outcome in item.checks.items() if outcome.status == "failed"}
    cases = sorted({result.case for result in results})
    crashes = first.status == "crashed"
    fields: dict[str, Any] = {
        "op": first.op,
        "case": cases if cases[1:] else cases[0],
        "dtype": in_dtype_order(result.dtype for result in results),
        "check": "*" if crashes else sorted(checks.union(symptom["check"] for symptom in symptoms)),
        "device": first.device,
    }
    fields |= {"crashes": True} if crashes else {"symptoms": pins(symptoms)}
    comments = first.message.splitlines()[:3]
    return f"\n{entry_text(fields | {'reason': ''}, comments)}\n"
