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
from harness.report.messages import details, reason
from harness.report.overview import Overview
from harness.report.results_file import strict_json
from harness.report.text import printable

# Where the cells of a heat map stop, in format 1 of results.json.
_CEILING = 1e6
_ASSETS = Path(__file__).with_name("assets")
# In this order: each uses what those before it define.
_SCRIPTS = ("data.js", "address.js", "searching.js", "elements.js", "matrix.js", "panels.js", "main.js")


def render(overview: Overview, started_in: str = "") -> str:
    """`started_in` is the folder that the paths in the replay commands are relative to."""
    script = "\n".join(map(_asset, _SCRIPTS))
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["printable"] = printable
    return environment.from_string(_asset("report.html.j2")).render(
        overview=overview,
        style=_asset("report.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        # With no "<" in it, nothing can end the element that holds it.
        data=strict_json(_payload(overview) | {"startedIn": started_in}).replace("<", "\\u003c"),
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
    items = [_item(result, words, outcomes) for result in overview.results]
    changes = {
        kind: [list(map(printable, change)) for change in found]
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
            [*omission, kind == LEAVES_WHOLE, [position[id(result)] for result in results]]
            for kind, found in overview.omissions.items()
            for omission, results in found.items()
        ],
        "ceiling": _CEILING,
        "changes": None if overview.changes is None else changes,
    }


def _item(result: Result, words: _Table, outcomes: _Table) -> list[Any]:
    names = result.op, result.case, result.dtype, result.backend, result.device, shown_status(result)
    return [
        *(words[name] for name in names),
        _rounded(result.margin) if result.status == "passed" else None,
        [_check(result, name, outcomes) for name in result.checks],
        _particulars(result, words),
    ]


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
    if status == "failed" and not (outcome.margin or 0) > 1:
        figures[0] = _unmeasured_error(result, name)
    return entry if figures == [None, None, None] else entry + figures


def _unmeasured_error(result: Result, check: str) -> str:
    """What stands for the margin of a failed check, if it has no finite one above 1."""
    kinds = {symptom.get("kind") for symptom in result.symptoms if symptom.get("check") == check}
    if kinds & {"nan", "inf", "finite"}:
        return "infinite"
    return "beyond the bound" if kinds - {None} or result.checks[check].margin else "not measured"


def _particulars(result: Result, words: _Table) -> dict[str, Any]:
    """What most items lack."""
    usual_id = f"{result.op}-{result.case}-{result.dtype}-{result.backend}-{result.device}"
    verified = shown_status(result) == "passed"
    excuses = (why for outcome in result.checks.values() for why in outcome.excused.values())
    texts = {
        "id": result.id != usual_id and result.id,
        "reason": not verified and reason(result),
        "details": not verified and details(result),
        **{key: getattr(result, key) for key in ("replay", "saved", "hint", "stale")},
        "warnings": "\n".join(f"Warning: {warning}" for warning in result.warnings),
        "allowances": " ".join([*result.allowances, *excuses]),
        "notes": "\n".join(result.notes),
    }
    found = {key: words[text] for key, text in texts.items() if text}
    return {"heatmap": result.heatmap, **found} if result.heatmap else found


def _rounded(value: float | None) -> float | None:
    """To two digits, unless that would put it exactly at the bound."""
    rounded = value and float(f"{value:.2g}")
    return value if rounded == 1 else rounded
