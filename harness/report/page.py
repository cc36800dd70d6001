"""report.html: one file that holds its data, style and script. The script draws only what is on show."""

import base64
import hashlib
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import jinja2

from harness.model.result import Result
from harness.report.coverage import (
    LEAVES_WHOLE,
    NO_NUMBERS,
    SHAPES_ONLY,
    checks_without_numbers,
    shown_status,
)
from harness.report.matrix import in_dtype_order
from harness.report.overview import Overview, describe, reason
from harness.report.results_file import strict_json
from harness.report.text import printable

# Where the cells of a heat map stop, in format 1 of results.json.
_CEILING = 1e6
_ASSETS = Path(__file__).with_name("assets")
# In this order: each uses what those before it define.
_SCRIPTS = ("data.js", "address.js", "searching.js", "elements.js", "matrix.js", "panels.js", "main.js")


def render(overview: Overview) -> str:
    script = "\n".join(map(_asset, _SCRIPTS))
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["printable"] = printable
    return environment.from_string(_asset("report.html.j2")).render(
        overview=overview,
        style=_asset("report.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        # With no "<" in it, nothing can end the element that holds it.
        data=strict_json(_payload(overview)).replace("<", "\\u003c"),
    )


def _asset(name: str) -> str:
    return (_ASSETS / name).read_text(encoding="utf-8")


class _Table(dict[Hashable, int]):
    """Numbers each distinct value, so that the page holds it once."""

    def __missing__(self, value: Hashable) -> int:
        self[value] = len(self)
        return self[value]


def _payload(overview: Overview) -> dict[str, Any]:
    """What assets/data.js unpacks."""
    words, outcomes = _Table(), _Table()
    position = {id(result): index for index, result in enumerate(overview.results)}
    items = [
        [
            *(
                words[text]
                for text in (each.op, each.case, each.dtype, each.backend, each.device, shown_status(each))
            ),
            _rounded(each.margin) if each.status == "passed" else None,
            [_check(each, name, outcomes) for name in each.checks],
            _particulars(each, words),
        ]
        for each in overview.results
    ]
    changes = {
        kind: [list(map(printable, (change.id, change.before, change.after))) for change in found]
        for kind, found in (overview.changes or {}).items()
    }
    return {
        "items": items,
        "words": list(words),
        "outcomes": list(outcomes),
        "dtypes": in_dtype_order(result.dtype for result in overview.results),
        "bugs": [[position[id(result)] for result in bug.results] for bug in overview.bugs],
        "onsets": [bug.onset for bug in overview.bugs],
        "advice": overview.advice,
        "entries": overview.completed_entries,
        "omissions": [
            [*shared.omission, kind == LEAVES_WHOLE, [position[id(result)] for result in shared.results]]
            for kind, found in overview.omissions.items()
            for shared in found
        ],
        "ceiling": _CEILING,
        "changes": None if overview.changes is None else changes,
    }


def _check(result: Result, name: str, outcomes: _Table) -> list[Any]:
    outcome = result.checks[name]
    status, remarks = outcome.status, outcome.headline
    if name in checks_without_numbers(result):
        status, remarks = NO_NUMBERS, SHAPES_ONLY
    verbs = {"excused": outcome.excused, "refused": outcome.refused, "not checked": outcome.not_checked}
    for verb, variants in verbs.items():
        for variant, why in variants.items():
            remarks += f"\n{verb} {variant}: {why}"
    if outcome.allowances:
        remarks += f"\nallowing for {', '.join(outcome.allowances)}"
    entry: list[Any] = [outcomes[name, status, remarks]]
    figures: list[Any] = list(map(_rounded, (outcome.margin, outcome.sensitivity, outcome.blind_share)))
    if status == "failed" and outcome.margin is None:
        figures[0] = _unmeasured_error(result, name)
    return entry if figures == [None, None, None] else entry + figures


def _unmeasured_error(result: Result, check: str) -> str:
    """What stands for the margin of a failed check that has no finite one."""
    kinds = {each.get("kind") for each in result.symptoms if each.get("check") == check}
    if kinds & {"nan", "inf", "finite"}:
        return "infinite"
    return "beyond the bound" if kinds - {None} else "not measured"


def _particulars(result: Result, words: _Table) -> dict[str, Any]:
    """What most items lack."""
    found: dict[str, Any] = {}
    if result.id != f"{result.op}-{result.case}-{result.dtype}-{result.backend}-{result.device}":
        found["id"] = words[result.id]
    if shown_status(result) != "passed":
        found["reason"] = words[reason(result)]
        details = describe(result).partition("\n")[2].split("\n")
        if kept := [line.removeprefix("  ") for line in details if line.strip() not in ("", result.replay)]:
            found["details"] = words["\n".join(kept)]
    for key in ("replay", "saved", "hint", "stale"):
        if text := getattr(result, key):
            found[key] = words[text]
    if result.warnings:
        found["warnings"] = words["\n".join(f"Warning: {warning}" for warning in result.warnings)]
    if result.allowances:
        found["allowances"] = words[" ".join(result.allowances)]
    if result.notes:
        found["notes"] = words["\n".join(result.notes)]
    return {"heatmap": result.heatmap, **found} if result.heatmap else found


def _rounded(value: float | None) -> float | None:
    return value and float(f"{value:.2g}")
