"""`--draft-known`: a known-issues entry for each likely cause, with its symptoms pinned."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from harness.backends.known_issues import FORMAT
from harness.backends.symptoms import Symptom
from harness.helpers.saving import write_atomically
from harness.model.errors import UsageError
from harness.model.result import Result
from harness.model.toml_files import read_toml
from harness.report.overview import Overview, grouped, in_dtype_order
from harness.report.results_file import RunRecord
from harness.report.text import printable

# On a measured size, for other seeds and machines.
HEADROOM = 1.5
_MESSAGE_LENGTH = 100


def write_draft(path: Path, results: list[Result]) -> int:
    """Add to `path` the drafted entries that it lacks, and return how many those were."""
    text = read_draft(path)
    entries = [entry for entry in _entries(results) if _identity(entry) not in text]
    if entries:
        # Format 2 only adds to format 1.
        text = re.sub(r"(?m)^format\s*=\s*1\b", f"format = {FORMAT}", text, count=1) or f"format = {FORMAT}\n"
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, lambda file: file.write("".join([text, *entries]).encode()))
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}") from None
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
    for bug in Overview(RunRecord({}, results)).bugs:
        if failed := [result for result in bug.results if result.status == "failed"]:
            yield _entry(failed)
        # A crashing item is never run again, so its entry must name no other.
        crashed = grouped((each for each in bug.results if each.status == "crashed"), lambda each: each.case)
        by_dtypes: dict[frozenset[str], list[Result]] = {}
        for members in crashed.values():
            by_dtypes.setdefault(frozenset(each.dtype for each in members), []).extend(members)
        yield from map(_entry, by_dtypes.values())


def _entry(results: list[Result]) -> str:
    first, symptoms = results[0], [symptom for result in results for symptom in result.symptoms]
    checks = {name for each in results for name, outcome in each.checks.items() if outcome.status == "failed"}
    cases = sorted({result.case for result in results})
    crashes = first.status == "crashed"
    fields = {
        "op": first.op,
        "case": cases if cases[1:] else cases[0],
        "dtype": in_dtype_order(result.dtype for result in results),
        "check": "*" if crashes else sorted(checks.union(symptom["check"] for symptom in symptoms)),
        "device": first.device,
    }
    lines = [f"# {printable(line)}" for line in first.message.splitlines()[:3]]
    lines += ["[[issue]]", *(f"{key} = {_toml(value)}" for key, value in fields.items())]
    if crashes:
        lines.append("crashes = true")
    elif symptoms:
        lines.append(symptoms_text(pins(symptoms)))
    return "\n".join(["", *lines, 'reason = ""', ""])


def pins(symptoms: Iterable[Symptom], headroom: float = HEADROOM) -> list[dict[str, Any]]:
    """The fewest pins that cover `symptoms`."""
    found: dict[tuple[Any, ...], dict[str, Any]] = {}
    for symptom in symptoms:
        pin: dict[str, Any] = {
            key: symptom[key] for key in ("tensor", "kind", "message", "variant") if key in symptom
        }
        if "message" in pin:
            pin["message"] = _pattern(pin["message"])
        pin = found.setdefault(tuple(pin.items()), pin)
        if "size" in symptom:
            size = _rounded_up(symptom["size"] * headroom)
            pin["size"] = max(pin.get("size", 0), size if symptom["kind"] == "value" else min(size, 1.0))
    return [found[key] for key in sorted(found)]


def symptoms_text(tables: list[dict[str, Any]]) -> str:
    rows = [f"{{ {', '.join(f'{key} = {_toml(value)}' for key, value in each.items())} }}" for each in tables]
    return (
        f"symptoms = [{rows[0]}]"
        if len(rows) == 1
        else "\n".join(["symptoms = [", *(f"    {row}," for row in rows), "]"])
    )


def _pattern(message: str) -> str:
    """Without the shapes and other numbers, which differ from case to case."""
    headline, colon, detail = printable(message).partition(": ")
    headline = re.sub(r"\([\d, ]*\)", "(*)", headline)
    pattern = headline + colon + re.sub(r"\b(0x[0-9a-f]+|\d+)\b([-+., ]+\d+\b)*", "*", detail)
    return pattern if len(pattern) <= _MESSAGE_LENGTH else f"{pattern[:_MESSAGE_LENGTH].rstrip('*')}*"


def _rounded_up(size: float) -> float:
    size = max(size, 1e-300)
    step = 10.0 ** (math.floor(math.log10(size)) - 1)
    return float(f"{math.ceil(size / step - 1e-9) * step:.2g}")


def _toml(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
